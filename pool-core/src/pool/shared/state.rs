//! What the pool's lock guards: its parts, and the steps that take more than one of them.
//!
//! Nothing here locks or calls a backend.

use super::status::{Life, Status};
use crate::heap;
use crate::lifecycle::Phase;
use crate::pool::bucket::{Buckets, CLASSES, Caches, LocalBins, Owner, class_of_reserve};
use crate::pool::fences::{FenceRecord, Fences, Waiting};
use crate::pool::records::{Block, Entry, HEAP, Rec, is_valid, poison};
use crate::pool::segments::{Held, Plan, Segments, Trimming};
use crate::pool::stats::PoolStats;
use crate::pool::waiters::Waiters;
use crate::tables::TableBox;
use crate::{Error, Fence};

/// How many allocations may take the lock between two upkeeps.
const UPKEEP_EVERY: u64 = 1024;

/// Each part has private fields, and takes the parts below it by `&mut`.
#[repr(C)]
pub(super) struct State {
    pub(super) status: Status,
    pub(super) segments: Segments,
    pub(super) buckets: Buckets,
    pub(super) caches: Caches,
    pub(super) fences: Fences,
    pub(super) waiters: Waiters,
    pub(super) held: Held,
    pub(super) trimming: Trimming,
}

impl State {
    /// Whether an allocation has nothing to see to but itself.
    #[inline(always)]
    pub(super) fn is_routine(&self) -> bool {
        !self.status.is_upkeep_due() && !self.segments.has_excess()
    }

    /// Lets allocations take the usual path again, unless something keeps them from it.
    pub(super) fn schedule_upkeep(&mut self) {
        let is_special = self.status.phase() != Phase::Running
            || self.caches.are_rationed()
            || self.fences.is_poll_due();
        self.status.schedule_upkeep(if is_special { 0 } else { UPKEEP_EVERY });
    }

    /// The caller's cache, if it is open. One that was closed is emptied first, which may open it.
    #[inline(always)]
    fn if_open<'a>(&mut self, cache: Option<&'a LocalBins>) -> Option<&'a LocalBins> {
        cache.filter(|cache| cache.is_open() || self.reopen(cache))
    }

    #[cold]
    fn reopen(&mut self, cache: &LocalBins) -> bool {
        // The upkeep wakes those who wait for these blocks.
        if self.flush(cache) && self.waiters.len() > 0 {
            self.status.schedule_upkeep(0);
        }
        cache.is_open()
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
        let cache = self.if_open(cache);
        if !self.is_routine() {
            None
        } else if class == HEAP {
            // No closure here: the compiler would not inline one this long.
            if is_valid(size, align) { self.take_from_heap(size, align) } else { None }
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
        let cache = self.if_open(cache);
        if class != HEAP {
            cache
                .inspect(|cache| self.caches.grant(cache, class, self.buckets.bin_capacity(class)));
            let taken = self.buckets.take(class, cache, &mut self.segments)?;
            if let Some((entry, cached)) = taken {
                self.status.count_allocation(size, cached);
                return Ok(Some(Block::in_slab(entry, class, size, align)));
            } else if !self.segments.is_scarce() {
                return Ok(None);
            }
        }
        // With no room for a slab there may still be some for one block, or a free larger one.
        self.segments.reserve()?;
        Ok(self.take_from_heap(size, align).or_else(|| {
            let (entry, class) = self.buckets.take_larger(class, align)?;
            self.status.count_allocation(size, 0);
            Some(Block::in_slab(entry, class, size, align))
        }))
    }

    /// Fills every slot with a block of a reserve and half fills the cache, or says that there are
    /// too few.
    #[inline]
    pub(super) fn take_reserved<T>(
        &mut self,
        index: usize,
        cache: Option<&LocalBins>,
        slots: &mut [Option<T>],
        wrap: impl Fn(Entry) -> T,
        size: usize,
    ) -> bool {
        let (class, cache) = (class_of_reserve(index), self.if_open(cache));
        if let Some(cache) = cache {
            self.status.count_flush(self.buckets.spill(cache, class, 0, &mut self.segments));
            let is_asked_for = cache.owner() == Owner::Handle;
            self.caches.make_room(
                cache,
                class,
                self.buckets.reserves().cache_capacity(index, is_asked_for),
            );
        }
        let reserves = self.buckets.reserves();
        let Some(left) = reserves.counts(index).1.checked_sub(slots.len()) else { return false };
        for slot in slots {
            *slot = reserves.take(index).map(&wrap);
            self.status.count_allocation(size, 0);
        }
        if let Some(cache) = cache {
            // When few are left, a cache that took many would only have them taken back.
            let count = (cache.capacity(class) / 2).min(left / 2);
            (0..count)
                .filter_map(|_| reserves.take(index))
                .for_each(|entry| cache.add(class, entry));
            self.status.count_refill(count);
        }
        true
    }

    /// A heap block at the start of a hole of `room` bytes, if there is one.
    pub(super) fn take_with_room(
        &mut self,
        size: usize,
        align: usize,
        room: usize,
    ) -> Result<Option<Block>, Error> {
        self.segments.reserve()?;
        let Some(mut block) = self.take_from_heap(room, align) else { return Ok(None) };
        if self.resize(&mut block, size, HEAP) {
            return Ok(Some(block));
        }
        self.put_in_heap(block);
        Ok(None)
    }

    /// Runs `take` as the last resort: with no block left on a stack, and every hole considered.
    pub(super) fn scarcely<T>(&mut self, take: &mut (impl FnMut(&mut Self) -> T + ?Sized)) -> T {
        if self.caches.are_wanted() {
            self.unstack();
        }
        self.segments.set_scarce(true);
        let taken = take(self);
        self.segments.set_scarce(false);
        taken
    }

    /// Whether the limit has room for `plan`, once the idle mappings have gone.
    pub(super) fn could_fit(&self, plan: Plan) -> bool {
        self.held.has_room(plan, self.segments.idle())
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
        let cache = self.if_open(cache);
        if let Some(cache) =
            cache.filter(|it| block.class() >= CLASSES && it.capacity(block.class()) == 0)
        {
            let capacity = self.buckets.reserves().cache_capacity(entry.slab.reserve.get(), false);
            self.caches.make_room(cache, block.class(), capacity);
        }
        let cached = self.buckets.put(block.class(), entry, cache, &mut self.segments);
        self.status.count_free(block.size(), cached);
    }

    /// The usual case of [`put`](Self::put) for a block from the heap, which makes nothing due.
    #[inline(always)]
    pub(super) fn put_plain(&mut self, block: Block) -> Result<(), Block> {
        let is_plain = block.class() == HEAP
            && !block.header().has_fences()
            && block.segment().mapping().users.get() > 1
            && !self.status.watches_frees();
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
                CLASSES.. => size <= block.size(),
                old => old == class,
            };
        if resized {
            self.status.count_resize(block.size(), size);
            block.set_size(size);
        }
        resized
    }

    pub(super) fn add_fence(
        &mut self,
        fence: &mut Option<TableBox<dyn Fence>>,
    ) -> Result<Rec<FenceRecord>, Error> {
        let record = self.fences.add(fence)?;
        if self.fences.is_poll_due() {
            self.status.schedule_upkeep(0);
        }
        Ok(record)
    }

    /// Takes back a polled fence, and frees what it held up if it has completed.
    pub(super) fn answer(&mut self, record: Rec<FenceRecord>, is_host: bool) {
        match self.fences.answer(record, &mut self.segments) {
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

    /// Empties a cache that no other thread is using, and opens it if it may be. Says whether it had
    /// any block.
    pub(super) fn flush(&mut self, cache: &LocalBins) -> bool {
        if self.status.life() == Life::Ended {
            return false;
        }
        let has_blocks = cache.may_have_blocks();
        let blocks = if has_blocks { self.buckets.flush(cache, &mut self.segments) } else { 0 };
        self.status.count_flush(blocks);
        self.caches.reopen(cache);
        blocks > 0
    }

    /// Takes the blocks of another thread's cache, which was closed before a heavy barrier.
    pub(super) fn steal(&mut self, cache: &LocalBins) {
        self.status.count_flush(self.buckets.steal(cache, &mut self.segments));
    }

    /// Returns the blocks in the central stacks to their slabs.
    pub(super) fn unstack(&mut self) {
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

    /// The sizes asked for, over the live blocks. A block that moves between two caches while they
    /// are read can make the sum negative.
    pub(super) fn requested(&self) -> usize {
        Some(self.status.total(self.caches.counts()).requested)
            .filter(|&sum| sum <= self.held.bytes())
            .unwrap_or(0)
    }

    pub(super) fn live_or_reserved(&self) -> usize {
        self.requested() + self.buckets.reserved_free_bytes()
    }

    /// `ceiling` is the most that the backends could hold.
    pub(super) fn stats(&self, ceiling: usize) -> PoolStats {
        let (mut stats, cached) = (PoolStats::default(), self.caches.tally());
        self.segments.report(&mut stats);
        self.buckets.report(&mut stats);
        self.fences.report(&mut stats);
        self.held.report(&mut stats);
        let total = self.status.total(cached);
        stats.side_table_bytes += self.caches.bytes() + self.waiters.bytes();
        stats.requested_bytes = self.requested();
        stats.thread_cache_bytes = self.caches.block_bytes(|class| self.buckets.size_of(class));
        let not_live = stats.thread_cache_bytes + stats.slab_free_bytes + stats.fenced_bytes;
        stats.live_bytes = self.segments.used().saturating_sub(not_live);
        let room = ceiling.saturating_sub(stats.held_bytes - stats.idle_bytes);
        stats.largest_available_bytes = self.segments.largest_hole().max(room);
        stats.waiters = self.waiters.len();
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
        self.waiters.check();
    }
}
