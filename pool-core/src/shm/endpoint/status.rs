//! Whether an endpoint may be used: in this process, and at this point of a checkpoint.

use crate::lifecycle::Phase;
use crate::shm::errors::{error, inherited};
use crate::shm::platform::ForkGuard;
use crate::{Error, ErrorKind};

pub(super) struct Status<G> {
    fork_guard: G,
    phase: Phase,
    /// It has been restarted, and has yet to join a new region.
    needs_rejoin: bool,
}

impl<G: ForkGuard> Status<G> {
    pub(super) fn new(fork_guard: G) -> Self {
        Self { fork_guard, phase: Phase::Running, needs_rejoin: false }
    }

    #[inline(always)]
    pub(super) fn fork_guard(&self) -> &G {
        &self.fork_guard
    }

    pub(super) fn phase(&self) -> Phase {
        self.phase
    }

    pub(super) fn set(&mut self, phase: Phase, needs_rejoin: bool) {
        (self.phase, self.needs_rejoin) = (phase, needs_rejoin);
    }

    #[inline]
    pub(super) fn require_usable(&self) -> Result<(), Error> {
        if !self.fork_guard.is_current() {
            return Err(inherited());
        }
        if self.needs_rejoin {
            return Err(error(ErrorKind::WrongState, "the endpoint has been restarted")
                .with_cure("`rejoin` a new region"));
        }
        self.phase.require_running()
    }
}
