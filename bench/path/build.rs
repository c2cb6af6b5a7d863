//! Compiles DPDK's loops, whose fast paths are inline functions in its headers, and links it.

fn main() {
    println!("cargo::rerun-if-changed=src/dpdk.c");
    #[cfg(feature = "peers")]
    {
        let pkg_config = |what: &str| {
            let output = std::process::Command::new("pkg-config").args([what, "libdpdk"]).output();
            let output = output.ok().filter(|output| output.status.success());
            String::from_utf8(output.expect("pkg-config and DPDK are needed").stdout).unwrap()
        };
        let mut build = cc::Build::new();
        pkg_config("--cflags").split_whitespace().for_each(|flag| _ = build.flag(flag));
        // DPDK's own default makes its bursts a fifth faster. AVX-512 adds nothing and stops
        // valgrind, and GCC's vectorising of the cache's length slows a single get.
        for flag in ["-march=native", "-mno-avx512f", "-fno-tree-slp-vectorize"] {
            build.flag_if_supported(flag);
        }
        build.file("src/dpdk.c").warnings_into_errors(true).compile("dpdk_loops");
        println!("cargo::rustc-link-search={}", pkg_config("--variable=libdir").trim());
        println!("cargo::rustc-link-lib=rte_mempool\ncargo::rustc-link-lib=rte_eal");
    }
}
