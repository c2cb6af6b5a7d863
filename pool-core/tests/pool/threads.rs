//! Threads that share a pool, come and go, and outlive it.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Barrier, Mutex, mpsc};
use std::thread;

use pinpool_core::registrar::FnRegistrar;
use pinpool_core::{Buffer, Lock};

use super::*;

#[test]
fn blocks_freed_by_other_threads_are_never_given_out_twice_and_exits_strand_nothing() {
    for name in ["bucket", "basic"] {
        let rig = Rig::new();
        let pool = rig.builder().sub_allocator(name).segment_size(256 * KIB).build().unwrap();
        let exchange: Arc<[Mutex<Option<Buffer<MockKey>>>; 64]> =
            Arc::new([const { Mutex::new(None) }; _]);
        let work = |id: u8| {
            let (pool, exchange, nic) = (pool.clone(), exchange.clone(), rig.nic.clone());
            thread::spawn(move || {
                let mut random = fastrand::Rng::with_seed(id.into());
                for round in 0..4000 {
                    let most = 32 << random.usize(..12);
                    let mut buffer = pool.alloc(random.usize(16..most)).unwrap();
                    buffer.resize(16, random.u8(..)).unwrap();
                    let raw = buffer.into_raw().as_ptr();
                    let buffer = unsafe { pool.from_raw(raw) }.unwrap();
                    if let Some(old) = exchange[random.usize(..64)].lock().unwrap().replace(buffer)
                    {
                        assert!(old.iter().all(|&byte| byte == old[0]) && nic.is_live(old.keys()));
                    }
                    if round % 500 == 0 {
                        pool.trim().unwrap();
                    }
                }
            })
        };
        (0..6).map(work).collect::<Vec<_>>().into_iter().for_each(|worker| worker.join().unwrap());
        drop(exchange);
        pool.trim().unwrap();
        let stats = pool.stats();
        assert_eq!(
            (stats.allocations, stats.frees, stats.requested_bytes, rig.live()),
            (24_000, 24_000, 0, (0, 0))
        );
    }
}

#[test]
fn a_cache_holds_no_more_than_its_size() {
    let pool = Rig::over(MockSource::device())
        .builder()
        .thread_cache_size(MIB)
        .segment_size(4096)
        .build()
        .unwrap();
    let mut cache = pool.thread_cache().unwrap();
    for size in (10..=20).map(|log| 1 << log) {
        let mut slots: Vec<_> = (0..400).map(|_| None).collect();
        cache.alloc_batch(size, &mut slots).unwrap();
        cache.free_batch(slots.into_iter().flatten());
    }
    assert!((1..=MIB).contains(&pool.stats().thread_cache_bytes), "{:?}", pool.stats());
    drop(cache);
    assert_eq!((pool.trim().is_ok(), pool.stats().held_bytes), (true, 0));
}

#[test]
fn a_pool_ends_even_while_an_idle_thread_has_its_blocks_cached() {
    let rig = Rig::new();
    let (pool, other) = (rig.pool(), Rig::new().pool());
    let ((jobs, queue), (done, finished)) = (mpsc::channel::<Pool<MockKey>>(), mpsc::channel());
    let worker = thread::spawn(move || {
        for pool in queue {
            drop((pool.alloc(64).unwrap(), pool));
            done.send(()).unwrap();
        }
    });
    jobs.send(pool.clone()).unwrap();
    finished.recv().unwrap();
    drop(pool);
    assert_eq!(rig.live(), (0, 0));
    jobs.send(other.clone()).unwrap();
    drop(jobs);
    worker.join().unwrap();
    assert_eq!(other.stats().frees, 1);
}

#[test]
fn a_buffer_that_a_thread_local_drops_at_exit_comes_back() {
    thread_local!(static KEPT: std::cell::Cell<Option<Buffer<MockKey>>> = const { std::cell::Cell::new(None) });
    let rig = Rig::new();
    let pool = rig.pool();
    let shared = pool.clone();
    // Touched first, so that its destructor runs after the cache's.
    thread::spawn(move || (KEPT.set(None), KEPT.set(shared.alloc(64).ok()))).join().unwrap();
    assert_eq!((pool.trim(), rig.live()), (Ok(2 * MIB), (0, 0)));
}

#[derive(Clone, Default)]
struct CountingLock(Arc<(AtomicBool, AtomicUsize)>);

unsafe impl Lock for CountingLock {
    fn lock(&self) {
        while self.0.0.swap(true, SeqCst) {
            thread::yield_now();
        }
        self.0.1.fetch_add(1, SeqCst);
    }

    unsafe fn unlock(&self) {
        assert!(self.0.0.swap(false, SeqCst));
    }
}

#[test]
fn the_hot_path_and_a_pool_for_one_thread_take_no_lock_and_no_backend_runs_under_it() {
    let lock = CountingLock::default();
    let (taken, seen) = (|| lock.0.1.load(SeqCst), lock.clone());
    let registrar =
        FnRegistrar::new("watcher", move |_, _| Ok(seen.0.0.load(SeqCst)), |_, _| Ok(()));
    let pool =
        Pool::builder(MockSource::new()).register(registrar).lock(lock.clone()).build().unwrap();
    assert!(!pool.alloc(64).unwrap().keys(), "the lock was held");
    let before = taken();
    let local = Pool::builder(MockSource::new()).lock(lock.clone()).build_local().unwrap();
    for size in 1..1000 {
        let buffer = pool.alloc(64).unwrap();
        assert!(pool.lookup(buffer.as_ptr()).is_some());
        unsafe { pool.free_raw(buffer.into_raw().as_ptr()) }.unwrap();
        drop(local.alloc(size * 2000).unwrap());
    }
    assert!(before > 0 && taken() == before);
}

#[test]
fn a_thread_that_only_frees_comes_to_have_a_cache() {
    let lock = CountingLock::default();
    let pool = Pool::builder(MockSource::device()).lock(lock.clone()).build().unwrap();
    let (sender, receiver) = mpsc::sync_channel(16);
    let consumer = thread::spawn(move || receiver.into_iter().count());
    (0..20_000).for_each(|_| sender.send(pool.alloc(64).unwrap()).unwrap());
    drop(sender);
    assert_eq!(consumer.join().unwrap(), 20_000);
    assert!(lock.0.1.load(SeqCst) < 2000);
}

#[test]
fn a_thread_that_finds_the_limit_promised_waits_for_the_growth_under_way() {
    let entered = Arc::new(Barrier::new(2));
    let inside = entered.clone();
    let slow = move |_: &_, _| {
        inside.wait();
        thread::sleep(std::time::Duration::from_millis(30));
        Ok(())
    };
    let registrar = FnRegistrar::new("slow", slow, |_, ()| Ok(()));
    let pool = Pool::builder(MockSource::device()).register(registrar).limit(MIB).build().unwrap();
    thread::scope(|scope| {
        scope.spawn(|| pool.alloc(64).unwrap());
        entered.wait();
        assert_eq!(pool.alloc(4096).unwrap().segment().len(), MIB);
    });
}

#[test]
fn a_thread_that_finds_the_fences_being_polled_waits_for_their_blocks_rather_than_grow() {
    let rig = Rig::new();
    let pool = rig.builder().sub_allocator("basic").segment_size(MIB).build().unwrap();
    let (_kept, retired) = (pool.alloc(MIB / 2).unwrap(), pool.alloc(MIB / 2).unwrap());
    let entered = Arc::new(Barrier::new(2));
    let inside = entered.clone();
    let slow = move || {
        inside.wait();
        thread::sleep(std::time::Duration::from_millis(30));
        true
    };
    retired.retire(slow).unwrap();
    thread::scope(|scope| {
        scope.spawn(|| pool.poll());
        entered.wait();
        let _reused = pool.alloc(MIB / 2).unwrap();
        assert_eq!(pool.stats().registrations, 1);
    });
}

#[test]
fn a_registrar_bound_to_one_thread_leaves_its_work_for_that_thread() {
    let nic = MockRegistrar::new("ring").with_limits(|limits| limits.any_thread = false);
    let rig = Rig { source: MockSource::device(), nic };
    let pool = rig.builder().huge_size(16 * MIB).build().unwrap();
    let huge = pool.alloc(20 * MIB).unwrap();
    thread::scope(|scope| {
        scope.spawn(|| {
            drop(huge);
            assert_eq!(kind(pool.alloc(64)), ErrorKind::WrongThread);
        });
    });
    assert_eq!(
        (pool.stats().withheld_bytes, pool.trim(), rig.live()),
        (20 * MIB, Ok(20 * MIB), (0, 0))
    );
}

#[test]
fn among_a_thousand_pools_each_block_comes_from_its_own_with_no_lock() {
    let (lock, source) = (CountingLock::default(), MockSource::device());
    let build = |_| Pool::builder(source.clone()).lock(lock.clone()).thread_cache_size(KIB);
    let pools: Vec<_> = (0..1000).map(|index| build(index).build().unwrap()).collect();
    let blocks: Vec<_> = pools.iter().map(|pool| pool.alloc(16).unwrap().as_ptr()).collect();
    let (before, mut rng) = (lock.0.1.load(SeqCst), fastrand::Rng::with_seed(1));
    for index in (0..20_000).map(|_| rng.usize(..1000)) {
        assert_eq!(pools[index].alloc(16).unwrap().as_ptr(), blocks[index]);
    }
    assert_eq!(lock.0.1.load(SeqCst), before);
    drop(pools);
    assert_eq!(source.live(), 0);
}

#[test]
fn a_thread_does_not_keep_the_caches_of_pools_that_have_ended_elsewhere() {
    static TABLES: pinpool_core::testing::MockTables = pinpool_core::testing::MockTables::new();
    let mut most = 0;
    for round in 0..500 {
        let builder = Pool::builder(MockSource::device()).side_tables(TABLES.side_tables());
        let pool = builder.build().unwrap();
        drop(pool.alloc(64).unwrap());
        thread::spawn(move || drop(pool)).join().unwrap();
        most = if round < 20 { most.max(TABLES.live_bytes()) } else { most };
    }
    assert!(TABLES.live_bytes() <= most);
}

#[test]
fn among_many_pools_a_cache_is_small_until_it_is_much_used() {
    let pools: Vec<_> = (0..64).map(|_| Rig::over(MockSource::device()).pool()).collect();
    pools.iter().for_each(|pool| drop(pool.alloc(64).unwrap()));
    let records = |index: usize| pools[index].stats().side_table_bytes;
    let saved = 18 * KIB * size_of::<usize>();
    assert!(records(63) + saved < records(0), "{} and {}", records(63), records(0));
    for _ in 0..100 {
        let mut all = [(); 200].map(|()| pools[63].alloc(64).unwrap());
        all.sort_by_key(|block| block.as_ptr());
        assert!(all.windows(2).all(|pair| pair[0].as_ptr() != pair[1].as_ptr()));
    }
    pools[63].check_invariants();
    assert!(pools[63].stats().thread_cache_bytes >= 200 * 64);
    assert!(pools[63].trim().is_ok() && pools[63].stats().held_bytes == 0);
}
