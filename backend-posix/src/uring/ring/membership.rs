//! Keeps a ring's table up to date with its group, whichever thread deregisters.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::Wake;
use std::thread::{self, ThreadId};

use io_uring::IoUring;
use pinpool_core::Error;

use super::bell::Bell;
use crate::uring::{Key, Member, RingGroup};

/// After a pin is refused, this many requests that need one go without. A refusal costs as much as
/// the pin would have.
const REQUESTS_BETWEEN_TRIES: u32 = 64;

struct Joined {
    member: Member,
    ring: Arc<IoUring>,
    requests_until_next_try: u32,
}

/// It is also the member's waker. Only the ring's thread takes the lock.
pub(super) struct Membership {
    joined: Mutex<Option<Joined>>,
    thread: ThreadId,
    bell: Arc<Bell>,
}

impl Membership {
    pub(super) fn new(
        group: &RingGroup,
        ring: Arc<IoUring>,
        bell: Arc<Bell>,
    ) -> Result<Arc<Self>, Error> {
        let mut member = group.join(&*ring)?;
        let this =
            Arc::new(Self { joined: Mutex::new(None), thread: thread::current().id(), bell });
        member.set_waker(this.clone().into());
        *this.joined() = Some(Joined { member, ring, requests_until_next_try: 0 });
        Ok(this)
    }

    fn joined(&self) -> MutexGuard<'_, Option<Joined>> {
        self.joined.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Runs `call` with no lock held, since a member may wake allocations. A call from inside it
    /// gets `None`.
    fn with_joined<T>(&self, call: impl FnOnce(&mut Joined) -> Option<T>) -> Option<T> {
        struct Lent<'a>(&'a Membership, Option<Joined>);
        impl Drop for Lent<'_> {
            fn drop(&mut self) {
                *self.0.joined() = self.1.take();
            }
        }
        let joined = self.joined().take()?;
        Lent(self, Some(joined)).1.as_mut().and_then(call)
    }

    /// The index of `key`, if the ring has that buffer or can get it.
    pub(super) fn index(&self, key: &Key) -> Option<u16> {
        let held = self.joined().as_ref()?.member.held(key);
        held.or_else(|| {
            self.with_joined(|Joined { member, ring, requests_until_next_try: wait }| {
                if *wait > 0 {
                    *wait -= 1;
                    return None;
                }
                let is_short = |error: &Error| error.kind() == pinpool_core::ErrorKind::Exhausted;
                let index = member.index(&**ring, key);
                *wait =
                    if index.as_ref().is_err_and(is_short) { REQUESTS_BETWEEN_TRIES } else { 0 };
                index.ok()
            })
        })
    }

    /// Says whether the table is up to date. If not, the next turn tries again.
    pub(super) fn refresh(&self) -> bool {
        self.with_joined(|joined| joined.member.refresh(&*joined.ring).ok()).is_some()
    }

    pub(super) fn leave(&self) {
        let joined = self.joined().take();
        // If this fails, the table goes with the ring.
        let _ = joined.map(|joined| joined.member.leave(&*joined.ring));
    }
}

impl Wake for Membership {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    /// On the ring's own thread the caller is an allocation, which cannot wait for the next turn.
    fn wake_by_ref(self: &Arc<Self>) {
        if thread::current().id() != self.thread || !self.refresh() {
            self.bell.ring();
        }
    }
}
