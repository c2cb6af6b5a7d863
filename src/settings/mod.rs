//! Settings as text, so that operators can tune a program without rebuilding it.
//!
//! Nothing is read unless the program asks. `docs/settings.md` and `pinpool info` list the names.

mod apply;
mod keys;
#[cfg(feature = "serde")]
mod serde;
mod text;
mod values;

use std::fmt;
use std::str::FromStr;

use pinpool_core::{Error, ErrorKind};

#[doc(hidden)]
pub use keys::Scope;
pub use keys::Setting;
use text::{Entry, quote};

/// Values for some of the settings. Applying them changes only what they name, so what the program
/// has set on a builder is the default.
///
/// They display as text that reads back the same. Under the `serde` feature they are a map from
/// names to values. Reading allocates; nothing here blocks.
///
/// ```
/// use pinpool::Pool;
/// use pinpool::posix::Mmap;
/// use pinpool::settings::Settings;
///
/// let mut settings: Settings = "limit = 64 MiB, Prefault=on".parse()?;
/// assert_eq!(settings.to_string(), "limit=64M; prefault=yes");
/// settings.read_env()?; // PINPOOL_LIMIT=1.5g would win
///
/// let builder = Pool::builder(settings.mmap(Mmap::new()));
/// let pool = settings.pool(builder, |fallback| eprintln!("{fallback}"))?.build()?;
/// let buffer = pool.alloc(4096)?;
/// # Ok::<(), pinpool::Error>(())
/// ```
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Settings(keys::Values);

impl Settings {
    /// Sets nothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// Every setting that there is.
    pub fn all() -> &'static [Setting] {
        keys::ALL
    }

    /// The settings in the `PINPOOL_*` variables. See [`read_env`](Self::read_env).
    pub fn from_env() -> Result<Self, Error> {
        let mut settings = Self::new();
        settings.read_env().map(|()| settings)
    }

    /// Takes in `name=value` pairs, separated by spaces, commas, semicolons or lines, with `#`
    /// comments. A later value replaces an earlier one. After an error nothing has changed.
    pub fn read(&mut self, text: &str) -> Result<(), Error> {
        let mut next = self.clone();
        for entry in text::entries(text, keys::exists) {
            match entry {
                Entry::Pair { name, value } => next.set(name, value)?,
                Entry::Stray(text) => {
                    return Err(invalid("expected name=value", format!("found {}", quote(text))));
                }
            }
        }
        *self = next;
        Ok(())
    }

    /// Takes in every variable whose name starts with `PINPOOL_`. An empty one counts as unset,
    /// and an unknown one is an error. After an error nothing has changed.
    pub fn read_env(&mut self) -> Result<(), Error> {
        let lossy = |text: std::ffi::OsString| text.to_string_lossy().into_owned();
        let mut variables: Vec<_> =
            std::env::vars_os().map(|(k, v)| (lossy(k), lossy(v))).collect();
        variables.retain(|(name, value)| {
            name.to_uppercase().starts_with("PINPOOL_") && !value.trim().is_empty()
        });
        // Of two spellings, upper case comes last and wins.
        variables.sort_by(|a, b| b.cmp(a));
        let mut next = self.clone();
        variables.iter().try_for_each(|(name, value)| next.set(name, value))?;
        *self = next;
        Ok(())
    }

    /// Sets one setting, or with the value `default` unsets it.
    pub fn set(&mut self, name: &str, value: &str) -> Result<(), Error> {
        let setting = keys::find(name).ok_or_else(|| {
            let names: Vec<_> = keys::ALL.iter().map(Setting::name).collect();
            invalid("unknown setting", format!("{}; there are {}", quote(name), names.join(", ")))
        })?;
        let outcome = match &*text::trim(value).to_lowercase() {
            "" => None,
            "default" => (setting.set)(&mut self.0, None),
            folded => (setting.set)(&mut self.0, Some(folded)),
        };
        outcome.ok_or_else(|| {
            let (name, choices) = (text::trim(name).escape_debug(), setting.choices());
            invalid("bad value", format!("{name}={}; it takes {choices}", quote(value)))
        })
    }

    /// The value of a setting in its usual spelling, if it is set.
    pub fn get(&self, name: &str) -> Option<String> {
        (keys::find(name)?.get)(&self.0)
    }

    /// Those that are set and are for none of `scopes`, each with its value.
    #[doc(hidden)]
    pub fn outside(&self, scopes: &[Scope]) -> Vec<(&'static str, String)> {
        let is_inside = |name| keys::find(name).is_some_and(|it| scopes.contains(&it.scope));
        self.pairs().filter(|(name, _)| !is_inside(name)).collect()
    }

    fn pairs(&self) -> impl Iterator<Item = (&'static str, String)> {
        keys::ALL.iter().filter_map(|setting| Some((setting.name(), (setting.get)(&self.0)?)))
    }
}

fn invalid(what: &'static str, detail: String) -> Error {
    Error::new(ErrorKind::InvalidArgument, what).with_detail(detail)
}

impl FromStr for Settings {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let mut settings = Self::new();
        settings.read(text).map(|()| settings)
    }
}

impl fmt::Display for Settings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let pairs: Vec<_> = self.pairs().map(|(name, value)| format!("{name}={value}")).collect();
        f.write_str(&pairs.join("; "))
    }
}

impl fmt::Debug for Settings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.pairs()).finish()
    }
}
