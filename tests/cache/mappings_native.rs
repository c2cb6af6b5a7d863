//! The monitor leaves a process about the mappings that it would have had, however its memory grows.

use pinpool::cache::{Cache, Span};

use crate::rig::*;

/// One arena means that every thread allocates from the `brk` heap.
const BRK_HEAP: [(&str, &str); 1] = [("MALLOC_ARENA_MAX", "1")];

fn mappings() -> usize {
    std::fs::read_to_string("/proc/self/maps").unwrap().lines().count()
}

fn budget() -> usize {
    let limit = std::fs::read_to_string("/proc/sys/vm/max_map_count").unwrap();
    (limit.trim().parse::<usize>().unwrap() / 8).min(1 << 15)
}

/// Runs `body` in a process of its own, with a cache, and with a count of the mappings added so far.
fn with_cache(environment: &[(&str, &str)], body: impl FnOnce(&Cache<()>, &dyn Fn() -> usize)) {
    alone(environment, || {
        let cache = pinpool::cache::monitored(()).max_regions(64).build().unwrap();
        if cache.monitor_error().map(pinpool::testing::skip).is_none() {
            let before = mappings();
            body(&cache, &|| mappings().saturating_sub(before));
        }
    });
}

fn send(cache: &Cache<()>, at: *mut u8, len: usize) -> *mut u8 {
    unsafe { at.write(1) };
    drop(hold(cache, at, len));
    at
}

fn new_block(cache: &Cache<()>, len: usize) -> Vec<u8> {
    let mut block = vec![1; len];
    send(cache, block.as_mut_ptr(), len);
    block
}

/// Whether the range is cached once it has been used `uses` times.
fn is_kept(cache: &Cache<()>, at: *const u8, len: usize, uses: usize) -> bool {
    (0..uses).for_each(|_| drop(hold(cache, at, len)));
    let hits = cache.stats().hits;
    drop(hold(cache, at, len));
    cache.stats().hits > hits
}

fn persist(cache: &Cache<()>, at: *const u8, len: usize) {
    cache.persist(unsafe { Span::from_raw(at, len) }, LOCAL).unwrap();
}

fn is_registered(cache: &Cache<()>, at: *const u8, len: usize) -> bool {
    cache.lookup(unsafe { Span::from_raw(at, len) }, LOCAL).is_some()
}

/// Free addresses that nothing else takes: the bottom of a large gap.
fn room(len: usize) -> *mut u8 {
    let first = vacant();
    (0..len.div_ceil(8 << 20)).for_each(|_| _ = vacant());
    first
}

fn grow_by_small_blocks(cache: &Cache<()>, added: &dyn Fn() -> usize) {
    let blocks: Vec<_> = (0..5000).map(|_| new_block(cache, 4096)).collect();
    assert!(added() < 60, "{} more mappings", added());
    assert!(blocks.iter().step_by(500).all(|block| is_kept(cache, block.as_ptr(), 4096, 1)));
}

// A sanitizer replaces glibc's heap.

#[test]
fn a_threads_arena_stays_one_mapping_and_is_cached_unsanitized() {
    with_cache(&[], |cache, added| {
        grow_by_small_blocks(cache, added);
        assert!(added() < 10 && cache.stats().uncached == 0);
    });
}

#[test]
fn the_brk_heap_stays_a_few_mappings_and_is_cached_unsanitized() {
    with_cache(&BRK_HEAP, grow_by_small_blocks);
}

#[test]
fn so_does_a_brk_heap_that_is_trimmed_as_it_grows_unsanitized() {
    with_cache(&BRK_HEAP, |cache, added| {
        let mut kept = Vec::with_capacity(300);
        for _ in 0..300 {
            kept.push(new_block(cache, 10_000));
            drop([(); 8].map(|()| new_block(cache, 50_000)));
        }
        assert!(cache.stats().invalidations >= 300, "the heap was not trimmed");
        assert!(added() < 60, "{} more mappings", added());
        assert!(is_kept(cache, kept[150].as_ptr(), 10_000, 1));
    });
}

/// Moves the break. With the default arenas, a test's thread does not allocate there.
fn sbrk(pages: isize) -> *mut u8 {
    let misalignment = unsafe { libc::sbrk(0) }.addr().wrapping_neg() % page();
    let old = unsafe { libc::sbrk(misalignment as isize + pages * page() as isize) };
    assert_ne!(old.addr(), usize::MAX);
    old.cast::<u8>().wrapping_add(misalignment)
}

#[test]
fn the_heaps_top_page_is_kept_if_it_is_used_often_or_persistent_unsanitized() {
    with_cache(&[], |cache, added| {
        let tops: Vec<_> = (0..500).map(|_| send(cache, sbrk(1), page())).collect();
        assert!(added() < 60 && cache.stats().over_watch_budget > 400, "{:?}", cache.stats());
        assert!(is_kept(cache, tops[499], page(), 100));

        let top = sbrk(1);
        persist(cache, top, page());
        send(cache, sbrk(8), page());
        sbrk(-8);
        assert!(is_registered(cache, top, page()));
    });
}

#[test]
fn a_page_that_a_trim_leaves_on_top_of_the_heap_never_gives_a_stale_key_unsanitized() {
    alone(&[], || {
        let Some((_, cache)) = monitored_mock() else { return };
        let at = sbrk(8);
        let old = touch(&cache, at, page());
        sbrk(-7);
        assert_eq!(unsafe { libc::madvise(at.cast(), page(), libc::MADV_DONTNEED) }, 0);
        assert_ne!(touch(&cache, at, page()), old);
    });
}

#[test]
fn a_reserve_that_is_opened_by_mprotect_stays_one_mapping() {
    with_cache(&[], |cache, added| {
        let at = map(room(1000 * page()), 1000 * page());
        assert_eq!(unsafe { libc::mprotect(at.cast(), 1000 * page(), libc::PROT_NONE) }, 0);
        for step in (0..1000).map(|n| at.wrapping_add(n * page())) {
            assert_eq!(unsafe { libc::mprotect(step.cast(), page(), RW) }, 0);
            send(cache, step, page());
        }
        assert!(added() < 100 && cache.stats().uncached == 0, "{} more mappings", added());
    });
}

/// Maps `count` pages downwards, as the kernel does, and sends from each. This is how musl's heap
/// grows, and how large blocks come from any allocator.
fn adjacent(cache: &Cache<()>, count: usize) -> *mut u8 {
    let at = room(count * page());
    (0..count).rev().for_each(|n| _ = send(cache, map(at.wrapping_add(n * page()), page()), 1));
    at
}

#[test]
fn adjacent_mappings_cost_no_more_than_the_budget_which_comes_back() {
    with_cache(&[], |cache, added| {
        let (count, early) = (2 * budget(), map(vacant(), 2 * page()));
        send(cache, early, 1);
        let at = adjacent(cache, count);
        let stats = cache.stats();
        assert!((budget() / 2..budget()).contains(&added()), "{} more mappings", added());
        assert!(stats.over_watch_budget > 0 && stats.over_watch_budget == stats.uncached);

        // What is watched already, or persistent, or used often enough, is still kept.
        assert!(is_kept(cache, early.wrapping_add(page()), 1, 1));
        let window = map(vacant(), page());
        persist(cache, window, page());
        assert!(is_registered(cache, window, page()));
        assert!(is_kept(cache, at, 1, 5000));
        let grown = unsafe { libc::mremap(early.cast(), 2 * page(), 4 * page(), 0) };
        assert_eq!(grown, early.cast());

        unmap(at, count * page());
        // The unmapping is counted just after it returns, so the first uses may still be refused.
        let began = std::time::Instant::now();
        while !is_kept(cache, map(room(0), page()), 1, 1) {
            assert!(began.elapsed().as_secs() < 60);
            std::thread::sleep(std::time::Duration::from_millis(100));
        }
        let refused = cache.stats().over_watch_budget;
        adjacent(cache, budget() / 4);
        assert_eq!(cache.stats().over_watch_budget, refused);
    });
}

#[test]
fn holes_in_a_watched_mapping_cost_no_more_than_the_budget_and_no_key_goes_stale() {
    alone(&[], || {
        let Some((_, cache)) = monitored_mock() else { return };
        let (before, count, window) = (mappings(), 4 * budget(), map(vacant(), page()));
        let at = map(room(count * page()), count * page());
        let replace = |n: usize| {
            assert!(try_map(at.wrapping_add(n * page()), page(), ANON | libc::MAP_FIXED, -1));
            unsafe { at.add(n * page()).write(1) };
        };
        unsafe { at.write(1) };
        cache.persist(unsafe { Span::from_raw(window, page()) }, LOCAL).unwrap();
        let (old, persistent) = (touch(&cache, at, 1), touch(&cache, window, 1));
        (1..count).step_by(2).for_each(replace);
        assert!(mappings() - before < budget(), "{} more mappings", mappings() - before);
        replace(0);
        assert_ne!(touch(&cache, at, 1), old);
        assert_eq!(touch(&cache, window, 1), persistent);
    });
}

#[test]
fn mappings_that_come_and_go_at_random_cost_no_more_than_the_budget() {
    with_cache(&[], |cache, added| {
        let (count, mut rng) = (2 * budget(), fastrand::Rng::with_seed(1));
        let (at, mut is_mapped) = (room(count * page()), vec![false; count]);
        let mut renew = |n: usize, is_sent: bool| {
            let buffer = at.wrapping_add(n * page());
            if std::mem::replace(&mut is_mapped[n], true) {
                unmap(buffer, page());
            }
            unsafe { map(buffer, page()).write(1) };
            if is_sent {
                send(cache, buffer, 1);
            }
        };
        (0..count).for_each(|n| renew(n, false));
        (0..count).for_each(|_| renew(rng.usize(..count), rng.u8(..16) == 0));
        assert!(added() < budget(), "{} more mappings", added());
    });
}
