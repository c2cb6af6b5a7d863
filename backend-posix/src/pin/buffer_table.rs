//! The system calls on a ring's table of fixed buffers, and what their failures mean.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::{io, ptr};

use pinpool_core::{Error, ErrorKind, Segment};

use crate::os::{self, PerProcess, Process, memlock};

pub(crate) const NAME: &str = "io_uring";
pub(crate) const DEFAULT_SLOTS: usize = 1024;
pub(crate) const MAX_LEN: usize = 1 << 30;
const MAX_SLOTS: usize = 1 << 14;

const UNREGISTER_BUFFERS: u32 = 1;
const REGISTER_BUFFERS2: u32 = 15;
const REGISTER_BUFFERS_UPDATE: u32 = 16;
const REGISTER_CLONE_BUFFERS: u32 = 30;
const DST_REPLACE: u32 = 2;

const EMPTY: libc::iovec = libc::iovec { iov_base: ptr::null_mut(), iov_len: 0 };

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

/// `struct io_uring_clone_buffers`. With the rest zero, it stands for the whole table.
#[repr(C)]
struct CloneBuffers {
    src_fd: RawFd,
    flags: u32,
    rest: [u32; 6],
}

/// A descriptor of our own for the caller's ring.
pub(crate) fn duplicate(ring: RawFd) -> io::Result<OwnedFd> {
    // SAFETY: duplicating has no effect on the original.
    let fd = unsafe { libc::fcntl(ring, libc::F_DUPFD_CLOEXEC, 3) };
    // SAFETY: the new descriptor has no other owner.
    os::check(fd).map(|()| unsafe { OwnedFd::from_raw_fd(fd) })
}

/// The smallest ring, which serves only to hold a table. Any thread may call on it.
pub(crate) fn new_ring() -> io::Result<OwnedFd> {
    let mut params = [0u64; 15];
    // SAFETY: the array has the size and alignment of `struct io_uring_params`.
    let fd = unsafe { libc::syscall(libc::SYS_io_uring_setup, 1, params.as_mut_ptr()) };
    // SAFETY: the new descriptor has no other owner.
    os::check(fd).map(|()| unsafe { OwnedFd::from_raw_fd(fd as RawFd) })
}

/// Before Linux 6.13 a ring lets go of buffers in order. So one pending request on a fixed buffer
/// or file keeps all that is deregistered after it pinned, and blocks the removal of the table.
pub(crate) fn frees_in_order() -> bool {
    os::kernel::version().is_some_and(|version| version < (6, 13))
}

/// The sizes of the empty tables that could not be removed, by the identity of their rings.
fn tables_left() -> MutexGuard<'static, BTreeMap<u64, usize>> {
    static LEFT: PerProcess<Mutex<BTreeMap<u64, usize>>> = PerProcess::new();
    LEFT.get_or_init(Mutex::default).lock().unwrap_or_else(PoisonError::into_inner)
}

/// The table of the ring with this descriptor.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Table<'a>(pub(crate) BorrowedFd<'a>);

impl Table<'_> {
    /// The ring's inode number, which all of its descriptors share.
    pub(crate) fn identity(self) -> io::Result<u64> {
        // SAFETY: `stat64` is plain integers.
        let mut status: libc::stat64 = unsafe { std::mem::zeroed() };
        // SAFETY: the kernel writes one `stat64`.
        os::check(unsafe { libc::fstat64(self.0.as_raw_fd(), &mut status) })?;
        Ok(status.st_ino)
    }

    /// Gives the ring a table of empty slots, or takes over the one that `remove` had to leave.
    /// `if_taken` is the cure for a ring that has another.
    pub(crate) fn create(self, slots: usize, if_taken: &'static str) -> Result<(), Error> {
        // The flag for empty slots needs Linux 5.19; this, only 5.13.
        let empty = vec![EMPTY; slots];
        let data = empty.as_ptr().expose_provenance() as u64;
        let register = Register { nr: slots as u32, data, ..Register::default() };
        let Err(cause) = self.call(REGISTER_BUFFERS2, &register, size_of::<Register>()) else {
            return Ok(());
        };
        let (kind, why, cure) = match cause.raw_os_error() {
            Some(libc::EBUSY) if self.adopt(slots) => return Ok(()),
            Some(libc::EBUSY) => {
                (ErrorKind::AlreadyExists, "the ring has a buffer table already", if_taken)
            }
            Some(libc::EINVAL) => {
                (ErrorKind::Unsupported, "buffers cannot be updated", "use Linux 5.13 or later")
            }
            _ => return Err(error("cannot set up the buffer table", &cause)),
        };
        Err(Error::new(kind, why).with_backend(NAME).with_cure(cure))
    }

    fn adopt(self, slots: usize) -> bool {
        // Before that all rings have one inode, so this table could be anyone's.
        if os::kernel::version().is_some_and(|version| version < (5, 16)) {
            return false;
        }
        let mut left = tables_left();
        self.identity().is_ok_and(|ring| {
            left.get(&ring).is_some_and(|&size| size >= slots) && left.remove(&ring).is_some()
        })
    }

    /// Pins the addresses in `slot`, and lets go of what was there.
    pub(crate) fn fill(self, slot: u16, range: Range<usize>) -> io::Result<()> {
        let iov_base = ptr::with_exposed_provenance_mut(range.start);
        self.update(slot.into(), &[libc::iovec { iov_base, iov_len: range.len() }])
    }

    pub(crate) fn empty(self, slot: u16) -> io::Result<()> {
        self.update(slot.into(), &[EMPTY])
    }

    pub(crate) fn empty_all(self, slots: Range<usize>) -> io::Result<()> {
        self.update(slots.start as u32, &vec![EMPTY; slots.len()])
    }

    fn update(self, offset: u32, buffers: &[libc::iovec]) -> io::Result<()> {
        let (data, nr) = (buffers.as_ptr().expose_provenance() as u64, buffers.len() as u32);
        let update = Update { offset, data, nr, ..Update::default() };
        self.call(REGISTER_BUFFERS_UPDATE, &update, size_of::<Update>())
    }

    /// Replaces the table with that of `source`. The two share their pins.
    pub(crate) fn clone_of(self, source: Table<'_>) -> io::Result<()> {
        self.clone_of_raw(source.0.as_raw_fd())
    }

    /// Whether the kernel has [`clone_of`](Self::clone_of). Only one that does looks at the source.
    pub(crate) fn can_clone(self) -> bool {
        self.clone_of_raw(-1).is_err_and(|cause| cause.raw_os_error() == Some(libc::EBADF))
    }

    fn clone_of_raw(self, src_fd: RawFd) -> io::Result<()> {
        let whole = CloneBuffers { src_fd, flags: DST_REPLACE, rest: [0; 6] };
        self.call(REGISTER_CLONE_BUFFERS, &whole, 1)
    }

    /// Undoes `create`. Where that could block for good, it empties the table and leaves it.
    pub(crate) fn remove(self, slots: usize) -> io::Result<()> {
        if !frees_in_order() || self.has_no_waiting_request() {
            return self.call(UNREGISTER_BUFFERS, &(), 0);
        }
        self.empty_all(0..slots)?;
        tables_left().insert(self.identity()?, slots);
        Ok(())
    }

    /// Whether no request waits for a socket, a pipe or the like. The others end by themselves.
    fn has_no_waiting_request(self) -> bool {
        let path = format!("/proc/thread-self/fdinfo/{}", self.0.as_raw_fd());
        std::fs::read_to_string(path).is_ok_and(|info| !info.contains("PollList:\n  op="))
    }

    fn call<T>(self, opcode: u32, argument: &T, count: usize) -> io::Result<()> {
        let fd = self.0.as_raw_fd();
        let argument = if count == 0 { ptr::null() } else { ptr::from_ref(argument) };
        loop {
            // SAFETY: the kernel only reads the argument, which has the opcode's layout.
            let outcome =
                unsafe { libc::syscall(libc::SYS_io_uring_register, fd, opcode, argument, count) };
            match os::check(outcome) {
                Err(cause) if cause.kind() == io::ErrorKind::Interrupted => {}
                outcome => return outcome,
            }
        }
    }
}

/// Refuses slots that no table can have.
pub(crate) fn check_slots(slots: &Range<usize>) -> Result<(), Error> {
    let invalid = |what| Error::new(ErrorKind::InvalidArgument, what).with_backend(NAME);
    if slots.is_empty() {
        return Err(invalid("it needs at least one slot"));
    }
    if slots.end > MAX_SLOTS {
        return Err(invalid("too many slots").with_count_limit("the most", MAX_SLOTS));
    }
    Ok(())
}

/// The addresses of `segment` and the bytes that pinning it takes, if a table of `owner` can.
pub(crate) fn admit(owner: Process, segment: &Segment) -> Result<(Range<usize>, usize), Error> {
    let bytes = super::pages(NAME, owner, segment)?.len();
    if segment.len() > MAX_LEN {
        return Err(Error::new(ErrorKind::TooLarge, "cannot register so large a buffer")
            .with_backend(NAME)
            .with_request(segment.len())
            .with_limit("the largest", MAX_LEN));
    }
    let start = segment.as_ptr().expose_provenance();
    Ok((start..start + segment.len(), bytes))
}

pub(crate) fn full(slots: usize) -> Error {
    Error::new(ErrorKind::Exhausted, "the ring's buffer table is full")
        .with_backend(NAME)
        .with_count_limit("the number of slots", slots)
        .with_usage(slots)
        .with_cure("give the registrar more slots, or use larger segments")
}

/// Why `bytes` could not be pinned beside `pinned`. `has_unpinned` says whether the caller has ever
/// emptied a slot.
pub(crate) fn pin_error(
    cause: &io::Error,
    bytes: usize,
    pinned: usize,
    has_unpinned: bool,
) -> Error {
    match cause.raw_os_error() {
        Some(libc::ENOMEM) => {
            let error = memlock::error(NAME, libc::ENOMEM, bytes, pinned);
            let should_fit =
                error.limit().is_some_and(|limit| pinned.saturating_add(bytes) as u64 <= limit);
            if !should_fit {
                return error;
            }
            if !(has_unpinned && frees_in_order()) {
                return error.with_cure(
                    "raise `ulimit -l`: a huge page counts whole, and other pinned memory and \
                     rings of this user count against it too",
                );
            }
            error.with_cure(
                "before Linux 6.13 a pending request on a fixed buffer or file keeps all that is \
                 deregistered after it pinned: complete or cancel it, or raise `ulimit -l`",
            )
        }
        Some(code @ (libc::EFAULT | libc::EOPNOTSUPP)) => {
            let why = "part of the range is unmapped, read-only or backed by a disk file";
            Error::new(ErrorKind::InvalidArgument, why).with_backend(NAME).with_os_code(code)
        }
        _ => error("cannot register a buffer", cause),
    }
}

pub(crate) fn error(what: &'static str, cause: &io::Error) -> Error {
    let (kind, why, cure) = match cause.raw_os_error() {
        Some(libc::EEXIST) => (
            ErrorKind::WrongThread,
            "the ring takes calls from one thread only",
            "call on the ring's thread; a `uring::RingGroup` lets any thread grow and trim the pool",
        ),
        Some(libc::EBADF | libc::EOPNOTSUPP) => {
            (ErrorKind::InvalidArgument, "the descriptor is not an open ring", "")
        }
        _ => return os::error(NAME, what, cause),
    };
    Error::new(kind, why).with_backend(NAME).with_cure(cure)
}
