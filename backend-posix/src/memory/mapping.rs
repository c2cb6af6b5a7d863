//! An aligned anonymous mapping, which is unmapped unless it becomes a segment.
#![allow(unsafe_code)]

use std::io;
use std::ptr::{self, NonNull};

use libc::c_int;
use pinpool_core::Segment;

use crate::os;

const READ_WRITE: c_int = libc::PROT_READ | libc::PROT_WRITE;

/// Whole pages that nothing else refers to yet.
pub(super) struct Mapping {
    pub(super) ptr: *mut u8,
    pub(super) len: usize,
}

impl Mapping {
    /// Ordinary pages. `len + align` does not overflow.
    pub(super) fn ordinary(len: usize, align: usize) -> io::Result<Self> {
        if align <= os::page_size() {
            return Self::new(ptr::null_mut(), len, READ_WRITE, 0);
        }
        let mapping = Self::reserve(len, align)?;
        // SAFETY: the range is this mapping's.
        os::check(unsafe { libc::mprotect(mapping.ptr.cast(), len, READ_WRITE) })?;
        Ok(mapping)
    }

    /// Reserved huge pages of `page` bytes. `len + align` does not overflow.
    pub(super) fn huge(len: usize, align: usize, page: usize) -> io::Result<Self> {
        let flags = libc::MAP_HUGETLB | (page.ilog2() as c_int) << libc::MAP_HUGE_SHIFT;
        if align <= page {
            return Self::new(ptr::null_mut(), len, READ_WRITE, flags);
        }
        // Padding would use up scarce pages, and a failed MAP_FIXED leaves a hole that another
        // thread may take. So find a gap, and race for it.
        for _ in 0..64 {
            let gap = Self::reserve(len, align)?.ptr;
            let mapping = Self::new(gap, len, READ_WRITE, flags)?;
            if mapping.ptr.addr().is_multiple_of(align) {
                return Ok(mapping);
            }
        }
        Err(io::Error::from_raw_os_error(libc::EBUSY))
    }

    /// Inaccessible addresses, so that the padding is never charged as memory.
    fn reserve(len: usize, align: usize) -> io::Result<Self> {
        let mut mapping = Self::new(ptr::null_mut(), len + align, libc::PROT_NONE, 0)?;
        let head = mapping.ptr.addr().wrapping_neg() & (align - 1);
        // SAFETY: both ends lie in the mapping, which shrinks in step so that a failure unmaps
        // only what is still ours.
        unsafe {
            unmap(mapping.ptr.add(head + len), align - head)?;
            mapping.len = head + len;
            if head > 0 {
                unmap(mapping.ptr, head)?;
                (mapping.ptr, mapping.len) = (mapping.ptr.add(head), len);
            }
        }
        Ok(mapping)
    }

    fn new(hint: *mut u8, len: usize, protection: c_int, flags: c_int) -> io::Result<Self> {
        let flags = flags | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        // SAFETY: without MAP_FIXED, no existing mapping is touched.
        match unsafe { libc::mmap(hint.cast(), len, protection, flags, -1, 0) } {
            libc::MAP_FAILED => Err(io::Error::last_os_error()),
            ptr => Ok(Self { ptr: ptr.cast(), len }),
        }
    }

    pub(super) fn advise(&self, advice: c_int) -> io::Result<()> {
        // SAFETY: the range is this mapping's, and holds no data yet.
        os::check(unsafe { libc::madvise(self.ptr.cast(), self.len, advice) })
    }

    pub(super) fn into_segment(self, page: usize) -> Segment {
        let ptr = NonNull::new(self.ptr).expect("the kernel never chooses address zero");
        let segment = Segment::new(ptr, self.len).with_page_size(page);
        std::mem::forget(self);
        segment
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: nothing else refers to the mapping.
        let _ = unsafe { unmap(self.ptr, self.len) };
    }
}

/// # Safety
///
/// The range is the caller's, and nothing uses it any more.
pub(super) unsafe fn unmap(ptr: *mut u8, len: usize) -> io::Result<()> {
    // SAFETY: no reference or device points into the range, as this function requires.
    os::check(unsafe { libc::munmap(ptr.cast(), len) })
}
