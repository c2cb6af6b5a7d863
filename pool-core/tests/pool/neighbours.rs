//! Pools that share a device or a source make way for each other.

use std::sync::Arc;
use std::thread;

use pinpool_core::lifecycle::Lifecycle;

use super::*;

fn device() -> MockRegistrar {
    MockRegistrar::new("nic").with_limits(|limits| limits.max_bytes = 8 * MIB)
}

fn builder(nic: &MockRegistrar) -> PoolBuilder<MockSource<pinpool_core::Device>, MockRegistrar> {
    Pool::builder(MockSource::device()).register(nic.clone())
}

#[test]
fn many_pools_with_a_small_buffer_each_fit_in_a_small_allowance() {
    let nic = device();
    let buffers: Vec<_> =
        (0..24).map(|_| builder(&nic).build().unwrap().alloc(64).unwrap()).collect();
    assert_eq!((nic.live_bytes(), nic.registers().calls()), (24 * 256 * KIB, buffers.len()));
}

#[test]
fn idle_and_cached_memory_goes_before_a_neighbour_is_refused_and_a_strangers_stays() {
    let (nic, other) = (device(), device());
    let [first, second, stranger] = [&nic, &nic, &other].map(|it| builder(it).build().unwrap());
    for pool in [&first, &stranger] {
        drop((0..7000).map(|_| pool.alloc(1024).unwrap()).collect::<Vec<_>>());
    }
    let held = stranger.stats().held_bytes;
    let all = thread::scope(|scope| scope.spawn(|| second.alloc(8 * MIB)).join().unwrap()).unwrap();
    assert_eq!((first.stats().held_bytes, stranger.stats().held_bytes), (0, held));
    assert_eq!(kind(first.alloc(64)), ErrorKind::Exhausted);
    drop(all);
    first.alloc(64).unwrap();
}

#[test]
fn a_neighbour_gives_up_no_more_than_is_wanted() {
    let nic = device();
    let [first, second] = [(); 2].map(|()| builder(&nic).sub_allocator("basic").build().unwrap());
    drop([(); 8].map(|()| first.alloc(MIB).unwrap()));
    second.alloc(MIB).unwrap();
    assert_eq!(first.stats().held_bytes, 7 * MIB);
}

#[test]
fn pools_over_one_source_make_way_for_each_other() {
    let source = Arc::new(MockSource::device().with_capacity(8 * MIB));
    let pools = [(); 2].map(|()| Pool::builder(source.clone()).build().unwrap());
    pools.iter().cycle().take(4).for_each(|pool| drop(pool.alloc(7 * MIB).unwrap()));
}

#[test]
fn a_pool_for_one_thread_makes_way_only_on_that_thread() {
    let nic = device();
    let (local, shared) = (builder(&nic).build_local().unwrap(), builder(&nic).build().unwrap());
    drop(local.alloc(7 * MIB).unwrap());
    let elsewhere =
        thread::scope(|scope| scope.spawn(|| kind(shared.alloc(7 * MIB))).join().unwrap());
    assert_eq!(elsewhere, ErrorKind::Exhausted);
    shared.alloc(7 * MIB).unwrap();
}

#[test]
fn a_pool_makes_way_again_after_a_checkpoint() {
    let nic = device();
    let [mut first, second] = [(); 2].map(|()| builder(&nic).build().unwrap());
    drop(first.alloc(7 * MIB).unwrap());
    unsafe { first.checkpoint().and_then(|_| first.resume()) }.unwrap();
    second.alloc(7 * MIB).unwrap();
}

#[test]
fn a_pool_has_ended_when_its_drop_returns_though_neighbours_are_visiting() {
    let nic = device();
    let work = || {
        for _ in 0..300 {
            let source = MockSource::device();
            let pool = Pool::builder(source.clone()).register(nic.clone()).build().unwrap();
            (0..3).for_each(|_| drop(pool.alloc(5 * MIB)));
            drop(pool);
            assert_eq!(source.live(), 0);
        }
    };
    thread::scope(|scope| (0..4).for_each(|_| _ = scope.spawn(work)));
    assert_eq!(nic.live(), 0);
}

#[test]
fn a_neighbour_never_runs_a_pools_fences() {
    let nic = device();
    let [first, second] = [(); 2].map(|()| builder(&nic).build().unwrap());
    let queue = Arc::new(std::sync::Mutex::new(()));
    let held = queue.clone();
    let is_done = move || held.try_lock().map(|_| true).expect("the lock's holder ran the fence");
    first.alloc(7 * MIB).unwrap().retire(is_done).unwrap();
    let guard = queue.lock();
    assert_eq!(kind(second.alloc(7 * MIB)), ErrorKind::Exhausted);
    drop(guard);
    first.poll();
    second.alloc(7 * MIB).unwrap();
}

#[test]
fn a_thread_that_the_registrar_refused_is_not_the_one_that_a_pool_makes_way_on() {
    let nic = device().with_limits(|limits| limits.any_thread = false);
    let [first, second] = [(); 2].map(|()| builder(&nic).build().unwrap());
    let refused = thread::scope(|scope| scope.spawn(|| kind(first.alloc(64))).join().unwrap());
    assert_eq!(refused, ErrorKind::WrongThread);
    drop(first.alloc(7 * MIB).unwrap());
    second.alloc(7 * MIB).unwrap();
}
