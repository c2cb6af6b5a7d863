//! Reserves of exact-size blocks.

use std::collections::HashSet;
use std::sync::{Barrier, Mutex};
use std::thread;

use pinpool_core::{Device, Reserve};

use super::*;

#[test]
fn a_data_path_within_the_initial_count_never_grows_the_pool() {
    let rig = Rig::over(MockSource::device());
    let pool = rig.pool();
    let packets = pool.reserve(1514).initial(4000).step(0).build().unwrap();
    assert!(pool.stats().held_bytes < 4000 * 1514 + MIB / 2, "{}", pool.stats());
    assert_eq!(pool.trim(), Ok(0));
    let calls = rig.source.acquires().calls();
    for _ in 0..3 {
        let mut slots: Vec<_> = (0..4000).map(|_| None).collect();
        packets.alloc_batch(&mut slots).unwrap();
        assert_eq!(
            (pool.stats().requested_bytes, kind(packets.alloc())),
            (4000 * 1514, ErrorKind::Exhausted)
        );
        // Blocks that another thread frees are within reach at once.
        std::thread::scope(|scope| {
            scope.spawn(|| pool.free_batch(slots.into_iter().flatten())).join().unwrap()
        });
    }
    assert_eq!((rig.source.acquires().calls(), packets.available()), (calls, 4000));
}

#[test]
fn a_reserve_grows_by_its_step_up_to_its_maximum() {
    let pool = Rig::over(MockSource::device()).pool();
    let pages = pool.reserve(3 * MIB + 1).align(4096).initial(2).step(3).max(7).build().unwrap();
    let (buffers, totals): (Vec<_>, Vec<_>) =
        (0..7).map(|_| (pages.alloc().unwrap(), pages.total())).unzip();
    assert_eq!(totals, [2, 2, 5, 5, 5, 7, 7]);
    assert!(
        buffers
            .iter()
            .all(|page| page.as_ptr().addr() % 4096 == 0 && page.capacity() == 3 * MIB + 1)
    );
    let error = pages.alloc().unwrap_err();
    assert_eq!((error.limit(), error.usage()), (Some(7), Some(7)));
}

#[test]
fn a_reserve_that_cannot_be_filled_takes_nothing() {
    let rig = Rig::over(MockSource::device().with_capacity(5 * MIB));
    let pool = rig.builder().limit(64 * MIB).build().unwrap();
    assert_eq!(kind(pool.reserve(4096).initial(2000).build()), ErrorKind::Exhausted);
    assert_eq!(kind(pool.reserve(4096).initial(usize::MAX).build()), ErrorKind::TooLarge);
    assert_eq!(kind(pool.reserve(usize::MAX).build()), ErrorKind::TooLarge);
    for bad in [
        pool.reserve(0),
        pool.reserve(8).align(3),
        pool.reserve(8).initial(2).max(1),
        pool.reserve(8).step(0),
    ] {
        assert_eq!(kind(bad.build()), ErrorKind::InvalidArgument);
    }
    assert_eq!(rig.live(), (0, 0));
    let empty = pool.reserve(64 * KIB).build().unwrap();
    assert_eq!(kind(empty.alloc_batch(&mut [const { None }; 100])), ErrorKind::Exhausted);
    assert_eq!((empty.total(), rig.live()), (0, (0, 0)));
    let greedy = pool.reserve(MIB).step(100).build().unwrap();
    assert_eq!(
        std::iter::from_fn(|| greedy.alloc().ok()).collect::<Vec<_>>().len(),
        5,
        "part of a step serves"
    );
}

#[test]
fn a_dropped_reserve_gives_its_memory_back_with_its_last_block() {
    let rig = Rig::new();
    let pool = rig.pool();
    let buffer = pool.reserve(777).initial(5000).build().unwrap().alloc().unwrap();
    pool.trim().unwrap();
    assert_eq!(rig.live(), (1, 1));
    unsafe { pool.free_raw(buffer.into_raw().as_ptr()) }.unwrap();
    pool.trim().unwrap();
    assert_eq!(rig.live(), (0, 0));
}

/// Leaves blocks of `reserve` in the caches of eight threads, and runs `test` while they are blocked.
fn with_blocked_caches(reserve: &Reserve<MockKey, Device>, test: impl FnOnce()) {
    let (freed, over) = (Barrier::new(2), Mutex::new(()));
    thread::scope(|scope| {
        let _not_yet = over.lock().unwrap();
        for _ in 0..8 {
            scope.spawn(|| {
                (0..3).for_each(|_| drop([(); 40].map(|()| reserve.alloc().unwrap())));
                freed.wait();
                drop(over.lock());
                reserve.alloc().unwrap();
            });
            freed.wait();
        }
        test();
    });
}

fn every_block_can_be_had_whatever_blocked_threads_have_cached() -> usize {
    let pool = Rig::over(MockSource::device()).pool();
    let reserve = pool.reserve(2176).initial(1000).step(0).build().unwrap();
    let mut cached = 0;
    with_blocked_caches(&reserve, || {
        cached = pool.stats().thread_cache_bytes;
        assert_eq!(reserve.available(), 1000);
        let all: Vec<_> = std::iter::from_fn(|| reserve.alloc().ok()).collect();
        let distinct: HashSet<_> = all.iter().map(|block| block.as_ptr()).collect();
        assert_eq!((all.len(), distinct.len(), reserve.available()), (1000, 1000, 0));
    });
    pool.check_invariants();
    cached
}

#[test]
#[cfg(target_os = "linux")]
fn a_reserve_refuses_only_when_every_block_is_in_use() {
    assert!(every_block_can_be_had_whatever_blocked_threads_have_cached() >= 8 * 40 * 2176);
}

#[test]
#[cfg(target_os = "linux")]
fn native_with_no_barrier_threads_cache_none_of_a_reserve_unasked() {
    let sandboxed = thread::spawn(|| {
        pinpool_test_support::forbid(libc::SYS_membarrier);
        every_block_can_be_had_whatever_blocked_threads_have_cached()
    });
    assert_eq!(sandboxed.join().unwrap(), 0);
}

#[test]
fn a_new_reserve_never_gets_a_block_that_was_cached_for_an_old_one() {
    let pool = Rig::over(MockSource::device()).pool();
    let mut cache = pool.thread_cache().unwrap();
    for size in (1..40).map(|it| it * 208) {
        let reserve = pool.reserve(size).initial(64).step(0).build().unwrap();
        let mut all = [(); 64].map(|()| cache.alloc_from(&reserve).unwrap());
        all.sort_by_key(|block| block.as_ptr());
        assert!(all.windows(2).all(|it| it[1].as_ptr().addr() - it[0].as_ptr().addr() >= size));
        assert_eq!(kind(reserve.alloc()), ErrorKind::Exhausted);
        cache.free_batch(all);
    }
    pool.trim().unwrap();
    assert_eq!(pool.stats().held_bytes, 0);
}

#[test]
fn reserves_beyond_those_that_caches_have_room_for_work_alike() {
    let pool = Rig::over(MockSource::device()).pool();
    let build = |index: usize| pool.reserve(64 + index).initial(8).step(0).build().unwrap();
    let reserves: Vec<_> = (0..400).map(build).collect();
    for (index, reserve) in reserves.iter().enumerate().cycle().take(800) {
        let all: Vec<_> = std::iter::from_fn(|| reserve.alloc().ok()).collect();
        assert!(all.len() == 8 && all.iter().all(|block| block.capacity() == 64 + index));
    }
    pool.check_invariants();
}

#[test]
fn a_cache_refuses_another_pools_reserve() {
    let [ours, theirs] = [(); 2].map(|()| Rig::over(MockSource::device()).pool());
    let reserve = theirs.reserve(64).initial(1).build().unwrap();
    let refused = ours.thread_cache().unwrap().alloc_from(&reserve);
    assert_eq!((kind(refused), reserve.available()), (ErrorKind::InvalidArgument, 1));
}
