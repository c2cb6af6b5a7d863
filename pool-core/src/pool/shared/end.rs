//! Counts the handles and the caches that keep a pool, and ends it after the last free.
#![allow(unsafe_code)]

use core::mem::ManuallyDrop;
use core::ops::Deref;

use super::backend_call::BackendCall;
use super::pool::Shared;
use super::release::InHand;
use super::state::State;
use super::status::Life;
use crate::Error;
use crate::pool::bucket::{Closed, LocalBins, Owner};
use crate::pool::records::Rec;
use crate::sync::MutexGuard;
use crate::sync::atomic::Ordering::{AcqRel, Relaxed};
use crate::unwind::guarded;

/// The owner of a thread's cache, which keeps the pool's record. Dropping it returns the cache's
/// blocks and counts to the pool, which may end it.
pub(in crate::pool) struct OwnedCache(Rec<LocalBins>);

impl OwnedCache {
    pub(in crate::pool) fn into_rec(self) -> Rec<LocalBins> {
        ManuallyDrop::new(self).0
    }

    /// # Safety
    ///
    /// It came from [`into_rec`](Self::into_rec), and has been taken from the one place that held it.
    #[cfg(all(feature = "std", not(loom)))]
    pub(in crate::pool) unsafe fn from_rec(cache: Rec<LocalBins>) -> Self {
        Self(cache)
    }
}

impl Deref for OwnedCache {
    type Target = Rec<LocalBins>;

    #[inline(always)]
    fn deref(&self) -> &Rec<LocalBins> {
        &self.0
    }
}

impl Drop for OwnedCache {
    fn drop(&mut self) {
        let (cache, pool) = (self.0, Shared::of(self.0.pool));
        // SAFETY: the cache is this owner's and in no list by then, and it has one reference.
        let free = || unsafe {
            cache.free(pool.tables);
            Shared::release_ref(pool);
        };
        let detach = || {
            let mut state = pool.lock();
            state.caches.remove(cache);
            if state.status.life() != Life::Ended {
                state.status.absorb(cache.counts());
                state.flush(&cache);
            }
            Shared::unlock_after_free(pool, state);
        };
        guarded(detach, free);
        free();
    }
}

impl Shared {
    /// A new, empty cache, for a caller that has a handle.
    pub(in crate::pool) fn new_cache(&self, owner: Owner) -> Result<OwnedCache, Error> {
        self.new_cache_of_size(owner, false)
    }

    /// One that `is_compact` has few slots until the upkeep finds it much used. A ration sets the
    /// capacities in its own way, so a pool with one has no such caches.
    pub(in crate::pool) fn new_cache_of_size(
        &self,
        owner: Owner,
        is_compact: bool,
    ) -> Result<OwnedCache, Error> {
        let is_compact = is_compact && self.config.cache_ration.is_none();
        let cache = LocalBins::new(self.id(), self.tables, self.config.bin_budget, is_compact)?;
        self.lock().caches.add(cache, owner);
        self.add_ref();
        Ok(OwnedCache(cache))
    }

    /// Gives a pool for one thread its cache.
    pub(in crate::pool) fn make_local_cache(&self) -> Result<(), Error> {
        self.local.set(Some(self.new_cache(Owner::Thread(0))?.into_rec()));
        Ok(())
    }

    /// Makes the cache that a thread which only frees has asked for.
    pub(super) fn make_spare_cache(&self) {
        if let Ok(cache) = self.new_cache(Owner::Handle) {
            let raced = self.lock().caches.set_spare(cache.into_rec());
            drop(raced.map(OwnedCache));
        }
    }

    /// The spare cache, which never allocates. If there is none, the next allocation makes one.
    pub(in crate::pool) fn take_spare_cache(&self) -> Option<OwnedCache> {
        let mut state = self.lock();
        let spare = state.caches.take_spare(self.this_thread().unwrap_or(Owner::Handle));
        if spare.is_none() {
            state.status.schedule_upkeep(0);
        }
        spare.map(OwnedCache)
    }

    pub(in crate::pool) fn add_handle(&self) {
        // Forgotten handles must not wrap the count. A pool that has had this many never ends.
        if self.handles.fetch_add(1, Relaxed) > usize::MAX / 2 {
            self.handles.store(usize::MAX / 4 * 3, Relaxed);
        }
    }

    /// Counts a handle out. After the last, it calls `drop_own_cache`, and buffers keep the pool.
    pub(in crate::pool) fn drop_handle(this: Rec<Self>, drop_own_cache: impl FnOnce()) {
        // AcqRel: every allocation through any handle comes before the pool is orphaned.
        if this.handles.fetch_sub(1, AcqRel) > 1 || !this.membership.leave() {
            return;
        }
        drop_own_cache();
        drop((this.local.take().map(OwnedCache), this.take_spare_cache()));
        let mut state = this.lock();
        state.status.set_life(Life::Orphaned);
        state.segments.begin_ending();
        // A free that misses this store lands in its thread's cache. If that was the last block, the
        // pool ends when that thread exits, or first uses another pool.
        state.caches.set_tag(Closed::Orphaned as usize);
        state.unstack();
        Self::tidy(this, state);
    }

    /// Unlocks after blocks were freed. The pool may be gone when this returns.
    #[inline(always)]
    pub(super) fn unlock_after_free(this: Rec<Self>, state: MutexGuard<'_, State>) {
        if state.segments.has_due() | state.status.watches_frees() {
            Self::tidy_and_wake(this, state);
        }
    }

    /// Wakers run with no call counted, since one may poll its request at once.
    #[cold]
    fn tidy_and_wake(this: Rec<Self>, state: MutexGuard<'_, State>) {
        if state.waiters.len() == 0 {
            return Self::tidy(this, state);
        }
        this.add_ref();
        // SAFETY: this gives up the reference taken just above, and the pool is not used again.
        let release = || unsafe { Self::release_ref(this) };
        let work = || {
            if state.segments.has_due() {
                Self::tidy(this, state)
            } else {
                drop(state)
            }
            this.wake_waiters();
        };
        guarded(work, release);
        release();
    }

    /// Releases what is due, and ends an orphaned pool that nothing uses any more.
    #[cold]
    fn tidy(this: Rec<Self>, mut state: MutexGuard<'_, State>) {
        if state.status.life() == Life::Ended {
            return;
        }
        let is_orphaned = |state: &State| state.status.life() == Life::Orphaned;
        let only_fences_are_left = is_orphaned(&state)
            && state.fences.len() > 0
            && state.live_blocks() == state.fences.parked();
        // Stands in for the block just freed, so that no other thread ends the pool meanwhile.
        let call = BackendCall::begin(&this, &mut state);
        drop(state);
        if only_fences_are_left {
            this.wait_for_fences();
        }
        let mut state = this.lock();
        while state.segments.take_has_due() {
            drop(state);
            this.release_due();
            state = this.lock();
        }
        state.segments.note_overdue();
        call.end(&mut state);
        let is_unused = state.status.calls() == 0 && state.fences.len() == 0;
        if is_orphaned(&state) && is_unused && state.live_blocks() == 0 {
            state.status.set_life(Life::Ended);
            let left = InHand::new(&this);
            state.segments.uninstall_all(&left.mappings);
            drop(state);
            drop(left);
            Self::end(this);
        }
    }

    /// Deregisters and releases everything, and drops the registrar and the source.
    fn end(this: Rec<Self>) {
        // A second try, since nobody is left to ask for one.
        let is_clean = this.release_withheld().or_else(|_| this.release_withheld()).is_ok();
        let left = this.lock().held.out_of_service();
        left.for_each(|mapping| this.drop_keys(mapping));
        // SAFETY: `tidy` lets one thread get here, and gives it the reference that the pool had.
        unsafe {
            this.take_backend().into_iter().for_each(|backend| backend.end(is_clean));
            Self::release_ref(this);
        }
    }
}
