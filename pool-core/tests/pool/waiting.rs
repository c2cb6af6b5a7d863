//! Requests that wait for memory.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::task::{Context, Poll, Wake};
use std::thread;
use std::time::{Duration, Instant};

use pinpool_core::lifecycle::Lifecycle;

use super::*;

const LONG: Duration = Duration::from_secs(60);

#[derive(Default)]
struct Woken(AtomicBool);

impl Wake for Woken {
    fn wake(self: Arc<Self>) {
        self.0.store(true, SeqCst);
    }
}

/// A future that is polled only at first and when it has been woken, as a runtime does.
struct Task<'a, T>(Pin<Box<dyn Future<Output = T> + 'a>>, Arc<Woken>);

impl<'a, T> Task<'a, T> {
    fn waiting(future: impl Future<Output = T> + 'a) -> Self {
        let mut task = Self(Box::pin(future), Arc::new(Woken(true.into())));
        assert!(task.run().is_none());
        task
    }

    fn run(&mut self) -> Option<T> {
        let waker = self.1.clone().into();
        while self.1.0.swap(false, SeqCst) {
            if let Poll::Ready(done) = self.0.as_mut().poll(&mut Context::from_waker(&waker)) {
                return Some(done);
            }
        }
        None
    }
}

fn pool() -> Pool {
    Pool::builder(MockSource::new()).limit(MIB).build().unwrap()
}

#[test]
fn a_large_request_is_not_starved_by_small_ones_that_came_later() {
    let pool = pool();
    let mut held: Vec<_> = std::iter::from_fn(|| pool.alloc(4096).ok()).collect();
    let mut large = Task::waiting(pool.alloc_async(MIB, 16));
    let mut small = Task::waiting(pool.alloc_async(4096, 16));
    while held.len() > 1 {
        held.pop();
        assert!(small.run().is_none() && large.run().is_none());
    }
    thread::spawn(move || drop(held)).join().unwrap();
    let all = large.run().unwrap().unwrap();
    assert!(small.run().is_none());
    drop(all);
    small.run().unwrap().unwrap();
    pool.check_invariants();
}

#[test]
fn a_dropped_request_loses_nothing_and_the_caches_open_again() {
    let pool = pool();
    let held = pool.alloc(MIB).unwrap();
    let [first, second, mut third] = [(); 3].map(|()| Task::waiting(pool.alloc_async(MIB, 16)));
    drop((held, second, first));
    drop(third.run().unwrap().unwrap());
    drop(pool.alloc(64).unwrap());
    let stats = pool.stats();
    assert!(stats.live_blocks == 0 && stats.thread_cache_bytes > 0, "{stats:?}");
}

#[test]
fn a_request_that_can_never_fit_fails_at_once_even_behind_others() {
    let nic = MockRegistrar::new("nic").with_limits(|limits| limits.max_bytes = MIB);
    let pinned = Pool::builder(MockSource::new()).register(nic).build().unwrap();
    assert_eq!(kind(pinned.alloc_timeout(2 * MIB, 16, LONG)), ErrorKind::TooLarge);
    let pool = pool();
    let _held = pool.alloc(MIB).unwrap();
    let _first = Task::waiting(pool.alloc_async(64, 16));
    assert_eq!(kind(pool.alloc_timeout(MIB + 1, 16, LONG)), ErrorKind::TooLarge);
    assert_eq!(kind(pool.alloc_timeout(0, 16, LONG)), ErrorKind::InvalidArgument);
    assert_eq!(kind(pool.alloc_timeout(64, 3, LONG)), ErrorKind::InvalidArgument);
}

#[test]
fn a_blocking_request_times_out_and_says_what_was_short() {
    let (pool, began) = (pool(), Instant::now());
    let _held = pool.alloc(MIB).unwrap();
    let error = pool.alloc_timeout(64, 16, Duration::from_millis(30)).unwrap_err();
    assert!(error.kind() == ErrorKind::TimedOut && began.elapsed() >= Duration::from_millis(30));
    assert!(error.to_string().contains("the pool's limit is 1 MiB"), "{error}");
}

#[test]
fn a_completed_fence_serves_a_blocked_thread_by_itself_and_a_future_after_a_poll() {
    let (pool, done) = (pool(), Arc::new(AtomicBool::new(false)));
    let retire = |buffer: pinpool_core::Buffer| {
        let done = done.clone();
        buffer.retire(move || done.swap(false, SeqCst)).unwrap();
    };
    retire(pool.alloc(MIB).unwrap());
    let mut task = Task::waiting(pool.alloc_async(MIB, 16));
    done.store(true, SeqCst);
    assert!(task.run().is_none() && pool.poll() == 1);
    retire(task.run().unwrap().unwrap());
    thread::scope(|scope| {
        let waiter = scope.spawn(|| pool.alloc_timeout(MIB, 16, Duration::MAX));
        thread::sleep(Duration::from_millis(20));
        done.store(true, SeqCst);
        waiter.join().unwrap().unwrap();
    });
}

#[test]
fn a_reserve_has_a_queue_of_its_own() {
    let pool = pool();
    let packets = pool.reserve(1500).initial(1).max(1).build().unwrap();
    let packet = packets.alloc().unwrap();
    let mut everything = Task::waiting(pool.alloc_async(MIB, 16));
    let mut next = Task::waiting(packets.alloc_async());
    assert_eq!(kind(packets.alloc_timeout(Duration::ZERO)), ErrorKind::TimedOut);
    drop(packet);
    drop(next.run().unwrap().unwrap());
    assert!(everything.run().is_none());
    drop(next);
    drop(packets);
    everything.run().unwrap().unwrap();
}

#[test]
fn a_pool_for_one_thread_wakes_its_requests_too() {
    for name in ["bucket", "basic"] {
        let pool = Pool::builder(MockSource::new()).sub_allocator(name).limit(64 * KIB);
        let pool = pool.build_local().unwrap();
        let mut held: Vec<_> = std::iter::from_fn(|| pool.alloc(64).ok()).collect();
        let mut task = Task::waiting(pool.alloc_async(64, 16));
        held.pop();
        task.run().unwrap().unwrap();
    }
}

#[test]
fn a_request_learns_that_its_pool_has_been_terminated() {
    let pool = pool();
    let _held = pool.alloc(MIB).unwrap();
    let mut task = Task::waiting(pool.alloc_async(64, 16));
    unsafe { pool.clone().terminate() }.unwrap();
    assert_eq!(kind(task.run().unwrap()), ErrorKind::WrongState);
}

#[test]
#[cfg(target_os = "linux")]
fn many_threads_that_want_more_than_the_limit_between_them_all_finish() {
    let pool = pool();
    let work = |seed| {
        let mut random = fastrand::Rng::with_seed(seed);
        for _ in 0..300 {
            let size = MIB >> random.u32(..15);
            let _held = pool.alloc_timeout(size, 16, LONG).unwrap();
            thread::yield_now();
        }
    };
    thread::scope(|scope| (0..8).for_each(|seed| _ = scope.spawn(move || work(seed))));
    pool.check_invariants();
}

#[test]
fn a_request_that_an_arena_can_never_align_fails_once_the_pool_is_empty() {
    #[repr(align(4096))]
    struct Arena([std::mem::MaybeUninit<u8>; 68 * KIB]);
    static mut ARENA: Arena = Arena([std::mem::MaybeUninit::uninit(); _]);
    let arena = unsafe { &mut (&raw mut ARENA).as_mut().unwrap().0[64..][..64 * KIB] };
    let pool = Pool::builder(pinpool_core::source::BufferSource::new(arena)).build().unwrap();
    let live = pool.alloc(64).unwrap();
    let mut hopeless = Task::waiting(pool.alloc_async(63 * KIB, 4096));
    let mut next = Task::waiting(pool.alloc_async(64, 16));
    assert_eq!(pool.stats().waiters, 2);
    drop(live);
    assert_eq!(kind(hopeless.run().unwrap()), ErrorKind::Exhausted);
    next.run().unwrap().unwrap();
}

#[test]
fn a_request_is_woken_when_the_registrar_that_was_full_leaves_its_list() {
    let list = pinpool_core::registrar::RegistrarList::new();
    list.push("nic", MockRegistrar::new("nic").with_limits(|it| it.max_bytes = MIB)).unwrap();
    let pool = Pool::builder(MockSource::new()).register(list.clone()).build().unwrap();
    let _all = pool.alloc(MIB).unwrap();
    let mut task = Task::waiting(pool.alloc_async(4096, 8));
    list.remove("nic").unwrap();
    assert!(task.run().is_some_and(|outcome| outcome.is_ok()));
}
