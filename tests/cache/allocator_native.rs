//! The allocator that invalidates on free. It is this whole program's global allocator.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::io::{Read, Write};
use std::sync::Mutex;

use pinpool::Registrar;
use pinpool::cache::{self, Cache, GlobalHeap, Notifier, NotifyingAllocator, Span};
use pinpool::testing::MockRegistrar;

use crate::rig::*;
use crate::stale_native::{churn_heap, rounds, trimming};

thread_local! {
    static CALLS: Cell<usize> = const { Cell::new(0) };
}

/// Counts each thread's calls.
struct Counting;

unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        CALLS.set(CALLS.get() + 1);
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, ptr: *mut u8, layout: Layout) {
        CALLS.set(CALLS.get() + 1);
        unsafe { System.dealloc(ptr, layout) }
    }

    unsafe fn realloc(&self, ptr: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        CALLS.set(CALLS.get() + 1);
        unsafe { System.realloc(ptr, layout, size) }
    }
}

#[global_allocator]
static HEAP: NotifyingAllocator<Counting> = NotifyingAllocator::new(Counting);

fn on_the_heap<R: Registrar>(registrar: R) -> Cache<R::Key> {
    unsafe { cache::notified(registrar, HEAP.notifier()) }.build().unwrap()
}

#[test]
fn no_key_is_stale_while_the_heap_is_trimmed() {
    alone(&trimming("1"), || {
        let Some((ring, registrar)) = Ring::open() else { return };
        let cache = on_the_heap(registrar);
        assert_eq!(churn_heap(&cache, &ring), 0);
        let stats = cache.stats();
        assert!(stats.hits > 100 && stats.invalidations > 100, "{stats:?}");
    });
}

#[test]
fn freeing_and_reallocating_invalidate_and_other_frees_do_not() {
    let cache = on_the_heap(MockRegistrar::new("nic"));
    let mut block = vec![0_u8; 1 << 20];
    // Pages that no other block shares.
    let inner = |block: &[u8]| touch(&cache, &block[2 * page()], page());
    let old = inner(&block);
    (0..10_000).for_each(|len| drop(vec![0_u8; len]));
    assert_eq!(inner(&block), old);
    block.truncate(1 << 19);
    block.shrink_to_fit();
    assert_ne!(inner(&block), old);
    drop(block);
    cache.flush().unwrap();
    assert_eq!((cache.stats().invalidations, cache.stats().regions), (2, 0));
}

// A sanitizer's runtime makes system calls of its own.
#[test]
fn a_hit_makes_no_system_call_and_no_allocation_unsanitized() {
    alone(&[], || {
        let child = fork(|| {
            let (cache, block) = (on_the_heap(MockRegistrar::new("nic")), vec![0_u8; 1 << 20]);
            let (key, calls) = (touch(&cache, block.as_ptr(), block.len()), CALLS.get());
            // From here, any system call but reading, writing and exiting kills the process.
            assert_eq!(unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_STRICT) }, 0);
            let hit = block.chunks(100).all(|part| touch(&cache, part.as_ptr(), part.len()) == key);
            cache.invalidate(block.as_ptr(), 1);
            unsafe { libc::syscall(libc::SYS_exit, i32::from(!hit || CALLS.get() != calls)) };
        });
        assert_eq!(wait(child), 0);
    });
}

/// What `global_heap!` would give, had it installed this program's allocator.
static PROOF: GlobalHeap = unsafe { GlobalHeap::new(HEAP.notifier()) };

/// Returns how many transfers missed their memory. Threads free each other's vectors, and with
/// `is_mixed` also grow them, and map and unmap addresses that large vectors have before and after.
fn churn_owned(heap: GlobalHeap, is_mixed: bool) -> Option<usize> {
    let (ring, registrar) = Ring::open()?;
    let (cache, shared) =
        (cache::monitored(registrar).heap(heap).build().unwrap(), Mutex::new(vec![]));
    let misses = |block: &mut Vec<u8>, start: usize| {
        let offset = fastrand::usize(..PATTERN.len() - block.len());
        let part = Span::from(&mut *block).slice(start..).unwrap();
        ring.fill(&cache.acquire(part, LOCAL).unwrap(), offset);
        usize::from(block[start..] != PATTERN[offset..][..block.len() - start])
    };
    let round = |_| {
        let len = if fastrand::bool() { 200_000 } else { fastrand::usize(100..100_000) };
        let mut block = vec![1_u8; len];
        let mut missed = misses(&mut block, 0) + misses(&mut block, fastrand::usize(..len));
        match fastrand::u8(..8) {
            0 if is_mixed => block.resize(2 * len, 2),
            1..=3 if is_mixed => {
                let at = unsafe { libc::mmap(std::ptr::null_mut(), 200_016, RW, ANON, -1, 0) };
                missed += usize::from(!ring.reaches(&cache, at.cast(), 200_016));
                unmap(at.cast(), 200_016);
            }
            #[cfg(target_env = "gnu")]
            4 => _ = unsafe { libc::malloc_trim(0) },
            _ => {}
        }
        let mut other = std::mem::replace(&mut *shared.lock().unwrap(), block);
        missed + if other.is_empty() { 0 } else { misses(&mut other, 0) }
    };
    let rounds = rounds().min(16_000);
    let work = || (0..rounds / 16).map(round).sum::<usize>();
    let missed = std::thread::scope(|scope| {
        [(); 4].map(|()| scope.spawn(work)).map(|it| it.join().unwrap())
    });
    assert!(cache.stats().hits as usize > rounds / 4, "{:?}", cache.stats());
    Some(missed.iter().sum())
}

#[test]
fn no_key_of_an_owned_block_is_stale_while_threads_reuse_its_addresses_unsanitized() {
    alone(&trimming("2"), || assert_eq!(churn_owned(PROOF, true).unwrap_or(0), 0));
}

#[test]
fn the_control_with_a_false_proof_is_caught_unsanitized() {
    static DEAF: Notifier = Notifier::new();
    // A stale key to pages that have moved, or that are mapped for another use, would damage them.
    alone(&trimming("2"), || {
        assert_ne!(churn_owned(unsafe { GlobalHeap::new(&DEAF) }, false), Some(0))
    });
}

#[test]
fn a_safe_hit_on_an_owned_block_makes_no_system_call_unsanitized() {
    alone(&[], || {
        let (mut reader, mut writer) = std::io::pipe().unwrap();
        let child = fork(|| {
            let cache = cache::monitored(MockRegistrar::new("nic")).heap(PROOF).build().unwrap();
            let key = |span: Span<'_>| *cache.acquire(span, LOCAL).unwrap().keys();
            let blocks = [100, 5000, 1 << 16, 1 << 20].map(|len| vec![0_u8; len]);
            let keys = blocks.each_ref().map(|block| key(block.into()));
            let calls = CALLS.get();
            // The filter ends only this thread, and the monitor's would go on until the alarm.
            unsafe { libc::alarm(20) };
            assert_eq!(unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_STRICT) }, 0);
            let hit = blocks.iter().zip(keys).all(|(block, kept)| {
                key(block.into()) == kept && block.chunks(99).all(|part| key(part.into()) == kept)
            });
            writer.write_all(&[u8::from(hit && CALLS.get() == calls)]).unwrap();
            unsafe { libc::syscall(libc::SYS_exit, 0) };
        });
        drop(writer);
        let mut verdict = [0];
        reader.read_exact(&mut verdict).unwrap();
        unsafe { libc::kill(child, libc::SIGKILL) };
        wait(child);
        assert_eq!(verdict, [1]);
    });
}

/// Allocates for each message, under the lock of the heap that the test stands in for.
struct Tracer(Mutex<Vec<String>>);

impl log::Log for Tracer {
    fn enabled(&self, _: &log::Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &log::Record<'_>) {
        self.0.lock().unwrap().push(record.args().to_string());
    }

    fn flush(&self) {}
}

#[test]
fn invalidating_under_a_heaps_lock_neither_allocates_nor_logs_nor_deregisters() {
    static TRACER: Tracer = Tracer(Mutex::new(Vec::new()));
    alone(&[], || {
        log::set_logger(&TRACER).unwrap();
        log::set_max_level(log::LevelFilter::Trace);
        let nic = MockRegistrar::new("nic");
        let (cache, block) = (on_the_heap(nic.clone()), vec![0_u8; 1 << 20]);
        block.chunks(4 * page()).for_each(|part| _ = touch(&cache, part.as_ptr(), 1));
        let (heap_lock, calls) = (TRACER.0.lock().unwrap(), CALLS.get());
        block.chunks(100).take(10_000).for_each(|part| cache.invalidate(part.as_ptr(), 100));
        assert_eq!((CALLS.get(), nic.deregisters().calls()), (calls, 0));
        drop(heap_lock);
        assert!(cache.lookup(&block[..1], LOCAL).is_none());
    });
}
