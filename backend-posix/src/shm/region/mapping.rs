//! A region's file in this process's address space.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::ptr::{self, NonNull};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use pinpool_core::shm::protocol::SharedBytes;

use crate::os;

const READ_WRITE: i32 = libc::PROT_READ | libc::PROT_WRITE;
const ANONYMOUS: i32 = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;

/// A shared mapping, aligned to 2 MiB or more so that an aligned offset is an aligned address in
/// every process.
#[derive(Debug)]
pub(super) struct Mapping {
    bytes: SharedBytes,
    page: usize,
    is_detached: AtomicBool,
}

/// What is known of the file system of `file`, which after a failure is all zero.
pub(super) fn file_system_of(file: &File) -> libc::statfs64 {
    // SAFETY: zero is a valid `statfs64`, and the call only writes it.
    unsafe {
        let mut system: libc::statfs64 = std::mem::zeroed();
        libc::fstatfs64(file.as_raw_fd(), &mut system);
        system
    }
}

/// The size of the pages that back `file`.
pub(super) fn page_size_of(file: &File) -> usize {
    let system = file_system_of(file);
    let is_huge = system.f_type as u32 == libc::HUGETLBFS_MAGIC as u32;
    if is_huge { system.f_bsize as usize } else { os::page_size() }
}

impl Mapping {
    pub(super) fn new(file: &File, len: u64) -> io::Result<Self> {
        Self::with_protection(file, len, READ_WRITE)
    }

    /// A write to its bytes ends the process.
    pub(super) fn read_only(file: &File, len: u64) -> io::Result<Self> {
        Self::with_protection(file, len, libc::PROT_READ)
    }

    fn with_protection(file: &File, len: u64, protection: i32) -> io::Result<Self> {
        let page = page_size_of(file);
        let align = page.max(2 << 20);
        let too_large = || io::Error::from_raw_os_error(libc::ENOMEM);
        let len = usize::try_from(len).ok().and_then(|len| len.checked_next_multiple_of(page));
        let len = len.ok_or_else(too_large)?;
        let room = len.checked_add(align).ok_or_else(too_large)?;
        // SAFETY: every call concerns the range that the first one reserves.
        unsafe {
            let start = libc::mmap(ptr::null_mut(), room, libc::PROT_NONE, ANONYMOUS, -1, 0);
            if start == libc::MAP_FAILED {
                return Err(io::Error::last_os_error());
            }
            let skip = start.addr().wrapping_neg() % align;
            let (base, shared) = (start.byte_add(skip), libc::MAP_SHARED | libc::MAP_FIXED);
            let mapped = libc::mmap(base, len, protection, shared, file.as_raw_fd(), 0);
            if mapped == libc::MAP_FAILED {
                let cause = io::Error::last_os_error();
                libc::munmap(start, room);
                return Err(cause);
            }
            if skip > 0 {
                libc::munmap(start, skip);
            }
            libc::munmap(base.byte_add(len), align - skip);
            let bytes = SharedBytes::new(NonNull::new_unchecked(mapped.cast()), len);
            Ok(Self { bytes, page, is_detached: false.into() })
        }
    }

    pub(super) fn bytes(&self) -> SharedBytes {
        self.bytes
    }

    pub(super) fn page_size(&self) -> usize {
        self.page
    }

    #[inline]
    pub(super) fn is_detached(&self) -> bool {
        self.is_detached.load(Relaxed)
    }

    fn raw(&self) -> (*mut libc::c_void, usize) {
        (self.bytes.as_ptr().as_ptr().cast(), self.bytes.len())
    }

    /// Gives advice that changes no byte of a shared mapping.
    pub(super) fn advise(&self, advice: i32) -> io::Result<()> {
        self.advise_on(0..self.bytes.len(), advice)
    }

    /// [`advise`](Self::advise) for a range of offsets.
    pub(super) fn advise_on(&self, range: Range<usize>, advice: i32) -> io::Result<()> {
        let part = self.bytes.part(range.start, range.len());
        // SAFETY: the range is ours.
        os::check(unsafe { libc::madvise(part.as_ptr().as_ptr().cast(), part.len(), advice) })
    }

    pub(super) fn sync(&self) -> io::Result<()> {
        let (ptr, len) = self.raw();
        // SAFETY: the range is ours.
        os::check(unsafe { libc::msync(ptr, len, libc::MS_SYNC) })
    }

    /// Puts private zeroes in the file's place, so that what still points here harms no one.
    pub(super) fn detach(&self) -> io::Result<()> {
        // No other thread uses the region during an event.
        self.is_detached.store(true, Relaxed);
        let (ptr, len) = self.raw();
        // SAFETY: the range is ours, and stays readable and writable.
        let mapped =
            unsafe { libc::mmap(ptr, len, READ_WRITE, ANONYMOUS | libc::MAP_FIXED, -1, 0) };
        if mapped == libc::MAP_FAILED { Err(io::Error::last_os_error()) } else { Ok(()) }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        let (ptr, len) = self.raw();
        // SAFETY: everything that points into the mapping keeps it alive.
        unsafe { libc::munmap(ptr, len) };
    }
}
