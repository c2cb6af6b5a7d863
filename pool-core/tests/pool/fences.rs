//! Blocks that wait for a completion.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use pinpool_core::Fence;

use super::*;

/// A completion counter, as a NIC's queue would keep.
#[derive(Clone, Default)]
struct Counter(Arc<AtomicUsize>);

impl Counter {
    fn reaches(&self, ticket: usize) -> impl Fence {
        let counter = self.0.clone();
        move || counter.load(SeqCst) >= ticket
    }

    fn advance(&self) {
        self.0.fetch_add(1, SeqCst);
    }
}

#[test]
fn a_block_fenced_through_an_interior_pointer_is_not_reused_until_every_fence_completes() {
    for (name, size) in [("bucket", 8 * KIB), ("bucket", MIB), ("bucket", 2 * MIB), ("basic", MIB)]
    {
        let pool = Rig::new().builder().sub_allocator(name).limit(2 * MIB).build().unwrap();
        let (buffer, done) = (pool.alloc(size).unwrap(), Counter::default());
        let ptr = buffer.as_ptr();
        pool.fence(ptr.wrapping_add(4096), done.reaches(1)).unwrap();
        pool.fence(ptr, done.reaches(2)).unwrap();
        drop(buffer);
        let others: Vec<_> = std::iter::from_fn(|| pool.alloc(size).ok()).collect();
        assert!(
            others.len() == 2 * MIB / size - 1 && others.iter().all(|other| other.as_ptr() != ptr)
        );
        done.advance();
        assert_eq!((kind(pool.alloc(size)), pool.stats().fences), (ErrorKind::Exhausted, 1));
        done.advance();
        assert_eq!(pool.alloc(size).unwrap().as_ptr(), ptr);
    }
}

#[test]
fn completed_fences_do_not_pile_up_and_pending_ones_are_seldom_asked() {
    for name in ["bucket", "basic"] {
        let pool = Rig::new().builder().sub_allocator(name).build().unwrap();
        for _ in 0..5000 {
            pool.alloc(64).unwrap().retire(|| true).unwrap();
            assert!(pool.stats().fences < 256);
        }
        let (asked, done) = (Counter::default(), Counter::default());
        for _ in 0..5000 {
            let (asked, mut fence) = (asked.clone(), done.reaches(1));
            let counted = move || {
                asked.advance();
                fence.is_complete()
            };
            pool.alloc(64).unwrap().retire(counted).unwrap();
        }
        assert!(asked.0.load(SeqCst) <= 2 * 5000);
        done.advance();
    }
}

#[test]
fn a_fence_on_an_unknown_pointer_is_an_error() {
    assert_eq!(
        kind(Rig::new().pool().fence(b"foreign".as_ptr(), || true)),
        ErrorKind::UnknownPointer
    );
}

#[test]
fn realloc_leaves_fenced_bytes_where_they_are() {
    let pool = Rig::new().builder().sub_allocator("basic").build().unwrap();
    let (mut buffer, done) = (pool.alloc(MIB).unwrap(), Counter::default());
    let ptr = buffer.as_ptr();
    pool.fence(ptr.wrapping_add(MIB - 1), done.reaches(1)).unwrap();
    pool.realloc(&mut buffer, MIB - 8192).unwrap();
    assert_eq!((buffer.as_ptr() == ptr, pool.stats().live_blocks), (false, 2));
    done.advance();
    assert_eq!((pool.poll(), pool.stats().live_blocks), (1, 1));
}

#[test]
fn a_fence_that_completes_before_the_free_or_on_a_free_block_holds_nothing() {
    let rig = Rig::new();
    let (pool, done) = (rig.pool(), Counter::default());
    let buffer = pool.alloc(64).unwrap();
    pool.fence(buffer.as_ptr(), || true).unwrap();
    pool.fence(buffer.as_ptr().wrapping_add(64), done.reaches(1)).unwrap();
    assert_eq!(pool.poll(), 1);
    drop(buffer);
    assert_eq!((pool.trim(), pool.stats().live_blocks), (Ok(0), 0));
    done.advance();
    assert_eq!((pool.trim(), rig.live()), (Ok(2 * MIB), (0, 0)));
}

#[test]
fn a_pool_that_ends_waits_for_the_fences_that_can_wait() {
    struct Event(bool);
    impl Fence for Event {
        fn is_complete(&mut self) -> bool {
            self.0
        }

        fn wait(&mut self) {
            self.0 = true;
        }
    }
    let rig = Rig::new();
    rig.pool().alloc(64).unwrap().retire(Event(false)).unwrap();
    assert_eq!(rig.live(), (0, 0));

    let (pool, done) = (rig.pool(), Counter::default());
    let last = pool.alloc(64).unwrap();
    pool.alloc(64).unwrap().retire(done.reaches(1)).unwrap();
    drop(pool);
    assert_eq!(rig.live(), (1, 1));
    done.advance();
    drop(last);
    assert_eq!(rig.live(), (0, 0));
}

#[test]
fn a_fence_is_asked_as_seldom_among_many_as_among_few() {
    let asks_for_each = |pending: usize, limit: usize| {
        let builder = Pool::builder(MockSource::device()).segment_size(MIB).limit(limit);
        let (pool, asked, done) =
            (builder.build().unwrap(), Counter::default(), Counter::default());
        for ticket in 1..=3 * pending {
            let (asked, mut fence) = (asked.clone(), done.reaches(ticket));
            let counted = move || {
                asked.advance();
                fence.is_complete()
            };
            pool.alloc(64 * KIB).unwrap().retire(counted).unwrap();
            if ticket >= pending {
                done.advance();
            }
        }
        assert!(pool.stats().held_bytes <= pending * 64 * KIB + 2 * MIB);
        done.0.store(usize::MAX, SeqCst);
        asked.0.load(SeqCst) / (3 * pending)
    };
    for is_limited in [false, true] {
        let limit = |pending| if is_limited { pending * 64 * KIB } else { usize::MAX };
        let [few, many] = [512, 8192].map(|pending| asks_for_each(pending, limit(pending)));
        assert!(many <= few * 3 / 2 + 1, "{few} and {many}");
    }
}

#[test]
fn the_one_completed_fence_among_thousands_is_found_before_a_refusal() {
    let pool = Pool::builder(MockSource::device()).limit(3000 * 4096).build().unwrap();
    let (never, done) = (Counter::default(), Counter::default());
    for index in 0..3000 {
        let fence = if index == 1700 { &done } else { &never }.reaches(1);
        pool.alloc(4096).unwrap().retire(fence).unwrap();
    }
    done.advance();
    pool.alloc(4096).unwrap();
    never.advance();
}

/// Never completes, and counts how often it is waited for.
struct Stuck(Arc<AtomicUsize>);

impl Fence for Stuck {
    fn is_complete(&mut self) -> bool {
        false
    }

    fn wait(&mut self) {
        self.0.fetch_add(1, SeqCst);
    }
}

#[test]
fn a_pool_waits_for_a_fence_only_when_nothing_else_is_left_of_it() {
    let (rig, waits) = (Rig::over(MockSource::device()), Arc::new(AtomicUsize::new(0)));
    let count = || waits.load(SeqCst);
    let pool = rig.builder().huge_size(4 * MIB).build().unwrap();
    pool.alloc(64).unwrap().retire(Stuck(waits.clone())).unwrap();
    drop(pool.alloc(4 * MIB).unwrap());
    let last = pool.alloc(64).unwrap();
    drop(pool);
    assert_eq!(count(), 0);
    drop(last);
    assert_eq!((count(), rig.live()), (1, (1, 1)));
}

#[test]
fn a_fence_on_memory_with_no_live_block_keeps_an_ended_pools_segment() {
    let rig = Rig::over(MockSource::device());
    let pool = rig.pool();
    let freed = pool.alloc(2 * MIB).unwrap().as_ptr();
    pool.fence(freed, Stuck(Arc::default())).unwrap();
    drop(pool);
    assert_eq!(rig.live(), (1, 1));
}
