//! Tells registration caches when mappings go away, through userfaultfd, with nothing patched.
//!
//! A mapping belongs to one userfaultfd at a time, so all the caches of a process share one
//! descriptor and one thread. Both exist only while a cache uses them.
#![allow(unsafe_code)]

mod reader;
mod uffd;

use std::ptr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicUsize};
use std::sync::{Mutex, MutexGuard, PoisonError};

use pinpool_core::cache::{Monitor, Notifier};
use pinpool_core::{Error, ErrorKind};

use crate::os::{self, Process};
use os::maps::{Backing, Mapping};
use reader::{Reader, Watch};

const NAME: &str = "userfaultfd";

static NOTIFIER: Notifier = Notifier::new();

/// The monitor for Linux 5.15 and later. It needs no privilege.
///
/// It sees `munmap`, `mremap`, fixed mappings, `brk`, and the `madvise` calls that discard pages,
/// however they are made. It watches the whole mapping around a cached range, and each such call on
/// that mapping then waits for the monitor's thread. Each hit makes one system call, to ask whether
/// an event is on its way.
///
/// The kernel does not report `MADV_GUARD_INSTALL`, `shmat` with `SHM_REMAP`, or pages lost to a
/// hardware error. Call [`invalidate`](pinpool_core::cache::Cache::invalidate) before the first two.
///
/// ```
/// use pinpool_core::{Access, cache::Cache};
/// use pinpool_posix::monitor::Userfaultfd;
///
/// # let nic = pinpool_core::testing::MockRegistrar::new("nic");
/// let cache = Cache::builder(nic).monitor(Userfaultfd::private()).build()?;
/// let message = vec![7_u8; 1 << 20];
/// for _ in 0..2 {
///     let guard = cache.acquire(&message, Access::default())?;
/// }
/// assert!(cache.stats().hits == 1 || cache.monitor_error().is_some());
/// # Ok::<(), pinpool_core::Error>(())
/// ```
#[derive(Debug)]
pub struct Userfaultfd {
    takes_shared: bool,
}

impl Userfaultfd {
    /// Watches private anonymous memory: the heap, stacks and anonymous mappings.
    pub const fn private() -> &'static Self {
        &Self { takes_shared: false }
    }

    /// Also watches mappings of memfd, tmpfs and hugetlbfs files, and shared anonymous ones. Only
    /// mappings made with `MAP_SHARED` count, and never those of files on disk.
    ///
    /// # Safety
    ///
    /// The kernel does not report what happens to the file. So before any process truncates it,
    /// punches a hole in it, or discards its pages through another mapping, the range is
    /// invalidated.
    pub const unsafe fn private_and_shared() -> &'static Self {
        &Self { takes_shared: true }
    }

    fn may_keep(&self, mapping: &Mapping) -> bool {
        // `shmdt` sends no event.
        let is_shared = mapping.is_shared && mapping.backing != Backing::SystemV;
        mapping.is_private_anonymous() || is_shared && self.takes_shared
    }
}

/// A word for [`CacheBuilder::process_word`](pinpool_core::cache::CacheBuilder::process_word). It
/// lies in a page that the kernel wipes on fork. Where that is not possible, the first call installs
/// an at-fork handler that changes it.
pub fn process_word() -> &'static AtomicUsize {
    let words = os::process::Words::get();
    // SAFETY: only caches read it.
    unsafe { words.private() }
}

/// One process's use of the monitor. A forked child makes its own, since the parent's has no thread
/// there and its lock may be held.
struct Users {
    process: Process,
    /// The reader, and the number of caches that use it.
    reader: Mutex<Option<(Reader, usize)>>,
    /// The reader's, for as long as it has users.
    watch: AtomicPtr<Watch>,
}

static USERS: AtomicPtr<Users> = AtomicPtr::new(ptr::null_mut());

impl Users {
    fn of_this_process() -> &'static Self {
        loop {
            let known = USERS.load(Acquire);
            // SAFETY: what is published is never freed.
            if let Some(users) = unsafe { known.as_ref() }.filter(|u| u.process.is_current()) {
                return users;
            }
            let (reader, watch) = Default::default();
            let new = Box::into_raw(Box::new(Self { process: Process::current(), reader, watch }));
            if USERS.compare_exchange(known, new, AcqRel, Relaxed).is_err() {
                // SAFETY: no one else has seen it.
                drop(unsafe { Box::from_raw(new) });
            }
        }
    }

    fn lock(&self) -> MutexGuard<'_, Option<(Reader, usize)>> {
        self.reader.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// # Safety
    ///
    /// The caller is a user in this process for as long as it uses the result.
    #[inline]
    unsafe fn watch<'a>() -> &'a Watch {
        // SAFETY: `start` published both, and they stay while there is a user.
        unsafe { &*(*USERS.load(Acquire)).watch.load(Acquire) }
    }
}

// SAFETY: `watch` says yes only for mappings whose every change the kernel reports, and
// `Watch::catch_up` waits until the reader has passed those on.
unsafe impl Monitor for Userfaultfd {
    fn notifier(&self) -> &Notifier {
        &NOTIFIER
    }

    fn page_size(&self) -> usize {
        os::page_size()
    }

    fn process_word(&self) -> Option<&AtomicUsize> {
        Some(process_word())
    }

    fn start(&self) -> Result<(), Error> {
        let users = Users::of_this_process();
        match &mut *users.lock() {
            Some((_, count)) => *count += 1,
            none => {
                let (reader, _) = none.insert((Reader::start(&NOTIFIER)?, 1));
                users.watch.store(ptr::from_ref(reader.watch()).cast_mut(), Release);
            }
        }
        Ok(())
    }

    unsafe fn stop(&self) {
        let mut reader = Users::of_this_process().lock();
        match &mut *reader {
            Some((_, count @ 2..)) => *count -= 1,
            last => *last = None,
        }
    }

    unsafe fn watch(&self, addr: usize, len: usize) -> Result<bool, Error> {
        // SAFETY: the caller's promise.
        let watch = unsafe { Users::watch() };
        let page = os::page_size();
        let (mut next, end) = (addr & !(page - 1), addr.saturating_add(len));
        let mut is_watched = true;
        let listed = watch.mappings.each_from(next, |mapping| {
            if mapping.start > next {
                return false;
            }
            // Watching a part would split the mapping, which uses up `vm.max_map_count` and makes
            // `mremap` of the whole fail. But its other parts may have changed since it was listed.
            let part = next..mapping.end.min(end.checked_next_multiple_of(page).unwrap_or(end));
            is_watched = is_watched
                && self.may_keep(&mapping)
                && (watch.uffd.register(mapping.start..mapping.end) || watch.uffd.register(part));
            next = mapping.end;
            next < end
        });
        match listed {
            Ok(()) if next < end => {
                let error = Error::new(ErrorKind::InvalidArgument, "the range is not all mapped");
                Err(error.with_backend(NAME).with_request(len))
            }
            Ok(()) => Ok(is_watched),
            Err(_) => Ok(false),
        }
    }

    #[inline]
    unsafe fn catch_up(&self) -> bool {
        // SAFETY: the caller's promise.
        unsafe { Users::watch() }.catch_up()
    }
}
