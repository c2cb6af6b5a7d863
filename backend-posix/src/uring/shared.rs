//! What a group's handles and members share: the ledger, and the ring that holds the pins.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use pinpool_core::{Allowances, Error, ErrorKind};

use super::ledger::{Ledger, Refusal};
use crate::os::{self, Process, memlock};
use crate::pin::buffer_table::{self, NAME, Table};

/// How long a registration that lacks room waits for members that it has woken.
const MEMBER_WAIT: Duration = Duration::from_millis(50);

#[derive(Debug)]
pub(super) struct Shared {
    pub(super) ledger: Ledger,
    pub(super) slots: usize,
    pub(super) owner: Process,
    /// `None` if members cannot clone.
    source: Option<OwnedFd>,
}

impl Shared {
    pub(super) fn new(slots: usize, may_clone: bool) -> Result<Self, Error> {
        buffer_table::check_slots(&(0..slots))?;
        let ring = with_room(None, "cannot create a ring", buffer_table::new_ring)?;
        let table = Table(ring.as_fd());
        table.create(slots, "")?;
        let source = (may_clone && table.can_clone()).then_some(ring);
        let ledger = Ledger::new(slots, source.is_some());
        Ok(Self { ledger, slots, owner: Process::current(), source })
    }

    /// The table that members clone.
    pub(super) fn source(&self) -> Option<Table<'_>> {
        self.source.as_ref().map(|ring| Table(ring.as_fd()))
    }

    /// The least that a kernel which charges rings takes for the group's and its members'.
    pub(super) fn ring_bytes(&self) -> usize {
        let may_be_charged = self.source.is_some() && self.owner.is_current();
        if may_be_charged { (1 + self.ledger.members()) * 2 * os::page_size() } else { 0 }
    }

    /// Gives the members that have wakers a moment to drop what is retired.
    pub(super) fn wait_for_members(&self) {
        let began = Instant::now();
        self.ledger.wait_for_watchers(|| {
            let waited = began.elapsed();
            std::thread::sleep((waited / 4).max(Duration::from_micros(20)));
            waited < MEMBER_WAIT
        });
    }

    /// Tells waiting allocations that a member has dropped retired slots.
    pub(super) fn room_returned(&self) {
        Allowances::of(self).and(Allowances::MEMLOCK).room_returned();
    }

    pub(super) fn explain(&self, Refusal { cause, bytes, stats }: Refusal) -> Error {
        let pinned = stats.pinned_bytes.max(stats.registered_bytes);
        let error = match cause {
            None => buffer_table::full(self.slots),
            Some(cause) if bytes == 0 => buffer_table::error("cannot update the ring", &cause),
            Some(cause) => {
                buffer_table::pin_error(&cause, bytes, pinned, self.ledger.has_retired_any())
            }
        };
        if error.kind() != ErrorKind::Exhausted || stats.retired_bytes == 0 {
            return error;
        }
        error.with_cure("idle rings still hold deregistered memory: turn or refresh each of them")
    }
}

pub(super) fn require_owner(owner: Process) -> Result<(), Error> {
    if owner.is_current() {
        return Ok(());
    }
    Err(Error::new(ErrorKind::WrongThread, "it belongs to the parent of this process")
        .with_backend(NAME)
        .with_cure("make a new group and rings after a fork"))
}

/// Runs `create`, for which some kernels charge a ring's own pages to the memlock limit. If they do
/// not fit, the process's pools and caches release what is idle.
pub(super) fn with_room<T>(
    group: Option<&Shared>,
    what: &'static str,
    mut create: impl FnMut() -> io::Result<T>,
) -> Result<T, Error> {
    let mut has_waited = false;
    loop {
        let cause = match create() {
            Ok(made) => return Ok(made),
            Err(cause) => cause,
        };
        let error = os::error(NAME, what, &cause);
        return Err(match cause.raw_os_error() {
            Some(libc::ENOMEM) => {
                if !std::mem::replace(&mut has_waited, true) || Allowances::MEMLOCK.make_way(1) {
                    group.into_iter().for_each(Shared::wait_for_members);
                    continue;
                }
                match memlock::budget() {
                    usize::MAX => error,
                    budget => error
                        .with_limit("RLIMIT_MEMLOCK", budget)
                        .with_cure("rings count too: make them first, or raise `ulimit -l`"),
                }
            }
            Some(libc::EPERM | libc::ENOSYS) => {
                error.with_cure("check kernel.io_uring_disabled and the seccomp filter")
            }
            _ => error,
        });
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use pinpool_core::registrar::Limits;
    use pinpool_core::{Access, Pool, Registrar, Segment, testing::MockSource};

    use super::*;

    /// Says that it draws on the memlock limit, whoever runs the test.
    struct Limited;

    #[allow(unsafe_code, reason = "two methods of the trait are `unsafe`")]
    impl Registrar for Limited {
        type Key = ();

        fn name(&self) -> &'static str {
            "limited"
        }

        fn limits(&self) -> Limits {
            let mut limits = Limits::default();
            limits.allowances = Allowances::MEMLOCK;
            limits
        }

        unsafe fn register(&self, _: &Segment, _: Access) -> Result<(), Error> {
            Ok(())
        }

        unsafe fn deregister(&self, _: &Segment, (): &()) -> Result<(), Error> {
            Ok(())
        }
    }

    #[test]
    fn a_ring_that_is_charged_takes_the_room_of_idle_memory_and_no_other() {
        let pool = Pool::builder(MockSource::new()).register(Limited).build().unwrap();
        let create = || match pool.stats().registered_bytes {
            0 => Ok(()),
            _ => Err(io::Error::from_raw_os_error(libc::ENOMEM)),
        };
        let buffer = pool.alloc(64).unwrap();
        assert_eq!(with_room(None, "no ring", create).unwrap_err().kind(), ErrorKind::Exhausted);
        drop(buffer);
        assert_eq!(with_room(None, "no ring", create), Ok(()));
    }
}
