//! The system calls behind sleeping and waking, and a quick test for a forked child.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering, fence};
use std::time::Duration;

use pinpool_core::Error;
use pinpool_core::shm::protocol::{self, Signals};

use crate::os::{self, Process};

const MEMBARRIER_GLOBAL_EXPEDITED: i32 = 1 << 1;
const MEMBARRIER_REGISTER_GLOBAL_EXPEDITED: i32 = 1 << 2;

#[cold]
pub(super) fn os_error(what: &'static str, cause: &std::io::Error) -> Error {
    os::error("shm", what, cause)
}

fn membarrier(command: i32) -> bool {
    // SAFETY: the call takes no pointer.
    unsafe { libc::syscall(libc::SYS_membarrier, command, 0, 0) == 0 }
}

/// Signs this process up for [`barrier`]s, where the kernel lets it.
pub(super) fn signals() -> Signals {
    let barrier =
        membarrier(MEMBARRIER_REGISTER_GLOBAL_EXPEDITED) && membarrier(MEMBARRIER_GLOBAL_EXPEDITED);
    Signals { wake, barrier }
}

/// Acts as a full fence on every running thread of every process that has signed up.
pub(super) fn barrier() {
    fence(Ordering::SeqCst);
    membarrier(MEMBARRIER_GLOBAL_EXPEDITED);
    fence(Ordering::SeqCst);
}

pub(super) fn wake(word: &AtomicU32) {
    // SAFETY: the word is valid.
    unsafe { libc::syscall(libc::SYS_futex, word.as_ptr(), libc::FUTEX_WAKE, i32::MAX) };
}

/// Why a sleep ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Waking {
    Woken,
    TimedOut,
    /// A handler ran. The kernel never restarts a timed wait after one, even with `SA_RESTART`.
    Signal,
}

/// Sleeps unless the word differs from `value`.
pub(super) fn sleep(word: &AtomicU32, value: u32, timeout: Duration) -> Waking {
    // This call takes two `long`s, whatever the C library's `time_t`.
    let time = [timeout.as_secs().min(1 << 30) as libc::c_long, timeout.subsec_nanos() as _];
    // SAFETY: both pointers are valid.
    let result = unsafe {
        libc::syscall(libc::SYS_futex, word.as_ptr(), libc::FUTEX_WAIT, value, time.as_ptr())
    };
    match (result < 0).then(|| std::io::Error::last_os_error().raw_os_error()).flatten() {
        Some(libc::ETIMEDOUT) => Waking::TimedOut,
        Some(libc::EINTR) => Waking::Signal,
        _ => Waking::Woken,
    }
}

/// The time at the kernel's last tick, which takes no system call.
pub(super) fn coarse_time() -> Duration {
    // SAFETY: zero is a valid time, and the call only writes it.
    let time = unsafe {
        let mut time: libc::timespec = std::mem::zeroed();
        libc::clock_gettime(libc::CLOCK_MONOTONIC_COARSE, &mut time);
        time
    };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

/// The NUMA node that this thread is running on.
pub(super) fn current_node() -> u32 {
    let mut node = 0u32;
    // SAFETY: the kernel writes one `unsigned`.
    unsafe { libc::syscall(libc::SYS_getcpu, 0usize, &raw mut node, 0usize) };
    node
}

/// The process that made something, for paths too hot for [`Process::is_current`].
#[derive(Clone, Copy, Debug)]
pub(super) struct ForkGuard {
    word: &'static AtomicUsize,
    value: usize,
    process: Process,
}

impl ForkGuard {
    pub(super) fn current() -> Self {
        static NEVER: AtomicUsize = AtomicUsize::new(0);
        let process = Process::current();
        match os::wiped_word() {
            Some(word) => Self { word, value: word.load(Ordering::Relaxed), process },
            None => Self { word: &NEVER, value: 1, process },
        }
    }
}

impl protocol::ForkGuard for ForkGuard {
    /// It may also be false in that process, on a kernel that wipes no pages at a fork.
    #[inline(always)]
    fn is_surely_current(&self) -> bool {
        self.word.load(Ordering::Relaxed) == self.value
    }

    #[inline]
    fn is_current(&self) -> bool {
        self.is_surely_current() || self.process.is_current()
    }
}

/// The bytes of memory and swap.
#[allow(clippy::unnecessary_cast, reason = "the fields are narrower on 32-bit targets")]
pub(super) fn total_memory() -> u64 {
    // SAFETY: zero is a valid `sysinfo`, and the call only writes it.
    let (result, info) = unsafe {
        let mut info: libc::sysinfo = std::mem::zeroed();
        (libc::sysinfo(&mut info), info)
    };
    let units = info.totalram as u64 + info.totalswap as u64;
    if result == 0 { units.saturating_mul(info.mem_unit.into()) } else { u64::MAX }
}
