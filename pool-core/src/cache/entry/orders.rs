//! The two orders that entries are kept in, and a walk over those that overlap a range.

use super::record::{EntryRef, Link};
use crate::ordered::{Order, Ordered};

/// By size class and then by address. Within a class, whatever overlaps a range starts near it.
pub(crate) struct ByAddress;

impl Order for ByAddress {
    type Item = EntryRef;
    type Key = (u32, usize, usize);

    fn key(entry: EntryRef) -> Self::Key {
        (entry.level(), entry.start(), entry.id())
    }

    fn id(entry: EntryRef) -> usize {
        entry.id()
    }

    fn links(entry: &EntryRef) -> &[Link; 2] {
        &entry.by_address
    }
}

/// Oldest first.
pub(crate) struct ByAge;

impl Order for ByAge {
    type Item = EntryRef;
    type Key = (u64, usize);

    fn key(entry: EntryRef) -> Self::Key {
        (entry.queued.get(), entry.id())
    }

    fn id(entry: EntryRef) -> usize {
        entry.id()
    }

    fn links(entry: &EntryRef) -> &[Link; 2] {
        &entry.by_age
    }
}

/// A walk over the entries that overlap a range. The set may change between steps.
pub(crate) struct Overlaps {
    start: usize,
    end: usize,
    from: <ByAddress as Order>::Key,
}

impl Overlaps {
    pub(crate) fn new(start: usize, end: usize) -> Self {
        Self { start, end, from: (0, 0, 0) }
    }

    pub(crate) fn all() -> Self {
        Self::new(0, usize::MAX)
    }

    pub(crate) fn next(&mut self, set: &Ordered<ByAddress>) -> Option<EntryRef> {
        loop {
            let entry = set.ceiling(self.from)?;
            let (level, start, id) = ByAddress::key(entry);
            let nearest = self.start.saturating_sub((1 << level) - 1);
            if start < nearest {
                self.from = (level, nearest, 0);
            } else if start >= self.end {
                self.from = (level + 1, 0, 0);
            } else {
                self.from = (level, start, id + 1);
                if entry.end() > self.start {
                    return Some(entry);
                }
            }
        }
    }
}
