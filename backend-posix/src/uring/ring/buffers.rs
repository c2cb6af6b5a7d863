//! The kinds of memory that a request can own.
#![allow(unsafe_code)]

use std::mem::MaybeUninit;

use pinpool_core::registrar::KeyList;
use pinpool_core::{Buffer, Frozen, Part, Readable};

use crate::uring::Key;

/// A pool's keys, which may include that of a [`RingGroup`](crate::uring::RingGroup). In a tuple of
/// registrars, the group comes first. Of a list, the first group counts, and only the keys made so
/// far: call `try_keys` first if the list is lazy or has grown.
pub trait HasRingKey: 'static {
    /// The group's key, if there is one.
    fn ring_key(&self) -> Option<&Key>;
}

impl HasRingKey for Key {
    fn ring_key(&self) -> Option<&Key> {
        Some(self)
    }
}

impl HasRingKey for () {
    fn ring_key(&self) -> Option<&Key> {
        None
    }
}

impl HasRingKey for KeyList {
    fn ring_key(&self) -> Option<&Key> {
        self.first()
    }
}

macro_rules! tuples {
    ($(($($other:ident),*))+) => {$(
        impl<$($other: 'static),*> HasRingKey for (Key, $($other),*) {
            fn ring_key(&self) -> Option<&Key> {
                Some(&self.0)
            }
        }
    )+};
}

tuples!((B)(B, C)(B, C, D)(B, C, D, E)(B, C, D, E, F));

/// Memory that a request can write or send from: a [`Buffer`], a [`Part`], a [`Frozen`] or a `Vec<u8>`.
pub trait Payload: sealed::Bytes {}

/// Memory that a request can read or receive into, after the bytes that it has: any but a [`Frozen`].
pub trait PayloadMut: Payload + sealed::Room {}

impl<B: sealed::Bytes> Payload for B {}
impl<B: sealed::Room> PayloadMut for B {}

pub(super) mod sealed {
    use super::{Key, MaybeUninit};

    /// Invariant: the bytes stay in place and unchanged while the value lives and is not used.
    pub trait Bytes: 'static {
        fn bytes(&self) -> &[u8];
        /// That of a registration that holds all of the capacity.
        fn key(&self) -> Option<&Key>;
    }

    /// Invariant: the spare room stays in place, and nothing but this value leads to it.
    pub trait Room: Bytes {
        fn room(&mut self) -> &mut [MaybeUninit<u8>];

        /// # Safety
        ///
        /// The first `count` bytes of the room are initialised.
        unsafe fn advance(&mut self, count: usize);
    }
}

impl sealed::Bytes for Vec<u8> {
    fn bytes(&self) -> &[u8] {
        self
    }

    fn key(&self) -> Option<&Key> {
        None
    }
}

impl sealed::Room for Vec<u8> {
    fn room(&mut self) -> &mut [MaybeUninit<u8>] {
        self.spare_capacity_mut()
    }

    unsafe fn advance(&mut self, count: usize) {
        // SAFETY: the bytes up to the new length are initialised, and lie in the capacity.
        unsafe { self.set_len(self.len() + count) }
    }
}

macro_rules! pooled {
    (bytes: $($bytes:ident),+; room: $($room:ident),+) => {
        $(impl<K: HasRingKey, M: Readable> sealed::Bytes for $bytes<K, M> {
            fn bytes(&self) -> &[u8] {
                self
            }

            fn key(&self) -> Option<&Key> {
                self.keys().ring_key()
            }
        })+

        $(impl<K: HasRingKey, M: Readable> sealed::Room for $room<K, M> {
            fn room(&mut self) -> &mut [MaybeUninit<u8>] {
                self.spare_capacity_mut()
            }

            unsafe fn advance(&mut self, count: usize) {
                // SAFETY: the bytes up to the new length are initialised, and lie in the capacity.
                unsafe { self.set_len(self.len() + count) }
            }
        })+
    };
}

pooled!(bytes: Buffer, Part, Frozen; room: Buffer, Part);
