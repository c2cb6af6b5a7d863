//! The thread that reads unmap events, and how other threads wait for it.
//!
//! Whoever unmaps watched memory is stopped until this thread has read the event, perhaps inside
//! `free` with the heap locked. So it never allocates, frees, logs or blocks on a lock.

use std::io::{PipeWriter, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, RawFd};
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use pinpool_core::Error;
use pinpool_core::cache::Notifier;

use super::trial;
use super::uffd::{Change, Event, NAME, Probe, unsupported};
use super::watcher::Watcher;
use crate::os;

/// How long a hit waits for events in flight. Threads that unmap without a pause can keep some in
/// flight for ever, and then registering afresh is quicker.
const MOST_WAIT: Duration = Duration::from_micros(500);
/// How long it waits for the reader to pass on events that it has read. That needs only a turn on a
/// processor, and giving up sooner would make a busy machine lose a hit after most unmappings.
const MOST_WAIT_FOR_READER: Duration = Duration::from_secs(1);

/// The most events that one read takes.
const BATCH: usize = 32;
/// How many changes may wait to be charged to the budget, while a miss holds the watcher's lock.
const BACKLOG: usize = 2 * BATCH;

/// What the reader's thread shares with the caches.
pub(super) struct Shared {
    watcher: Watcher,
    /// Odd while there may be changes that the notifier has not been told of.
    rounds: AtomicUsize,
    /// Counts the mappings that moved, and took their watch with them.
    moves: AtomicUsize,
    is_ready: AtomicBool,
    /// Whether a probe noticed the first event before it was read.
    probe_works: AtomicBool,
}

impl Shared {
    pub(super) fn watcher(&self) -> &Watcher {
        &self.watcher
    }

    /// The kernel reports an unmapping only after the address is free again, so another thread may
    /// have mapped it by then. Hence this asks the kernel first, and the reader second.
    #[inline]
    pub(super) fn catch_up(&self) -> bool {
        let probe = self.watcher.uffd().probe();
        probe == Probe::Quiet && self.rounds.load(SeqCst).is_multiple_of(2) || self.wait(probe)
    }

    #[cold]
    fn wait(&self, mut probe: Probe) -> bool {
        let began = Instant::now();
        while probe != Probe::Quiet {
            if probe == Probe::Broken || began.elapsed() > MOST_WAIT {
                return false;
            }
            thread::yield_now();
            probe = self.watcher.uffd().probe();
        }
        let round = self.rounds.load(SeqCst);
        while !round.is_multiple_of(2) && self.rounds.load(Acquire) == round {
            match began.elapsed() {
                waited if waited > MOST_WAIT_FOR_READER => return false,
                // Yielding does not make way for a thread of lower priority.
                waited if waited > MOST_WAIT => thread::sleep(MOST_WAIT / 10),
                _ => thread::yield_now(),
            }
        }
        true
    }

    /// Runs `work` while hits wait.
    fn holding_hits(&self, work: impl FnOnce()) {
        self.rounds.fetch_add(1, SeqCst);
        work();
        self.rounds.fetch_add(1, Release);
    }

    fn run(&self, stop: RawFd) {
        let (uffd, mut events) = (self.watcher.uffd(), [Event::default(); BATCH]);
        let mut backlog = Vec::with_capacity(BACKLOG);
        self.is_ready.store(true, Release);
        while wait_for_event(uffd.as_raw_fd(), stop) {
            if self.rounds.load(Relaxed) == 0 {
                self.probe_works.store(uffd.probe() == Probe::InFlight, Release);
            }
            self.holding_hits(|| {
                self.watcher.follow_heap();
                for change in uffd.read(&mut events).iter().filter_map(Event::change) {
                    self.moves.fetch_add(matches!(change, Change::Moved(..)).into(), Relaxed);
                    let range = change.range();
                    let start = ptr::without_provenance(range.start);
                    self.watcher.notifier().invalidate(start, range.len());
                    if !matches!(change, Change::Discarded(_)) {
                        backlog.push(change);
                    }
                }
            });
            // A backlog that cannot be charged in time is dropped, and the next recount finds its cost.
            let is_full = backlog.len() + BATCH > BACKLOG;
            let timeout = Duration::from_millis(if is_full { 100 } else { 0 });
            let charge = || self.watcher.charge(&backlog, timeout, |work| self.holding_hits(work));
            if !backlog.is_empty() && (charge() || is_full) {
                backlog.clear();
            }
        }
    }

    /// Checks that this kernel reports an unmapping, and that the probe notices it.
    fn try_out(&self) -> Result<(), Error> {
        trial::unmap_a_watched_page(self.watcher.uffd())?;
        if !self.probe_works.load(Acquire) || self.watcher.uffd().probe() != Probe::Quiet {
            return Err(unsupported("the kernel does not say when an event is in flight"));
        }
        trial::check_pinned_pages_stay()
    }

    /// Closing the descriptor is not enough: a forked child may hold it open, and the next
    /// unmapping would then wait for a reader for ever.
    fn unwatch_all(&self) -> std::io::Result<()> {
        loop {
            let moves = self.moves.load(Relaxed);
            self.watcher.unwatch_all()?;
            while !self.catch_up() && self.watcher.uffd().probe() != Probe::Broken {}
            if self.moves.load(Relaxed) == moves {
                return Ok(());
            }
        }
    }
}

/// Owns the thread and the descriptors, and ends them when dropped.
pub(super) struct Reader {
    shared: Arc<Shared>,
    /// What stops the thread, and the thread.
    thread: Option<(PipeWriter, JoinHandle<()>)>,
}

impl Reader {
    pub(super) fn start(notifier: &'static Notifier) -> Result<Self, Error> {
        let shared = Arc::new(Shared {
            watcher: Watcher::open(notifier)?,
            rounds: AtomicUsize::new(0),
            moves: AtomicUsize::new(0),
            is_ready: AtomicBool::new(false),
            probe_works: AtomicBool::new(false),
        });
        let (stopped, stop) =
            std::io::pipe().map_err(|e| os::error(NAME, "cannot make a pipe", &e))?;
        let theirs = Arc::clone(&shared);
        let run = move || theirs.run(stopped.as_raw_fd());
        let thread =
            without_signals(|| thread::Builder::new().name("pinpool-monitor".into()).spawn(run))
                .map_err(|e| os::error(NAME, "cannot start its thread", &e))?;
        // A new thread allocates, which it must have finished before anything is watched.
        while !shared.is_ready.load(Acquire) {
            thread::yield_now();
        }
        let reader = Self { shared, thread: Some((stop, thread)) };
        reader.shared.try_out()?;
        Ok(reader)
    }

    pub(super) fn shared(&self) -> &Shared {
        &self.shared
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        let Some((mut stop, thread)) = self.thread.take() else { return };
        if let Err(error) = self.shared.unwatch_all() {
            event!(warn, "userfaultfd: mappings are still watched, so its thread stays: {error}");
            return std::mem::forget(stop);
        }
        // Closing the pipe would not do, since a forked child may hold this end open too.
        if stop.write_all(&[0]).is_ok() {
            let _ = thread.join();
        }
    }
}

/// Sleeps until there is an event, or says no once `stop` is readable and no event is left.
#[allow(unsafe_code)]
fn wait_for_event(uffd: RawFd, stop: RawFd) -> bool {
    loop {
        let mut polled =
            [uffd, stop].map(|fd| libc::pollfd { fd, events: libc::POLLIN, revents: 0 });
        // SAFETY: the array has two members.
        unsafe { libc::poll(polled.as_mut_ptr(), 2, -1) };
        if polled.iter().any(|fd| fd.revents != 0) {
            return polled[0].revents & libc::POLLIN != 0;
        }
    }
}

/// Blocks all signals in a thread made in `spawn`. A handler that unmapped memory on the reader's
/// thread would wait for that thread.
#[allow(unsafe_code)]
fn without_signals<T>(spawn: impl FnOnce() -> T) -> T {
    let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: each set is written before it is read.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
        let result = spawn();
        libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), ptr::null_mut());
        result
    }
}
