//! Large blocks stay registered for reuse, until they have been idle for long.

use std::time::Duration;

use super::*;

#[test]
fn a_large_block_is_registered_once_and_its_room_serves_other_sizes() {
    let rig = Rig::over(MockSource::device());
    let pool = rig.pool();
    for size in [16 * MIB, 36 * MIB, 600 * MIB] {
        (0..20).for_each(|_| drop(pool.alloc(size).unwrap()));
    }
    drop([200, 100, 250, 50].map(|n| pool.alloc(n * MIB).unwrap()));
    drop(pool.alloc(600 * MIB).unwrap());
    assert_eq!((rig.nic.registers().calls(), rig.nic.live_bytes()), (3, 600 * MIB));
}

#[test]
fn tensors_of_mixed_sizes_are_seldom_pinned_once_warm() {
    let (rig, mut random) = (Rig::over(MockSource::device()), fastrand::Rng::with_seed(5));
    let (pool, mut live) = (rig.pool(), [const { None }; 16]);
    let mut steps = |count| {
        for _ in 0..count {
            let slot = &mut live[random.usize(..16)];
            *slot = None;
            *slot = Some(pool.alloc((2_f64.powf(20.0 + 6.0 * random.f64())) as usize).unwrap());
        }
        rig.nic.registers().calls()
    };
    let warm = steps(2000);
    assert!(steps(2000) - warm <= 4 && pool.stats().peak_bytes < 900 * MIB, "{}", pool.stats());
}

#[test]
fn what_has_been_idle_for_the_timeout_goes_and_what_is_in_use_stays_warm() {
    let rig = Rig::over(MockSource::device());
    let pool = rig.builder().idle_timeout(Duration::from_millis(200)).build().unwrap();
    let peak = [100, 200, 300].map(|n| pool.alloc(n * MIB).unwrap());
    let began = std::time::Instant::now();
    drop(peak);
    let mut warm = pool.alloc(100 * MIB).unwrap();
    while rig.nic.live() > 1 {
        assert!(began.elapsed().as_secs() < 60, "{}", pool.stats());
        drop(warm);
        warm = pool.alloc(100 * MIB).unwrap();
    }
    assert!(began.elapsed() >= Duration::from_millis(200));
    assert_eq!((rig.nic.registers().calls(), rig.nic.live_bytes()), (3, 100 * MIB));
}

#[test]
fn a_peak_of_small_blocks_decays_though_some_are_cached() {
    let rig = Rig::over(MockSource::device());
    let pool = rig.builder().idle_timeout(Duration::ZERO).build().unwrap();
    let mut blocks: Vec<_> = (0..40_000).map(|_| pool.alloc(4096).unwrap()).collect();
    fastrand::Rng::with_seed(1).shuffle(&mut blocks);
    drop(blocks);
    pool.poll();
    assert!(rig.nic.live_bytes() <= 16 * MIB, "{:?}", pool.stats());
}

#[test]
fn nothing_decays_with_an_endless_timeout_or_a_registrar_that_is_bound_to_one_thread() {
    for (timeout, any_thread) in [(Duration::MAX, true), (Duration::ZERO, false)] {
        let nic = MockRegistrar::new("nic").with_limits(|limits| limits.any_thread = any_thread);
        let pool = Rig { source: MockSource::device(), nic }
            .builder()
            .idle_timeout(timeout)
            .build()
            .unwrap();
        drop(pool.alloc(100 * MIB).unwrap());
        (0..3).for_each(|_| _ = pool.poll());
        assert_eq!(pool.stats().held_bytes, 100 * MIB);
    }
}

#[test]
fn under_a_limit_a_small_block_does_not_take_a_large_blocks_idle_segment() {
    for name in ["bucket", "basic"] {
        let rig = Rig::over(MockSource::device());
        let pool = rig.builder().sub_allocator(name).limit(8 * MIB).build().unwrap();
        drop(pool.alloc(6 * MIB).unwrap());
        let _small = pool.alloc(64).unwrap();
        drop(pool.alloc(6 * MIB).unwrap());
        assert_eq!(rig.nic.registers().calls(), 2);
    }
}

#[test]
fn buffers_that_grow_in_small_steps_copy_and_register_a_small_multiple_of_their_size() {
    const TOP: usize = 12 * MIB;
    for (name, count) in [("bucket", 1), ("bucket", 3), ("basic", 1), ("basic", 3)] {
        let rig = Rig::new();
        let pool = rig.builder().sub_allocator(name).build().unwrap();
        let mut buffers: Vec<_> = (0..count).map(|_| pool.alloc(1).unwrap()).collect();
        let (mut copied, mut registered) = (0, std::collections::BTreeMap::new());
        for size in (16 * KIB..=TOP).step_by(16 * KIB) {
            for buffer in &mut buffers {
                let (before, old) = (buffer.as_ptr(), buffer.capacity());
                pool.realloc(buffer, size).unwrap();
                copied += if buffer.as_ptr() == before { 0 } else { old };
                registered.insert(buffer.generation(), buffer.segment().len());
            }
        }
        let registered: usize = registered.values().sum();
        assert!(
            copied <= 4 * count * TOP && registered <= 5 * count * TOP,
            "{copied} {registered}"
        );
    }
}

#[test]
fn a_reserve_of_large_blocks_grows_by_one_at_a_time() {
    let pool = Rig::over(MockSource::device()).pool();
    let pages = pool.reserve(40 * MIB).build().unwrap();
    let _page = pages.alloc().unwrap();
    assert_eq!((pages.total(), pool.stats().held_bytes), (1, 40 * MIB));
}
