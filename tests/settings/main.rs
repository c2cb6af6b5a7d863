//! Settings as text: what is read, what is refused, and what it changes.
#![cfg(feature = "posix")]

mod apply;

use pinpool::ErrorKind;
use pinpool::settings::Settings;
use pinpool_models::settings as model;

#[track_caller]
fn reads(name: &str, spellings: &[(&str, &str)]) {
    for (typed, usual) in spellings {
        let settings: Settings = format!("{name}={typed}").parse().unwrap();
        assert_eq!(settings.get(name).as_deref(), Some(*usual), "{typed}");
    }
}

#[track_caller]
fn refuses(name: &str, values: &[&str]) {
    let choices = Settings::all().iter().find(|it| it.name() == name).unwrap().choices();
    for value in values {
        let error = format!("{name}={value}").parse::<Settings>().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidArgument);
        assert_eq!(error.to_string(), format!("bad value: {name}={value:?}; it takes {choices}"));
    }
}

#[test]
fn sizes_are_read_as_people_type_them() {
    reads("limit", &[("64M", "64M"), ("64 MiB", "64M"), ("64mb", "64M"), ("64Mi", "64M")]);
    reads("limit", &[("1.5g", "1536M"), (".5K", "512"), ("0.1k", "103"), ("2 gigabytes", "2G")]);
    reads("limit", &[("1_048_576", "1M"), ("4097 bytes", "4097"), ("4096.0", "4K")]);
    reads("limit", &[("Unlimited", "unlimited"), ("0x1000", "4K")]);
    reads("idle_limit", &[("0", "0")]);
}

#[test]
fn a_size_that_is_unclear_or_out_of_range_is_refused() {
    refuses(
        "limit",
        &["", "0", "-1", "M", ".", "1.5", "1.000", "1,000", "1,5G", "1 000", "1.2.3K"],
    );
    refuses("limit", &["64X", "64 M B", "1e9", "50%", "16777216T", "99999999999999999999999"]);
    refuses("segment_size", &["0", "unlimited"]);
    refuses("prefault_threads", &["0", "1.5", "2K", "many"]);
}

#[test]
fn a_time_is_read_as_people_type_it_and_needs_its_unit() {
    reads("idle_timeout", &[("10 Seconds", "10s"), ("1.5min", "90s"), (".25 s", "250ms")]);
    reads("idle_timeout", &[("2H", "7200s"), ("3 µs", "3000ns"), ("0", "0s"), ("Never", "never")]);
    refuses("idle_timeout", &["10", "off", "-1s", "s", "1,5s", "1 min 30 s", "9999999999999h"]);
}

#[test]
fn placement_and_policies_are_read_or_refused() {
    reads("prefault", &[("ON", "yes"), ("y", "yes"), ("False", "no"), ("0", "no")]);
    refuses("prefault", &["maybe", "2", "yes no"]);
    reads("huge_pages", &[("yes", "prefer:2M"), ("THP", "prefer:transparent"), ("off", "off")]);
    reads("huge_pages", &[("1G", "prefer:1G"), ("require: 1024M", "require:1G")]);
    refuses("huge_pages", &["4M", "require:4K", "prefer:require"]);
    reads("numa", &[("Local", "local"), ("preferred 1", "prefer:1"), ("bind:1023", "bind:1023")]);
    reads("numa", &[("interleave:3,0-1", "interleave:0-1,3"), ("none", "off")]);
    refuses("numa", &["0", "1", "bind", "bind:", "bind:2-1", "bind:1024", "prefer:0,1"]);
    refuses("numa", &["default:0", "off:0", "local:1", "bind:-1"]);
    reads("cache_policy", &[("deregister_on_release", "deregister-on-release")]);
    refuses("cache_policy", &["lru"]);
    refuses("sub_allocator", &["basic, limit 64M", "basic huge pages on", "a/b"]);
}

#[test]
fn an_unknown_name_is_named_beside_the_known_ones() {
    for text in ["limt=1M", "prefault=on limt=1M", "prefault=on,limt = 1M"] {
        let error = text.parse::<Settings>().unwrap_err().to_string();
        assert!(error.starts_with("unknown setting: \"limt\""), "{error}");
        assert!(Settings::all().iter().all(|it| error.contains(it.name())), "{error}");
    }
    let error = "limit: 1M".parse::<Settings>().unwrap_err().to_string();
    assert_eq!(error, "expected name=value: found \"limit: 1M\"");
}

#[test]
fn a_later_value_wins_and_default_unsets() {
    let mut settings: Settings = "limit=1M prefault=on limit=2M".parse().unwrap();
    settings.read("prefault=default").unwrap();
    assert_eq!(settings.to_string(), "limit=2M");
    assert_eq!(" \n# nothing\n".parse(), Ok(Settings::new()));
}

#[test]
fn no_style_changes_the_meaning_and_no_damage_crashes() {
    let mut rng = fastrand::Rng::with_seed(3);
    let marks: Vec<char> = "=,;#\"' \n\x1b-:.09İß\u{feff}é".chars().collect();
    for seed in 0..2000 {
        let damage: String = (0..rng.usize(..4)).filter_map(|_| rng.choice(&marks)).collect();
        model::check_seed(seed, &damage);
    }
}

#[test]
fn the_manual_lists_every_setting_with_its_default() {
    let manual = include_str!("../../docs/settings.md");
    for setting in Settings::all() {
        let row = format!("| `{}` | {} |", setting.name(), setting.default_value());
        assert!(manual.contains(&row), "{row}");
    }
}

#[test]
#[cfg(feature = "serde")]
fn a_configuration_file_holds_the_same_values() {
    let json =
        r#"{"limit": 1048576, "prefault": true, "sub-allocator": ["x", "basic"], "numa": null}"#;
    let settings: Settings = serde_json::from_str(json).unwrap();
    let written = serde_json::to_string(&settings).unwrap();
    assert_eq!(written, r#"{"sub_allocator":"x,basic","limit":"1M","prefault":"yes"}"#);
    assert_eq!(serde_json::from_str::<Settings>(&written).unwrap(), settings);
    let error = serde_json::from_str::<Settings>(r#"{"limit": -1}"#).unwrap_err();
    assert!(error.to_string().starts_with("bad value: limit=\"-1\""), "{error}");
}
