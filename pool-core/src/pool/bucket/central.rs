//! The shared levels of `bucket`, under the pool's lock: central stacks, and slabs.
//!
//! A refill and a spill both move exactly half a bin. So blocks that flow from one thread to
//! another keep to the same batches, and stay in runs.

use super::stack::Stack;
use super::{CLASSES, Cache, Entry, Geometry, Slab, size_of_class};
use crate::pool::inner::State;
use crate::pool::record::{List, Rec};
use crate::{Error, SideTables};

pub(in crate::pool) struct Class {
    stack: Stack,
    /// Slabs with a free block.
    open: List<Slab>,
}

impl Class {
    pub(in crate::pool) fn new(tables: SideTables, class: usize) -> Self {
        Self { stack: Stack::new(tables, size_of_class(class)), open: List::default() }
    }

    pub(in crate::pool) fn bytes(&self) -> usize {
        size_of::<Self>() + self.stack.table_bytes()
    }
}

impl Slab {
    /// Takes a block from the first of `open`, a list of slabs that have one.
    #[inline]
    pub(in crate::pool) fn take_from(open: &List<Self>) -> Option<Entry> {
        let slab = open.first()?;
        let ptr = slab.span.segment.get()?.ptr_at(slab.take());
        if !slab.has_free() {
            open.remove(slab);
        }
        Some(Entry { ptr, slab })
    }
}

impl State {
    /// Takes a block of `class`, and half fills the cache's bin with whatever else is free.
    pub(in crate::pool) fn take_small(
        &mut self,
        class: usize,
        cache: Option<&Cache>,
    ) -> Result<Option<Entry>, Error> {
        match self.take_stacked(class, cache) {
            None => self.take_from_slabs(class, cache),
            entry => Ok(entry),
        }
    }

    /// The part of [`take_small`](Self::take_small) that needs no slab.
    #[inline(always)]
    pub(in crate::pool) fn take_stacked(
        &mut self,
        class: usize,
        cache: Option<&Cache>,
    ) -> Option<Entry> {
        let stack = &mut self.classes.get_mut(class)?.stack;
        let entry = stack.pop()?;
        if let Some(cache) = cache.filter(|cache| cache.capacity(class) > 1) {
            let room = (cache.capacity(class) / 2 - 1).saturating_sub(cache.len(class));
            let count = room.min(stack.len());
            // SAFETY: the stack has that many blocks, so it fills every slot.
            unsafe { cache.fill(class, count, |slots| stack.pop_into(slots)) };
            self.out += count;
        }
        Some(entry)
    }

    fn take_from_slabs(
        &mut self,
        class: usize,
        cache: Option<&Cache>,
    ) -> Result<Option<Entry>, Error> {
        if self.classes[class].open.first().is_none() {
            let depth = (8 * Cache::bin_capacity(class, self.pool.config.bin_budget)).max(64);
            self.classes[class].stack.reserve(depth)?;
            let Some(slab) = self.new_slab(class, Geometry::of_class(class))? else {
                return Ok(None);
            };
            self.classes[class].open.push(slab);
        }
        let open = &self.classes[class].open;
        let entry = Slab::take_from(open);
        if let Some(cache) = cache {
            while cache.len(class) + 1 < cache.capacity(class) / 2
                && let Some(entry) = Slab::take_from(open)
            {
                cache.add(class, entry);
                self.out += 1;
            }
        }
        Ok(entry)
    }

    /// Takes back a block of a size class, and makes room in the cache's bin for the next ones.
    #[inline(always)]
    pub(in crate::pool) fn put_small(&mut self, class: usize, entry: Entry, cache: Option<&Cache>) {
        if let Some(cache) = cache.filter(|cache| cache.capacity(class) > 1 && cache.is_open()) {
            self.spill(cache, class, cache.capacity(class).div_ceil(2));
            cache.add(class, entry);
            self.out += 1;
        } else if self.is_ending || !self.classes[class].stack.push(entry) {
            self.put_in_slab(entry);
        }
    }

    fn put_many(&mut self, class: usize, entries: &[Entry]) {
        let stack = &mut self.classes[class].stack;
        let stacked = if self.is_ending { 0 } else { stack.extend(entries) };
        for &entry in &entries[stacked..] {
            self.put_in_slab(entry);
        }
    }

    /// Moves all but the first `keep` blocks of a bin to the shared levels.
    #[inline(never)]
    fn spill(&mut self, cache: &Cache, class: usize, keep: usize) {
        cache.drain(class, keep, |entries| {
            self.out -= entries.len();
            self.put_many(class, entries);
        });
    }

    /// Empties a cache that no other thread is using.
    pub(in crate::pool) fn flush(&mut self, cache: &Cache) {
        for class in (0..CLASSES).take_while(|&class| cache.capacity(class) > 0) {
            self.spill(cache, class, 0);
        }
    }

    /// Returns the blocks in the central stacks to their slabs.
    pub(in crate::pool) fn reclaim(&mut self) {
        for class in 0..self.classes.len() {
            while let Some(entry) = self.classes[class].stack.pop() {
                self.put_in_slab(entry);
            }
        }
    }

    pub(in crate::pool) fn stacked_bytes(&self) -> usize {
        self.classes.iter().map(|class| class.stack.block_bytes()).sum()
    }

    /// For a block of a size class or of a reserve.
    pub(in crate::pool) fn put_in_slab(&mut self, Entry { ptr, slab }: Entry) {
        if !slab.has_free() {
            match slab.stock.get() {
                Some(stock) => stock.open.push(slab),
                None => self.classes[slab.class()].open.push(slab),
            }
        }
        slab.put(ptr);
        self.settle(slab);
    }

    /// Gives a slab back to the heap, unless a block, a fence or a reserve still needs it.
    pub(in crate::pool) fn settle(&mut self, slab: Rec<Slab>) {
        if slab.stock.get().is_none_or(|stock| stock.is_closed.get()) {
            self.shed(slab);
        }
    }

    /// As [`settle`](Self::settle), even from a reserve that is open.
    pub(in crate::pool) fn shed(&mut self, slab: Rec<Slab>) {
        if !slab.is_unused() || slab.span.fences.get().is_some() {
            return;
        }
        match slab.stock.get() {
            Some(stock) => self.remove_from_stock(stock, slab),
            None => self.classes[slab.class()].open.remove(slab),
        }
        self.pool.slabs.remove(&mut self.slab_writer, slab);
        if let Some(segment) = slab.span.segment.take() {
            self.put_in_heap(segment, slab.handle.get(), slab.span.node.len());
        }
        self.unused_slabs.push(slab);
    }

    /// Carves a slab out of the heap, if that has room. It is in no list yet.
    pub(in crate::pool) fn new_slab(
        &mut self,
        class: usize,
        geometry: Geometry,
    ) -> Result<Option<Rec<Slab>>, Error> {
        let pool = self.pool;
        self.heap.reserve()?;
        pool.slabs.reserve(&mut self.slab_writer, 1)?;
        let slab = match self.unused_slabs.first() {
            Some(slab) => slab,
            None => {
                let slab = Rec::new(pool.tables, Slab::new(pool, self.newest_slab))?;
                (self.newest_slab, self.slab_records) = (Some(slab), self.slab_records + 1);
                self.unused_slabs.push(slab);
                slab
            }
        };
        let Some((segment, placed)) = self.take_from_heap(geometry.len(), geometry.align) else {
            return Ok(None);
        };
        self.unused_slabs.remove(slab);
        slab.span.segment.set(Some(segment));
        slab.handle.set(placed.handle);
        slab.stock.set(None);
        slab.format(placed.addr, class, geometry);
        pool.slabs.insert(&mut self.slab_writer, slab)?;
        Ok(Some(slab))
    }

    /// Every slab record, in use or not.
    pub(in crate::pool) fn all_slabs(&self) -> impl Iterator<Item = Rec<Slab>> + use<> {
        core::iter::successors(self.newest_slab, |slab| slab.older)
    }
}
