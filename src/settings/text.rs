//! Splits text into names and values, however they are spaced, separated or quoted.

/// What a line holds between its separators.
#[derive(Debug, PartialEq)]
pub(super) enum Entry<'a> {
    Pair {
        name: &'a str,
        value: &'a str,
    },
    /// Text with no `=`.
    Stray(&'a str),
}

/// Values may hold spaces and commas, so the text is cut before each name rather than at those.
pub(super) fn entries(text: &str, is_setting: fn(&str) -> bool) -> Vec<Entry<'_>> {
    let mut entries = Vec::new();
    let lines = text.split(['\n', '\r']).map(|line| line.split('#').next().unwrap_or(line));
    for part in lines.flat_map(|line| line.split(';')).map(trim).filter(|part| !part.is_empty()) {
        let Some((mut name, mut rest)) = part.split_once('=') else {
            entries.push(Entry::Stray(part));
            continue;
        };
        while let Some((between, after)) = rest.split_once('=') {
            let (value, next) = between.split_at(start_of_name(between, is_setting));
            entries.push(Entry::Pair { name: trim(name), value: trim(value) });
            (name, rest) = (next, after);
        }
        entries.push(Entry::Pair { name: trim(name), value: trim(rest) });
    }
    entries
}

/// Where the name at the end of `text` starts: at the longest run of words that names a setting,
/// or else at the last word.
fn start_of_name(text: &str, is_setting: fn(&str) -> bool) -> usize {
    const MOST_WORDS: usize = 5;
    let text = text.trim_end();
    let is_start = |&at: &usize| {
        !text[at..].starts_with(is_separator) && (at == 0 || text[..at].ends_with(is_separator))
    };
    let starts = || text.char_indices().rev().map(|(at, _)| at).filter(is_start);
    let known = starts().take(MOST_WORDS).filter(|&at| is_setting(&text[at..])).last();
    known.or(starts().next()).unwrap_or(0)
}

fn is_separator(c: char) -> bool {
    c.is_whitespace() || c == ','
}

/// Takes off the spaces, commas, quotes and byte-order mark around a name or a value.
pub(super) fn trim(text: &str) -> &str {
    text.trim_matches(|c| is_separator(c) || "\"'“”‘’\u{feff}".contains(c))
}

/// A name in lower case, without the marks between its words or a shell's prefixes.
pub(super) fn fold_name(name: &str) -> String {
    let mut folded = trim(name).to_lowercase();
    folded.retain(|c| !c.is_whitespace() && !"_-.".contains(c));
    let name = folded.strip_prefix("export").unwrap_or(&folded);
    name.strip_prefix("pinpool").unwrap_or(name).to_owned()
}

/// `text` for an error message: quoted, on one line, and short.
pub(super) fn quote(text: &str) -> String {
    const MOST: usize = 60;
    let shown: String = text.chars().take(MOST).collect();
    format!("{shown:?}{}", if shown.len() < text.len() { "..." } else { "" })
}
