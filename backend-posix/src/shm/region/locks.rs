//! Locks on single bytes of a region's file, which the kernel drops when their holder dies.
//!
//! They belong to an open file description, so they work across PID namespaces and stay while the
//! holder is merely stopped. Fork, descriptor passing and mappings all share a description. So the
//! locks have one of their own, and an at-fork handler closes it in the child.
#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, IntoRawFd, RawFd};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};

use pinpool_core::Error;
use pinpool_core::shm::protocol::{Locks, PRESENCE_BYTE};

use crate::os::{self, Process};
use crate::shm::sys::os_error;

/// The descriptors that a forked child must close. A fork holds the lock, so it never falls between
/// the opening of one and its entry here.
struct Private {
    locked: AtomicBool,
    fds: UnsafeCell<Vec<RawFd>>,
}

// SAFETY: `locked` guards `fds`.
unsafe impl Sync for Private {}

static PRIVATE: Private = Private { locked: AtomicBool::new(false), fds: UnsafeCell::new(vec![]) };

extern "C" fn lock_private() {
    while PRIVATE.locked.swap(true, Ordering::Acquire) {
        std::thread::yield_now();
    }
}

extern "C" fn unlock_private() {
    PRIVATE.locked.store(false, Ordering::Release);
}

extern "C" fn close_private() {
    // SAFETY: the fork took the lock. The descriptors' owners leave them alone in a child.
    unsafe { (*PRIVATE.fds.get()).drain(..).for_each(|fd| _ = libc::close(fd)) };
    unlock_private();
}

fn with_private<T>(work: impl FnOnce(&mut Vec<RawFd>) -> T) -> T {
    extern "C" fn install() {
        // SAFETY: the handlers call only what a forked child may call.
        unsafe {
            libc::pthread_atfork(Some(lock_private), Some(unlock_private), Some(close_private))
        };
    }
    // Unlike `std::sync::Once`, this one survives a fork while it runs.
    static mut INSTALLED: libc::pthread_once_t = libc::PTHREAD_ONCE_INIT;
    // SAFETY: only `pthread_once` touches the flag.
    unsafe { libc::pthread_once(&raw mut INSTALLED, install) };
    lock_private();
    // SAFETY: the lock is held.
    let result = work(unsafe { &mut *PRIVATE.fds.get() });
    unlock_private();
    result
}

/// The path that opens `file` anew. `/proc/self/fd` is empty once the main thread has exited.
pub(super) fn proc_path(file: &File) -> String {
    format!("/proc/thread-self/fd/{}", file.as_raw_fd())
}

/// Whether `path` still names `file`.
pub(super) fn is_at(file: &File, path: &Path) -> bool {
    matches!((file.metadata(), path.metadata()), (Ok(a), Ok(b)) if (a.dev(), a.ino()) == (b.dev(), b.ino()))
}

/// A description of a region's file that serves for locks alone.
#[derive(Debug)]
pub(in crate::shm) struct LockFile {
    fd: RawFd,
    process: Process,
}

impl LockFile {
    pub(super) fn new(file: &File) -> Result<Self, Error> {
        Self::open(file, true)
    }

    /// It can only ask who has a lock.
    pub(super) fn read_only(file: &File) -> Result<Self, Error> {
        Self::open(file, false)
    }

    fn open(file: &File, may_lock: bool) -> Result<Self, Error> {
        let path = proc_path(file);
        let opened = with_private(|fds| {
            let fd = File::options().read(true).write(may_lock).open(&path)?.into_raw_fd();
            fds.push(fd);
            Ok(fd)
        });
        opened.map(|fd| Self { fd, process: Process::current() }).map_err(|cause| {
            os_error("cannot open the region again for its locks", &cause)
                .with_detail(path)
                .with_cure("mount /proc, and let this user write the file")
        })
    }

    /// Says that this process has the region open. It fails while the file is being removed.
    pub(super) fn arrive(&self) -> Result<bool, Error> {
        self.set(PRESENCE_BYTE, libc::F_RDLCK)
    }

    /// Whether another process has the region open.
    pub(super) fn is_open_elsewhere(&self) -> bool {
        self.is_locked(PRESENCE_BYTE)
    }

    /// Leaves, and if no one is left keeps newcomers out. Of two who leave at once one is last,
    /// since each lets go before it tries.
    pub(super) fn depart_last(&self) -> bool {
        self.unlock(PRESENCE_BYTE);
        self.try_lock(PRESENCE_BYTE).unwrap_or(false)
    }

    fn set(&self, byte: u32, kind: i32) -> Result<bool, Error> {
        match self.call(libc::F_OFD_SETLK, kind, byte, 1) {
            Ok(_) => Ok(true),
            Err(cause) if matches!(cause.raw_os_error(), Some(libc::EAGAIN | libc::EACCES)) => {
                Ok(false)
            }
            Err(cause) => Err(os_error("cannot lock a byte of the region's file", &cause)
                .with_cure("use a file system that has open-file-description locks")),
        }
    }

    fn call(&self, command: i32, kind: i32, start: u32, len: u32) -> io::Result<i32> {
        #[cfg(target_pointer_width = "64")]
        use libc::{SYS_fcntl, flock};
        #[cfg(target_pointer_width = "32")]
        use libc::{SYS_fcntl64 as SYS_fcntl, flock64 as flock};
        // SAFETY: zero is a valid `flock`, and the call touches nothing else.
        unsafe {
            let mut lock: flock = std::mem::zeroed();
            (lock.l_type, lock.l_start, lock.l_len) = (kind as _, start.into(), len.into());
            os::check(libc::syscall(SYS_fcntl, self.fd, command, &raw mut lock))?;
            Ok(lock.l_type.into())
        }
    }
}

impl Locks for LockFile {
    fn try_lock(&self, byte: u32) -> Result<bool, Error> {
        self.set(byte, libc::F_WRLCK)
    }

    fn unlock(&self, byte: u32) {
        let _ = self.set(byte, libc::F_UNLCK);
    }

    fn is_locked(&self, byte: u32) -> bool {
        !matches!(self.call(libc::F_OFD_GETLK, libc::F_WRLCK, byte, 1), Ok(libc::F_UNLCK))
    }
}

impl Drop for LockFile {
    fn drop(&mut self) {
        if !self.process.is_current() {
            return;
        }
        // Closing is not enough while a child that is about to exec shares the description.
        let _ = self.call(libc::F_OFD_SETLK, libc::F_UNLCK, 0, 0);
        with_private(|fds| {
            fds.retain(|&fd| fd != self.fd);
            // SAFETY: the descriptor is ours.
            unsafe { libc::close(self.fd) };
        });
    }
}
