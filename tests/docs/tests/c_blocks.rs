//! Compiles each C and C++ block of the docs against the header.

use std::fs;
use std::process::Command;

#[test]
fn every_c_and_cpp_block_compiles() {
    let mut compiled = 0;
    for entry in fs::read_dir(concat!(env!("OUT_DIR"), "/blocks")).unwrap() {
        let path = entry.unwrap().path();
        let (compiler, standard) = match path.extension().unwrap().to_str().unwrap() {
            "c" => ("cc", "-std=c11"),
            "cpp" => ("c++", "-std=c++17"),
            _ => continue,
        };
        let flags = ["-fsyntax-only", "-Wall", "-Wextra", "-Werror", "-I../../capi/include"];
        let status = Command::new(compiler).arg(standard).args(flags).arg(&path).status();
        let status = status.unwrap_or_else(|error| panic!("{compiler}: {error}"));
        assert!(status.success(), "{}", path.display());
        compiled += 1;
    }
    assert!(compiled > 0);
}
