//! The hot paths of `Pool::alloc` and of a buffer's drop.

use core::ptr::NonNull;

use super::thread_local;
use crate::pool::bucket::LocalBins;
use crate::pool::records::{Block, Rec, RecordHeader, Shape};
use crate::pool::shared::Shared;
use crate::{Error, Host, Mode};

/// Each path calls `wrap` itself. A block that passed through a second result would be kept in memory.
#[inline(always)]
pub(in crate::pool) fn alloc<M: Mode, T>(
    pool: &Shared,
    (size, align): (usize, usize),
    wrap: impl FnOnce(Block) -> T,
) -> Result<T, Error> {
    if M::LOCAL {
        if let Some(block) = pool.take_bare(size, align) {
            return Ok(wrap(block));
        }
        return alloc_through::<M, T>(pool, pool.local_cache(), (size, align), wrap);
    }
    if let Some(block) = cache_at_hand::<M>(pool).and_then(|cache| cache.pop(size, align, true)) {
        return Ok(wrap(block));
    }
    core::hint::cold_path();
    // Moved out of the return slot, so that the hot path's block can stay in registers.
    Ok(wrap(alloc_shared(pool, size, align)?.unpacked()))
}

/// `cache` is the calling thread's, for `pool`.
#[inline(always)]
pub(in crate::pool) fn alloc_through<M: Mode, T>(
    pool: &Shared,
    cache: Option<Rec<LocalBins>>,
    (size, align): (usize, usize),
    wrap: impl FnOnce(Block) -> T,
) -> Result<T, Error> {
    if let Some(block) = cache.and_then(|cache| cache.pop(size, align, !M::LOCAL)) {
        return Ok(wrap(block));
    }
    core::hint::cold_path();
    Ok(wrap(pool.alloc_slow(cache.as_deref(), size, align)?.unpacked()))
}

#[inline(never)]
fn alloc_shared(pool: &Shared, size: usize, align: usize) -> Result<Block, Error> {
    let cache = thread_local::for_alloc(pool);
    match cache.and_then(|cache| cache.pop(size, align, true)) {
        Some(block) => Ok(block),
        None => pool.alloc_slow(cache.as_deref(), size, align),
    }
}

/// The calling thread's cache for `pool`, if it is open and at hand.
#[inline(always)]
pub(in crate::pool) fn cache_at_hand<M: Mode>(pool: &Shared) -> Option<Rec<LocalBins>> {
    if M::LOCAL {
        return pool.local_cache();
    }
    let tag = pool.tag();
    thread_local::recent(tag).filter(|cache| cache.tag() == tag)
}

/// The calling thread's cache that is most likely to take `block`.
#[inline(always)]
pub(in crate::pool) fn cache_for<M: Mode>(block: &Block) -> Option<Rec<LocalBins>> {
    if M::LOCAL {
        return Shared::of(block.pool()).local_cache();
    }
    thread_local::recent(block.header().cache_tag())
}

/// The calling thread's cache for `pool`, which may have to be found or made.
pub(in crate::pool) fn own_cache<M: Mode>(pool: &Shared) -> Option<Rec<LocalBins>> {
    if M::LOCAL { pool.local_cache() } else { thread_local::for_alloc(pool) }
}

/// `M` is the mode of the block's pool.
#[inline(always)]
pub(in crate::pool) fn free<M: Mode>(block: Block) {
    if M::LOCAL {
        let pool = Shared::of(block.pool());
        match pool.local_cache() {
            Some(cache) => free_through::<M>(cache, block),
            None => pool.put_bare(block).unwrap_or_else(|block| Shared::free_slow(block, None)),
        }
        return;
    }
    let tag = block.header().cache_tag();
    let cache = thread_local::recent(tag);
    let refused = match cache {
        None => Some(block),
        Some(cache) => match cache.push(block, tag) {
            Ok(()) if !cache.has_closed() => return,
            pushed => pushed.err(),
        },
    };
    core::hint::cold_path();
    // One call serves both rare outcomes. With two, the drop of a `Result<Buffer, Error>` is too long
    // to be inlined, and a caller's `ok()` then keeps every buffer in memory.
    let (ptr, header, shape, fill) = match refused {
        Some(block) => block.split(|ptr, it, shape, fill| (Some(ptr), Some(it), shape, fill)),
        None => Default::default(),
    };
    free_shared(ptr, header, shape, fill, cache);
}

/// `cache` is the calling thread's, for any pool.
#[inline(always)]
pub(in crate::pool) fn free_through<M: Mode>(cache: Rec<LocalBins>, block: Block) {
    if let Err(block) = push::<M>(cache, block) {
        core::hint::cold_path();
        Shared::free_slow(block, Some(cache));
    }
}

/// Offers `block` to the calling thread's cache, for any pool.
#[inline(always)]
pub(in crate::pool) fn push<M: Mode>(cache: Rec<LocalBins>, block: Block) -> Result<(), Block> {
    let tag = block.header().cache_tag();
    cache.push(block, tag)?;
    if !M::LOCAL && cache.has_closed() {
        Shared::flush(cache);
    }
    Ok(())
}

#[inline(always)]
pub(in crate::pool) fn push_if_any<M: Mode>(
    cache: Option<Rec<LocalBins>>,
    block: Block,
) -> Result<(), Block> {
    match cache {
        Some(cache) => push::<M>(cache, block),
        None => Err(block),
    }
}

/// Frees the block whose fields these are. With none, `cache` took it as it was being closed.
#[inline(never)]
fn free_shared(
    ptr: Option<NonNull<u8>>,
    header: Option<Rec<RecordHeader>>,
    shape: Shape,
    fill: u64,
    cache: Option<Rec<LocalBins>>,
) {
    let (Some(ptr), Some(header)) = (ptr, header) else {
        return cache.into_iter().for_each(Shared::flush);
    };
    let block = Block::join(ptr, header, shape, fill);
    let cache = thread_local::for_free(&block);
    push_if_any::<Host>(cache, block).unwrap_or_else(|block| Shared::free_slow(block, cache));
}
