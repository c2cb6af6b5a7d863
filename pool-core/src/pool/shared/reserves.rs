//! Takes blocks from a reserve, and grows it.

use super::pool::Shared;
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
        self.poll_before_growing();
        let (total, free) = self.reserve_counts(shape.index);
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

    /// Grows to `target` blocks, or to `least` if that is all there is room for, or not at all.
    pub(in crate::pool) fn grow_reserve(
        &self,
        shape: &ReserveShape,
        least: usize,
        target: usize,
    ) -> Result<(), Error> {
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
        let full = Geometry::within(SLAB_BYTES, stride, align);
        while let missing @ 1.. = target.saturating_sub(self.reserve_counts(index).0) {
            let need = Need { len: missing.min(full.blocks) * stride, least: stride, align };
            self.obtain(None, need, &mut |state, _| {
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
