//! Each Rust block of the README and the docs, as a documentation test. See `build.rs`.

#[cfg(doctest)]
include!(concat!(env!("OUT_DIR"), "/blocks/tests.rs"));
