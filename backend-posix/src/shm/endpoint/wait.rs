//! Waiting for an endpoint to have work: spinning at first, and then asleep on its bell.

use std::time::{Duration, Instant};

use pinpool_core::shm::protocol::{self, Bell, Interest, error};
use pinpool_core::{Error, ErrorKind};

use super::info::Options;
use crate::shm::region::Attachment;
use crate::shm::sys::{self, Waking};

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
pub(super) fn for_work(
    endpoint: &mut CoreEndpoint,
    options: &Options,
    timeout: Duration,
) -> Result<bool, Error> {
    wait(endpoint, options, Deadline::after(timeout), Interest::All)
}

/// The wait of a blocking call, whose time starts when it first has to wait.
#[inline]
pub(super) fn while_blocked(
    options: &Options,
    timeout: Duration,
    what: &'static str,
) -> impl FnMut(&mut CoreEndpoint) -> Result<(), Error> {
    let mut deadline = None;
    move |endpoint| {
        let deadline = *deadline.get_or_insert_with(|| Deadline::after(timeout));
        if deadline.left().is_zero() {
            return Err(timed_out(endpoint, what));
        }
        wait(endpoint, options, deadline, Interest::Backlog).map(drop)
    }
}

#[cold]
fn timed_out(endpoint: &CoreEndpoint, what: &'static str) -> Error {
    let (most, held) = (endpoint.settings().most_set_aside(), endpoint.counts().set_aside_bytes);
    let error = error(ErrorKind::TimedOut, what);
    if held < most {
        return error;
    }
    (error.with_limit("max_set_aside", most).with_usage(held))
        .with_cure("the peer may be waiting for this endpoint, so receive first, or raise that")
}

fn wait(
    endpoint: &mut CoreEndpoint,
    options: &Options,
    deadline: Deadline,
    interest: Interest,
) -> Result<bool, Error> {
    let spin = Deadline::after(options.spin.min(deadline.1));
    loop {
        for _ in 0..32 {
            if endpoint.has_work(interest) {
                return Ok(true);
            }
            std::hint::spin_loop();
        }
        endpoint.run_timers();
        if spin.left().is_zero() {
            break;
        }
    }
    while !deadline.left().is_zero() {
        let Some(most) = endpoint.prepare_sleep(interest) else { return Ok(true) };
        let waking = sys::sleep(endpoint.bell().word(), Bell::ASLEEP, most.min(deadline.left()));
        if waking == Waking::Signal && options.is_interruptible {
            return Err(error(ErrorKind::Interrupted, "a signal interrupted the wait"));
        }
    }
    Ok(endpoint.has_work(interest))
}
