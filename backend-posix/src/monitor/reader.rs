//! The thread that reads unmap events, and how other threads wait for it.
//!
//! Whoever unmaps watched memory is stopped until this thread has read the event, perhaps inside
//! `free` with the heap locked. So it never allocates, frees, logs or waits for a lock.
#![allow(unsafe_code)]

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

use super::NAME;
use super::uffd::{Event, Probe, Uffd, unsupported};
use crate::os;
use crate::os::maps::Mappings;

/// How long a hit waits for events in flight. Threads that unmap without a pause can keep some in
/// flight for ever, and then registering afresh is quicker.
const PATIENCE: Duration = Duration::from_micros(500);

pub(super) struct Watch {
    pub uffd: Uffd,
    pub mappings: Mappings,
    /// Odd from before events are read until they have been passed on.
    rounds: AtomicUsize,
    /// Counts the mappings that moved, and took their watch with them.
    moves: AtomicUsize,
    is_ready: AtomicBool,
    /// Whether a probe noticed the first event before it was read.
    probe_works: AtomicBool,
}

impl Watch {
    /// The kernel reports an unmapping only after the address is free again, so another thread may
    /// have mapped it by then. Hence this asks the kernel first, and the reader second.
    #[inline]
    pub(super) fn catch_up(&self) -> bool {
        let probe = self.uffd.probe();
        probe == Probe::Quiet && self.rounds.load(SeqCst).is_multiple_of(2) || self.wait(probe)
    }

    #[cold]
    fn wait(&self, mut probe: Probe) -> bool {
        let began = Instant::now();
        while probe != Probe::Quiet {
            if probe == Probe::Broken || began.elapsed() > PATIENCE {
                return false;
            }
            thread::yield_now();
            probe = self.uffd.probe();
        }
        let round = self.rounds.load(SeqCst);
        while !round.is_multiple_of(2) && self.rounds.load(Acquire) == round {
            if began.elapsed() > PATIENCE {
                return false;
            }
            thread::yield_now();
        }
        true
    }

    fn run(&self, stop: RawFd, notifier: &Notifier) {
        self.is_ready.store(true, Release);
        let mut events = [Event::default(); 32];
        loop {
            let readable = |fd| libc::pollfd { fd, events: libc::POLLIN, revents: 0 };
            let mut polled = [self.uffd.as_raw_fd(), stop].map(readable);
            // SAFETY: the array has two members.
            unsafe { libc::poll(polled.as_mut_ptr(), 2, -1) };
            if polled[0].revents & libc::POLLIN != 0 {
                if self.rounds.fetch_add(1, SeqCst) == 0 {
                    self.probe_works.fetch_or(self.uffd.probe() == Probe::InFlight, Release);
                }
                for event in self.uffd.read(&mut events) {
                    self.moves.fetch_add(event.is_move().into(), Relaxed);
                    if let Some((addr, len)) = event.range() {
                        notifier.invalidate(ptr::without_provenance(addr), len);
                    }
                }
                self.rounds.fetch_add(1, Release);
            } else if polled.iter().any(|fd| fd.revents != 0) {
                return;
            }
        }
    }

    /// Unmaps a watched page, to see that this kernel reports it and that the probe notices.
    fn try_out(&self) -> Result<(), Error> {
        let (len, flags) = (os::page_size(), libc::MAP_PRIVATE | libc::MAP_ANON);
        // SAFETY: a new mapping.
        let page = unsafe { libc::mmap(ptr::null_mut(), len, libc::PROT_WRITE, flags, -1, 0) };
        if page == libc::MAP_FAILED {
            return Err(os::last_error(NAME, "cannot map a page"));
        }
        let is_watched = self.uffd.register(page.addr()..page.addr() + len);
        // SAFETY: the mapping is this function's.
        unsafe { libc::munmap(page, len) };
        if !is_watched {
            return Err(unsupported("the kernel cannot watch memory in write-protect mode"));
        }
        if !self.probe_works.load(Acquire) || self.uffd.probe() != Probe::Quiet {
            return Err(unsupported("the kernel does not say when an event is in flight"));
        }
        Ok(())
    }

    /// Closing the descriptor is not enough: a forked child may hold it open, and the next
    /// unmapping would then wait for a reader for ever.
    fn unwatch_all(&self) -> std::io::Result<()> {
        loop {
            let moves = self.moves.load(Relaxed);
            self.mappings.each_from(0, |mapping| {
                self.uffd.unregister(mapping.start..mapping.end);
                true
            })?;
            while !self.catch_up() && self.uffd.probe() != Probe::Broken {}
            if self.moves.load(Relaxed) == moves {
                return Ok(());
            }
        }
    }
}

/// Owns the thread and the descriptors, and ends them when dropped.
pub(super) struct Reader {
    watch: Arc<Watch>,
    /// What stops the thread, and the thread.
    thread: Option<(PipeWriter, JoinHandle<()>)>,
}

impl Reader {
    pub(super) fn start(notifier: &'static Notifier) -> Result<Self, Error> {
        let watch = Arc::new(Watch {
            uffd: Uffd::open()?,
            mappings: Mappings::open().map_err(|e| os::error(NAME, "cannot list mappings", &e))?,
            rounds: AtomicUsize::new(0),
            moves: AtomicUsize::new(0),
            is_ready: AtomicBool::new(false),
            probe_works: AtomicBool::new(false),
        });
        let (stopped, stop) =
            std::io::pipe().map_err(|e| os::error(NAME, "cannot make a pipe", &e))?;
        let theirs = Arc::clone(&watch);
        let run = move || theirs.run(stopped.as_raw_fd(), notifier);
        let thread =
            without_signals(|| thread::Builder::new().name("pinpool-monitor".into()).spawn(run))
                .map_err(|e| os::error(NAME, "cannot start its thread", &e))?;
        // A new thread allocates, which it must have finished before anything is watched.
        while !watch.is_ready.load(Acquire) {
            thread::yield_now();
        }
        let reader = Self { watch, thread: Some((stop, thread)) };
        reader.watch.try_out()?;
        Ok(reader)
    }

    pub(super) fn watch(&self) -> &Watch {
        &self.watch
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        let Some((mut stop, thread)) = self.thread.take() else { return };
        if let Err(error) = self.watch.unwatch_all() {
            event!(warn, "userfaultfd: mappings are still watched, so its thread stays: {error}");
            return std::mem::forget(stop);
        }
        // Written, since a forked child may hold this end open too.
        if stop.write_all(&[0]).is_ok() {
            let _ = thread.join();
        }
    }
}

/// A thread made in `spawn` takes no signal, whose handler might unmap and so wait for itself.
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
