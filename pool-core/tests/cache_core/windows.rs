//! Windows over one array converge on few registrations, with default settings.

use super::*;

/// Returns how many pages were registered in all.
fn slide(cache: &Cache<MockKey>, firsts: impl Iterator<Item = usize>, window: usize) -> usize {
    let registered = |first| {
        let (before, key) = (cache.stats().misses, touch(cache, first, window));
        (cache.stats().misses - before) as usize * key.len / PAGE
    };
    firsts.map(registered).sum()
}

#[test]
fn a_window_of_any_size_hits_on_its_second_pass_in_either_direction() {
    for (window, step, is_backwards) in
        [(8, 1, false), (512, 2, false), (512, 256, true), (5000, 77, true)]
    {
        let ((nic, cache), array) = (rig(), 20 * window.max(64));
        let steps = (array - window) / step;
        let firsts = || (0..=steps).map(|n| step * if is_backwards { steps - n } else { n });
        let work = slide(&cache, firsts(), window);
        assert!(work <= (steps + 1) * (4 * window).max(256), "{window}: {work}");
        assert!(
            nic.live() <= 7 && nic.live_bytes() <= array * PAGE / 2 * 3,
            "{:?}",
            registered(&nic)
        );
        assert_eq!(slide(&cache, firsts(), window), 0);
    }
}

#[test]
fn random_windows_converge_too() {
    for seed in 0..10 {
        let ((nic, cache), mut rng) = (rig(), fastrand::Rng::with_seed(seed));
        slide(&cache, (0..3000).map(|_| rng.usize(..7 * 512)), 512);
        assert!(cache.stats().misses < 100, "{:?}", cache.stats());
        assert!(nic.live_bytes() <= 3 * 8 * 512 * PAGE, "{:?}", registered(&nic));
    }
}

#[test]
fn an_array_of_half_the_budget_converges_and_a_larger_one_stays_within_it() {
    let nic = MockRegistrar::new("nic").with_limits(|limits| limits.max_bytes = 2048 * PAGE);
    let cache = builder(nic.clone()).build().unwrap();
    slide(&cache, 0..=512, 512);
    assert_eq!(registered(&nic), [(0, 1024)]);
    slide(&cache, (0..4096).step_by(7), 512);
    assert!(registered(&nic).iter().all(|range| range.1 <= 1024));
    assert_eq!(nic.registers().calls() as u64, cache.stats().misses);
}

#[test]
fn large_buffers_that_share_only_a_page_stay_apart() {
    let (nic, cache) = rig();
    slide(&cache, (0..4).map(|n| n * 511), 512);
    assert_eq!(nic.live(), 4);
}
