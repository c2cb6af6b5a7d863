//! Queues allocations that wait for memory, and wakes them.
//!
//! While any waits the caches are closed, so every free comes to the lock and wakes the first of
//! each queue. That one arms its waker before it tries, so no free can fall between.

use core::task::{Poll, Waker};

use super::neighbours::is_shortage;
use super::pool::Shared;
use crate::pool::records::{Block, Rec};
use crate::pool::waiters::Waiter;
use crate::{Error, ErrorKind, barrier};

/// A place in a queue, which is taken when the request first finds no memory and given up on drop.
pub(in crate::pool) struct Turn<'a> {
    pool: &'a Shared,
    queue: usize,
    size: usize,
    align: usize,
    waiter: Option<Rec<Waiter>>,
    /// Why its last attempt failed. It makes one only when it is first.
    shortage: Option<Error>,
}

impl<'a> Turn<'a> {
    /// For a block of `size` bytes, from the pool or from the reserve with that index.
    pub(in crate::pool) fn new(
        pool: &'a Shared,
        reserve: Option<usize>,
        (size, align): (usize, usize),
    ) -> Self {
        Self {
            pool,
            queue: reserve.map_or(0, |index| index + 1),
            size,
            align,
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
                // A pool that has never grown must hear of room that returns, too.
                if !pool.has_waiters() && pool.lock().status.phase().require_running().is_ok() {
                    pool.join_neighbours(&pool.terms());
                }
                *self.waiter.insert(pool.join(self.queue)?)
            }
        };
        let waker = waker.clone();
        let (is_first, _old) = pool.lock().waiters.arm(waiter, waker);
        if !is_first {
            return Poll::Pending;
        }
        // A request that fails twice while nothing is in use, and no one else could help, never fits.
        let mut unused_at = None;
        loop {
            let error = match attempt() {
                Err(error) if is_shortage(&error) => error,
                done => return Poll::Ready(done),
            };
            match pool.allocations_if_unused(&error, self.size.saturating_add(self.align)) {
                None => {
                    self.shortage = Some(error);
                    return Poll::Pending;
                }
                now if now == unused_at => return Poll::Ready(Err(error)),
                now => unused_at = now,
            }
        }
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

    /// The count of allocations, if the pool has nothing in use and `shortage` is no one else's
    /// doing: it is of the pool's limit, or of a source that is too small for `padded` bytes.
    fn allocations_if_unused(&self, shortage: &Error, padded: usize) -> Option<u64> {
        let terms = self.terms();
        let is_own =
            shortage.backend().is_none_or(|it| it == terms.source && padded > terms.capacity);
        let state = self.lock();
        let is_unused = state.segments.used() == 0
            && state.status.calls() == 0
            && state.held.bytes() == state.segments.idle();
        (is_own && is_unused).then(|| state.status.total(state.caches.counts()).allocations)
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
