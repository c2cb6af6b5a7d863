//! Budgets, eviction, and the size of the records.

use std::ptr::NonNull;

use pinpool_core::cache::MAX_REGIONS;
use pinpool_core::registrar::{FnRegistrar, Limits};
use pinpool_core::testing::{MockCall, MockTables};
use pinpool_core::{ErrorKind, MemoryKind, Segment, SideTables};

use super::*;

fn four_keys() -> MockRegistrar {
    MockRegistrar::new("nic").with_limits(|l| (l.max_count, l.max_bytes) = (4, 64 << 10))
}

fn cycle_and_then_hold_four(nic: &MockRegistrar, cache: &Cache<MockKey>) -> String {
    let keys: Vec<_> = (0..100).map(|index| touch(cache, index * 8, 4)).collect();
    let evicted = nic.take_log().into_iter().filter_map(|call| match call {
        MockCall::Deregister(key) => Some(key),
        _ => None,
    });
    assert_eq!(evicted.collect::<Vec<_>>(), keys[..96]);
    assert_eq!(cache.stats().evictions, 96);

    let held: Vec<_> = (0..4).map(|index| hold(cache, index * 8, 4)).collect();
    let error = cache.acquire(pages(1000, 4), LOCAL).unwrap_err();
    assert_eq!((error.kind(), error.backend()), (ErrorKind::Exhausted, Some("nic")));
    assert!(held.iter().all(|guard| nic.is_live(guard.keys())));
    drop(held);
    touch(cache, 1000, 4);
    error.to_string()
}

#[test]
fn default_budgets_follow_the_registrar_and_the_oldest_idle_entry_goes_first() {
    let nic = four_keys();
    let cache = builder(nic.clone()).build().unwrap();
    assert_eq!((cache.stats().max_regions, cache.stats().max_bytes), (4, 64 << 10));
    let error = cycle_and_then_hold_four(&nic, &cache);
    assert!(error.contains("16 KiB requested, max_bytes is 64 KiB, 64 KiB in use"), "{error}");
}

#[test]
fn an_exhausted_registrar_makes_it_evict_and_retry() {
    let nic = four_keys();
    let cache = builder(nic.clone()).max_bytes(1 << 30).max_regions(1000).build().unwrap();
    let error = cycle_and_then_hold_four(&nic, &cache);
    assert!(error.contains("16 KiB requested, the key limit is 4, 4 in use"), "{error}");
}

#[test]
fn a_hit_puts_off_eviction() {
    let nic = four_keys();
    let cache = builder(nic.clone()).build().unwrap();
    [0, 2, 4, 6, 6, 4, 0, 2, 8, 10].into_iter().for_each(|page| _ = touch(&cache, page, 1));
    assert_eq!(registered(&nic), [(0, 1), (2, 1), (8, 1), (10, 1)]);
}

#[test]
fn guards_from_hits_are_never_evicted_however_many_there_are() {
    let nic = MockRegistrar::new("nic");
    let cache = builder(nic.clone()).max_regions(21).build().unwrap();
    (0..20).for_each(|index| _ = touch(&cache, index * 2, 1));
    let held: Vec<_> = (0..20).map(|index| hold(&cache, index * 2, 1)).collect();
    (100..200).for_each(|index| _ = touch(&cache, index * 2, 1));
    cache.trim().unwrap();
    assert!(held.iter().all(|guard| nic.is_live(guard.keys())));
    assert_eq!((nic.live(), cache.stats().hits), (20, 20));
}

#[test]
fn what_can_never_fit_is_refused_at_once() {
    let nic = four_keys();
    let cache = builder(nic.clone()).build().unwrap();
    touch(&cache, 0, 1);
    assert_eq!(cache.acquire(pages(8, 17), LOCAL).unwrap_err().kind(), ErrorKind::TooLarge);
    assert_eq!(nic.live(), 1);

    let error = builder(()).max_regions(MAX_REGIONS + 1).build().unwrap_err();
    assert_eq!((error.kind(), error.limit()), (ErrorKind::TooLarge, Some(MAX_REGIONS as u64)));
    for bad in [builder(()).max_bytes(0), builder(()).max_regions(0), builder(()).page_size(3)] {
        assert_eq!(bad.build().unwrap_err().kind(), ErrorKind::InvalidArgument);
    }
}

/// Caches `count` regions `stride` apart, and returns the most side-table bytes that one cost.
fn fill(tables: &'static MockTables, count: usize, stride: usize) -> usize {
    let keyed = |segment: &Segment, _| Ok([segment.addr() as u64; 2]);
    let cache = builder(FnRegistrar::new("nic", keyed, |_, _| Ok(())));
    let cache = cache.page_size(1).side_tables(SideTables::new(tables)).build().unwrap();
    // Each region straddles two of the index's granules, which is the costlier case.
    let region = |index| bytes(index * stride + 200, 256);
    let mut worst = 0;
    for index in 0..count {
        drop(cache.acquire(region(index), LOCAL).unwrap());
        if index >= 1000 {
            worst = worst.max(tables.live_bytes() / index);
        }
    }
    for index in 0..count {
        let guard = cache.lookup(region(index), LOCAL).unwrap();
        assert_eq!(guard.keys()[0], guard.as_ptr().addr() as u64);
    }
    let stats = cache.stats();
    assert_eq!(stats.regions, count);
    assert!(stats.side_table_bytes.abs_diff(tables.live_bytes()) < 256);
    drop(cache);
    assert_eq!(tables.live(), 0);
    worst
}

#[test]
fn a_region_costs_at_most_256_bytes_however_sparse() {
    static TABLES: MockTables = MockTables::new();
    for stride in [1 << 9, 1 << (usize::BITS - 15)] {
        let worst = fill(&TABLES, 12_000, stride);
        assert!(worst <= 256, "{worst} B a region");
    }
}

#[test]
#[ignore = "takes 200 MB; the cache suite runs it"]
fn a_million_regions_fit() {
    static TABLES: MockTables = MockTables::new();
    let worst = fill(&TABLES, 1_000_000, 1 << 10);
    assert!(worst <= 256, "{worst} B a region");
}

/// A cache whose registrar allows 16 pages of host memory. From page 1,000 on, memory is a device's.
fn with_device_exempt(max_bytes: Option<usize>) -> Cache<()> {
    let mut limits = Limits::default();
    (limits.max_bytes, limits.max_device_bytes) = (16 * PAGE, Some(usize::MAX));
    let nic = FnRegistrar::new("nic", |_: &Segment, _| Ok(()), |_: &Segment, _: &()| Ok(()));
    let find = |ptr| {
        let all = Segment::new(NonNull::new(at(1000 * PAGE).cast_mut()).unwrap(), 1000 * PAGE);
        Ok((ptr >= at(1000 * PAGE))
            .then(|| all.with_kind(MemoryKind::Device).with_allocation_id(1)))
    };
    let builder = unsafe { builder(nic.with_limits(limits)).device_memory(find) };
    max_bytes.into_iter().fold(builder, CacheBuilder::max_bytes).build().unwrap()
}

#[test]
fn device_memory_is_exempt_from_a_limit_on_host_pages_but_not_from_the_users_budget() {
    let cache = with_device_exempt(None);
    let refusal = |cache: &Cache<()>, first, count| {
        cache.acquire(pages(first, count), LOCAL).unwrap_err().kind()
    };
    let held = [hold(&cache, 1000, 100), hold(&cache, 0, 16), hold(&cache, 1200, 100)];
    assert_eq!(cache.stats().pinned_bytes, 216 * PAGE);
    assert_eq!(refusal(&cache, 100, 1), ErrorKind::Exhausted);
    assert_eq!(refusal(&cache, 100, 17), ErrorKind::TooLarge);
    drop(held);
    cache.trim().unwrap();
    drop(hold(&cache, 100, 16));

    let cache = with_device_exempt(Some(50 * PAGE));
    assert_eq!(refusal(&cache, 1000, 100), ErrorKind::TooLarge);
    let _held = hold(&cache, 1000, 50);
    assert_eq!(refusal(&cache, 0, 1), ErrorKind::Exhausted);
}
