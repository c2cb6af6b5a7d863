//! The system calls on a ring's table of fixed buffers.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::ptr;

use crate::os;

const UNREGISTER_BUFFERS: u32 = 1;
const REGISTER_BUFFERS2: u32 = 15;
const REGISTER_BUFFERS_UPDATE: u32 = 16;

pub(super) const EMPTY: libc::iovec = libc::iovec { iov_base: ptr::null_mut(), iov_len: 0 };

/// `struct io_uring_rsrc_register`
#[repr(C)]
#[derive(Default)]
struct Register {
    nr: u32,
    flags: u32,
    resv2: u64,
    data: u64,
    tags: u64,
}

/// `struct io_uring_rsrc_update2`
#[repr(C)]
#[derive(Default)]
struct Update {
    offset: u32,
    resv: u32,
    data: u64,
    tags: u64,
    nr: u32,
    resv2: u32,
}

/// A descriptor of our own for the caller's ring.
#[derive(Debug)]
pub(super) struct Table(OwnedFd);

impl Table {
    pub(super) fn of(ring: RawFd) -> io::Result<Self> {
        // SAFETY: duplicating has no effect on the original.
        let fd = unsafe { libc::fcntl(ring, libc::F_DUPFD_CLOEXEC, 3) };
        // SAFETY: the new descriptor has no other owner.
        os::check(fd).map(|()| Self(unsafe { OwnedFd::from_raw_fd(fd) }))
    }

    /// Gives the ring a table of empty slots. The flag for that needs Linux 5.19; this, only 5.13.
    pub(super) fn create(&self, slots: usize) -> io::Result<()> {
        let empty = vec![EMPTY; slots];
        let data = empty.as_ptr().expose_provenance() as u64;
        self.call(REGISTER_BUFFERS2, &Register { nr: slots as u32, data, ..Register::default() })
    }

    /// Pins `buffer` in `slot`, and lets go of what was there.
    pub(super) fn set(&self, slot: u16, buffer: libc::iovec) -> io::Result<()> {
        let data = (&raw const buffer).expose_provenance() as u64;
        let update = Update { offset: slot.into(), data, nr: 1, ..Update::default() };
        self.call(REGISTER_BUFFERS_UPDATE, &update)
    }

    pub(super) fn destroy(&self) -> io::Result<()> {
        self.call(UNREGISTER_BUFFERS, &())
    }

    fn call<T>(&self, opcode: u32, argument: &T) -> io::Result<()> {
        let (fd, size) = (self.0.as_raw_fd(), size_of::<T>());
        let argument = if size == 0 { ptr::null() } else { ptr::from_ref(argument) };
        loop {
            // SAFETY: the kernel only reads the argument, which has the opcode's layout.
            let outcome =
                unsafe { libc::syscall(libc::SYS_io_uring_register, fd, opcode, argument, size) };
            match os::check(outcome) {
                Err(cause) if cause.kind() == io::ErrorKind::Interrupted => {}
                outcome => return outcome,
            }
        }
    }
}
