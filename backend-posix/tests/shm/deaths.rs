//! Peers that are killed, stopped or forked.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc::channel;
use std::time::Duration;

use pinpool_core::Source;

use crate::support::*;

/// Forks a peer that runs `work` and then sleeps, and waits until it has.
pub fn peer_that(
    region: &Region,
    work: impl FnOnce(&mut Endpoint, &Pool<(), Shared>),
) -> (Child, PeerId) {
    let id = &shared_words(1)[0];
    let child = fork(|| {
        let (mut endpoint, pool) = lender(region);
        work(&mut endpoint, &pool);
        id.store(endpoint.id().to_bits().into(), SeqCst);
        sleep_for_ever();
    });
    (child, until(|| Some(id.load(SeqCst) as u32).filter(|&id| id != 0).map(PeerId::from_bits)))
}

#[test]
fn what_the_dead_fully_sent_is_delivered_and_then_the_error_comes() {
    let (region, (log, events)) = (region(), channel());
    let mut survivor = seat(&region).build().unwrap();
    let me = survivor.id();
    let (child, dead) = peer_that(&region, |endpoint, _| {
        // The last is only partly sent.
        [5, 5000, 200_000, 8 << 20]
            .into_iter()
            .for_each(|len| endpoint.send(me, 0, &pattern(0, len)).unwrap());
    });
    child.kill();
    assert_eq!(region.reclaim(), 0, "its messages are unread");

    let errors = log.clone();
    survivor.on_message(0, move |_, it| log.send(Ok(it.to_vec())).unwrap());
    survivor.on_error(move |peer, error| errors.send(Err((peer, error.to_string()))).unwrap());
    until(|| (survivor.progress(), region.stats().seats_gone == 0).1.then_some(()));
    let whole = [5, 5000, 200_000].map(|len| Ok(pattern(0, len)));
    let death = Err((dead, format!("shm: the peer has died: {dead}")));
    assert!(events.try_iter().eq(whole.into_iter().chain([death])));
    assert_eq!(kind(survivor.send(dead, 0, b"")), ErrorKind::PeerGone);
    drop(survivor);
    assert_empty(&region);
}

#[test]
fn a_dead_owners_buffer_stays_until_it_is_dropped() {
    let region = region();
    let mut survivor = seat(&region).build().unwrap();
    let me = survivor.id();
    let (child, dead) = peer_that(&region, |it, pool| lend(it, pool, me, &pattern(1, 100_000)));
    let loan = survivor.recv().unwrap().into_loan().unwrap();
    child.kill();
    assert_eq!(next_error(&mut survivor).0, dead);

    let pool = Pool::builder(region.reopen().unwrap()).build().unwrap();
    let everything: Vec<_> = std::iter::from_fn(|| pool.alloc_zeroed(50_000, 1).ok()).collect();
    assert!(loan.to_vec() == pattern(1, 100_000) && region.stats().seats_gone == 1);
    drop((everything, pool, loan));
    survivor.progress();
    assert_eq!(region.stats().seats_gone, 0);
}

#[test]
fn a_dead_receivers_sends_fail_and_its_successor_gets_none_of_them() {
    let (region, (log, done)) = (region(), channel());
    let (mut sender, pool) = lender(&region);
    let (child, dead) = peer_that(&region, |_, _| ());
    let (lent, owned) = (log.clone(), log);
    sender.send(dead, 0, b"stale").unwrap();
    let buffer = pool.alloc(8).unwrap();
    sender.hand_over_then(dead, 0, buffer, move |it| lent.send(kind(it)).unwrap()).unwrap();
    sender
        .send_owned(dead, 0, vec![0; 8 << 20], move |_, it| owned.send(kind(it)).unwrap())
        .unwrap();
    child.kill();

    let mut successor = seat(&region).build().unwrap();
    assert!(successor.id().seat() == dead.seat() && successor.id() != dead);
    assert!(!successor.wait(Duration::from_millis(10)).unwrap());
    sender.send(successor.id(), 0, b"fresh").unwrap();
    assert_eq!(next(&mut successor).1, b"fresh");
    assert_eq!(next_error(&mut sender).0, dead);
    assert!(done.try_iter().eq([ErrorKind::PeerGone; 2]));
    assert_eq!((sender.stats().rings_out, sender.stats().loans_out), (1, 0));
}

#[test]
fn a_peer_that_leaves_is_no_error_and_its_last_message_comes_first() {
    let (region, (log, left)) = (region(), channel());
    let (mut a, mut b) = pair(&region);
    b.on_leave(move |peer| log.send(peer).unwrap());
    let id = a.id();
    a.send(b.id(), 0, b"bye").unwrap();
    drop(a);
    assert_eq!(b.progress(), 0);
    assert_eq!(next(&mut b).1, b"bye");
    assert_eq!((b.progress(), left.try_recv(), b.take_error()), (1, Ok(id), None));
    assert!(b.send(id, 0, b"").unwrap_err().to_string().contains("has left"));
}

#[test]
fn a_stopped_peer_in_another_pid_namespace_is_alive_and_a_killed_one_dead_native_unsanitized() {
    let (region, pids) = (region(), shared_words(2));
    let mut parent = seat(&region).build().unwrap();
    let me = parent.id();
    let mut start = |index: usize| {
        let outer = fork(|| {
            let flags =
                libc::CLONE_NEWUSER | libc::CLONE_NEWPID | libc::CLONE_NEWIPC | libc::CLONE_NEWNET;
            if unsafe { libc::unshare(flags) } != 0 {
                return pids[index].store(u64::MAX, SeqCst);
            }
            let inner = fork(|| {
                let mine = Region::from_fd(&region).unwrap();
                assert_ne!(mine.base(), region.base());
                let mut endpoint = Endpoint::builder(&mine).build().unwrap();
                endpoint.send(me, 0, &std::process::id().to_ne_bytes()).unwrap();
                loop {
                    let (from, bytes) = next(&mut endpoint);
                    endpoint.send(from, 0, &bytes).unwrap();
                }
            });
            pids[index].store(inner.0 as u64, SeqCst);
            sleep_for_ever();
        });
        let pid = until(|| Some(pids[index].load(SeqCst)).filter(|&pid| pid != 0));
        (pid != u64::MAX).then(|| (outer, pid as i32, next(&mut parent)))
    };
    let (Some((_a, pid, (first, one))), Some((_b, _, (second, uno)))) = (start(0), start(1)) else {
        return pinpool_core::testing::skip("this user cannot make namespaces");
    };
    assert!(first != second && one == 1u32.to_ne_bytes() && one == uno);

    unsafe { libc::kill(pid, libc::SIGSTOP) };
    let stat = || std::fs::read_to_string(format!("/proc/{pid}/stat")).unwrap();
    until(|| stat().contains(") T ").then_some(()));
    parent.send(first, 0, b"there?").unwrap();
    assert!(!parent.wait(Duration::from_millis(50)).unwrap());
    assert_eq!(parent.add_peers(&[first, second]), [true, true]);
    unsafe { libc::kill(pid, libc::SIGCONT) };
    assert_eq!(next(&mut parent), (first, b"there?".to_vec()));
    unsafe { libc::kill(pid, libc::SIGKILL) };
    assert_eq!(next_error(&mut parent).0, first);
    assert_eq!(parent.peers(), [second]);
}

#[test]
fn a_child_that_drops_what_it_inherited_harms_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("region");
    let region = Region::builder(16 << 20).seats(4).path(&path).build().unwrap();
    let ((mut a, pool), (mut b, their_pool)) = (lender(&region), lender(&region));
    lend(&mut b, &their_pool, a.id(), b"kept");
    let loan = a.recv().unwrap().into_loan().unwrap();
    lend(&mut a, &pool, b.id(), b"out");
    b.send(a.id(), 0, b"unread").unwrap();
    let (before, peer) = (region.stats(), b.id());

    let mut all = Some((a, pool, loan, region));
    fork(|| {
        let (mut a, pool, loan, region) = all.take().unwrap();
        assert_eq!(kind(a.send(peer, 0, b"forged")), ErrorKind::WrongThread);
        assert_eq!(kind(Endpoint::builder(&region).build()), ErrorKind::WrongThread);
        assert!(a.recv().is_none() && loan.to_vec() == b"kept");
        drop((a, pool, loan, region));
    })
    .join();

    let (mut a, _pool, _loan, region) = all.unwrap();
    assert_eq!((region.reclaim(), region.stats(), path.exists()), (0, before, true));
    assert_eq!((b.progress(), b.stats().loans_out), (0, 1));
    assert_eq!((next(&mut a).1, next(&mut b).1), (b"unread".to_vec(), b"out".to_vec()));
    assert!(b.recv().is_none() && b.peers() == [a.id()]);
}

#[test]
fn a_child_that_lives_on_does_not_hide_its_parents_death() {
    let (region, flags) = (region(), shared_words(2));
    let mut survivor = seat(&region).build().unwrap();
    let (child, dead) = peer_that(&region, |_, _| {
        std::mem::forget(fork(|| {
            unsafe { libc::prctl(libc::PR_SET_PDEATHSIG, 0usize) };
            flags[0].store(1, SeqCst);
            until(|| (flags[1].load(SeqCst) == 1).then_some(()));
            flags[0].store(2, SeqCst);
        }));
    });
    until(|| (flags[0].load(SeqCst) == 1).then_some(()));
    assert_eq!(survivor.add_peers(&[dead]), [true]);
    child.kill();
    assert_eq!(next_error(&mut survivor).0, dead);
    flags[1].store(1, SeqCst);
    until(|| (flags[0].load(SeqCst) == 2).then_some(()));
}

#[test]
fn a_pool_gets_back_a_buffer_whose_borrower_dies_after_the_endpoint_has_ended() {
    let region = region();
    let ((mut endpoint, pool), (child, borrower)) =
        (lender(&region), peer_that(&region, |_, _| ()));
    lend(&mut endpoint, &pool, borrower, b"loan");
    drop(endpoint);
    assert_eq!(pool.poll(), 0);
    child.kill();
    assert_eq!(pool.poll(), 1);
}

#[test]
fn a_dead_lender_keeps_only_what_is_on_loan_or_unread_even_if_its_reader_never_looks() {
    const BLOCK: usize = 100_000;
    let region = region();
    let mut survivor = seat(&region).build().unwrap();
    let me = survivor.id();
    // More loans than the ring's own block can note, with other blocks between them.
    let (child, _) = peer_that(&region, |endpoint, pool| {
        for seed in 0..40 {
            lend(endpoint, pool, me, &pattern(seed, BLOCK));
            std::mem::forget(pool.alloc(BLOCK).unwrap());
        }
        [5000, 200_000].into_iter().for_each(|len| endpoint.send(me, 0, &pattern(0, len)).unwrap());
        std::iter::from_fn(|| pool.alloc(BLOCK).ok()).for_each(std::mem::forget);
    });
    let mut loans: Vec<_> =
        (0..30).map(|_| survivor.recv().unwrap().into_loan().unwrap()).collect();
    child.kill();
    let overwrite_the_rest = || {
        let greedy = region.reopen().unwrap();
        let claims = std::iter::from_fn(|| greedy.acquire(32 << 10, 1).ok());
        claims
            .map(|it| (unsafe { it.as_ptr().write_bytes(0xff, it.len()) }, it.len()).1)
            .sum::<usize>()
    };
    let capacity = region.stats().capacity_bytes;
    let at_first = overwrite_the_rest();
    assert!(at_first > capacity / 3, "{at_first}");
    loans.extend((30..40).map(|_| survivor.recv().unwrap().into_loan().unwrap()));
    for len in [5000, 200_000] {
        assert!(next(&mut survivor).1 == pattern(0, len));
    }
    assert!(loans.iter().zip(0..).all(|(loan, seed)| loan.to_vec() == pattern(seed, BLOCK)));

    let kept = [(3, loans.remove(3)), (21, loans.remove(20))];
    drop((loans, survivor));
    let in_the_end = overwrite_the_rest();
    assert!(in_the_end > capacity - (1 << 20), "{in_the_end}");
    assert!(kept.iter().all(|(seed, loan)| loan.to_vec() == pattern(*seed, BLOCK)));
    drop(kept);
    assert_empty(&region);
}

#[test]
fn a_dead_lenders_other_chunks_are_free_when_its_death_is_reported() {
    let region = region();
    let mut survivor = seat(&region).build().unwrap();
    let me = survivor.id();
    let (child, dead) = peer_that(&region, |endpoint, pool| {
        lend(endpoint, pool, me, b"kept");
        std::mem::forget(pool.alloc(12 << 20).unwrap());
    });
    let _loan = survivor.recv().unwrap().into_loan().unwrap();
    child.kill();
    assert_eq!(next_error(&mut survivor).0, dead);
    assert!(region.stats().free_bytes > 15 << 20);
}

#[test]
fn a_death_is_no_leave_however_many_have_had_the_seat_since_native_unsanitized() {
    for (later, is_killed) in
        [0, 30, 31, 32, 33, 64].into_iter().flat_map(|n| [(n, true), (n, false)])
    {
        let (region, (log, events)) = (region(), channel());
        let (mut watcher, left) = (seat(&region).build().unwrap(), log.clone());
        watcher.on_error(move |peer, _| log.send((peer, true)).unwrap());
        watcher.on_leave(move |peer| left.send((peer, false)).unwrap());
        let peer = if is_killed {
            let (child, peer) = peer_that(&region, |_, _| ());
            watcher.send(peer, 0, b"unread").unwrap();
            (child.kill(), peer).1
        } else {
            let leaver = seat(&region).build().unwrap();
            watcher.send(leaver.id(), 0, b"unread").unwrap();
            leaver.id()
        };
        for _ in 0..later {
            assert_eq!(seat(&region).build().unwrap().id().seat(), peer.seat());
        }
        until(|| (watcher.progress() > 0).then_some(()));
        assert!(events.try_iter().eq([(peer, is_killed)]), "after {later}");
    }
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
    let (log, left) = channel();
    linked.on_leave(move |peer| log.send(peer).unwrap());
    let id = leaver.id();
    linked.send(id, 0, b"").unwrap();
    drop(leaver);
    assert_eq!((linked.progress(), left.try_recv()), (1, Ok(id)));

    let (child, dead) = peer_that(&region, |_, _| ());
    assert_eq!(probing.add_peers(&[dead]), [true]);
    child.kill();
    assert_eq!(next_error(&mut probing).0, dead);
}
