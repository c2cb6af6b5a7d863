//! Queues allocations that wait for memory, and wakes them.
//!
//! While any waits the caches are closed, so every free comes to the lock and wakes the first of
//! each queue. That one arms its waker before it tries, so no free can fall between.

use core::task::{Poll, Waker};

use super::alloc::is_shortage;
use super::pool::Shared;
use crate::pool::records::{Block, Rec};
use crate::pool::waiters::Waiter;
use crate::{Error, ErrorKind, barrier};

/// A place in a queue, which is taken when the request first finds no memory and given up on drop.
pub(in crate::pool) struct Turn<'a> {
    pool: &'a Shared,
    queue: usize,
    size: usize,
    waiter: Option<Rec<Waiter>>,
    /// Why its last attempt failed. It makes one only when it is first.
    shortage: Option<Error>,
}

impl<'a> Turn<'a> {
    /// For a block of `size` bytes, from the pool or from the reserve with that index.
    pub(in crate::pool) fn new(pool: &'a Shared, reserve: Option<usize>, size: usize) -> Self {
        Self {
            pool,
            queue: reserve.map_or(0, |index| index + 1),
            size,
            waiter: None,
            shortage: None,
        }
    }

    /// Runs `attempt` if it is this request's turn.
    pub(in crate::pool) fn poll(
        &mut self,
        waker: &Waker,
        attempt: impl Fn() -> Result<Block, Error>,
    ) -> Poll<Result<Block, Error>> {
        let pool = self.pool;
        let waiter = match self.waiter {
            Some(waiter) => waiter,
            None => {
                if !pool.has_waiters_in(self.queue) {
                    match attempt() {
                        Err(error) if is_shortage(&error) => {}
                        done => return Poll::Ready(done),
                    }
                }
                pool.admit(self.size, ErrorKind::TooLarge)?;
                *self.waiter.insert(pool.join(self.queue)?)
            }
        };
        let waker = waker.clone();
        let (is_first, _old) = pool.lock().waiters.arm(waiter, waker);
        match is_first.then(attempt) {
            Some(Err(error)) if is_shortage(&error) => self.shortage = Some(error),
            Some(done) => return Poll::Ready(done),
            None => {}
        }
        Poll::Pending
    }

    #[cfg(feature = "std")]
    pub(in crate::pool) fn shortage(&self) -> Option<&Error> {
        self.shortage.as_ref()
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        let Some(waiter) = self.waiter else { return };
        let mut state = self.pool.lock();
        let [_own, next] = state.waiters.leave(waiter);
        state.caches.stop_closing();
        self.pool.count_waiters(&mut state);
        drop(state);
        next.into_iter().for_each(Waker::wake);
    }
}

impl Shared {
    fn has_waiters_in(&self, queue: usize) -> bool {
        self.has_waiters() && self.lock().waiters.first(queue).is_some()
    }

    fn join(&self, queue: usize) -> Result<Rec<Waiter>, Error> {
        let (waiter, has_caches) = self.with_tables(|state| {
            let waiter = state.waiters.join(queue)?;
            state.caches.close();
            self.count_waiters(state);
            Ok((waiter, state.caches.iter().next().is_some()))
        })?;
        // A free that missed the closing is seen by the attempt that follows.
        if has_caches && !self.config.is_local {
            barrier::heavy();
        }
        Ok(waiter)
    }

    /// Wakes the first waiter of each queue. The caller keeps the pool's record.
    pub(super) fn wake_waiters(&self) {
        let mut from = 0;
        while self.has_waiters()
            && let Some((waker, next)) = { self.lock().waiters.next_to_wake(from) }
        {
            waker.wake();
            from = next;
        }
    }
}
