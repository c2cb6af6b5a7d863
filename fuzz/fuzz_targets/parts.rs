//! The parts and frozen slices of buffers against their shadow model.
#![no_main]

use pinpool_models::parts as model;
libfuzzer_sys::fuzz_target!(|script: &[u8]| model::run(script));
