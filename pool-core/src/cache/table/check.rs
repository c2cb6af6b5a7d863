//! Tests the table's invariants, in test, fuzz and model builds.

use super::{Table, Usage};
use crate::cache::entry::{BY_ADDRESS, KEEP, LIVE, Overlaps, Status};
use crate::cache::read_side::ReadSide;

impl Table {
    /// Checks a small, young table each time, and any other so seldom that a miss pays a constant.
    /// Loom would explore each of the checker's loads, so there it runs only when a cache ends.
    pub(crate) fn check_now_and_then(&self, read: &ReadSide) {
        let (size, misses) = (self.store.capacity() as u64, self.stats.misses);
        let is_due =
            size <= 32 && misses < 500 || misses.is_multiple_of(size.next_power_of_two() * 4);
        if is_due && !cfg!(loom) {
            self.check(read);
        }
    }

    pub(crate) fn check(&self, read: &ReadSide) {
        let [mut pinned, mut leaving, mut withheld] = [Usage::default(); 3];
        let [mut all, mut indexed, mut evictable, mut failed] = [0; 4];
        for entry in self.walk(Overlaps::all()) {
            let (status, has) = (entry.status.get(), |flags| entry.state.has(flags));
            match status {
                Status::Free => panic!("a free entry is in the table"),
                Status::Deregistering => leaving.add(entry),
                Status::Failed | Status::Stuck => withheld.add(entry),
                Status::Registering | Status::Live => {
                    let found = read.index.find(entry.start(), |it| (it == entry).then_some(()));
                    assert!(found.is_some(), "an entry cannot hear of invalidations");
                    indexed += 1;
                }
                Status::RegisteringOnce | Status::Retired | Status::Ended => {}
            }
            if status != Status::Ended {
                pinned.add(entry);
            }
            let is_live = status == Status::Live;
            assert_eq!(has(LIVE), is_live && (entry.persistent.get() || !has(BY_ADDRESS)));
            assert!(!is_live || !entry.persistent.get() || has(KEEP));
            evictable += usize::from(is_live && has(KEEP) && !entry.persistent.get());
            failed += usize::from(status == Status::Failed);
            all += 1;
        }
        assert_eq!((pinned, leaving), (self.pinned, self.leaving));
        assert_eq!(withheld.bytes, self.stats.withheld_bytes);
        assert_eq!(read.index.check(&self.writer), indexed);
        assert_eq!(self.store.free().iter().count() + all, self.store.capacity());
        assert!(self.store.free().iter().all(|entry| entry.status.get() == Status::Free));
        assert!(self.queue.iter().all(|entry| entry.status.get() == Status::Deregistering));
        assert!(self.failed.iter().all(|entry| entry.status.get() == Status::Failed));
        assert!(self.ages.since(0).all(|entry| entry.state.has(LIVE) && !entry.persistent.get()));
        assert_eq!((self.failed.iter().count(), self.ages.since(0).count()), (failed, evictable));
    }
}
