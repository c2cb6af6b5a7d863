//! The ways to send. The backend's `Sender` documents each.

use alloc::boxed::Box;
use core::fmt;

use super::fragments::Fragment;
use super::lent::Handed;
use super::outgoing::Outgoing;
use super::payload::{Bytes, Payload, Pending, Unsent};
use crate::shm::errors::{error, invalid};
use crate::shm::platform::Platform;
use crate::shm::seats::PeerId;
use crate::{Buffer, Error, ErrorKind, Memory, Refused};

/// The half of an endpoint that callbacks get. No send blocks, and one that fails has sent nothing.
pub struct Sender<P: Platform>(pub(super) Outgoing<P>);

impl<P: Platform> Sender<P> {
    /// The id by which peers send to it.
    #[inline]
    pub fn id(&self) -> PeerId {
        self.0.peers().me()
    }

    /// Sends a copy of `bytes`, and queues what does not fit.
    #[inline]
    pub fn send(&mut self, peer: PeerId, tag: u8, bytes: &[u8]) -> Result<(), Error> {
        if self.send_inline(peer, tag, bytes) {
            return Ok(());
        }
        self.send_any(peer, tag, Unsent::of(bytes), true)
    }

    /// Sends a copy of `bytes`, unless none of it fits.
    #[inline]
    pub fn try_send(&mut self, peer: PeerId, tag: u8, bytes: &[u8]) -> Result<(), Error> {
        if self.send_inline(peer, tag, bytes) {
            return Ok(());
        }
        self.send_any(peer, tag, Unsent::of(bytes), false)
    }

    /// Sends `parts`, end to end, as one message.
    #[inline]
    pub fn send_vectored(&mut self, peer: PeerId, tag: u8, parts: &[&[u8]]) -> Result<(), Error> {
        if self.send_pair_inline(peer, tag, parts) {
            return Ok(());
        }
        self.send_any(peer, tag, Unsent::of_parts(parts), true)
    }

    /// Sends `parts`, end to end, unless none of it fits.
    #[inline(always)]
    pub fn try_send_vectored(
        &mut self,
        peer: PeerId,
        tag: u8,
        parts: &[&[u8]],
    ) -> Result<(), Error> {
        if self.send_pair_inline(peer, tag, parts) {
            return Ok(());
        }
        self.send_any(peer, tag, Unsent::of_parts(parts), false)
    }

    /// A header and a body are by far the most common parts.
    #[inline(always)]
    fn send_pair_inline(&mut self, peer: PeerId, tag: u8, parts: &[&[u8]]) -> bool {
        let (&[header, body], Some(link)) = (parts, self.0.ready(peer)) else { return false };
        link.ring().send_inline(
            tag,
            header.len() + body.len(),
            #[inline(always)]
            |to| {
                to.write(header);
                to.rest(header.len()).write(body);
            },
        )
    }

    #[inline(always)]
    pub(super) fn send_inline(&mut self, peer: PeerId, tag: u8, bytes: &[u8]) -> bool {
        let Some(link) = self.0.ready(peer) else { return false };
        link.ring().send_inline(tag, bytes.len(), |to| to.write(bytes))
    }

    #[inline(never)]
    fn send_any(
        &mut self,
        peer: PeerId,
        tag: u8,
        mut unsent: Unsent<'_>,
        may_queue: bool,
    ) -> Result<(), Error> {
        let out = &mut self.0;
        let seat = out.reach(peer, unsent.len())?;
        if out.is_clear(seat) && out.push(seat, tag, &mut unsent)? {
            return Ok(());
        }
        if !unsent.has_begun() {
            if !may_queue {
                return Err(out.refuse("the ring to the peer is full"));
            }
            out.admit(seat, unsent.len())?;
        }
        out.enqueue(seat, unsent.to_pending(tag)?);
        Ok(())
    }

    /// Keeps `bytes` until they have gone, and then gives them to `done`.
    pub fn send_owned<T: AsRef<[u8]> + Send + 'static>(
        &mut self,
        peer: PeerId,
        tag: u8,
        bytes: T,
        done: impl FnOnce(T, Result<(), Error>) + Send + 'static,
    ) -> Result<(), Refused<T>> {
        let len = bytes.as_ref().len();
        self.submit(peer, tag, len, bytes, |bytes| Payload::Owned(Box::new(Bytes(bytes, done))))
    }

    /// Takes a fragment of `len` bytes to fill in place.
    #[inline]
    pub fn fragment(&mut self, len: usize) -> Result<Fragment<P>, Error> {
        self.0.fragment(len)
    }

    /// Takes a fragment, and copies `parts` into it behind `header` bytes.
    pub fn gather(&mut self, header: usize, parts: &[&[u8]]) -> Result<Fragment<P>, Error> {
        let mut unsent = Unsent::of_parts(parts);
        let fragment = self.fragment(header.saturating_add(unsent.len()))?;
        unsent.copy_next(fragment.bytes().rest(header));
        Ok(fragment)
    }

    /// Sends one of its fragments with no copy, or queues a copy of it, and leaves `fragment` empty.
    #[inline]
    pub fn send_fragment(
        &mut self,
        peer: PeerId,
        tag: u8,
        fragment: &mut Fragment<P>,
    ) -> Result<(), Error> {
        if !self.0.owns(fragment) {
            return Err(invalid("the fragment belongs to another endpoint"));
        }
        let seat = self.0.reach(peer, fragment.bytes().len())?;
        self.0.send_fragment(seat, tag, fragment)
    }

    /// Lends a buffer of the region to `peer`, and gives it to `done` when it comes back.
    pub fn hand_over_then<K: Send + Sync + 'static, B: Memory>(
        &mut self,
        peer: PeerId,
        tag: u8,
        buffer: Buffer<K, B>,
        done: impl FnOnce(Result<Buffer<K, B>, Error>) + Send + 'static,
    ) -> Result<(), Refused<Buffer<K, B>>> {
        let heap = self.0.peers().platform().view().heap();
        let offset = buffer.as_ptr().addr().wrapping_sub(heap.addr());
        let Some(bytes) = heap.get(offset as u64, buffer.len() as u64) else {
            let error =
                error(ErrorKind::UnknownPointer, "the buffer is not in this endpoint's region")
                    .with_cure("take it from a pool on a clone of that `Region`");
            return Err(Refused { error, value: buffer });
        };
        self.submit(peer, tag, 0, buffer, |it| Payload::Loan(bytes, Box::new(Handed(it, done))))
    }

    /// How many sends wait in the queue for `peer`.
    pub fn pending(&self, peer: PeerId) -> usize {
        self.0.peers().link_to(peer).map_or(0, |link| link.pending_count())
    }

    /// Queues the payload that is made of `value`, or gives `value` back.
    #[inline]
    fn submit<T>(
        &mut self,
        peer: PeerId,
        tag: u8,
        len: usize,
        value: T,
        payload: impl FnOnce(T) -> Payload,
    ) -> Result<(), Refused<T>> {
        if let Err(error) = self.0.reach(peer, len).and_then(|seat| self.0.admit(seat, 0)) {
            return Err(Refused { error, value });
        }
        self.0.enqueue(peer.seat(), Pending::new(tag, payload(value)));
        Ok(())
    }
}

impl<P: Platform> fmt::Debug for Sender<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sender").field("id", &self.id()).finish_non_exhaustive()
    }
}
