//! Where entries come from. They are recycled, and freed only with the cache.

use super::record::{Chunk, EntryRef};

const SMALLEST_CHUNK: usize = if cfg!(loom) { 4 } else { 16 };
/// A chunk adds this fraction to the entries, so that few are spare.
const GROWTH: usize = 32;

/// A stack of entries, none of them live.
#[derive(Default)]
pub(crate) struct List(Option<EntryRef>);

impl List {
    pub(crate) fn push(&mut self, entry: EntryRef) {
        entry.by_age[0].set(self.0.replace(entry));
    }

    pub(crate) fn pop(&mut self) -> Option<EntryRef> {
        let entry = self.0?;
        self.0 = entry.by_age[0].take();
        Some(entry)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    #[cfg(any(test, fuzzing, loom, all(feature = "testing", debug_assertions)))]
    pub(crate) fn iter(&self) -> impl Iterator<Item = EntryRef> {
        core::iter::successors(self.0, |entry| entry.by_age[0].get())
    }
}

/// It never allocates: its owner brings the chunks.
#[derive(Default)]
pub(crate) struct Store {
    free: List,
    /// The entries and the bytes of all chunks.
    count: usize,
    bytes: usize,
    newest: Option<Chunk>,
}

impl Store {
    pub(crate) fn bytes(&self) -> usize {
        self.bytes
    }

    #[cfg(any(test, fuzzing, loom, all(feature = "testing", debug_assertions)))]
    pub(crate) fn capacity(&self) -> usize {
        self.count
    }

    pub(crate) fn free(&self) -> &List {
        &self.free
    }

    /// How many entries the next chunk should have.
    pub(crate) fn next_chunk(&self) -> usize {
        SMALLEST_CHUNK.max(self.count / GROWTH)
    }

    pub(crate) fn add(&mut self, mut chunk: Chunk) {
        for entry in chunk.entries().rev() {
            self.free.push(entry);
            self.count += 1;
        }
        self.bytes += chunk.bytes();
        *chunk.older() = self.newest.take();
        self.newest = Some(chunk);
    }

    pub(crate) fn take(&mut self) -> Option<EntryRef> {
        self.free.pop()
    }

    pub(crate) fn give_back(&mut self, entry: EntryRef) {
        self.free.push(entry);
    }
}

impl Drop for Store {
    fn drop(&mut self) {
        while let Some(mut chunk) = self.newest.take() {
            self.newest = chunk.older().take();
        }
    }
}
