//! Cuts slabs out of the heap, and gives them back.

use crate::pool::records::{Arena, Block, Entry, Geometry, List, Rec, Slab};
use crate::pool::segments::Segments;
use crate::range_index::{IndexWriter, RangeIndex};
use crate::{Error, SideTables};

pub(in crate::pool) type SlabIndex = RangeIndex<Rec<Slab>>;

/// Invariant: a slab is in the index exactly while it owns a block of the heap.
pub(in crate::pool) struct Slabs {
    records: Arena<Slab>,
    index: Rec<SlabIndex>,
    writer: IndexWriter,
}

impl Slabs {
    pub(in crate::pool) fn new(
        tables: SideTables,
        index: Rec<SlabIndex>,
        writer: IndexWriter,
    ) -> Self {
        Self { records: Arena::new(tables), index, writer }
    }

    /// A slab with every block free, if the heap has room. It is in no list yet.
    pub(super) fn carve(
        &mut self,
        class: usize,
        geometry: Geometry,
        segments: &mut Segments,
    ) -> Result<Option<Rec<Slab>>, Error> {
        let Some(any) = segments.iter().next() else { return Ok(None) };
        segments.reserve()?;
        self.index.reserve(&mut self.writer, 1)?;
        let slab = self.records.take(|_, _| Slab::new(any.header.pool, any))?;
        let Some((segment, addr, handle)) = segments.alloc(geometry.len(), geometry.align) else {
            self.records.recycle(slab);
            return Ok(None);
        };
        slab.header.segment.set(segment);
        slab.handle.set(handle);
        slab.format(addr, class, geometry);
        self.index.insert(&mut self.writer, slab)?;
        Ok(Some(slab))
    }

    /// `slab` is unused, and in no list.
    pub(super) fn give_back(&mut self, slab: Rec<Slab>, segments: &mut Segments) {
        self.index.remove(&mut self.writer, slab);
        self.records.recycle(slab);
        segments.free(slab.header.segment.get(), slab.handle.get(), slab.header.node.len());
    }

    pub(in crate::pool) fn at(&self, addr: usize) -> Option<Rec<Slab>> {
        self.index.find(addr, Some)
    }

    /// The raw blocks of the record at `index`, which are raw no more. `None` past the last record.
    pub(in crate::pool) fn untrack_all_raw(
        &self,
        index: usize,
    ) -> Option<impl Iterator<Item = Block> + use<>> {
        let slab = *self.records.all().get(index)?;
        Some((0..slab.blocks()).filter_map(move |at| Block::untrack_raw(slab, slab.block_at(at))))
    }

    /// The bytes that it takes from the side tables.
    pub(super) fn bytes(&self) -> usize {
        self.records.bytes() + self.index.bytes()
    }

    /// Checks a list of slabs that have a free block, and returns how many blocks are free.
    pub(super) fn check(&self, open: &List<Slab>, class: usize) -> usize {
        let check = |slab: Rec<Slab>| {
            assert!(slab.has_free() && slab.class() == class);
            assert!(self.at(slab.header.node.start()) == Some(slab));
            slab.free_blocks()
        };
        open.iter().map(check).sum()
    }
}

/// Takes a block from the first of `open`, a list of slabs that have one.
#[inline]
pub(super) fn take_from(open: &List<Slab>) -> Option<Entry> {
    let slab = open.first()?;
    let ptr = slab.take();
    if !slab.has_free() {
        open.remove(slab);
    }
    Some(Entry { ptr, slab })
}

/// Marks a block free in its slab, which `open` is the list for.
#[inline]
pub(super) fn put_in(open: &List<Slab>, Entry { ptr, slab }: Entry) {
    if !slab.has_free() {
        open.push(slab);
    }
    slab.put(ptr);
}

/// Whether neither a block nor a fence needs the slab.
#[inline]
pub(super) fn is_spare(slab: &Slab) -> bool {
    slab.is_unused() && !slab.header.has_fences()
}
