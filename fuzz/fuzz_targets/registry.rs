//! The registry against a model of its rules.
#![no_main]

use pinpool_models::registry as model;
libfuzzer_sys::fuzz_target!(|script: &[u8]| {
    model::run(script);
});
