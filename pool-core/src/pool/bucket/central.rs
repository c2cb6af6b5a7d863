//! The shared levels of `bucket`: central stacks, and slabs.
//!
//! A refill and a spill both move exactly half a bin. So blocks that flow from one thread to
//! another keep to the same batches, and stay in runs.

use super::bins::LocalBins;
use super::classes::{CLASSES, geometry_of, size_of_class};
use super::reserves::Reserves;
use super::slabs::{Slabs, is_spare, put_in, take_from};
use super::stack::Stack;
use crate::pool::config::Config;
use crate::pool::records::{Entry, Geometry, List, Rec, Slab};
use crate::pool::segments::Segments;
use crate::pool::stats::PoolStats;
use crate::tables::TableVec;
use crate::{Error, SideTables};

pub(in crate::pool) struct Class {
    stack: Stack,
    /// Slabs with a free block.
    open: List<Slab>,
    /// How many blocks are free in them.
    free: usize,
}

impl Class {
    #[inline]
    fn take_from_slab(&mut self) -> Option<Entry> {
        take_from(&self.open).inspect(|_| self.free -= 1)
    }
}

/// Invariants: a class's list has exactly its slabs with a free block, and none of them is spare.
/// Methods that move blocks into or out of a cache return how many, for the pool's count.
pub(in crate::pool) struct Buckets {
    classes: TableVec<Class>,
    bin_budget: usize,
    reserves: Reserves,
    slabs: Slabs,
}

impl Buckets {
    /// The part of [`new`](Self::new) that can fail.
    pub(in crate::pool) fn classes(
        tables: SideTables,
        config: &Config,
    ) -> Result<TableVec<Class>, Error> {
        TableVec::from_fn(tables, if config.has_classes { CLASSES } else { 0 }, |class| Class {
            stack: Stack::new(tables, size_of_class(class)),
            open: List::default(),
            free: 0,
        })
    }

    pub(in crate::pool) fn new(classes: TableVec<Class>, slabs: Slabs, bin_budget: usize) -> Self {
        Self { reserves: Reserves::new(classes.tables()), classes, bin_budget, slabs }
    }

    /// Takes a block of `class` from its stack, and half fills the cache's bin from there.
    #[inline(always)]
    pub(in crate::pool) fn take_stacked(
        &mut self,
        class: usize,
        cache: Option<&LocalBins>,
    ) -> Option<(Entry, usize)> {
        let stack = &mut self.classes.get_mut(class)?.stack;
        let entry = stack.pop()?;
        let Some(cache) = cache.filter(|cache| cache.capacity(class) > 3) else {
            return Some((entry, 0));
        };
        let most = (cache.capacity(class) / 2 - 1).saturating_sub(cache.len(class));
        Some((entry, cache.refill(class, stack, most)))
    }

    /// [`take_stacked`](Self::take_stacked), or else the same from a slab, which may be new.
    pub(in crate::pool) fn take(
        &mut self,
        class: usize,
        cache: Option<&LocalBins>,
        segments: &mut Segments,
    ) -> Result<Option<(Entry, usize)>, Error> {
        if let Some(taken) = self.take_stacked(class, cache) {
            return Ok(Some(taken));
        }
        let depth = (8 * self.bin_capacity(class)).max(64);
        let own = &mut self.classes[class];
        if own.free == 0 {
            own.stack.reserve(depth)?;
            if let Some(slab) = self.slabs.carve(class, geometry_of(class), segments)? {
                own.open.push(slab);
                own.free += slab.blocks();
            }
        }
        let Some(entry) = own.take_from_slab() else { return Ok(None) };
        let Some(cache) = cache else { return Ok(Some((entry, 0))) };
        let room = (cache.capacity(class) / 2).saturating_sub(cache.len(class) + 1);
        let more = core::iter::from_fn(|| own.take_from_slab()).take(room);
        Ok(Some((entry, more.map(|entry| cache.add(class, entry)).count())))
    }

    /// Takes back a block of `class`, and makes room in the cache's bin for the next ones. Returns
    /// how many blocks the cache has gained.
    #[inline(always)]
    pub(in crate::pool) fn put(
        &mut self,
        class: usize,
        entry: Entry,
        cache: Option<&LocalBins>,
        segments: &mut Segments,
    ) -> isize {
        if let Some(cache) = cache.filter(|cache| cache.capacity(class) > 1) {
            let spilled = self.spill(cache, class, cache.capacity(class).div_ceil(2), segments);
            cache.add(class, entry);
            return 1 - spilled as isize;
        } else if !self.stack(class, segments).is_some_and(|stack| stack.push(entry)) {
            self.put_in_slab(class, entry, segments);
        }
        0
    }

    /// The stack that a free block of `class` should go to. Reserves have none.
    #[inline(always)]
    fn stack(&mut self, class: usize, segments: &Segments) -> Option<&mut Stack> {
        self.classes.get_mut(class).filter(|_| !segments.is_ending()).map(|class| &mut class.stack)
    }

    /// The bytes of a block of a size class, or of a reserve's class.
    pub(in crate::pool) fn size_of(&self, class: usize) -> usize {
        class
            .checked_sub(CLASSES)
            .map_or_else(|| size_of_class(class), |index| self.reserves.stride(index))
    }

    /// Moves all but the first `keep` blocks of a bin to the shared levels.
    #[inline(never)]
    pub(in crate::pool) fn spill(
        &mut self,
        cache: &LocalBins,
        class: usize,
        keep: usize,
        to: &mut Segments,
    ) -> usize {
        cache.drain(class, keep, |entries| {
            let stacked = self.stack(class, to).map_or(0, |stack| stack.extend(entries));
            self.put_in_slabs(class, &entries[stacked..], to);
            entries.len()
        })
    }

    /// Takes the blocks of another thread's cache, which was closed before a heavy barrier.
    pub(in crate::pool) fn steal(&mut self, cache: &LocalBins, to: &mut Segments) -> usize {
        let steal = |class| cache.steal(class, |entries| self.put_in_slabs(class, entries, to));
        cache.classes().filter(|_| cache.may_have_blocks()).map(steal).sum()
    }

    fn put_in_slabs(&mut self, class: usize, entries: &[Entry], to: &mut Segments) -> usize {
        entries.iter().for_each(|&entry| self.put_in_slab(class, entry, to));
        entries.len()
    }

    /// A free block of any class above `class` that is aligned to `align`, and that class.
    pub(in crate::pool) fn take_larger(
        &mut self,
        class: usize,
        align: usize,
    ) -> Option<(Entry, usize)> {
        let mut larger =
            (class + 1..self.classes.len()).filter(|&it| geometry_of(it).align >= align);
        larger.find_map(|class| Some((self.classes[class].take_from_slab()?, class)))
    }

    pub(in crate::pool) fn bin_capacity(&self, class: usize) -> usize {
        LocalBins::bin_capacity(class, self.bin_budget)
    }

    pub(in crate::pool) fn reserved_free_bytes(&self) -> usize {
        self.reserves.free_bytes()
    }

    /// Empties a cache that no other thread is using.
    pub(in crate::pool) fn flush(&mut self, cache: &LocalBins, segments: &mut Segments) -> usize {
        cache.classes().map(|class| self.spill(cache, class, 0, segments)).sum()
    }

    /// Returns the blocks in the central stacks to their slabs.
    pub(in crate::pool) fn unstack(&mut self, segments: &mut Segments) {
        for class in 0..self.classes.len() {
            while let Some(entry) = self.classes[class].stack.pop() {
                self.put_in_slab(class, entry, segments);
            }
        }
    }

    pub(in crate::pool) fn stacked_bytes(&self) -> usize {
        self.classes.iter().map(|class| class.stack.block_bytes()).sum()
    }

    fn put_in_slab(&mut self, class: usize, entry: Entry, segments: &mut Segments) {
        match self.classes.get_mut(class) {
            Some(class) => {
                put_in(&class.open, entry);
                class.free += 1;
            }
            None => self.reserves.put(entry),
        }
        self.release_if_spare(entry.slab, segments);
    }

    /// Gives a slab back to the heap, unless a block, a fence or a reserve still needs it.
    #[inline]
    pub(in crate::pool) fn release_if_spare(&mut self, slab: Rec<Slab>, segments: &mut Segments) {
        match slab.class() {
            _ if !is_spare(&slab) => {}
            CLASSES.. => self.reserves.offer(slab, (&mut self.slabs, segments)),
            class => {
                self.classes[class].open.remove(slab);
                self.classes[class].free -= slab.blocks();
                self.slabs.give_back(slab, segments);
            }
        }
    }

    pub(in crate::pool) fn slabs(&self) -> &Slabs {
        &self.slabs
    }

    #[inline]
    pub(in crate::pool) fn reserves(&mut self) -> &mut Reserves {
        &mut self.reserves
    }

    /// Adds the longest slab, up to `geometry`, that the heap has room for. Says whether any fit.
    pub(in crate::pool) fn grow_reserve(
        &mut self,
        index: usize,
        mut geometry: Geometry,
        segments: &mut Segments,
    ) -> Result<bool, Error> {
        while geometry.blocks > 0 {
            if self.reserves.grow(index, geometry, (&mut self.slabs, segments))? {
                return Ok(true);
            }
            geometry.blocks /= 2;
        }
        Ok(false)
    }

    pub(in crate::pool) fn shrink_reserve(&mut self, index: usize, keep: usize, to: &mut Segments) {
        self.reserves.shrink(index, keep, (&mut self.slabs, to));
    }

    pub(in crate::pool) fn close_reserve(&mut self, index: usize, segments: &mut Segments) {
        self.reserves.close(index, (&mut self.slabs, segments));
    }

    pub(in crate::pool) fn report(&self, stats: &mut PoolStats) {
        let stacks: usize = self.classes.iter().map(|class| class.stack.table_bytes()).sum();
        let free = |(class, it): (usize, &Class)| it.free * size_of_class(class);
        let in_slabs: usize = self.classes.iter().enumerate().map(free).sum();
        stats.slab_free_bytes = in_slabs + self.stacked_bytes() + self.reserves.free_bytes();
        stats.side_table_bytes +=
            self.classes.bytes() + stacks + self.slabs.bytes() + self.reserves.bytes();
    }

    pub(in crate::pool) fn check(&self) {
        for (class, Class { open, free, .. }) in self.classes.iter().enumerate() {
            assert_eq!(self.slabs.check(open, class), *free);
            assert!(!open.iter().any(|slab| is_spare(&slab)));
        }
        self.reserves.check(&self.slabs);
    }
}
