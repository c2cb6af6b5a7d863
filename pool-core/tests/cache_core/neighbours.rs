//! Caches, pools and send buffers that share a device make way for each other.

use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use pinpool_core::bsend::SendBuffer;
use pinpool_core::lifecycle::Lifecycle;
use pinpool_core::registrar::FnRegistrar;
use pinpool_core::testing::MockSource;
use pinpool_core::{Device, Error, ErrorKind, Pool};

use super::*;

const PAGES: usize = 256;

fn device() -> MockRegistrar {
    MockRegistrar::new("nic").with_limits(|limits| limits.max_bytes = PAGES * PAGE)
}

fn full_cache(nic: &MockRegistrar) -> Cache<MockKey> {
    let cache = builder(nic.clone()).build().unwrap();
    (0..PAGES).for_each(|page| _ = touch(&cache, page, 1));
    cache
}

fn pool(nic: &MockRegistrar) -> Pool<MockKey, Device> {
    Pool::builder(MockSource::device()).register(nic.clone()).build().unwrap()
}

#[test]
fn the_oldest_idle_registrations_go_for_a_neighbour_and_no_others() {
    let (nic, other) = (device(), device());
    let (stranger, full) = (full_cache(&other), full_cache(&nic));
    let _held = hold(&full, 0, 1);
    full.persist(pages(1, 1), LOCAL).unwrap();
    let second = builder(nic.clone()).build().unwrap();
    let _three = hold(&second, 1000, 3);
    assert_eq!(registered(&nic)[..3], [(0, 1), (1, 1), (5, 1)]);
    let refusal = second.acquire(pages(2000, PAGES - 4), LOCAL).unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::Exhausted);
    assert_eq!(registered(&nic), [(0, 1), (1, 1), (1000, 3)]);
    assert_eq!(stranger.stats().evictions, 0);
}

#[test]
fn a_pool_and_a_cache_take_turns_with_all_of_a_device() {
    let nic = device();
    let (mut cache, pool) = (full_cache(&nic), pool(&nic));
    for _ in 0..2 {
        drop(pool.alloc(PAGES * PAGE).unwrap());
        assert_eq!(cache.stats().regions, 0);
        unsafe { cache.checkpoint().and_then(|_| cache.resume()) }.unwrap();
        touch(&cache, 0, PAGES);
        assert_eq!(pool.stats().held_bytes, 0);
    }
}

#[test]
fn a_send_buffer_is_attached_in_place_of_idle_registrations() {
    let nic = device();
    let cache = full_cache(&nic);
    let buffer = SendBuffer::builder().register(nic).build().unwrap();
    buffer.attach(vec![0_u8; 8 * PAGE]).unwrap();
    assert_eq!(cache.stats().evictions, 8);
}

#[test]
fn a_cache_has_ended_when_its_drop_returns_though_neighbours_are_visiting() {
    let nic = device();
    let work = |first: usize| {
        for _ in 0..300 {
            let cache = builder(nic.clone()).build().unwrap();
            (0..3).for_each(|n| drop(cache.acquire(pages(first + n * 200, 150), LOCAL)));
            drop(cache);
            assert!(registered(&nic).iter().all(|range| range.0 / 1000 != first / 1000));
        }
    };
    thread::scope(|scope| (0..4).for_each(|n| _ = scope.spawn(move || work(n * 1000))));
}

#[test]
fn a_drop_waits_for_a_neighbour_that_is_deregistering() {
    let (sender, steps) = mpsc::channel();
    let slow = move |_: &_, (): &()| {
        sender.send("began").unwrap();
        thread::sleep(Duration::from_millis(100));
        sender.send("ended").unwrap();
        Ok(())
    };
    let refuse = |_: &_, _| Err::<(), _>(Error::new(ErrorKind::Exhausted, "it is full"));
    let cache = builder(FnRegistrar::new("slow device", |_, _| Ok(()), slow)).build().unwrap();
    let asker = builder(FnRegistrar::new("slow device", refuse, |_, _| Ok(()))).build().unwrap();
    drop(hold(&cache, 0, 1));
    thread::scope(|scope| {
        scope.spawn(|| drop(asker.acquire(pages(5, 1), LOCAL)));
        assert_eq!(steps.recv(), Ok("began"));
        drop(cache);
        assert_eq!(steps.try_recv(), Ok("ended"));
    });
}
