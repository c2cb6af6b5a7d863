//! The safe ring: what its requests move, and who owns their buffers when things end early.

use std::fs::File;
use std::io::{ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::net::UnixStream;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use futures_util::future::{join, join_all};
use pinpool_core::Pool;
use pinpool_core::registrar::RegistrarList;
use pinpool_posix::uring::{Key, Ring, RingGroup};
use pinpool_posix::{Mlock, Mmap};

use crate::group::{group, pool};
use crate::support::*;
use crate::uring::assert_closes;

pub fn rig() -> Option<(Ring, Pool<Key>)> {
    group().map(|group| (Ring::new(&group).unwrap(), pool(&group)))
}

/// Gets a request as far as the kernel, where it stays pending.
pub fn submitted<F: Future>(ring: &Ring, request: F) -> Pin<Box<F>> {
    let mut request = Box::pin(request);
    assert!(request.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending());
    ring.turn(Some(Duration::ZERO)).unwrap();
    request
}

pub fn settle(ring: &Ring) {
    while ring.stats().in_flight > 0 {
        ring.turn(None).unwrap();
    }
}

#[test]
pub fn native_every_kind_of_memory_goes_to_a_file_and_back() {
    let _turn = alone();
    let Some(group) = group() else { return };
    let (ring, pool) = (Ring::new(&group).unwrap(), pool(&group));
    let file = Rc::new(tempfile::tempfile().unwrap());
    let tuple = Pool::builder(Mmap::new()).register((group.clone(), Mlock::new()));
    let (tuple, list) = (tuple.segment_size(64 << 10).build().unwrap(), RegistrarList::new());
    list.push("rings", group.clone()).unwrap();
    let listed = Pool::builder(Mmap::new()).register(list).segment_size(64 << 10).build().unwrap();
    let foreign = crate::group::pool(&RingGroup::new().unwrap());
    let work = async {
        let mut buffer = pool.alloc(16).unwrap();
        buffer.write_all(b"--abcdef").unwrap();
        let (written, buffer) = ring.write_all_at(file.clone(), buffer, 2..5, 0).await;
        written.unwrap();
        let frozen = buffer.into_frozen().unwrap().slice(5..).unwrap();
        ring.write_all_at(file.clone(), frozen, .., 3).await.0.unwrap();
        ring.write_all_at(file.clone(), b"gh".to_vec(), .., 6).await.0.unwrap();
        ring.sync_data(file.clone()).await.unwrap();

        let part = pool.alloc(32).unwrap().into_part().unwrap().split_off(16).unwrap();
        let (_, part) = ring.read_at(file.clone(), part, 2, 6).await;
        let (read, part) = ring.read_at(file.clone(), part, 14, 0).await;
        assert_eq!((read.unwrap(), &part[..]), (8, &b"ghabcdefgh"[..]));
        assert_eq!(ring.read_at(file.clone(), part, 1, 8).await.0.unwrap(), 0);
        assert_eq!(ring.read_at(file.clone(), tuple.alloc(2).unwrap(), 2, 0).await.1[..], *b"ab");
        assert_eq!(ring.read_at(file.clone(), listed.alloc(2).unwrap(), 2, 2).await.1[..], *b"cd");
        assert_eq!(ring.read_at(file.clone(), foreign.alloc(2).unwrap(), 2, 4).await.1[..], *b"ef");
    };
    ring.block_on(work).unwrap();
    let stats = ring.stats();
    assert_eq!((stats.fixed_requests, stats.plain_requests, stats.in_flight), (7, 2, 0));
}

#[test]
fn native_a_bad_request_is_an_error_that_gives_the_buffer_back() {
    let _turn = alone();
    let Some((ring, pool)) = rig() else { return };
    let file = Rc::new(File::open("/dev/zero").unwrap());
    let work = async {
        let buffer = pool.alloc_zeroed(8, 1).unwrap();
        let (no_room, buffer) = ring.read_at(file.clone(), buffer, 1, 0).await;
        let (outside, buffer) = ring.write_all_at(file.clone(), buffer, ..9, 0).await;
        let (too_far, buffer) = ring.write_all_at(file.clone(), buffer, .., u64::MAX).await;
        let kinds = [no_room.map(drop), outside, too_far].map(|it| it.unwrap_err().kind());
        assert_eq!(kinds, [ErrorKind::InvalidInput; 3]);
        let (read_only, buffer) = ring.write_all_at(file.clone(), buffer, .., 0).await;
        assert_eq!(read_only.unwrap_err().raw_os_error(), Some(libc::EBADF));
        let (closed, _) = UnixStream::pair().unwrap();
        closed.shutdown(std::net::Shutdown::Write).unwrap();
        let (sent, buffer) = ring.send_all(closed, buffer, ..).await;
        assert_eq!((sent.unwrap_err().kind(), buffer.len()), (ErrorKind::BrokenPipe, 8));
    };
    ring.block_on(work).unwrap();
}

#[test]
fn native_a_long_send_arrives_whole_over_an_accepted_connection() {
    let _turn = alone();
    let Some((ring, pool)) = rig() else { return };
    let listener = Rc::new(TcpListener::bind("127.0.0.1:0").unwrap());
    let connect = || TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    let mut bytes = vec![0; 6 * MIB];
    fastrand::fill(&mut bytes[..MIB]);
    bytes.copy_within(..MIB, 5 * MIB - 1);
    let receive = async {
        let (socket, mut all) = (Rc::new(ring.accept(listener.clone()).await.unwrap()), Vec::new());
        loop {
            match ring.recv(socket.clone(), pool.alloc(65_536).unwrap(), 65_536).await {
                (Ok(0), _) => return all,
                (read, buffer) => all.extend_from_slice(&buffer[..read.unwrap()]),
            }
        }
    };
    let (all, (sent, bytes)) =
        ring.block_on(join(receive, ring.send_all(connect(), bytes, ..))).unwrap();
    assert!(sent.is_ok() && all == bytes);

    // A connection that is accepted for a request which no one waits for is closed.
    let mut unwanted = connect();
    drop(submitted(&ring, ring.accept(listener.clone())));
    settle(&ring);
    assert_eq!(unwanted.read(&mut [0]).unwrap(), 0);
}

#[test]
fn native_more_requests_than_entries_all_complete() {
    let _turn = alone();
    let Some(group) = group() else { return };
    let (ring, pool) = (Ring::builder().group(&group).entries(1).build().unwrap(), pool(&group));
    let (ours, mut theirs) = UnixStream::pair().unwrap();
    let ours = Rc::new(ours);
    let reads = (0..200).map(|_| ring.read_at(ours.clone(), pool.alloc(1).unwrap(), 1, 0));
    let write = async {
        ring.sleep(Duration::from_millis(1)).await;
        theirs.write_all(&Vec::from_iter(0..200)).unwrap();
    };
    let (reads, ()) = ring.block_on(join(join_all(reads), write)).unwrap();
    let mut bytes: Vec<u8> = reads.iter().map(|(_, buffer)| buffer[0]).collect();
    bytes.sort();
    assert_eq!(bytes, Vec::from_iter(0..200));
}

#[test]
pub fn native_a_dropped_request_keeps_its_buffer_until_the_kernel_is_done() {
    let _turn = alone();
    let Some((ring, pool)) = rig() else { return };
    let (ours, theirs) = UnixStream::pair().unwrap();
    drop(submitted(&ring, ring.read_at(ours, pool.alloc(8).unwrap(), 8, 0)));
    drop(submitted(&ring, ring.sleep(Duration::MAX)));
    settle(&ring);
    assert_eq!(pool.stats().live_blocks, 0);
    assert_closes(theirs);

    let (ours, _theirs) = UnixStream::pair().unwrap();
    let ours = Rc::new(ours);
    drop(submitted(&ring, ring.recv(ours.clone(), pool.alloc(8).unwrap(), 8)));
    assert_eq!((pool.stats().live_blocks, Rc::strong_count(&ours)), (1, 2));
    settle(&ring);
    assert_eq!((pool.stats().live_blocks, Rc::strong_count(&ours)), (0, 1));
}

#[test]
fn native_cancelling_a_file_gives_its_buffers_back_and_spares_the_others() {
    let _turn = alone();
    let Some((ring, pool)) = rig() else { return };
    let [(first, _peer), (second, mut peer)] = [(); 2].map(|()| UnixStream::pair().unwrap());
    let first = Rc::new(first);
    let read = submitted(&ring, ring.recv(first.clone(), pool.alloc(8).unwrap(), 8));
    let send = submitted(&ring, ring.send_all(first.clone(), vec![0; 8 * MIB], ..));
    let spared = submitted(&ring, ring.recv(second, pool.alloc(8).unwrap(), 8));
    ring.cancel(&first);
    let ((read, buffer), (sent, _)) = ring.block_on(join(read, send)).unwrap();
    let codes = [read.unwrap_err(), sent.unwrap_err()].map(|error| error.raw_os_error());
    assert_eq!((codes, buffer.capacity()), ([Some(libc::ECANCELED); 2], 8));
    peer.write_all(b"x").unwrap();
    assert_eq!(ring.block_on(spared).unwrap().1[..], *b"x");
}

#[test]
pub fn native_the_rings_end_takes_back_forgotten_requests_and_those_of_a_panic() {
    let _turn = alone();
    let Some((ring, pool)) = rig() else { return };
    let [(first, first_peer), (second, second_peer)] =
        [(); 2].map(|()| UnixStream::pair().unwrap());
    let outcome = catch_unwind(AssertUnwindSafe(|| {
        let ring = ring;
        // This keeps the descriptor open, so that closing it cannot be what ends the requests.
        let other = Pool::builder(Mmap::new()).build().unwrap();
        std::mem::forget(ring.provide(other.reserve(8).build().unwrap(), 1).unwrap());
        std::mem::forget(submitted(&ring, ring.read_at(first, pool.alloc(8).unwrap(), 8, 0)));
        let _pending = submitted(&ring, ring.recv(second, pool.alloc(8).unwrap(), 8));
        assert_eq!(pool.stats().live_blocks, 2);
        std::panic::resume_unwind(Box::new(7));
    }));
    assert!(outcome.unwrap_err().is::<i32>());
    assert_eq!(pool.stats().live_blocks, 0);
    // No request is left to hold the other ends open.
    for mut peer in [first_peer, second_peer] {
        assert_eq!(peer.write(b"x").unwrap_err().kind(), ErrorKind::BrokenPipe);
    }
}

#[test]
fn native_a_forgotten_ring_keeps_its_buffers_for_good() {
    let _turn = alone();
    let Some(_) = group() else { return };
    in_child(|| {
        let ((ring, pool), (ours, _theirs)) = (rig().unwrap(), UnixStream::pair().unwrap());
        drop(submitted(&ring, ring.read_at(ours, pool.alloc(8).unwrap(), 8, 0)));
        std::mem::forget(ring);
        assert_eq!((pool.trim(), pool.stats().live_blocks), (Ok(0), 1));
    });
}

#[test]
fn native_a_waker_that_panics_loses_no_other_completion() {
    struct Panics;
    impl std::task::Wake for Panics {
        fn wake(self: std::sync::Arc<Self>) {
            std::panic::resume_unwind(Box::new(()));
        }
    }
    let _turn = alone();
    let Some((ring, pool)) = rig() else { return };
    let file = Rc::new(File::open("/dev/zero").unwrap());
    let mut reads =
        [1, 2].map(|len| Box::pin(ring.read_at(file.clone(), pool.alloc(8).unwrap(), len, 0)));
    let waker = Waker::from(std::sync::Arc::new(Panics));
    assert!(reads[0].as_mut().poll(&mut Context::from_waker(&waker)).is_pending());
    assert!(reads[1].as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending());
    assert!(catch_unwind(AssertUnwindSafe(|| settle(&ring))).is_err());
    let reads = ring.block_on(join_all(reads)).unwrap();
    assert_eq!(reads.iter().map(|(_, buffer)| buffer.len()).collect::<Vec<_>>(), [1, 2]);
}

#[test]
fn native_a_wake_outlasts_a_turn_from_inside_the_future() {
    let _turn = alone();
    let Some((ring, _)) = rig() else { return };
    let mut is_first = true;
    let future = std::future::poll_fn(|context| {
        context.waker().wake_by_ref();
        ring.turn(None).unwrap();
        if std::mem::take(&mut is_first) { Poll::Pending } else { Poll::Ready(7) }
    });
    assert_eq!(ring.block_on(future).unwrap(), 7);
}
