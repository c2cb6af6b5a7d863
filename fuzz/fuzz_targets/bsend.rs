//! The send buffer against the MPI standard's model.
#![no_main]

use pinpool_models::bsend as model;
libfuzzer_sys::fuzz_target!(|script: &[u8]| model::run(script, &mut model::Tally::default()));
