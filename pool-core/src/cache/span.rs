//! A range to acquire, with the borrow that keeps it mapped.
#![allow(unsafe_code)]

use core::marker::PhantomData;

/// A range of memory that stays in place for `'a`. References to slices, arrays and vectors
/// convert to one, and a guard keeps the borrow, so its keys cannot go stale under it.
///
/// For a device to write to the memory, convert a `&mut` reference.
#[derive(Clone, Copy, Debug)]
pub struct Span<'a> {
    pub(super) ptr: *mut u8,
    pub(super) len: usize,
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
        Self { ptr: ptr.cast_mut(), len, borrow: PhantomData }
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

macro_rules! through_slice {
    ([$($generics:tt)*] $owner:ty) => {
        impl<'a, $($generics)*> From<&'a $owner> for Span<'a> {
            #[inline]
            fn from(memory: &'a $owner) -> Self {
                memory.as_slice().into()
            }
        }

        impl<'a, $($generics)*> From<&'a mut $owner> for Span<'a> {
            #[inline]
            fn from(memory: &'a mut $owner) -> Self {
                memory.as_mut_slice().into()
            }
        }
    };
}

through_slice!([T, const N: usize] [T; N]);
#[cfg(feature = "alloc")]
through_slice!([T] alloc::vec::Vec<T>);
