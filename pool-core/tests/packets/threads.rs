//! Many threads and many caches on one reserve.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Barrier, Mutex, mpsc};
use std::thread;

use super::*;

#[test]
fn a_burst_goes_back_on_another_thread() {
    let packets = reserve(256);
    let (send, receive) = mpsc::sync_channel(2);
    thread::scope(|scope| {
        scope.spawn(|| {
            let mut cache = packets.cache().unwrap();
            for round in 0..500u32 {
                // Up to five bursts are out, so a cache that strands packets would show.
                let mut burst = packets.burst::<32>();
                let count = cache.take(&mut burst, 32).unwrap();
                burst.retain_mut(|packet| packet.prepend(&round.to_le_bytes()).is_ok());
                assert!(count == 32 && send.send(burst).is_ok());
            }
            drop(send);
        });
        let mut cache = packets.cache().unwrap();
        for (round, mut burst) in (0u32..).zip(receive) {
            assert!(burst.iter().all(|packet| packet[..] == round.to_le_bytes()));
            cache.give(&mut burst).unwrap();
        }
    });
    assert_eq!(all(&packets).len(), 256);
}

/// Runs `test` while four blocked threads each have a cache that is as full as it gets.
fn beside_blocked_threads<T>(packets: &PacketReserve<MockKey>, test: impl FnOnce() -> T) -> T {
    let (turn, barrier) = (Mutex::new(()), Barrier::new(5));
    thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                let (mut cache, mut burst) = (packets.cache().unwrap(), packets.burst::<1>());
                let turn = turn.lock();
                for packet in all(packets) {
                    burst.push(packet).unwrap();
                    cache.give(&mut burst).unwrap();
                }
                drop(turn);
                barrier.wait();
                barrier.wait();
                cache.take(&mut burst, 1).unwrap();
            });
        }
        barrier.wait();
        let result = test();
        barrier.wait();
        result
    })
}

#[test]
fn a_reserve_refuses_only_when_every_packet_is_in_use() {
    for count in [1, 2, 33, 1000, 8191] {
        let packets = reserve(count);
        let held = beside_blocked_threads(&packets, || all(&packets));
        assert_eq!((held.len(), packets.available()), (count, 0));
        drop(held);
        assert_eq!(packets.available(), count);
    }
}

#[test]
#[cfg(target_os = "linux")]
fn with_no_barrier_each_blocked_cache_keeps_a_sixteenth_at_most_native() {
    let test = || {
        pinpool_test_support::forbid(libc::SYS_membarrier);
        let packets = reserve(1600);
        let count = beside_blocked_threads(&packets, || all(&packets).len());
        assert!((1200..1600).contains(&count), "{count}");
        assert_eq!(all(&packets).len(), 1600);
    };
    thread::spawn(test).join().unwrap();
}

#[test]
fn no_packet_has_two_owners_while_caches_are_taken_back() {
    let packets = reserve(64);
    let is_out: BTreeMap<_, _> =
        all(&packets).iter().map(|it| (it.as_ptr().addr(), AtomicBool::new(false))).collect();
    let ids = Mutex::new(Vec::new());
    let work = |seed| {
        let mut rng = fastrand::Rng::with_seed(seed);
        let (mut cache, mut burst) = (packets.cache().unwrap(), packets.burst::<40>());
        let mark =
            |it: &Packet<_>, to| assert_ne!(is_out[&it.as_ptr().addr()].swap(to, Relaxed), to);
        for _ in 0..10_000 {
            let most = if rng.u8(..8) == 0 { 40 } else { 3 };
            cache.take(&mut burst, rng.usize(1..=most)).unwrap();
            burst.iter().for_each(|packet| mark(packet, true));
            burst.retain_mut(|packet| packet.extend_from_slice(&[seed as u8; 48]).is_ok());
            assert!(burst.iter().all(|packet| packet[..] == [seed as u8; 48]));
            match rng.u8(..32) {
                0 => ids.lock().unwrap().extend(burst.pop().map(Packet::into_id)),
                1 | 2 => {
                    let id = ids.lock().unwrap().pop();
                    id.inspect(|&id| mark(&packets.from_id(id).unwrap(), false));
                }
                3 => cache = packets.cache().unwrap(),
                _ => {}
            }
            burst.iter().for_each(|packet| mark(packet, false));
            cache.give(&mut burst).unwrap();
        }
    };
    thread::scope(|scope| (0..4).for_each(|seed| drop(scope.spawn(move || work(seed)))));
    ids.into_inner().unwrap().into_iter().for_each(|id| drop(packets.from_id(id).unwrap()));
    assert_eq!(all(&packets).len(), 64);
}

#[test]
#[cfg(target_os = "linux")]
fn ten_times_the_packets_and_caches_cost_about_ten_times_as_much() {
    let now = || {
        let mut time: libc::timespec = unsafe { std::mem::zeroed() };
        unsafe { libc::clock_gettime(libc::CLOCK_THREAD_CPUTIME_ID, &mut time) };
        time.tv_sec as f64 + time.tv_nsec as f64 / 1e9
    };
    let cost = |count| {
        let (start, packets) = (now(), reserve(count));
        let mut caches: Vec<_> = (0..count).map(|_| packets.cache().unwrap()).collect();
        let (mut burst, mut held) = (packets.burst::<1>(), Vec::new());
        // Each gets one, and then each is refused.
        for expected in [1, 0] {
            for cache in &mut caches {
                assert_eq!(cache.take(&mut burst, 1).unwrap(), expected);
                held.extend(burst.pop());
            }
        }
        drop((caches, held, burst, packets));
        now() - start
    };
    let (small, large) = (cost(1_000), cost(10_000));
    assert!(large < 40.0 * small, "{small} s and {large} s");
}
