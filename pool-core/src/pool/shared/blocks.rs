//! What can be done to a live block under the lock: freeing, resizing, and going raw.

use core::ptr::NonNull;

use super::pool::Shared;
use super::state::State;
use crate::Error;
use crate::heap;
use crate::pool::bucket::LocalBins;
use crate::pool::records::{Block, HEAP, Rec, RecordHeader, Shape, poison};

const CHEAP_COPY: usize = 16 << 10;

/// How a block can have its new size.
pub(in crate::pool) enum Resized {
    InPlace,
    /// By moving, to this block if there is one at hand.
    Elsewhere(Option<Block>),
}

impl Shared {
    /// Frees a block that no cache took. `cache` is the calling thread's, for any pool. The block's
    /// pool may be gone when this returns.
    #[inline(always)]
    pub(in crate::pool) fn free_slow(block: Block, cache: Option<Rec<LocalBins>>) {
        #[inline(never)]
        fn call(
            ptr: NonNull<u8>,
            header: Rec<RecordHeader>,
            shape: Shape,
            fill: u64,
            cache: Option<Rec<LocalBins>>,
        ) {
            let (cache, pool) =
                (cache.filter(|it| it.pool == header.pool), Shared::of(header.pool));
            let mut state = pool.lock();
            state.put(Block::join(ptr, header, shape, fill), cache.as_deref());
            Shared::unlock_after_free(pool, state);
        }
        block.split(|ptr, header, shape, fill| call(ptr, header, shape, fill, cache));
    }

    /// Frees blocks of this pool under one hold of the lock.
    pub(in crate::pool) fn free_many(this: Rec<Self>, blocks: impl Iterator<Item = Block>) {
        let mut state = this.lock();
        blocks.for_each(|block| state.put(block, None));
        Self::unlock_after_free(this, state);
    }

    /// `size` has been checked. A block that shrinks a lot moves if there is room elsewhere, because
    /// that leaves a hole worth having.
    pub(in crate::pool) fn resize(&self, block: &mut Block, size: usize) -> Result<Resized, Error> {
        let (old_size, align) = (block.size(), block.raw_info().align());
        let should_move = block.class() == HEAP
            && heap::round(size) < heap::round(old_size)
            && size <= CHEAP_COPY.max(old_size / 2);
        let class = self.class_for(size, align);
        let take = |state: &mut State| {
            state.status.phase().require_running()?;
            state.take(class, size, align, None)
        };
        if should_move && let Ok(moved @ Some(_)) = self.with_tables(take) {
            return Ok(Resized::Elsewhere(moved));
        }
        self.with_tables(|state| {
            state.status.phase().require_running()?;
            state.segments.reserve()?;
            if !state.resize(block, size, class) {
                return Ok(Resized::Elsewhere(None));
            }
            poison::mark(self.config.is_host, block.ptr().as_ptr(), old_size, false);
            poison::mark(self.config.is_host, block.ptr().as_ptr(), size, true);
            Ok(Resized::InPlace)
        })
    }

    /// Remembers a live block, so that its address alone can bring it back.
    #[inline]
    pub(in crate::pool) fn track_raw(block: Block) {
        #[inline(never)]
        fn in_heap(block: Block) {
            Shared::of(block.pool()).lock().segments.track_raw(block);
        }
        match block.entry() {
            Some(entry) => drop(entry.slab.track_raw(entry.ptr, block.raw_info())),
            None => in_heap(block),
        }
    }

    #[inline(never)]
    pub(in crate::pool) fn untrack_raw_in_heap(&self, addr: usize) -> Result<Block, Error> {
        self.lock().segments.untrack_raw(addr)
    }

    /// Gives the blocks of the caller's cache back to the pool.
    pub(in crate::pool) fn flush(&self, cache: &LocalBins) {
        self.lock().flush(cache);
    }
}
