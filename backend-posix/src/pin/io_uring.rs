//! The registrar of one ring's fixed buffers.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError, RwLock};
use std::time::{Duration, Instant};

use pinpool_core::registrar::Limits;
use pinpool_core::{Access, Allowances, Error, ErrorKind, Registrar, Segment};

use super::buffer_table::{self, DEFAULT_SLOTS, MAX_LEN, NAME, Table, error};
use crate::os::{self, Process, memlock};

/// How long an old kernel may go on counting a deregistered range against the memlock limit.
const UNPIN_DELAY: Duration = Duration::from_millis(1500);

/// Registers ranges as fixed buffers of the caller's ring. Its key is the buffer index, for
/// `IORING_OP_READ_FIXED` and its kin. Needs Linux 5.13 and the `io-uring` feature.
///
/// It takes the ring by descriptor, so any binding will do. A range is at most 1 GiB and must be
/// writable, whatever the access rights. Each registration and deregistration is one system call,
/// which may block; neither allocates. For several rings, use a [`RingGroup`](crate::uring::RingGroup).
///
/// <div class="warning">
///
/// It keeps the ring open while it lives, which is as long as any buffer of its pool. A runtime that
/// closes its ring to end its requests, and then frees their memory, would have the kernel write to
/// freed memory. Call [`detach`](Self::detach) before such a runtime ends, or use a `RingGroup`.
///
/// </div>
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
    /// `None` once it is detached.
    ring: RwLock<Option<OwnedFd>>,
    range: Range<usize>,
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
    has_unpinned: bool,
}

/// Options for an [`IoUring`].
#[derive(Debug)]
#[must_use]
pub struct IoUringBuilder {
    ring: io::Result<OwnedFd>,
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
        buffer_table::check_slots(&self.slots)?;
        let ring = self.ring.map_err(|cause| error("cannot use the ring", &cause))?;
        let table = Table(ring.as_fd());
        if self.owns_table {
            let cure = "share one registrar through an `Arc`, or use `shared_slots`";
            table.create(self.slots.end, cure)?;
        } else if let Err(cause) = table.empty((self.slots.end - 1) as u16) {
            let why = "the ring's buffer table lacks the shared slots";
            return Err(match cause.raw_os_error() {
                Some(libc::ENXIO | libc::EINVAL) => Error::new(ErrorKind::InvalidArgument, why)
                    .with_backend(NAME)
                    .with_cure("register a sparse table that holds them first"),
                _ => error("cannot set up the buffer table", &cause),
            });
        }
        let mut limits = Limits::default();
        (limits.max_len, limits.max_count) = (MAX_LEN, self.slots.len());
        let free = self.slots.clone().map(|slot| slot as u16).collect();
        Ok(IoUring {
            ring: RwLock::new(Some(ring)),
            range: self.slots,
            owns_table: self.owns_table,
            owner: Process::current(),
            limits,
            single_issuer: AtomicBool::new(self.single_issuer),
            unpins_late: os::kernel::version().is_some_and(|version| version < (6, 4)),
            slots: Mutex::new(Slots { free, pinned: 0, settled: None, has_unpinned: false }),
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
        let ring = buffer_table::duplicate(ring.as_raw_fd());
        IoUringBuilder { ring, slots: 0..DEFAULT_SLOTS, owns_table: true, single_issuer: false }
    }

    /// Lets go of the ring, so that it ends when its owner closes it. Keep the registrar in an `Arc`
    /// to call this once a pool has it. Allocates and calls the OS.
    ///
    /// It first takes its buffers out of the ring, as dropping it does. Requests in flight complete,
    /// and later ones with its indexes fail with `EFAULT`. Off a single issuer's thread the buffers
    /// stay pinned until the ring ends. From then on registering is
    /// [`WrongState`](ErrorKind::WrongState), and deregistering does nothing.
    pub fn detach(&self) {
        // In a child the lock may be held by a thread that is not there.
        let ring = match self.owner.is_current() {
            true => self.ring.write().unwrap_or_else(PoisonError::into_inner).take(),
            false => return drop(self.ring.try_write().map(|mut ring| ring.take())),
        };
        let _ = ring.map(|ring| match self.owns_table {
            true => Table(ring.as_fd()).remove(self.range.end),
            false => Table(ring.as_fd()).empty_all(self.range.clone()),
        });
    }

    /// Runs `call` on the ring's table, unless the ring is detached.
    fn with_table<T>(&self, call: impl FnOnce(Table<'_>) -> T) -> Option<T> {
        let ring = self.ring.read().unwrap_or_else(PoisonError::into_inner);
        ring.as_ref().map(|ring| call(Table(ring.as_fd())))
    }

    fn slots(&self) -> MutexGuard<'_, Slots> {
        self.slots.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Fills `slot`. If the limit is met only because the kernel has yet to unpin deregistered
    /// ranges, waits for that.
    fn pin(
        &self,
        table: Table<'_>,
        slot: u16,
        range: Range<usize>,
        bytes: usize,
    ) -> io::Result<()> {
        let Slots { pinned, settled, .. } = *self.slots();
        let deadline = settled.filter(|_| pinned.saturating_add(bytes) <= memlock::budget());
        loop {
            match table.fill(slot, range.clone()) {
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

    /// Learns from `error` whether the ring has a single issuer.
    fn note(&self, error: Error) -> Error {
        if error.kind() == ErrorKind::WrongThread {
            self.single_issuer.store(true, Ordering::Relaxed);
        }
        error
    }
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
        let (range, bytes) = buffer_table::admit(self.owner, segment)?;
        let register = |table: Table<'_>| {
            let slot = self.slots().free.pop_front();
            let slot = slot.ok_or_else(|| buffer_table::full(self.limits.max_count))?;
            let outcome = self.pin(table, slot, range, bytes);
            let mut slots = self.slots();
            let Err(cause) = outcome else {
                // Overlapping ranges can add up to more than the address space.
                slots.pinned = slots.pinned.wrapping_add(bytes);
                return Ok(slot);
            };
            slots.free.push_front(slot);
            let Slots { pinned, has_unpinned, .. } = *slots;
            drop(slots);
            Err(self.note(buffer_table::pin_error(&cause, bytes, pinned, has_unpinned)))
        };
        self.with_table(register).unwrap_or_else(|| {
            Err(Error::new(ErrorKind::WrongState, "the registrar is detached from its ring")
                .with_backend(NAME)
                .with_cure("make a new registrar and pool"))
        })
    }

    unsafe fn deregister(&self, segment: &Segment, &slot: &u16) -> Result<(), Error> {
        segment.check_retry()?;
        // A child shares the ring, and the slot is still the parent's.
        if !self.owner.is_current() {
            return Ok(());
        }
        let bytes = super::pages(NAME, self.owner, segment)?.len();
        let emptied = self.with_table(|table| table.empty(slot)).unwrap_or(Ok(()));
        emptied.map_err(|cause| self.note(error("cannot deregister a buffer", &cause)))?;
        let mut slots = self.slots();
        slots.free.push_back(slot);
        slots.pinned = slots.pinned.wrapping_sub(bytes);
        slots.has_unpinned = true;
        slots.settled = self.unpins_late.then(|| Instant::now() + UNPIN_DELAY);
        Ok(())
    }
}

impl Drop for IoUring {
    fn drop(&mut self) {
        if self.owns_table {
            self.detach();
        }
    }
}
