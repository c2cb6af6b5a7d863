//! The registrar of io_uring fixed buffers.

mod table;

use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use pinpool_core::registrar::Limits;
use pinpool_core::{Access, Allowances, Error, ErrorKind, Registrar, Segment};

use crate::os::{self, Process, memlock};
use table::Table;

const NAME: &str = "io_uring";
const MAX_SLOTS: usize = 1 << 14;
const MAX_LEN: usize = 1 << 30;
/// How long an old kernel may go on counting a deregistered range against the memlock limit.
const UNPIN_DELAY: Duration = Duration::from_millis(1500);

/// Registers ranges as fixed buffers of the caller's ring. Its key is the buffer index, for
/// `IORING_OP_READ_FIXED` and its kin. Needs Linux 5.13 and the `io-uring` feature.
///
/// It takes the ring by descriptor, so any binding will do, and keeps the ring open while it
/// lives. A range is at most 1 GiB and must be writable, whatever the access rights. Each
/// registration and deregistration is one system call, which may block; neither allocates.
///
/// ```
/// use pinpool_core::{Access, Registrar, Source};
/// use pinpool_posix::{IoUring, Mmap};
///
/// # if io_uring::IoUring::new(8).is_err() { return Ok(()) }
/// let ring = io_uring::IoUring::new(8)?;
/// let (source, registrar) = (Mmap::new(), IoUring::new(&ring)?);
/// let segment = source.acquire(4096, 1)?;
/// // SAFETY: each step is undone once, in reverse order.
/// unsafe {
///     let index = registrar.register(&segment, Access::default())?;
///     assert_eq!(index, 0);
///     registrar.deregister(&segment, &index)?;
///     source.release(&segment)?;
/// }
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct IoUring {
    table: Table,
    owns_table: bool,
    owner: Process,
    limits: Limits,
    single_issuer: AtomicBool,
    /// Before 6.4 the kernel unpins an emptied slot from a timer, a second later.
    unpins_late: bool,
    slots: Mutex<Slots>,
}

#[derive(Debug)]
struct Slots {
    /// Oldest first, so that a stale index most likely names an empty slot.
    free: VecDeque<u16>,
    pinned: usize,
    /// Until when the kernel may still count ranges that are deregistered.
    settled: Option<Instant>,
}

/// Options for an [`IoUring`].
#[derive(Debug)]
#[must_use]
pub struct IoUringBuilder {
    table: io::Result<Table>,
    slots: Range<usize>,
    owns_table: bool,
    single_issuer: bool,
}

impl IoUringBuilder {
    /// The size of the table to create, which is how many ranges can be registered at once. The
    /// default is 1,024, and the kernel allows 16,384.
    pub fn slots(self, count: usize) -> Self {
        Self { slots: 0..count, owns_table: true, ..self }
    }

    /// Uses these slots of the table that the ring has already, and leaves the others to the
    /// caller. Whatever they hold is replaced.
    pub fn shared_slots(self, slots: Range<u16>) -> Self {
        Self { slots: slots.start.into()..slots.end.into(), owns_table: false, ..self }
    }

    /// Says that the ring has `IORING_SETUP_SINGLE_ISSUER`, which its descriptor does not show.
    /// Other threads get [`WrongThread`](ErrorKind::WrongThread) either way; with this,
    /// [`Limits::any_thread`] tells so before the first of them has tried.
    pub fn single_issuer(self, single_issuer: bool) -> Self {
        Self { single_issuer, ..self }
    }

    /// Creates the ring's buffer table, or checks the shared one. Allocates and calls the OS.
    pub fn build(self) -> Result<IoUring, Error> {
        let invalid = |what| Error::new(ErrorKind::InvalidArgument, what).with_backend(NAME);
        if self.slots.is_empty() {
            return Err(invalid("it needs at least one slot"));
        }
        if self.slots.end > MAX_SLOTS {
            return Err(invalid("too many slots").with_count_limit("the most", MAX_SLOTS));
        }
        let table = self.table.map_err(|cause| error("cannot use the ring", &cause))?;
        let outcome = if self.owns_table {
            table.create(self.slots.end)
        } else {
            table.set((self.slots.end - 1) as u16, table::EMPTY)
        };
        outcome.map_err(|cause| match cause.raw_os_error() {
            Some(libc::EBUSY) => {
                Error::new(ErrorKind::AlreadyExists, "the ring has a buffer table already")
                    .with_backend(NAME)
                    .with_cure("share one registrar through an `Arc`, or use `shared_slots`")
            }
            Some(libc::ENXIO | libc::EINVAL) if !self.owns_table => {
                invalid("the ring's buffer table lacks the shared slots")
                    .with_cure("register a sparse table that holds them first")
            }
            Some(libc::EINVAL) => Error::new(ErrorKind::Unsupported, "buffers cannot be updated")
                .with_backend(NAME)
                .with_cure("use Linux 5.13 or later"),
            _ => error("cannot set up the buffer table", &cause),
        })?;
        let mut limits = Limits::default();
        (limits.max_len, limits.max_count) = (MAX_LEN, self.slots.len());
        let free = self.slots.map(|slot| slot as u16).collect();
        Ok(IoUring {
            table,
            owns_table: self.owns_table,
            owner: Process::current(),
            limits,
            single_issuer: AtomicBool::new(self.single_issuer),
            unpins_late: os::kernel::version().is_some_and(|version| version < (6, 4)),
            slots: Mutex::new(Slots { free, pinned: 0, settled: None }),
        })
    }
}

impl IoUring {
    /// Gives `ring`, which has no fixed buffers yet, a table of 1,024 empty slots. Dropping the
    /// registrar removes the table. Allocates and calls the OS.
    pub fn new(ring: &impl AsRawFd) -> Result<Self, Error> {
        Self::builder(ring).build()
    }

    /// As [`new`](Self::new), with options.
    pub fn builder(ring: &impl AsRawFd) -> IoUringBuilder {
        let table = Table::of(ring.as_raw_fd());
        IoUringBuilder { table, slots: 0..1024, owns_table: true, single_issuer: false }
    }

    fn slots(&self) -> MutexGuard<'_, Slots> {
        self.slots.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Fills `slot`. If the limit is met only because the kernel has yet to unpin deregistered
    /// ranges, waits for that.
    fn pin(&self, slot: u16, segment: &Segment, bytes: usize) -> io::Result<()> {
        let buffer = libc::iovec { iov_base: segment.as_ptr().cast(), iov_len: segment.len() };
        let Slots { pinned, settled, .. } = *self.slots();
        let deadline = settled.filter(|_| pinned.saturating_add(bytes) <= memlock::budget());
        loop {
            match self.table.set(slot, buffer) {
                Err(cause)
                    if cause.raw_os_error() == Some(libc::ENOMEM)
                        && deadline.is_some_and(|deadline| Instant::now() < deadline) =>
                {
                    std::thread::sleep(Duration::from_millis(20));
                }
                outcome => return outcome,
            }
        }
    }

    fn error(&self, what: &'static str, cause: &io::Error) -> Error {
        let error = error(what, cause);
        if error.kind() == ErrorKind::WrongThread {
            self.single_issuer.store(true, Ordering::Relaxed);
        }
        error
    }
}

fn error(what: &'static str, cause: &io::Error) -> Error {
    let (kind, why, cure) = match cause.raw_os_error() {
        Some(libc::EEXIST) => (
            ErrorKind::WrongThread,
            "the ring takes calls from one thread only",
            "grow and trim the pool on the ring's thread",
        ),
        Some(libc::EBADF | libc::EOPNOTSUPP) => {
            (ErrorKind::InvalidArgument, "the descriptor is not an open ring", "")
        }
        _ => return os::error(NAME, what, cause),
    };
    Error::new(kind, why).with_backend(NAME).with_cure(cure)
}

#[allow(unsafe_code, reason = "two methods of the trait are `unsafe`")]
impl Registrar for IoUring {
    type Key = u16;

    fn name(&self) -> &'static str {
        NAME
    }

    fn limits(&self) -> Limits {
        let mut limits = self.limits;
        limits.any_thread = !self.single_issuer.load(Ordering::Relaxed);
        // Those who share the slots share this value, behind a pointer.
        limits.allowances = Allowances::of(self);
        memlock::bound(limits)
    }

    fn pins_by_address(&self) -> bool {
        false
    }

    unsafe fn register(&self, segment: &Segment, _: Access) -> Result<u16, Error> {
        let bytes = super::pages(NAME, self.owner, segment)?.len();
        if segment.len() > MAX_LEN {
            return Err(Error::new(ErrorKind::TooLarge, "cannot register so large a buffer")
                .with_backend(NAME)
                .with_request(segment.len())
                .with_limit("the largest", MAX_LEN));
        }
        let Some(slot) = self.slots().free.pop_front() else {
            return Err(Error::new(ErrorKind::Exhausted, "the ring's buffer table is full")
                .with_backend(NAME)
                .with_count_limit("the number of slots", self.limits.max_count)
                .with_usage(self.limits.max_count)
                .with_cure("give the registrar more slots, or use larger segments"));
        };
        let outcome = self.pin(slot, segment, bytes);
        let mut slots = self.slots();
        let Err(cause) = outcome else {
            // Overlapping ranges can add up to more than the address space.
            slots.pinned = slots.pinned.wrapping_add(bytes);
            return Ok(slot);
        };
        slots.free.push_front(slot);
        Err(match cause.raw_os_error() {
            Some(libc::ENOMEM) => memlock::error(NAME, libc::ENOMEM, bytes, slots.pinned),
            Some(code @ (libc::EFAULT | libc::EOPNOTSUPP)) => {
                let why = "part of the range is unmapped, read-only or backed by a disk file";
                Error::new(ErrorKind::InvalidArgument, why).with_backend(NAME).with_os_code(code)
            }
            _ => self.error("cannot register a buffer", &cause),
        })
    }

    unsafe fn deregister(&self, segment: &Segment, &slot: &u16) -> Result<(), Error> {
        segment.check_retry()?;
        // A child shares the ring, and the slot is still the parent's.
        if !self.owner.is_current() {
            return Ok(());
        }
        let bytes = super::pages(NAME, self.owner, segment)?.len();
        let emptied = self.table.set(slot, table::EMPTY);
        emptied.map_err(|cause| self.error("cannot deregister a buffer", &cause))?;
        let mut slots = self.slots();
        slots.free.push_back(slot);
        slots.pinned = slots.pinned.wrapping_sub(bytes);
        slots.settled = self.unpins_late.then(|| Instant::now() + UNPIN_DELAY);
        Ok(())
    }
}

impl Drop for IoUring {
    fn drop(&mut self) {
        if self.owns_table && self.owner.is_current() {
            // Off a single issuer's thread this fails, and the table goes with the ring.
            let _ = self.table.destroy();
        }
    }
}
