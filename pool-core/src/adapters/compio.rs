//! Buffers, parts and frozen slices as the buffers of compio's reads and writes.
#![allow(unsafe_code)]

use core::mem::MaybeUninit;

use compio_buf::{IoBuf, IoBufMut, SetLen};

use crate::{Buffer, Frozen, Part, Readable};

macro_rules! sendable {
    ($($type:ident),+) => {$(
        impl<K: 'static, M: Readable> IoBuf for $type<K, M> {
            #[inline]
            fn as_init(&self) -> &[u8] {
                self
            }
        }
    )+};
}

macro_rules! fillable {
    ($($type:ident),+) => {$(
        /// As with a `Vec`, a read starts at the first byte. The capacity never grows.
        ///
        /// compio makes `as_uninit` safe although it covers the initialised bytes, for a `Vec` too.
        /// Writing an uninitialised byte over one of those, and then reading it, is undefined.
        impl<K: 'static, M: Readable> IoBufMut for $type<K, M> {
            #[inline]
            fn as_uninit(&mut self) -> &mut [MaybeUninit<u8>] {
                let (ptr, capacity) = ($type::as_mut_ptr(self), $type::capacity(self));
                // SAFETY: the capacity has no other owner. The trait requires the initialised bytes
                // to be included, and compio itself writes only initialised ones over them.
                unsafe { core::slice::from_raw_parts_mut(ptr.cast(), capacity) }
            }
        }

        impl<K, M: Readable> SetLen for $type<K, M> {
            #[inline]
            unsafe fn set_len(&mut self, len: usize) {
                // SAFETY: the caller has initialised that many bytes of the capacity.
                unsafe { $type::set_len(self, len) }
            }
        }
    )+};
}

sendable!(Buffer, Part, Frozen);
fillable!(Buffer, Part);
