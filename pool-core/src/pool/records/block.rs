//! The untyped owner of an allocation, and the casts between a record and its header.
#![allow(unsafe_code)]

use core::ptr::NonNull;

use super::rec::{PoolId, Rec};
use super::segment::{RecordHeader, SegmentRecord};
use super::slab::Slab;
use crate::heap::RawInfo;
use crate::range_index::{Node, Record};

/// The class of a block that came straight from the heap. Its record is a segment's.
pub(in crate::pool) const HEAP: usize = 255;
/// The last of the classes of reserves, which follow the size classes. No cache holds this one.
pub(in crate::pool) const RESERVED: usize = 254;

const LOW: u64 = (1 << 24) - 1;

macro_rules! starts_with_header {
    ($($record:ty),+) => {$(
        impl Rec<$record> {
            #[inline(always)]
            pub(in crate::pool) fn header_rec(self) -> Rec<RecordHeader> {
                const { assert!(core::mem::offset_of!($record, header.node) == 0) };
                // SAFETY: the header is the record's first field.
                unsafe { Rec::from_ptr(self.ptr().cast()) }
            }
        }

        // SAFETY: the record starts with its node, and its arena outlives the pool's indexes' readers.
        unsafe impl Record for Rec<$record> {
            fn into_node(self) -> NonNull<Node> {
                self.ptr().cast()
            }

            unsafe fn from_node(node: NonNull<Node>) -> Self {
                // SAFETY: `into_node` made it from such a record.
                unsafe { Rec::from_ptr(node.cast()) }
            }
        }
    )+};
}

starts_with_header!(Slab, SegmentRecord);

/// A free block of a slab, as caches and stacks hold it.
#[derive(Clone, Copy)]
pub(in crate::pool) struct Entry {
    pub(in crate::pool) ptr: NonNull<u8>,
    pub(in crate::pool) slab: Rec<Slab>,
}

/// From the top: the size (40 bits), the heap handle's top byte, log2 of the alignment, the class.
#[derive(Default)]
pub(in crate::pool) struct Shape(u64);

/// A live block, which whoever holds this owns. It has everything that a free needs, in whole words
/// so that it stays in registers.
pub(in crate::pool) struct Block {
    ptr: NonNull<u8>,
    /// A slab's, unless the class is [`HEAP`].
    header: Rec<RecordHeader>,
    shape: Shape,
    /// From the top: the initialised length (40 bits), the rest of the heap handle.
    fill: u64,
}

impl Shape {
    #[inline(always)]
    fn new(class: usize, size: usize, align: usize) -> Self {
        Self((size as u64) << 24 | u64::from(align.trailing_zeros()) << 8 | class as u64)
    }
}

impl Block {
    #[inline(always)]
    pub(in crate::pool) fn in_slab(entry: Entry, class: usize, size: usize, align: usize) -> Self {
        Self::join(entry.ptr, entry.slab.header_rec(), Shape::new(class, size, align), 0)
    }

    #[inline(always)]
    pub(in crate::pool) fn in_heap(
        (segment, addr, handle): (Rec<SegmentRecord>, usize, u32),
        size: usize,
        align: usize,
    ) -> Self {
        let shape = Shape::new(HEAP, size, align);
        let mut block = Self::join(segment.ptr_at(addr), segment.header_rec(), shape, 0);
        block.set_handle(handle);
        block
    }

    /// The block of `slab` at `ptr`, if that is a raw one. It takes no lock.
    #[inline(always)]
    pub(in crate::pool) fn untrack_raw(slab: Rec<Slab>, ptr: NonNull<u8>) -> Option<Self> {
        let info = slab.untrack_raw(ptr)?;
        let mut block = Self::in_slab(Entry { ptr, slab }, slab.class(), info.size, info.align());
        block.set_len(info.len);
        Some(block)
    }

    /// Calls `call` with the fields as arguments, for [`join`](Self::join) to put together. Passing
    /// the whole block to a slow path would make the hot path keep it in memory.
    #[inline(always)]
    pub(in crate::pool) fn split<R>(
        self,
        call: impl FnOnce(NonNull<u8>, Rec<RecordHeader>, Shape, u64) -> R,
    ) -> R {
        call(self.ptr, self.header, self.shape, self.fill)
    }

    /// The arguments are those of one [`split`](Self::split).
    #[inline(always)]
    pub(in crate::pool) fn join(
        ptr: NonNull<u8>,
        header: Rec<RecordHeader>,
        shape: Shape,
        fill: u64,
    ) -> Self {
        Self { ptr, header, shape, fill }
    }

    /// Moves it field by field, which frees the result from the memory of the original.
    #[inline(always)]
    pub(in crate::pool) fn unpacked(self) -> Self {
        self.split(Self::join)
    }

    /// # Safety
    ///
    /// `self` is not used again.
    #[inline(always)]
    pub(in crate::pool) unsafe fn take(&mut self) -> Self {
        Self::join(self.ptr, self.header, Shape(self.shape.0), self.fill)
    }

    #[inline(always)]
    pub(in crate::pool) fn ptr(&self) -> NonNull<u8> {
        self.ptr
    }

    #[inline(always)]
    pub(in crate::pool) fn header(&self) -> Rec<RecordHeader> {
        self.header
    }

    #[inline(always)]
    pub(in crate::pool) fn pool(&self) -> PoolId {
        self.header.pool
    }

    #[inline(always)]
    pub(in crate::pool) fn segment(&self) -> Rec<SegmentRecord> {
        self.header.segment.get()
    }

    /// Its place in a slab, unless it is from the heap.
    #[inline(always)]
    pub(in crate::pool) fn entry(&self) -> Option<Entry> {
        // SAFETY: the class is not `HEAP`.
        (self.class() != HEAP).then(|| unsafe { self.entry_unchecked() })
    }

    /// # Safety
    ///
    /// The class is not [`HEAP`].
    #[inline(always)]
    pub(in crate::pool) unsafe fn entry_unchecked(&self) -> Entry {
        // SAFETY: only `in_heap` gives a block a header that is not a slab's.
        Entry { ptr: self.ptr, slab: unsafe { Rec::from_ptr(self.header.ptr().cast()) } }
    }

    #[inline]
    pub(in crate::pool) fn raw_info(&self) -> RawInfo {
        RawInfo { size: self.size(), len: self.len(), align_log: (self.shape.0 >> 8) as u8 }
    }

    #[inline]
    pub(in crate::pool) fn set_handle(&mut self, handle: u32) {
        self.shape.0 = self.shape.0 & !(0xff << 16) | u64::from(handle >> 24) << 16;
        self.fill = self.fill & !LOW | u64::from(handle) & LOW;
    }

    #[inline]
    pub(in crate::pool) fn handle(&self) -> u32 {
        u32::from((self.shape.0 >> 16) as u8) << 24 | (self.fill & LOW) as u32
    }

    #[inline]
    pub(in crate::pool) fn class(&self) -> usize {
        self.shape.0 as usize & HEAP
    }

    #[inline]
    pub(in crate::pool) fn size(&self) -> usize {
        (self.shape.0 >> 24) as usize
    }

    /// The bytes that it takes up in its slab or in the heap.
    pub(in crate::pool) fn footprint(&self) -> usize {
        self.entry().map_or(crate::heap::round(self.size()), |entry| entry.slab.stride())
    }

    pub(in crate::pool) fn set_size(&mut self, size: usize) {
        self.shape.0 = (size as u64) << 24 | self.shape.0 & LOW;
        self.set_len(self.len().min(size));
    }

    #[inline]
    pub(in crate::pool) fn len(&self) -> usize {
        (self.fill >> 24) as usize
    }

    #[inline]
    pub(in crate::pool) fn set_len(&mut self, len: usize) {
        self.fill = (len as u64) << 24 | self.fill & LOW;
    }
}
