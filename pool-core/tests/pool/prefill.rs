//! Filling a pool beforehand.

use std::collections::HashSet;
use std::sync::{Arc, Barrier, Mutex};
use std::time::Duration;

use pinpool_core::registrar::FnRegistrar;

use super::*;

#[test]
fn a_filled_pool_serves_any_size_without_growing_and_does_not_decay() {
    let rig = Rig::over(MockSource::device());
    let pool = rig.builder().idle_timeout(Duration::ZERO).build().unwrap();
    let (_early, mut reports) = (pool.alloc(64).unwrap(), Vec::new());
    pool.prefill(130 * MIB, 2, |ready| reports.push(ready)).unwrap();
    assert_eq!((reports, rig.nic.live_bytes()), (vec![66 * MIB, 130 * MIB], 130 * MIB));
    drop([100, 64 * MIB, 30 * MIB, 30 * MIB].map(|size| pool.alloc(size).unwrap()));
    (0..3).for_each(|_| _ = pool.poll());
    pool.prefill(MIB, 2, |_| panic!("there is nothing to add")).unwrap();
    assert_eq!((rig.nic.registers().calls(), rig.nic.live_bytes()), (3, 130 * MIB));
}

#[test]
fn segments_are_registered_side_by_side_and_serve_as_soon_as_they_are_ready() {
    let (both, threads) = (Barrier::new(2), Arc::new(Mutex::new(HashSet::new())));
    let seen = threads.clone();
    let register = move |_: &_, _| {
        seen.lock().unwrap().insert(std::thread::current().id());
        both.wait();
        Ok(())
    };
    let registrar = FnRegistrar::new("side by side", register, |_, _| Ok(()));
    let pool =
        Pool::builder(MockSource::new()).register(registrar).segment_size(MIB).build().unwrap();
    let mut served = 0;
    pool.prefill(4 * MIB, 2, |_| served += pool.alloc(MIB / 4).map(|_| 1).unwrap()).unwrap();
    assert_eq!((threads.lock().unwrap().len(), served, pool.stats().registrations), (2, 4, 4));
}

#[test]
#[cfg(target_os = "linux")]
fn native_host_memory_is_resident_afterwards() {
    let pool = Pool::builder(MockSource::new()).build().unwrap();
    pool.prefill(40 * MIB, 1, drop).unwrap();
    let (buffer, mut pages) = (pool.alloc(40 * MIB).unwrap(), vec![0_u8; 40 * MIB / 4096]);
    assert_eq!(unsafe { libc::mincore(buffer.as_ptr() as _, 40 * MIB, pages.as_mut_ptr()) }, 0);
    assert!(pages.iter().all(|page| page & 1 == 1));
}

#[test]
fn a_fill_that_fails_leaves_the_pool_as_it_was() {
    let rig = Rig::over(MockSource::device());
    let pool = rig.builder().limit(10 * MIB + 48).segment_size(MIB).build().unwrap();
    assert_eq!(kind(pool.prefill(11 * MIB, 2, drop)), ErrorKind::TooLarge);
    assert_eq!(kind(pool.prefill(MIB, 0, drop)), ErrorKind::InvalidArgument);
    assert_eq!(rig.source.acquires().calls(), 0);
    rig.nic.registers().fail_nth(5);
    assert_eq!((kind(pool.prefill(10 * MIB, 3, drop)), rig.live()), (ErrorKind::Backend, (0, 0)));
    pool.prefill(10 * MIB, usize::MAX, drop).unwrap();
    pool.prefill(10 * MIB + 48, 1, drop).unwrap();
    assert_eq!(pool.stats().held_bytes, 10 * MIB + 48);
}

#[test]
fn progress_never_counts_more_than_is_there_whatever_the_segment_size() {
    for segment_size in [MIB, usize::MAX] {
        let builder = Pool::builder(MockSource::device()).segment_size(segment_size);
        let (pool, mut last) = (builder.limit(4 * MIB + 16).build().unwrap(), 0);
        pool.prefill(4 * MIB + 16, 1, |ready| last = ready).unwrap();
        assert_eq!(last, pool.stats().held_bytes);
    }
}
