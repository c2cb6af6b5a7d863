//! One ring's place in a group.

use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::Arc;
use std::task::Waker;
use std::{fmt, io};

use pinpool_core::{Error, ErrorKind};

use super::ledger::{Key, MemberTable, Mode, View};
use super::shared::{Shared, require_owner};
use crate::pin::buffer_table::{self, NAME, Table};

/// A ring's place in a [`RingGroup`](super::RingGroup), from [`join`](super::RingGroup::join).
///
/// It has no descriptor of the ring, so the ring ends when its owner closes it. Each call takes the
/// ring that joined, and is made on the ring's thread if that has a single issuer. Before
/// Linux 5.16 rings cannot be told apart, so a call with another is not refused.
///
/// Dropping it leaves the table in the ring, where the memory stays pinned until the ring ends.
/// [`leave`](Self::leave) unpins it at once, and wakes the allocations that wait. After a drop they
/// need [`Pool::poll`](pinpool_core::Pool::poll) from a timer.
pub struct Member {
    group: Arc<Shared>,
    view: View,
    /// The identity of the ring that joined.
    ring: u64,
    /// The descriptor that was last seen to be of that ring.
    fd: RawFd,
}

struct Tables<'a> {
    own: Table<'a>,
    group: Option<Table<'a>>,
}

impl MemberTable for Tables<'_> {
    fn clone_group(&self) -> io::Result<()> {
        self.own.clone_of(self.group.expect("a member clones only if its group has a table"))
    }

    fn fill(&self, index: u16, range: Range<usize>) -> io::Result<()> {
        self.own.fill(index, range)
    }

    fn empty(&self, index: u16) -> io::Result<()> {
        self.own.empty(index)
    }
}

impl Member {
    pub(super) fn join(group: Arc<Shared>, ring: BorrowedFd<'_>) -> Result<Self, Error> {
        require_owner(group.owner)?;
        let (table, slots) = (Table(ring), group.slots);
        let identity = identity(table)?;
        table.create(slots, "remove that table, or `leave` the ring's last group")?;
        let join = |mode| {
            let view = group.ledger.join(mode, slots);
            let mut member =
                Self { group: group.clone(), view, ring: identity, fd: ring.as_raw_fd() };
            member.update(ring, None).map(|_| member)
        };
        // Rings that were made under different users or capabilities cannot share pins.
        let cloned = group.source().map(|_| join(Mode::Clones));
        let cloned =
            cloned.filter(|it| !it.as_ref().is_err_and(|e| e.code() == Some(libc::EINVAL)));
        cloned
            .unwrap_or_else(|| join(Mode::RegistersItself))
            .inspect_err(|_| _ = table.remove(slots))
    }

    /// The buffer index for `key`, once `ring` has that buffer. It holds until the key's memory is
    /// deregistered, or the ring leaves.
    ///
    /// Mostly this is one atomic load and a comparison. If the ring lacks the buffer or is behind, it
    /// takes the group's lock and calls the OS. A member that registers for itself can then be
    /// [`Exhausted`](ErrorKind::Exhausted), and a request with no index will still work.
    #[inline]
    pub fn index(&mut self, ring: impl AsFd, key: &Key) -> Result<u16, Error> {
        let ring = ring.as_fd();
        let held = self.held(key).filter(|_| ring.as_raw_fd() == self.fd);
        held.map_or_else(|| self.fetch(ring, key), Ok)
    }

    #[inline]
    pub(super) fn held(&self, key: &Key) -> Option<u16> {
        self.group.ledger.held(&self.view, key).filter(|_| self.group.owner.is_current())
    }

    #[cold]
    fn fetch(&mut self, ring: BorrowedFd<'_>, key: &Key) -> Result<u16, Error> {
        if !self.group.ledger.owns(key) {
            return Err(Error::new(ErrorKind::InvalidArgument, "the key is of another group")
                .with_backend(NAME));
        }
        self.update(ring, Some(key))?.ok_or_else(|| {
            Error::new(ErrorKind::NotFound, "the key is deregistered").with_backend(NAME)
        })
    }

    /// Drops what the group has deregistered, so that it can be unpinned. Call it in each round of
    /// the ring's loop: with nothing to do, it is one atomic load.
    #[inline]
    pub fn refresh(&mut self, ring: impl AsFd) -> Result<(), Error> {
        if self.group.ledger.is_behind(&self.view) {
            self.update(ring.as_fd(), None)?;
        }
        Ok(())
    }

    /// Sets what is woken when the ring needs a [`refresh`](Self::refresh), for a loop that sleeps.
    /// Any thread may wake it, from inside an allocation. Allocates.
    pub fn set_waker(&mut self, waker: Waker) {
        if self.group.owner.is_current() {
            self.group.ledger.set_waker(&mut self.view, Some(waker));
        }
    }

    /// Takes the group's buffers out of `ring`. Requests in flight complete, and later ones with the
    /// group's indexes fail with `EFAULT`. After an error, it is as if the member had been dropped.
    pub fn leave(self, ring: impl AsFd) -> Result<(), Error> {
        let removed = self.table(ring.as_fd())?.remove(self.group.slots);
        removed.map_err(|cause| buffer_table::error("cannot remove the buffer table", &cause))
    }

    fn table<'a>(&self, ring: BorrowedFd<'a>) -> Result<Table<'a>, Error> {
        require_owner(self.group.owner)?;
        if identity(Table(ring))? != self.ring {
            return Err(Error::new(ErrorKind::InvalidArgument, "it is not the ring that joined")
                .with_backend(NAME));
        }
        Ok(Table(ring))
    }

    fn update(&mut self, ring: BorrowedFd<'_>, wanted: Option<&Key>) -> Result<Option<u16>, Error> {
        let tables = Tables { own: self.table(ring)?, group: self.group.source() };
        self.fd = ring.as_raw_fd();
        let mut has_freed = false;
        let outcome = self.group.ledger.update(&mut self.view, &tables, wanted, &mut has_freed);
        if has_freed {
            self.group.room_returned();
        }
        outcome.map_err(|refusal| self.group.explain(refusal))
    }
}

fn identity(table: Table<'_>) -> Result<u64, Error> {
    table.identity().map_err(|cause| buffer_table::error("cannot use the ring", &cause))
}

impl Drop for Member {
    fn drop(&mut self) {
        if self.group.owner.is_current() && self.group.ledger.leave(&mut self.view) {
            self.group.room_returned();
        }
    }
}

impl fmt::Debug for Member {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Member").field("ring", &self.ring).finish_non_exhaustive()
    }
}
