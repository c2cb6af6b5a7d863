//! A buffer that has been handed over, and what guards it if its endpoint ends before the loan.

use alloc::boxed::Box;
use alloc::sync::Arc;

use super::payload::{Completion, Lent};
use crate::shm::platform::Platform;
use crate::shm::ring::Writer;
use crate::shm::seats::PeerId;
use crate::{Buffer, Error, Fence, Memory};

/// A buffer, and the callback that gets it back.
pub(super) struct Handed<K, M: Memory, F>(pub(super) Buffer<K, M>, pub(super) F);

impl<K, M, F> Completion for Handed<K, M, F>
where
    K: Send + Sync,
    M: Memory,
    F: FnOnce(Result<Buffer<K, M>, Error>) + Send,
{
    fn complete(self: Box<Self>, outcome: Result<(), Error>) {
        let Self(buffer, done) = *self;
        done(outcome.map(|()| buffer));
    }
}

impl<K, M, F> Lent for Handed<K, M, F>
where
    K: Send + Sync + 'static,
    M: Memory,
    F: FnOnce(Result<Buffer<K, M>, Error>) + Send + 'static,
{
    fn address(&self) -> usize {
        self.0.as_ptr().addr()
    }

    fn orphan(self: Box<Self>, fence: Box<dyn Fence>) -> Box<dyn Completion> {
        Box::new(Orphan(Fenced(Some((self.0, AnyFence(fence)))), self.1))
    }
}

/// A buffer that goes to its pool, and the callback that is told why.
struct Orphan<K: Send + Sync + 'static, M: Memory, F>(Fenced<K, M>, F);

impl<K: Send + Sync, M: Memory, F> Completion for Orphan<K, M, F>
where
    F: FnOnce(Result<Buffer<K, M>, Error>) + Send,
{
    fn complete(self: Box<Self>, outcome: Result<(), Error>) {
        let Self(buffer, done) = *self;
        drop(buffer);
        if let Err(why) = outcome {
            done(Err(why));
        }
    }
}

/// Retires its buffer when it is dropped, so that no panic frees memory that a peer is using.
struct Fenced<K: Send + Sync + 'static, M: Memory>(Option<(Buffer<K, M>, AnyFence)>);

impl<K: Send + Sync, M: Memory> Drop for Fenced<K, M> {
    fn drop(&mut self) {
        if let Some((buffer, mut fence)) = self.0.take()
            && !fence.is_complete()
        {
            buffer.retire(fence).unwrap_or_else(core::mem::forget);
        }
    }
}

struct AnyFence(Box<dyn Fence>);

impl Fence for AnyFence {
    fn is_complete(&mut self) -> bool {
        self.0.is_complete()
    }

    fn wait(&mut self) {
        self.0.wait();
    }
}

/// The fence that is complete once a peer has returned one loan, or is done with the whole ring.
pub(super) struct LoanFence<P> {
    pub(super) platform: Arc<P>,
    pub(super) writer: Arc<Writer>,
    pub(super) peer: PeerId,
    pub(super) slot: usize,
    /// The buffer, or 0 once the region has taken over guarding it.
    pub(super) address: usize,
}

impl<P: Platform> Fence for LoanFence<P> {
    fn is_complete(&mut self) -> bool {
        if self.address == 0 || self.writer.is_returned(self.slot) {
            return true;
        }
        // There may be no endpoint left to notice a death.
        self.platform.probe(core::iter::once(self.peer.seat()));
        self.platform.view().is_done(self.peer, self.writer.ring())
    }

    /// The pool is ending, so all that matters is that the chunks stay this seat's. They are
    /// reclaimed with it, which waits for the borrower.
    fn wait(&mut self) {
        let address = core::mem::take(&mut self.address);
        if let Ok(mut membership) = self.platform.membership() {
            membership.withhold(address);
        }
    }
}
