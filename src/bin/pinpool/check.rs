//! The result of trying one thing, and the steps that several trials share.
#![allow(unsafe_code)]

use std::fmt::Display;

use pinpool::posix::Mmap;
use pinpool::{Access, Error, Registrar, Segment, Source};
use serde::Serialize;
use serde_json::{Map, Value};

pub const MIB: usize = 1 << 20;

#[derive(Serialize)]
pub struct Check {
    pub name: &'static str,
    pub works: bool,
    pub detail: String,
    pub cure: Option<String>,
    /// What its devices may or may not have besides.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub features: Vec<Check>,
    /// The figures behind `detail`, for programs.
    #[serde(flatten)]
    facts: Map<String, Value>,
}

impl Check {
    /// `outcome` says what worked, or why not. `cure` serves unless the error ends in its own.
    pub fn new(name: &'static str, outcome: Result<String, impl Display>, cure: &str) -> Self {
        let (detail, cure) = match outcome.map_err(|error| error.to_string()) {
            Ok(detail) => (detail, None),
            Err(error) => {
                let (why, cure) = error.split_once("; ").unwrap_or((&error, cure));
                (why.to_owned(), Some(cure.to_owned()))
            }
        };
        Self { name, works: cure.is_none(), detail, cure, features: Vec::new(), facts: Map::new() }
    }

    pub fn with_feature(mut self, feature: Self) -> Self {
        self.features.push(feature);
        self
    }

    pub fn with(mut self, name: &str, fact: impl Into<Value>) -> Self {
        self.facts.insert(name.into(), fact.into());
        self
    }
}

/// Runs `work` on a segment of `source`.
pub fn with_segment<T>(
    source: &Mmap,
    len: usize,
    work: impl FnOnce(&Segment) -> Result<T, Error>,
) -> Result<T, Error> {
    let segment = source.acquire(len, 1)?;
    let outcome = work(&segment)?;
    // SAFETY: `work` is over, and succeeded in undoing what it did.
    unsafe { source.release(&segment) }.map(|()| outcome)
}

/// Registers as much as a pool's first segment, and undoes it.
pub fn try_registrar(registrar: &impl Registrar) -> Result<(), Error> {
    // SAFETY: no device is told of the segment, which outlives the registration.
    with_segment(&Mmap::new(), 2 * MIB, |segment| unsafe {
        let key = registrar.register(segment, Access::default())?;
        registrar.deregister(segment, &key)
    })
}

/// A small file of the kernel's, or nothing.
pub fn read(path: impl AsRef<std::path::Path>) -> String {
    std::fs::read_to_string(path).unwrap_or_default().trim().to_owned()
}

/// A number of bytes, for people.
pub fn size(bytes: u64) -> String {
    let step = (bytes.max(1).ilog2() / 10).min(4);
    let value = format!("{:.1}", bytes as f64 / (1u64 << (10 * step)) as f64);
    let unit = ["B", "KiB", "MiB", "GiB", "TiB"][step as usize];
    format!("{} {unit}", value.trim_end_matches(".0"))
}
