//! Tries at start-up that the kernel behaves as the monitor needs.
#![allow(unsafe_code)]

use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::ptr;

use pinpool_core::Error;

use super::uffd::{NAME, Uffd, unsupported};
use crate::os;

const READ_WRITE: i32 = libc::PROT_READ | libc::PROT_WRITE;

/// A mapping of one page, to which no reference is ever made.
struct Page(*mut libc::c_void);

impl Page {
    fn new() -> Result<Self, Error> {
        let flags = libc::MAP_PRIVATE | libc::MAP_ANON;
        // SAFETY: without `MAP_FIXED`, no existing mapping is touched.
        match unsafe { libc::mmap(ptr::null_mut(), os::page_size(), READ_WRITE, flags, -1, 0) } {
            libc::MAP_FAILED => Err(os::last_error(NAME, "cannot map a page")),
            page => Ok(Self(page)),
        }
    }

    /// Whether the page stays in place when it is written after a spell of being read-only, while
    /// the kernel holds it. A pipe holds it here, as a device would.
    fn survives_protection(&self) -> io::Result<bool> {
        let ((mut reader, writer), mut seen) = (io::pipe()?, [0]);
        let byte = libc::iovec { iov_base: self.0, iov_len: 1 };
        // SAFETY: the page is this value's, and is written only while it is writable.
        unsafe {
            self.0.cast::<u8>().write_volatile(1);
            os::check(libc::vmsplice(writer.as_raw_fd(), &byte, 1, 0) as i64)?;
            os::check(libc::mprotect(self.0, 1, libc::PROT_READ))?;
            os::check(libc::mprotect(self.0, 1, READ_WRITE))?;
            self.0.cast::<u8>().write_volatile(2);
        }
        reader.read_exact(&mut seen).map(|()| seen == [2])
    }
}

impl Drop for Page {
    fn drop(&mut self) {
        // SAFETY: the mapping is this value's.
        unsafe { libc::munmap(self.0, os::page_size()) };
    }
}

/// Before Linux 5.19, a write after `mprotect` can move a pinned page, and no event tells of it.
/// Some older kernels have the cure backported, so those are tried.
pub(super) fn check_pinned_pages_stay() -> Result<(), Error> {
    if os::kernel::version() >= Some((5, 19))
        || Page::new()?.survives_protection().is_ok_and(|it| it)
    {
        return Ok(());
    }
    Err(unsupported("the kernel can replace a pinned page without an event")
        .with_cure("use Linux 5.19 or later, or a notified cache"))
}

/// Causes one event, and returns once it has been read.
pub(super) fn unmap_a_watched_page(uffd: &Uffd) -> Result<(), Error> {
    let page = Page::new()?;
    let is_watched = uffd.register(page.0.addr()..page.0.addr() + os::page_size());
    let what = "the kernel cannot watch memory in write-protect mode";
    if is_watched { Ok(()) } else { Err(unsupported(what)) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kernel_from_5_19_passes_the_trial_for_older_ones_native() {
        let survives = Page::new().unwrap().survives_protection().unwrap();
        assert!(survives || os::kernel::version() < Some((5, 19)));
    }
}
