//! A region that is full: what comes back by itself, and who cannot starve whom.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use pinpool_core::Buffer;
use pinpool_core::testing::MockRegistrar;

use crate::deaths::peer_that;
use crate::support::*;

const MIB: usize = 1 << 20;

fn fill<K: Send + Sync>(pool: &Pool<K, Shared>, size: usize) -> Vec<Buffer<K, Shared>> {
    std::iter::from_fn(|| pool.alloc(size).ok()).collect()
}

fn deliver(from: &mut Endpoint, to: &mut Endpoint, len: usize) {
    from.send(to.id(), 0, &pattern(0, len)).unwrap();
    let got = std::iter::repeat_with(|| (from.progress(), to.recv().map(|it| it.to_vec())).1);
    assert!(got.take(100_000).flatten().next() == Some(pattern(0, len)));
}

fn claimed(region: &Region) -> usize {
    region.stats().capacity_bytes - region.stats().free_bytes
}

#[test]
fn a_pool_that_fills_the_region_leaves_endpoints_enough_to_join_and_to_send() {
    let region = Region::builder(16 * MIB).seats(32).build().unwrap();
    let (mut me, pool) = lender(&region);
    let mut blocks = fill(&pool, 4096);
    assert!(blocks.len() * 4096 > 15 * MIB, "{}", blocks.len());
    for mut peer in [(); 31].map(|()| seat(&region).build().unwrap()) {
        deliver(&mut me, &mut peer, 100_000);
        deliver(&mut peer, &mut me, 8);
        let fragment = me.gather(0, &[b"in place"]).unwrap();
        me.send_fragment(peer.id(), 0, fragment).unwrap();
        me.hand_over(peer.id(), 0, blocks.pop().unwrap()).unwrap();
        assert_eq!([(); 2].map(|()| next(&mut peer).1), [&b"in place"[..], b""]);
    }
}

#[test]
fn with_no_endpoint_a_pool_has_the_whole_region_and_gives_it_to_one_that_comes() {
    let region = region();
    let (nic, capacity) = (MockRegistrar::new("nic"), region.stats().capacity_bytes);
    let pool = Pool::builder(region.clone()).register(nic.clone()).build().unwrap();
    let blocks = fill(&pool, 4096);
    assert!(blocks.len() * 4096 > capacity - (256 << 10));
    // Where pages are larger than chunks, the pool leaves some.
    (0..).take_while(|number| region.area(&format!("rest {number}"), 1).is_ok()).for_each(drop);
    let (mut a, mut b) = pair(&region);
    assert_eq!(kind(a.send(b.id(), 0, b"")), ErrorKind::Exhausted);
    drop(blocks);
    deliver(&mut a, &mut b, 8);
    assert_eq!(nic.live(), 0);
}

#[test]
fn the_pools_and_areas_of_one_process_take_each_others_idle_segments() {
    let region = region();
    let pools = [region.clone(), region.clone(), region.reopen().unwrap()];
    let pools = pools.map(|it| Pool::builder(it).build().unwrap());
    for pool in pools.iter().cycle().take(4) {
        assert!(fill(pool, 1000).len() > 14_000);
    }
    region.area("most", 15 * MIB).unwrap();
}

#[test]
fn another_process_gives_back_idle_segments_when_it_waits_or_polls_or_allocates() {
    for how in 0..3 {
        let (region, is_idle) = (region(), &shared_words(1)[0]);
        let _child = fork(|| {
            let mine = region.reopen().unwrap();
            let builder = Endpoint::builder(&mine).probe_interval(Duration::from_secs(3600));
            let mut endpoint = (how == 0).then(|| builder.build().unwrap());
            let pool = Pool::builder(mine).idle_timeout(Duration::MAX).build().unwrap();
            let blocks: Vec<_> = (0..4000).map(|_| pool.alloc(3000).unwrap()).collect();
            drop(blocks);
            is_idle.store(1, SeqCst);
            loop {
                match &mut endpoint {
                    Some(endpoint) => _ = endpoint.wait(PATIENCE),
                    None if how == 1 => _ = pool.poll(),
                    None => drop([(); 300].map(|()| pool.alloc(2000))),
                }
                std::thread::sleep(Duration::from_millis(1));
            }
        });
        until(|| (is_idle.load(SeqCst) == 1).then_some(()));
        assert!(claimed(&region) > 11 * MIB, "warm memory went with no one asking");
        let pool = Pool::builder(region.clone()).build().unwrap();
        until(|| pool.alloc(8 * MIB).ok());
    }
}

#[test]
fn a_process_that_never_answers_only_delays_a_refusal() {
    let region = region();
    let _peer = peer_that(&region, |_, pool| drop(pool.alloc(12 * MIB).unwrap()));
    let pool = Pool::builder(region).build().unwrap();
    (0..3).for_each(|_| assert_eq!(kind(pool.alloc(8 * MIB)), ErrorKind::Exhausted));
}

#[test]
fn fragments_go_back_when_they_are_wanted_or_idle_or_their_endpoint_ends() {
    let region = region();
    let mut a =
        Endpoint::builder(&region).probe_interval(Duration::from_millis(2)).build().unwrap();
    let mut b = seat(&region).initial_fragments(0).build().unwrap();
    let at_first = a.stats().fragments;
    let grow = |a: &mut Endpoint, b: &mut Endpoint| {
        let held: Vec<_> = (0..100).map(|_| a.fragment(60_000).unwrap()).collect();
        drop(held);
        deliver(a, b, MIB);
        assert!(b.recv().is_none());
    };
    grow(&mut a, &mut b);
    assert!(claimed(&region) > 6 * MIB);
    until(|| (a.progress(), a.stats().fragments == at_first).1.then_some(()));
    assert!(claimed(&region) < MIB / 4);

    // The one that is still being filled stays, and so does the one that is unread.
    grow(&mut a, &mut b);
    let kept = a.gather(0, &[&pattern(1, 9000)]).unwrap();
    a.send(b.id(), 0, &pattern(2, 5000)).unwrap();
    let pool = Pool::builder(region.reopen().unwrap()).build().unwrap();
    assert_eq!(kind(pool.alloc(13 * MIB)), ErrorKind::Exhausted);
    a.progress();
    assert!(claimed(&region) < MIB);
    let all: Vec<_> = std::iter::from_fn(|| pool.alloc_zeroed(64 << 10, 1).ok()).collect();
    assert!(kept.to_vec() == pattern(1, 9000) && next(&mut b).1 == pattern(2, 5000));
    drop((all, pool, kept));

    grow(&mut a, &mut b);
    drop(a);
    assert!(claimed(&region) < MIB / 4);
}

#[test]
fn peers_that_do_not_read_leave_a_healthy_one_its_fragments_native() {
    for (count, len, in_place) in [(40, 4000, false), (40, 20_000, false), (3, 100, true)] {
        let region = Region::builder(32 * MIB).build().unwrap();
        let (mut me, mut healthy) = pair(&region);
        let stalled: Vec<_> = (0..count).map(|_| seat(&region).build().unwrap()).collect();
        for peer in &stalled {
            let mut send = || match in_place {
                true => {
                    me.fragment(len).map(|it| me.send_fragment(peer.id(), 0, it).is_ok()).unwrap()
                }
                false => me.try_send(peer.id(), 0, &vec![0; len]).is_ok(),
            };
            while send() {}
        }
        for seed in 0..50 {
            let fragment = me.gather(0, &[&pattern(seed, len)]).unwrap();
            me.send_fragment(healthy.id(), 0, fragment).unwrap();
            let got = until(|| (me.progress(), healthy.recv().map(|it| it.to_vec())).1);
            assert!(got == pattern(seed, len));
        }
        deliver(&mut me, &mut healthy, MIB);
    }
}

#[test]
fn four_dozen_ranks_with_pools_talk_all_to_all_in_64_mib_native_unsanitized() {
    let region = Region::builder(64 * MIB).build().unwrap();
    let mut ranks: Vec<(Endpoint, _, _)> = Vec::new();
    // They send as they come, so the first rings are made while the region looks roomy.
    for _ in 0..48 {
        let mine = region.reopen().unwrap();
        let mut endpoint = Endpoint::builder(&mine).build().unwrap();
        let pool = Pool::builder(mine).build().unwrap();
        for (other, ..) in &mut ranks {
            deliver(&mut endpoint, other, 8);
            deliver(other, &mut endpoint, 8);
        }
        let blocks = [100, 5000, 100_000].map(|size| pool.alloc(size).unwrap());
        ranks.push((endpoint, pool, blocks));
    }
    let (ids, message): (Vec<_>, _) = (ranks.iter().map(|it| it.0.id()).collect(), [7; 20_000]);
    for (endpoint, ..) in &mut ranks {
        ids.iter().for_each(|&peer| endpoint.send(peer, 0, &message).unwrap());
    }
    let mut left = 48 * 48;
    until(|| {
        for (endpoint, ..) in &mut ranks {
            while let Some(got) = endpoint.recv() {
                assert!(got.to_vec() == message);
                left -= 1;
            }
        }
        (left == 0).then_some(())
    });
    assert!(claimed(&region) < 58 * MIB, "{}", claimed(&region));
}

#[test]
fn a_blocked_send_sets_aside_no_more_than_its_setting_and_keeps_some_for_its_peer() {
    let region = region();
    let mut me = seat(&region).max_set_aside(40_000).build().unwrap();
    let (mut awaited, mut other) = pair(&region);
    let (id, long) = (awaited.id(), vec![0; 8 * MIB]);
    let mut block_until = |from: &mut Endpoint, least: usize| {
        (0..100).for_each(|seed| from.send(me.id(), 0, &pattern(seed, 500)).unwrap());
        let mut block = || {
            from.progress();
            let error = me.send_blocking(id, 0, &long, Duration::from_millis(2)).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::TimedOut);
            (me.stats().set_aside_bytes, error.limit())
        };
        until(|| (block().0 >= least).then_some(()));
        let (bytes, limit) = block();
        assert!(bytes < least + 600, "{bytes}");
        limit
    };
    assert_eq!(block_until(&mut other, 30_000), None);
    assert_eq!(block_until(&mut awaited, 40_000), Some(40_000));

    let mut counts = [0, 0];
    while counts != [100, 100] {
        let (from, bytes) = until(|| {
            awaited.progress();
            other.progress();
            me.recv().map(|it| (it.sender(), it.to_vec()))
        });
        let count = &mut counts[usize::from(from == id)];
        assert!(bytes == pattern(*count, 500));
        *count += 1;
    }
    assert_eq!(me.stats().set_aside_bytes, 0);
}

#[test]
fn of_many_senders_that_lack_fragments_one_keeps_asking_for_room() {
    let region = region();
    // A fragment of this size never fits.
    let builder = || seat(&region).max_fragment(32 * MIB).probe_interval(PATIENCE);
    let (mut receiver, mut senders) =
        (builder().build().unwrap(), [(); 5].map(|()| builder().build().unwrap()));
    let shortages = || unsafe { region.base().add(128).cast::<u32>().read_volatile() };
    for round in 0..3 {
        let before = shortages();
        senders.iter_mut().for_each(|sender| deliver(sender, &mut receiver, 10_000));
        assert!(if round == 0 { shortages() - before == 5 } else { shortages() - before <= 1 });
        // A change of seats has each try again.
        drop(builder().build().unwrap());
        senders.iter_mut().for_each(|sender| _ = sender.progress());
    }
}
