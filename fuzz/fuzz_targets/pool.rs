//! The pool against its shadow model.
#![no_main]

use pinpool_models::pool as model;
libfuzzer_sys::fuzz_target!(|bytes: &[u8]| model::run(bytes));
