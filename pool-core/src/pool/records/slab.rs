//! A run of equal blocks, with a bitmap of the free ones and a word for each raw pointer.

use core::cell::Cell;
use core::num::NonZeroU32;
use core::ptr::NonNull;

use super::rec::{Linked, Links, PoolId, Rec};
use super::segment::{RecordHeader, SegmentRecord};
use crate::heap::RawInfo;
use crate::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use crate::sync::atomic::{AtomicU32, AtomicUsize, fence};

const WORDS: usize = u128::BITS as usize;
/// Up to this stride, what a raw pointer must remember fits in one word. Above, it takes three.
const ONE_WORD_MAX: usize = 4096;

/// The shape of a slab.
#[derive(Clone, Copy)]
pub(in crate::pool) struct Geometry {
    pub(in crate::pool) stride: usize,
    pub(in crate::pool) blocks: usize,
    pub(in crate::pool) align: usize,
}

impl Geometry {
    /// As many blocks as fit in `bytes` and in a record, and at least one.
    pub(in crate::pool) fn within(bytes: usize, stride: usize, align: usize) -> Self {
        let most = if stride <= ONE_WORD_MAX { WORDS } else { WORDS / 3 };
        Self { stride, blocks: (bytes / stride).clamp(1, most), align }
    }

    pub(in crate::pool) fn len(&self) -> usize {
        self.stride * self.blocks
    }
}

/// The first cache line is constant while a block is live, so threads that free share it cheaply.
#[repr(C, align(64))]
pub(in crate::pool) struct Slab {
    pub(in crate::pool) header: RecordHeader,
    stride: AtomicU32,
    class: AtomicU32,
    /// Changes whenever the record is put to a new use.
    epoch: AtomicUsize,
    free: Cell<u128>,
    /// Its block of the heap.
    pub(in crate::pool) handle: Cell<u32>,
    blocks: Cell<u32>,
    /// The index of its reserve, if its class is `RESERVED`.
    pub(in crate::pool) reserve: Cell<usize>,
    /// In its class's or its reserve's list while it has a free block, or in the unused list.
    links: Links<Slab>,
    /// Non-zero for a block that is held as a raw pointer, and written by that block's owner.
    raw: [AtomicU32; WORDS],
}

impl Linked for Slab {
    fn links(&self) -> &Links<Self> {
        &self.links
    }
}

impl Slab {
    /// An unused record, for which any segment of the pool will do.
    pub(in crate::pool) fn new(pool: PoolId, segment: Rec<SegmentRecord>) -> Self {
        let (class, epoch, free, handle, blocks, reserve, links) = Default::default();
        let (header, stride) = (RecordHeader::new(pool, segment), AtomicU32::new(1));
        let raw = core::array::from_fn(|_| AtomicU32::new(0));
        Self { header, stride, class, epoch, free, handle, blocks, reserve, links, raw }
    }

    /// Puts an unused record to use, with every block free.
    pub(in crate::pool) fn format(&self, addr: usize, class: usize, geometry: Geometry) {
        self.header.node.set(addr, geometry.len());
        self.stride.store(geometry.stride as u32, Relaxed);
        self.class.store(class as u32, Relaxed);
        self.blocks.set(geometry.blocks as u32);
        self.free.set(u128::MAX >> (WORDS - geometry.blocks));
        // Release: whoever reads this epoch reads this shape, or a later one.
        self.epoch.store(self.epoch.load(Relaxed).wrapping_add(1), Release);
    }

    #[inline]
    pub(in crate::pool) fn class(&self) -> usize {
        self.class.load(Relaxed) as usize
    }

    #[inline]
    pub(in crate::pool) fn stride(&self) -> usize {
        self.stride.load(Relaxed) as usize
    }

    pub(in crate::pool) fn blocks(&self) -> usize {
        self.blocks.get() as usize
    }

    pub(in crate::pool) fn free_blocks(&self) -> usize {
        self.free.get().count_ones() as usize
    }

    pub(in crate::pool) fn has_free(&self) -> bool {
        self.free.get() != 0
    }

    pub(in crate::pool) fn is_unused(&self) -> bool {
        self.free.get() == u128::MAX >> (WORDS - self.blocks())
    }

    #[inline]
    pub(in crate::pool) fn block_at(&self, index: usize) -> NonNull<u8> {
        self.header.segment.get().ptr_at(self.header.node.start() + index * self.stride())
    }

    /// The lowest free block, which there must be.
    #[inline]
    pub(in crate::pool) fn take(&self) -> NonNull<u8> {
        let free = self.free.get();
        self.free.set(free & (free - 1));
        self.block_at(free.trailing_zeros() as usize)
    }

    #[inline]
    pub(in crate::pool) fn put(&self, ptr: NonNull<u8>) {
        self.free.set(self.free.get() | 1 << self.index(ptr));
    }

    #[inline]
    fn index(&self, ptr: NonNull<u8>) -> usize {
        ((ptr.addr().get() - self.header.node.start()) as u32 / self.divisor()) as usize
    }

    #[inline(always)]
    fn divisor(&self) -> NonZeroU32 {
        NonZeroU32::new(self.stride.load(Relaxed)).unwrap_or(NonZeroU32::MIN)
    }

    /// Remembers a live block that becomes a raw pointer. If that took one word, it says which.
    #[inline(always)]
    pub(in crate::pool) fn track_raw(&self, ptr: NonNull<u8>, info: RawInfo) -> Option<usize> {
        let (size, len, align_log) = (info.size as u32, info.len as u32, u32::from(info.align_log));
        let index = self.index(ptr);
        // Release: whoever sees the word set also sees the epoch that it was set in.
        if self.stride() <= ONE_WORD_MAX {
            self.raw[index % WORDS].store(size << 19 | len << 6 | align_log, Release);
            return Some(index);
        }
        self.raw[(index * 3 + 2) % WORDS].store(align_log, Release);
        self.raw[(index * 3 + 1) % WORDS].store(len, Release);
        self.raw[index * 3 % WORDS].store(size, Release);
        None
    }

    /// The index and value of a raw pointer's first word, and whether it has no other. It holds no
    /// lock, and for a bad pointer the record may be changing, so it trusts what it read only if the
    /// epoch stood still.
    #[inline(always)]
    fn find_raw(&self, ptr: NonNull<u8>) -> Option<(usize, u32, bool)> {
        let epoch = self.epoch.load(Acquire);
        let offset = u32::try_from(ptr.addr().get().wrapping_sub(self.header.node.start())).ok()?;
        let stride = self.divisor();
        let index = (offset / stride) as usize;
        if offset % stride != 0 {
            return None;
        }
        let one_word = stride.get() as usize <= ONE_WORD_MAX;
        let first = if one_word { index } else { index * 3 };
        let word = self.raw.get(first)?.load(Relaxed);
        fence(Acquire);
        (word != 0 && self.epoch.load(Relaxed) == epoch).then_some((first, word, one_word))
    }

    /// The size of the raw block at `ptr`, if there is one.
    pub(in crate::pool) fn raw_size(&self, ptr: NonNull<u8>) -> Option<usize> {
        self.find_raw(ptr)
            .map(|(_, word, one_word)| if one_word { word >> 19 } else { word } as usize)
    }

    /// Takes back a raw pointer, if it is one.
    #[inline(always)]
    pub(super) fn untrack_raw(&self, ptr: NonNull<u8>) -> Option<RawInfo> {
        let (first, word, one_word) = self.find_raw(ptr)?;
        self.raw[first].store(0, Relaxed);
        let (size, len, align_log) = if one_word {
            (word >> 19, word >> 6 & 0x1fff, word & 63)
        } else {
            // Cleared too, because in the record's next use they may be first words.
            let take = |word: &AtomicU32| (word.load(Relaxed), word.store(0, Relaxed)).0;
            (word, take(&self.raw[(first + 1) % WORDS]), take(&self.raw[(first + 2) % WORDS]))
        };
        Some(RawInfo { size: size as usize, len: len as usize, align_log: align_log as u8 })
    }
}

/// For those who remember which word a raw block has, and in which epoch.
#[cfg(all(feature = "std", any(test, not(loom))))]
impl Slab {
    #[inline(always)]
    pub(in crate::pool) fn epoch(&self) -> usize {
        self.epoch.load(Relaxed)
    }

    /// Whether the block at `index` is still a raw one in `epoch`.
    #[inline(always)]
    pub(in crate::pool) fn is_raw(&self, index: usize, epoch: usize) -> bool {
        // Acquire: a word that was set in a later epoch shows that epoch.
        self.raw[index % WORDS].load(Acquire) != 0 && self.epoch() == epoch
    }

    /// Offers `take` the size of the raw block at `index`, if it is still one in `epoch`. The block
    /// stays raw unless `take` takes it.
    #[inline(always)]
    pub(in crate::pool) fn untrack_word(
        &self,
        index: usize,
        epoch: usize,
        take: impl FnOnce(usize) -> bool,
    ) -> Option<()> {
        let raw = &self.raw[index % WORDS];
        // Acquire: a word that was set in a later epoch shows that epoch.
        let word = raw.load(Acquire);
        if word == 0 || self.epoch() != epoch {
            return None;
        }
        // Cleared first: once the block is taken, another thread may end the pool.
        raw.store(0, Relaxed);
        if take(word as usize >> 19) {
            return Some(());
        }
        raw.store(word, Release);
        None
    }
}
