//! Allocates and frees many buffers at once.

use super::{Buffer, Pool, ThreadCache};
use crate::pool::bucket::LocalBins;
use crate::pool::local::fast_path;
use crate::pool::records::{Block, DEFAULT_ALIGN, RESERVED, Rec};
use crate::pool::shared::Shared;
use crate::{Error, Mode};

/// Fills every slot from `alloc`, or leaves all empty and the pool no larger than it was.
fn fill<K, M: Mode>(
    pool: &Pool<K, M>,
    cache: Option<Rec<LocalBins>>,
    slots: &mut [Option<Buffer<K, M>>],
    mut alloc: impl FnMut() -> Result<Buffer<K, M>, Error>,
) -> Result<(), Error> {
    let before = pool.shared.growths();
    slots.fill_with(|| None);
    let filled = slots.iter_mut().try_for_each(|slot| alloc().map(|buffer| *slot = Some(buffer)));
    if filled.is_err() {
        slots.fill_with(|| None);
        pool.shared.roll_back(cache.as_deref(), before);
    }
    filled
}

/// Blocks of one pool that no cache takes, gathered to be freed under one lock.
#[derive(Default)]
struct Pending {
    blocks: [Option<Block>; 32],
    len: usize,
}

impl Pending {
    fn push(&mut self, block: Block) {
        let is_same_pool =
            self.blocks[0].as_ref().is_some_and(|first| first.pool() == block.pool());
        if self.len == self.blocks.len() || !is_same_pool {
            self.flush();
        }
        self.blocks[self.len] = Some(block);
        self.len += 1;
    }

    fn flush(&mut self) {
        let Some(pool) = self.blocks[0].as_ref().map(Block::pool) else { return };
        let blocks = &mut self.blocks[..core::mem::take(&mut self.len)];
        Shared::free_many(Shared::of(pool), blocks.iter_mut().filter_map(Option::take));
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        self.flush();
    }
}

/// Frees each buffer into `handle`, or else into the calling thread's cache.
#[inline(always)]
fn free_all<K, M: Mode>(
    buffers: impl IntoIterator<Item = Buffer<K, M>>,
    handle: Option<Rec<LocalBins>>,
) {
    #[inline(never)]
    fn refused<M: Mode>(
        block: Block,
        handle: Option<Rec<LocalBins>>,
        pending: &mut Option<Pending>,
    ) {
        let pool = Shared::of(block.pool());
        let has_cache =
            pool.config.bin_budget > 0 && (handle.is_some() || pool.this_thread().is_some());
        match handle {
            _ if block.class() >= RESERVED || !has_cache => {
                pending.get_or_insert_default().push(block)
            }
            Some(_) => Shared::free_slow(block, handle),
            None => fast_path::free::<M>(block),
        }
    }
    let mut pending = None;
    for buffer in buffers {
        let block = buffer.into_freed();
        let cache = handle.or_else(|| fast_path::cache_for::<M>(&block));
        if let Err(block) = fast_path::push_if_any::<M>(cache, block) {
            core::hint::cold_path();
            refused::<M>(block.unpacked(), handle, &mut pending);
        }
    }
}

impl<K, M: Mode> Pool<K, M> {
    /// Puts a new buffer of `size` bytes in every slot. On failure every slot is empty. Whatever
    /// the slots held is freed first.
    pub fn alloc_batch(
        &self,
        size: usize,
        slots: &mut [Option<Buffer<K, M>>],
    ) -> Result<(), Error> {
        fill(self, None, slots, || self.alloc(size))
    }

    /// Runs `batch`, which frees what it has allocated if it fails. The pool is then no larger than
    /// it was.
    #[doc(hidden)]
    pub fn all_or_nothing(&self, batch: impl FnOnce() -> Result<(), Error>) -> Result<(), Error> {
        let before = self.shared.growths();
        batch().inspect_err(|_| self.shared.roll_back(None, before))
    }

    /// Frees `buffers`, which may be from any pool or reserve. Those that no cache takes share
    /// one hold of the lock, 32 at a time.
    #[inline]
    pub fn free_batch(&self, buffers: impl IntoIterator<Item = Buffer<K, M>>) {
        free_all(buffers, None);
    }
}

impl<K, M: Mode> ThreadCache<K, M> {
    /// As [`Pool::alloc_batch`].
    pub fn alloc_batch(
        &mut self,
        size: usize,
        slots: &mut [Option<Buffer<K, M>>],
    ) -> Result<(), Error> {
        let (shared, cache) = (self.pool.shared, Some(*self.cache));
        fill(&self.pool, cache, slots, || {
            fast_path::alloc_through::<M, _>(&shared, cache, (size, DEFAULT_ALIGN), Buffer::new)
        })
    }

    /// As [`Pool::free_batch`].
    #[inline]
    pub fn free_batch(&mut self, buffers: impl IntoIterator<Item = Buffer<K, M>>) {
        free_all(buffers, Some(*self.cache));
    }
}
