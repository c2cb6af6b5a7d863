//! The pool's lock-free protocols under loom: pins, raw pointers, keys, caches, waiters and the end.
#![allow(unsafe_code)]

use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::task::{Context, Wake};

use loom::cell::UnsafeCell;
use loom::thread;

use super::bucket::{Hint, Owner};
use super::local::fast_path;
use crate::registrar::{FnRegistrar, RegistrarList};
use crate::source::FnSource;
use crate::{Device, Pool, Segment};

/// A key that loom watches: deregistration writes it, so a read that is not ordered before fails.
struct Key(UnsafeCell<bool>);

// SAFETY: loom reports any unsynchronised access.
unsafe impl Send for Key {}
// SAFETY: loom reports any unsynchronised access.
unsafe impl Sync for Key {}

impl Key {
    fn is_live(&self) -> bool {
        // SAFETY: loom checks the access.
        self.0.with(|live| unsafe { *live })
    }
}

struct Anywhere<T>(T);

// SAFETY: each test uses its records as the pool itself may.
unsafe impl<T> Send for Anywhere<T> {}

/// A pool, and the count of its deregistrations.
fn pool() -> (Pool<Key, Device>, Arc<AtomicUsize>) {
    let count = Arc::new(AtomicUsize::new(0));
    let counted = count.clone();
    let deregister = move |_: &_, key: &Key| {
        // SAFETY: loom checks the access.
        key.0.with_mut(|live| unsafe { *live = false });
        counted.fetch_add(1, Relaxed);
        Ok(())
    };
    let registrar = FnRegistrar::new("loom", |_, _| Ok(Key(UnsafeCell::new(true))), deregister);
    let builder = Pool::builder(source()).register(registrar).thread_cache_size(1024);
    (builder.build().unwrap(), count)
}

pub(crate) fn source() -> impl crate::Source<Memory = Device> {
    // Loom replays executions, so each must see the same addresses.
    let next = AtomicUsize::new(1 << 24);
    let acquire = move |len, _| {
        let addr = core::num::NonZero::new(next.fetch_add(len, Relaxed)).unwrap();
        Ok(Segment::new(core::ptr::NonNull::without_provenance(addr), len))
    };
    // SAFETY: device memory is never touched, and no address is given twice.
    unsafe { FnSource::new(acquire, |_| Ok(())) }.with_memory::<Device>()
}

/// Runs `test` on a thread with more stack than loom's first one has.
pub(crate) fn model(test: fn()) {
    let mut builder = loom::model::Builder::new();
    (builder.preemption_bound, builder.max_branches) = (Some(2), 100_000);
    builder.check(move || spawn(test).join().unwrap());
}

pub(crate) fn spawn<T: Send + 'static>(
    run: impl FnOnce() -> T + Send + 'static,
) -> thread::JoinHandle<T> {
    thread::Builder::new().stack_size(1 << 17).spawn(run).unwrap()
}

#[test]
fn a_look_up_that_races_a_trim_gets_a_live_key_or_none() {
    model(|| {
        let (pool, deregistered) = pool();
        let addr = pool.alloc(2 << 20).unwrap().as_ptr().addr();
        let reader = pool.clone();
        let reader = spawn(move || {
            let found = reader.lookup(core::ptr::without_provenance(addr));
            assert!(found.is_none_or(|found| found.keys().is_live()));
        });
        pool.trim().unwrap();
        // Reuses the record, if the trim took it.
        drop(pool.alloc(2 << 20).unwrap());
        reader.join().unwrap();
        pool.trim().unwrap();
        assert_eq!(deregistered.load(Relaxed) as u64, pool.stats().registrations);
    });
}

#[test]
fn the_last_of_a_handle_and_two_buffers_ends_the_pool_once() {
    model(|| {
        let (pool, deregistered) = pool();
        let buffers = [64, 64].map(|size| pool.alloc(size).unwrap());
        let freers = buffers.map(|buffer| spawn(move || assert!(buffer.keys().is_live())));
        drop(pool);
        freers.into_iter().for_each(|freer| freer.join().unwrap());
        assert_eq!(deregistered.load(Relaxed), 1);
    });
}

/// A cache with no handle is what `std` keeps for a thread.
#[test]
fn a_free_into_a_cache_that_races_the_last_handle_comes_before_the_end() {
    model(|| {
        let (pool, deregistered) = pool();
        let buffer = pool.alloc(16).unwrap();
        let cache = Anywhere(pool.shared.new_cache(Owner::Handle).unwrap());
        let freer = spawn(move || {
            assert!(buffer.keys().is_live());
            fast_path::free_through::<Device>(*cache.0, buffer.into_freed());
            cache
        });
        drop(pool);
        drop(freer.join().unwrap());
        assert_eq!(deregistered.load(Relaxed), 1);
    });
}

#[test]
fn a_stale_pointer_never_claims_a_block_of_its_slab_records_next_use() {
    model(|| {
        let (pool, _) = pool();
        let keep = pool.alloc(48).unwrap();
        let first = pool.alloc(16).unwrap();
        // The second block of a slab of 16 B blocks, and interior once they are 32 B.
        let stale = first.as_ptr().addr() + 16;
        let intruder = pool.clone();
        let intruder = spawn(move || {
            // SAFETY: no raw block ever starts at this address.
            unsafe { intruder.from_raw(core::ptr::without_provenance_mut(stale)) }.is_err()
        });
        drop(first);
        pool.trim().unwrap();
        let raw = [32, 32].map(|size| pool.alloc(size).unwrap().into_raw());
        assert!(intruder.join().unwrap());
        // SAFETY: both are ours.
        raw.into_iter().for_each(|ptr| unsafe { pool.free_raw(ptr.as_ptr()) }.unwrap());
        drop(keep);
    });
}

#[test]
fn a_stale_hint_never_claims_a_block_of_its_slab_records_next_use() {
    model(|| {
        let (pool, _) = pool();
        let keep = pool.alloc(48).unwrap();
        let block = pool.alloc(16).unwrap().into_freed();
        let entry = block.entry().unwrap();
        let stale = Anywhere((Hint::track_raw(entry, block).unwrap(), entry.ptr));
        // SAFETY: it is ours.
        unsafe { pool.free_raw(entry.ptr.as_ptr()) }.unwrap();
        let intruder = spawn(move || {
            let (hint, ptr) = { stale }.0;
            hint.untrack_raw(ptr, |_| true).is_none()
        });
        pool.trim().unwrap();
        let next = pool.alloc(32).unwrap();
        assert!(next.block.header() == entry.slab.header_rec(), "the record is not reused");
        let raw = next.into_raw();
        assert!(intruder.join().unwrap());
        // SAFETY: it is ours.
        unsafe { pool.free_raw(raw.as_ptr()) }.unwrap();
        drop(keep);
    });
}

#[test]
fn an_address_in_use_elsewhere_is_never_found_in_a_mix_of_two_ranges() {
    model(|| {
        let (pool, _) = pool();
        let old = pool.alloc(4 << 20).unwrap().as_ptr().addr();
        // Outside both segments, but inside the new one's start with the old one's length.
        let foreign = old + (4 << 20) + (3 << 20);
        let record = pool.shared.segment_in_use(old).unwrap();
        let reader = Anywhere(record);
        let reader = spawn(move || !{ reader }.0.surely_holds(foreign));
        pool.trim().unwrap();
        let _new = pool.alloc(2 << 20).unwrap();
        assert!(reader.join().unwrap());
    });
}

#[test]
fn keys_that_a_list_gains_are_made_once_and_seen_whole() {
    model(|| {
        let (list, made) = (RegistrarList::lazy(), Arc::new(AtomicUsize::new(0)));
        let counted = made.clone();
        let register = move |_: &_, _| {
            counted.fetch_add(1, Relaxed);
            Ok(Key(UnsafeCell::new(true)))
        };
        list.push("loom", FnRegistrar::new("loom", register, |_, _| Ok(()))).unwrap();
        let pool = Pool::builder(source()).register(list).sub_allocator("basic").build().unwrap();
        let buffer = Arc::new(pool.alloc(16).unwrap());
        let theirs = buffer.clone();
        let other =
            spawn(move || assert!(theirs.try_keys().unwrap().first::<Key>().unwrap().is_live()));
        assert!(buffer.keys().first::<Key>().is_none_or(Key::is_live));
        assert!(buffer.try_keys().unwrap().first::<Key>().unwrap().is_live());
        other.join().unwrap();
        assert_eq!(made.load(Relaxed), 1);
    });
}

#[test]
fn a_block_goes_to_its_caches_owner_or_to_a_thread_that_takes_it_back_and_never_to_both() {
    model(|| {
        let pool = Pool::builder(source()).limit(2048).thread_cache_size(1024).build().unwrap();
        let mut cache = pool.thread_cache().unwrap();
        let first = cache.alloc(16).unwrap();
        cache.free(first);
        let owner = spawn(move || (cache.alloc(16).ok(), cache));
        // The whole limit, which is one slab.
        let all = pool.alloc(2048).ok();
        let (small, cache) = owner.join().unwrap();
        assert!(small.is_some() != all.is_some());
        drop((small, all, cache));
        pool.check_invariants();
        assert_eq!((pool.stats().live_blocks, pool.trim()), (0, Ok(2048)));
    });
}

struct Woken(loom::sync::atomic::AtomicBool);

impl Wake for Woken {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Relaxed);
    }
}

/// Polls once, and gives what says whether the future has been woken since.
fn poll_once<T>(future: Pin<&mut impl Future<Output = T>>) -> (bool, Arc<Woken>) {
    let woken = Arc::new(Woken(false.into()));
    (future.poll(&mut Context::from_waker(&woken.clone().into())).is_ready(), woken)
}

#[test]
fn a_free_into_a_cache_is_seen_by_a_request_that_begins_to_wait_or_else_wakes_it() {
    model(|| {
        let pool = Pool::builder(source()).limit(2048).thread_cache_size(1024).build().unwrap();
        let mut cache = pool.thread_cache().unwrap();
        let small = cache.alloc(16).unwrap();
        let freer = spawn(move || {
            cache.free(small);
            cache
        });
        let mut all = pin!(pool.alloc_async(2048, 16));
        let (is_ready, woken) = poll_once(all.as_mut());
        // The cache's owner does nothing more, as if it were blocked.
        let _cache = freer.join().unwrap();
        assert!(is_ready || woken.0.load(Relaxed) && poll_once(all).0);
    });
}

#[test]
fn a_request_that_is_dropped_passes_its_wake_up_on() {
    model(|| {
        let pool = Pool::builder(source()).limit(64).sub_allocator("basic").build().unwrap();
        let held = pool.alloc(64).unwrap();
        let mut first = std::boxed::Box::pin(pool.alloc_async(64, 16));
        let mut second = pin!(pool.alloc_async(64, 16));
        assert!(!poll_once(first.as_mut()).0);
        let (is_ready, woken) = poll_once(second.as_mut());
        let freer = spawn(move || drop(held));
        drop(first);
        let (is_served, woken) =
            if woken.0.load(Relaxed) { poll_once(second.as_mut()) } else { (false, woken) };
        freer.join().unwrap();
        assert!(!is_ready && (is_served || woken.0.load(Relaxed) && poll_once(second).0));
    });
}

/// The key stands for the block's bytes: its deregistration follows the free, which ends the pool.
#[test]
fn what_each_part_of_a_buffer_did_comes_before_the_free_of_its_block() {
    model(|| {
        let (pool, deregistered) = pool();
        let mut back = pool.alloc(64).unwrap().into_part().unwrap();
        drop(pool);
        let front = back.split_to(32).unwrap().into_frozen();
        let other = spawn(move || assert!(front.clone().keys().is_live()));
        assert!(back.keys().is_live());
        drop(back);
        other.join().unwrap();
        assert_eq!(deregistered.load(Relaxed), 1);
    });
}

#[test]
fn a_removed_member_is_deregistered_once_and_before_its_remover_returns() {
    use crate::{Access, Registrar};
    model(|| {
        let (list, live) = (RegistrarList::new(), Arc::new(AtomicUsize::new(0)));
        let (up, down) = (live.clone(), live.clone());
        let register = move |_: &_, _| Ok(up.fetch_add(1, Relaxed));
        let deregister = move |_: &_, _: &usize| {
            thread::yield_now();
            assert_eq!(down.fetch_sub(1, Relaxed), 1);
            Ok(())
        };
        list.push("loom", FnRegistrar::new("loom", register, deregister)).unwrap();
        let theirs = list.clone();
        // SAFETY: there is no device, and the key is this list's for the range.
        let owner = spawn(move || unsafe {
            let range = Segment::new(core::ptr::NonNull::dangling(), 4096);
            let keys = theirs.register(&range, Access::LOCAL_WRITE).unwrap();
            theirs.deregister(&range, &keys).unwrap();
        });
        // SAFETY: there is no device.
        unsafe { list.remove("loom").unwrap().deregister() }.unwrap();
        assert_eq!(live.load(Relaxed), 0);
        owner.join().unwrap();
        assert_eq!(live.load(Relaxed), 0);
    });
}
