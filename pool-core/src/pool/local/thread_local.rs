//! The caches that `std` keeps for each thread, one for each pool that it uses.
//!
//! A hash table owns them. In front of it is an array with a place for each pool, which is all that
//! the hot paths read. Pools that share a place take turns in it.
#![allow(unsafe_code)]

use core::cell::{Cell, RefCell};
use core::mem::ManuallyDrop;
use std::alloc::System;

use crate::SideTables;
use crate::pool::bucket::{Closed, LocalBins};
use crate::pool::records::{Block, Link, PLACES, PoolId, Rec};
use crate::pool::shared::{OwnedCache, Shared};
use crate::tables::TableVec;

pub(in crate::pool) type Places = [Link<LocalBins>; PLACES];

/// Up to this many caches are one chain, which needs no memory and is swept at each new cache.
const FEW: usize = 8;

/// Invariant: a cache is in the chain of its pool, and in `RECENT` only while it is there.
struct Table {
    /// From the system allocator, which cannot lead back here.
    chains: TableVec<Link<LocalBins>>,
    /// The only chain, while there are no others.
    first: Link<LocalBins>,
    count: usize,
    sweep_at: usize,
}

/// Its destructor gives the thread's blocks back. The others have none, so that the hot paths read
/// a plain word with no state to check.
struct AtExit;

std::thread_local! {
    static RECENT: Places = const { [const { Cell::new(None) }; _] };
    static TABLE: RefCell<ManuallyDrop<Table>> = const { RefCell::new(ManuallyDrop::new(Table::new())) };
    static AT_EXIT: AtExit = const { AtExit };
}

impl Table {
    const fn new() -> Self {
        Self {
            chains: TableVec::new(SideTables::new(&System)),
            first: Cell::new(None),
            count: 0,
            sweep_at: 0,
        }
    }

    #[inline]
    fn chain(&self, pool: PoolId) -> &Link<LocalBins> {
        let hash = (pool.tag() as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32;
        self.chains.get(hash as usize & self.chains.len().wrapping_sub(1)).unwrap_or(&self.first)
    }

    #[inline]
    fn find(&self, pool: PoolId) -> Option<Rec<LocalBins>> {
        members(self.chain(pool).get()).find(|cache| cache.pool == pool)
    }

    /// If the chains cannot be made more, they only get longer.
    fn insert(&mut self, cache: Rec<LocalBins>) {
        let len = (2 * self.count).next_power_of_two();
        if self.count > FEW.max(self.chains.len() / 2)
            && let Ok(chains) = TableVec::from_fn(self.chains.tables(), len, |_| Cell::new(None))
        {
            let all = self.remove_where(None, |_| true);
            self.chains = chains;
            members(all).for_each(|cache| self.link(cache));
        }
        self.link(cache);
    }

    fn link(&mut self, cache: Rec<LocalBins>) {
        cache.sibling.set(self.chain(cache.pool).replace(Some(cache)));
        self.count += 1;
    }

    /// Takes the wanted caches out of the chain of `pool`, or out of all, and chains them together.
    fn remove_where(
        &mut self,
        pool: Option<PoolId>,
        is_wanted: impl Fn(&LocalBins) -> bool,
    ) -> Option<Rec<LocalBins>> {
        let (mut removed, mut count) = (None, 0);
        let all = self.chains.iter().chain([&self.first]).take_while(|_| pool.is_none());
        for chain in all.chain(pool.map(|pool| self.chain(pool))) {
            for cache in members(chain.take()) {
                if is_wanted(&cache) {
                    RECENT.with(|recent| recent[cache.pool.place()].set(None));
                    cache.sibling.set(removed.replace(cache));
                    count += 1;
                } else {
                    cache.sibling.set(chain.replace(Some(cache)));
                }
            }
        }
        self.count -= count;
        removed
    }
}

/// The member just yielded may be put in another chain, or freed.
#[inline]
fn members(first: Option<Rec<LocalBins>>) -> impl Iterator<Item = Rec<LocalBins>> {
    core::iter::successors(first, |cache| cache.sibling.get())
}

/// Dropping a cache may end its pool and run foreign code, so the table is not borrowed then.
fn drop_where(pool: Option<PoolId>, is_wanted: impl Fn(&LocalBins) -> bool) {
    let removed = TABLE.with_borrow_mut(|table| table.remove_where(pool, is_wanted));
    // SAFETY: `find` gave each to the table, which no longer has it.
    members(removed).for_each(|cache| drop(unsafe { OwnedCache::from_rec(cache) }));
}

impl Drop for AtExit {
    fn drop(&mut self) {
        drop_where(None, |_| true);
        TABLE.with_borrow_mut(|table| **table = Table::new());
    }
}

/// The cache in the place of the pool with this tag. It may be another pool's.
#[inline(always)]
pub(super) fn recent(tag: usize) -> Option<Rec<LocalBins>> {
    RECENT.with(|recent| recent[tag % PLACES].get())
}

/// Where [`recent`] looks.
#[inline(always)]
pub(in crate::pool) fn places() -> core::ptr::NonNull<Places> {
    RECENT.with(|recent| recent.into())
}

/// Puts this thread's cache for `pool` in its place. If there is none, `make` may supply one.
#[inline]
fn find(pool: PoolId, make: impl FnOnce() -> Option<OwnedCache>) -> Option<Rec<LocalBins>> {
    if let Some(cache) = recent(pool.tag()).filter(|cache| cache.pool == pool) {
        return Some(cache);
    }
    let cache = TABLE.with_borrow(|table| table.find(pool)).or_else(|| {
        // Once the destructor has run, a new cache would strand its blocks.
        let cache = AT_EXIT.try_with(|_| make()).ok()??;
        sweep();
        let cache = cache.into_rec();
        TABLE.with_borrow_mut(|table| table.insert(cache));
        Some(cache)
    })?;
    RECENT.with(|recent| recent[pool.place()].set(Some(cache)));
    Some(cache)
}

/// Frees this thread's caches for pools that have no handle left. No allocation up the stack uses
/// one, as that has a handle. Freeing one may end its pool, so it must not happen inside the global
/// allocator, which runs under any lock.
#[cold]
fn sweep() {
    if TABLE.with_borrow(|it| it.count <= FEW || it.count >= it.sweep_at)
        && !crate::thread::in_global_alloc()
    {
        drop_where(None, |cache| cache.tag() == Closed::Orphaned as usize);
        TABLE.with_borrow_mut(|table| table.sweep_at = 2 * table.count);
    }
}

/// The cache to allocate through. A thread that cannot have one goes to the shared levels.
#[inline]
pub(super) fn for_alloc(pool: &Shared) -> Option<Rec<LocalBins>> {
    // Among many pools, most are little used, and full caches would cost a page for each class.
    let is_compact = || TABLE.with_borrow(|table| table.count >= PLACES);
    let make = || pool.new_cache_of_size(pool.this_thread()?, is_compact()).ok();
    (pool.config.bin_budget > 0).then(|| find(pool.id(), make))?
}

/// The cache to free `block` into. Freeing may not use the side tables, so a thread with none adopts
/// the pool's spare, or asks the next allocation to make one.
#[inline]
pub(super) fn for_free(block: &Block) -> Option<Rec<LocalBins>> {
    let pool = Shared::of(block.pool());
    let may_cache = LocalBins::may_hold(block.class(), pool.config.bin_budget);
    may_cache.then(|| find(block.pool(), || pool.take_spare_cache()))?
}

/// Gives up this thread's cache for a pool that is losing its last handle.
pub(in crate::pool) fn drop_cache(pool: &Shared) {
    drop_where(Some(pool.id()), |cache| cache.pool == pool.id());
}
