//! What a receiver gets: a message for the moment, or a loan to keep.
#![allow(unsafe_code)]

use alloc::sync::Arc;
use alloc::vec::Vec;
use core::fmt;
use core::ptr::NonNull;

use crate::shm::bell::Bell;
use crate::shm::platform::{ForkGuard, Platform};
use crate::shm::ring::{Reader, ReturnPath};
use crate::shm::seats::PeerId;
use crate::shm::shared_bytes::SharedBytes;

/// Keeps a sender's memory from being reclaimed. The ring's link shares one with each loan.
pub(super) struct RingGuard<P: Platform> {
    platform: Arc<P>,
    return_path: ReturnPath,
    /// Our own, so that the endpoint looks for a seat to reclaim afterwards.
    bell: Bell,
}

impl<P: Platform> RingGuard<P> {
    pub(super) fn new(platform: Arc<P>, reader: &Reader, bell: Bell) -> Arc<Self> {
        Arc::new(Self { platform, return_path: reader.return_path(), bell })
    }

    #[inline]
    fn may_write(&self) -> bool {
        self.platform.fork_guard().is_current()
    }

    /// Says that only loans are in use from now on.
    pub(super) fn stop_reading(&self) {
        if self.may_write() {
            self.return_path.stop_reading();
        }
    }
}

impl<P: Platform> Drop for RingGuard<P> {
    fn drop(&mut self) {
        if self.may_write() {
            self.return_path.finish();
            self.bell.ring(Bell::ROSTER);
        }
    }
}

/// Where a message's bytes are.
enum Place<'a, P: Platform> {
    /// In the sender's ring or fragment.
    Shared,
    /// Put together from pieces.
    Private(&'a mut Vec<u8>),
    Lent(Borrowed<'a, P>),
}

/// A loan that goes back with its message.
struct Borrowed<'a, P: Platform> {
    reader: &'a mut Reader,
    guard: &'a Arc<RingGuard<P>>,
    slot: usize,
}

impl<P: Platform> Drop for Borrowed<'_, P> {
    #[inline]
    fn drop(&mut self) {
        if self.guard.may_write() {
            self.reader.give_back(self.slot);
        }
    }
}

/// A whole message, to be read before the endpoint is used again.
pub struct Message<'a, P: Platform> {
    bytes: SharedBytes,
    sender: PeerId,
    tag: u8,
    place: Place<'a, P>,
}

impl<'a, P: Platform> Message<'a, P> {
    #[inline(always)]
    pub(super) fn shared(sender: PeerId, tag: u8, bytes: SharedBytes) -> Self {
        Self { bytes, sender, tag, place: Place::Shared }
    }

    #[inline(always)]
    pub(super) fn private(sender: PeerId, tag: u8, whole: &'a mut Vec<u8>) -> Self {
        let slice = whole.as_mut_slice();
        // SAFETY: the message borrows the vector, and uses the bytes only while it has it.
        let bytes = unsafe { SharedBytes::new(NonNull::from(&mut *slice).cast(), slice.len()) };
        Self { bytes, sender, tag, place: Place::Private(whole) }
    }

    /// Makes it a loan, which goes back through `slot`.
    #[inline(always)]
    pub(super) fn lent(
        self,
        reader: &'a mut Reader,
        guard: &'a Arc<RingGuard<P>>,
        slot: usize,
    ) -> Self {
        Self { place: Place::Lent(Borrowed { reader, guard, slot }), ..self }
    }

    /// Its bytes, which stay valid for as long as it lives.
    #[inline(always)]
    pub fn bytes(&self) -> SharedBytes {
        self.bytes
    }

    /// Who sent it.
    #[inline]
    pub fn sender(&self) -> PeerId {
        self.sender
    }

    /// Its tag.
    #[inline]
    pub fn tag(&self) -> u8 {
        self.tag
    }

    /// Replaces the contents of `vec` with the message, or trades allocations with it.
    #[inline(always)]
    pub fn move_into(self, vec: &mut Vec<u8>) {
        if let Place::Private(whole) = self.place {
            return core::mem::swap(whole, vec);
        }
        vec.clear();
        vec.reserve(self.bytes.len());
        self.bytes.append_to(vec);
    }

    /// Keeps a buffer that was handed over. Any other message comes back.
    #[inline]
    pub fn into_loan(self) -> Result<Loan<P>, Self> {
        let Place::Lent(borrowed) = self.place else { return Err(self) };
        let (bytes, slot, guard) = (self.bytes, borrowed.slot, borrowed.guard.clone());
        core::mem::forget(borrowed);
        Ok(Loan { bytes, slot, guard })
    }
}

impl<P: Platform> fmt::Debug for Message<'_, P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (f.debug_struct("Message").field("sender", &self.sender).field("tag", &self.tag))
            .field("len", &self.bytes.len())
            .finish()
    }
}

/// A peer's buffer, which stays valid even if the peer dies. Dropping it returns it.
pub struct Loan<P: Platform> {
    bytes: SharedBytes,
    slot: usize,
    guard: Arc<RingGuard<P>>,
}

impl<P: Platform> Loan<P> {
    /// Its bytes, which are the holder's for as long as it lives.
    #[inline]
    pub fn bytes(&self) -> SharedBytes {
        self.bytes
    }
}

impl<P: Platform> Drop for Loan<P> {
    fn drop(&mut self) {
        if self.guard.may_write() {
            self.guard.return_path.give_back(self.slot);
        }
    }
}

impl<P: Platform> fmt::Debug for Loan<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Loan").field("len", &self.bytes.len()).finish_non_exhaustive()
    }
}
