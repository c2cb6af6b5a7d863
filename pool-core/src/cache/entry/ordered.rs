//! The two orders of entries, as treaps whose links lie in the entries.

use core::marker::PhantomData;

use super::record::{EntryRef, Link};

pub(crate) trait Order {
    /// Unique, and constant while the entry is in the set.
    type Key: Ord + Copy;

    fn key(entry: EntryRef) -> Self::Key;
    fn links<'a>(entry: EntryRef) -> &'a [Link; 2];
}

/// By size class and then by address. Within a class, whatever overlaps a range starts near it.
pub(crate) struct ByAddress;

impl Order for ByAddress {
    type Key = (u32, usize, usize);

    fn key(entry: EntryRef) -> Self::Key {
        (entry.level(), entry.start(), entry.id())
    }

    fn links<'a>(entry: EntryRef) -> &'a [Link; 2] {
        &entry.get().by_address
    }
}

/// Oldest first.
pub(crate) struct ByAge;

impl Order for ByAge {
    type Key = (u64, usize);

    fn key(entry: EntryRef) -> Self::Key {
        (entry.queued.get(), entry.id())
    }

    fn links<'a>(entry: EntryRef) -> &'a [Link; 2] {
        &entry.get().by_age
    }
}

/// An ordered set that never allocates. Each operation takes expected logarithmic time.
pub(crate) struct Ordered<O> {
    root: Link,
    order: PhantomData<O>,
}

fn priority(entry: EntryRef) -> u64 {
    // Loom replays runs, so there the shape must not depend on addresses.
    const ODD: u64 = if cfg!(loom) { 0 } else { 0x9e37_79b9_7f4a_7c15 };
    let mixed = (entry.id() as u64).wrapping_mul(ODD);
    (mixed ^ mixed >> 32).wrapping_mul(ODD)
}

impl<O: Order> Ordered<O> {
    pub(crate) fn new() -> Self {
        Self { root: Link::new(None), order: PhantomData }
    }

    pub(crate) fn insert(&mut self, entry: EntryRef) {
        let key = O::key(entry);
        let mut link = &self.root;
        while let Some(above) = link.get().filter(|&other| priority(other) > priority(entry)) {
            link = &O::links(above)[usize::from(key > O::key(above))];
        }
        // What hung here is split into the entry's two subtrees.
        let mut rest = link.replace(Some(entry));
        let mut ends = O::links(entry).each_ref();
        while let Some(other) = rest {
            let side = usize::from(O::key(other) > key);
            ends[side].set(Some(other));
            ends[side] = &O::links(other)[1 - side];
            rest = ends[side].get();
        }
        ends.iter().for_each(|end| end.set(None));
    }

    /// Does nothing if the entry is not in the set.
    pub(crate) fn remove(&mut self, entry: EntryRef) {
        let key = O::key(entry);
        let mut link = &self.root;
        while link.get() != Some(entry) {
            let Some(above) = link.get() else { return };
            link = &O::links(above)[usize::from(key > O::key(above))];
        }
        let mut halves = O::links(entry).each_ref().map(Link::take);
        while let [Some(low), Some(high)] = halves {
            let side = usize::from(priority(high) > priority(low));
            let top = [low, high][side];
            link.set(Some(top));
            link = &O::links(top)[1 - side];
            halves[side] = link.get();
        }
        link.set(halves[0].or(halves[1]));
    }

    /// The first entry whose key is at least `key`.
    pub(crate) fn ceiling(&self, key: O::Key) -> Option<EntryRef> {
        let (mut next, mut best) = (self.root.get(), None);
        while let Some(entry) = next {
            let is_below = O::key(entry) < key;
            if !is_below {
                best = Some(entry);
            }
            next = O::links(entry)[usize::from(is_below)].get();
        }
        best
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
