//! The registration cache against a shadow of the address space.
#![no_main]

use pinpool_models::cache as model;
libfuzzer_sys::fuzz_target!(|script: &[u8]| model::run(script, &mut model::Tally::default()));
