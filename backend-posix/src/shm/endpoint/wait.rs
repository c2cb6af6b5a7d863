//! Waiting for an endpoint to have work: spinning at first, and then asleep on its bell.

use std::time::{Duration, Instant};

use pinpool_core::shm::protocol::{self, Bell, Interest, error};
use pinpool_core::{Error, ErrorKind};

use crate::shm::region::Attachment;
use crate::shm::sys;

pub(super) type CoreEndpoint = protocol::Endpoint<Attachment>;

/// A time that is running out. It may be too long for an `Instant`.
#[derive(Clone, Copy)]
struct Deadline(Instant, Duration);

impl Deadline {
    fn after(timeout: Duration) -> Self {
        Self(Instant::now(), timeout)
    }

    fn left(self) -> Duration {
        self.1.saturating_sub(self.0.elapsed())
    }
}

/// Says whether there is any work before `timeout` passes.
pub(super) fn for_work(endpoint: &mut CoreEndpoint, spin: Duration, timeout: Duration) -> bool {
    wait(endpoint, spin, Deadline::after(timeout), Interest::All)
}

/// The wait of a blocking call, whose time starts when it first has to wait.
#[inline]
pub(super) fn while_blocked(
    spin: Duration,
    timeout: Duration,
    what: &'static str,
) -> impl FnMut(&mut CoreEndpoint) -> Result<(), Error> {
    let mut deadline = None;
    move |endpoint| {
        let deadline = *deadline.get_or_insert_with(|| Deadline::after(timeout));
        if deadline.left().is_zero() {
            return Err(error(ErrorKind::TimedOut, what));
        }
        wait(endpoint, spin, deadline, Interest::Backlog);
        Ok(())
    }
}

fn wait(
    endpoint: &mut CoreEndpoint,
    spin: Duration,
    deadline: Deadline,
    interest: Interest,
) -> bool {
    let spin = Deadline::after(spin.min(deadline.1));
    loop {
        for _ in 0..32 {
            if endpoint.has_work(interest) {
                return true;
            }
            std::hint::spin_loop();
        }
        endpoint.run_timers();
        if spin.left().is_zero() {
            break;
        }
    }
    while !deadline.left().is_zero() {
        let Some(most) = endpoint.prepare_sleep(interest) else { return true };
        sys::sleep(endpoint.bell().word(), Bell::ASLEEP, most.min(deadline.left()));
    }
    endpoint.has_work(interest)
}
