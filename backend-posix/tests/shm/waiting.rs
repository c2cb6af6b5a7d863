//! Sleeping and being woken. Probes are an hour apart here, so a lost wake-up fails the test.

use std::os::fd::AsRawFd;
use std::sync::mpsc::channel;
use std::time::{Duration, Instant};

use crate::support::*;
use pinpool_test_support::forbid;

fn sleeper(region: &Region) -> Endpoint {
    let builder = seat(region).spin(Duration::ZERO).probe_interval(Duration::from_secs(3600));
    builder.ring_size(4096).build().unwrap()
}

fn play(endpoint: &mut Endpoint, peer: PeerId, serves: bool) {
    let start = Instant::now();
    for round in 0..1000u32 {
        if serves {
            endpoint.send(peer, 0, &round.to_ne_bytes()).unwrap();
        }
        assert_eq!(next(endpoint).1, round.to_ne_bytes());
        if !serves {
            endpoint.send(peer, 0, &round.to_ne_bytes()).unwrap();
        }
    }
    // Several rings' worth, so that the sender sleeps for room too.
    for _ in 0..2000 {
        match serves {
            true => endpoint.send_blocking(peer, 0, &[0; 100], PATIENCE).unwrap(),
            false => _ = next(endpoint),
        }
    }
    assert!(start.elapsed() < PATIENCE, "a sleep ran to its timeout");
}

fn play_against_a_child(prepare: impl FnOnce(), serves: bool) {
    let region = region();
    let mut parent = sleeper(&region);
    let id = parent.id();
    let child = fork(|| {
        prepare();
        play(&mut sleeper(&region), id, !serves);
    });
    let peer = until(|| parent.peers().pop());
    play(&mut parent, peer, serves);
    child.join();
}

#[test]
fn no_wake_up_is_lost() {
    play_against_a_child(|| (), true);
}

#[test]
fn no_wake_up_is_lost_where_membarrier_is_forbidden_native() {
    play_against_a_child(|| forbid(libc::SYS_membarrier), true);
    play_against_a_child(|| forbid(libc::SYS_membarrier), false);
}

#[test]
fn a_wait_with_nothing_to_do_lasts_its_timeout() {
    let (mut endpoint, start) = (seat(&region()).build().unwrap(), Instant::now());
    assert!(!endpoint.wait(Duration::from_millis(30)).unwrap());
    assert!(start.elapsed() >= Duration::from_millis(30));
}

#[test]
fn a_wait_ends_for_room_that_progress_has_already_seen_and_for_a_returned_loan() {
    let region = region();
    let mine = region.reopen().unwrap();
    let mut a = Endpoint::builder(&mine).probe_interval(Duration::from_secs(3600)).build().unwrap();
    let mut b = sleeper(&region);
    while a.try_send(b.id(), 0, b"").is_ok() {}
    while a.wait(Duration::ZERO).unwrap() {}
    while b.recv().is_some() {}
    a.progress();
    assert!(a.wait(Duration::ZERO).unwrap());

    lend(&mut a, &Pool::builder(mine).build().unwrap(), b.id(), b"x");
    let loan = b.recv().unwrap().into_loan().unwrap();
    assert!(!a.wait(Duration::from_millis(5)).unwrap());
    let start = Instant::now();
    std::thread::spawn(|| (std::thread::sleep(Duration::from_millis(20)), drop(loan)));
    assert!(a.wait(PATIENCE).unwrap() && a.progress() == 1 && start.elapsed() < PATIENCE);
}

/// The filter kills the child at any call but `exit_group`, and a sanitizer makes calls of its own.
#[test]
fn a_send_to_a_peer_that_is_awake_makes_no_system_call_native_unsanitized() {
    let region = region();
    let mut parent = sleeper(&region);
    let (id, bytes) = (parent.id(), vec![1; 4096]);
    let child = fork(|| {
        let mut endpoint = seat(&region).build().unwrap();
        endpoint.send(id, 0, &bytes).unwrap();
        let kill = libc::sock_filter { code: 6, jt: 0, jf: 0, k: libc::SECCOMP_RET_KILL_PROCESS };
        let load = libc::sock_filter { code: 0x20, k: 0, ..kill };
        let is_exit =
            libc::sock_filter { code: 0x15, jt: 1, jf: 0, k: libc::SYS_exit_group as u32 };
        let mut filter =
            [load, is_exit, kill, libc::sock_filter { k: libc::SECCOMP_RET_ALLOW, ..kill }];
        let program = libc::sock_fprog { len: 4, filter: filter.as_mut_ptr() };
        unsafe {
            libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1usize, 0usize, 0usize, 0usize);
            assert_eq!(libc::prctl(libc::PR_SET_SECCOMP, 2usize, &raw const program), 0);
        }
        (0..100).for_each(|_| endpoint.send(id, 0, b"short").unwrap());
        (0..3).for_each(|_| endpoint.send(id, 0, &bytes).unwrap());
        unsafe { libc::_exit(0) };
    });
    child.join();
    assert_eq!(std::iter::from_fn(|| parent.recv().map(drop)).count(), 104);
}

#[test]
fn the_descriptor_is_readable_when_there_is_work_and_not_before() {
    let region = region();
    let (mut a, mut b) = (sleeper(&region), sleeper(&region));
    let fd = b.descriptor().unwrap().as_raw_fd();
    let is_readable = |millis| {
        let mut watched = libc::pollfd { fd, events: libc::POLLIN, revents: 0 };
        unsafe { libc::poll(&mut watched, 1, millis) == 1 }
    };
    assert!(b.arm().unwrap() && !is_readable(20));
    for _ in 0..300 {
        assert!(b.arm().unwrap());
        a.send(b.id(), 0, b"wake").unwrap();
        assert!(is_readable(120_000));
        assert!(!b.arm().unwrap(), "there is a message");
        assert!(b.recv().is_some());
    }
}

#[test]
fn a_progress_thread_runs_callbacks_and_drains_what_others_queue() {
    let (region, (log, seen)) = (region(), channel());
    let (a, mut b) = (sleeper(&region), sleeper(&region));
    b.on_message(0, move |_, message| log.send(message.to_vec()).unwrap());
    let peer = b.id();
    let (a, b) = (a.spawn().unwrap(), b.spawn().unwrap());
    for round in 0..60 {
        let bytes = pattern(round, if round % 20 == 0 { 5 << 20 } else { 10 });
        a.lock().send(peer, 0, &bytes).unwrap();
        assert!(seen.recv_timeout(PATIENCE).unwrap() == bytes);
        b.lock().progress();
    }
    a.lock().send(peer, 1, b"polled").unwrap();
    assert_eq!(next(&mut b.stop()).1, b"polled");
    drop(a);
    assert_empty(&region);
}

#[test]
fn a_refusal_by_one_peer_does_not_hide_room_at_another() {
    let region = region();
    let [mut me, mut a, b] = [(); 3].map(|()| sleeper(&region));
    for peer in [a.id(), b.id()] {
        while me.try_send(peer, 0, b"").is_ok() {}
    }
    while a.recv().is_some() {}
    me.progress();
    assert!(me.try_send(b.id(), 0, b"").is_err() && me.wait(Duration::ZERO).unwrap());
}

#[test]
fn a_wait_ends_for_a_loan_that_returns_after_its_borrower_has_left() {
    let region = region();
    let ((mut a, pool), mut b) = (lender(&region), sleeper(&region));
    let mut loans = vec![];
    for _ in 0..2 {
        lend(&mut a, &pool, b.id(), b"x");
        loans.push(b.recv().unwrap().into_loan().unwrap());
    }
    drop(b);
    a.progress();
    loans.pop();
    assert!(a.wait(Duration::ZERO).unwrap() && a.progress() == 1);
}

#[test]
fn a_signal_ends_the_waits_of_an_interruptible_endpoint_and_of_no_other() {
    let region = region();
    fork(|| {
        let mut deaf = sleeper(&region);
        let mut me = seat(&region).interruptible(true).probe_interval(PATIENCE).build().unwrap();
        signal_every(Duration::from_millis(2));
        assert_eq!(kind(me.wait(PATIENCE)), ErrorKind::Interrupted);
        let long = vec![0; 4 << 20];
        assert_eq!(kind(me.send_blocking(deaf.id(), 0, &long, PATIENCE)), ErrorKind::Interrupted);
        me.send(deaf.id(), 0, &pattern(0, long.len())).unwrap();
        assert_eq!(kind(me.flush(PATIENCE)), ErrorKind::Interrupted);

        // The interrupted send delivered nothing, and the flush lost nothing.
        let got = until(|| (me.progress(), deaf.recv().map(|it| it.to_vec())).1);
        assert!(got == pattern(0, long.len()) && deaf.recv().is_none());
        assert_eq!(deaf.wait(Duration::from_millis(20)), Ok(false));
    })
    .join();
}
