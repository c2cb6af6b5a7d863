//! Runs the core's objects on a plain buffer, through deaths, power cuts and scribbled tables.
#![no_main]

use pinpool_models::objects::{Reached, run};

libfuzzer_sys::fuzz_target!(|script: &[u8]| run(script, &mut Reached::default()));
