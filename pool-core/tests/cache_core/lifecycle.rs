//! Checkpoint events, and a cache in a process that is not its own.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use pinpool_core::lifecycle::{Event, Lifecycle};
use pinpool_core::testing::MockSource;
use pinpool_core::{Error, ErrorKind, Pool};

use super::*;

fn apply(mut cache: &Cache<MockKey>, event: Event) -> Result<(), Error> {
    unsafe { cache.apply(event, &mut |_| panic!("a cache has no files")) }
}

#[test]
fn a_checkpoint_deregisters_everything_and_new_keys_have_a_new_generation() {
    let (nic, cache) = rig();
    for (round, back) in [(0, Event::Continue), (1, Event::Restart)] {
        assert_eq!(apply(&cache, back).unwrap_err().kind(), ErrorKind::WrongState);
        cache.persist(pages(9, 1), LOCAL).unwrap();
        let old = touch(&cache, 0, 1);
        assert_eq!(hold(&cache, 0, 1).generation(), round);
        apply(&cache, Event::Checkpoint).unwrap();
        assert_eq!(nic.live(), 0);
        assert_eq!(cache.acquire(pages(0, 1), LOCAL).unwrap_err().kind(), ErrorKind::WrongState);
        apply(&cache, back).unwrap();
        assert_ne!(touch(&cache, 0, 1), old);
        assert_eq!(cache.generation(), round + 1);
    }
}

#[test]
fn any_held_guard_refuses_a_checkpoint_and_nothing_changes() {
    let (nic, mut cache) = rig();
    let pool = Pool::builder(MockSource::new()).register(nic.clone()).build().unwrap();
    cache.add_pool(&pool).unwrap();
    let buffer = pool.alloc_zeroed(8, 8).unwrap();
    // A miss, a hit, and pool memory.
    for span in [pages(0, 1), pages(0, 1), buffer[..].into()] {
        let _guard = cache.acquire(span, LOCAL).unwrap();
        let error = apply(&cache, Event::Checkpoint).unwrap_err();
        assert_eq!((error.kind(), error.usage(), nic.live()), (ErrorKind::Busy, Some(1), 2));
        assert!(error.to_string().contains("cache guard"), "{error}");
    }
    cache.check(Event::Checkpoint).unwrap();
}

#[test]
fn a_checkpoint_that_cannot_deregister_leaves_it_running() {
    let (nic, cache) = rig();
    touch(&cache, 0, 1);
    nic.deregisters().fail_nth(1);
    assert!(apply(&cache, Event::Checkpoint).is_err());
    touch(&cache, 0, 1);
    apply(&cache, Event::Checkpoint).unwrap();
    assert_eq!(nic.live(), 0);
}

#[test]
fn terminating_releases_everything_even_under_a_guard() {
    let (nic, cache) = rig();
    let (guard, key) = (hold(&cache, 0, 1), touch(&cache, 0, 1));
    touch(&cache, 5, 1);
    apply(&cache, Event::Terminate).unwrap();
    assert_eq!((nic.live(), cache.stats().regions, guard.keys()), (0, 0, &key));
    drop(guard);
    assert_eq!(cache.acquire(pages(0, 1), LOCAL).unwrap_err().kind(), ErrorKind::WrongState);
    assert_eq!(apply(&cache, Event::Restart).unwrap_err().kind(), ErrorKind::WrongState);
}

#[test]
fn in_another_process_it_serves_nothing_and_deregisters_nothing() {
    static PROCESS: AtomicUsize = AtomicUsize::new(1);
    let nic = MockRegistrar::new("nic");
    let cache = builder(nic.clone()).process_word(&PROCESS).build().unwrap();
    let guard = hold(&cache, 0, 1);
    touch(&cache, 5, 1);
    PROCESS.store(2, Relaxed);
    assert_eq!(cache.acquire(pages(5, 1), LOCAL).unwrap_err().kind(), ErrorKind::WrongThread);
    assert!(cache.lookup(pages(5, 1), LOCAL).is_none() && cache.trim().is_err());
    assert!(apply(&cache, Event::Terminate).is_err());
    cache.invalidate(at(0), PAGE);
    drop(guard);
    assert_eq!(nic.deregisters().calls(), 0);
    PROCESS.store(1, Relaxed);
}

#[test]
fn a_checkpointed_cache_does_not_serve_a_running_pools_memory() {
    let (nic, mut cache) = rig();
    let pool = Pool::builder(MockSource::new()).register(nic).build().unwrap();
    cache.add_pool(&pool).unwrap();
    let buffer = pool.alloc_zeroed(8, 8).unwrap();
    apply(&cache, Event::Checkpoint).unwrap();
    assert_eq!(cache.acquire(&buffer[..], LOCAL).unwrap_err().kind(), ErrorKind::WrongState);
}
