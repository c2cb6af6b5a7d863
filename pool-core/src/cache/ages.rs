//! The order of eviction: hits stamp entries with no lock, and the order follows when it is needed.

use super::entry::{ByAge, EntryRef};
use crate::ordered::Ordered;
use crate::sync::atomic::AtomicUsize;
use crate::sync::atomic::Ordering::Relaxed;

/// Counts recorded uses.
#[derive(Default)]
pub(super) struct Clock {
    /// The time of the last miss. An entry is stamped only at its first hit since then, so that hits
    /// alone write nothing shared.
    epoch: AtomicUsize,
    time: AtomicUsize,
}

impl Clock {
    #[inline(always)]
    pub(super) fn note_hit(&self, entry: EntryRef) {
        if (entry.stamp.load(Relaxed).wrapping_sub(self.epoch.load(Relaxed)) as isize) < 0 {
            self.stamp(entry);
        }
    }

    pub(super) fn note_miss(&self, entry: EntryRef) {
        self.stamp(entry);
        self.epoch.store(self.time.load(Relaxed), Relaxed);
    }

    #[cold]
    fn stamp(&self, entry: EntryRef) {
        entry.stamp.store(self.time.fetch_add(1, Relaxed), Relaxed);
    }
}

/// The entries that may be evicted once they are idle, by the stamp that each had when it was queued.
pub(super) struct Ages {
    order: Ordered<ByAge>,
    /// The clock's time, in enough bits not to wrap.
    now: u64,
}

impl Ages {
    pub(super) fn new() -> Self {
        Self { order: Ordered::new(), now: 0 }
    }

    /// A time of the clock, which is near its present one, in 64 bits.
    fn widen(&mut self, clock: &Clock, time: usize) -> u64 {
        let near = |now: u64, time: usize| {
            now.saturating_add_signed(time.wrapping_sub(now as usize) as isize as i64)
        };
        self.now = near(self.now, clock.time.load(Relaxed));
        near(self.now, time)
    }

    pub(super) fn insert(&mut self, clock: &Clock, entry: EntryRef) {
        entry.queued.set(self.widen(clock, entry.stamp.load(Relaxed)));
        self.order.insert(entry);
    }

    /// Does nothing if the entry is not here.
    pub(super) fn remove(&mut self, entry: EntryRef) {
        self.order.remove(entry);
    }

    /// The entries queued at `time` or later, oldest first.
    pub(super) fn since(&self, time: u64) -> impl Iterator<Item = EntryRef> {
        let next = |entry: &EntryRef| self.order.ceiling((entry.queued.get(), entry.id() + 1));
        core::iter::successors(self.order.ceiling((time, 0)), next)
    }

    /// The least recently used entry that `close` accepts.
    pub(super) fn find_oldest(
        &mut self,
        clock: &Clock,
        mut close: impl FnMut(EntryRef) -> bool,
    ) -> Option<EntryRef> {
        // Entries that turn out to be in use go behind this, so each is looked at once.
        let began = self.widen(clock, clock.time.load(Relaxed));
        while let Some(entry) = self.order.ceiling((0, 0)).filter(|e| e.queued.get() < began) {
            if entry.queued.get() as usize == entry.stamp.load(Relaxed) {
                if close(entry) {
                    return Some(entry);
                }
                clock.stamp(entry);
            }
            self.remove(entry);
            self.insert(clock, entry);
        }
        // Racing hits may have stamped every idle entry since it began.
        self.since(began).find(|&entry| close(entry))
    }
}
