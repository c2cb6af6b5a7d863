//! What the pool's lock guards: its parts, and the steps that take more than one of them.
//!
//! Nothing here locks or calls a backend.

use super::status::Status;
use crate::Error;
use crate::heap;
use crate::lifecycle::Phase;
use crate::pool::bucket::{Buckets, Caches, LocalBins, Owner};
use crate::pool::fences::{FenceRecord, Fences, Waiting};
use crate::pool::records::{Block, HEAP, RESERVED, Rec, is_valid, poison};
use crate::pool::segments::{Held, Segments};
use crate::pool::stats::PoolStats;

/// Each part has private fields, and takes the parts below it by `&mut`.
#[repr(C)]
pub(super) struct State {
    pub(super) status: Status,
    pub(super) segments: Segments,
    pub(super) buckets: Buckets,
    pub(super) caches: Caches,
    pub(super) fences: Fences,
    pub(super) held: Held,
}

impl State {
    /// Whether an allocation has nothing to see to but itself.
    #[inline(always)]
    pub(super) fn is_routine(&self) -> bool {
        self.status.phase() == Phase::Running
            && !self.caches.wants_spare()
            && !self.segments.has_excess()
            && !self.fences.is_poll_due()
    }

    /// The usual case of [`take`](Self::take), which needs no new record. It checks the request.
    #[inline(always)]
    pub(super) fn take_plain(
        &mut self,
        class: usize,
        size: usize,
        align: usize,
        cache: Option<&LocalBins>,
    ) -> Option<Block> {
        if !self.is_routine() {
            None
        } else if class == HEAP {
            is_valid(size, align).then(|| self.take_from_heap(size, align))?
        } else {
            let (entry, cached) = self.buckets.take_stacked(class, cache)?;
            self.status.count_allocation(size, cached);
            Some(Block::in_slab(entry, class, size, align))
        }
    }

    /// Serves a checked request from what the pool holds, as a block of `class`.
    pub(super) fn take(
        &mut self,
        class: usize,
        size: usize,
        align: usize,
        cache: Option<&LocalBins>,
    ) -> Result<Option<Block>, Error> {
        if class == HEAP {
            self.segments.reserve()?;
            return Ok(self.take_from_heap(size, align));
        }
        Ok(self.buckets.take(class, cache, &mut self.segments)?.map(|(entry, cached)| {
            self.status.count_allocation(size, cached);
            Block::in_slab(entry, class, size, align)
        }))
    }

    #[inline(always)]
    fn take_from_heap(&mut self, size: usize, align: usize) -> Option<Block> {
        let placed = self.segments.alloc(size, align)?;
        self.status.count_allocation(size, 0);
        Some(Block::in_heap(placed, size, align))
    }

    /// Takes back a block of this pool. `cache` is the calling thread's, for this pool.
    #[inline(always)]
    pub(super) fn put(&mut self, mut block: Block, cache: Option<&LocalBins>) {
        if block.header().has_fences() {
            let Some(unfenced) = self.fences.intercept(block, &mut self.segments) else { return };
            block = unfenced.unpacked();
        }
        let Some(entry) = block.entry() else { return self.put_in_heap(block) };
        let cached = self.buckets.put(block.class(), entry, cache, &mut self.segments);
        self.status.count_free(block.size(), cached);
    }

    /// The usual case of [`put`](Self::put) for a block from the heap, which makes nothing due.
    #[inline(always)]
    pub(super) fn put_plain(&mut self, block: Block) -> Result<(), Block> {
        let is_plain = block.class() == HEAP
            && !block.header().has_fences()
            && block.segment().mapping().users.get() > 1
            && !self.segments.is_ending();
        if !is_plain {
            return Err(block);
        }
        self.put_in_heap(block);
        Ok(())
    }

    #[inline(always)]
    fn put_in_heap(&mut self, block: Block) {
        self.status.count_free(block.size(), 0);
        self.segments.free(block.segment(), block.handle(), block.size());
    }

    /// Changes a block's size where it lies, if that can be done. `class` is the new size's.
    pub(super) fn resize(&mut self, block: &mut Block, size: usize, class: usize) -> bool {
        // Bytes that a fence covers must stay inside the block.
        let resized = self.fences.on(block).is_none()
            && match block.class() {
                HEAP if heap::round(size) == heap::round(block.size()) => true,
                HEAP => self.segments.resize(block, size),
                RESERVED => size <= block.size(),
                old => old == class,
            };
        if resized {
            self.status.count_resize(block.size(), size);
            block.set_size(size);
        }
        resized
    }

    /// Ends a fence that has completed.
    pub(super) fn lift(&mut self, record: Rec<FenceRecord>, is_host: bool) {
        match self.fences.lift(record, &mut self.segments) {
            // If the block has another fence, this parks it again.
            Some(Waiting::Parked(block)) => {
                poison::mark(is_host, block.ptr().as_ptr(), block.size(), false);
                self.put(block, None);
            }
            Some(Waiting::Attached(_, Some(slab))) => {
                self.buckets.release_if_spare(slab, &mut self.segments);
            }
            _ => {}
        }
    }

    /// Empties a cache that no other thread is using.
    pub(super) fn flush(&mut self, cache: &LocalBins) {
        self.status.count_flush(self.buckets.flush(cache, &mut self.segments));
    }

    /// Takes back the central blocks, those of `owner`'s caches, and those of `cache`.
    pub(super) fn reclaim(&mut self, owner: Option<Owner>, cache: Option<&LocalBins>) {
        if let Some(owner) = owner {
            self.caches.of(owner).for_each(|own| self.flush(&own));
        }
        cache.into_iter().for_each(|cache| self.flush(cache));
        self.buckets.unstack(&mut self.segments);
    }

    /// Frees every block that is held as a raw pointer.
    pub(super) fn free_all_raw(&mut self) {
        while let Some(block) = self.segments.untrack_any_raw() {
            self.put(block, None);
        }
        for index in 0.. {
            let Some(blocks) = self.buckets.slabs().untrack_all_raw(index) else { break };
            blocks.for_each(|block| self.put(block, None));
        }
    }

    /// Exact when no thread is allocating. An orphaned pool's caches only fill, so there it can
    /// err only upwards.
    pub(super) fn live_blocks(&self) -> usize {
        self.status.total(self.caches.tally()).blocks
    }

    pub(super) fn stats(&self) -> PoolStats {
        let mut stats = PoolStats::default();
        self.segments.report(&mut stats);
        self.buckets.report(&mut stats);
        self.caches.report(&mut stats);
        self.fences.report(&mut stats);
        self.held.report(&mut stats);
        let total = self.status.total(self.caches.tally());
        // A block that moves between two caches while they are read can make the sum negative.
        stats.requested_bytes =
            if total.requested > stats.held_bytes { 0 } else { total.requested };
        stats.live_blocks = total.blocks;
        stats.allocations = total.allocations;
        stats.frees = total.allocations.saturating_sub(total.blocks as u64);
        stats
    }

    /// Panics unless every part's invariants hold. It takes time linear in the pool.
    pub(super) fn check(&self) {
        self.held.check(self.segments.check(), self.status.calls() == 0);
        self.buckets.check();
        self.caches.check();
        self.fences.check();
    }
}
