//! Takes blocks from a reserve, and grows it.

use super::pool::Shared;
use crate::heap::{GRANULE, MAX_BLOCKS};
use crate::pool::records::{Block, Geometry, RESERVED, Rec};
use crate::pool::segments::Need;
use crate::{Error, ErrorKind};

const SLAB_BYTES: usize = 256 << 10;

/// A reserve's settings, and its index in the pool.
#[derive(Clone, Copy)]
pub(in crate::pool) struct ReserveShape {
    pub(in crate::pool) index: usize,
    pub(in crate::pool) size: usize,
    pub(in crate::pool) stride: usize,
    pub(in crate::pool) align: usize,
    pub(in crate::pool) step: usize,
    pub(in crate::pool) max: usize,
}

impl ReserveShape {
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
        self.with_tables(|state| state.buckets.reserves().open())
    }

    pub(in crate::pool) fn close_reserve(this: Rec<Self>, index: usize) {
        let mut guard = this.lock();
        let state = &mut *guard;
        state.buckets.close_reserve(index, &mut state.segments);
        Self::unlock_after_free(this, guard);
    }

    /// How many blocks a reserve has, and how many of them are free.
    pub(in crate::pool) fn reserve_counts(&self, index: usize) -> (usize, usize) {
        self.lock().buckets.reserves().counts(index)
    }

    /// Fills every slot or none, under one hold of the lock. They are empty, and `wrap` only wraps.
    #[inline]
    pub(in crate::pool) fn take_reserved<T>(
        &self,
        shape: &ReserveShape,
        slots: &mut [Option<T>],
        wrap: impl Fn(Block) -> T,
    ) -> Result<(), Error> {
        loop {
            let mut state = self.lock();
            state.status.phase().require_running()?;
            if state.buckets.reserves().counts(shape.index).1 < slots.len() {
                drop(state);
                self.restock(shape, slots.len())?;
                continue;
            }
            for slot in slots {
                *slot = state.buckets.reserves().take(shape.index).map(|entry| {
                    state.status.count_allocation(shape.size, 0);
                    wrap(Block::in_slab(entry, RESERVED, shape.size, shape.align))
                });
            }
            return Ok(());
        }
    }

    /// Tries to make `wanted` blocks free.
    #[cold]
    fn restock(&self, shape: &ReserveShape, wanted: usize) -> Result<(), Error> {
        let counts = || self.reserve_counts(shape.index);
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
        let ((total, _), growths) = (self.reserve_counts(shape.index), self.growths());
        let Err(error) = self.fill_reserve(shape, target) else { return Ok(()) };
        let mut guard = self.lock();
        let state = &mut *guard;
        if state.buckets.reserves().counts(shape.index).0 >= least {
            return Ok(());
        }
        state.buckets.shrink_reserve(shape.index, total, &mut state.segments);
        drop(guard);
        self.roll_back(None, growths);
        Err(error)
    }

    fn fill_reserve(&self, shape: &ReserveShape, target: usize) -> Result<(), Error> {
        let ReserveShape { index, stride, align, .. } = *shape;
        let full = shape.slab();
        while let missing @ 1.. = target.saturating_sub(self.reserve_counts(index).0) {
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
