//! Feeds the settings' parser raw text, text for each name, and damage to well-formed text.
#![no_main]

use pinpool::settings::Settings;
use pinpool_models::settings as model;

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let Some((&seed, text)) = data.split_first_chunk() else { return };
    let (seed, text) = (u16::from_le_bytes(seed), String::from_utf8_lossy(text));
    let setting = &Settings::all()[usize::from(seed) % Settings::all().len()];
    model::check_text(&text);
    model::check_text(&format!("{}={text}", setting.name()));
    model::check_seed(seed.into(), &text);
});
