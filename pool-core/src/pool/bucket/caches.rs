//! The list of a pool's thread caches.

use super::bins::{LocalBins, Owner, Tally};
use crate::pool::records::{List, Rec};
use crate::pool::stats::PoolStats;

/// Invariants: every listed cache has the tag `tag`, and the spare is listed.
pub(in crate::pool) struct Caches {
    list: List<LocalBins>,
    tag: usize,
    /// A cache for a thread that only frees, and so may not allocate one itself.
    spare: Option<Rec<LocalBins>>,
    wants_spare: bool,
}

impl Caches {
    pub(in crate::pool) fn new(tag: usize) -> Self {
        Self { list: List::default(), tag, spare: None, wants_spare: false }
    }

    pub(in crate::pool) fn add(&mut self, cache: Rec<LocalBins>, owner: Owner) {
        cache.set_tag(self.tag);
        cache.owner.set(owner);
        self.list.push(cache);
    }

    pub(in crate::pool) fn remove(&mut self, cache: Rec<LocalBins>) {
        self.list.remove(cache);
    }

    pub(in crate::pool) fn iter(&self) -> impl Iterator<Item = Rec<LocalBins>> + use<> {
        self.list.iter()
    }

    pub(in crate::pool) fn of(&self, owner: Owner) -> impl Iterator<Item = Rec<LocalBins>> + use<> {
        self.iter().filter(move |cache| cache.owner.get() == owner)
    }

    /// Opens or closes every cache.
    pub(in crate::pool) fn set_tags(&mut self, tag: usize) {
        self.tag = tag;
        self.iter().for_each(|cache| cache.set_tag(tag));
    }

    /// Gives the spare to `owner`. If there is none, the next allocation is asked to make one.
    pub(in crate::pool) fn take_spare(&mut self, owner: Owner) -> Option<Rec<LocalBins>> {
        self.wants_spare = self.spare.is_none();
        self.spare.take().inspect(|cache| cache.owner.set(owner))
    }

    #[inline]
    pub(in crate::pool) fn wants_spare(&self) -> bool {
        self.wants_spare
    }

    /// Says whether the caller should make a spare.
    pub(in crate::pool) fn take_wish_for_spare(&mut self) -> bool {
        core::mem::take(&mut self.wants_spare) && self.spare.is_none()
    }

    /// Returns the spare that it replaces, which is then the caller's.
    pub(in crate::pool) fn set_spare(&mut self, cache: Rec<LocalBins>) -> Option<Rec<LocalBins>> {
        self.spare.replace(cache)
    }

    pub(in crate::pool) fn tally(&self) -> Tally {
        let mut tally = Tally::default();
        self.iter().for_each(|cache| cache.add_to(&mut tally));
        tally
    }

    pub(in crate::pool) fn report(&self, stats: &mut PoolStats) {
        stats.side_table_bytes += self.iter().map(|cache| cache.bytes()).sum::<usize>();
    }

    pub(in crate::pool) fn check(&self) {
        assert!(self.iter().all(|cache| cache.tag() == self.tag));
        assert!(self.spare.is_none_or(|spare| self.iter().any(|cache| cache == spare)));
    }
}
