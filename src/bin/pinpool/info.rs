//! Runs every trial, and lays out the results and the settings.

use std::fmt::Write;

use pinpool::settings::Settings;
use serde_json::json;

use crate::check::Check;
use crate::outcome::Outcome;
use crate::{devices, kernel};

const VERSION: &str = env!("CARGO_PKG_VERSION");

pub fn run(json: bool) -> Outcome {
    let checks = [
        kernel::memlock(),
        kernel::transparent_huge_pages(),
        kernel::huge_pages_2m(),
        kernel::huge_pages_1g(),
        kernel::numa(),
        kernel::shared_memory(),
        kernel::io_uring(),
        kernel::userfaultfd(),
        devices::verbs(),
        devices::cuda(),
    ];
    let mut settings = Settings::new();
    let errors = settings.read_env().err().iter().map(ToString::to_string).collect();
    let linux = pinpool_os::kernel::release(&mut [0; 65]).unwrap_or_default().to_owned();
    let render = if json { as_json } else { as_text };
    Outcome { text: render(&linux, &checks, &settings), errors }
}

fn variable(name: &str) -> String {
    format!("PINPOOL_{}", name.to_uppercase())
}

fn write_check(text: &mut String, check: &Check, indent: &str) {
    let Check { name, works, detail, cure, features, .. } = check;
    let name = format!("{indent}{name}");
    let _ = writeln!(text, "{name:<23} {:<4} {detail}", if *works { "yes" } else { "no" });
    if let Some(cure) = cure {
        let _ = writeln!(text, "{:<28} cure: {cure}", "");
    }
    features.iter().for_each(|feature| write_check(text, feature, "  "));
}

fn as_text(linux: &str, checks: &[Check], settings: &Settings) -> String {
    let mut text = format!("pinpool {VERSION} on Linux {linux}\n\n");
    checks.iter().for_each(|check| write_check(&mut text, check, ""));
    text += "\nSettings, for programs that read them:\n";
    for setting in Settings::all() {
        let (name, default) = (setting.name(), setting.default_value());
        let here = settings.get(name).map(|value| format!(", set to {value}")).unwrap_or_default();
        let _ = writeln!(text, "\n{} (default: {default}){here}", variable(name));
        let _ = writeln!(text, "    {}.\n    Takes {}.", setting.about(), setting.choices());
    }
    text
}

fn as_json(linux: &str, checks: &[Check], settings: &Settings) -> String {
    let settings = Settings::all().iter().map(|setting| {
        json!({
            "name": setting.name(),
            "variable": variable(setting.name()),
            "default": setting.default_value(),
            "value": settings.get(setting.name()),
            "about": setting.about(),
            "choices": setting.choices(),
        })
    });
    let settings: Vec<_> = settings.collect();
    let report = json!({
        "format": 1, "version": VERSION, "linux": linux, "checks": checks, "settings": settings,
    });
    format!("{report:#}\n")
}
