//! Models of hits racing eviction, invalidation and each other.

use core::ptr::{without_provenance, without_provenance_mut};
use core::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use loom::cell::UnsafeCell;

use super::{Cache, GlobalHeap, Guard, Notifier, Policy, Span};
use crate::registrar::{FnRegistrar, Limits};
use crate::{Access, Segment};

const PAGE: usize = 4096;

struct Key {
    number: usize,
    start: usize,
    /// Loom reports any use of the cell that is not ordered with its deregistration. It does not
    /// see the mutex, which only makes the key `Sync`.
    is_live: Mutex<(UnsafeCell<()>, bool)>,
}

struct Rig {
    cache: Cache<Key>,
    live: Arc<AtomicUsize>,
}

fn rig(limits: Limits, policy: Policy, notifier: Option<&'static Notifier>) -> Rig {
    rig_with_heap(limits, policy, notifier, None)
}

fn rig_with_heap(
    limits: Limits,
    policy: Policy,
    notifier: Option<&'static Notifier>,
    heap: Option<GlobalHeap>,
) -> Rig {
    let (live, made) = (Arc::new(AtomicUsize::new(0)), AtomicUsize::new(0));
    let (up, down) = (live.clone(), live.clone());
    let register = move |segment: &Segment, _| {
        up.fetch_add(1, Relaxed);
        let is_live = Mutex::new((UnsafeCell::new(()), true));
        Ok(Key { number: made.fetch_add(1, Relaxed), start: segment.addr(), is_live })
    };
    let deregister = move |_: &Segment, key: &Key| {
        if limits.by_address {
            loom::thread::yield_now();
        }
        down.fetch_sub(1, Relaxed);
        let (cell, is_live) = &mut *key.is_live.lock().unwrap();
        assert!(cell.with_mut(|_| core::mem::take(is_live)));
        Ok(())
    };
    let builder = Cache::builder(FnRegistrar::new("nic", register, deregister).with_limits(limits));
    let builder = heap.into_iter().fold(builder, |builder, heap| builder.heap(heap));
    Rig { cache: builder.without_memory(notifier).policy(policy).build().unwrap(), live }
}

/// The registrar never touches memory.
fn span<'a>(page: usize, count: usize) -> Span<'a> {
    let mut span = Span::from(&[0_u8; 0]);
    (span.ptr, span.len) = (without_provenance_mut(page * PAGE), count * PAGE);
    span
}

fn used(guard: &Guard<'_, Key>) -> usize {
    let key = guard.keys();
    let (cell, is_live) = &*key.is_live.lock().unwrap();
    assert!(cell.with(|_| *is_live));
    assert!(guard.as_ptr().addr().wrapping_sub(key.start) < 2 * PAGE, "another range's key");
    key.number
}

impl Rig {
    fn touch(&self, page: usize, count: usize) -> usize {
        used(&self.cache.acquire(span(page, count), Access::default()).unwrap())
    }

    fn invalidate(&self, page: usize) {
        self.cache.invalidate(without_provenance(page * PAGE), PAGE);
    }

    fn live(&self) -> usize {
        self.live.load(Relaxed)
    }
}

/// Models in which both threads may miss are large, and get fewer preemptions.
fn model(preemptions: usize, test: impl Fn() + Send + Sync + 'static) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound.get_or_insert(preemptions);
    model.max_branches = 10_000;
    let test = Arc::new(test);
    model.check(move || {
        // Building a cache without optimisation needs more stack than loom's first thread has.
        let (thread, test) = (loom::thread::Builder::new().stack_size(1 << 14), test.clone());
        thread.spawn(move || test()).unwrap().join().unwrap();
    });
}

/// Uses page 1, which gets key 0, then runs two threads, and then `after`.
fn race(preemptions: usize, policy: Policy, threads: [fn(&Rig); 2], after: fn(&Rig)) {
    model(preemptions, move || {
        let rig = Arc::new(rig(Limits::default(), policy, None));
        // The second use stamps it, so that the next can be a quick hit.
        rig.touch(1, 1);
        rig.touch(1, 1);
        let theirs = rig.clone();
        let other = loom::thread::spawn(move || threads[1](&theirs));
        threads[0](&rig);
        other.join().unwrap();
        after(&rig);
        rig.cache.trim().unwrap();
        assert_eq!(rig.live(), 0);
    });
}

#[test]
fn a_hit_races_eviction_and_the_reuse_of_its_entry() {
    let evict = |rig: &Rig| {
        rig.cache.trim().unwrap();
        rig.touch(8, 1);
    };
    race(1, Policy::LeavePinned, [|rig| _ = rig.touch(1, 1), evict], |_| ());
}

#[test]
fn a_hit_and_an_eviction_never_miss_each_other() {
    let hit = |rig: &Rig| {
        drop(rig.cache.acquire(span(1, 1), Access::default()).inspect(|it| _ = used(it)))
    };
    let look = |rig: &Rig| {
        drop(rig.cache.lookup(span(1, 1), Access::default()).inspect(|it| _ = used(it)))
    };
    for hit in [hit, look] {
        race(2, Policy::LeavePinned, [hit, |rig| rig.cache.trim().unwrap()], |_| ());
    }
}

#[test]
fn a_pin_by_address_is_undone_before_its_last_release_returns() {
    model(2, || {
        let limits = Limits { by_address: true, ..Limits::default() };
        let rig = Arc::new(rig(limits, Policy::LeavePinned, None));
        let (guard, theirs) =
            (rig.cache.acquire(span(1, 1), Access::default()).unwrap(), rig.clone());
        let other = loom::thread::spawn(move || {
            theirs.invalidate(1);
            theirs.cache.flush().unwrap();
        });
        drop(guard);
        assert_eq!(rig.live(), 0);
        other.join().unwrap();
    });
}

#[test]
fn unpersisting_waits_for_a_pin_by_address_that_another_thread_is_undoing() {
    model(2, || {
        let limits = Limits { by_address: true, ..Limits::default() };
        let rig = Arc::new(rig(limits, Policy::Persistent, None));
        let (_, theirs) = (rig.touch(1, 1), rig.clone());
        let unpersist = |rig: &Rig| {
            rig.cache.unpersist(without_provenance(PAGE), PAGE).unwrap();
            assert_eq!(rig.live(), 0);
        };
        let other = loom::thread::spawn(move || unpersist(&theirs));
        unpersist(&rig);
        other.join().unwrap();
    });
}

#[test]
fn a_counted_hit_races_eviction() {
    let twice = |rig: &Rig| {
        let seated = rig.cache.acquire(span(1, 1), Access::default()).unwrap();
        let counted = rig.cache.acquire(span(1, 1), Access::default()).unwrap();
        // What is held is never evicted, so the second finds the same.
        assert_eq!(used(&seated), used(&counted));
        drop(seated);
        used(&counted);
    };
    race(2, Policy::LeavePinned, [twice, |rig| rig.cache.trim().unwrap()], |_| ());
}

#[test]
fn a_hit_races_invalidation_and_the_old_key_is_deregistered_once() {
    let remap = |rig: &Rig| {
        rig.invalidate(1);
        assert_ne!(rig.touch(1, 1), 0);
    };
    race(1, Policy::LeavePinned, [|rig| _ = rig.touch(1, 1), remap], |rig| {
        assert_eq!(rig.live(), 1)
    });
}

#[test]
fn an_invalidation_is_not_lost_to_a_merge() {
    let after = |rig: &Rig| assert!(rig.cache.lookup(span(1, 1), Access::default()).is_none());
    // The merging thread owns only page 2, which it shares with the entry of pages 1 and 2.
    let merge = |rig: &Rig| _ = rig.cache.acquire(span(2, 2), Access::default()).unwrap();
    for overlap in [false, true] {
        model(2, move || {
            let limits = Limits { overlap, ..Limits::default() };
            let rig = Arc::new(rig(limits, Policy::LeavePinned, None));
            rig.touch(1, 2);
            let theirs = rig.clone();
            let other = loom::thread::spawn(move || theirs.invalidate(1));
            merge(&rig);
            other.join().unwrap();
            after(&rig);
        });
    }
}

#[test]
fn two_invalidations_race_for_the_queue() {
    let remap = |rig: &Rig| {
        rig.invalidate(1);
        rig.invalidate(1);
        assert!(rig.cache.lookup(span(1, 1), Access::default()).is_none());
    };
    race(2, Policy::LeavePinned, [remap, remap], |rig| assert_eq!(rig.live(), 0));
}

#[test]
fn two_misses_leave_one_registration() {
    let miss = |rig: &Rig| assert_eq!(rig.touch(8, 1), 1);
    race(2, Policy::LeavePinned, [miss, miss], |rig| assert_eq!(rig.live(), 2));
}

#[test]
fn the_last_of_two_releases_deregisters() {
    let both = |rig: &Rig| _ = rig.touch(1, 1);
    race(1, Policy::DeregisterOnRelease, [both, both], |rig| assert_eq!(rig.live(), 0));
}

#[test]
fn a_notifier_never_looks_at_the_index_of_a_cache_that_is_gone() {
    model(2, || {
        let notifier: &Notifier = std::boxed::Box::leak(Default::default());
        let rig = rig(Limits::default(), Policy::LeavePinned, Some(notifier));
        rig.touch(1, 1);
        let other = loom::thread::spawn(|| notifier.invalidate(without_provenance(PAGE), 1));
        let Rig { cache, live } = rig;
        drop(cache);
        other.join().unwrap();
        assert_eq!(live.load(Relaxed), 0);
    });
}

/// A cache with the heap, and what stands for the allocator.
#[allow(unsafe_code)]
fn heap_rig() -> (Rig, &'static Notifier) {
    let allocator: &Notifier = std::boxed::Box::leak(Default::default());
    // SAFETY: the models' blocks have no memory behind them.
    let heap = unsafe { GlobalHeap::new(allocator) };
    (rig_with_heap(Limits::default(), Policy::LeavePinned, None, Some(heap)), allocator)
}

fn touch_block(rig: &Rig, page: usize, count: usize) -> usize {
    let mut span = span(page, count);
    span.block = (page * PAGE, (page + count) * PAGE);
    used(&rig.cache.acquire(span, Access::default()).unwrap())
}

#[test]
fn a_free_is_heard_while_its_entry_is_replaced_by_a_union() {
    model(2, || {
        let (rig, allocator) = heap_rig();
        touch_block(&rig, 1, 1);
        let other = loom::thread::spawn(|| allocator.invalidate(without_provenance(PAGE), 1));
        touch_block(&rig, 1, 2);
        other.join().unwrap();
        assert_ne!(rig.cache.stats().invalidations, 0);
    });
}

#[test]
fn the_allocator_never_posts_to_a_cache_that_is_gone() {
    model(2, || {
        let (rig, allocator) = heap_rig();
        touch_block(&rig, 1, 1);
        let other = loom::thread::spawn(|| allocator.invalidate(without_provenance(PAGE), 1));
        let Rig { cache, live } = rig;
        drop(cache);
        other.join().unwrap();
        assert_eq!(live.load(Relaxed), 0);
    });
}
