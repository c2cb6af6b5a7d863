//! Checks our declarations against rdma-core: its header, by C static assertions, and its library.

use std::io::Write;
use std::process::{Command, Output, Stdio};

use super::constants::CONSTANTS;
use super::functions::FUNCTIONS;
use super::structs::STRUCTS;

fn c_type(rust: &str) -> String {
    if let Some(target) = rust.strip_prefix("*mut ") {
        return format!("{} *", c_type(target));
    }
    match rust {
        "" => "void".into(),
        "*const c_char" => "const char *".into(),
        "usize" => "size_t".into(),
        "c_uint" => "unsigned".into(),
        "u8" | "u64" => format!("uint{}_t", &rust[1..]),
        "ibv_gid" => "union ibv_gid".into(),
        // The header gives these two no name.
        "rdma_t" | "atomic_t" => {
            format!("__typeof__(((struct ibv_send_wr *)0)->wr.{})", rust.trim_end_matches("_t"))
        }
        _ => rust.strip_prefix("c_").map_or_else(|| format!("struct {rust}"), Into::into),
    }
}

fn signature(name: &str, result: &str, arguments: &[&str]) -> String {
    let arguments: Vec<_> = arguments.iter().map(|rust| c_type(rust)).collect();
    let arguments = if arguments.is_empty() { "void".into() } else { arguments.join(", ") };
    // The header's `__be64` is `long long`, where `uint64_t` may be `long`.
    let result = if result == "u64" { "__be64".into() } else { c_type(result) };
    format!("__builtin_types_compatible_p(__typeof__({name}), {result}({arguments}))")
}

fn layout(name: &str, size: usize, fields: &[(&str, usize, usize)]) -> Vec<String> {
    let c = c_type(name);
    let mut claims = match name {
        // The library is told the size of the first, and fills only the start of the second.
        "ibv_device_attr_ex" | "ibv_port_attr" | "verbs_context" => Vec::new(),
        _ => vec![format!("sizeof({c}) == {size}")],
    };
    // One struct is declared from its end.
    let start = if name == "verbs_context" { format!("sizeof({c}) - {size}") } else { "0".into() };
    for (field, offset, size) in fields.iter().filter(|field| !field.0.starts_with('_')) {
        let field = field.trim_end_matches("_invalidated_rkey_union");
        claims.push(format!("offsetof({c}, {field}) == {start} + {offset}"));
        claims.push(format!("sizeof((({c} *)0)->{field}) == {size}"));
    }
    claims
}

fn compile(claims: impl IntoIterator<Item = String>) -> Output {
    let mut source = String::from("#include <infiniband/verbs.h>\n");
    source.extend(claims.into_iter().map(|claim| format!("_Static_assert({claim}, {claim:?});\n")));
    let mut cc = Command::new("cc");
    cc.args(["-fsyntax-only", "-Werror", "-xc", "-"]).stdin(Stdio::piped()).stderr(Stdio::piped());
    let mut cc = cc.spawn().unwrap();
    cc.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
    cc.wait_with_output().unwrap()
}

#[test]
#[ignore = "needs rdma-core's header"]
fn declarations_match_the_header() {
    let constants = CONSTANTS.iter().map(|(name, value)| format!("{name} == {value}"));
    let structs = STRUCTS.iter().flat_map(|&(name, size, fields)| layout(name, size, fields));
    let functions = FUNCTIONS.iter().map(|(name, _, result, all)| signature(name, result, all));
    let output = compile(constants.chain(structs).chain(functions));
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

#[test]
#[ignore = "needs rdma-core's header"]
fn the_header_refutes_a_wrong_type_and_a_wrong_offset() {
    let wrong_type = vec![signature("ibv_dereg_mr", "c_int", &["*mut ibv_pd"])];
    for claims in [wrong_type, layout("ibv_sge", 16, &[("lkey", 8, 4)])] {
        assert!(String::from_utf8_lossy(&compile(claims).stderr).contains("assert"));
    }
}

/// A program that is linked against the library gets each symbol's default version, marked `@@`.
#[test]
#[ignore = "needs rdma-core's library"]
fn versions_are_those_that_a_linker_would_choose() {
    let run = |program, arguments: &[&str]| {
        String::from_utf8(Command::new(program).args(arguments).output().unwrap().stdout).unwrap()
    };
    let library = run("cc", &["-print-file-name=libibverbs.so"]);
    let symbols = run("nm", &["-D", "--defined-only", library.trim()]);
    for (name, version, ..) in FUNCTIONS {
        let symbol = format!(" {name}@@{}\n", version.to_str().unwrap());
        assert!(symbols.contains(&symbol), "{library} lacks {symbol}");
    }
}
