//! Reads and writes each kind of value. What is written reads back the same.

use std::time::Duration;

use pinpool_core::cache::Policy;
use pinpool_posix::{HugePageSize, HugePages, Nodes, Numa};

/// A kind of value. Its text is trimmed and in lower case.
pub(super) struct Kind<T> {
    pub(super) choices: &'static str,
    pub(super) read: fn(&str) -> Option<T>,
    pub(super) write: fn(&T) -> String,
}

pub(super) const FLAG: Kind<bool> = Kind {
    choices: "yes or no, on or off, true or false, 1 or 0",
    read: flag,
    write: |&on| if on { "yes" } else { "no" }.into(),
};

pub(super) const SIZE: Kind<usize> =
    Kind { choices: "a size such as 4096, 64K, 64 MiB or 1.5g", read: size, write: write_size };

pub(super) const SIZE_LIMIT: Kind<usize> = Kind {
    choices: "a size such as 4096, 64K, 64 MiB or 1.5g, or unlimited",
    read: |text| unlimited(text).or_else(|| size(text)),
    write: |bytes| if *bytes == usize::MAX { "unlimited".into() } else { write_size(bytes) },
};

pub(super) const NONZERO_SIZE: Kind<usize> = Kind {
    choices: "a size above 0, such as 4096, 64K, 64 MiB or 1.5g",
    read: |text| size(text).filter(|&bytes| bytes > 0),
    ..SIZE
};

pub(super) const NONZERO_LIMIT: Kind<usize> = Kind {
    choices: "a size above 0, such as 4096, 64K, 64 MiB or 1.5g, or unlimited",
    read: |text| unlimited(text).or_else(|| (NONZERO_SIZE.read)(text)),
    ..SIZE_LIMIT
};

pub(super) const TIMEOUT: Kind<Duration> = Kind {
    choices: "a time such as 500ms, 10 s, 1.5min or 2h, or never",
    read: timeout,
    write: write_timeout,
};

pub(super) const COUNT: Kind<usize> = Kind {
    choices: "a whole number from 1 up",
    read: |text| text.replace('_', "").parse().ok().filter(|&count| count > 0),
    write: usize::to_string,
};

pub(super) const NAMES: Kind<Vec<String>> = Kind {
    choices: "bucket, basic, a name that the program adds, or a list such as mine,bucket",
    read: names,
    write: |names| names.join(","),
};

pub(super) const HUGE_PAGES: Kind<HugePages> = Kind {
    choices: "system, off, on (prefer:2M), or prefer: or require: with transparent, 2M or 1G",
    read: huge_pages,
    write: write_huge_pages,
};

pub(super) const NUMA: Kind<Numa> = Kind {
    choices: "off, local, prefer:NODE, bind:NODES or interleave:NODES, with NODES as 0-2,5 or all",
    read: numa,
    write: write_numa,
};

pub(super) const POLICY: Kind<Policy> = Kind {
    choices: "leave-pinned, deregister-on-release or persistent",
    read: |text| match &*text.replace(['-', '_', ' '], "") {
        "leavepinned" => Some(Policy::LeavePinned),
        "deregisteronrelease" => Some(Policy::DeregisterOnRelease),
        "persistent" => Some(Policy::Persistent),
        _ => None,
    },
    write: |policy| match policy {
        Policy::DeregisterOnRelease => "deregister-on-release".into(),
        Policy::Persistent => "persistent".into(),
        _ => "leave-pinned".into(),
    },
};

fn flag(text: &str) -> Option<bool> {
    match text {
        "yes" | "y" | "on" | "true" | "1" | "enable" | "enabled" => Some(true),
        "no" | "n" | "off" | "false" | "0" | "disable" | "disabled" => Some(false),
        _ => None,
    }
}

fn unlimited(text: &str) -> Option<usize> {
    matches!(text, "unlimited" | "none" | "inf" | "infinity" | "max").then_some(usize::MAX)
}

/// Units are powers of 1024, however they are spelt. A comma in a number is refused, since it
/// marks thousands for some people and decimals for others.
fn size(text: &str) -> Option<usize> {
    let text = text.replace('_', "");
    if let Some(digits) = text.strip_prefix("0x") {
        return usize::from_str_radix(digits, 16).ok();
    }
    let (number, unit) = split_number(&text);
    let prefix = ["bytes", "byte", "b"].iter().find_map(|end| unit.strip_suffix(end));
    let shift = match prefix.unwrap_or(unit) {
        "" => 0,
        "k" | "ki" | "kilo" | "kibi" => 10,
        "m" | "mi" | "mega" | "mebi" => 20,
        "g" | "gi" | "giga" | "gibi" => 30,
        "t" | "ti" | "tera" | "tebi" => 40,
        _ => return None,
    };
    let fraction = number.split_once('.').map_or("", |(_, fraction)| fraction);
    // With no unit, 1.000 may be a thousand.
    if shift == 0 && (fraction.len() == 3 || fraction.bytes().any(|digit| digit != b'0')) {
        return None;
    }
    scaled(number, 1 << shift)?.try_into().ok()
}

fn write_size(&bytes: &usize) -> String {
    let step = if bytes == 0 { 0 } else { (bytes.trailing_zeros() / 10).min(4) };
    format!("{}{}", bytes >> (10 * step), ["", "K", "M", "G", "T"][step as usize])
}

/// A number with no unit is refused, apart from 0, since it may be seconds or milliseconds.
fn timeout(text: &str) -> Option<Duration> {
    if text == "never" || unlimited(text).is_some() {
        return Some(Duration::MAX);
    }
    let text = text.replace('_', "");
    let (number, unit) = split_number(&text);
    let nanos: u128 = match unit {
        "" if number == "0" => 0,
        "ns" => 1,
        "us" | "µs" | "μs" => 1_000,
        "ms" | "msec" | "millisecond" | "milliseconds" => 1_000_000,
        "s" | "sec" | "secs" | "second" | "seconds" => 1_000_000_000,
        "m" | "min" | "mins" | "minute" | "minutes" => 60_000_000_000,
        "h" | "hr" | "hour" | "hours" => 3_600_000_000_000,
        _ => return None,
    };
    scaled(number, nanos)?.try_into().ok().map(Duration::from_nanos)
}

fn write_timeout(time: &Duration) -> String {
    match time.as_nanos() {
        _ if *time == Duration::MAX => "never".into(),
        nanos if nanos % 1_000_000_000 == 0 => format!("{}s", time.as_secs()),
        nanos if nanos % 1_000_000 == 0 => format!("{}ms", time.as_millis()),
        nanos => format!("{nanos}ns"),
    }
}

/// The decimal number at the start of `text`, and the unit after it.
fn split_number(text: &str) -> (&str, &str) {
    let end = text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len());
    (&text[..end], text[end..].trim_start())
}

/// A decimal number times `unit`, rounded up.
fn scaled(number: &str, unit: u128) -> Option<u128> {
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let digits: u128 = format!("{whole}{fraction}").parse().ok()?;
    let scale = 10u128.checked_pow(fraction.len().try_into().ok()?)?;
    Some(digits.checked_mul(unit)?.div_ceil(scale))
}

fn list(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| c == ',' || c.is_whitespace()).filter(|item| !item.is_empty())
}

fn names(text: &str) -> Option<Vec<String>> {
    let is_name = |name: &str| {
        name != "default" && name.chars().all(|c| c.is_alphanumeric() || "_-.".contains(c))
    };
    let names: Vec<_> = list(text).map(str::to_owned).collect();
    names.iter().all(|name| is_name(name)).then_some(names)
}

/// The first word, and what follows it and its colon.
fn split_mode(text: &str) -> (&str, &str) {
    let end = text.find(|c: char| !c.is_ascii_alphabetic()).unwrap_or(text.len());
    let rest = text[end..].trim_start();
    (&text[..end], rest.strip_prefix(':').unwrap_or(rest).trim_start())
}

fn huge_pages(text: &str) -> Option<HugePages> {
    let page = |text| match (text, size(text)) {
        ("transparent" | "thp", _) => Some(HugePageSize::Transparent),
        ("", _) | (_, Some(0x20_0000)) => Some(HugePageSize::Size2MiB),
        (_, Some(0x4000_0000)) => Some(HugePageSize::Size1GiB),
        _ => None,
    };
    match (flag(text), split_mode(text)) {
        (Some(false), _) | (_, ("never" | "none", "")) => Some(HugePages::Off),
        (Some(true), _) => Some(HugePages::Prefer(HugePageSize::Size2MiB)),
        (_, ("system", "")) => Some(HugePages::Default),
        (_, ("prefer" | "preferred", rest)) => page(rest).map(HugePages::Prefer),
        (_, ("require" | "required", rest)) => page(rest).map(HugePages::Require),
        _ => page(text).map(HugePages::Prefer),
    }
}

fn write_huge_pages(pages: &HugePages) -> String {
    let name = |size: &HugePageSize| match size {
        HugePageSize::Size2MiB => "2M",
        HugePageSize::Size1GiB => "1G",
        _ => "transparent",
    };
    match pages {
        HugePages::Off => "off".into(),
        HugePages::Prefer(size) => format!("prefer:{}", name(size)),
        HugePages::Require(size) => format!("require:{}", name(size)),
        _ => "system".into(),
    }
}

/// A bare `0` or `1` is refused, since it may be a node or a yes or no.
fn numa(text: &str) -> Option<Numa> {
    match split_mode(text) {
        ("off" | "no" | "none" | "false" | "system", "") => Some(Numa::Default),
        ("local", "") => Some(Numa::Local),
        ("prefer" | "preferred", rest) => node(rest).map(Numa::Prefer),
        ("bind", rest) => nodes(rest).map(Numa::Bind),
        ("interleave", "") => nodes("all").map(Numa::Interleave),
        ("interleave", rest) => nodes(rest).map(Numa::Interleave),
        _ => None,
    }
}

fn write_numa(numa: &Numa) -> String {
    match numa {
        Numa::Local => "local".into(),
        Numa::Prefer(node) => format!("prefer:{node}"),
        Numa::Bind(nodes) => format!("bind:{nodes}"),
        Numa::Interleave(nodes) => format!("interleave:{nodes}"),
        _ => "off".into(),
    }
}

fn node(text: &str) -> Option<u32> {
    text.parse().ok().filter(|&node| node <= Nodes::MAX)
}

fn nodes(text: &str) -> Option<Nodes> {
    if text == "all" {
        // Where the nodes cannot be listed, placement fails too, and says why then.
        return Some(Nodes::allowed().unwrap_or(Nodes::from(0)));
    }
    let text = text.split(['-', '–']).map(str::trim).collect::<Vec<_>>().join("-");
    let nodes = list(&text).try_fold(Nodes::new(), |nodes, range| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let range = node(first)?..=node(last)?;
        (!range.is_empty()).then(|| range.fold(nodes, Nodes::with))
    });
    nodes.filter(|nodes| !nodes.is_empty())
}
