//! The caches that `std` keeps for each thread, one per pool, most recently used first.
#![allow(unsafe_code)]

use core::cell::Cell;

use crate::pool::bucket::{Closed, LocalBins};
use crate::pool::records::{Block, Link, PoolId, Rec};
use crate::pool::shared::{OwnedCache, Shared};

/// Its destructor gives the thread's blocks back. The list is apart, so that the hot path reads a
/// plain word with no state to check.
struct AtExit;

std::thread_local! {
    /// The list owns its caches.
    static FIRST: Link<LocalBins> = const { Cell::new(None) };
    static AT_EXIT: AtExit = const { AtExit };
}

impl Drop for AtExit {
    fn drop(&mut self) {
        while unlink(|_| true).is_some() {}
    }
}

/// The cache that this thread used last, which may be for any pool.
#[inline(always)]
pub(super) fn first() -> Option<Rec<LocalBins>> {
    FIRST.get()
}

/// Where [`first`] is kept.
#[inline(always)]
pub(in crate::pool) fn slot() -> core::ptr::NonNull<Link<LocalBins>> {
    FIRST.with(|first| first.into())
}

fn unlink(is_wanted: impl Fn(&LocalBins) -> bool) -> Option<OwnedCache> {
    let (mut before, mut cache) = (None::<Rec<LocalBins>>, FIRST.get()?);
    while !is_wanted(&cache) {
        (before, cache) = (Some(cache), cache.sibling.get()?);
    }
    match before {
        Some(before) => before.sibling.set(cache.sibling.get()),
        None => FIRST.set(cache.sibling.get()),
    }
    // SAFETY: `find` gave it to the list, which no longer has it.
    Some(unsafe { OwnedCache::from_rec(cache) })
}

/// Moves this thread's cache for `pool` to the front. If there is none, `make` may supply one.
#[inline]
fn find(pool: PoolId, make: impl FnOnce() -> Option<OwnedCache>) -> Option<Rec<LocalBins>> {
    if let Some(cache) = first().filter(|cache| cache.pool == pool) {
        return Some(cache);
    }
    let cache = unlink(|cache| cache.pool == pool).or_else(|| {
        // Once the destructor has run, a new cache would strand its blocks.
        let cache = AT_EXIT.try_with(|_| make()).ok()??;
        sweep();
        Some(cache)
    })?;
    let cache = cache.into_rec();
    cache.sibling.set(FIRST.replace(Some(cache)));
    Some(cache)
}

/// Frees this thread's caches for pools that have no handle left. No allocation up the stack uses
/// one, as that has a handle. Freeing one may end its pool, so it must not happen inside the global
/// allocator, which runs under any lock.
fn sweep() {
    let is_stale = |cache: &LocalBins| cache.tag() == Closed::Orphaned as usize;
    while !crate::thread::in_global_alloc() && unlink(is_stale).is_some() {}
}

/// The cache to allocate through. A thread that cannot have one goes to the shared levels.
#[inline]
pub(super) fn for_alloc(pool: &Shared) -> Option<Rec<LocalBins>> {
    find(pool.id(), || pool.new_cache(pool.this_thread()?).ok())
}

/// The cache to free `block` into. Freeing may not allocate, so a thread with none adopts the
/// pool's spare, or asks the next allocation to make one.
#[inline]
pub(super) fn for_free(block: &Block) -> Option<Rec<LocalBins>> {
    let pool = Shared::of(block.pool());
    if LocalBins::bin_capacity(block.class(), pool.config.bin_budget) == 0 {
        return None;
    }
    find(block.pool(), || pool.take_spare_cache())
}

/// Gives up this thread's cache for a pool that is losing its last handle.
pub(in crate::pool) fn drop_cache(pool: &Shared) {
    while unlink(|cache| cache.pool == pool.id()).is_some() {}
}
