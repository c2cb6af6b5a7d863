//! Checks that any source or registrar should pass, directly and under a pool.
//!
//! Each function panics at the first breach. It holds at most 6 MiB at once, pages permitting.
//!
//! ```
//! use pinpool_core::testing::{MockRegistrar, MockSource, conformance};
//!
//! conformance::source(MockSource::new);
//! conformance::registrar(MockSource::new, || MockRegistrar::new("nic"));
//! ```
#![allow(unsafe_code)]

use core::any::TypeId;
use std::thread;
use std::vec::Vec;

use super::Faulty;
use crate::lifecycle::Lifecycle;
use crate::{Access, Device, ErrorKind, Pool, Registrar, Segment, Source};

/// Checks the sources that `make` gives, one at a time. Each must have 8 MiB to give, which it
/// may give as a single segment.
pub fn source<S: Source>(make: impl Fn() -> S) {
    segments_are_aligned_and_disjoint(&make());
    impossible_requests_are_errors(&make());
    let source = make();
    on_threads(4, || {
        let segments = (0..8).filter_map(|_| try_acquire(&source, 4096, 64));
        segments.for_each(|segment| release(&source, &segment));
    });
    drop(source);
    under_a_pool(make(), ());
}

/// Checks the registrars that `make` gives, one at a time, on memory from `make_source`.
pub fn registrar<S: Source, R: Registrar>(make_source: impl Fn() -> S, make: impl Fn() -> R) {
    keeps_to_its_limits(&make_source(), &make());
    under_a_pool(make_source(), make());
}

fn on_threads(count: usize, work: impl Fn() + Sync) {
    thread::scope(|scope| (0..count).for_each(|_| drop(scope.spawn(&work))));
}

/// The requested part of a new segment, and the whole; or `None` if the source is exhausted.
fn try_acquire<S: Source>(source: &S, len: usize, align: usize) -> Option<(Segment, Segment)> {
    let whole = match source.acquire(len, align) {
        Err(error) if error.kind() == ErrorKind::Exhausted => return None,
        outcome => outcome.expect("a modest request succeeds"),
    };
    let offset = crate::source::fit(&whole, len, align).expect("a segment holds the request");
    Some((whole.slice(offset, len).expect("it fits"), whole))
}

fn acquire<S: Source>(source: &S, len: usize, align: usize) -> (Segment, Segment) {
    try_acquire(source, len, align).expect("a source with nothing out is not exhausted")
}

fn release<S: Source>(source: &S, (_, whole): &(Segment, Segment)) {
    if source.can_release() {
        // SAFETY: `acquire` gave it, and the checks are done with it.
        unsafe { source.release(whole) }.expect("a release succeeds");
    }
}

/// Bytes that the checks own, and stamp at both ends unless the CPU must keep away.
struct Stamped(Option<[*mut u8; 2]>, u8);

impl Stamped {
    fn new<S: Source>(ptr: *mut u8, len: usize, stamp: usize) -> Self {
        let reachable = TypeId::of::<S::Memory>() != TypeId::of::<Device>();
        let ends = reachable.then(|| [ptr, ptr.wrapping_add(len - 1)]);
        // SAFETY: a source promises that such memory can be written.
        ends.iter().flatten().for_each(|end| unsafe { end.write_volatile(stamp as u8) });
        Self(ends, stamp as u8)
    }

    fn verify(&self) {
        for end in self.0.iter().flatten() {
            // SAFETY: the checks still own it.
            assert_eq!(unsafe { end.read_volatile() }, self.1, "memory keeps its contents");
        }
    }
}

fn assert_disjoint(mut ranges: Vec<(usize, usize)>) {
    ranges.sort_unstable();
    assert!(ranges.windows(2).all(|r| r[0].0 + r[0].1 <= r[1].0), "live ranges are disjoint");
}

fn segments_are_aligned_and_disjoint<S: Source>(source: &S) {
    assert!(!source.name().is_empty(), "a source has a name");
    assert!(source.page_size().is_power_of_two(), "a page size is a power of two");
    let requests = [(1, 1), (4095, 16), (4097, 4096), (100_000, 1 << 16), (300_001, 1 << 18)];
    let segments = requests.iter().map_while(|&(len, align)| try_acquire(source, len, align));
    let segments: Vec<_> = segments.collect();
    let given: usize = segments.iter().map(|(_, whole)| whole.len()).sum();
    assert!(segments.len() == requests.len() || given >= 7 << 20, "a source gives what it has");
    assert_disjoint(segments.iter().map(|(_, whole)| (whole.addr(), whole.len())).collect());
    let stamp = |(n, (_, whole)): (usize, &(Segment, Segment))| {
        Stamped::new::<S>(whole.as_ptr(), whole.len(), n + 1)
    };
    let stamps: Vec<_> = segments.iter().enumerate().map(stamp).collect();
    // Out of order, and each release leaves the others alone.
    let order: Vec<_> = [1, 4, 0, 3, 2].into_iter().filter(|&n| n < segments.len()).collect();
    for (done, &next) in order.iter().enumerate() {
        order[done..].iter().for_each(|&live| stamps[live].verify());
        release(source, &segments[next]);
    }
}

fn impossible_requests_are_errors<S: Source>(source: &S) {
    let top = 1 << (usize::BITS - 1);
    for (len, align) in [(usize::MAX, 1), (usize::MAX - 4096, 4096), (top + 1, top)] {
        let error = source.acquire(len, align).expect_err("an impossible request fails");
        assert!(error.backend().is_some(), "an error names its backend: {error}");
    }
    release(source, &acquire(source, 4096, 1));
}

fn keeps_to_its_limits<S: Source, R: Registrar>(source: &S, registrar: &R) {
    let limits = registrar.limits();
    assert!(!registrar.name().is_empty(), "a registrar has a name");
    assert!(limits.align.is_power_of_two(), "an alignment is a power of two");
    let unit = limits.align.max(4096);
    assert!(limits.max_len >= unit, "the largest registration is a page or more");
    let memory = acquire(source, 4 * unit, unit);
    let part = |n: usize| memory.0.slice(n * unit, unit).expect("there are four");
    // SAFETY: no device is told of the keys, and each is deregistered once, before the release.
    let register = |part: &Segment| unsafe { registrar.register(part, Access::default()) };
    // SAFETY: each key came from `register` for the same part, and is deregistered once.
    let deregister = |part: &Segment, key: &R::Key| unsafe { registrar.deregister(part, key) };
    let cycle = |part: Segment| deregister(&part, &register(&part)?);

    let stamped = Stamped::new::<S>(memory.0.as_ptr(), 4 * unit, 7);
    // A registrar that leaked a slot each time would run out.
    for _ in 0..limits.max_count.saturating_add(1).min(100) {
        cycle(part(0)).expect("a range can be registered again once it is deregistered");
    }
    let count = limits.max_count.min(limits.max_bytes / unit).min(4);
    let keys: Vec<_> =
        (0..count).map(|n| register(&part(n)).expect("neighbours register")).collect();
    for (n, key) in keys.iter().enumerate() {
        deregister(&part(n), key).expect("neighbours deregister, oldest first");
    }
    if limits.overlap && count > 1 {
        let key = register(&part(1)).expect("a range registers");
        cycle(part(1)).expect("it declares that registrations may overlap");
        deregister(&part(1), &key).expect("an overlap leaves the first registration standing");
    }
    if limits.any_thread {
        let key = register(&part(2)).expect("a range registers");
        on_threads(1, || deregister(&part(2), &key).expect("it declares that any thread may call"));
    } else {
        on_threads(1, || {
            let kind = cycle(part(2)).err().map(|error| error.kind());
            assert_eq!(kind, Some(ErrorKind::WrongThread), "it declares that it has one thread");
        });
    }
    stamped.verify();
    release(source, &memory);
}

fn under_a_pool<S: Source, R: Registrar>(source: S, registrar: R) {
    let (largest, releases) = (registrar.limits().max_len, source.can_release());
    let (source, registrar) = (Faulty::new(source), Faulty::new(registrar));
    let mut pool =
        Pool::builder(source.clone()).register(registrar.clone()).build().expect("a pool builds");

    registrar.registers().fail_from(1);
    assert!(pool.alloc(64).is_err(), "an allocation fails with its registration");
    registrar.registers().heal();
    assert!(!releases || source.live() == 0, "a failed allocation gives its segment back");

    let sizes =
        [1, 64, 1000, 4096, 70_000, 1 << 20].into_iter().filter(|&size| size <= largest / 2);
    let mut buffers: Vec<_> =
        sizes.map(|size| pool.alloc_aligned(size, 64).expect("a pool allocates")).collect();
    assert_disjoint(buffers.iter().map(|b| (b.as_ptr().addr(), b.capacity())).collect());
    let mut stamps = Vec::new();
    for (n, buffer) in buffers.iter_mut().enumerate() {
        assert_eq!(buffer.as_ptr().addr() % 64, 0, "a buffer is aligned");
        stamps.push(Stamped::new::<S>(buffer.as_mut_ptr(), buffer.capacity(), n + 1));
    }

    let (live, generation) = (registrar.live(), buffers[0].generation());
    // SAFETY: no device is at work, and no other thread has the pool.
    match unsafe { pool.apply(crate::lifecycle::Event::Checkpoint, &mut |_| {}) } {
        Ok(()) => {
            assert_eq!(registrar.live(), 0, "a checkpoint deregisters everything");
            // SAFETY: no device is at work, and no other thread has the pool.
            unsafe { pool.resume() }.expect("the same ranges register again");
            assert_eq!(registrar.live(), live, "every segment is registered again");
            assert_ne!(buffers[0].generation(), generation, "new keys have a new generation");
        }
        // A driver's memory cannot be saved.
        Err(error) => assert_eq!(registrar.live(), live, "a refusal changes nothing: {error}"),
    }
    stamps.iter().for_each(Stamped::verify);

    drop((buffers, pool));
    assert_eq!(registrar.live(), 0, "a pool that ends deregisters everything");
    assert!(!releases || source.live() == 0, "a pool that ends releases everything");
}
