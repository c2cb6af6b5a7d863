//! Hundreds of processes that all talk, and thousands that join, with default settings.
#![allow(clippy::undocumented_unsafe_blocks)]

use std::io::{Read, Write};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};

use pinpool::shm::{Endpoint, PeerId, Region};

const PATIENCE: Duration = Duration::from_secs(300);

/// The child is killed if this thread ends first.
fn fork(work: impl FnOnce()) -> libc::pid_t {
    match unsafe { libc::fork() } {
        0 => unsafe {
            libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL as usize);
            libc::_exit(catch_unwind(AssertUnwindSafe(work)).is_err().into())
        },
        child => Some(child).filter(|&it| it > 0).expect("cannot fork"),
    }
}

/// Waits for a child that must succeed, and returns the processor time that it took.
fn join(child: libc::pid_t) -> Duration {
    let (mut status, mut usage) = (0, unsafe { std::mem::zeroed::<libc::rusage>() });
    assert_eq!((unsafe { libc::wait4(child, &mut status, 0, &mut usage) }, status), (child, 0));
    let times = [usage.ru_utime, usage.ru_stime];
    times.map(|it| Duration::new(it.tv_sec as u64, 1000 * it.tv_usec as u32)).iter().sum()
}

/// This process's anonymous memory, in KiB.
fn private_kib() -> u32 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).unwrap();
    line.trim_end_matches("kB").trim().parse().unwrap()
}

fn next(endpoint: &mut Endpoint) -> (PeerId, Vec<u8>) {
    loop {
        if let Some(message) = endpoint.recv() {
            return (message.sender(), message.to_vec());
        }
        assert!(endpoint.wait(PATIENCE).unwrap(), "no message came");
    }
}

/// Runs `work` in `count` processes, none of which leaves before all have finished. It returns the
/// bytes of the region that were then claimed, and the most KiB of private memory that one gained.
fn run(region: &Region, count: usize, work: impl Fn(&mut Endpoint)) -> (usize, usize) {
    let start = Instant::now();
    let [(mut gate, mut opener), (mut reports, mut reporter)] =
        [(); 2].map(|()| std::io::pipe().unwrap());
    let mut member = || {
        let before = private_kib();
        let endpoint = catch_unwind(AssertUnwindSafe(|| {
            let mut endpoint = Endpoint::builder(&region.reopen().unwrap()).build().unwrap();
            work(&mut endpoint);
            endpoint.flush(PATIENCE).unwrap();
            endpoint
        }));
        let gained = endpoint.is_ok().then(|| private_kib().saturating_sub(before));
        reporter.write_all(&gained.unwrap_or(u32::MAX).to_ne_bytes()).unwrap();
        gate.read_exact(&mut [0]).unwrap();
    };
    let children: Vec<_> = (0..count).map(|_| fork(&mut member)).collect();
    let report = |_| {
        let mut bytes = [0; 4];
        reports.read_exact(&mut bytes).unwrap();
        Some(u32::from_ne_bytes(bytes)).filter(|&it| it != u32::MAX).expect("a process failed")
    };
    let private = (0..count).map(report).max().unwrap() as usize;
    let (worked, stats) = (start.elapsed(), region.stats());
    let shared = stats.capacity_bytes - stats.free_bytes;
    opener.write_all(&vec![0; count]).unwrap();
    let each = children.into_iter().map(join).sum::<Duration>() / count as u32;
    println!(
        "{count} processes: done in {worked:.1?} and gone in {:.1?}, with {} MiB of the region; \
        each took {each:.1?} of processor time, and at most {private} KiB of its own",
        start.elapsed(),
        shared >> 20
    );
    (shared, private)
}

fn assert_empty(region: &Region) {
    region.reclaim();
    let stats = region.stats();
    assert_eq!((stats.free_bytes, stats.seats_taken + stats.seats_gone), (stats.capacity_bytes, 0));
}

#[test]
#[ignore = "takes long; `tests/run soak` runs it"]
fn peers_send_all_to_all() {
    for count in [64, 256] {
        let region = Region::builder(count * count * 8192).seats(count).build().unwrap();
        let body = |from: PeerId, to: PeerId| vec![from.seat() as u8; 8 + 4 * to.seat()];
        let (shared, private) = run(&region, count, |me| {
            while me.peers().len() < count - 1 {
                assert!(me.wait(PATIENCE).unwrap(), "not all have joined");
            }
            let id = me.id();
            me.peers().into_iter().for_each(|peer| me.send(peer, 0, &body(id, peer)).unwrap());
            let mut got: Vec<_> = (1..count).map(|_| next(me)).collect();
            got.sort();
            assert!(got.into_iter().eq(me.peers().into_iter().map(|it| (it, body(it, id)))));
        });
        // A ring for each pair, and each process's fragments.
        assert!(shared <= count * (count * 4096 + (256 << 10)) && private <= 3 * count + 512);
        assert_empty(&region);
    }
}

#[test]
#[ignore = "takes long; `tests/run soak` runs it"]
fn peers_join_and_greet_a_server() {
    for count in [256, 2048] {
        let region = Region::builder(count << 15).seats(count + 1).build().unwrap();
        let server = fork(|| {
            let mut server = Endpoint::builder(&region.reopen().unwrap()).build().unwrap();
            for _ in 0..count {
                let (from, bytes) = next(&mut server);
                server.send(from, 0, &bytes).unwrap();
            }
            while !server.peers().is_empty() {
                server.wait(PATIENCE).unwrap();
                server.progress();
            }
            assert_eq!(server.take_error(), None);
        });
        while region.stats().seats_taken == 0 {
            std::thread::sleep(Duration::from_millis(1));
        }
        let (shared, private) = run(&region, count, |me| {
            while me.peers().first().is_none_or(|peer| peer.seat() != 0) {
                assert!(me.wait(PATIENCE).unwrap(), "the server has not opened");
            }
            let server = me.peers()[0];
            me.send(server, 0, b"hello").unwrap();
            assert_eq!(next(me), (server, b"hello".to_vec()));
        });
        println!("the server took {:.1?}", join(server));
        // Two rings for each process, of which the first few are large.
        assert!(shared <= count * (8 << 10) + region.size() / 8 && private <= 512);
        assert_empty(&region);
    }
}
