//! What an endpoint needs from the system around it: a clock, waking, probing and claiming.

use core::ops::DerefMut;
use core::time::Duration;

use super::membership::{Membership, Need};
use super::seats::Locks;
use super::shared_bytes::SharedBytes;
use super::view::View;
use crate::{Error, ErrorKind};

/// One process's hold on a region. The bytes of its view stay valid for as long as it lives, so
/// everything that points into them keeps it in an `Arc`.
pub trait Platform: Send + Sync + 'static {
    /// How peers tell that this process lives.
    type Locks: Locks;
    /// How it tells that it is the process which took the seat.
    type ForkGuard: ForkGuard;

    /// The region. Its [`Signals`](super::bell::Signals) say how to wake a peer.
    fn view(&self) -> &View;

    /// A clock that never goes back. It is read often, and may tick only every few milliseconds.
    fn now(&self) -> Duration;

    /// A full fence here and, if the signals say so, on every running thread of every peer.
    fn barrier(&self);

    /// The guard that was made with it.
    fn fork_guard(&self) -> &Self::ForkGuard;

    /// Locks its private state. It fails unless the fork guard is current.
    fn membership(&self) -> Result<impl DerefMut<Target = Membership<Self::Locks>>, Error>;

    /// The NUMA node to claim from first.
    fn node(&self) -> u32 {
        0
    }

    /// Claims whole chunks that hold `len` bytes.
    fn claim(&self, len: usize, align: usize) -> Result<SharedBytes, Error> {
        self.membership()?.claim(self.view(), len, align, self.node())
    }

    /// [`claim`](Self::claim) for an endpoint.
    fn claim_for(&self, need: Need, len: usize) -> Result<SharedBytes, Error> {
        self.membership()?.claim_for(self.view(), need, len, self.node())
    }

    /// A number that the seats of this process share, and others seldom do. It is not 0.
    fn process(&self) -> u32 {
        1
    }

    /// Has this process's pools release their idle segments, and says whether any went.
    fn release_idle(&self) -> bool {
        false
    }

    /// After a claim has failed, gives the other processes a moment to release what is idle. It says
    /// whether any has answered.
    fn wait_for_answers(&self) -> bool {
        false
    }

    /// Runs `attempt`, which claims, and while the region is full makes room and runs it again. The
    /// caller holds no lock.
    fn with_room<T>(&self, mut attempt: impl FnMut() -> Result<T, Error>) -> Result<T, Error> {
        let mut outcome = attempt();
        for make_room in [Self::release_idle, Self::wait_for_answers] {
            if outcome.as_ref().is_err_and(|it| it.kind() == ErrorKind::Exhausted)
                && make_room(self)
            {
                outcome = attempt();
            }
        }
        outcome
    }

    /// Frees what [`claim`](Self::claim) gave.
    fn release(&self, bytes: SharedBytes) {
        if let Ok(mut membership) = self.membership() {
            membership.release(self.view(), bytes);
        }
    }

    /// Asks whether the tenants of `seats` live, and tells everyone of those that do not.
    fn probe(&self, seats: impl Iterator<Item = usize>) {
        if let Ok(mut membership) = self.membership() {
            membership.probe(self.view(), seats);
        }
    }

    /// Frees the seats known to be gone that no one needs, and counts them.
    fn reclaim(&self) -> usize {
        self.membership().map_or(0, |membership| membership.reclaim(self.view()))
    }
}

/// Tells a process from its forked children, which must not write to its seat.
pub trait ForkGuard: Clone + Send + Sync {
    /// Whether this is the process that made the guard.
    fn is_current(&self) -> bool;

    /// [`is_current`](Self::is_current) for each message. It may say no when it is not sure.
    fn is_surely_current(&self) -> bool {
        self.is_current()
    }
}
