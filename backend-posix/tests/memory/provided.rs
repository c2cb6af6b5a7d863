//! Provided buffers and multishot receives, on real sockets.

use std::io::Write;
use std::os::unix::net::UnixStream;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use pinpool_core::{Buffer, ErrorKind};
use pinpool_posix::uring::{Key, Received, Receiver, Ring};

use crate::requests::{rig, settle, submitted};
use crate::support::*;

fn data(ring: &Ring, receiver: &mut Receiver<'_>) -> Buffer<Key> {
    match ring.block_on(receiver.next()).unwrap().unwrap() {
        Received::Data(buffer) => buffer,
        other => panic!("{other:?}"),
    }
}

/// All that is left of the stream.
async fn rest(mut receiver: Receiver<'_>) -> Vec<u8> {
    let mut all = Vec::new();
    loop {
        match receiver.next().await.unwrap() {
            Received::Data(buffer) => all.extend_from_slice(&buffer),
            Received::Closed => return all,
            _ => {}
        }
    }
}

#[test]
pub fn native_running_dry_is_reported_and_a_drop_on_any_thread_ends_it() {
    let _turn = alone();
    let Some((ring, pool)) = rig() else { return };
    let provided = ring.provide(pool.reserve(4).max(3).build().unwrap(), 3).unwrap();
    let (ours, mut theirs) = UnixStream::pair().unwrap();
    let ours = Rc::new(ours);
    let mut receiver = provided.receive(ours.clone());
    theirs.write_all(b"aaaabbbbccccdd").unwrap();
    let [a, b, c] = [(); 3].map(|()| data(&ring, &mut receiver));
    assert_eq!([&a[..], &b, &c], [b"aaaa", b"bbbb", b"cccc"]);
    assert!(matches!(ring.block_on(receiver.next()).unwrap(), Ok(Received::Dry)));
    assert_eq!(provided.lent(), 0);

    let next = submitted(&ring, receiver.next());
    ring.cancel(&ours);
    assert_eq!(ring.block_on(next).unwrap().unwrap_err().raw_os_error(), Some(libc::ECANCELED));
    drop(submitted(&ring, receiver.next()));
    let next = submitted(&ring, receiver.next());
    let dropper = std::thread::spawn(move || drop(a));
    assert!(matches!(ring.block_on(next).unwrap(), Ok(Received::Data(it)) if it[..] == *b"dd"));
    dropper.join().unwrap();
    drop((b, c, receiver));
    settle(&ring);
    ring.turn(Some(Duration::ZERO)).unwrap();
    assert_eq!(provided.lent(), 3);
    drop(provided);
    assert_eq!(pool.stats().live_blocks, 0);
}

#[test]
pub fn native_streams_arrive_whole_through_few_buffers() {
    let _turn = alone();
    let Some((ring, pool)) = rig() else { return };
    let reserve = Arc::new(pool.reserve(100).max(5).build().unwrap());
    let provided = [2, 1].map(|count| ring.provide(reserve.clone(), count).unwrap());
    let (mut sent, mut receivers) = (Vec::new(), Vec::new());
    for n in 0..20 {
        let ((ours, mut theirs), mut bytes) = (UnixStream::pair().unwrap(), vec![0; n * 211]);
        fastrand::fill(&mut bytes);
        theirs.write_all(&bytes).unwrap();
        sent.push(bytes);
        receivers.push(rest(provided[n % 2].receive(ours)));
    }
    assert!(ring.block_on(join_all(receivers)).unwrap() == sent);
    assert!(reserve.total() <= 5);
}

#[test]
fn native_unsanitized_the_ring_of_buffers_wraps_around() {
    let _turn = alone();
    let Some((ring, pool)) = rig() else { return };
    let provided = ring.provide(pool.reserve(1).build().unwrap(), 100).unwrap();
    let ((ours, mut theirs), mut bytes) = (UnixStream::pair().unwrap(), vec![0; 66_000]);
    fastrand::fill(&mut bytes);
    theirs.write_all(&bytes).unwrap();
    drop(theirs);
    assert!(ring.block_on(rest(provided.receive(ours))).unwrap() == bytes);
}

#[test]
pub fn native_an_end_that_comes_with_many_bytes_is_not_missed() {
    let _turn = alone();
    let Some((ring, pool)) = rig() else { return };
    let provided = ring.provide(pool.reserve(1).build().unwrap(), 100).unwrap();
    for len in [0, 1, 33, 34, 70] {
        let (ours, mut theirs) = UnixStream::pair().unwrap();
        theirs.write_all(&vec![7; len]).unwrap();
        drop(theirs);
        assert_eq!(ring.block_on(rest(provided.receive(ours))).unwrap(), vec![7; len]);
    }
}

#[test]
fn native_a_receiver_that_no_one_reads_takes_a_bounded_share() {
    let _turn = alone();
    let Some((ring, pool)) = rig() else { return };
    let provided = ring.provide(pool.reserve(1).build().unwrap(), 4).unwrap();
    let (ours, mut theirs) = UnixStream::pair().unwrap();
    let mut receiver = provided.receive(ours);
    drop(submitted(&ring, receiver.next()));
    for byte in 0..100 {
        theirs.write_all(&[byte]).unwrap();
        ring.turn(Some(Duration::ZERO)).unwrap();
    }
    assert!(pool.stats().live_blocks <= 3 * 4);
    drop(theirs);
    assert_eq!(ring.block_on(rest(receiver)).unwrap(), Vec::from_iter(0..100));
}

#[test]
fn native_a_receive_keeps_its_buffers_through_a_cancel_a_forget_and_the_rings_end() {
    let _turn = alone();
    let Some((ring, pool)) = rig() else { return };
    let reserve = Arc::new(pool.reserve(8).build().unwrap());
    for count in [0, 32_769] {
        let error = ring.provide(reserve.clone(), count).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidArgument);
    }
    let provided = ring.provide(reserve, 4).unwrap();
    let (ours, mut theirs) = UnixStream::pair().unwrap();
    let ours = Rc::new(ours);
    let mut receiver = provided.receive(ours.clone());
    let next = submitted(&ring, receiver.next());
    ring.cancel(&ours);
    assert_eq!(ring.block_on(next).unwrap().unwrap_err().raw_os_error(), Some(libc::ECANCELED));

    std::mem::forget(submitted(&ring, receiver.next()));
    drop((receiver, provided, ours));
    assert_eq!(pool.stats().live_blocks, 4);
    theirs.write_all(b"late").unwrap();
    drop(ring);
    assert_eq!(pool.stats().live_blocks, 0);
}
