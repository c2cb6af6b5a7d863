//! Pools and endpoints at scale and over time. `tests/run soak` runs these, optimised.
#![cfg(all(feature = "posix", not(loom)))]

mod endpoints;

use std::sync::Mutex;
use std::time::{Duration, Instant};

use pinpool::posix::Mmap;
use pinpool::testing::{MockKey, MockRegistrar};
use pinpool::{Buffer, Pool};

fn pool(sub_allocator: &str, nic: &MockRegistrar) -> Pool<MockKey> {
    Pool::builder(Mmap::new()).register(nic.clone()).sub_allocator(sub_allocator).build().unwrap()
}

fn stamped(pool: &Pool<MockKey>, size: usize, stamp: usize) -> Buffer<MockKey> {
    let mut buffer = pool.alloc(size).unwrap();
    buffer.extend_from_slice(&stamp.to_ne_bytes()).unwrap();
    buffer
}

/// Holds `count` blocks at once, and then checks each and that everything goes back.
fn hold(sub_allocator: &str, count: usize, size: impl Fn(usize) -> usize) {
    let nic = MockRegistrar::new("nic");
    let pool = pool(sub_allocator, &nic);
    let blocks: Vec<_> = (0..count).map(|index| stamped(&pool, size(index), index)).collect();
    let stats = pool.stats();
    println!("{sub_allocator}: {stats}, {} B of side tables", stats.side_table_bytes);
    assert_eq!((stats.live_blocks, stats.requested_bytes), (count, (0..count).map(size).sum()));
    assert!(stats.held_bytes < stats.requested_bytes / 4 * 5);
    for (index, block) in blocks.into_iter().enumerate() {
        assert!(
            block[..] == index.to_ne_bytes()
                && block.keys().covers(block.as_ptr(), block.capacity())
        );
    }
    pool.trim().unwrap();
    assert_eq!((pool.stats().held_bytes, nic.live()), (0, 0));
}

#[test]
#[ignore = "large: run by the soak suite"]
fn ten_million_blocks_live_at_once() {
    hold("bucket", 10_000_000, |_| 32);
    hold("basic", 10_000_000, |_| 32);
}

#[test]
#[ignore = "large: run by the soak suite"]
#[cfg(target_pointer_width = "64")]
fn sixteen_gib_in_one_pool() {
    let size = |index| if index == 0 { 5 << 30 } else { (1 + index % 5) << 19 };
    hold("bucket", 7600, size);
    hold("basic", 7600, size);
}

/// One short-lived thread's work: it replaces blocks that other threads, now gone, allocated.
fn churn(pool: &Pool<MockKey>, slots: &[Mutex<Option<Buffer<MockKey>>>], seed: u64) {
    let mut random = fastrand::Rng::with_seed(seed);
    for _ in 0..random.usize(..20_000) {
        let most = 32 << if random.u8(..) == 0 { random.usize(..20) } else { random.usize(..12) };
        let (index, size) = (random.usize(..slots.len()), random.usize(8..most));
        let mut buffer = stamped(pool, size, index);
        if random.u8(..) < 8 {
            pool.realloc(&mut buffer, random.usize(8..most)).unwrap();
        }
        let Some(old) = slots[index].lock().unwrap().replace(buffer) else { continue };
        assert_eq!(old[..], index.to_ne_bytes());
        if random.u8(..) == 0 {
            old.retire(|| true).unwrap();
        }
    }
}

/// Runs for `SOAK_SECONDS`. The peaks of the last half may pass those of the first only slightly.
#[test]
#[ignore = "long: run by the soak suite"]
fn memory_levels_off_under_mixed_sizes_and_threads_that_come_and_go() {
    let seconds =
        std::env::var("SOAK_SECONDS").map_or(10, |text| text.parse().expect("SOAK_SECONDS"));
    let nic = MockRegistrar::new("nic");
    let pools = ["bucket", "basic"].map(|name| pool(name, &nic));
    let slots = [(); 2].map(|()| (0..20_000).map(|_| Mutex::new(None)).collect::<Vec<_>>());
    let (mut seeds, mut peaks) = (0.., [[[0; 2]; 2]; 2]);
    for half in &mut peaks {
        let (end, mut rounds) = (Instant::now() + Duration::from_secs(seconds) / 2, 0..40);
        while rounds.next().is_some() || Instant::now() < end {
            for ((pool, slots), [held, tables]) in pools.iter().zip(&slots).zip(&mut *half) {
                std::thread::scope(|scope| {
                    seeds
                        .by_ref()
                        .take(4)
                        .for_each(|seed| drop(scope.spawn(move || churn(pool, slots, seed))));
                });
                let stats = pool.stats();
                (*held, *tables) =
                    (stats.held_bytes.max(*held), stats.side_table_bytes.max(*tables));
            }
            nic.take_log();
        }
    }
    println!(
        "{} threads; peak [held, side tables] of [bucket, basic] in each half: {peaks:?}",
        seeds.start
    );
    for (early, late) in peaks[0].as_flattened().iter().zip(peaks[1].as_flattened()) {
        assert!(*late <= early + early / 4, "still growing: {peaks:?}");
    }
    drop((slots, pools));
    assert_eq!(nic.live(), 0);
}
