//! Blocks that are held as raw pointers: remembers them, and checks them when they come back.

use core::ptr::NonNull;

use super::block::{Block, HEAP};
use super::bucket::Slab;
use super::inner::{Inner, State};
use crate::{Error, ErrorKind};

#[cold]
pub(super) fn unknown_pointer() -> Error {
    Error::new(ErrorKind::UnknownPointer, "the pointer is not in this pool")
}

/// Remembers a live block, so that its address alone can bring it back.
#[inline]
pub(super) fn file(block: Block) {
    if block.class() == HEAP {
        return file_in_heap(block);
    }
    // SAFETY: blocks of every other class lie in slabs.
    unsafe { block.span.cast::<Slab>() }.file(&block);
}

#[inline(never)]
fn file_in_heap(block: Block) {
    block.span.pool.state.lock().heap.file(block.handle(), block.filed());
}

impl Inner {
    /// Takes no lock, and finds only blocks in slabs.
    #[inline]
    pub(super) fn unfile_small(&self, ptr: NonNull<u8>) -> Option<Block> {
        self.slabs.find(ptr.addr().get(), |slab| Slab::unfile(slab, ptr))
    }

    #[inline(never)]
    pub(super) fn unfile_large(&self, addr: usize) -> Result<Block, Error> {
        self.state.lock().unfile(addr)
    }
}

impl State {
    fn unfile(&mut self, addr: usize) -> Result<Block, Error> {
        let segment = self.segment_at(addr).ok_or_else(unknown_pointer)?;
        let (handle, filed) = self.heap.unfile(addr).ok_or_else(|| {
            let why = "no raw block starts here: the pointer is interior, freed already, or owned by a buffer";
            Error::new(ErrorKind::NotAllocated, why)
        })?;
        // SAFETY: a segment's record starts with its span.
        let span = unsafe { segment.cast() };
        Ok(Block::from_filed(segment.ptr_at(addr), span, HEAP, filed).with_handle(handle))
    }

    /// Frees every block that is held as a raw pointer.
    pub(super) fn free_all_raw(&mut self) {
        while let Some(Ok(block)) = self.heap.any_filed().map(|addr| self.unfile(addr)) {
            self.put(block, None);
        }
        for slab in self.all_slabs() {
            let Some(segment) = slab.span.segment.get() else { continue };
            for index in 0..slab.blocks() {
                let ptr = segment.ptr_at(slab.span.node.start() + index * slab.stride());
                if let Some(block) = Slab::unfile(slab, ptr) {
                    self.put(block, None);
                }
            }
        }
    }
}
