//! Turns our declarations into C static assertions, and compiles them against NVIDIA's `cuda.h`.

use std::io::Write;
use std::process::{Command, Output, Stdio};

use super::*;

fn c_type(rust: &str) -> String {
    if let Some(target) = rust.strip_prefix("*mut ") {
        return format!("{} *", c_type(target));
    }
    if let Some(target) = rust.strip_prefix("*const ") {
        return format!("{} const *", c_type(target));
    }
    match rust {
        "usize" => "size_t",
        "c_uint" => "unsigned",
        "c_ulonglong" => "unsigned long long",
        other => other.trim_start_matches("c_"),
    }
    .to_owned()
}

fn signature(name: &str, arguments: &[&str]) -> String {
    let arguments: Vec<_> = arguments.iter().map(|rust| c_type(rust)).collect();
    // The header maps each plain name to its current version, and the old symbol still exists.
    format!(
        "__builtin_types_compatible_p(__typeof__({name}), CUresult({})) \
         && !__builtin_strcmp(EXPANDED({}), \"{name}\")",
        arguments.join(", "),
        name.trim_end_matches("_v2"),
    )
}

fn compile(claims: impl IntoIterator<Item = String>) -> Output {
    let include = std::env::var("CUDA_INCLUDE").expect("CUDA_INCLUDE names the folder of cuda.h");
    let mut cc = Command::new("cc");
    cc.args(["-fsyntax-only", "-xc", "-", "-I", &include]);
    let mut cc = cc.stdin(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let mut source =
        String::from("#include <cuda.h>\n#define TEXT(x) #x\n#define EXPANDED(x) TEXT(x)\n");
    source.extend(claims.into_iter().map(|claim| format!("_Static_assert({claim}, {claim:?});\n")));
    cc.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
    cc.wait_with_output().unwrap()
}

#[test]
#[ignore = "needs NVIDIA's header"]
fn declarations_match_the_header() {
    macro_rules! sizes {
        ($($name:ident)*) => { [$(format!("sizeof({}) == {}", stringify!($name), size_of::<$name>())),*] };
    }
    let sizes = sizes!(CUresult CUdevice CUdeviceptr CUcontext CUevent CUstream
        CUdevice_attribute CUpointer_attribute CUmemRangeHandleType CUstreamCaptureMode
        CUstreamCaptureStatus);
    let constants = CONSTANTS.iter().map(|(name, value)| format!("{name} == {value}"));
    let functions = FUNCTIONS.iter().map(|(name, arguments)| signature(name, arguments));
    let output = compile(constants.chain(functions).chain(sizes));
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

#[test]
#[ignore = "needs NVIDIA's header"]
fn the_header_refutes_a_wrong_type_and_a_legacy_name() {
    let wrong_type = signature("cuMemAlloc_v2", &["*mut CUdeviceptr", "c_uint"]);
    let legacy_name = signature("cuMemAlloc", &["*mut CUdeviceptr", "usize"]);
    for claim in [wrong_type, legacy_name] {
        let errors = compile([claim]).stderr;
        assert!(String::from_utf8_lossy(&errors).contains("assert"));
    }
}
