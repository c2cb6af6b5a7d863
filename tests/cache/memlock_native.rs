//! Pools and caches with default settings share what an ordinary user may pin.

use std::sync::Arc;

use pinpool::posix::{Mlock, Mmap};
use pinpool::{ErrorKind, Pool, Registrar};

use crate::rig::*;

const MIB: usize = 1 << 20;

fn set_limit(resource: impl TryInto<u32>, bytes: usize, most: usize) {
    let limit = libc::rlimit { rlim_cur: bytes as _, rlim_max: most as _ };
    assert_eq!(unsafe { libc::setrlimit(resource.try_into().ok().unwrap() as _, &limit) }, 0);
}

fn as_user(body: impl FnOnce()) {
    alone(&[], || unsafe {
        set_limit(libc::RLIMIT_MEMLOCK, 8 * MIB, 8 * MIB);
        // A user of its own, since io_uring counts pinned pages by user.
        assert!(libc::geteuid() != 0 || libc::setuid(50_000 + std::process::id() % 10_000) == 0);
        body();
    });
}

fn pool<R: Registrar>(registrar: R) -> Pool<R::Key> {
    Pool::builder(Mmap::new()).register(registrar).build().unwrap()
}

#[test]
fn eight_pools_of_each_registrar_hold_a_small_buffer_at_once() {
    as_user(|| {
        let _locked = [(); 8].map(|()| pool(Mlock::new()).alloc(64).unwrap());
        let _pinned = [(); 8].map(|()| Ring::open().map(|ring| pool(ring.1).alloc(64).unwrap()));
    });
}

#[test]
fn pools_of_both_registrars_take_turns_with_the_limit() {
    as_user(|| {
        let (Some(first), Some(second)) = (Ring::open(), Ring::open()) else { return };
        let pools = [first.1, second.1].map(|ring| (pool(Mlock::new()), pool(ring)));
        for (locked, pinned) in pools.iter().cycle().take(4) {
            drop((locked.alloc(6 * MIB).unwrap(), pinned.alloc(6 * MIB).unwrap()));
        }
    });
}

#[test]
fn a_cache_and_a_pool_on_two_rings_take_turns_with_the_limit() {
    as_user(|| {
        let (Some((ring, first)), Some((_, second))) = (Ring::open(), Ring::open()) else { return };
        let (Some(cache), pool) = (monitored(first), pool(second)) else { return };
        let (at, len) = (map(vacant(), 7 * MIB), 64 << 10);
        for _ in 0..2 {
            assert!((0..7 * MIB).step_by(len).all(|n| ring.reaches(
                &cache,
                at.wrapping_add(n),
                len
            )));
            assert_eq!((cache.stats().pinned_bytes, pool.stats().held_bytes), (7 * MIB, 0));
            drop(pool.alloc(6 * MIB).unwrap());
            assert!((1..=2 * MIB).contains(&cache.stats().pinned_bytes));
            drop(hold(&cache, at, 7 * MIB));
            cache.trim().unwrap();
        }
    });
}

#[test]
fn a_cache_gives_up_slots_of_a_ring_for_a_pool() {
    as_user(|| {
        let Ok(ring) = io_uring::IoUring::new(8) else { return assert!(Ring::open().is_none()) };
        let slots = Arc::new(pinpool::posix::IoUring::builder(&ring).slots(16).build().unwrap());
        let (Some(cache), pool) = (monitored(slots.clone()), pool(slots)) else { return };
        let at = map(vacant(), 16 * page());
        (0..16).for_each(|n| drop(hold(&cache, at.wrapping_add(n * page()), 1)));
        drop(pool.alloc(MIB).unwrap());
        let _all: Vec<_> = (0..16).map(|n| hold(&cache, at.wrapping_add(n * page()), 1)).collect();
        assert_eq!(pool.alloc(MIB).unwrap_err().kind(), ErrorKind::Exhausted);
    });
}

#[test]
fn a_limit_that_is_raised_later_counts() {
    as_user(|| {
        set_limit(libc::RLIMIT_MEMLOCK, MIB, 8 * MIB);
        let Some(cache) = Ring::open().and_then(|ring| monitored(ring.1)) else { return };
        let pool = pool(Mlock::new());
        let reserve = || pool.reserve(MIB).initial(4).build();
        assert_eq!(reserve().unwrap_err().limit(), Some(MIB as u64));
        set_limit(libc::RLIMIT_MEMLOCK, 8 * MIB, 8 * MIB);
        reserve().unwrap();
        drop(hold(&cache, map(vacant(), 4 * MIB), 4 * MIB));
        assert_eq!(cache.stats().max_bytes, 8 * MIB);
    });
}

#[test]
#[cfg(target_pointer_width = "64")]
fn a_reserve_above_the_machines_memory_fails_before_it_maps() {
    let pool = pool(());
    let error = pool.reserve(MIB).initial(64 << 20).build().unwrap_err();
    assert_eq!((error.backend(), pool.stats().peak_bytes), (Some("mmap"), 0), "{error}");
}
