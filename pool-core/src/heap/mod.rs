//! Divides segments into blocks of any size. It works on addresses, and never touches memory.

mod basic;
mod block;
mod custom;
mod index;
#[cfg(any(fuzzing, all(test, not(loom))))]
pub(crate) mod model;
mod nodes;

use basic::Basic;
use block::PADDED;
pub(crate) use block::{GRANULE, MAX_LEN, MAX_SEGMENTS, Placed, round};
pub use custom::SubAllocator;
pub(crate) use index::RawInfo;
pub(crate) use nodes::MAX_NODES as MAX_BLOCKS;
use nodes::Nodes;

use crate::tables::TableBox;
use crate::{Error, SideTables};

/// The bytes that a block of `basic` takes up.
#[inline(always)]
fn len_of(handle: u32, size: usize) -> usize {
    round(size) + usize::from(handle & PADDED != 0) * GRANULE
}

/// A sub-allocator with its records. Sizes are between 1 and [`MAX_LEN`].
pub(crate) struct Heap {
    nodes: Nodes,
    /// Stays empty if there is a custom one.
    basic: Basic,
    custom: Option<TableBox<dyn SubAllocator>>,
    /// The root of the address index.
    root: u32,
}

impl Heap {
    pub(crate) fn new(
        tables: SideTables,
        custom: Option<TableBox<dyn SubAllocator>>,
    ) -> Result<Self, Error> {
        Ok(Self { nodes: Nodes::new(tables)?, basic: Basic::new(), custom, root: nodes::NIL })
    }

    /// Adds a range of whole granules, and returns the handle that removes it.
    pub(crate) fn add_segment(&mut self, start: usize, len: usize, id: u32) -> Result<u32, Error> {
        self.reserve()?;
        let Some(custom) = &mut self.custom else {
            return Ok(self.basic.add_segment(&mut self.nodes, start, len, id));
        };
        custom.add_segment(start, len)?;
        Ok(custom::record(&mut self.nodes, start, len, 0))
    }

    /// Removes a segment that has no live block.
    pub(crate) fn remove_segment(&mut self, handle: u32) {
        let Some(custom) = &mut self.custom else {
            return self.basic.remove_segment(&mut self.nodes, handle);
        };
        let (start, len, _) = custom::forget(&mut self.nodes, handle);
        custom.remove_segment(start, len);
    }

    /// Makes room for the records of one operation.
    #[inline]
    pub(crate) fn reserve(&mut self) -> Result<(), Error> {
        if self.nodes.has_two() { Ok(()) } else { self.nodes.grow() }
    }

    /// `None` if the segments have no room, or if [`reserve`](Self::reserve) is needed first.
    #[inline(always)]
    pub(crate) fn alloc(&mut self, size: usize, align: usize) -> Option<Placed> {
        // With a custom sub-allocator the quick lists stay empty.
        if let Some(placed) = self.basic.alloc_quick(&self.nodes, round(size), align) {
            return Some(placed);
        }
        match &mut self.custom {
            _ if !self.nodes.has_two() => None,
            None => self.basic.alloc(&mut self.nodes, round(size), align),
            Some(custom) => {
                custom::alloc(&mut **custom, &mut self.nodes, round(size), align.max(GRANULE))
            }
        }
    }

    /// Never allocates.
    #[inline(always)]
    pub(crate) fn free(&mut self, handle: u32, size: usize, segment: u32) {
        match &mut self.custom {
            None => {
                self.basic.free(&mut self.nodes, handle & !PADDED, len_of(handle, size), segment)
            }
            Some(custom) => custom::free(&mut **custom, &mut self.nodes, handle),
        }
    }

    /// Takes back a block that `basic` has just given, and does not keep it for the next request.
    #[cold]
    pub(crate) fn undo(&mut self, handle: u32, size: usize, segment: u32) {
        self.basic.merge(&mut self.nodes, handle & !PADDED, len_of(handle, size), segment);
    }

    /// A thorough search finds any hole that fits, in time linear in those that nearly do.
    pub(crate) fn set_thorough(&mut self, is_thorough: bool) {
        self.basic.is_thorough = is_thorough;
    }

    /// It is 0 for a custom sub-allocator, whose holes are its own secret.
    pub(crate) fn largest_hole(&self) -> usize {
        self.basic.largest_hole(&self.nodes).unwrap_or(0)
    }

    /// Changes a block's size where it lies, if that can be done, and returns its new handle.
    pub(crate) fn resize(&mut self, handle: u32, size: usize, segment: u32) -> Option<u32> {
        let (node, len) = (handle & !PADDED, round(size));
        let resized = len == self.nodes.len_of(node)
            || self.reserve().is_ok()
                && match &mut self.custom {
                    None => self.basic.resize(&mut self.nodes, node, len, segment),
                    Some(custom) => custom::resize(&mut **custom, &mut self.nodes, node, len),
                };
        resized.then_some(node)
    }

    /// The bytes that it takes from the side tables, beyond its own size.
    pub(crate) fn bytes(&self) -> usize {
        self.nodes.bytes()
    }
}
