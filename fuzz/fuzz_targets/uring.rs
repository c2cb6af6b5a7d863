//! Groups of real rings against a model of what each ring's table holds.
#![no_main]

use pinpool_models::uring::{Rig, Tally};

thread_local!(static RIG: std::cell::RefCell<Rig> = Rig::new().into());

libfuzzer_sys::fuzz_target!(|script: &[u8]| {
    RIG.with_borrow_mut(|rig| rig.run(script, &mut Tally::default()));
});
