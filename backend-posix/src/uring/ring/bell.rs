//! Wakes a ring's thread from any other, with a system call only if it sleeps.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, FromRawFd, RawFd};
use std::sync::Arc;
use std::task::Wake;

use crate::os;
use crate::uring::sync::atomic::AtomicU8;
use crate::uring::sync::atomic::Ordering::AcqRel;

const AWAKE: u8 = 0;
const ASLEEP: u8 = 1;
const RUNG: u8 = 2;

/// Every change of `state` is an `AcqRel` swap, so one that follows a ring sees what
/// was done before it.
#[derive(Debug)]
pub(super) struct Bell {
    state: AtomicU8,
    eventfd: File,
}

impl Bell {
    #[allow(unsafe_code)]
    pub(super) fn new() -> io::Result<Self> {
        // SAFETY: `eventfd` takes no pointer.
        let fd = unsafe { libc::eventfd(0, libc::EFD_CLOEXEC | libc::EFD_NONBLOCK) };
        os::check(fd)?;
        // SAFETY: the new descriptor has no other owner.
        Ok(Self { state: AtomicU8::new(AWAKE), eventfd: unsafe { File::from_raw_fd(fd) } })
    }

    /// What becomes readable when it is rung during a sleep.
    pub(super) fn fd(&self) -> RawFd {
        self.eventfd.as_raw_fd()
    }

    pub(super) fn ring(&self) {
        if self.state.swap(RUNG, AcqRel) == ASLEEP {
            // This fails only if the counter is full, and it is readable then.
            let _ = (&self.eventfd).write(&1u64.to_ne_bytes());
        }
    }

    /// Says whether the thread may sleep, which it may not if the bell has rung since `reset`.
    pub(super) fn begin_sleep(&self) -> bool {
        self.state.swap(ASLEEP, AcqRel) != RUNG
    }

    /// Forgets the rings so far. The thread looks at all of its work afterwards.
    pub(super) fn reset(&self) {
        self.state.swap(AWAKE, AcqRel);
    }

    /// Makes the descriptor unreadable again, and says whether it was readable.
    pub(super) fn drain(&self) -> bool {
        (&self.eventfd).read(&mut [0; 8]).is_ok()
    }
}

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        self.ring();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.ring();
    }
}

#[cfg(all(test, loom))]
mod loom_tests {
    use super::*;
    use crate::uring::sync::atomic::{AtomicBool, Ordering::Relaxed};

    #[test]
    fn loom_a_thread_never_sleeps_through_a_ring() {
        loom::model(|| {
            let (bell, work) = (Arc::new(Bell::new().unwrap()), Arc::new(AtomicBool::new(false)));
            let (theirs, their_work) = (bell.clone(), work.clone());
            let ringer = loom::thread::spawn(move || {
                their_work.store(true, Relaxed);
                theirs.ring();
            });
            bell.reset();
            let sleeps = !work.load(Relaxed) && bell.begin_sleep();
            ringer.join().unwrap();
            assert!(!sleeps || bell.drain());
        });
    }
}
