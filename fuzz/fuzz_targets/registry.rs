//! The registry, and a list of registrars, against models of their rules.
#![no_main]

use pinpool_models::{lists, registry};
libfuzzer_sys::fuzz_target!(|script: &[u8]| {
    registry::run(script);
    lists::run(script);
});
