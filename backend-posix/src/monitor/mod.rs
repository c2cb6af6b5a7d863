//! Tells registration caches when mappings go away, through userfaultfd, with nothing patched.
//!
//! A mapping belongs to one userfaultfd at a time, so all the caches of a process share one
//! descriptor and one thread. Both exist only while a cache uses them.

mod budget;
mod heap;
mod reader;
mod trial;
mod uffd;
mod watcher;

use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicPtr, AtomicUsize};
use std::sync::{Mutex, MutexGuard, PoisonError};

use pinpool_core::Error;
use pinpool_core::cache::{self, Monitor, Notifier, Watched};

use crate::os::maps::{Backing, Mapping};
use crate::os::process::Words;
use crate::os::{self, PerProcess};
use reader::{Reader, Shared};

static NOTIFIER: Notifier = Notifier::new();

/// The monitor for Linux 5.19 and later. It needs no privilege.
///
/// It sees `munmap`, `mremap`, fixed mappings, `brk`, and the `madvise` calls that discard pages,
/// however they are made. It watches the whole mapping around a cached range, and each such call on
/// that mapping then waits for the monitor's thread. Each hit makes one system call, to ask whether
/// an event is on its way.
///
/// Watching can keep mappings from merging. That costs at most an eighth of `vm.max_map_count`, past
/// which caches register for the one use.
///
/// A discard is reported before its pages go, so no thread may discard a range while another is
/// acquiring it. A borrow rules that out, and a raw span's contract does.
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
    /// mappings made with `MAP_SHARED` count, and never System V segments or files on disk.
    ///
    /// # Safety
    ///
    /// The kernel does not report what happens to the file. So before any process truncates it,
    /// punches a hole in it, or discards its pages through another mapping, the range is
    /// invalidated.
    #[allow(unsafe_code)]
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
///
/// Writing it changes nothing else: a cache that is given this word reads a private one instead.
#[allow(unsafe_code)]
pub fn process_word() -> &'static AtomicUsize {
    static RESOLVE: fn(&'static AtomicUsize) -> &'static AtomicUsize = |word| {
        let words = Words::get();
        // SAFETY: a cache only reads the word, and never gives it out.
        if ptr::eq(word, words.public()) { unsafe { words.private() } } else { word }
    };
    // SAFETY: the private word changes in each forked child, and other words come back unchanged.
    unsafe { cache::set_process_word_resolver(&RESOLVE) };
    Words::get().public()
}

/// This process's reader, and the number of caches that use it.
fn users() -> MutexGuard<'static, Option<(Reader, usize)>> {
    static USERS: PerProcess<Mutex<Option<(Reader, usize)>>> = PerProcess::new();
    USERS.get_or_init(Mutex::default).lock().unwrap_or_else(PoisonError::into_inner)
}

/// Points into the reader for as long as that has users, so that a hit takes no lock.
static SHARED: AtomicPtr<Shared> = AtomicPtr::new(ptr::null_mut());

/// # Safety
///
/// The caller is a user in this process for as long as it uses the result.
#[inline]
#[allow(unsafe_code)]
unsafe fn shared<'a>() -> &'a Shared {
    // SAFETY: `start` published it, and only the last user's `stop` drops the reader.
    unsafe { &*SHARED.load(Acquire) }
}

// SAFETY: `watch` says yes only for mappings whose every change the kernel reports, the notifier is
// told of any that are unwatched, and `Shared::catch_up` waits until the reader has told it.
#[allow(unsafe_code)]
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
        match &mut *users() {
            Some((_, count)) => *count += 1,
            none => {
                let (reader, _) = none.insert((Reader::start(&NOTIFIER)?, 1));
                SHARED.store(ptr::from_ref(reader.shared()).cast_mut(), Release);
            }
        }
        Ok(())
    }

    unsafe fn stop(&self) {
        match &mut *users() {
            Some((_, count @ 2..)) => *count -= 1,
            last => *last = None,
        }
    }

    unsafe fn watch(&self, addr: usize, len: usize) -> Result<bool, Error> {
        // SAFETY: the caller is between `start` and `stop`.
        Ok(unsafe { self.try_watch(addr, len, false) }? == Watched::Yes)
    }

    unsafe fn try_watch(
        &self,
        addr: usize,
        len: usize,
        is_persistent: bool,
    ) -> Result<Watched, Error> {
        // SAFETY: the caller is between `start` and `stop`, and so is a user.
        unsafe { shared() }.watcher().watch(addr, len, is_persistent, |it| self.may_keep(it))
    }

    #[inline]
    unsafe fn catch_up(&self) -> bool {
        // SAFETY: the caller is between `start` and `stop`, and so is a user.
        unsafe { shared() }.catch_up()
    }
}
