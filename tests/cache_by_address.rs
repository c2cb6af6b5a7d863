//! A cache over `Mlock` leaves no page locked, by the kernel's own count, for an ordinary user.
#![cfg(feature = "posix")]
#![allow(clippy::undocumented_unsafe_blocks)]

use std::alloc::System;
use std::sync::{Mutex, MutexGuard};

use pinpool::Access;
use pinpool::cache::{self, Cache, NotifyingAllocator, Policy};
use pinpool::posix::Mlock;

#[global_allocator]
static HEAP: NotifyingAllocator<System> = NotifyingAllocator::new(System);

const MIB: usize = 1 << 20;

/// The count is the whole process's, so the tests take turns.
fn as_ordinary_user() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    let turn = TURN.lock().unwrap_or_else(|poisoned| poisoned.into_inner());
    let limit = libc::rlimit { rlim_cur: 8 << 20, rlim_max: 8 << 20 };
    unsafe {
        libc::setrlimit(libc::RLIMIT_MEMLOCK, &limit);
        assert!(libc::geteuid() != 0 || libc::setuid(65534) == 0);
        // Large blocks stay mappings of their own, which grow by `mremap`.
        #[cfg(target_env = "gnu")]
        libc::mallopt(libc::M_MMAP_THRESHOLD, 128 << 10);
    }
    turn
}

fn locked() -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmLck:")).unwrap();
    line.trim().trim_end_matches(" kB").parse::<usize>().unwrap() << 10
}

fn each_way(policy: Policy) -> [Cache<()>; 3] {
    let notified = unsafe { cache::notified(Mlock::new(), HEAP.notifier()) };
    [cache::monitored(Mlock::new()), notified, unsafe { cache::explicit(Mlock::new()) }]
        .map(|builder| builder.policy(policy).build().unwrap())
}

#[test]
fn a_vector_that_grows_takes_no_lock_with_it_native() {
    let _turn = as_ordinary_user();
    for cache in each_way(Policy::LeavePinned) {
        let mut grown = Vec::new();
        for _ in 0..12 {
            let mut message = vec![1_u8; MIB];
            let guard = cache.acquire(&message, Access::default()).unwrap();
            assert!(locked() >= MIB);
            drop(guard);
            cache.invalidate(message.as_ptr(), MIB);
            message.push(2);
            assert_eq!(locked(), 0);
            grown.push(message);
        }
    }
}

#[test]
fn threads_that_trim_and_acquire_leave_no_lock_on_one_anothers_vectors_native() {
    let _turn = as_ordinary_user();
    for cache in each_way(Policy::LeavePinned) {
        let grow = || {
            let mut message = vec![1_u8; MIB / 4];
            drop(cache.acquire(&message, Access::default()).unwrap());
            cache.invalidate(message.as_ptr(), message.len());
            message.reserve(MIB / 4);
            cache.trim().unwrap();
            message
        };
        let _grown = std::thread::scope(|scope| {
            let work = || (0..40).map(|_| grow()).collect::<Vec<_>>();
            [(); 3].map(|()| scope.spawn(work)).map(|thread| thread.join().unwrap())
        });
        assert_eq!((locked(), cache.stats().pinned_bytes), (0, 0));
    }
}

#[test]
fn what_is_persistent_stays_locked_until_it_is_unpersisted_native() {
    let _turn = as_ordinary_user();
    for policy in [Policy::LeavePinned, Policy::Persistent] {
        for cache in each_way(policy).iter().filter(|cache| cache.monitor_error().is_none()) {
            let message = vec![1_u8; MIB];
            if policy == Policy::LeavePinned {
                cache.persist(&message, Access::default()).unwrap();
            }
            (0..3).for_each(|_| drop(cache.acquire(&message, Access::default()).unwrap()));
            cache.trim().unwrap();
            assert!(locked() >= MIB && cache.stats().misses == 1);
            cache.unpersist(message.as_ptr(), MIB).unwrap();
            assert_eq!(locked(), 0);
        }
    }
}

#[test]
fn the_allocator_does_not_move_a_persistent_lock_native() {
    let _turn = as_ordinary_user();
    let [_, cache, _] = each_way(Policy::Persistent);
    let mut message = vec![1_u8; MIB];
    drop(cache.acquire(&message, Access::default()).unwrap());
    message.push(2);
    cache.flush().unwrap();
    assert_eq!((locked(), message.iter().map(|&byte| usize::from(byte)).sum()), (0, MIB + 2));
}
