//! One pending message, which owns its space.
#![allow(unsafe_code)]

use core::fmt;
use core::mem::MaybeUninit;
use core::ops::{Deref, DerefMut};
use core::ptr::NonNull;

use super::buffer::{Attachment, SendBuffer, Ticket};
use super::reentry::Inside;
use super::storage::ALIGN;
use crate::{Buffer, Error, ErrorKind};

/// A message in a [`SendBuffer`](super::SendBuffer). It dereferences to the bytes packed so far.
///
/// Drop it when its send completes, on any thread and in any order. That takes a lock, and is
/// O(1), or O(log pending messages) while sends are searching for holes. Until then a flush or a
/// detach waits for it.
pub struct Message<K: Send + Sync + 'static = ()> {
    /// The ticket's capacity of bytes, which nothing else uses. The first `len` are initialised.
    ptr: NonNull<u8>,
    len: usize,
    /// Absent in a queue, and for an empty message.
    block: Option<Block<K>>,
    ticket: Ticket<K>,
}

/// A message's space in a pool.
enum Block<K: Send + Sync + 'static> {
    Divided { _buffer: Buffer },
    Automatic(Buffer<K>),
}

// SAFETY: it has its bytes to itself, and all else that it holds is `Send`.
unsafe impl<K: Send + Sync> Send for Message<K> {}
// SAFETY: `&self` only reads its bytes and its keys, which are `Sync`.
unsafe impl<K: Send + Sync> Sync for Message<K> {}

impl<K: Send + Sync> Message<K> {
    /// One attempt to find room. In the last, any hole will do, and an automatic buffer's pool says
    /// what ran out.
    pub(super) fn place(
        buffer: &SendBuffer<K>,
        len: usize,
        is_last: bool,
    ) -> Result<Option<Self>, Error> {
        let Some((ticket, entry)) = buffer.open(len, is_last)? else { return Ok(None) };
        if entry.is_none() && len != 0 {
            return Self::in_pool(ticket, len, is_last);
        }
        Ok(Some(Self { ptr: entry.unwrap_or(NonNull::dangling()), len: 0, block: None, ticket }))
    }

    fn in_pool(mut ticket: Ticket<K>, len: usize, is_last: bool) -> Result<Option<Self>, Error> {
        let _inside = Inside::enter(ticket.buffer().address());
        let is_automatic = matches!(ticket.attachment(), Some(Attachment::Automatic(_)));
        match Block::alloc(ticket.attachment(), len) {
            Ok((block, ptr)) => {
                ticket.charge(len);
                Ok(Some(Self { ptr, len: 0, block: Some(block), ticket }))
            }
            Err(error) if error.kind() != ErrorKind::Exhausted => Err(error),
            Err(error) if is_last && is_automatic => {
                ticket.buffer().state().count_refusal();
                Err(error)
            }
            Err(_) => Ok(None),
        }
    }

    /// Lets `pack` fill it. If that fails or panics, the queue is left as if it had never come.
    #[inline]
    pub(super) fn pack_with<E>(
        mut self,
        pack: impl FnOnce(&mut Self) -> Result<(), E>,
    ) -> Result<Self, E> {
        struct Undo<'a, K: Send + Sync + 'static>(&'a mut Message<K>);

        impl<K: Send + Sync> Drop for Undo<'_, K> {
            fn drop(&mut self) {
                self.0.ticket.undo();
            }
        }

        let _inside = Inside::enter(self.ticket.buffer().address());
        let undo = Undo(&mut self);
        pack(undo.0)?;
        core::mem::forget(undo);
        Ok(self)
    }

    /// The bytes reserved. They start on a multiple of 64, unless there are none.
    pub fn capacity(&self) -> usize {
        self.ticket.capacity()
    }

    /// The keys for its bytes, or `None` if it has no capacity. This takes no lock.
    pub fn keys(&self) -> Option<&K> {
        match (&self.block, self.ticket.attachment()?) {
            (Some(Block::Automatic(buffer)), _) => Some(buffer.keys()),
            (_, Attachment::Memory { memory, .. }) if self.capacity() != 0 => memory.key(),
            _ => None,
        }
    }

    /// The first byte, from which the whole capacity may be written.
    pub fn as_mut_ptr(&mut self) -> *mut u8 {
        self.ptr.as_ptr()
    }

    /// Appends `bytes`, or fails if they exceed the capacity.
    #[inline]
    pub fn extend_from_slice(&mut self, bytes: &[u8]) -> Result<(), Error> {
        let Some(room) = self.spare_capacity_mut().get_mut(..bytes.len()) else {
            return Err(Error::new(ErrorKind::TooLarge, "more was packed than reserved")
                .with_request(bytes.len())
                .with_limit("the reservation", self.capacity())
                .with_usage(self.len));
        };
        room.write_copy_of_slice(bytes);
        self.len += bytes.len();
        Ok(())
    }

    /// The reserved bytes that are not yet packed.
    #[inline]
    pub fn spare_capacity_mut(&mut self) -> &mut [MaybeUninit<u8>] {
        // SAFETY: the capacity is this message's alone.
        unsafe {
            let spare = self.ptr.add(self.len).cast().as_ptr();
            core::slice::from_raw_parts_mut(spare, self.capacity() - self.len)
        }
    }

    /// Sets how many bytes are packed.
    ///
    /// # Safety
    ///
    /// `len` is at most the capacity, and the first `len` bytes are initialised.
    pub unsafe fn set_len(&mut self, len: usize) {
        debug_assert!(len <= self.capacity());
        self.len = len;
    }
}

impl<K: Send + Sync> Block<K> {
    #[inline]
    fn alloc(from: Option<&Attachment<K>>, len: usize) -> Result<(Self, NonNull<u8>), Error> {
        let (ptr, block) = match from {
            Some(Attachment::Automatic(pool)) => {
                let mut buffer = pool.alloc_aligned(len, ALIGN)?;
                // A lazy pool registers here, where it may fail.
                buffer.try_keys()?;
                (buffer.as_mut_ptr(), Self::Automatic(buffer))
            }
            Some(Attachment::Memory { divider: Some(pool), .. }) => {
                let mut buffer = pool.alloc_aligned(len, ALIGN)?;
                (buffer.as_mut_ptr(), Self::Divided { _buffer: buffer })
            }
            _ => unreachable!("what has no queue has a pool"),
        };
        Ok((block, NonNull::new(ptr).expect("a buffer has an address")))
    }
}

impl<K: Send + Sync> Deref for Message<K> {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: these bytes are initialised, and this message's alone.
        unsafe { core::slice::from_raw_parts(self.ptr.as_ptr(), self.len) }
    }
}

impl<K: Send + Sync> DerefMut for Message<K> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: these bytes are initialised, and `&mut self` is the only way to them.
        unsafe { core::slice::from_raw_parts_mut(self.ptr.as_ptr(), self.len) }
    }
}

impl<K: Send + Sync> AsRef<[u8]> for Message<K> {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl<K: Send + Sync> Drop for Message<K> {
    fn drop(&mut self) {
        // The block goes back first, and outside the lock. The ticket follows even after a panic.
        if self.block.is_some() {
            let _inside = Inside::enter(self.ticket.buffer().address());
            self.block = None;
        }
    }
}

impl<K: Send + Sync> fmt::Debug for Message<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self { ptr, len, .. }, capacity) = (self, &self.capacity());
        f.debug_struct("Message")
            .field("ptr", ptr)
            .field("len", len)
            .field("capacity", capacity)
            .finish()
    }
}
