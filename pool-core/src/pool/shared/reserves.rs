//! Takes blocks from a reserve, and grows it.

use super::pool::Shared;
use crate::heap::{GRANULE, MAX_BLOCKS};
use crate::pool::bucket::{LocalBins, ReserveSlots};
use crate::pool::records::{Block, Entry, Geometry, Rec};
use crate::pool::segments::Need;
use crate::{Error, ErrorKind};

const SLAB_BYTES: usize = 256 << 10;

/// A reserve's settings, and its index in the pool.
#[derive(Clone, Copy)]
pub(in crate::pool) struct ReserveShape {
    pub(in crate::pool) index: usize,
    pub(in crate::pool) class: usize,
    pub(in crate::pool) size: usize,
    pub(in crate::pool) stride: usize,
    pub(in crate::pool) align: usize,
    pub(in crate::pool) step: usize,
    pub(in crate::pool) max: usize,
}

impl ReserveShape {
    #[inline(always)]
    pub(in crate::pool) fn block(&self, entry: Entry) -> Block {
        Block::in_slab(entry, self.class, self.size, self.align)
    }

    /// A whole slab. If it can, it ends on the heap's granule, so that the next follows with no gap.
    fn slab(&self) -> Geometry {
        let slab = Geometry::within(SLAB_BYTES, self.stride, self.align);
        let unit = GRANULE >> self.stride.trailing_zeros().min(GRANULE.ilog2());
        let blocks = (slab.blocks / unit * unit).max(unit);
        if self.stride <= (1 << 31) / blocks { Geometry { blocks, ..slab } } else { slab }
    }
}

impl Shared {
    /// The index of a new, empty reserve.
    pub(in crate::pool) fn open_reserve(&self) -> Result<usize, Error> {
        let can_take_back =
            self.config.bin_budget > 0 && (self.config.is_local || crate::barrier::has_heavy());
        self.with_tables(|state| state.buckets.reserves().open(can_take_back))
    }

    pub(in crate::pool) fn close_reserve(this: Rec<Self>, shape: &ReserveShape) {
        let mut guard = this.lock();
        let state = &mut *guard;
        let is_cached = state.caches.have_room_for(shape.class);
        state.buckets.close_reserve(shape.index, &mut state.segments);
        // A cache that has been closed comes to the lock, where it loses its room for the reserve.
        if is_cached {
            drop(guard);
            this.reclaim(None);
            guard = this.lock();
        }
        Self::unlock_after_free(this, guard);
    }

    /// How many blocks a reserve has, and how many of them are free, in caches too.
    pub(in crate::pool) fn reserve_counts(&self, shape: &ReserveShape) -> (usize, usize) {
        let mut state = self.lock();
        let (total, free) = state.buckets.reserves().counts(shape.index);
        (total, total.min(free + state.caches.blocks_of(shape.class)))
    }

    /// Fills every slot or none, under one hold of the lock. They are empty, and `wrap` only wraps.
    /// `cache` is the calling thread's, and could not serve them all.
    #[inline(never)]
    pub(in crate::pool) fn take_reserved<T>(
        &self,
        shape: &ReserveShape,
        cache: Option<&LocalBins>,
        slots: &mut [Option<T>],
        wrap: impl Fn(Block) -> T,
    ) -> Result<(), Error> {
        // Once blocks have been taken back, the caches stay closed until these are served.
        let mut closed = None;
        if let Some(cache) = cache.filter(|cache| self.has_waiters() && !cache.is_open()) {
            let had_blocks = self.lock().flush(cache);
            had_blocks.then(|| self.wake_waiters());
        }
        loop {
            let mut state = self.lock();
            state.status.phase().require_running()?;
            if !state.take_reserved(
                shape.index,
                cache,
                slots,
                |entry| wrap(shape.block(entry)),
                shape.size,
            ) {
                let is_cached = state.caches.blocks_of(shape.class) > 0;
                drop(state);
                match closed {
                    None if is_cached => closed.insert(self.close_caches()).take_back(cache),
                    _ => self.restock(shape, slots.len())?,
                }
                continue;
            }
            let wants_slots = state.caches.take_wish_for_slots();
            let wants_spare = state.caches.take_wish_for_spare();
            drop(state);
            if wants_slots && let Ok(spare) = ReserveSlots::new(self.tables) {
                let _raced = self.lock().caches.set_spare_slots(spare);
            }
            if wants_spare {
                self.make_spare_cache();
            }
            return Ok(());
        }
    }

    fn central_counts(&self, shape: &ReserveShape) -> (usize, usize) {
        self.lock().buckets.reserves().counts(shape.index)
    }

    /// Tries to make `wanted` blocks free.
    #[cold]
    fn restock(&self, shape: &ReserveShape, wanted: usize) -> Result<(), Error> {
        let counts = || self.central_counts(shape);
        while counts().1 < wanted && self.poll_before_growing() > 0 {}
        if wanted.saturating_sub(counts().1) > shape.max - counts().0 {
            self.poll_fences();
        }
        let (total, free) = counts();
        let short = wanted.saturating_sub(free);
        if short > shape.max - total {
            return Err(Error::new(ErrorKind::Exhausted, "the reserve has too few free blocks")
                .with_request(shape.size)
                .with_count_limit("its maximum count", shape.max)
                .with_usage(total - free)
                .with_cure("free buffers, or raise the maximum"));
        }
        let steps = short.checked_next_multiple_of(shape.step).unwrap_or(short);
        self.grow_reserve(shape, total + short, total.saturating_add(steps).min(shape.max))
    }

    /// Gives a new reserve its first `count` blocks, or fails before it maps anything if it can tell
    /// that they will not fit.
    pub(in crate::pool) fn fill_new_reserve(
        &self,
        shape: &ReserveShape,
        count: usize,
    ) -> Result<(), Error> {
        let bytes = shape.stride.saturating_mul(count);
        if count / shape.slab().blocks > MAX_BLOCKS {
            return Err(Error::new(
                ErrorKind::TooLarge,
                "the reserve needs more slabs than a pool has",
            )
            .with_request(bytes)
            .with_count_limit("the number of slabs", MAX_BLOCKS));
        }
        self.admit(bytes, ErrorKind::Exhausted)?;
        let used = || self.lock().segments.used();
        // Under a tight limit, the ends of the segments that it has could be what is missing.
        if bytes
            > (self.config.ceiling - self.config.ceiling / 8)
                .saturating_sub(self.lock().held.bytes())
        {
            let _ = self.trim();
            if bytes > self.config.limit - used() {
                return Err(Error::new(
                    ErrorKind::Exhausted,
                    "the pool has no room for the reserve",
                )
                .with_request(bytes)
                .with_limit("the pool's limit", self.config.limit)
                .with_usage(used())
                .with_cure("free buffers, or raise the limit"));
            }
        }
        self.grow_reserve(shape, count, count)
    }

    /// Grows to `target` blocks, or to `least` if that is all there is room for, or not at all.
    fn grow_reserve(&self, shape: &ReserveShape, least: usize, target: usize) -> Result<(), Error> {
        let ((total, _), growths) = (self.central_counts(shape), self.growths());
        let Err(error) = self.fill_reserve(shape, target) else { return Ok(()) };
        let mut guard = self.lock();
        let state = &mut *guard;
        let reached = state.buckets.reserves().counts(shape.index).0;
        if reached >= least {
            return Ok(());
        }
        state.buckets.shrink_reserve(shape.index, total, &mut state.segments);
        drop(guard);
        self.roll_back(None, growths);
        if reached > total {
            self.wake_waiters();
        }
        Err(error)
    }

    fn fill_reserve(&self, shape: &ReserveShape, target: usize) -> Result<(), Error> {
        let ReserveShape { index, stride, align, .. } = *shape;
        let full = shape.slab();
        while let missing @ 1.. = target.saturating_sub(self.central_counts(shape).0) {
            let need = Need {
                len: missing.saturating_mul(stride),
                least: stride,
                stride,
                align,
                is_exact: true,
            };
            self.obtain(None, need, &mut |state| {
                // Counted again under the lock, since other threads may be adding blocks too.
                let missing = target.saturating_sub(state.buckets.reserves().counts(index).0);
                let slab = Geometry { blocks: missing.min(full.blocks), ..full };
                let is_done =
                    missing == 0 || state.buckets.grow_reserve(index, slab, &mut state.segments)?;
                Ok(is_done.then_some(()))
            })?;
        }
        Ok(())
    }
}
