//! A range to acquire, with the borrow that keeps it mapped.
#![allow(unsafe_code)]

use core::marker::PhantomData;
use core::ops::{Bound, RangeBounds};

/// A range of memory that stays in place for `'a`. References to slices, arrays and vectors
/// convert to one, and a guard keeps the borrow, so its keys cannot go stale under it.
///
/// For a device to write to the memory, convert a `&mut` reference.
///
/// A span of a `Vec` or a `String`, or of a slice, array or `str` in a `Box`, `Rc` or `Arc`, knows
/// that the global allocator owns it, and so does any [`slice`](Self::slice) of that. A cache that
/// has the [`heap`](super::CacheBuilder::heap) needs no monitor for those.
#[derive(Clone, Copy, Debug)]
pub struct Span<'a> {
    pub(super) ptr: *mut u8,
    pub(super) len: usize,
    /// The start and end of a part of one block of the global allocator, which holds the range. The
    /// end is 0 if none is known.
    pub(super) block: (usize, usize),
    borrow: PhantomData<&'a [u8]>,
}

// SAFETY: a span never dereferences its pointer.
unsafe impl Send for Span<'_> {}
// SAFETY: `&Span` gives only a copy of the span.
unsafe impl Sync for Span<'_> {}

impl Span<'_> {
    /// The `len` bytes at `ptr`. An empty, wrapping or unmapped range is an error when acquired.
    ///
    /// # Safety
    ///
    /// No part of the range is freed, unmapped, moved or discarded during a call that is given the
    /// span, and no such change is still in progress when the call starts. That includes
    /// `MADV_DONTNEED` and `MADV_FREE` on another thread: the kernel reports those before the pages
    /// go, so a cache could keep the old pages, and give their key to later callers too.
    ///
    /// If the memory goes while a guard is held, that guard's keys lead to the old pages, and a
    /// registrar that [pins by address](crate::Registrar::pins_by_address) may leave its pin behind.
    #[inline]
    pub const unsafe fn from_raw(ptr: *const u8, len: usize) -> Self {
        Self { ptr: ptr.cast_mut(), len, block: (0, 0), borrow: PhantomData }
    }

    /// The part at these offsets in bytes, or `None` if they lie outside.
    #[inline]
    pub fn slice(self, bytes: impl RangeBounds<usize>) -> Option<Self> {
        let start = match bytes.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(&before) => before.checked_add(1)?,
            Bound::Unbounded => 0,
        };
        let end = match bytes.end_bound() {
            Bound::Included(&last) => last.checked_add(1)?,
            Bound::Excluded(&end) => end,
            Bound::Unbounded => self.len,
        };
        let len = end.checked_sub(start).filter(|_| end <= self.len)?;
        Some(Self { ptr: self.ptr.wrapping_add(start), len, ..self })
    }

    /// Its address and length.
    #[doc(hidden)]
    #[inline]
    pub fn extent(&self) -> (usize, usize) {
        (self.ptr.addr(), self.len)
    }

    pub(super) fn front(self, len: usize) -> Self {
        Self { len: len.min(self.len), ..self }
    }

    #[inline(always)]
    pub(super) fn is_in_block(&self) -> bool {
        self.block.1 != 0
    }

    #[inline]
    pub(super) fn block(&self) -> Option<(usize, usize)> {
        self.is_in_block().then_some(self.block)
    }
}

impl<'a, T> From<&'a [T]> for Span<'a> {
    #[inline]
    fn from(memory: &'a [T]) -> Self {
        // SAFETY: it is borrowed for `'a`.
        unsafe { Self::from_raw(memory.as_ptr().cast(), size_of_val(memory)) }
    }
}

impl<'a, T> From<&'a mut [T]> for Span<'a> {
    #[inline]
    fn from(memory: &'a mut [T]) -> Self {
        let len = size_of_val(memory);
        // SAFETY: it is borrowed for `'a`.
        unsafe { Self::from_raw(memory.as_mut_ptr().cast(), len) }
    }
}

impl<'a, T, const N: usize> From<&'a [T; N]> for Span<'a> {
    #[inline]
    fn from(memory: &'a [T; N]) -> Self {
        memory.as_slice().into()
    }
}

impl<'a, T, const N: usize> From<&'a mut [T; N]> for Span<'a> {
    #[inline]
    fn from(memory: &'a mut [T; N]) -> Self {
        memory.as_mut_slice().into()
    }
}

/// Types that keep their contents in a block of the global allocator, unless those take no bytes.
#[cfg(feature = "alloc")]
mod owners {
    use alloc::{boxed::Box, rc::Rc, string::String, sync::Arc, vec::Vec};

    use super::Span;

    /// `$contents` is a slice of them, and the block goes on for `$spare` bytes after that.
    macro_rules! owner {
        ([$($generics:tt)*] $owner:ty, |$it:ident| $contents:expr, $spare:expr) => {
            impl<'a, $($generics)*> From<$owner> for Span<'a> {
                #[inline]
                fn from($it: $owner) -> Self {
                    let spare: usize = $spare;
                    let span = Span::from($contents);
                    Self { block: (span.ptr.addr(), span.ptr.addr() + span.len + spare), ..span }
                }
            }
        };
    }

    owner!([T] &'a Vec<T>, |it| &it[..], (it.capacity() - it.len()) * size_of::<T>());
    owner!([T] &'a mut Vec<T>, |it| &mut it[..], (it.capacity() - it.len()) * size_of::<T>());
    owner!([] &'a String, |it| it.as_bytes(), it.capacity() - it.len());
    owner!([T] &'a mut Box<[T]>, |it| &mut it[..], 0);
    owner!([T, const N: usize] &'a mut Box<[T; N]>, |it| &mut it[..], 0);

    macro_rules! pointers {
        ($($pointer:ident)*) => {$(
            owner!([T] &'a $pointer<[T]>, |it| &it[..], 0);
            owner!([T, const N: usize] &'a $pointer<[T; N]>, |it| &it[..], 0);
            owner!([] &'a $pointer<str>, |it| it.as_bytes(), 0);
        )*};
    }

    pointers!(Box Rc Arc);
}
