//! Faults pages in through calls that can fail, where a plain write would raise SIGBUS.
#![allow(unsafe_code)]

use std::{io, ptr, thread};

use crate::os;

/// Less than this is not worth a thread.
const MIN_SHARE: usize = 16 << 20;

/// Faults in `len` bytes at `ptr` for writing, on up to `threads` threads, and keeps their
/// contents. Both are multiples of `page`. A page that would have raised SIGBUS gives `EFAULT`.
pub(crate) fn populate(ptr: *mut u8, len: usize, page: usize, threads: usize) -> io::Result<()> {
    let (start, end) = (ptr.addr(), ptr.addr() + len);
    // Shares end on multiples of 2 MiB, so that two threads do not contend for one page table.
    let share = len.div_ceil(threads.max(1)).max(MIN_SHARE).next_multiple_of(page.max(2 << 20));
    if share >= len {
        return populate_here(start, len, page);
    }
    thread::scope(|scope| {
        let mut outcome = Ok(());
        let mut helpers = Vec::new();
        for at in (start + share..end).step_by(share) {
            let job = move || populate_here(at, share.min(end - at), page);
            match thread::Builder::new().name("pinpool-fault".into()).spawn_scoped(scope, job) {
                Ok(helper) => helpers.push(helper),
                Err(_) => outcome = outcome.and_then(|()| job()),
            }
        }
        outcome = outcome.and_then(|()| populate_here(start, share, page));
        helpers.into_iter().map(|h| h.join().expect("it cannot panic")).fold(outcome, Result::and)
    })
}

fn populate_here(start: usize, len: usize, page: usize) -> io::Result<()> {
    let ptr = ptr::without_provenance_mut(start);
    loop {
        // SAFETY: this advice changes no byte.
        let outcome = os::check(unsafe { libc::madvise(ptr, len, libc::MADV_POPULATE_WRITE) });
        match outcome.as_ref().map_err(io::Error::raw_os_error) {
            Err(Some(libc::EINTR)) => {}
            Err(Some(libc::EINVAL)) => return touch(start, len, page),
            _ => return outcome,
        }
    }
}

/// For kernels before 5.14: has the kernel OR zero into a word of each page.
fn touch(start: usize, len: usize, page: usize) -> io::Result<()> {
    let call = libc::FUTEX_WAKE_OP | libc::FUTEX_PRIVATE_FLAG;
    let or_zero = libc::FUTEX_OP(libc::FUTEX_OP_OR, 0, libc::FUTEX_OP_CMP_EQ, 0);
    (start..start + len).step_by(page).try_for_each(|word| {
        // SAFETY: the operation is atomic and changes no byte.
        os::check(unsafe { libc::syscall(libc::SYS_futex, word, call, 0, 0usize, word, or_zero) })
    })
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::os::fd::AsRawFd;

    use super::*;

    #[test]
    fn the_old_kernel_path_keeps_contents_and_fails_where_a_write_would_crash() {
        let page = os::page_size();
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(&vec![7; page]).unwrap();
        let (rw, fd) = (libc::PROT_READ | libc::PROT_WRITE, file.as_raw_fd());
        // SAFETY: a fresh mapping, whose first page lies in the file.
        unsafe {
            let ptr = libc::mmap(ptr::null_mut(), 2 * page, rw, libc::MAP_SHARED, fd, 0);
            touch(ptr.addr(), page, page).unwrap();
            assert_eq!(ptr.cast::<u32>().read(), 0x0707_0707);
            let past_the_end = touch(ptr.addr(), 2 * page, page).unwrap_err();
            assert_eq!(past_the_end.raw_os_error(), Some(libc::EFAULT));
            libc::munmap(ptr, 2 * page);
        }
    }
}
