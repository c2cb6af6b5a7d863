//! The registrar that keeps memory resident.
#![allow(unsafe_code)]

use std::io;
use std::ops::Range;
use std::sync::{Mutex, MutexGuard, PoisonError};

use pinpool_core::registrar::Limits;
use pinpool_core::{Access, Allowances, Error, ErrorKind, Registrar, Segment};

use super::coverage::Coverage;
use super::unlock::unlock;
use crate::os::{self, PerProcess, Process, memlock};

/// Keeps ranges in RAM, so that touching them never waits for swap. Its key is `()`.
///
/// The kernel's locks do not nest, so all `Mlock`s of a process share a count for each page, and
/// unlock it with the last range that holds it. They cannot know of the program's own calls to
/// `mlock` or `mlockall`, and undo those on the pages that they unlock.
///
/// Registering faults the pages in and may allocate. Both directions call the OS and may block.
///
/// ```
/// use pinpool_core::{Access, Registrar, Source};
/// use pinpool_posix::{Mlock, Mmap};
///
/// let (source, mlock) = (Mmap::new(), Mlock::new());
/// let segment = source.acquire(4096, 1)?;
/// // SAFETY: each step is undone once, in reverse order.
/// unsafe {
///     mlock.register(&segment, Access::default())?;
///     mlock.deregister(&segment, &())?;
///     source.release(&segment)?;
/// }
/// # Ok::<(), pinpool_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Mlock {
    owner: Process,
    limits: Limits,
}

impl Default for Mlock {
    fn default() -> Self {
        Self::new()
    }
}

impl Mlock {
    /// Reads the process's limits from the OS. It does not allocate.
    pub fn new() -> Self {
        let mut limits = Limits::default();
        // All of them count against one number of mappings.
        limits.allowances = Allowances::named("mlock");
        limits.by_address = true;
        // Locking part of a mapping makes three of it. Half of the allowance stays the program's.
        limits.max_count = os::kernel::max_map_count() / 4;
        Self { owner: Process::current(), limits }
    }
}

impl Registrar for Mlock {
    type Key = ();

    fn name(&self) -> &'static str {
        "mlock"
    }

    fn limits(&self) -> Limits {
        memlock::bound(self.limits)
    }

    /// A lock moves with `mremap`, and `munlock` acts on whatever is at the address by then.
    fn pins_by_address(&self) -> bool {
        true
    }

    unsafe fn register(&self, segment: &Segment, _: Access) -> Result<(), Error> {
        let pages = super::pages("mlock", self.owner, segment)?;
        let locked = Locked::of_this_process();
        // Counted first, so that no one unlocks a shared page after the call below. That takes in
        // pages that are counted already, since they may have been mapped anew.
        locked.add(&pages);
        // SAFETY: it changes no byte. The sanitizers replace libc's wrapper.
        let outcome = unsafe { libc::syscall(libc::SYS_mlock, pages.start, pages.len()) };
        let Err(cause) = os::check(outcome) else { return Ok(()) };
        let is_bad_range = is_bad_range(&pages, &cause);
        let mut coverage = locked.lock();
        coverage.remove(&pages, unlock);
        Err(match cause.raw_os_error() {
            _ if is_bad_range => {
                Error::new(ErrorKind::InvalidArgument, "part of the range is not accessible")
                    .with_backend("mlock")
            }
            Some(code @ (libc::ENOMEM | libc::EAGAIN)) => {
                memlock::error("mlock", code, pages.len(), coverage.covered())
            }
            Some(libc::EPERM) if memlock::budget() == 0 => {
                memlock::error("mlock", libc::EPERM, pages.len(), coverage.covered())
            }
            _ => os::error("mlock", "cannot pin memory", &cause),
        })
    }

    unsafe fn deregister(&self, segment: &Segment, (): &()) -> Result<(), Error> {
        segment.check_retry()?;
        // A child inherits no locks.
        if !self.owner.is_current() {
            return Ok(());
        }
        let pages = super::pages("mlock", self.owner, segment)?;
        // Unlocked under the mutex, or it could undo a registration that has just been made.
        if Locked::of_this_process().lock().remove(&pages, unlock) {
            return Ok(());
        }
        Err(Error::new(ErrorKind::UnknownPointer, "the range is not locked").with_backend("mlock"))
    }
}

/// Whether `mlock` failed on a hole or on a page that cannot be read. It says `ENOMEM` for those
/// as it does for the limit. This may leave pages locked.
fn is_bad_range(pages: &Range<usize>, cause: &io::Error) -> bool {
    let (start, len) = (pages.start, pages.len());
    // SAFETY: neither call changes a byte. The first finds holes; the second meets the same limit
    // as `mlock`, but faults nothing in.
    cause.raw_os_error() == Some(libc::ENOMEM)
        && unsafe {
            libc::syscall(libc::SYS_msync, start, len, libc::MS_ASYNC) != 0
                || libc::syscall(libc::SYS_mlock2, start, len, libc::MLOCK_ONFAULT) == 0
        }
}

/// The ranges that one process has locked.
#[derive(Default)]
struct Locked {
    coverage: Mutex<Coverage>,
}

impl Locked {
    fn of_this_process() -> &'static Self {
        static CURRENT: PerProcess<Locked> = PerProcess::new();
        CURRENT.get_or_init(Self::default)
    }

    fn lock(&self) -> MutexGuard<'_, Coverage> {
        self.coverage.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Allocates and frees only outside the mutex.
    fn add(&self, pages: &Range<usize>) {
        let mut spare = Coverage::default();
        loop {
            let mut coverage = self.lock();
            coverage.grow_into(&mut spare);
            let Some(room) = coverage.room_needed() else { return coverage.add(pages) };
            drop(coverage);
            spare = Coverage::with_room(room);
        }
    }
}
