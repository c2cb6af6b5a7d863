//! What must hold of the settings' parser for any input.

use fastrand::Rng;
use pinpool::settings::Settings;

/// Any text is either refused with nothing changed, or read as settings that read back the same.
pub fn check_text(text: &str) {
    let before: Settings = "prefault=yes".parse().unwrap();
    let mut settings = before.clone();
    match settings.read(text) {
        Ok(()) => assert_eq!(settings.to_string().parse(), Ok(settings), "{text:?}"),
        Err(error) => {
            assert_eq!(settings, before);
            assert!(!error.to_string().contains(['\n', '\x1b']), "{error}");
        }
    }
}

/// Text that says known values in a random style, and the name and usual spelling of each.
pub fn styled(rng: &mut Rng) -> (String, Vec<(&'static str, String)>) {
    let mut pick = |options: &[&'static str]| options[rng.usize(..options.len())];
    let number = [pick(&["1", "3", "5", "7", "9"]); 2].concat();
    let unit = pick(&["K", "M"]);
    let size =
        [&number, pick(&["", ".0"]), pick(&["", " "]), unit, pick(&["", "B", "iB"])].concat();
    let pairs = [
        ("huge_size", size.clone(), format!("{number}{unit}")),
        (
            "sub_allocator",
            pick(&["mine,basic", "mine basic", "mine, basic"]).into(),
            "mine,basic".into(),
        ),
        ("limit", size, format!("{number}{unit}")),
        (
            "numa",
            pick(&["bind:0-2,5", "bind 5, 0 - 2", "bind: 0 1 2 5"]).into(),
            "bind:0-2,5".into(),
        ),
        ("numa_best_effort", pick(&["on", "yes", "1", "true"]).into(), "yes".into()),
        ("idle_limit", pick(&["1.5g", "1536 mb", "0x6000_0000"]).into(), "1536M".into()),
        (
            "huge_pages",
            pick(&["require:2m", "require 2 MiB", "require"]).into(),
            "require:2M".into(),
        ),
        ("idle_timeout", pick(&["90s", "1.5 min", "90_000 ms"]).into(), "90s".into()),
        ("cache_policy", pick(&["leave pinned", "LeavePinned"]).into(), "leave-pinned".into()),
    ];
    let mut pairs = pairs.to_vec();
    rng.shuffle(&mut pairs);
    pairs.truncate(rng.usize(..=pairs.len()));

    let mut pick = |options: &[&'static str]| options[rng.usize(..options.len())];
    let mut text = pick(&["", "\u{feff}", "# limit=0\n"]).to_owned();
    for (name, value, _) in &pairs {
        let name = name.replace('_', pick(&["_", "-", " "]));
        let (prefix, equals) =
            (pick(&["", "pinpool_", "export PINPOOL_"]), pick(&["=", " = ", "\t=\u{a0}"]));
        let (quote, end) =
            (pick(&["", "\"", "'"]), pick(&[" ", ",", ", ", ";", "\n", "\r\n", " # x=1\n\n"]));
        text += &[prefix, &name, equals, quote, value, quote, end].concat();
    }
    let text = text.chars().map(|c| if rng.bool() { c.to_ascii_uppercase() } else { c }).collect();
    (text, pairs.into_iter().map(|(name, _, usual)| (name, usual)).collect())
}

/// The style makes no difference, and damage to the text is survived.
pub fn check_seed(seed: u64, damage: &str) {
    let mut rng = Rng::with_seed(seed);
    let (mut text, expected) = styled(&mut rng);
    let settings: Settings = text.parse().unwrap_or_else(|error| panic!("{text:?}: {error}"));
    for name in Settings::all().iter().map(|setting| setting.name()) {
        let usual = expected.iter().find(|pair| pair.0 == name).map(|pair| pair.1.clone());
        assert_eq!(settings.get(name), usual, "{name} in {text:?}");
    }
    text.insert_str(text.floor_char_boundary(rng.usize(..=text.len())), damage);
    check_text(&text);
}
