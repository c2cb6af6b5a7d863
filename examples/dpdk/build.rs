//! Compiles the C half, since DPDK's data path is inline functions in its headers.

fn pkg_config(what: &str) -> String {
    let output = std::process::Command::new("pkg-config").args([what, "libdpdk"]).output();
    let output = output.ok().filter(|output| output.status.success());
    String::from_utf8(output.expect("install pkg-config and libdpdk-dev").stdout).unwrap()
}

fn main() {
    let mut build = cc::Build::new();
    pkg_config("--cflags").split_whitespace().for_each(|flag| _ = build.flag(flag));
    build.file("src/glue.c").warnings_into_errors(true).compile("glue");
    println!("cargo::rustc-link-search={}", pkg_config("--variable=libdir").trim());
    for library in ["ethdev", "mbuf", "mempool", "eal"] {
        println!("cargo::rustc-link-lib=rte_{library}");
    }
    println!("cargo::rerun-if-changed=src/glue.c");
}
