//! `Exhausted` means that the memory is really in use.

use std::sync::{Barrier, Mutex};
use std::thread;

use pinpool_core::Buffer;

use super::*;

fn capped(limit: usize) -> Pool<(), pinpool_core::Device> {
    Pool::builder(MockSource::device()).limit(limit).build().unwrap()
}

/// Allocates `bytes` in small blocks, and frees them in a random order.
fn churn<K, M: pinpool_core::Mode>(pool: &Pool<K, M>, bytes: usize, seed: u64) {
    let (mut random, mut buffers, mut total) = (fastrand::Rng::with_seed(seed), Vec::new(), 0);
    while total < bytes {
        let size = 64 << random.usize(..10);
        total += size;
        buffers.push(pool.alloc(size + random.usize(..size / 4)).unwrap());
    }
    random.shuffle(&mut buffers);
}

/// Runs `test` while threads that have each freed `bytes` are blocked.
fn with_blocked_threads(pool: &Pool<(), pinpool_core::Device>, bytes: usize, test: impl FnOnce()) {
    let (freed, over) = (Barrier::new(2), Mutex::new(()));
    thread::scope(|scope| {
        let _not_yet = over.lock().unwrap();
        for seed in 0..8 {
            let (freed, over) = (&freed, &over);
            scope.spawn(move || {
                churn(pool, bytes, seed);
                freed.wait();
                drop(over.lock());
                // The cache works again afterwards.
                churn(pool, 64 * KIB, seed);
            });
            freed.wait();
        }
        test();
    });
    pool.check_invariants();
}

#[test]
#[cfg(target_os = "linux")]
fn what_blocked_threads_have_cached_is_taken_back_by_an_allocation_and_by_a_trim() {
    let pool = capped(16 * MIB);
    with_blocked_threads(&pool, 6 * MIB, || {
        assert!(pool.stats().thread_cache_bytes > 0);
        pool.alloc(16 * MIB).unwrap();
    });
    with_blocked_threads(&pool, 6 * MIB, || {
        pool.trim().unwrap();
        assert_eq!(pool.stats().held_bytes, 0);
    });
}

#[test]
#[cfg(target_os = "linux")]
fn native_with_no_barrier_blocked_threads_keep_an_eighth_of_the_limit_at_most() {
    let sandboxed = thread::spawn(|| {
        pinpool_test_support::forbid(libc::SYS_membarrier);
        let pool = capped(16 * MIB);
        with_blocked_threads(&pool, 6 * MIB, || {
            pool.trim().unwrap();
            let stats = pool.stats();
            let kept = stats.thread_cache_bytes + stats.slab_free_bytes;
            assert!(stats.thread_cache_bytes > 0 && kept <= 2 * MIB, "{stats:?}");
        });
    });
    sandboxed.join().unwrap();
}

#[test]
#[cfg(target_os = "linux")]
fn the_idle_limit_holds_whatever_is_cached() {
    let pool = Pool::builder(MockSource::device()).idle_limit(4 * MIB).build().unwrap();
    with_blocked_threads(&pool, 128 * MIB, || {
        pool.poll();
        assert!(pool.stats().held_bytes <= 4 * MIB + 32 * MIB, "{:?}", pool.stats());
    });
    // With no poll, ordinary traffic sees to it.
    churn(&pool, 256 * MIB, 9);
    // These sizes miss the cache. Only one block is live at a time, as each may keep a segment.
    (0..9).for_each(|shift| drop(pool.alloc(96 << shift).unwrap()));
    assert!(pool.stats().held_bytes <= 4 * MIB + 2 * 64 * MIB, "{:?}", pool.stats());
}

#[test]
fn the_one_hole_that_fits_is_found_behind_any_number_that_nearly_do() {
    for (smaller, align) in [(2 * MIB, 16), (64 * KIB, 16)] {
        let (wanted, holes) = (smaller + smaller / 64, 300);
        let limit = (wanted + (2 * holes + 1) * smaller).next_multiple_of(4096);
        let builder = Pool::builder(MockSource::device()).sub_allocator("basic");
        let pool = builder.segment_size(limit).limit(limit).build().unwrap();
        let mut blocks: Vec<_> = (0..2 * holes + 1).map(|_| pool.alloc(smaller).ok()).collect();
        drop(pool.alloc(wanted).unwrap());
        blocks.iter_mut().skip(1).step_by(2).for_each(|block| *block = None);
        pool.alloc_aligned(wanted, align).unwrap();
    }
}

#[test]
fn a_free_block_of_a_larger_class_serves_before_a_request_is_refused() {
    let pool = capped(MIB);
    let mut blocks: Vec<_> = std::iter::from_fn(|| pool.alloc(4096).ok()).collect();
    let freed = blocks.swap_remove(9).as_ptr();
    assert_eq!(pool.alloc_aligned(100, 64).unwrap().as_ptr(), freed);
}

#[test]
fn seven_eighths_of_the_limit_can_be_had_at_any_one_size_and_all_of_it_as_a_reserve() {
    let mut random = fastrand::Rng::with_seed(1);
    for round in 0..120 {
        let size = (2_f64.powf(7.0 + 19.0 * random.f64())) as usize;
        let count = random.usize(8..=(1 << 29) / size).min(random.usize(8..600));
        let page = if round % 4 == 0 { 2 * MIB } else { 4096 };
        let limit = (size.next_multiple_of(16) * count).next_multiple_of(page);
        let source = MockSource::device().with_page_size(page);
        let pool = Pool::builder(source).limit(limit).build().unwrap();
        // It has been full of blocks of another size.
        let earlier = random.usize(limit / 2000 + 1..limit / 20).min(MIB);
        drop(
            std::iter::from_fn(|| pool.alloc(earlier).ok())
                .take(round % 3 * 2000)
                .collect::<Vec<_>>(),
        );
        let blocks: Vec<_> = std::iter::from_fn(|| pool.alloc(size).ok()).collect();
        // What the first block takes up is its rounded capacity.
        let one = capped(usize::MAX);
        let rounded = (one.alloc(size).unwrap(), one.stats().live_bytes).1;
        assert!(
            8 * blocks.len() >= 7 * (limit / rounded),
            "{} of {size} B in {limit}",
            blocks.len()
        );

        let pool = capped(size * count);
        drop(pool.alloc(16));
        let reserve = pool.reserve(size).initial(count).build();
        assert_eq!(reserve.map(|it| it.available()), Ok(count), "{count} of {size} B");
    }
}

#[test]
fn a_reserve_of_the_whole_limit_may_take_several_registrations() {
    let nic = MockRegistrar::new("nic").with_limits(|limits| limits.max_len = MIB);
    let pool =
        Rig { source: MockSource::device(), nic }.builder().limit(2176 * 8191).build().unwrap();
    assert_eq!(pool.reserve(2176).initial(8191).build().unwrap().total(), 8191);
}

#[test]
fn a_reserve_that_cannot_be_built_maps_nothing() {
    let nic = MockRegistrar::new("nic").with_limits(|limits| limits.max_bytes = 8 * MIB);
    let rig = Rig { source: MockSource::device(), nic };
    assert_eq!(kind(rig.pool().reserve(4096).initial(2049).build()), ErrorKind::Exhausted);
    assert_eq!(rig.source.acquires().calls(), 0);
    let rig = Rig::over(MockSource::device());
    #[cfg(target_pointer_width = "64")]
    assert_eq!(kind(rig.pool().reserve(16).initial(1 << 40).build()), ErrorKind::TooLarge);
    let pool = rig.builder().limit(8 * MIB).build().unwrap();
    let _half = pool.alloc(4 * MIB).unwrap();
    assert_eq!(kind(pool.reserve(MIB).initial(5).build()), ErrorKind::Exhausted);
    assert_eq!(rig.source.acquires().calls(), 1);
}

#[test]
fn the_stats_and_the_refusal_say_where_the_bytes_are() {
    let pool = capped(4 * MIB);
    let [_live, freed, _also_live] = [2, 1, 1].map(|n| pool.alloc(n * MIB - 16 * KIB).unwrap());
    freed.retire(|| false).unwrap();
    let (_small, error) = (pool.alloc(100).unwrap(), pool.alloc(MIB).unwrap_err());
    let stats = pool.stats();
    assert_eq!((stats.live_bytes, stats.fenced_bytes), (3 * MIB - 16 * KIB + 112, MIB));
    assert_eq!((stats.slab_free_bytes, stats.thread_cache_bytes), (127 * 112, 0));
    assert_eq!(stats.heap_free_bytes, 16 * KIB - 128 * 112);
    assert_eq!(stats.largest_available_bytes, stats.heap_free_bytes);
    let figures = "3129456 B live, 1048576 B behind fences, 14224 B free in slabs, 2048 B free in \
                   the heap, and room for a block of 2048 B";
    assert!(error.to_string().contains(figures), "{error}");
    pool.alloc(stats.largest_available_bytes).unwrap();
}

/// The live blocks, and the segments that they lie in.
#[derive(Default)]
struct Shadow(Vec<Buffer<(), pinpool_core::Device>>);

impl Shadow {
    /// Whether a request had room. A block may keep the 32 KiB on either side for its slab, or an
    /// eighth more for its class, and its segment stays whole.
    fn has_room(&self, size: usize, limit: usize) -> bool {
        let mut segments = std::collections::BTreeMap::<_, Vec<_>>::new();
        for block in &self.0 {
            let (segment, start, len) = (block.segment(), block.as_ptr().addr(), block.capacity());
            let (before, after) = match len {
                ..=0x4000 => (32 * KIB, 32 * KIB),
                0x4001..=MIB => (0, len.max(32 * KIB) / 8 + 16),
                _ => (0, 32),
            };
            let taken = (start.saturating_sub(before), start + len + after);
            segments.entry((segment.addr(), segment.len())).or_default().push(taken);
        }
        let held: usize = segments.keys().map(|&(_, len)| len).sum();
        let has_hole = |((start, len), mut taken): ((usize, usize), Vec<(usize, usize)>)| {
            taken.sort_unstable();
            let mut free_from = start;
            taken.into_iter().chain([(start + len, 0)]).any(|(from, to)| {
                let hole = from.saturating_sub(free_from);
                free_from = free_from.max(to);
                hole >= size.next_multiple_of(16)
            })
        };
        size.next_multiple_of(4096) <= limit - held || segments.into_iter().any(has_hole)
    }
}

#[test]
#[cfg(target_os = "linux")]
fn on_several_threads_a_request_is_refused_only_when_the_live_blocks_leave_no_room() {
    let refusals = std::sync::atomic::AtomicUsize::new(0);
    for seed in 0..12 {
        let mut random = fastrand::Rng::with_seed(seed);
        let (limit, top) =
            ((16 << random.u32(..8)) * 4096 + random.usize(..64) * 4096, random.u32(12..22));
        let (pool, shadow) = (capped(limit), Mutex::new(Shadow::default()));
        // Threads take turns at the shadow, so that it is exact, and each keeps its own cache.
        let work = |mut random: fastrand::Rng| {
            for step in 0..1200 {
                let mut shadow = shadow.lock().unwrap();
                let is_filling = step / 150 % 2 == 0;
                if random.usize(..10) < if is_filling { 3 } else { 8 } && !shadow.0.is_empty() {
                    let index = random.usize(..shadow.0.len());
                    shadow.0.swap_remove(index);
                    continue;
                }
                let most = limit.min(1 << random.u32(4..=top + 2));
                let size = random.usize(1..=most);
                match pool.alloc(size) {
                    Ok(block) => shadow.0.push(block),
                    Err(error) => {
                        assert!(!shadow.has_room(size, limit), "seed {seed}: {error}");
                        refusals.fetch_add(1, std::sync::atomic::Ordering::Relaxed);
                    }
                }
            }
        };
        thread::scope(|scope| {
            (0..4).map(|_| random.fork()).for_each(|it| _ = scope.spawn(|| work(it)))
        });
        pool.check_invariants();
    }
    assert!(refusals.into_inner() > 100);
}

#[test]
#[cfg(target_os = "linux")]
fn threads_that_together_stay_well_within_the_limit_are_never_refused_or_given_one_block() {
    let pool = Pool::builder(MockSource::new()).limit(2 * MIB).build().unwrap();
    let work = |id: u8| {
        let mut random = fastrand::Rng::with_seed(id.into());
        for round in 0..1500 {
            let size = 16 << random.usize(..12);
            let mut buffers = [(); 2].map(|()| pool.alloc(size).unwrap());
            buffers.iter_mut().for_each(|it| it.resize(16, id).unwrap());
            if round % 16 == id.into() {
                pool.trim().unwrap();
            }
            assert!(buffers.iter().all(|it| it[..] == [id; 16]));
        }
    };
    thread::scope(|scope| (0..6).for_each(|id| _ = scope.spawn(move || work(id))));
    pool.check_invariants();
    assert_eq!((pool.trim().is_ok(), pool.stats().held_bytes), (true, 0));
}
