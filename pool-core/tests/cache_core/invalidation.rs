//! Explicit invalidation, notifiers and allocation ids.

use std::ptr::NonNull;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak};

use pinpool_core::cache::Notifier;
use pinpool_core::registrar::FnRegistrar;
use pinpool_core::testing::MockTables;
use pinpool_core::{DmaBuf, Error, ErrorKind, MemoryKind, Segment, SideTables};

use super::*;

#[test]
fn a_held_guard_outlives_invalidation_and_is_deregistered_once_at_its_last_release() {
    let (nic, cache) = rig();
    let old = touch(&cache, 0, 16);
    // More guards than a thread has hazard slots, so both kinds of hold are met.
    let mut held: Vec<_> = (0..8).map(|_| hold(&cache, 0, 4)).collect();
    cache.invalidate(at(8 * PAGE), 4 * PAGE);
    let new = touch(&cache, 8, 4);
    assert_ne!(new, old);
    while let Some(guard) = held.pop() {
        assert!(*guard.keys() == old && nic.is_live(&old));
    }
    assert_eq!((nic.keys(), nic.deregisters().calls()), (vec![new], 1));
}

#[test]
fn the_last_release_deregisters_with_no_other_call() {
    let (nic, cache) = rig();
    touch(&cache, 0, 1);
    let guard = hold(&cache, 0, 1);
    cache.invalidate(at(0), 1);
    drop(guard);
    assert_eq!(nic.live(), 0);
}

#[test]
fn only_what_overlaps_is_invalidated() {
    let (nic, cache) = rig();
    [0, 2, 4].into_iter().for_each(|page| _ = touch(&cache, page, 1));
    cache.invalidate(at(PAGE), PAGE);
    cache.invalidate(at(0), 0);
    cache.invalidate(at(3 * PAGE - 1), 1);
    cache.flush().unwrap();
    assert_eq!(registered(&nic), [(0, 1), (4, 1)]);
    cache.invalidate(at(1), usize::MAX);
    cache.flush().unwrap();
    assert_eq!((nic.live(), cache.stats().invalidations), (0, 3));
}

#[test]
fn a_million_events_take_no_room_and_lose_nothing() {
    static TABLES: MockTables = MockTables::new();
    let nic = MockRegistrar::new("nic");
    let cache = builder(nic.clone()).side_tables(SideTables::new(&TABLES)).build().unwrap();
    let [low, middle, high] = [0, 500, 1000].map(|page| touch(&cache, page, 1));
    let calls = || (TABLES.allocations().calls(), nic.deregisters().calls());
    let before = calls();
    (0..1_000_000).for_each(|n| cache.invalidate(at((1 + n % 499) * PAGE), PAGE));
    cache.invalidate(at(500 * PAGE), PAGE);
    assert_eq!(calls(), before);
    assert_ne!(touch(&cache, 500, 1), middle);
    assert_eq!((touch(&cache, 0, 1), cache.stats().overflows), (low, 0));

    // Events that all get through fill the queue, and the one that matters comes last.
    (0..10_000).for_each(|_| cache.invalidate(at(0), PAGE));
    cache.invalidate(at(1000 * PAGE), PAGE);
    assert_ne!(touch(&cache, 1000, 1), high);
    assert_eq!((nic.live(), cache.stats().overflows), (1, 1));
}

#[test]
fn a_registrar_may_invalidate_and_that_is_not_lost() {
    let home = Arc::new(OnceLock::<Weak<Cache<u64>>>::new());
    let (in_register, in_deregister, made) = (home.clone(), home.clone(), AtomicU64::new(0));
    let register = move |segment: &Segment, _| {
        let number = made.fetch_add(1, Relaxed);
        if number == 0 {
            in_register.get().unwrap().upgrade().unwrap().invalidate(segment.as_ptr(), 1);
        }
        Ok(number)
    };
    let deregister = move |_: &Segment, _: &u64| {
        in_deregister.get().unwrap().upgrade().inspect(|cache| cache.invalidate(at(9 * PAGE), 1));
        Ok(())
    };
    let cache = Arc::new(builder(FnRegistrar::new("nic", register, deregister)).build().unwrap());
    home.set(Arc::downgrade(&cache)).unwrap();
    assert_eq!([0, 0, 0, 9].map(|page| *hold(&cache, page, 1).keys()), [0, 1, 1, 2]);
    cache.invalidate(at(0), 1);
    cache.flush().unwrap();
    assert_eq!((cache.stats().regions, cache.stats().invalidations), (0, 3));
}

#[test]
fn a_notifier_reaches_every_cache_and_reuses_its_queues() {
    static NOTIFIER: Notifier = Notifier::new();
    static TABLES: MockTables = MockTables::new();
    let nic = MockRegistrar::new("nic");
    for _ in 0..3 {
        let caches = [(); 2].map(|()| {
            let cache = unsafe { Cache::builder(nic.clone()).notified_by(&NOTIFIER) };
            cache.side_tables(SideTables::new(&TABLES)).build().unwrap()
        });
        let old = caches.each_ref().map(|cache| touch(cache, 0, 4));
        NOTIFIER.invalidate(at(PAGE), PAGE);
        assert!(caches.iter().all(|cache| !old.contains(&touch(cache, 0, 4))));
        drop(caches);
        NOTIFIER.invalidate(at(PAGE), PAGE);
        assert_eq!((nic.live(), TABLES.live()), (0, 2));
    }
}

/// A cache with no other way of invalidating, over one allocation whose id can be set: 0 is freed.
fn device_rig() -> (MockRegistrar, Cache<MockKey>, Arc<AtomicU64>) {
    let (nic, id) = (MockRegistrar::new("nic"), Arc::new(AtomicU64::new(1)));
    let current = id.clone();
    let find = move |ptr: *const u8| match current.load(Relaxed) {
        u64::MAX => Err(Error::new(ErrorKind::Backend, "the driver is gone")),
        id if id == 0 || !(at(0)..at(8 * PAGE)).contains(&ptr) => Ok(None),
        id => {
            let segment = Segment::new(NonNull::new(at(0).cast_mut()).unwrap(), 8 * PAGE);
            let segment = segment.with_dma_buf(DmaBuf { fd: 9, offset: 64 });
            Ok(Some(segment.with_kind(MemoryKind::Device).with_allocation_id(id)))
        }
    };
    (nic.clone(), unsafe { Cache::builder(nic).device_memory(find) }.build().unwrap(), id)
}

#[test]
fn a_reused_device_address_never_hits() {
    let (nic, cache, id) = device_rig();
    let first = touch(&cache, 1, 2);
    assert_eq!(touch(&cache, 1, 1), first);
    id.store(2, Relaxed);
    assert!(cache.lookup(pages(1, 1), LOCAL).is_none());
    let second = hold(&cache, 1, 1);
    assert_eq!(nic.keys(), [*second.keys()]);
    let segment = second.segment();
    assert_eq!((segment.kind(), segment.allocation_id()), (MemoryKind::Device, Some(2)));
    assert_eq!(segment.dma_buf(), Some(DmaBuf { fd: 9, offset: 64 + PAGE as u64 }));

    // The address may come back as host memory too.
    id.store(0, Relaxed);
    assert_eq!(hold(&cache, 1, 1).segment().kind(), MemoryKind::Host);
    id.store(u64::MAX, Relaxed);
    assert_eq!(cache.acquire(pages(1, 1), LOCAL).unwrap_err().kind(), ErrorKind::Backend);
}

#[test]
fn a_flush_removes_freed_device_memory_without_an_overlap() {
    let (nic, cache, id) = device_rig();
    touch(&cache, 0, 2);
    assert_eq!(cache.acquire(pages(7, 2), LOCAL).unwrap_err().kind(), ErrorKind::InvalidArgument);
    cache.flush().unwrap();
    assert_eq!(nic.live(), 1);
    id.store(0, Relaxed);
    cache.flush().unwrap();
    assert_eq!((nic.live(), cache.stats().invalidations), (0, 1));
}
