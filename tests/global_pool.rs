//! A whole program, the test harness included, whose global allocator is a pool.
#![cfg(all(feature = "global-allocator", feature = "posix"))]
#![allow(clippy::undocumented_unsafe_blocks)]

use std::alloc::{GlobalAlloc, Layout};
use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, mpsc};
use std::thread;

use pinpool::posix::Mmap;
use pinpool::registrar::FnRegistrar;
use pinpool::{Error, ErrorKind, GlobalPool, Pool, Segment};

/// The driver's table, which it allocates and frees under its own lock.
static TABLE: Mutex<BTreeMap<usize, Box<[u8; 100]>>> = Mutex::new(BTreeMap::new());
/// Blocks that the driver frees on its next call.
static GIFTS: Mutex<Option<Vec<u8>>> = Mutex::new(None);
static FROM_START_UP: Mutex<Option<Vec<u8>>> = Mutex::new(None);

fn register(segment: &Segment, _: pinpool::Access) -> Result<usize, Error> {
    TABLE.lock().unwrap().insert(segment.addr(), Box::new([0; 100]));
    drop(GIFTS.lock().unwrap().take());
    Ok(segment.addr())
}

fn deregister(segment: &Segment, _: &usize) -> Result<(), Error> {
    TABLE.lock().unwrap().remove(&segment.addr()).unwrap();
    Ok(())
}

#[global_allocator]
static HEAP: GlobalPool<usize> = GlobalPool::new(|tables| {
    *FROM_START_UP.lock().unwrap() = Some(vec![3; 5000]);
    let nic = FnRegistrar::new("nic", register, deregister);
    // With a huge size, a large block is sure to call the registrar.
    let pool = Pool::builder(Mmap::new()).register(nic).limit(1 << 30).huge_size(16 << 20);
    pool.side_tables(tables).build()
});

fn is_registered<T: ?Sized>(value: &T) -> bool {
    let ptr = std::ptr::from_ref(value).cast::<u8>();
    HEAP.lookup(ptr).is_some_and(|found| {
        let segment = found.segment();
        *found.keys() == segment.addr()
            && ptr.addr() + size_of_val(value) <= segment.addr() + segment.len()
    })
}

#[test]
fn every_size_and_alignment_is_registered_and_zeroed_on_request() {
    for (size, align) in (0..26).map(|bits| ((1 << bits) + 1, 1 << (bits * 7 % 22))) {
        let layout = Layout::from_size_align(size, align).unwrap();
        for _ in 0..2 {
            let bytes = unsafe { std::slice::from_raw_parts_mut(HEAP.alloc_zeroed(layout), size) };
            assert!(is_registered(bytes) && bytes.as_ptr().addr() % align == 0);
            assert_eq!(std::mem::replace(&mut bytes[size - 1], 1), 0);
            unsafe { HEAP.dealloc(bytes.as_mut_ptr(), layout) };
        }
    }
}

#[test]
fn a_vector_keeps_its_contents_as_it_grows_and_shrinks() {
    let mut numbers = Vec::new();
    (0..1_u64 << 20).for_each(|number| numbers.push(number));
    assert!(is_registered(&numbers[..]));
    assert!(numbers.try_reserve(1 << 27).is_err(), "that is above the pool's limit");
    numbers.truncate(70_000);
    numbers.shrink_to_fit();
    assert!(is_registered(&numbers[..]) && numbers.into_iter().eq(0..70_000));
}

#[test]
fn what_start_up_allocated_has_no_keys_until_it_moves() {
    let mut bytes = FROM_START_UP.lock().unwrap().take().unwrap();
    assert!(!is_registered(&bytes[..]));
    bytes.reserve(100_000);
    assert!(is_registered(&bytes[..]) && bytes == [3; 5000]);
}

#[test]
fn the_registrar_may_allocate_and_free() {
    // Freeing this one deregisters its segment, from inside `register`.
    let gift = vec![1; 20 << 20];
    let address = gift.as_ptr();
    let key = *HEAP.lookup(address).unwrap().keys();
    let record = std::ptr::from_ref(&*TABLE.lock().unwrap()[&key]);
    assert!(HEAP.lookup(record.cast()).is_none());
    let before = HEAP.stats().frees;
    *GIFTS.lock().unwrap() = Some(gift);
    let large = Vec::<u8>::with_capacity(200 << 20);
    assert!(GIFTS.lock().unwrap().is_none() && HEAP.stats().frees > before);
    drop(large);
    HEAP.trim().unwrap();
}

#[test]
fn threads_allocate_while_they_end_and_free_for_each_other() {
    static LATE: AtomicUsize = AtomicUsize::new(0);
    struct AtExit(Cell<Option<String>>);
    impl Drop for AtExit {
        fn drop(&mut self) {
            let text = self.0.take().unwrap().repeat(100);
            LATE.fetch_add(is_registered(&*text).into(), Relaxed);
            LAST.with(|_| ());
        }
    }
    /// It is first used by a destructor, so its own runs after the pool's.
    struct Last;
    impl Drop for Last {
        fn drop(&mut self) {
            LATE.fetch_add(is_registered(&*Box::new([0_u8; 300])).into(), Relaxed);
        }
    }
    thread_local! {
        static AT_EXIT: AtExit = const { AtExit(Cell::new(None)) };
        static LAST: Last = const { Last };
    }

    let (sender, receiver) = mpsc::channel();
    let spawn = |tag: u8| {
        let sender = sender.clone();
        thread::spawn(move || {
            AT_EXIT.with(|it| it.0.set(Some("late".into())));
            (1..300).for_each(|len| sender.send((tag, vec![tag; len * 13])).unwrap());
        })
    };
    let threads: Vec<_> = (0..24).map(spawn).collect();
    drop(sender);
    for (tag, bytes) in receiver {
        assert!(is_registered(&bytes[..]) && bytes == vec![tag; bytes.len()]);
    }
    threads.into_iter().for_each(|thread| thread.join().unwrap());
    assert_eq!(LATE.load(Relaxed), 48);
}

#[test]
fn start_up_may_wait_for_a_thread_that_allocates() {
    static SECOND: GlobalPool = GlobalPool::new(|tables| {
        let allocate = || unsafe { SECOND.alloc(Layout::new::<u64>()) }.expose_provenance();
        let block = std::ptr::with_exposed_provenance_mut(thread::spawn(allocate).join().unwrap());
        unsafe { SECOND.dealloc(block, Layout::new::<u64>()) };
        Pool::builder(Mmap::new()).side_tables(tables).build()
    });
    let block = unsafe { SECOND.alloc(Layout::new::<u64>()) };
    assert!(SECOND.lookup(block).is_some());
    assert_eq!(SECOND.stats().live_blocks, 1);
    unsafe { SECOND.dealloc(block, Layout::new::<u64>()) };
    assert_eq!(SECOND.stats().live_blocks, 0);
}

#[test]
fn a_pool_that_cannot_start_gives_no_memory() {
    static BROKEN: GlobalPool =
        GlobalPool::new(|_| Err(Error::new(ErrorKind::NotFound, "a test's")));
    for _ in 0..2 {
        assert!(unsafe { BROKEN.alloc(Layout::new::<u64>()) }.is_null());
    }
}

#[cfg(feature = "log")]
#[test]
fn growth_does_not_call_a_logger_that_may_be_the_caller() {
    static CALLS: AtomicUsize = AtomicUsize::new(0);
    struct Counter;
    impl log::Log for Counter {
        fn enabled(&self, _: &log::Metadata) -> bool {
            true
        }
        fn log(&self, _: &log::Record) {
            CALLS.fetch_add(1, Relaxed);
        }
        fn flush(&self) {}
    }
    log::set_logger(&Counter).unwrap();
    log::set_max_level(log::LevelFilter::Trace);
    let before = HEAP.stats().registrations;
    drop(std::hint::black_box(Vec::<u8>::with_capacity(300 << 20)));
    assert!(HEAP.stats().registrations > before);
    assert_eq!(CALLS.load(Relaxed), 0);
}
