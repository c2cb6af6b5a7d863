//! Gathers the blocks of code of all pages: Rust as documentation tests, and C and C++ as files.
//!
//! A block with a `main` is a whole program. Any other is put behind `given/PAGE.rs` or
//! `given/PAGE.h`, which declares what the page's text takes for granted, and is only compiled.

use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::{env, fs};

/// The first line, the language and the text of each block.
fn blocks(page: &str) -> Vec<(usize, &str, String)> {
    let (mut lines, mut blocks) = (page.lines().zip(1..), Vec::new());
    while let Some((line, number)) = lines.next() {
        if let Some(language) = line.trim_start().strip_prefix("```") {
            let code = lines.by_ref().map(|(line, _)| line).take_while(|line| line.trim() != "```");
            blocks.push((number, language, code.map(|line| line.to_owned() + "\n").collect()));
        }
    }
    blocks
}

fn given(name: &str) -> String {
    fs::read_to_string(Path::new("given").join(name)).unwrap_or_default()
}

fn rust_test(page: &str, language: &str, code: &str) -> String {
    // A program has one global allocator, so those that choose it cannot be compiled together.
    let alone = if code.contains("global_") { ",standalone_crate" } else { "" };
    if code.contains("fn main(") {
        return format!("```{language}{alone}\n{code}```");
    }
    let (all, own) = (given("all.rs"), given(&format!("{page}.rs")));
    let body = |text: &str| {
        text.split_once("{\n").map(|it| it.1.trim_end().trim_end_matches('}').to_owned())
    };
    let [all, own] = [all, own].map(|text| body(&text).unwrap_or_default());
    format!(
        "```no_run{alone}\nasync fn fragment() -> Result<(), Box<dyn std::error::Error>> {{\n\
         {all}{{\n{own}{{\n{code}}}}}\nOk(())\n}}\nfn main() {{}}\n```"
    )
}

fn main() {
    let out = PathBuf::from(env::var_os("OUT_DIR").unwrap()).join("blocks");
    let _ = fs::remove_dir_all(&out);
    fs::create_dir(&out).unwrap();
    let mut pages = vec![PathBuf::from("../../README.md")];
    pages.extend(fs::read_dir("../../docs").unwrap().map(|entry| entry.unwrap().path()));
    let mut tests = String::new();
    for path in pages.iter().filter(|path| path.extension().is_some_and(|it| it == "md")) {
        let page = path.file_stem().unwrap().to_str().unwrap().to_lowercase().replace('-', "_");
        for (line, language, code) in blocks(&fs::read_to_string(path).unwrap()) {
            let name = format!("{page}_line_{line}");
            match language {
                "rust" | "rust,no_run" => {
                    let test = rust_test(&page, language, &code);
                    writeln!(tests, "#[doc = {test:?}]\nmod {name} {{}}").unwrap();
                }
                "c" | "cpp" => {
                    let source = match code.contains(" main(") {
                        true => code,
                        false => format!(
                            "{}int fragment(void) {{\n{code}return 0;\n}}\n",
                            given(&format!("{page}.h"))
                        ),
                    };
                    fs::write(out.join(name).with_extension(language), source).unwrap();
                }
                "sh" | "text" | "toml" | "cmake" | "json" | "console" => {}
                _ => {
                    panic!("{}:{line}: '{language}' is no language that is checked", path.display())
                }
            }
        }
    }
    fs::write(out.join("tests.rs"), tests).unwrap();
    for input in ["../../README.md", "../../docs", "given"] {
        println!("cargo::rerun-if-changed={input}");
    }
}
