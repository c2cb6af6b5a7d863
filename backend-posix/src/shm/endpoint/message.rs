//! The shared bytes that a program holds: a message, a loan, or a fragment to fill.
#![allow(unsafe_code)]

use std::fmt;
use std::marker::PhantomData;

use pinpool_core::cache::Span;
use pinpool_core::shm::{PeerId, protocol};
use pinpool_core::{Error, Host, Shared};

use crate::shm::region::Attachment;

macro_rules! reading_methods {
    () => {
        /// The length in bytes.
        #[inline]
        pub fn len(&self) -> usize {
            self.inner.bytes().len()
        }

        /// Whether the length is zero.
        #[inline]
        pub fn is_empty(&self) -> bool {
            self.inner.bytes().is_empty()
        }

        /// The first byte.
        #[inline]
        pub fn as_ptr(&self) -> *const u8 {
            self.inner.bytes().as_ptr().as_ptr()
        }

        /// Fills `to` with the bytes at `offset`, or fails if there are too few.
        #[inline]
        pub fn copy_to_slice(&self, offset: usize, to: &mut [u8]) -> Result<(), Error> {
            self.inner.bytes().range(offset, to.len()).map(|from| from.read(to))
        }

        /// Copies the bytes into a new vector.
        pub fn to_vec(&self) -> Vec<u8> {
            let mut vec = Vec::with_capacity(self.len());
            self.inner.bytes().append_to(&mut vec);
            vec
        }
    };
}

macro_rules! writing_methods {
    () => {
        /// The first byte, for writing.
        #[inline]
        pub fn as_mut_ptr(&mut self) -> *mut u8 {
            self.inner.bytes().as_ptr().as_ptr()
        }

        /// Overwrites the bytes at `offset`, or fails if there are too few.
        #[inline]
        pub fn write_at(&mut self, offset: usize, from: &[u8]) -> Result<(), Error> {
            self.inner.bytes().range(offset, from.len()).map(|to| to.write(from))
        }
    };
}

/// References to the bytes, for a region whose peers are trusted.
macro_rules! deref_if_trusted {
    ($type:ty) => {
        impl std::ops::Deref for $type {
            type Target = [u8];

            #[inline]
            fn deref(&self) -> &[u8] {
                // SAFETY: the bytes are initialised, and `self` keeps them mapped. The caller of
                // `Region::trust_peers` vouched that no peer writes them meanwhile.
                unsafe { std::slice::from_raw_parts(self.as_ptr(), self.inner.bytes().len()) }
            }
        }

        impl AsRef<[u8]> for $type {
            #[inline]
            fn as_ref(&self) -> &[u8] {
                self
            }
        }
    };
    (mut $type:ty) => {
        deref_if_trusted!($type);

        impl AsMut<[u8]> for $type {
            #[inline]
            fn as_mut(&mut self) -> &mut [u8] {
                self
            }
        }

        impl std::ops::DerefMut for $type {
            #[inline]
            fn deref_mut(&mut self) -> &mut [u8] {
                // SAFETY: the protocol gives these mapped bytes to `self` alone, and peers are trusted
                // to keep to it.
                unsafe {
                    std::slice::from_raw_parts_mut(self.as_mut_ptr(), self.inner.bytes().len())
                }
            }
        }
    };
}

/// The bytes as a range to get keys for.
macro_rules! spans {
    ($type:ident) => {
        impl<'a, M> From<&'a $type<M>> for Span<'a> {
            #[inline]
            fn from(bytes: &'a $type<M>) -> Self {
                // SAFETY: the borrowed value keeps them mapped.
                unsafe { Span::from_raw(bytes.as_ptr(), bytes.len()) }
            }
        }

        impl<'a, M> From<&'a mut $type<M>> for Span<'a> {
            #[inline]
            fn from(bytes: &'a mut $type<M>) -> Self {
                Self::from(&*bytes)
            }
        }
    };
}

pub(in crate::shm) use {deref_if_trusted, reading_methods, spans, writing_methods};

/// A whole message, to be read before the endpoint is used again.
///
/// Unless it came in pieces it is still in the sender's memory, so reading it is its only copy.
pub struct Message<'a, M = Shared> {
    inner: protocol::Message<'a, Attachment>,
    memory: PhantomData<fn() -> M>,
}

impl<'a, M> Message<'a, M> {
    reading_methods!();

    #[inline(always)]
    pub(super) fn new(inner: protocol::Message<'a, Attachment>) -> Self {
        Self { inner, memory: PhantomData }
    }

    /// Who sent it.
    #[inline]
    pub fn sender(&self) -> PeerId {
        self.inner.sender()
    }

    /// Its tag.
    #[inline]
    pub fn tag(&self) -> u8 {
        self.inner.tag()
    }

    /// Replaces the contents of `vec` with the message. One that came in pieces has been copied out
    /// already, so it trades allocations with `vec` instead.
    #[inline(always)]
    pub fn move_into(self, vec: &mut Vec<u8>) {
        self.inner.move_into(vec);
    }

    /// Keeps a buffer that was [handed over](super::Sender::hand_over). Any other message comes back.
    #[inline]
    pub fn into_loan(self) -> Result<Loan<M>, Self> {
        self.inner.into_loan().map(|inner| Loan { inner, memory: PhantomData }).map_err(Self::new)
    }
}

deref_if_trusted!(Message<'_, Host>);

impl<M> fmt::Debug for Message<'_, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.inner.fmt(f)
    }
}

/// A peer's buffer, to read and write in place for as long as it is kept.
///
/// It stays valid if its owner dies, and may outlive the endpoint or go to another thread. Dropping
/// it returns it, which cannot fail or block.
pub struct Loan<M = Shared> {
    inner: protocol::Loan<Attachment>,
    memory: PhantomData<fn() -> M>,
}

impl<M> Loan<M> {
    reading_methods!();
    writing_methods!();
}

deref_if_trusted!(mut Loan<Host>);
spans!(Loan);

/// The core's value gives the memory back.
impl<M> Drop for Loan<M> {
    #[inline]
    fn drop(&mut self) {}
}

impl<M> fmt::Debug for Loan<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.inner.fmt(f)
    }
}

/// Shared memory in which to build a message, so that sending it copies nothing.
///
/// It holds whatever was last sent in it. Dropping it gives it back unsent.
pub struct Fragment<M = Shared> {
    inner: protocol::Fragment<Attachment>,
    memory: PhantomData<fn() -> M>,
}

impl<M> Fragment<M> {
    reading_methods!();
    writing_methods!();

    #[inline]
    pub(super) fn new(inner: protocol::Fragment<Attachment>) -> Self {
        Self { inner, memory: PhantomData }
    }

    #[inline]
    pub(super) fn inner_mut(&mut self) -> &mut protocol::Fragment<Attachment> {
        &mut self.inner
    }

    /// Shortens the message to `len` bytes, if it is longer.
    pub fn truncate(&mut self, len: usize) {
        self.inner.truncate(len);
    }
}

deref_if_trusted!(mut Fragment<Host>);
spans!(Fragment);

/// The core's value gives the memory back.
impl<M> Drop for Fragment<M> {
    #[inline]
    fn drop(&mut self) {}
}

impl<M> fmt::Debug for Fragment<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.inner.fmt(f)
    }
}
