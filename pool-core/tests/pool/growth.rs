//! How much a pool takes from its source, and when it gives it back.

use super::*;

#[test]
fn a_large_block_pins_at_most_one_page_more_than_it_asks_for() {
    let rig = Rig::over(MockSource::device());
    let pool = rig.builder().huge_size(16 * MIB).build().unwrap();
    for size in (20..=30).map(|log| (1 << log) + 1).chain([129 * MIB + MIB / 2]) {
        let buffer = pool.alloc(size).unwrap();
        let stats = pool.stats();
        assert_eq!((stats.requested_bytes, stats.registered_bytes), (size, rig.nic.live_bytes()));
        assert!((size..size + 4096).contains(&stats.registered_bytes), "{size}: {stats}");
        drop(buffer);
        assert_eq!(
            rig.source.live(),
            usize::from(size < 16 * MIB),
            "only a huge block's segment goes with it"
        );
    }
}

#[test]
fn a_large_block_is_reused_without_a_new_registration() {
    let rig = Rig::over(MockSource::device());
    let pool = rig.pool();
    for size in [3 * MIB, 2 * MIB].repeat(50) {
        drop(pool.alloc(size).unwrap());
    }
    assert_eq!(rig.nic.registers().calls(), 1);
}

#[test]
fn huge_pages_round_a_segment_by_one_page_at_most() {
    for (page, mapped) in [(2 * MIB, 4 * MIB), (1024 * MIB, 1024 * MIB)] {
        let rig = Rig::over(MockSource::device().with_page_size(page));
        let pool = rig.pool();
        drop(pool.alloc(3 * MIB).unwrap());
        assert_eq!((rig.source.live_bytes(), pool.trim()), (mapped, Ok(mapped)));
        assert_eq!(rig.live(), (0, 0));
    }
}

#[test]
fn a_block_never_spans_adjacent_registrations() {
    for name in ["bucket", "basic"] {
        let rig = Rig::over(MockSource::device().with_adjacent_segments());
        let pool = rig.builder().sub_allocator(name).segment_size(2 * MIB).build().unwrap();
        drop((0..8).map(|_| pool.alloc(MIB).unwrap()).collect::<Vec<_>>());
        let segments = rig.source.segments();
        assert_eq!((segments.len(), segments[0].addr() + 2 * MIB), (4, segments[1].addr()));
        let buffer = pool.alloc(3 * MIB).unwrap();
        assert!(buffer.keys().covers(buffer.as_ptr(), 3 * MIB));
    }
}

#[test]
fn a_mapping_above_the_largest_registration_is_registered_in_pieces() {
    let nic = MockRegistrar::new("nic").with_limits(|limits| limits.max_len = 2 * MIB);
    let rig = Rig { source: MockSource::device().with_extra(5 * MIB), nic };
    let pool = rig.pool();
    let buffers = [(); 3].map(|()| pool.alloc(2 * MIB).unwrap());
    assert_eq!((rig.live(), rig.nic.live_bytes()), ((1, 4), 7 * MIB));
    assert!(buffers.iter().all(|buffer| buffer.keys().covers(buffer.as_ptr(), 2 * MIB)));
    let error = pool.alloc(2 * MIB + 1).unwrap_err();
    assert_eq!(
        (error.kind(), error.backend(), error.limit()),
        (ErrorKind::TooLarge, Some("nic"), Some(2 << 20))
    );
    drop(buffers);
    assert_eq!((pool.trim(), rig.live()), (Ok(7 * MIB), (0, 0)));
}

#[test]
fn the_limit_is_usable_to_its_last_byte_and_named_when_it_is_met() {
    let pool = Rig::over(MockSource::device()).builder().limit(3 * MIB).build().unwrap();
    let blocks: Vec<_> = std::iter::from_fn(|| pool.alloc(4096).ok()).collect();
    assert_eq!(blocks.len(), 3 * MIB / 4096);
    assert_eq!(
        pool.alloc(4096).unwrap_err().to_string(),
        "the pool is at its limit: 4 KiB requested, the pool's limit is 3 MiB, 3 MiB in use; \
         free buffers, or raise the limit"
    );
}

#[test]
fn cached_blocks_and_idle_segments_are_taken_back_before_a_pool_fails() {
    let nic = MockRegistrar::new("nic").with_limits(|limits| limits.max_bytes = 5 * MIB + 8192);
    let pool = Rig { source: MockSource::device(), nic }.pool();
    for size in [64, 1000, 32 * KIB, MIB, 5 * MIB, 256] {
        let blocks: Vec<_> = std::iter::from_fn(|| pool.alloc(size).ok()).collect();
        assert!(blocks.len() * size >= 4 * MIB, "{} blocks of {size}", blocks.len());
    }
}

#[test]
fn a_source_with_no_release_keeps_its_segments_and_loses_none() {
    let rig = Rig::over(MockSource::device().without_release());
    let pool = rig.pool();
    rig.nic.registers().fail_nth(1);
    assert_eq!(kind(pool.alloc(20 * MIB)), ErrorKind::Backend);
    for _ in 0..3 {
        drop(pool.alloc(20 * MIB).unwrap());
        assert_eq!((pool.trim(), rig.live()), (Ok(0), (1, 1)));
    }
    drop(pool);
    assert_eq!(rig.nic.live(), 0);
}

#[test]
fn segments_grow_with_the_pool_so_that_keys_stay_few() {
    let rig = Rig::over(MockSource::device());
    let pool = rig.pool();
    let _blocks: Vec<_> = (0..4096).map(|_| pool.alloc(256 * KIB).unwrap()).collect();
    assert!(rig.nic.live() <= 48 && rig.nic.live_bytes() <= 1100 * MIB, "{}", pool.stats());
}

#[test]
fn the_idle_limit_trims_a_burst_and_does_not_thrash_at_the_boundary() {
    for level in [0, 3 * MIB] {
        let rig = Rig::over(MockSource::device());
        let pool = rig
            .builder()
            .sub_allocator("basic")
            .segment_size(MIB)
            .idle_limit(level)
            .build()
            .unwrap();
        let burst =
            |count| drop((0..count).map(|_| pool.alloc(MIB / 2).unwrap()).collect::<Vec<_>>());
        burst(40);
        assert_eq!(rig.source.releases().calls(), 0, "a free calls no backend");
        let _in_use = pool.alloc(MIB).unwrap();
        assert_eq!(pool.stats().idle_bytes, level);
        let releases = rig.source.releases().calls();
        for _ in 0..100 {
            burst(2 * level / MIB + 1);
            pool.poll();
        }
        assert_eq!(rig.source.releases().calls(), releases);
    }
}

#[test]
#[cfg(target_pointer_width = "64")]
fn a_segment_and_a_block_may_pass_4_gib() {
    let pool = Rig::over(MockSource::device()).builder().segment_size(16 << 30).build().unwrap();
    let (first, second) = (pool.alloc((5 << 30) + 1).unwrap(), pool.alloc(7 << 30).unwrap());
    assert_eq!(second.as_ptr().addr() - first.as_ptr().addr(), (5 << 30) + 16);
    let first = unsafe { pool.from_raw(first.into_raw().as_ptr()) }.unwrap();
    assert_eq!((first.capacity(), pool.stats().segments), ((5 << 30) + 1, 1));
    assert_eq!(kind(pool.alloc(1 << 40)), ErrorKind::TooLarge);
}

#[test]
fn a_cache_handle_also_reaches_what_its_thread_has_dropped() {
    let pool = Rig::new().builder().limit(2 * MIB).build().unwrap();
    drop(pool.alloc(64).unwrap());
    assert_eq!(pool.thread_cache().unwrap().alloc(2 * MIB).unwrap().capacity(), 2 * MIB);
}

#[test]
fn a_huge_block_that_a_look_up_held_goes_with_a_later_free() {
    let rig = Rig::over(MockSource::device());
    let pool = rig.builder().huge_size(16 * MIB).build().unwrap();
    let (other, huge) = (pool.alloc(2 * MIB).unwrap(), pool.alloc(20 * MIB).unwrap());
    let held = pool.lookup(huge.as_ptr());
    drop(huge);
    assert_eq!(rig.live(), (2, 2));
    drop((held, other));
    assert_eq!(rig.source.live_bytes(), 2 * MIB);
}
