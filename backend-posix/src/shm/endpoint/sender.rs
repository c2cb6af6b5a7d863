//! The ways to send.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::{fmt, ptr};

use pinpool_core::shm::{PeerId, protocol};
use pinpool_core::{Buffer, Error, Memory, Refused, Shared};

use super::message::Fragment;
use crate::shm::region::Attachment;

/// The sending half of an [`Endpoint`](super::Endpoint), which dereferences to it. Callbacks get
/// it too, so that they can reply.
///
/// No send waits for its peer, and messages to one peer arrive in the order of the calls, whichever
/// methods sent them. The first send to a peer claims a ring. After that, a send to a peer that is
/// awake makes no system call, unless it has to claim more fragments.
///
/// If even the region's reserve has no room for that ring, or for a [`fragment`](Self::fragment), the
/// call gives other processes up to 100 ms to release what is idle before it fails.
///
/// A send that fails has sent nothing. It fails with [`WouldBlock`](pinpool_core::ErrorKind::WouldBlock) if
/// there is no room now, and with [`PeerGone`](pinpool_core::ErrorKind::PeerGone) if the peer is known to have
/// died or left, or has been removed.
// The layout is no public promise.
#[cfg_attr(not(doc), repr(transparent))]
pub struct Sender<M = Shared> {
    inner: protocol::Sender<Attachment>,
    memory: PhantomData<fn() -> M>,
}

impl<M> Sender<M> {
    #[inline(always)]
    pub(super) fn from_ref(inner: &protocol::Sender<Attachment>) -> &Self {
        // SAFETY: `Self` is a transparent wrapper of that type.
        unsafe { &*ptr::from_ref(inner).cast() }
    }

    #[inline(always)]
    pub(super) fn from_mut(inner: &mut protocol::Sender<Attachment>) -> &mut Self {
        // SAFETY: `Self` is a transparent wrapper of that type.
        unsafe { &mut *ptr::from_mut(inner).cast() }
    }

    /// This endpoint's id, by which peers send to it.
    #[inline]
    pub fn id(&self) -> PeerId {
        self.inner.id()
    }

    /// Sends a copy of `bytes`. What does not fit in the ring joins the peer's pending queue, which
    /// [`progress`](super::Endpoint::progress) drains. Only queueing allocates.
    #[inline]
    pub fn send(&mut self, peer: PeerId, tag: u8, bytes: &[u8]) -> Result<(), Error> {
        self.inner.send(peer, tag, bytes)
    }

    /// [`send`](Self::send), but it fails rather than join the queue. Only the rest of a long
    /// message whose first pieces have gone is queued.
    #[inline]
    pub fn try_send(&mut self, peer: PeerId, tag: u8, bytes: &[u8]) -> Result<(), Error> {
        self.inner.try_send(peer, tag, bytes)
    }

    /// [`send`](Self::send)s `parts`, end to end, as one message.
    #[inline]
    pub fn send_vectored(&mut self, peer: PeerId, tag: u8, parts: &[&[u8]]) -> Result<(), Error> {
        self.inner.send_vectored(peer, tag, parts)
    }

    /// [`try_send`](Self::try_send)s `parts`, end to end, as one message.
    #[inline(always)]
    pub fn try_send_vectored(
        &mut self,
        peer: PeerId,
        tag: u8,
        parts: &[&[u8]],
    ) -> Result<(), Error> {
        self.inner.try_send_vectored(peer, tag, parts)
    }

    /// Sends bytes that the endpoint keeps until they have gone, so that the queue copies nothing.
    ///
    /// `done` gets them back, from [`progress`](super::Endpoint::progress) or the endpoint's drop,
    /// once they are all in shared memory or the send has failed. It is not called for a send that
    /// is refused. This allocates a record.
    #[inline]
    pub fn send_owned<T: AsRef<[u8]> + Send + 'static>(
        &mut self,
        peer: PeerId,
        tag: u8,
        bytes: T,
        done: impl FnOnce(T, Result<(), Error>) + Send + 'static,
    ) -> Result<(), Refused<T>> {
        self.inner.send_owned(peer, tag, bytes, done)
    }

    /// Takes a fragment of `len` bytes, at most the largest, to fill in place. It may claim chunks.
    #[inline]
    pub fn fragment(&mut self, len: usize) -> Result<Fragment<M>, Error> {
        self.inner.fragment(len).map(Fragment::new)
    }

    /// Takes a [`fragment`](Self::fragment), and copies `parts` into it behind `header` bytes that
    /// are left for the caller to write.
    #[inline]
    pub fn gather(&mut self, header: usize, parts: &[&[u8]]) -> Result<Fragment<M>, Error> {
        self.inner.gather(header, parts).map(Fragment::new)
    }

    /// Sends one of this endpoint's fragments with no copy. If the peer is behind, or peers hold all
    /// the other fragments, it is copied as by [`send`](Self::send), and is free again at once.
    #[inline]
    pub fn send_fragment(
        &mut self,
        peer: PeerId,
        tag: u8,
        mut fragment: Fragment<M>,
    ) -> Result<(), Refused<Fragment<M>>> {
        let outcome = self.inner.send_fragment(peer, tag, fragment.inner_mut());
        outcome.map_err(|error| Refused { error, value: fragment })
    }

    /// Lends the initialised bytes of `buffer` to `peer`, with no copy at any size. The buffer comes
    /// from a pool on this endpoint's region, and goes back to it when the peer drops the message or
    /// dies. This allocates a record.
    ///
    /// ```compile_fail,E0382
    /// # use pinpool_core::{Buffer, Shared};
    /// # use pinpool_posix::shm::{Endpoint, PeerId};
    /// fn late(endpoint: &mut Endpoint, peer: PeerId, mut buffer: Buffer<(), Shared>) {
    ///     endpoint.hand_over(peer, 0, buffer).unwrap();
    ///     buffer.extend_from_slice(b"too late").unwrap();
    /// }
    /// ```
    pub fn hand_over<K: Send + Sync + 'static, B: Memory>(
        &mut self,
        peer: PeerId,
        tag: u8,
        buffer: Buffer<K, B>,
    ) -> Result<(), Refused<Buffer<K, B>>> {
        self.hand_over_then(peer, tag, buffer, drop)
    }

    /// [`hand_over`](Self::hand_over), and `done` gets the buffer, as the peer left it, from
    /// [`progress`](super::Endpoint::progress).
    ///
    /// If the peer dies or this endpoint ends first, `done` gets an error, and the pool gets the
    /// buffer once no one can touch it. It is not called for a send that is refused.
    #[inline]
    pub fn hand_over_then<K: Send + Sync + 'static, B: Memory>(
        &mut self,
        peer: PeerId,
        tag: u8,
        buffer: Buffer<K, B>,
        done: impl FnOnce(Result<Buffer<K, B>, Error>) + Send + 'static,
    ) -> Result<(), Refused<Buffer<K, B>>> {
        self.inner.hand_over_then(peer, tag, buffer, done)
    }

    /// How many sends wait in the queue for `peer`.
    #[inline]
    pub fn pending(&self, peer: PeerId) -> usize {
        self.inner.pending(peer)
    }
}

impl<M> fmt::Debug for Sender<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.inner.fmt(f)
    }
}
