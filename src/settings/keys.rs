//! The table of settings: each one's name, kind of value, default and meaning.

use std::time::Duration;

use pinpool_core::cache::Policy;
use pinpool_posix::{HugePages, Numa};

use super::text::fold_name;
use super::values::*;

/// What a setting is for.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    Source,
    Pool,
    Cache,
}

/// The description of one setting.
#[derive(Debug)]
pub struct Setting {
    name: &'static str,
    default: &'static str,
    about: &'static str,
    choices: &'static str,
    pub(super) scope: Scope,
    /// Sets it from folded text, or unsets it. Bad text gives `None` and changes nothing.
    pub(super) set: fn(&mut Values, Option<&str>) -> Option<()>,
    pub(super) get: fn(&Values) -> Option<String>,
}

impl Setting {
    /// Its name in text. Its variable is this in upper case, after `PINPOOL_`.
    pub fn name(&self) -> &'static str {
        self.name
    }

    /// What holds unless the program or the text says otherwise, for people to read.
    pub fn default_value(&self) -> &'static str {
        self.default
    }

    /// What it does, in a line.
    pub fn about(&self) -> &'static str {
        self.about
    }

    /// The values that it takes, for people to read.
    pub fn choices(&self) -> &'static str {
        self.choices
    }
}

/// `basic, limit 64M` lacks an `=`, and must not pass for three names.
const SUB_ALLOCATORS: Kind<Vec<String>> = Kind {
    read: |text| {
        (NAMES.read)(text).filter(|names| {
            !(1..=3).flat_map(|words| names.windows(words)).any(|words| exists(&words.concat()))
        })
    },
    ..NAMES
};

macro_rules! settings {
    ($($scope:ident $name:ident: $type:ty as $kind:ident = $default:literal, $about:literal;)+) => {
        #[derive(Clone, Debug, Default, PartialEq, Eq)]
        pub(super) struct Values {
            $(pub(super) $name: Option<$type>,)+
        }

        pub(super) static ALL: &[Setting] = &[$(Setting {
            name: stringify!($name),
            default: $default,
            about: $about,
            choices: $kind.choices,
            scope: Scope::$scope,
            set: |values, text| {
                values.$name = match text {
                    Some(text) => Some(($kind.read)(text)?),
                    None => None,
                };
                Some(())
            },
            get: |values| values.$name.as_ref().map($kind.write),
        },)+];
    };
}

settings! {
    Pool sub_allocator: Vec<String> as SUB_ALLOCATORS = "bucket",
        "How a pool divides its segments; of a list, the first that is known";
    Pool limit: usize as NONZERO_LIMIT = "unlimited", "The most bytes that a pool holds";
    Pool segment_size: usize as NONZERO_SIZE = "at most 2M, growing with the pool",
        "How much a pool takes from its source at a time";
    Pool huge_size: usize as NONZERO_LIMIT = "unlimited",
        "The size from which a block gets a segment of its own";
    Pool thread_cache_size: usize as SIZE = "32M",
        "The most free bytes that each thread keeps";
    Pool idle_limit: usize as SIZE_LIMIT = "unlimited",
        "The idle bytes above which a pool trims itself";
    Pool idle_timeout: Duration as TIMEOUT = "10s", "How long a pool keeps an idle segment";
    Source prefault: bool as FLAG = "no", "Whether a segment's pages are faulted in before use";
    Source prefault_threads: usize as COUNT = "1", "How many threads may share that work";
    Source huge_pages: HugePages as HUGE_PAGES = "system", "The size of a segment's pages";
    Source numa: Numa as NUMA = "off", "The NUMA nodes that a segment's pages come from";
    Source numa_best_effort: bool as FLAG = "no",
        "Whether a segment that cannot be placed is used anyway";
    Cache cache_policy: Policy as POLICY = "leave-pinned",
        "What a registration cache does with a registration that is released";
    Cache cache_max_bytes: usize as SIZE_LIMIT = "the registrar's limit",
        "The most bytes that a registration cache keeps registered";
    Cache cache_max_regions: usize as COUNT = "the registrar's limit",
        "The most registrations that it keeps";
    Cache cache_merge_limit: usize as SIZE = "1M",
        "The largest registration that it makes by merging; 0 turns merging off";
}

pub(super) fn exists(name: &str) -> bool {
    find(name).is_some()
}

pub(super) fn find(name: &str) -> Option<&'static Setting> {
    let name = fold_name(name);
    ALL.iter().find(|setting| setting.name.bytes().filter(|&byte| byte != b'_').eq(name.bytes()))
}
