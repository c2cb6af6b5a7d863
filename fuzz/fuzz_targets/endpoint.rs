//! Runs the core's endpoints on a plain buffer, through deaths, panics and scribbles.
#![no_main]

use pinpool_models::endpoint::{Reached, run};

libfuzzer_sys::fuzz_target!(|script: &[u8]| run(script, &mut Reached::default()));
