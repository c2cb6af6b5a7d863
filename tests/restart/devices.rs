//! Devices that move bytes through keys, so that a stale key shows.

use std::os::fd::AsRawFd;

use io_uring::{opcode, squeue::Entry, types::Fd};
use pinpool::Registrar;
use pinpool::posix::IoUring;

pub type Key<D> = <<D as Device>::Registrar as Registrar>::Key;

pub trait Device: Sized {
    type Registrar: Registrar;

    fn open() -> (Self, Self::Registrar);

    /// Has the device copy `len` bytes.
    unsafe fn copy(&mut self, from: (*const u8, &Key<Self>), to: (*mut u8, &Key<Self>), len: usize);
}

pub fn has_io_uring() -> bool {
    io_uring::IoUring::new(2)
        .map_err(|e| pinpool_core::testing::skip(format!("no io_uring: {e}")))
        .is_ok()
}

/// Copies by a fixed-buffer write to a file and a fixed-buffer read from it.
pub struct Ring(io_uring::IoUring);

impl Ring {
    unsafe fn run(&mut self, request: Entry) -> i32 {
        unsafe { self.0.submission().push(&request) }.unwrap();
        self.0.submit_and_wait(1).unwrap();
        self.0.completion().next().unwrap().result()
    }
}

impl Device for Ring {
    type Registrar = IoUring;

    fn open() -> (Self, IoUring) {
        let ring = io_uring::IoUring::new(2).unwrap();
        let registrar = IoUring::new(&ring).unwrap();
        (Self(ring), registrar)
    }

    unsafe fn copy(&mut self, from: (*const u8, &u16), to: (*mut u8, &u16), len: usize) {
        let file = tempfile::tempfile_in("/dev/shm").unwrap();
        let (fd, len) = (Fd(file.as_raw_fd()), len as u32);
        let write = opcode::WriteFixed::new(fd, from.0, len, *from.1).build();
        let read = opcode::ReadFixed::new(fd, to.0, len, *to.1).build();
        // The kernel's workers last as long as the thread that submitted, and CRIU cannot save them.
        let submit = || unsafe { [self.run(write), self.run(read)] };
        let results = std::thread::scope(|scope| scope.spawn(submit).join().unwrap());
        assert_eq!(results, [len as i32; 2]);
    }
}

/// Copies by an RDMA write between two queue pairs.
#[cfg(feature = "ibverbs")]
pub struct Nic((queue_pair::QueuePair, queue_pair::QueuePair));

#[cfg(feature = "ibverbs")]
impl Device for Nic {
    type Registrar = pinpool::ibverbs::Verbs;

    fn open() -> (Self, Self::Registrar) {
        let domain = pinpool::ibverbs::Domain::open_first().unwrap();
        let pairs = queue_pair::QueuePair::connected(&domain, &domain).unwrap();
        (Self(pairs), Self::Registrar::new(&domain))
    }

    unsafe fn copy(
        &mut self,
        from: (*const u8, &Key<Self>),
        to: (*mut u8, &Key<Self>),
        len: usize,
    ) {
        let (from, to) = (from.1.sge(from.0, len).unwrap(), to.1.remote(to.0, len).unwrap());
        unsafe { self.0.0.write(from, &to) }.unwrap();
    }
}
