//! A run of equal blocks, with a bitmap of the free ones and a word for each raw pointer.

use core::cell::Cell;
use core::num::NonZeroU32;
use core::ptr::NonNull;

use super::{MAX_ALIGN, size_of_class};
use crate::heap::Filed;
use crate::pool::block::{Block, Span};
use crate::pool::inner::Inner;
use crate::pool::record::{Link, Linked, Links, Rec};
use crate::pool::reserve::Stock;
use crate::range_index::{Node, Record};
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

    pub(in crate::pool) fn of_class(class: usize) -> Self {
        let stride = size_of_class(class);
        Self::within(32 << 10, stride, (1 << stride.trailing_zeros()).min(MAX_ALIGN))
    }

    pub(in crate::pool) fn len(&self) -> usize {
        self.stride * self.blocks
    }
}

/// The first cache line is constant while a block is live, so threads that free share it cheaply.
#[repr(C, align(64))]
pub(in crate::pool) struct Slab {
    pub(in crate::pool) span: Span,
    stride: AtomicU32,
    class: AtomicU32,
    /// Changes whenever the record is put to a new use.
    epoch: AtomicUsize,
    free: Cell<u128>,
    pub(in crate::pool) handle: Cell<u32>,
    blocks: Cell<u32>,
    /// In its class's or its reserve's list while it has a free block, or in the unused list.
    links: Links<Slab>,
    pub(in crate::pool) stock: Link<Stock>,
    /// The pool's previous record, in a chain of them all.
    pub(in crate::pool) older: Option<Rec<Slab>>,
    /// Non-zero for a block that is held as a raw pointer, and written by that block's owner.
    raw: [AtomicU32; WORDS],
}

impl Linked for Slab {
    fn links(&self) -> &Links<Self> {
        &self.links
    }
}

// SAFETY: the record starts with its node, and lives as long as the pool's.
unsafe impl Record for Rec<Slab> {
    fn into_node(self) -> NonNull<Node> {
        self.ptr().cast()
    }

    unsafe fn from_node(node: NonNull<Node>) -> Self {
        // SAFETY: `into_node` made it from such a record.
        unsafe { Rec::from_ptr(node.cast()) }
    }
}

impl Slab {
    pub(in crate::pool) fn new(pool: Rec<Inner>, older: Option<Rec<Slab>>) -> Self {
        Self {
            span: Span::new(pool),
            stride: AtomicU32::new(1),
            class: AtomicU32::new(0),
            epoch: AtomicUsize::new(0),
            handle: Cell::new(0),
            free: Cell::new(0),
            blocks: Cell::new(0),
            links: Links::default(),
            stock: Cell::new(None),
            older,
            raw: core::array::from_fn(|_| AtomicU32::new(0)),
        }
    }

    /// Puts an unused record to use, with every block free.
    pub(in crate::pool) fn format(&self, addr: usize, class: usize, geometry: Geometry) {
        self.span.node.set(addr, geometry.len());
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

    pub(in crate::pool) fn has_free(&self) -> bool {
        self.free.get() != 0
    }

    pub(in crate::pool) fn is_unused(&self) -> bool {
        self.free.get() == u128::MAX >> (WORDS - self.blocks())
    }

    /// The address of the lowest free block, which there must be.
    #[inline]
    pub(in crate::pool) fn take(&self) -> usize {
        let free = self.free.get();
        self.free.set(free & (free - 1));
        self.span.node.start() + free.trailing_zeros() as usize * self.stride()
    }

    #[inline]
    pub(in crate::pool) fn put(&self, ptr: NonNull<u8>) {
        self.free.set(self.free.get() | 1 << self.index(ptr));
    }

    #[inline]
    fn index(&self, ptr: NonNull<u8>) -> usize {
        ((ptr.addr().get() - self.span.node.start()) as u32 / self.divisor()) as usize
    }

    #[inline(always)]
    fn divisor(&self) -> NonZeroU32 {
        // SAFETY: the stride starts at 1, and no geometry's is 0.
        unsafe { NonZeroU32::new_unchecked(self.stride.load(Relaxed)) }
    }

    /// Remembers a live block that becomes a raw pointer. If that took one word, it says which.
    #[inline(always)]
    pub(in crate::pool) fn file(&self, block: &Block) -> Option<usize> {
        let (index, Filed { size, len, align_log }) = (self.index(block.ptr), block.filed());
        let (size, len, align_log) = (size as u32, len as u32, u32::from(align_log));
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

    /// Takes back a raw pointer, if it is one. It holds no lock, and for a bad pointer the record
    /// may be changing, so it trusts what it read only if the epoch stood still.
    #[inline(always)]
    pub(in crate::pool) fn unfile(this: Rec<Self>, ptr: NonNull<u8>) -> Option<Block> {
        let epoch = this.epoch.load(Acquire);
        let offset = u32::try_from(ptr.addr().get().wrapping_sub(this.span.node.start())).ok()?;
        let stride = this.divisor();
        let index = (offset / stride) as usize;
        if offset % stride != 0 {
            return None;
        }
        let one_word = stride.get() as usize <= ONE_WORD_MAX;
        let first = if one_word { index } else { index * 3 };
        let word = this.raw.get(first)?.load(Relaxed);
        fence(Acquire);
        if word == 0 || this.epoch.load(Relaxed) != epoch {
            return None;
        }
        this.raw[first].store(0, Relaxed);
        let (size, len, align_log) = if one_word {
            (word >> 19, word >> 6 & 0x1fff, word & 63)
        } else {
            // Cleared too, because in the record's next use they may be first words.
            let take = |word: &AtomicU32| (word.load(Relaxed), word.store(0, Relaxed)).0;
            (word, take(&this.raw[(first + 1) % WORDS]), take(&this.raw[(first + 2) % WORDS]))
        };
        let filed = Filed { size: size as usize, len: len as usize, align_log: align_log as u8 };
        // SAFETY: a slab starts with its span.
        Some(Block::from_filed(ptr, unsafe { this.cast() }, this.class(), filed))
    }
}

/// Where a raw block lay in one epoch of its slab, which spares its free a search and a division.
#[cfg(all(feature = "std", any(test, not(loom))))]
#[derive(Clone, Copy)]
#[repr(align(32))]
pub(in crate::pool) struct Place {
    ptr: NonNull<u8>,
    slab: Rec<Slab>,
    epoch: usize,
    index: u32,
    class: u32,
}

#[cfg(all(feature = "std", any(test, not(loom))))]
impl Place {
    /// [`Slab::file`], and the block's place if it can have one.
    #[inline(always)]
    pub(in crate::pool) fn file(slab: Rec<Slab>, block: &Block) -> Option<Self> {
        // A place may be kept for ever, and a shorter epoch could come round again.
        let index = slab.file(block).filter(|_| usize::BITS >= 64)? as u32;
        let (epoch, class) = (slab.epoch.load(Relaxed), block.class() as u32);
        Some(Self { ptr: block.ptr, slab, epoch, index, class })
    }

    /// [`Slab::unfile`], if `ptr` still lies here. The block stays raw unless `take` takes it.
    #[inline(always)]
    pub(in crate::pool) fn unfile(
        &self,
        ptr: NonNull<u8>,
        take: impl FnOnce(&Block) -> bool,
    ) -> Option<()> {
        if ptr != self.ptr {
            return None;
        }
        let raw = &self.slab.raw[self.index as usize % WORDS];
        // Acquire: a word that was set in a later epoch shows that epoch.
        let word = raw.load(Acquire);
        if word == 0 || self.slab.epoch.load(Relaxed) != self.epoch {
            return None;
        }
        // Cleared first: once the block is taken, another thread may end the pool.
        raw.store(0, Relaxed);
        // SAFETY: a slab starts with its span.
        let span = unsafe { self.slab.cast() };
        // Freeing needs neither the length nor the alignment.
        if take(&Block::new(ptr, span, self.class as usize, word as usize >> 19, 1)) {
            return Some(());
        }
        raw.store(word, Release);
        None
    }
}
