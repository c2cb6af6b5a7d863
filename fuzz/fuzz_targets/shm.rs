//! Attaches to arbitrary bytes, and receives through a region that is being scribbled on.
#![no_main]

use pinpool_models::shm as model;
libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let tally = &mut model::Tally::default();
    match input.split_first() {
        Some((mode, bytes)) if mode % 4 == 0 => model::attach(bytes, tally),
        Some((mode, script)) => model::run(script, mode % 4 != 1, tally),
        None => {}
    }
});
