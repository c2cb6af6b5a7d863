//! Giving a region's pages their storage and faulting them in, a step at a time.
#![allow(unsafe_code)]

use std::fs::File;
use std::io::{self, Write};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::sync::{Mutex, PoisonError};
use std::thread;

use pinpool_core::Error;
use pinpool_core::shm::protocol::invalid;

use super::mapping::{Mapping, file_system_of};
use crate::shm::sys::os_error;
use crate::{memory, os};

/// A multiple of 2 MiB, so that no two threads fill one page table.
const STEP: usize = 16 << 20;

/// Gives a range its storage, and keeps what it holds.
pub(super) fn reserve(file: &File, range: Range<u64>) -> io::Result<()> {
    in_steps(range, |start, len| {
        // SAFETY: the call takes no pointer.
        os::check(unsafe { libc::fallocate64(file.as_raw_fd(), 0, start as i64, len as i64) })
    })
}

/// Before about Linux 6.11, tmpfs undoes the whole of a call that a signal interrupts. So the steps
/// shrink until one fits between two signals, however often a profiler sends them.
fn in_steps(
    mut range: Range<u64>,
    mut allocate: impl FnMut(u64, u64) -> io::Result<()>,
) -> io::Result<()> {
    let mut step = STEP as u64;
    while !range.is_empty() {
        let len = step.min(range.end - range.start);
        match allocate(range.start, len) {
            Ok(()) => (range.start, step) = (range.start + len, (2 * step).min(STEP as u64)),
            Err(cause) if cause.kind() == io::ErrorKind::Interrupted => {
                step = (step / 4).max(os::page_size() as u64);
            }
            Err(cause) => return Err(cause),
        }
    }
    Ok(())
}

/// [`reserve`] for a new file, on any file system.
pub(super) fn reserve_new(mut file: &File, len: u64) -> io::Result<()> {
    match reserve(file, 0..len) {
        Err(cause) if cause.raw_os_error() == Some(libc::EOPNOTSUPP) => {
            io::copy(&mut io::Read::take(io::repeat(0), len), &mut file)?;
            file.flush().and_then(|()| file.sync_data())
        }
        outcome => outcome,
    }
}

/// Fails if the file system is known to lack room for `len` bytes, which steps would find out only
/// once they had filled it.
#[allow(clippy::unnecessary_cast, reason = "the fields' types differ between targets")]
pub(super) fn require_room(file: &File, len: u64) -> io::Result<()> {
    let system = file_system_of(file);
    let free = (system.f_bfree as u64).saturating_mul(system.f_bsize as u64);
    let is_short = system.f_blocks != 0 && free < len;
    if is_short { Err(io::Error::from_raw_os_error(libc::ENOSPC)) } else { Ok(()) }
}

/// Whether the file's pages are memory alone, so that faulting one in also gives it its storage.
pub(super) fn is_in_memory(file: &File) -> bool {
    let kind = file_system_of(file).f_type as u32;
    kind == libc::TMPFS_MAGIC as u32 || kind == libc::HUGETLBFS_MAGIC as u32
}

/// Faults a range of offsets in for writing, on this thread.
pub(super) fn populate(mapping: &Mapping, range: Range<usize>) -> io::Result<()> {
    let part = mapping.bytes().part(range.start, range.len());
    memory::populate(part.as_ptr().as_ptr(), part.len(), mapping.page_size(), 1)
}

/// How to fault a region in.
pub(super) struct Prefault<F> {
    threads: usize,
    progress: F,
}

/// What the threads share.
struct Job<'a, F> {
    next: usize,
    ready: usize,
    progress: &'a mut F,
    failure: Option<io::Error>,
}

impl<F: FnMut(usize) + Send> Prefault<F> {
    pub(super) fn new(threads: usize, progress: F) -> Result<Self, Error> {
        if threads == 0 {
            return Err(invalid("faulting a region in takes at least one thread"));
        }
        Ok(Self { threads, progress })
    }

    /// The same threads, with no callback.
    pub(super) fn silent(&self) -> Prefault<fn(usize)> {
        Prefault { threads: self.threads, progress: |_| () }
    }

    /// Gives a new file [in memory](is_in_memory) its storage, by faulting it in. A page that cannot
    /// be had gives `EFAULT`. If the mapping `is_temporary`, each thread empties its part of the page
    /// tables again, which `munmap` would do on one.
    pub(super) fn allocate(&mut self, mapping: &Mapping, is_temporary: bool) -> io::Result<()> {
        self.run(mapping, |range| {
            populate(mapping, range.clone())?;
            if is_temporary {
                let _ = mapping.advise_on(range, libc::MADV_DONTNEED);
            }
            Ok(())
        })
    }

    /// Faults in pages that have their storage. A read fault maps many at once, and leaves nothing
    /// for a disk to write back. Kernels before 5.14 can only be made to write.
    pub(super) fn map(&mut self, mapping: &Mapping) -> Result<(), Error> {
        let read = |range| mapping.advise_on(range, libc::MADV_POPULATE_READ);
        let outcome = self.run(mapping, |it| read(it.clone()).or_else(|_| populate(mapping, it)));
        outcome.map_err(|cause| {
            os_error("cannot fault the region in", &cause).with_request(mapping.bytes().len())
        })
    }

    fn run(
        &mut self,
        mapping: &Mapping,
        fault_in: impl Fn(Range<usize>) -> io::Result<()> + Sync,
    ) -> io::Result<()> {
        let (bytes, page) = (mapping.bytes(), mapping.page_size());
        let (step, progress) = (STEP.max(page), &mut self.progress);
        let job = Mutex::new(Job { next: 0, ready: 0, progress, failure: None });
        // After a panic in the callback the other threads stop too.
        let work = || {
            while let Ok(mut shared) = job.lock()
                && shared.failure.is_none()
                && shared.next < bytes.len()
            {
                let range = shared.next..bytes.len().min(shared.next + step);
                shared.next = range.end;
                drop(shared);
                let outcome = fault_in(range.clone());
                let Ok(shared) = &mut job.lock() else { return };
                let Job { ready, progress, failure, .. } = &mut **shared;
                match outcome {
                    Ok(()) => {
                        *ready += range.len();
                        progress(*ready);
                    }
                    Err(cause) => *failure = Some(cause),
                }
            }
        };
        thread::scope(|scope| {
            let start =
                |_| thread::Builder::new().name("pinpool-fault".into()).spawn_scoped(scope, work);
            // A thread that cannot start only leaves more to the others.
            let count = self.threads.min(bytes.len().div_ceil(step));
            let helpers: Vec<_> = (1..count).map_while(|index| start(index).ok()).collect();
            work();
            for helper in helpers {
                helper.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
            }
        });
        job.into_inner().unwrap_or_else(PoisonError::into_inner).failure.map_or(Ok(()), Err)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn steps_get_through_a_kernel_that_undoes_each_interrupted_call() {
        let (page, end) = (os::page_size() as u64, (40 << 20) + 1);
        for between_signals in [page, 100 * page, u64::MAX] {
            let (mut reserved, mut calls) = (0, 0);
            let allocate = |start, len| {
                calls += 1;
                assert!(start == reserved && calls < 3 * end / page);
                if len > between_signals {
                    return Err(io::ErrorKind::Interrupted.into());
                }
                reserved += len;
                Ok(())
            };
            in_steps(0..end, allocate).unwrap();
            assert_eq!(reserved, end);
        }
    }
}
