//! What a caller can ask of the registrations that are there: keep, give up, flush and count them.

use super::{Lock, SharedCache};
use crate::cache::device;
use crate::cache::entry::{BY_ADDRESS, DEVICE, EntryRef, LIVE, Overlaps, Status};
use crate::cache::options::Rules;
use crate::cache::read_side::Hold;
use crate::cache::reentry::Call;
use crate::cache::stats::CacheStats;
use crate::{Error, ErrorKind};

const PATROL_STEPS: usize = 3;

impl SharedCache {
    /// Makes all of `held` persistent, or none.
    pub(crate) fn persist(
        &self,
        held: impl Iterator<Item = EntryRef> + Clone,
    ) -> Result<(), Error> {
        let mut lock = self.lock();
        let can_keep = held.clone().all(|entry| entry.status.get() == Status::Live);
        held.filter(|_| can_keep).for_each(|entry| lock.table.persist(entry));
        self.unlock(lock);
        if !can_keep {
            return Err(Error::new(ErrorKind::Unsupported, "the cache cannot keep this memory")
                .with_cure("hold a guard instead"));
        }
        Ok(())
    }

    pub(crate) fn unpersist(&self, addr: usize, len: usize) -> Result<(), Error> {
        self.admit(addr, len)?;
        let (call, mut lock) = (self.enter()?, self.lock());
        let walk = || Overlaps::new(addr, addr + len);
        lock.table.each_live(walk(), |table, entry| {
            if entry.persistent.get() {
                table.withdraw(&self.read, entry);
            }
        });
        self.finish_unpinning(&call, lock, walk())
    }

    /// Takes in all that the cache can find out, and deregisters what is dead or failed before.
    /// With `evicts`, so it does with everything idle.
    pub(crate) fn flush(&self, evicts: bool) -> Result<(), Error> {
        self.refuse_if_forked()?;
        let call = self.enter()?;
        self.backends.watcher.catch_up();
        let (mut lock, mut walk) = (self.lock(), Overlaps::all());
        while let Some(entry) = lock.table.next(&mut walk) {
            lock = self.drop_if_outdated(lock, entry);
        }
        lock.table.retry_failed(&self.read, false);
        while evicts && lock.table.evict_oldest(&self.read) {}
        self.finish_unpinning(&call, lock, Overlaps::all())
    }

    /// Looks at the next few entries, for a miss of device memory. A registration can keep freed device
    /// memory from being used again, so these go faster than misses add them.
    pub(super) fn drop_some_freed(&self) {
        let mut lock = self.lock();
        for _ in 0..PATROL_STEPS {
            let locked = &mut *lock;
            match locked.table.next(&mut locked.patrol) {
                Some(entry) if entry.state.has(DEVICE) => lock = self.drop_if_outdated(lock, entry),
                Some(_) => {}
                None => locked.patrol = Overlaps::all(),
            }
        }
        let _ = self.run_deregisters(lock);
    }

    /// Lets go of the lock while it asks the backends.
    fn drop_if_outdated<'a>(&'a self, mut lock: Lock<'a>, entry: EntryRef) -> Lock<'a> {
        if !entry.state.try_hold(LIVE) {
            return lock;
        }
        drop(lock);
        let hold = Hold::counted(entry);
        let is_outdated =
            self.call_backend(|| self.is_outdated(entry), |table| self.release_locked(table, hold));
        lock = self.lock();
        if is_outdated {
            lock.table.invalidate(&self.read, entry);
        }
        self.release_locked(&mut lock.table, hold);
        lock
    }

    /// Whether a held entry's device allocation is gone, or its key lacks a newly added registrar.
    fn is_outdated(&self, entry: EntryRef) -> bool {
        let find = self.backends.find_allocation.as_deref().filter(|_| entry.state.has(DEVICE));
        self.backends.keys.is_behind(entry)
            || find.is_some_and(|find| {
                let was = entry.segment();
                let now = device::holding(find, was.as_ptr(), was.len()).ok().flatten();
                now.is_none_or(|now| !device::is_unchanged(&now, &was))
            })
    }

    /// Deregisters what is queued, and waits for the pins by address of `walk` that other threads
    /// have taken.
    fn finish_unpinning(
        &self,
        call: &Call<'_>,
        lock: Lock<'_>,
        mut walk: Overlaps,
    ) -> Result<(), Error> {
        let result = self.run_deregisters(lock);
        while self.read.subscription.pins_by_address()
            && let Some(entry) = self.next_entry(&mut walk)
        {
            if entry.state.has(BY_ADDRESS) {
                self.wait_until_unpinned(call, entry)?;
            }
        }
        result
    }

    pub(crate) fn stats(&self) -> CacheStats {
        if self.is_forked() {
            return CacheStats::default();
        }
        let _ = self.enter().map(|_call| self.backends.watcher.catch_up());
        let lock = self.lock();
        let (stats, rules) = (lock.table.stats(), lock.rules);
        self.unlock(lock);
        let listeners =
            self.read.subscription.bytes() * (1 + usize::from(self.read.heap.is_some()));
        let records = size_of::<Self>() + listeners + self.read.index.bytes();
        CacheStats {
            hits: self.read.hazards.hits(),
            max_regions: rules.max_regions,
            max_bytes: rules.max_bytes,
            side_table_bytes: stats.side_table_bytes + records,
            ..stats
        }
    }

    pub(crate) fn rules(&self) -> Rules {
        self.locked.lock().rules
    }

    pub(crate) fn monitor_error(&self) -> Option<Error> {
        self.refuse_if_forked().err().or_else(|| self.locked.lock().monitor_error.clone())
    }
}
