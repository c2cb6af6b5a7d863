//! No message that can reach C names something that only Rust has.
//!
//! This reads the string literals of the library's source. For one that fails, add its C form to
//! `capi/src/wording.rs`, or list it here if no C call leads to it.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

/// Folders and files that no C call runs, and phrases elsewhere that none can meet.
const RUST_ONLY_PATHS: &[&str] = &[
    "src/bin",
    "testing",
    "adapters",
    "header_check.rs",
    "shm/objects/",
    "region/windows.rs",
    "src/uring/",
    "interop.rs",
];
const RUST_ONLY_PHRASES: &[&str] = &[
    "pass `SideTables`, or turn on the `alloc` feature",
    "{name}={value} is not applied, as the source is not an `Mmap` from `Settings::mmap`",
];
/// The commands that a message may quote.
const COMMANDS: &[&str] = &["ulimit ", "pinpool ", "rdma ", "sysctl ", "modprobe ", "nvidia-smi"];
/// Words for things that C lacks, or calls something else.
const RUST_WORDS: &[&str] = &["guard", "guards", "builder", "clone", "drop", "borrow", "trait"];
/// What comes just before a literal that is not an error's text.
const NOT_MESSAGES: &[&str] =
    &["expect(", "reason =", "note =", "must_use =", "panic!(", "unreachable!("];

fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

fn files(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    entries.flat_map(|path| if path.is_dir() { files(&path) } else { vec![path] }).collect()
}

/// The string literals of a file, each with the code just before it.
fn literals(source: &str) -> Vec<(String, String)> {
    let lines = source.lines().filter(|line| !line.trim_start().starts_with("//"));
    let code = lines.collect::<Vec<_>>().join("\n").replace("'\"'", "").replace("\\\"", "'");
    let pieces: Vec<_> = code.split('"').collect();
    let unwrap = |text: &str| {
        let mut lines = text.split("\\\n");
        lines.next().into_iter().chain(lines.map(str::trim_start)).collect()
    };
    pieces.chunks_exact(2).map(|pair| (pair[0].trim_end().to_owned(), unwrap(pair[1]))).collect()
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_alphanumeric() && c != '_').filter(|word| !word.is_empty())
}

/// Whether `text` names something that is not among the `known` words of the header.
fn is_rust(text: &str, known: &BTreeSet<&str>) -> bool {
    let is_foreign = |quoted: &str| {
        let is_command = COMMANDS.iter().any(|command| quoted.starts_with(command));
        let is_known = quoted.contains('_') && known.contains(quoted);
        !(is_command || is_known || quoted.starts_with('{'))
    };
    let lacks_prefix = |word: &str| {
        word.contains('_') && !known.contains(word) && known.contains(&*format!("PINPOOL_{word}"))
    };
    let is_unknown_name =
        |word: &str| word.to_lowercase().starts_with("pinpool_") && !known.contains(word);
    text.contains("::")
        || text.contains("()")
        || text.split('`').skip(1).step_by(2).any(is_foreign)
        || words(text).any(|it| RUST_WORDS.contains(&it) || lacks_prefix(it) || is_unknown_name(it))
}

#[test]
fn each_message_that_names_a_rust_item_has_a_c_form_which_names_only_what_the_header_has() {
    let read = |path: &Path| fs::read_to_string(root().join(path)).unwrap();
    let header = read("capi/include/pinpool.h".as_ref());
    let known: BTreeSet<_> = words(&header).collect();
    assert!(is_rust("use `acquire_pieces`", &known) && is_rust("call Pool::trim", &known));
    assert!(is_rust("ask for REMOTE_READ", &known) && is_rust("call pinpool_pool_grow", &known));

    let table = read("capi/src/wording.rs".as_ref());
    let table = literals(table.split("\n];").next().unwrap());
    let forms: Vec<_> = table.chunks_exact(2).map(|pair| (&*pair[0].1, &*pair[1].1)).collect();
    let crates = ["pool-core", "os", "backend-posix", "backend-ibverbs", "backend-cuda", "."];
    let paths = crates.iter().flat_map(|name| files(&root().join(name).join("src")));

    let (mut seen, mut faults) = (BTreeSet::new(), Vec::new());
    for path in paths.filter(|path| path.extension().is_some_and(|it| it == "rs")) {
        let name = path.strip_prefix(root()).unwrap().to_str().unwrap();
        if name.ends_with("tests.rs") || RUST_ONLY_PATHS.iter().any(|it| name.contains(it)) {
            continue;
        }
        for (before, text) in
            literals(read(&path).split("\n#[cfg(test)]\nmod tests {").next().unwrap())
        {
            let is_exempt = !text.contains(' ')
                || NOT_MESSAGES.iter().any(|it| before.ends_with(it))
                || RUST_ONLY_PHRASES.contains(&&*text)
                || forms.iter().any(|(rust, _)| *rust == text);
            if !is_exempt && is_rust(&text, &known) {
                faults.push(format!("{name} has no C form for: {text}"));
            }
            seen.insert(text);
        }
    }
    for (rust, c) in forms {
        faults.extend((!seen.contains(rust)).then(|| format!("no message says: {rust}")));
        faults.extend(is_rust(c, &known).then(|| format!("the header lacks a name in: {c}")));
    }
    assert!(faults.is_empty(), "\n{}", faults.join("\n"));
}
