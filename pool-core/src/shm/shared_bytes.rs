//! Bounds-checked access to bytes that another process may write.
#![allow(unsafe_code)]

use core::mem::MaybeUninit;
use core::ptr::NonNull;

use super::copy::copy;
use super::errors::invalid;
use crate::Error;
use crate::sync::atomic::AtomicU32;
use crate::sync::atomic::Ordering::Relaxed;

/// A range of shared bytes. No reference points into it, except to an atomic word.
///
/// The methods that take a `usize` offset panic outside the range, so an offset that came from
/// shared memory goes through [`get`](Self::get). Copies are plain ones, so they are only for bytes
/// that the protocol gives to one side at a time.
#[derive(Clone, Copy, Debug)]
pub struct SharedBytes {
    ptr: NonNull<u8>,
    len: usize,
    #[cfg(loom)]
    model: &'static model::Model,
}

// SAFETY: the bytes are shared already, and only copied or accessed atomically.
unsafe impl Send for SharedBytes {}
// SAFETY: it is `Copy`, so sharing it allows no more than sending it.
unsafe impl Sync for SharedBytes {}

impl SharedBytes {
    /// # Safety
    ///
    /// The bytes are initialised, readable and writable for as long as this value, or anything made
    /// from it, is used.
    #[inline]
    pub unsafe fn new(ptr: NonNull<u8>, len: usize) -> Self {
        Self {
            ptr,
            len,
            #[cfg(loom)]
            model: model::Model::leak(ptr.addr().get(), len),
        }
    }

    /// Memory that is never freed.
    pub fn from_static(words: &'static mut [u32]) -> Self {
        let len = size_of_val(words);
        // SAFETY: the borrow is exclusive, and never ends.
        unsafe { Self::new(NonNull::from(words).cast(), len) }
    }

    /// The first byte.
    #[inline]
    pub fn as_ptr(self) -> NonNull<u8> {
        self.ptr
    }

    /// The address of the first byte.
    #[inline]
    pub fn addr(self) -> usize {
        self.ptr.addr().get()
    }

    /// The length in bytes.
    #[inline]
    pub fn len(self) -> usize {
        self.len
    }

    /// Whether the length is zero.
    #[inline]
    pub fn is_empty(self) -> bool {
        self.len == 0
    }

    /// The `len` bytes at `offset`, if they lie inside.
    #[inline]
    pub fn get(self, offset: u64, len: u64) -> Option<Self> {
        (offset.checked_add(len)? <= self.len as u64).then(|| self.part(offset as _, len as _))
    }

    /// [`get`](Self::get), with the error for a caller's bad range.
    #[inline]
    pub fn range(self, offset: usize, len: usize) -> Result<Self, Error> {
        self.get(offset as u64, len as u64).ok_or_else(|| {
            invalid("the range passes the end of the bytes")
                .with_request(offset.saturating_add(len))
                .with_limit("their length", self.len)
        })
    }

    /// The `len` bytes at `offset`.
    #[inline]
    #[allow(clippy::needless_update, reason = "loom adds a field")]
    pub fn part(self, offset: usize, len: usize) -> Self {
        assert!(offset <= self.len && len <= self.len - offset);
        // SAFETY: the offset is inside.
        Self { ptr: unsafe { self.ptr.add(offset) }, len, ..self }
    }

    /// The bytes from `offset` on.
    #[inline]
    pub fn rest(self, offset: usize) -> Self {
        self.part(offset, self.len.wrapping_sub(offset))
    }

    /// Hints that the bytes will soon be written.
    #[inline]
    pub fn prefetch_to_write(self) {
        #[cfg(target_arch = "x86_64")]
        // More would push the first lines out of the nearest cache again.
        for line in (self.addr()..self.addr() + self.len.min(16 << 10)).step_by(64) {
            // SAFETY: a prefetch accesses nothing. The intrinsic would ask for a shared copy.
            unsafe {
                core::arch::asm!("prefetchw [{}]", in(reg) line, options(nostack, readonly));
            }
        }
    }

    /// Fills `to` from the first bytes.
    #[inline]
    pub fn read(self, to: &mut [u8]) {
        // SAFETY: only initialised bytes are written through it.
        self.read_uninit(unsafe { &mut *(core::ptr::from_mut(to) as *mut [MaybeUninit<u8>]) });
    }

    /// Adds the bytes to a vector that has room for them.
    #[cfg(feature = "alloc")]
    #[inline(always)]
    pub fn append_to(self, vec: &mut alloc::vec::Vec<u8>) {
        self.read_uninit(&mut vec.spare_capacity_mut()[..self.len]);
        // SAFETY: those bytes are now initialised.
        unsafe { vec.set_len(vec.len() + self.len) };
    }

    #[inline]
    fn read_uninit(self, to: &mut [MaybeUninit<u8>]) {
        let from = self.part(0, to.len());
        #[cfg(loom)]
        self.model.read(from);
        // SAFETY: both ranges are valid, and `to` is exclusive.
        unsafe { copy(from.ptr.as_ptr(), to.as_mut_ptr().cast(), to.len()) }
    }

    /// Overwrites the first bytes.
    #[inline]
    pub fn write(self, from: &[u8]) {
        let to = self.part(0, from.len());
        #[cfg(loom)]
        self.model.write(to);
        // SAFETY: both ranges are valid, and nothing that is being written has a reference to it.
        unsafe { copy(from.as_ptr(), to.ptr.as_ptr(), from.len()) }
    }

    /// Sets every byte to zero.
    pub fn zero(self) {
        // SAFETY: the range is valid.
        unsafe { self.ptr.write_bytes(0, self.len) }
    }

    #[inline(always)]
    pub(super) fn word(self, offset: usize) -> Word {
        let bytes = self.part(offset, 4);
        assert!(bytes.addr().is_multiple_of(4));
        bytes.as_word()
    }

    /// For four bytes whose alignment has been checked.
    #[inline]
    fn as_word(self) -> Word {
        #[cfg(not(loom))]
        return Word(self.ptr.cast());
        #[cfg(loom)]
        Word(self.model.word(self).into())
    }

    /// Each of its whole words.
    #[inline]
    pub(super) fn words(self) -> impl Iterator<Item = Word> {
        (0..self.len / 4).map(move |index| self.word(4 * index))
    }

    /// Two words, the low one first, as 32-bit processes have no 64-bit atomics.
    #[inline]
    pub(super) fn load_wide(self, offset: usize) -> u64 {
        let half = |offset| u64::from(self.word(offset).load(Relaxed));
        half(offset) | half(offset + 4) << 32
    }

    #[inline]
    pub(super) fn store_wide(self, offset: usize, value: u64) {
        self.word(offset).store(value as u32, Relaxed);
        self.word(offset + 4).store((value >> 32) as u32, Relaxed);
    }
}

/// An array of blocks of `N` bytes. Its alignment is checked once, and an index in one comparison.
#[derive(Clone, Copy, Debug)]
pub(super) struct Blocks<const N: usize> {
    /// The first block, which may be past the end.
    first: Block<N>,
    count: usize,
}

impl<const N: usize> Blocks<N> {
    #[inline]
    pub(super) fn new(bytes: SharedBytes) -> Self {
        assert!(N.is_multiple_of(4) && bytes.addr().is_multiple_of(4));
        let first = Block {
            ptr: bytes.ptr,
            #[cfg(loom)]
            model: bytes.model,
        };
        Self { first, count: bytes.len / N }
    }

    #[cfg(feature = "alloc")]
    #[inline]
    pub(super) fn count(self) -> usize {
        self.count
    }

    #[inline]
    #[allow(clippy::needless_update, reason = "loom adds a field")]
    pub(super) fn get(self, index: usize) -> Option<Block<N>> {
        // SAFETY: the block is inside the bytes that `new` was given.
        let ptr = (index < self.count).then(|| unsafe { self.first.ptr.add(index * N) })?;
        Some(Block { ptr, ..self.first })
    }

    /// The first word of a block, which is inside.
    #[inline]
    pub(super) fn word(self, index: usize) -> Word {
        self.get(index).expect("the index is inside").word(0)
    }
}

/// `N` aligned bytes of a [`SharedBytes`], so that a constant offset needs no check at run time.
#[derive(Clone, Copy, Debug)]
pub(super) struct Block<const N: usize> {
    ptr: NonNull<u8>,
    #[cfg(loom)]
    model: &'static model::Model,
}

// SAFETY: it allows no more than the `SharedBytes` that it is a part of.
unsafe impl<const N: usize> Send for Block<N> {}
// SAFETY: it is `Copy`, so sharing it allows no more than sending it.
unsafe impl<const N: usize> Sync for Block<N> {}

impl<const N: usize> Block<N> {
    #[inline]
    pub(super) fn bytes(self) -> SharedBytes {
        SharedBytes {
            ptr: self.ptr,
            len: N,
            #[cfg(loom)]
            model: self.model,
        }
    }

    #[inline]
    pub(super) fn word(self, offset: usize) -> Word {
        assert!(offset.is_multiple_of(4));
        self.bytes().part(offset, 4).as_word()
    }
}

/// One atomic word of a [`SharedBytes`].
#[derive(Clone, Copy, Debug)]
pub(super) struct Word(NonNull<AtomicU32>);

// SAFETY: it stands for a shared reference to an atomic.
unsafe impl Send for Word {}
// SAFETY: an atomic is `Sync`.
unsafe impl Sync for Word {}

impl core::ops::Deref for Word {
    type Target = AtomicU32;

    #[inline]
    fn deref(&self) -> &AtomicU32 {
        // SAFETY: the caller of `as_word` checked bounds and alignment, and `SharedBytes::new`'s caller vouches for
        // the lifetime.
        unsafe { self.0.as_ref() }
    }
}

/// Loom's atomics cannot live in plain bytes, so each word has one on the side, and a cell through
/// which loom sees the copies that race.
#[cfg(loom)]
mod model {
    extern crate std;

    use loom::cell::UnsafeCell;
    use std::{boxed::Box, vec::Vec};

    use super::{AtomicU32, SharedBytes};

    #[derive(Debug)]
    pub(super) struct Model {
        base: usize,
        words: Vec<(AtomicU32, UnsafeCell<()>)>,
    }

    impl Model {
        pub(super) fn leak(base: usize, len: usize) -> &'static Self {
            let words = (0..len.div_ceil(4)).map(|_| (AtomicU32::new(0), UnsafeCell::new(())));
            Box::leak(Box::new(Self { base, words: words.collect() }))
        }

        fn under(&self, bytes: SharedBytes) -> &[(AtomicU32, UnsafeCell<()>)] {
            let start = bytes.addr() - self.base;
            &self.words[start / 4..(start + bytes.len()).div_ceil(4)]
        }

        pub(super) fn word(&self, bytes: SharedBytes) -> &AtomicU32 {
            &self.under(bytes)[0].0
        }

        pub(super) fn read(&self, bytes: SharedBytes) {
            self.under(bytes).iter().for_each(|(_, cell)| cell.with(|_| ()));
        }

        pub(super) fn write(&self, bytes: SharedBytes) {
            self.under(bytes).iter().for_each(|(_, cell)| cell.with_mut(|_| ()));
        }
    }
}
