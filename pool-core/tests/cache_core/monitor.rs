//! A cache under a monitor that is late, refuses, or gives ranges up.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use pinpool_core::cache::{Monitor, Notifier, Watched};
use pinpool_core::lifecycle::Lifecycle;
use pinpool_core::{Error, ErrorKind};

use super::*;

#[derive(Default)]
struct Fake {
    notifier: Notifier,
    users: AtomicUsize,
    /// How many of the next waits time out.
    late: AtomicUsize,
    is_over_budget: AtomicBool,
    /// It gives the next range up just after it has said yes.
    lapses: AtomicBool,
    panics: AtomicBool,
    persistent_watches: AtomicUsize,
    probes: AtomicUsize,
    /// An address whose unmapping it reports when it is next asked, or 0.
    in_flight: AtomicUsize,
}

unsafe impl Monitor for Fake {
    fn notifier(&self) -> &Notifier {
        &self.notifier
    }

    fn page_size(&self) -> usize {
        PAGE
    }

    fn process_word(&self) -> Option<&AtomicUsize> {
        None
    }

    fn start(&self) -> Result<(), Error> {
        assert!(!self.panics.swap(false, Relaxed));
        self.users.fetch_add(1, Relaxed);
        Ok(())
    }

    unsafe fn stop(&self) {
        assert_ne!(self.users.fetch_sub(1, Relaxed), 0);
    }

    unsafe fn watch(&self, _: usize, _: usize) -> Result<bool, Error> {
        unreachable!("a cache asks for the reason too")
    }

    unsafe fn try_watch(&self, addr: usize, len: usize, persists: bool) -> Result<Watched, Error> {
        self.persistent_watches.fetch_add(persists.into(), Relaxed);
        let answer =
            if self.is_over_budget.load(Relaxed) { Watched::OverBudget } else { Watched::Yes };
        if self.lapses.swap(false, Relaxed) {
            self.is_over_budget.store(true, Relaxed);
            self.notifier.lapse(without_provenance(addr), len);
        }
        Ok(answer)
    }

    unsafe fn catch_up(&self) -> bool {
        self.probes.fetch_add(1, Relaxed);
        self.notifier.invalidate(without_provenance(self.in_flight.swap(0, Relaxed)), 1);
        self.late.fetch_update(Relaxed, Relaxed, |late| late.checked_sub(1)).is_err()
    }
}

/// A `static` for each use, since a notifier never frees its queues.
macro_rules! fake {
    () => {{
        static FAKE: std::sync::LazyLock<Fake> = std::sync::LazyLock::new(Fake::default);
        &*FAKE
    }};
}

#[test]
fn a_wait_that_times_out_drops_nothing_trusts_nothing_and_caches_nothing() {
    let (monitor, nic) = (fake!(), MockRegistrar::new("nic"));
    let cache = Cache::builder(nic.clone()).monitor(monitor).build().unwrap();
    cache.persist(pages(0, 8), LOCAL).unwrap();
    let old = [0, 20].map(|page| touch(&cache, page, 1));
    monitor.late.store(usize::MAX, Relaxed);
    assert!(cache.lookup(pages(0, 1), LOCAL).is_none());
    for page in [0, 20, 40] {
        assert!(!old.contains(&touch(&cache, page, 1)));
    }
    assert_eq!(cache.persist(pages(50, 1), LOCAL).unwrap_err().kind(), ErrorKind::Busy);
    cache.flush().unwrap();
    monitor.late.store(0, Relaxed);
    assert_eq!(nic.keys(), old);
    assert_eq!([0, 20].map(|page| touch(&cache, page, 1)), old);
    assert_eq!((cache.stats().misses, cache.stats().invalidations), (2 + 3, 0));
}

#[test]
fn it_waits_longer_where_one_use_will_not_do() {
    let (monitor, nic) = (fake!(), MockRegistrar::new("nic"));
    for (overlap, max_bytes) in [(false, usize::MAX), (true, 8 * PAGE)] {
        let nic = nic.clone().with_limits(|l| (l.overlap, l.max_bytes) = (overlap, max_bytes));
        let cache = Cache::builder(nic.clone()).monitor(monitor).build().unwrap();
        monitor.late.store(10, Relaxed);
        cache.persist(pages(0, 8), LOCAL).unwrap();
        let kept = nic.keys();
        monitor.late.store(10, Relaxed);
        assert_eq!([touch(&cache, 0, 1)], kept[..]);
        monitor.late.store(usize::MAX, Relaxed);
        assert!(cache.acquire(pages(0, 1), LOCAL).is_err() && nic.keys() == kept);
    }
}

#[test]
fn what_the_monitor_has_no_budget_for_or_gives_up_serves_one_use() {
    let (monitor, nic) = (fake!(), MockRegistrar::new("nic"));
    let cache = Cache::builder(nic.clone()).monitor(monitor).build().unwrap();
    touch(&cache, 9, 1);
    cache.persist(pages(9, 1), LOCAL).unwrap();
    assert_eq!(monitor.persistent_watches.load(Relaxed), 1);
    monitor.lapses.store(true, Relaxed);
    assert_ne!(touch(&cache, 0, 1), touch(&cache, 0, 1));
    let stats = cache.stats();
    assert_eq!((stats.uncached, stats.over_watch_budget, nic.live()), (1, 1, 1));
}

#[test]
fn a_monitor_that_panics_as_it_starts_is_not_stopped() {
    let monitor = fake!();
    let build = || Cache::builder(()).monitor(monitor).build().unwrap();
    monitor.panics.store(true, Relaxed);
    assert!(catch_unwind(AssertUnwindSafe(build)).is_err());
    monitor.notifier.invalidate(at(0), PAGE);
    let cache = build();
    assert_eq!(monitor.users.load(Relaxed), 1);
    drop(cache);
    assert_eq!(monitor.users.load(Relaxed), 0);
}

#[test]
fn the_monitor_is_left_at_a_checkpoint_and_at_the_end() {
    let monitor = fake!();
    let mut cache = Cache::builder(()).monitor(monitor).build().unwrap();
    let users = || monitor.users.load(Relaxed);
    unsafe {
        assert_eq!((cache.checkpoint().is_ok(), users()), (true, 0));
        assert_eq!((cache.resume(), users()), (Ok(()), 1));
        assert_eq!((cache.terminate(), users()), (Ok(()), 0));
    }
}

#[test]
fn a_batch_asks_once_and_only_after_its_iterator_has_ended() {
    let monitor = fake!();
    let cache = Cache::builder(MockRegistrar::new("nic")).monitor(monitor).build().unwrap();
    let old: Vec<_> = (0..32).map(|n| touch(&cache, 2 * n, 1)).collect();
    let ranges = (0..33).map(|n| {
        if n == 31 {
            monitor.in_flight.store(at(2 * n * PAGE).addr(), Relaxed);
        }
        pages(2 * n, 1)
    });
    monitor.probes.store(0, Relaxed);
    let guards = cache.acquire_batch(ranges, LOCAL).unwrap();
    assert_eq!(monitor.probes.load(Relaxed), 1);
    let new: Vec<_> = guards.iter().map(|guard| *guard.keys()).collect();
    assert!(new[..31] == old[..31] && new[31] != old[31]);
    assert_eq!((cache.stats().hits, cache.stats().misses), (31, 34));

    monitor.late.store(usize::MAX, Relaxed);
    let unsure = cache.acquire_batch([pages(0, 1), pages(2, 1)], LOCAL).unwrap();
    assert!(unsure.iter().all(|guard| !old.contains(guard.keys())));
}

#[test]
fn a_heap_block_neither_asks_the_monitor_nor_trusts_what_that_watches() {
    let monitor = fake!();
    let builder = Cache::builder(MockRegistrar::new("nic")).monitor(monitor);
    let (cache, block) = (builder.heap(crate::heap::HEAP).build().unwrap(), vec![0_u8; 100]);
    let key = |span: Span<'_>| *cache.acquire(span, LOCAL).unwrap().keys();
    // It stands for a mapping that was at this address, and whose unmapping is still in flight.
    let watched = key(block[..].into());
    monitor.probes.store(0, Relaxed);
    let batch = cache.acquire_batch([&block, &block], LOCAL).unwrap();
    let owned = key((&block).into());
    assert!(owned != watched && batch.iter().all(|guard| *guard.keys() == owned));
    assert_eq!(monitor.probes.load(Relaxed), 0);
    // The allocator's frees spare what the monitor watches.
    let other = vec![0_u8; 1 << 20];
    key(other[PAGE..2 * PAGE].into());
    let before = cache.stats().invalidations;
    drop(other);
    assert_eq!(cache.stats().invalidations, before);
}
