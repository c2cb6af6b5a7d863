//! Hundreds of processes that all talk, and thousands that join.

use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use crate::support::*;

/// This process's anonymous memory, in bytes.
fn private_bytes() -> u64 {
    let rollup = std::fs::read_to_string("/proc/self/smaps_rollup").unwrap();
    let line = rollup.lines().find_map(|line| line.strip_prefix("Anonymous:")).unwrap();
    line.trim_end_matches("kB").trim().parse::<u64>().unwrap() << 10
}

/// Runs `work` in `count` processes with default endpoints, and then has them wait for `end`. It
/// returns what `end` does, and the most private memory that one of them gained.
fn run<T>(
    region: &Region,
    count: usize,
    work: impl Fn(&mut Endpoint),
    end: impl FnOnce() -> T,
) -> (T, u64) {
    let (start, words) = (Instant::now(), shared_words(2));
    let (mut gate, opener) = std::io::pipe().unwrap();
    let mut member = || {
        let before = private_bytes();
        let mut endpoint = Endpoint::builder(&region.reopen().unwrap()).build().unwrap();
        work(&mut endpoint);
        endpoint.flush(PATIENCE).unwrap();
        words[1].fetch_max(private_bytes() - before, SeqCst);
        words[0].fetch_add(1, SeqCst);
        std::io::Read::read_exact(&mut gate, &mut [0]).unwrap();
    };
    let children: Vec<_> = (0..count).map(|_| fork(&mut member)).collect();
    until(|| (words[0].load(SeqCst) == count as u64).then_some(()));
    let result = end();
    let worked = start.elapsed();
    std::io::Write::write_all(&mut &opener, &vec![0; count]).unwrap();
    children.into_iter().for_each(Child::join);
    let most = words[1].load(SeqCst);
    let (all, kib) = (start.elapsed(), most >> 10);
    println!("{count} processes: done in {worked:.1?}, gone in {all:.1?}, {kib} KiB each at most");
    (result, most)
}

fn claimed(region: &Region) -> usize {
    region.stats().capacity_bytes - region.stats().free_bytes
}

fn all_to_all(count: usize) {
    let region = Region::builder(count * count * 8192).seats(count).build().unwrap();
    let work = |me: &mut Endpoint| {
        while me.peers().len() < count - 1 {
            std::thread::sleep(Duration::from_millis(20));
        }
        let body = |from: PeerId, to: PeerId| pattern(from.seat() as u64, 8 + 4 * to.seat());
        let (id, mut senders) = (me.id(), Vec::new());
        me.peers().into_iter().for_each(|peer| me.send(peer, 0, &body(id, peer)).unwrap());
        while senders.len() < count - 1 {
            let (from, bytes) = next(me);
            assert!(bytes == body(from, id));
            senders.push(from);
        }
        senders.sort();
        assert_eq!(senders, me.peers());
    };
    let (shared, private) = run(&region, count, work, || claimed(&region));
    assert!(shared <= count * (count * 4096 + (256 << 10)), "{shared}");
    assert!(private <= (count as u64 * 3 + 256) << 10, "{private}");
    assert_empty(&region);
}

/// Each greets a hub and waits for its answer.
fn joining(count: usize) {
    let region = Region::builder(count << 15).seats(count + 1).build().unwrap();
    let hub = fork(|| {
        let mut hub = Endpoint::builder(&region.reopen().unwrap()).build().unwrap();
        loop {
            let (from, bytes) = next(&mut hub);
            hub.send(from, 0, &bytes).unwrap();
        }
    });
    until(|| (region.stats().seats_taken == 1).then_some(()));
    let work = |me: &mut Endpoint| {
        let hub = until(|| me.peers().into_iter().find(|peer| peer.seat() == 0));
        me.send(hub, 0, b"hello").unwrap();
        assert_eq!(next(me), (hub, b"hello".to_vec()));
    };
    let (shared, private) = run(&region, count, work, || claimed(&region));
    // The first few rings are large.
    assert!(shared <= count * (8 << 10) + region.size() / 8, "{shared}");
    assert!(private <= 256 << 10, "{private}");
    hub.kill();
    assert_empty(&region);
}

#[test]
fn forty_peers_send_all_to_all_native_unsanitized() {
    all_to_all(40);
}

#[test]
#[ignore = "takes long; `tests/run shm` runs it"]
fn at_scale_256_peers_send_all_to_all() {
    all_to_all(256);
}

#[test]
fn a_hundred_peers_join_native_unsanitized() {
    joining(100);
}

#[test]
#[ignore = "takes long; `tests/run shm` runs it"]
fn at_scale_2048_peers_join() {
    joining(2048);
}

#[test]
fn among_many_the_last_seats_still_learn_of_joins_leaves_and_deaths() {
    let region = Region::builder(8 << 20).seats(100).build().unwrap();
    let _crowd: Vec<_> = (0..90).map(|_| seat(&region).build().unwrap()).collect();
    let mut probing = seat(&region).build().unwrap();
    let mut linked = seat(&region).probe_interval(PATIENCE).build().unwrap();
    while probing.wait(Duration::from_millis(10)).unwrap() {}

    let leaver = seat(&region).build().unwrap();
    assert!(probing.wait(PATIENCE).unwrap());
    let (log, left) = std::sync::mpsc::channel();
    linked.on_leave(move |peer| log.send(peer).unwrap());
    let id = leaver.id();
    linked.send(id, 0, b"").unwrap();
    drop(leaver);
    assert_eq!((linked.progress(), left.try_recv()), (1, Ok(id)));

    let (child, dead) = crate::deaths::peer_that(&region, |_, _| ());
    assert_eq!(probing.add_peers(&[dead]), [true]);
    child.kill();
    assert_eq!(next_error(&mut probing).0, dead);
}
