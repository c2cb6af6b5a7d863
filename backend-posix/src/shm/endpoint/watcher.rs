//! A descriptor that becomes readable when the bell rings, and the thread that makes it so.
#![allow(unsafe_code)]

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{AsFd, BorrowedFd, FromRawFd};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use pinpool_core::Error;
use pinpool_core::shm::protocol::{Bell, ForkGuard, Platform};

use super::wait::CoreEndpoint;
use crate::os::{self, Process};
use crate::shm::region::Attachment;
use crate::shm::sys::{self, Waking, os_error};

/// A thread that sleeps on a bell until it is told to stop.
#[derive(Debug)]
pub(super) struct Sleeper {
    thread: Option<JoinHandle<()>>,
    stop: Arc<AtomicBool>,
    bell: Bell,
    /// Keeps the bell mapped.
    attachment: Arc<Attachment>,
}

impl Sleeper {
    /// Runs `sleep_once` over and over on a new thread.
    pub(super) fn spawn(
        name: &str,
        attachment: Arc<Attachment>,
        bell: Bell,
        mut sleep_once: impl FnMut() + Send + 'static,
    ) -> Result<Self, Error> {
        let stop = Arc::new(AtomicBool::new(false));
        let stopped = stop.clone();
        let thread = thread::Builder::new().name(name.into()).spawn(move || {
            while !stopped.load(Acquire) {
                sleep_once();
            }
        });
        let thread = Some(thread.map_err(|cause| os_error("cannot start a thread", &cause))?);
        Ok(Self { thread, stop, bell, attachment })
    }

    /// Ends the thread, and gives what it panicked with, if it did.
    pub(super) fn stop(&mut self) -> thread::Result<()> {
        let Some(thread) = self.thread.take() else { return Ok(()) };
        if !self.attachment.fork_guard().is_current() {
            // The thread is the parent's.
            std::mem::forget(thread);
            return Ok(());
        }
        self.stop.store(true, Release);
        // A callback on that very thread may be dropping its owner.
        if thread.thread().id() == thread::current().id() {
            return Ok(());
        }
        // Waking changes no shared byte, so it is repeated in case the thread was not yet asleep.
        while !thread.is_finished() {
            sys::wake(self.bell.word());
            thread::sleep(Duration::from_micros(50));
        }
        thread.join()
    }
}

impl Drop for Sleeper {
    fn drop(&mut self) {
        let _ = self.stop();
    }
}

/// It has no descriptor and no thread until it is first started.
#[derive(Debug, Default)]
pub(super) struct Watcher {
    sleeper: Option<Sleeper>,
    /// The eventfd, and the process that made it.
    event: Option<(Arc<File>, Process)>,
}

fn eventfd() -> Result<File, Error> {
    // SAFETY: the call takes no pointer.
    let fd = unsafe { libc::eventfd(0, libc::EFD_CLOEXEC | libc::EFD_NONBLOCK) };
    os::check(fd).map_err(|cause| os_error("cannot make an eventfd", &cause))?;
    // SAFETY: the descriptor is new.
    Ok(unsafe { File::from_raw_fd(fd) })
}

impl Watcher {
    /// Starts the thread, unless it is running, and returns the descriptor.
    pub(super) fn start(&mut self, endpoint: &CoreEndpoint) -> Result<BorrowedFd<'_>, Error> {
        endpoint.require_usable()?;
        let (event, _) = match &mut self.event {
            Some(event) => event,
            none => none.insert((Arc::new(eventfd()?), Process::current())),
        };
        if self.sleeper.is_none() {
            let (event, bell) = (event.clone(), *endpoint.bell());
            let interval = endpoint.settings().probe_interval;
            let sleep_once = move || {
                let (word, value) = (bell.word(), bell.word().load(Acquire));
                // Clearing the mark makes the next ringing a new value, which this cannot sleep on.
                let is_due = if value & Bell::ASLEEP != 0 && value != Bell::ASLEEP {
                    word.compare_exchange(value, value & !Bell::ASLEEP, AcqRel, Relaxed).is_ok()
                } else {
                    sys::sleep(word, value, interval) == Waking::TimedOut
                };
                if is_due {
                    signal(&event);
                }
            };
            let attachment = endpoint.platform().clone();
            self.sleeper = Some(Sleeper::spawn("pinpool-watch", attachment, bell, sleep_once)?);
        }
        Ok((**event).as_fd())
    }

    pub(super) fn clear(&self) {
        if let Some((event, _)) = &self.event {
            let _ = (&**event).read(&mut [0; 8]);
        }
    }

    /// Stops the thread until the next `start`. Whoever waits is woken, and so arms again.
    pub(super) fn pause(&mut self) {
        self.sleeper = None;
        self.event.iter().for_each(|(event, _)| signal(event));
    }

    /// [`pause`](Self::pause)s for a move to another seat. A forked child gets its own descriptor.
    pub(super) fn reset(&mut self) {
        self.event.take_if(|(_, process)| !process.is_current());
        self.pause();
    }
}

fn signal(mut event: &File) {
    let _ = event.write(&1u64.to_ne_bytes());
}
