//! What each cache counts of the blocks that pass through it.

use crate::sync::atomic::AtomicUsize;
use crate::sync::atomic::Ordering::Relaxed;

/// Only the cache's thread writes them, and they wrap. With one counter for the bytes, each free would wait for the
/// store of the allocation before it, and each allocation for the free's.
#[derive(Default)]
pub(super) struct Counts {
    allocations: AtomicUsize,
    allocated_bytes: AtomicUsize,
    freed_bytes: AtomicUsize,
}

#[inline(always)]
fn bump(counter: &AtomicUsize, by: usize) {
    counter.store(counter.load(Relaxed).wrapping_add(by), Relaxed);
}

impl Counts {
    #[inline(always)]
    pub(super) fn allocated(&self, count: usize, size: usize) {
        bump(&self.allocations, count);
        bump(&self.allocated_bytes, count * size);
    }

    #[inline(always)]
    pub(super) fn freed(&self, size: usize) {
        bump(&self.freed_bytes, size);
    }

    pub(super) fn tally(&self) -> Tally {
        let requested =
            self.allocated_bytes.load(Relaxed).wrapping_sub(self.freed_bytes.load(Relaxed));
        Tally { allocations: self.allocations.load(Relaxed) as u64, requested, ..Tally::default() }
    }
}

/// What the caches of a pool add to its counts.
#[derive(Clone, Copy, Default)]
pub(in crate::pool) struct Tally {
    pub(in crate::pool) blocks: usize,
    pub(in crate::pool) allocations: u64,
    pub(in crate::pool) requested: usize,
}

impl Tally {
    pub(super) fn and(self, other: Self) -> Self {
        Self {
            blocks: self.blocks + other.blocks,
            allocations: self.allocations + other.allocations,
            requested: self.requested.wrapping_add(other.requested),
        }
    }
}
