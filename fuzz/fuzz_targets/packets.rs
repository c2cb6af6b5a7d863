//! Two packet reserves against a model of who holds each packet.
#![no_main]

use pinpool_models::packets as model;
libfuzzer_sys::fuzz_target!(|script: &[u8]| model::run(script, &mut model::Tally::default()));
