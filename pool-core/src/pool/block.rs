//! The untyped handle of an allocation, and the header of the record that it points to.

use core::cell::Cell;
use core::ptr::NonNull;

use super::fences::FenceRecord;
use super::inner::Inner;
use super::record::{Link, Rec};
use super::segments::SegmentRecord;
use crate::heap::Filed;
use crate::range_index::Node;
use crate::sync::atomic::AtomicUsize;

/// The start of a slab's record, and of a segment's. Both kinds stay allocated until the pool is
/// freed, so a reader that holds no lock may look at the atomic fields of a stale one.
#[repr(C)]
pub(super) struct Span {
    pub(super) node: Node,
    /// The pool's [`key`](Inner::key), or 0 while a fence is attached. A block goes into a
    /// thread's cache only if this equals the cache's key, so one comparison checks both.
    pub(super) gate: AtomicUsize,
    pub(super) pool: Rec<Inner>,
    /// Constant while a block is live, so the block's owner reads it without the lock.
    pub(super) segment: Link<SegmentRecord>,
    /// Fences on blocks that have not been freed yet.
    pub(super) fences: Link<FenceRecord>,
}

impl Span {
    pub(super) fn new(pool: Rec<Inner>) -> Self {
        let gate = AtomicUsize::new(pool.key());
        Self { node: Node::new(), gate, pool, segment: Cell::new(None), fences: Cell::new(None) }
    }
}

/// The class of a block that came straight from the heap. Its span is a segment.
pub(super) const HEAP: usize = 127;
/// The class of a block from a reserve. Its span is a slab, as for the size classes.
pub(super) const RESERVED: usize = 126;

const LOW: u64 = (1 << 24) - 1;

/// Everything that freeing a block needs, in whole words so that it stays in registers.
#[derive(Clone, Copy)]
pub(super) struct Block {
    pub(super) ptr: NonNull<u8>,
    pub(super) span: Rec<Span>,
    /// From the top: the size (40 bits), the heap handle's top byte, log2 of the alignment, the class.
    shape: u64,
    /// From the top: the initialised length (40 bits), the rest of the heap handle.
    fill: u64,
}

impl Block {
    #[inline]
    pub(super) fn new(
        ptr: NonNull<u8>,
        span: Rec<Span>,
        class: usize,
        size: usize,
        align: usize,
    ) -> Self {
        let shape = (size as u64) << 24 | u64::from(align.trailing_zeros()) << 8 | class as u64;
        Self { ptr, span, shape, fill: 0 }
    }

    pub(super) fn from_filed(
        ptr: NonNull<u8>,
        span: Rec<Span>,
        class: usize,
        filed: Filed,
    ) -> Self {
        let mut block = Self::new(ptr, span, class, filed.size, 1 << filed.align_log);
        block.set_len(filed.len);
        block
    }

    /// Calls `call` with the fields as arguments, for [`join`](Self::join) to put together. Passing
    /// the whole block to a slow path would make the hot path keep it in memory.
    #[inline(always)]
    pub(super) fn split<R>(self, call: impl FnOnce(NonNull<u8>, Rec<Span>, u64, u64) -> R) -> R {
        call(self.ptr, self.span, self.shape, self.fill)
    }

    #[inline(always)]
    pub(super) fn join(ptr: NonNull<u8>, span: Rec<Span>, shape: u64, fill: u64) -> Self {
        Self { ptr, span, shape, fill }
    }

    /// A copy made field by field, which frees the result from the memory of the original.
    #[inline(always)]
    pub(super) fn copied(&self) -> Self {
        Self::join(self.ptr, self.span, self.shape, self.fill)
    }

    #[inline]
    pub(super) fn filed(&self) -> Filed {
        Filed { size: self.size(), len: self.len(), align_log: (self.shape >> 8) as u8 }
    }

    #[inline]
    pub(super) fn with_handle(mut self, handle: u32) -> Self {
        self.shape = self.shape & !(0xff << 16) | u64::from(handle >> 24) << 16;
        self.fill = self.fill & !LOW | u64::from(handle) & LOW;
        self
    }

    #[inline]
    pub(super) fn handle(&self) -> u32 {
        u32::from((self.shape >> 16) as u8) << 24 | (self.fill & LOW) as u32
    }

    #[inline]
    pub(super) fn class(&self) -> usize {
        self.shape as usize & HEAP
    }

    #[inline]
    pub(super) fn align(&self) -> usize {
        1 << self.filed().align_log
    }

    #[inline]
    pub(super) fn size(&self) -> usize {
        (self.shape >> 24) as usize
    }

    pub(super) fn set_size(&mut self, size: usize) {
        self.shape = (size as u64) << 24 | self.shape & LOW;
        self.set_len(self.len().min(size));
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        (self.fill >> 24) as usize
    }

    #[inline]
    pub(super) fn set_len(&mut self, len: usize) {
        self.fill = (len as u64) << 24 | self.fill & LOW;
    }

    #[inline]
    pub(super) fn segment(&self) -> Rec<SegmentRecord> {
        // SAFETY: a span has a segment for as long as it has a live block.
        unsafe { self.span.segment.get().unwrap_unchecked() }
    }
}
