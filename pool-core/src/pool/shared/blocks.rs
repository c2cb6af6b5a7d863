//! What can be done to a live block under the lock: freeing, resizing, and going raw.

use core::ptr::NonNull;

use super::pool::Shared;
use super::state::State;
use crate::Error;
use crate::heap;
use crate::pool::bucket::LocalBins;
use crate::pool::records::{Block, HEAP, Rec, RecordHeader, Shape, poison};

const CHEAP_COPY: usize = 16 << 10;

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

    /// Gives a block a checked size where it lies, or else returns a block for it to move to. One
    /// that shrinks a lot moves if there is room elsewhere, because that leaves a hole worth having.
    pub(in crate::pool) fn resize(
        &self,
        block: &mut Block,
        size: usize,
    ) -> Result<Option<Block>, Error> {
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
            return Ok(moved);
        }
        let is_resized = self.with_tables(|state| {
            state.status.phase().require_running()?;
            state.segments.reserve()?;
            let is_resized = state.resize(block, size, class);
            if is_resized {
                poison::mark(self.config.is_host, block.ptr().as_ptr(), old_size, false);
                poison::mark(self.config.is_host, block.ptr().as_ptr(), size, true);
            }
            Ok(is_resized)
        })?;
        if is_resized {
            self.wake_waiters();
            return Ok(None);
        }
        // A block that grows will likely grow again. With room to double in, it moves seldom.
        let room = old_size.saturating_mul(2).clamp(size, heap::MAX_LEN);
        if class != HEAP || size < old_size || room == size {
            return self.alloc_with_room(None, size, align, size).map(Some);
        }
        let roomy = self.with_tables(|state| state.take_with_room(size, align, room))?;
        roomy.map_or_else(|| self.alloc_with_room(None, size, align, room), Ok).map(Some)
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

    pub(in crate::pool) fn raw_size(&self, ptr: *mut u8) -> Result<usize, Error> {
        if let Some(size) = NonNull::new(ptr).and_then(|ptr| self.raw_size_in_slab(ptr)) {
            return Ok(size);
        }
        // Under one hold of the lock, so that no other thread sees the block untracked.
        let segments = &mut self.lock().segments;
        let block = segments.untrack_raw(ptr.addr())?;
        let size = block.size();
        segments.track_raw(block);
        Ok(size)
    }

    #[inline(never)]
    pub(in crate::pool) fn untrack_raw_in_heap(&self, addr: usize) -> Result<Block, Error> {
        self.lock().segments.untrack_raw(addr)
    }
}
