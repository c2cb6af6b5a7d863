//! A pool's place in its life, and the counts that every slow path writes.

use crate::lifecycle::Phase;
use crate::pool::bucket::Tally;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Life {
    #[default]
    HasHandles,
    /// The last handle is gone, and live blocks keep the pool.
    Orphaned,
    Ended,
}

/// It shares the lock's cache line. Its three counters are not neighbours: the compiler would
/// update those with one wide load, which stalls behind the narrow store of the call before.
///
/// Invariant: a pool ends only once it is orphaned, with no live block and no backend call.
#[derive(Default)]
#[repr(C)]
pub(super) struct Status {
    /// Blocks that are live or in a thread's cache.
    out: usize,
    phase: Phase,
    life: Life,
    /// It is orphaned or has waiters, so each free has more to see to.
    watches_frees: bool,
    /// Those that no cache has counted.
    allocations: u64,
    /// Threads that are in a source, a registrar or a fence, and will take the lock again.
    calls: usize,
    /// The bytes that no cache has counted. It wraps, as their counts do.
    requested: usize,
    /// From this count of allocations, each leaves the usual path until the upkeep is done.
    upkeep_at: u64,
}

impl Status {
    #[inline(always)]
    pub(super) fn count_allocation(&mut self, size: usize, cached: usize) {
        self.out += 1 + cached;
        self.allocations += 1;
        self.requested = self.requested.wrapping_add(size);
    }

    #[inline(always)]
    pub(super) fn count_free(&mut self, size: usize, cached: isize) {
        self.out = self.out.wrapping_add_signed(cached - 1);
        self.requested = self.requested.wrapping_sub(size);
        // A cache that spills has seen many frees, which may have left segments idle.
        if cached < 0 {
            self.upkeep_at = self.upkeep_at.saturating_sub(16);
        }
    }

    #[inline(always)]
    pub(super) fn is_upkeep_due(&self) -> bool {
        self.allocations >= self.upkeep_at
    }

    /// The upkeep is due after `allocations` more.
    pub(super) fn schedule_upkeep(&mut self, allocations: u64) {
        self.upkeep_at = self.allocations + allocations;
    }

    #[cfg(not(all(feature = "std", not(loom))))]
    pub(super) fn allocations(&self) -> u64 {
        self.allocations
    }

    #[inline(always)]
    pub(super) fn watches_frees(&self) -> bool {
        self.watches_frees
    }

    pub(super) fn set_has_waiters(&mut self, has_waiters: bool) {
        self.watches_frees = has_waiters || self.life == Life::Orphaned;
    }

    pub(super) fn count_resize(&mut self, from: usize, to: usize) {
        self.requested = self.requested.wrapping_add(to).wrapping_sub(from);
    }

    pub(super) fn count_refill(&mut self, blocks: usize) {
        self.out += blocks;
    }

    pub(super) fn count_flush(&mut self, blocks: usize) {
        self.out -= blocks;
    }

    /// Takes over the counts of a cache that is going.
    pub(super) fn absorb(&mut self, cache: Tally) {
        self.allocations += cache.allocations;
        self.requested = self.requested.wrapping_add(cache.requested);
    }

    /// The pool's counts, given those of its caches. `blocks` is then the live ones.
    pub(super) fn total(&self, caches: Tally) -> Tally {
        Tally {
            blocks: self.out.saturating_sub(caches.blocks),
            allocations: self.allocations + caches.allocations,
            requested: self.requested.wrapping_add(caches.requested),
        }
    }

    pub(super) fn calls(&self) -> usize {
        self.calls
    }

    pub(super) fn count_calls(&mut self, change: isize) {
        self.calls = self.calls.wrapping_add_signed(change);
    }

    #[inline(always)]
    pub(super) fn phase(&self) -> Phase {
        self.phase
    }

    pub(super) fn set_phase(&mut self, phase: Phase) {
        self.phase = phase;
        self.schedule_upkeep(0);
    }

    #[inline(always)]
    pub(super) fn life(&self) -> Life {
        self.life
    }

    pub(super) fn set_life(&mut self, life: Life) {
        self.life = life;
        self.watches_frees = life == Life::Orphaned;
    }
}
