//! Where a thread's latest raw blocks lie, which spares their frees a search and a division.

use core::cell::Cell;
use core::ptr::NonNull;

use crate::pool::records::{Block, Entry, Rec, SegmentRecord};

const BITS: u32 = 6;

/// Where a raw block lay in one epoch of its slab. It may be stale.
#[derive(Clone, Copy)]
#[repr(align(32))]
pub(in crate::pool) struct Hint {
    entry: Entry,
    epoch: usize,
    index: u32,
    class: u32,
}

impl Hint {
    /// Makes `block`, which lies at `entry`, a raw one, and gives its hint if it can have one.
    #[inline(always)]
    pub(in crate::pool) fn track_raw(entry: Entry, block: Block) -> Option<Self> {
        let index = entry.slab.track_raw(entry.ptr, block.raw_info());
        // A hint may be kept for ever, and a shorter epoch could come round again.
        let index = index.filter(|_| usize::BITS >= 64)? as u32;
        Some(Self { entry, epoch: entry.slab.epoch(), index, class: block.class() as u32 })
    }

    /// The segment of the raw block at `ptr`, if it still lies here, and the caller keeps it live.
    #[inline(always)]
    #[cfg_attr(loom, allow(dead_code))]
    pub(in crate::pool) fn segment_of(&self, ptr: NonNull<u8>) -> Option<Rec<SegmentRecord>> {
        let Entry { ptr: own, slab } = self.entry;
        (ptr == own && slab.is_raw(self.index as usize, self.epoch))
            .then(|| slab.header.segment.get())
    }

    /// Offers `take` the raw block at `ptr`, if it still lies here. It stays raw unless taken.
    #[inline(always)]
    pub(in crate::pool) fn untrack_raw(
        &self,
        ptr: NonNull<u8>,
        take: impl FnOnce(Block) -> bool,
    ) -> Option<()> {
        if ptr != self.entry.ptr {
            return None;
        }
        // Freeing needs neither the length nor the alignment.
        let take = |size| take(Block::in_slab(self.entry, self.class as usize, size, 1));
        self.entry.slab.untrack_word(self.index as usize, self.epoch, take)
    }
}

/// Only the cache's thread uses these.
#[cfg_attr(loom, allow(dead_code))]
pub(in crate::pool) struct Hints([Cell<Option<Hint>>; 1 << BITS]);

impl Hints {
    pub(super) fn new() -> Self {
        Self([const { Cell::new(None) }; _])
    }

    /// The slot for `ptr`, which may hold another block's hint.
    #[inline(always)]
    #[cfg(not(loom))]
    pub(in crate::pool) fn at(&self, ptr: NonNull<u8>) -> &Cell<Option<Hint>> {
        &self.0
            [((ptr.addr().get() as u32).wrapping_mul(0x9e37_79b9) >> (u32::BITS - BITS)) as usize]
    }
}
