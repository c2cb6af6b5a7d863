//! Threads map, use, unmap and remap the same addresses while data moves through cached keys.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::{ptr, thread};

use pinpool::cache::{self, Cache, Span};

use crate::rig::*;

const THREADS: usize = 4;

/// The suite asks for more than a plain test run does.
pub fn rounds() -> usize {
    std::env::var("CACHE_TEST_ROUNDS").map_or(2000, |rounds| rounds.parse().unwrap())
}

/// Returns how many transfers missed their memory. `leaving` is told of each range before it goes.
///
/// Two threads share each address, and it belongs to whichever has mapped it. So one often has it
/// again while the other is still inside `munmap`.
///
/// A round counts only if its range was cached. On a busy machine many are not, since a wait for
/// another thread's event runs out.
pub fn churn<K>(
    cache: &Cache<K>,
    device: &impl Device<K>,
    rounds: usize,
    leaving: impl Fn(*const u8, usize) + Sync,
) -> usize {
    let (len, corrupt, begun) = (4 * page(), AtomicUsize::new(0), AtomicUsize::new(0));
    let cached = AtomicUsize::new(0);
    let work = |home: *mut u8, spare: *mut u8| {
        let transfer = |skip: usize| {
            let reached = device.reaches(cache, home.wrapping_add(skip), len - 2 * skip);
            corrupt.fetch_add((!reached).into(), Relaxed);
        };
        let remap = |from: *mut u8, to: *mut u8| {
            let flags = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED;
            assert_eq!(unsafe { libc::mremap(from.cast(), len, len, flags, to) }, to.cast());
        };
        while cached.load(Relaxed) < rounds && begun.fetch_add(1, Relaxed) < 50 * rounds {
            while !try_map(home, len, ANON | libc::MAP_FIXED_NOREPLACE, -1) {
                thread::yield_now();
            }
            transfer(0);
            let is_cached = cache.lookup(unsafe { Span::from_raw(home, len) }, LOCAL).is_some();
            cached.fetch_add(is_cached.into(), Relaxed);
            let (one_page, change) =
                (home.wrapping_add(page() * fastrand::usize(..4)), fastrand::u8(..8));
            if change < 3 {
                leaving(home, len);
            }
            match change {
                0 => assert_eq!(
                    unsafe { libc::madvise(one_page.cast(), page(), libc::MADV_DONTNEED) },
                    0
                ),
                1 => assert!(try_map(home, len, ANON | libc::MAP_FIXED, -1)),
                2 => remap(map(spare, len), home),
                _ => {}
            }
            transfer(fastrand::usize(..100));
            leaving(home, len);
            if fastrand::u8(..8) == 0 {
                remap(home, spare);
                unmap(spare, len);
            } else {
                unmap(home, len);
            }
        }
    };
    let arena = vacant().expose_provenance();
    let slot = |index: usize| ptr::with_exposed_provenance_mut(arena + index * 2 * len);
    thread::scope(|scope| {
        for index in 0..THREADS {
            scope.spawn(move || work(slot(index / 2), slot(THREADS + index)));
        }
    });
    corrupt.into_inner()
}

/// The cache must have been in play, and every remapping must have been heard of.
pub fn check_work<K>(cache: &Cache<K>, rounds: usize) {
    let stats = cache.stats();
    let rounds = rounds as u64;
    assert!(stats.hits > rounds / 8 && stats.invalidations >= rounds, "{stats:?}");
    assert_eq!(stats.uncached, 0);
    cache.flush().unwrap();
    assert_eq!(cache.stats().pinned_bytes, 0);
}

// The threads hand addresses over through the kernel alone, which ThreadSanitizer cannot follow.

#[test]
fn no_key_is_stale_under_the_monitor_unsanitized() {
    let Some((ring, registrar)) = Ring::open() else { return };
    let Some(cache) = monitored(registrar) else { return };
    assert_eq!(churn(&cache, &ring, rounds(), |_, _| ()), 0);
    check_work(&cache, rounds());
}

#[test]
fn no_key_is_stale_with_explicit_calls_unsanitized() {
    let Some((ring, registrar)) = Ring::open() else { return };
    let cache = unsafe { cache::explicit(registrar) }.build().unwrap();
    assert_eq!(churn(&cache, &ring, rounds(), |at, len| cache.invalidate(at, len)), 0);
    check_work(&cache, rounds());
}

#[test]
fn the_control_with_invalidation_off_is_caught_unsanitized() {
    let Some((ring, registrar)) = Ring::open() else { return };
    let cache = unsafe { cache::explicit(registrar) }.build().unwrap();
    assert!(churn(&cache, &ring, 200, |_, _| ()) > 300);
}

/// Returns how many transfers into short-lived heap blocks missed them.
pub fn churn_heap<K>(cache: &Cache<K>, device: &impl Device<K>) -> usize {
    churn_heap_with(|at, len| device.reaches(cache, at, len))
}

fn churn_heap_with(transfer: impl Fn(*mut u8, usize) -> bool + Sync) -> usize {
    let work = || {
        let mut blocks: Vec<Vec<u8>> = Vec::new();
        let missed = (0..rounds() / 10 / THREADS + 200).filter(|_| {
            match fastrand::u8(..8) {
                0..=1 => blocks.clear(),
                2 => {
                    blocks.iter_mut().for_each(|block| block.reserve_exact(block.capacity() + 9000))
                }
                #[cfg(target_env = "gnu")]
                3 => _ = unsafe { libc::malloc_trim(0) },
                _ => {}
            }
            blocks.push(Vec::with_capacity(fastrand::usize(100..200_000)));
            let mut reaches = |index: usize| {
                let block: &mut Vec<u8> = &mut blocks[index];
                transfer(block.as_mut_ptr(), block.capacity().min(200_000))
            };
            !(reaches(0) && reaches(0))
                | !blocks.last_mut().is_some_and(|b| transfer(b.as_mut_ptr(), b.capacity()))
        });
        missed.count()
    };
    thread::scope(|scope| [(); THREADS].map(|()| scope.spawn(work)).map(|t| t.join().unwrap()))
        .into_iter()
        .sum()
}

/// With one arena glibc trims by `brk`, and with several by `madvise`, each with the heap locked.
/// Larger blocks are mappings of their own.
pub fn trimming(arenas: &'static str) -> [(&'static str, &'static str); 4] {
    [
        ("MALLOC_ARENA_MAX", arenas),
        ("MALLOC_TRIM_THRESHOLD_", "0"),
        ("MALLOC_TOP_PAD_", "0"),
        ("MALLOC_MMAP_THRESHOLD_", "150000"),
    ]
}

// A sanitizer replaces glibc's heap.

fn heap_under_the_monitor() {
    let Some((ring, registrar)) = Ring::open() else { return };
    let Some(cache) = monitored(registrar) else { return };
    assert_eq!(churn_heap(&cache, &ring), 0);
    let stats = cache.stats();
    assert!(stats.hits > 100 && stats.invalidations > 100 && stats.uncached == 0, "{stats:?}");
}

#[test]
fn the_monitor_follows_glibc_trimming_one_arena_unsanitized() {
    alone(&trimming("1"), heap_under_the_monitor);
}

#[test]
fn the_monitor_follows_glibc_trimming_many_arenas_unsanitized() {
    alone(&trimming("8"), heap_under_the_monitor);
}

#[test]
fn the_control_with_glibc_trimming_is_caught_unsanitized() {
    alone(&trimming("1"), || {
        let Some((ring, registrar)) = Ring::open() else { return };
        let cache = unsafe { cache::explicit(registrar) }.build().unwrap();
        // `realloc` moves pages with `mremap`, so a stale key can lead to a live block's header.
        assert_ne!(churn_heap_with(|at, len| ring.reads(&cache, at, len)), 0);
    });
}
