//! The keys that a list of registrars made for one range.

use alloc::boxed::Box;
use alloc::sync::Arc;
use core::fmt;

use spin::mutex::SpinMutex;

use super::Progress;
use super::member::{Label, Registration};
use crate::Error;

/// What one member did for a range. Older and newer sets of a segment share it.
#[derive(Clone)]
pub(super) struct Entry {
    label: Arc<Label>,
    outcome: Outcome,
}

#[derive(Clone)]
pub(super) enum Outcome {
    Registered(Arc<Registration>),
    Skipped(Arc<Error>),
    /// The member had been removed.
    Absent,
}

impl Entry {
    pub(super) fn new(label: Arc<Label>, outcome: Outcome) -> Self {
        Self { label, outcome }
    }

    #[inline]
    pub(super) fn registration(&self) -> Option<&Registration> {
        match &self.outcome {
            Outcome::Registered(registration) => Some(registration),
            _ => None,
        }
    }

    #[inline]
    fn key<K: 'static>(&self) -> Option<&K> {
        self.registration().filter(|_| !self.label.is_removed())?.key.get()
    }
}

/// The keys from a [`RegistrarList`](super::RegistrarList), in the order of its members.
///
/// A look-up gives `None` if the member is unknown, has not registered this range yet, was skipped,
/// has been removed, or has another type of key. None of them locks, allocates or calls a registrar.
pub struct KeyList {
    pub(super) entries: Box<[Entry]>,
    /// How far a direct call of `deregister` came before it failed.
    pub(super) progress: SpinMutex<Progress>,
}

impl KeyList {
    pub(super) fn new(entries: Box<[Entry]>) -> Self {
        Self { entries, progress: SpinMutex::default() }
    }

    /// The key of the member called `name`, by a scan of the names.
    pub fn get<K: 'static>(&self, name: &str) -> Option<&K> {
        self.entries.iter().filter(|entry| *entry.label.name == *name).find_map(Entry::key)
    }

    /// The key of the member at `index`, which `push` returned. This is a few loads.
    #[inline]
    pub fn at<K: 'static>(&self, index: usize) -> Option<&K> {
        self.entries.get(index)?.key()
    }

    /// The first key of type `K`.
    #[inline]
    pub fn first<K: 'static>(&self) -> Option<&K> {
        self.entries.iter().find_map(Entry::key)
    }

    /// The names of the members that gave a key.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.outcomes().filter(|(_, outcome)| outcome.is_ok()).map(|(name, _)| name)
    }

    /// The optional members that refused this range, each with its error.
    pub fn skipped(&self) -> impl Iterator<Item = (&str, &Error)> {
        self.outcomes().filter_map(|(name, outcome)| Some((name, outcome.err()?)))
    }

    /// Those of the members that have not been removed.
    fn outcomes(&self) -> impl Iterator<Item = (&str, Result<(), &Error>)> {
        self.entries.iter().filter(|entry| !entry.label.is_removed()).filter_map(|entry| {
            let outcome = match &entry.outcome {
                Outcome::Registered(_) => Ok(()),
                Outcome::Skipped(error) => Err(&**error),
                Outcome::Absent => return None,
            };
            Some((&*entry.label.name, outcome))
        })
    }
}

impl fmt::Debug for KeyList {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.outcomes()).finish()
    }
}
