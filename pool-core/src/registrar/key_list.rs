//! The keys that a list of registrars made for one range.

use alloc::boxed::Box;
use alloc::sync::Arc;
use core::fmt;

use spin::mutex::SpinMutex;

use super::Progress;
use super::erased::AnyKey;
use crate::Error;

/// One member's key, or why it was skipped. Older and newer sets of a segment share it.
#[derive(Clone)]
pub(super) struct Entry {
    name: Arc<str>,
    outcome: Result<Arc<AnyKey>, Arc<Error>>,
}

impl Entry {
    pub(super) fn new(name: Arc<str>, outcome: Result<Arc<AnyKey>, Arc<Error>>) -> Self {
        Self { name, outcome }
    }

    #[inline]
    pub(super) fn any(&self) -> Option<&AnyKey> {
        self.outcome.as_deref().ok()
    }

    #[inline]
    fn key<K: 'static>(&self) -> Option<&K> {
        self.any()?.get()
    }
}

/// The keys from a [`RegistrarList`](super::RegistrarList), in the order of its members.
///
/// A look-up gives `None` if the member is unknown, has not registered this range yet, was skipped,
/// or has another type of key. None of them locks, allocates or calls a registrar.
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
        self.entries.iter().find(|entry| *entry.name == *name)?.key()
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
        self.entries.iter().filter(|entry| entry.outcome.is_ok()).map(|entry| &*entry.name)
    }

    /// The optional members that refused this range, each with its error.
    pub fn skipped(&self) -> impl Iterator<Item = (&str, &Error)> {
        self.entries
            .iter()
            .filter_map(|entry| Some((&*entry.name, &**entry.outcome.as_ref().err()?)))
    }
}

impl fmt::Debug for KeyList {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let outcomes =
            self.entries.iter().map(|entry| (&entry.name, entry.outcome.as_ref().map(drop)));
        f.debug_map().entries(outcomes).finish()
    }
}
