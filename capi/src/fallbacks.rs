//! Reads a call's settings, and keeps account of those that are not applied.
#![allow(unsafe_code)]

use std::ffi::c_char;

use pinpool::settings::{Scope, Settings};
use pinpool::{Error, ErrorKind, Fallbacks};

use crate::args::optional_text;

/// Huge pages were asked for, and ordinary ones were used, or a source that chooses its own.
pub const PINPOOL_FELL_BACK_SMALL_PAGES: u32 = 1;
/// NUMA placement was asked for, and did not happen.
pub const PINPOOL_FELL_BACK_UNBOUND: u32 = 2;
/// The first sub-allocator that the settings name is unknown, and a later one is used.
pub const PINPOOL_FELL_BACK_SUB_ALLOCATOR: u32 = 4;
/// A setting was given that is not applied. pinpool_check_settings names it.
pub const PINPOOL_FELL_BACK_SETTING: u32 = 8;

pub(crate) fn fallback_bits(fallbacks: Fallbacks) -> usize {
    let known = [
        (Fallbacks::SMALL_PAGES, PINPOOL_FELL_BACK_SMALL_PAGES),
        (Fallbacks::UNBOUND, PINPOOL_FELL_BACK_UNBOUND),
    ];
    known.iter().filter(|it| fallbacks.contains(it.0)).map(|it| it.1 as usize).sum()
}

/// The settings of one call.
pub(crate) struct Given {
    /// Those of its text. The environment's are for the whole program, so any may be for another call.
    text: Settings,
    pub(crate) all: Settings,
}

impl Given {
    pub(crate) unsafe fn read(text: *const c_char, environment: bool) -> Result<Self, Error> {
        let text: Settings = optional_text(text, "settings")?.unwrap_or("").parse()?;
        let mut all = text.clone();
        if environment {
            all.read_env()?;
        }
        Ok(Self { text, all })
    }

    /// Those of the text that are for none of `scopes`.
    pub(crate) fn outside(&self, scopes: &[Scope]) -> Unmet {
        let mut unmet = Unmet::default();
        unmet.add(self.text.outside(scopes), "it is for another kind of handle");
        unmet
    }
}

/// The settings that a handle was given and does not apply.
#[derive(Clone, Default)]
pub(crate) struct Unmet {
    /// Each name, its value, and why.
    settings: Vec<(&'static str, String, &'static str)>,
    sub_allocator: Option<String>,
}

impl Unmet {
    pub(crate) fn add(
        &mut self,
        pairs: impl IntoIterator<Item = (&'static str, String)>,
        why: &'static str,
    ) {
        for (name, value) in pairs {
            if !self.settings.iter().any(|known| (known.0, &known.1) == (name, &value)) {
                self.settings.push((name, value, why));
            }
        }
    }

    pub(crate) fn pairs(&self) -> impl Iterator<Item = (&'static str, String)> {
        self.settings.iter().map(|(name, value, _)| (*name, value.clone()))
    }

    pub(crate) fn skip_sub_allocator(&mut self, line: &str) {
        self.sub_allocator = Some(line.into());
    }

    /// The PINPOOL_FELL_BACK_* bits.
    pub(crate) fn bits(&self) -> usize {
        let named = self.settings.iter().map(|(name, value, _)| match (*name, &**value) {
            (_, "off" | "system") => 0,
            ("huge_pages", _) => PINPOOL_FELL_BACK_SMALL_PAGES,
            ("numa", _) => PINPOOL_FELL_BACK_UNBOUND,
            _ => 0,
        });
        let skipped = self.sub_allocator.as_ref().map_or(0, |_| PINPOOL_FELL_BACK_SUB_ALLOCATOR);
        named.fold(skipped, |all, bit| all | bit | PINPOOL_FELL_BACK_SETTING) as usize
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        // The names come first, since a long message is cut.
        let pairs: Vec<_> = self.pairs().map(|(name, value)| format!("{name}={value}")).collect();
        let reasons = self.settings.iter().map(|(name, _, why)| format!("for {name}, {why}"));
        let names = Some(pairs.join(" ")).filter(|names| !names.is_empty());
        let lines: Vec<_> =
            names.into_iter().chain(self.sub_allocator.clone()).chain(reasons).collect();
        if lines.is_empty() {
            return Ok(());
        }
        Err(Error::new(ErrorKind::Unsupported, "not applied").with_detail(lines.join("; ")))
    }
}
