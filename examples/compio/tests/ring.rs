//! compio closes its ring to end its requests, and then frees their memory. So nothing of pinpool's
//! may keep that ring open.

use std::io::{ErrorKind, Read};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use compio::driver::op::{Recv, RecvFlags};
use compio::driver::{Proactor, PushEntry};
use pinpool::Pool;
use pinpool::posix::uring::RingGroup;
use pinpool::posix::{IoUring, Mmap};

/// compio's rings have `AsRawFd` alone.
fn fd(ring: &Proactor) -> BorrowedFd<'_> {
    // SAFETY: the ring keeps its descriptor open while it is borrowed.
    unsafe { BorrowedFd::borrow_raw(ring.as_raw_fd()) }
}

/// Drops `ring` with a receive pending. Says whether that request ended within `limit`, which its
/// peer sees as the end of the stream.
fn ends_its_requests(mut ring: Proactor, limit: Duration) -> bool {
    let (ours, mut theirs) = UnixStream::pair().unwrap();
    let request = ring.push(Recv::new(ours, Vec::<u8>::with_capacity(64), RecvFlags::empty()));
    assert!(matches!(request, PushEntry::Pending(_)));
    let _ = ring.poll(Some(Duration::ZERO));
    drop((request, ring));
    theirs.set_read_timeout(Some(limit)).unwrap();
    loop {
        match theirs.read(&mut [0]).map_err(|error| error.kind()) {
            Err(ErrorKind::Interrupted) => {}
            outcome => return outcome == Ok(0),
        }
    }
}

#[test]
fn a_ring_that_is_still_a_member_ends_its_requests() {
    let (group, ring) = (RingGroup::new().unwrap(), Proactor::new().unwrap());
    let pool = Pool::builder(Mmap::new()).register(group.clone()).build().unwrap();
    let (mut member, buffer) = (group.join(fd(&ring)).unwrap(), pool.alloc(4096).unwrap());
    member.index(fd(&ring), buffer.keys()).unwrap();
    assert!(ends_its_requests(ring, Duration::from_secs(60)));
}

#[test]
fn a_ring_with_a_registrar_does_so_only_if_that_is_detached() {
    for detaches in [true, false] {
        let ring = Proactor::new().unwrap();
        let registrar = Arc::new(IoUring::new(&ring).unwrap());
        let pool = Pool::builder(Mmap::new()).register(registrar.clone()).build().unwrap();
        let _buffer = pool.alloc(4096).unwrap();
        detaches.then(|| registrar.detach());
        let limit = Duration::from_secs(if detaches { 60 } else { 1 });
        assert_eq!(ends_its_requests(ring, limit), detaches);
    }
}
