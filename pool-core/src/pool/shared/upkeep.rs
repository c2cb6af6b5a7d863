//! What a pool sees to now and then: its caches' records, its idle limit, decay, and its waiters.

use core::time::Duration;

use super::pool::Shared;
use crate::Error;
use crate::pool::bucket::LocalBins;
use crate::pool::segments::Trimming;

impl Shared {
    /// The time since the pool was built. With no clock, an allocation that takes the lock counts
    /// as a millisecond.
    fn now(&self) -> Duration {
        #[cfg(all(feature = "std", not(loom)))]
        return self.built.elapsed();
        #[cfg(not(all(feature = "std", not(loom))))]
        Duration::from_millis(self.lock().status.allocations())
    }

    /// `own` is the cache that the caller is using.
    pub(super) fn upkeep(&self, own: Option<&LocalBins>) {
        let (now, config) = (self.now(), &self.config);
        let mut guard = self.lock();
        let state = &mut *guard;
        state.schedule_upkeep();
        let wants_spare = state.caches.take_wish_for_spare();
        let may_trim = state.segments.bytes() > Trimming::floor(config);
        let should_reclaim = may_trim && {
            let live = state.live_or_reserved();
            state.trimming.should_reclaim(config, &state.segments, (live, now))
        };
        let idle_before = state.segments.idle();
        drop(guard);
        if wants_spare {
            self.make_spare_cache();
        }
        if let Some((cache, slots)) = own.and_then(|it| Some((it, it.wanted_slots()?))) {
            let mut state = self.lock();
            state.flush(cache);
            let _spare = (cache.enlarge(slots), drop(state));
        }
        if should_reclaim {
            self.reclaim(own);
        }
        if may_trim {
            self.trim_idle(now, should_reclaim.then_some(idle_before));
        }
        self.answer_shortage(own);
        // Their room may have come from a cache, a look-up or another pool, none of which wakes them.
        self.wake_waiters();
    }

    /// Trims down to the idle limit, once it is passed by more than a segment. That margin keeps a
    /// pool whose use hovers at the limit from releasing and acquiring the same segment in turn.
    fn trim_idle(&self, now: Duration, idle_before_reclaim: Option<usize>) {
        let (config, floor) = (&self.config, Trimming::floor(&self.config));
        let mut guard = self.lock();
        let state = &mut *guard;
        if idle_before_reclaim.is_some_and(|before| state.segments.idle() > before) {
            state.trimming.note_success();
        }
        let is_over = config.idle_limit.is_some_and(|limit| state.segments.should_trim(limit));
        let has_decayed = state.trimming.sweep(config, &state.segments, now);
        drop(guard);
        let released = if is_over {
            self.release_where(|segments, _| segments.idle() > floor)
        } else if has_decayed && self.terms().limits.any_thread {
            self.release_where(|of, it| of.idle() > floor && Trimming::has_decayed(config, it, now))
        } else {
            return;
        };
        event!(debug, "the pool released {released:?} idle bytes");
        config.idle_limit.into_iter().for_each(|limit| self.lock().segments.tolerate(limit));
    }

    pub(super) fn clear_for_large_block(&self, own: Option<&LocalBins>) {
        let mut guard = self.lock();
        let (live, state) = (guard.live_or_reserved(), &mut *guard);
        let should = state.trimming.should_clear(&state.segments, live);
        drop(guard);
        if should {
            self.reclaim(own);
        }
    }

    /// Returns how many fences completed.
    pub(in crate::pool) fn poll(&self) -> usize {
        let completed = self.poll_fences();
        self.release_due();
        self.upkeep(None);
        completed
    }

    pub(in crate::pool) fn trim(&self) -> Result<usize, Error> {
        self.poll_fences();
        self.reclaim(None);
        self.release_all_idle()
    }

    /// After a failed operation: releases the mappings that it added, which are idle again.
    pub(in crate::pool) fn roll_back(&self, own: Option<&LocalBins>, growths_before: usize) {
        if self.growths() != growths_before {
            self.reclaim(own);
            let _ = self.release_where(|_, mapping| mapping.number.get() >= growths_before);
        }
    }
}
