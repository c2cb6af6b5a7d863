//! A pool as the program's global allocator.
#![allow(unsafe_code)]

use core::alloc::{GlobalAlloc, Layout};
use core::fmt;
use core::ptr::{NonNull, null_mut};
use core::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::alloc::System;
use std::io::Write;
use std::sync::OnceLock;

use super::raw;
use crate::thread::{in_global_alloc, set_in_global_alloc};
use crate::{Error, ErrorKind, Pool, PoolStats, SegmentRef, SideTables};

/// Runs `work`, and sends whatever it allocates to the system allocator. A panic aborts, since
/// nothing may unwind out of a global allocator.
#[inline(always)]
fn inside<T>(work: impl FnOnce() -> T) -> T {
    struct Abort;
    impl Drop for Abort {
        fn drop(&mut self) {
            std::process::abort()
        }
    }
    let (was_inside, abort) = (set_in_global_alloc(true), Abort);
    let result = work();
    core::mem::forget(abort);
    set_in_global_alloc(was_inside);
    result
}

/// A pool for `#[global_allocator]`, so that every `Vec`, `Box` and `String` has keys.
///
/// The pool is built on the program's first allocation, which may come before `main`. Two kinds of
/// allocation go to the system allocator instead, and have no keys: those that the source and the
/// registrar make while they are being called, and those of other threads while the pool is being
/// built and its first segment registered. After that, the source and the registrar must not wait
/// for another thread that allocates, nor for a lock that is held around an allocation.
///
/// If the pool cannot be built, the reason is written to standard error and every allocation fails.
/// If its source or its registrar panics, the program aborts.
///
/// ```
/// use pinpool_core::testing::MockSource;
/// use pinpool_core::{GlobalPool, Pool, registrar::FnRegistrar};
///
/// #[global_allocator]
/// static HEAP: GlobalPool<u32> = GlobalPool::new(|tables| {
///     let nic = FnRegistrar::new("nic", |_, _| Ok(0x5eed), |_, _| Ok(()));
///     Pool::builder(MockSource::new()).register(nic).side_tables(tables).build()
/// });
///
/// fn main() {
///     let text = String::from("registered");
///     assert_eq!(*HEAP.lookup(text.as_ptr()).unwrap().keys(), 0x5eed);
/// }
/// ```
pub struct GlobalPool<K = ()> {
    pool: OnceLock<Option<Pool<K>>>,
    is_started: AtomicBool,
    build: fn(SideTables) -> Result<Pool<K>, Error>,
}

impl<K> GlobalPool<K> {
    /// An allocator over the pool that `build` makes. Give that pool the side tables which `build`
    /// is passed: they come from the system allocator, and so do not lead back here.
    pub const fn new(build: fn(SideTables) -> Result<Pool<K>, Error>) -> Self {
        Self { pool: OnceLock::new(), is_started: AtomicBool::new(false), build }
    }

    /// As [`Pool::lookup`].
    #[inline]
    pub fn lookup(&self, ptr: *const u8) -> Option<SegmentRef<'_, K>> {
        self.pool()?.lookup(ptr)
    }

    /// As [`Pool::stats`]. All are zero before the first allocation.
    pub fn stats(&self) -> PoolStats {
        self.pool().map(Pool::stats).unwrap_or_default()
    }

    /// As [`Pool::trim`].
    pub fn trim(&self) -> Result<usize, Error> {
        inside(|| self.pool().map_or(Ok(0), Pool::trim))
    }

    #[inline]
    fn pool(&self) -> Option<&Pool<K>> {
        self.pool.get()?.as_ref()
    }

    /// Allocates where there is no pool yet, or where it may not be entered.
    #[cold]
    fn alloc_aside(&self, layout: Layout) -> *mut u8 {
        // Waiting for the thread that builds could deadlock: a driver's start-up may join a thread.
        if !in_global_alloc() && !self.is_started.swap(true, Relaxed) {
            inside(|| self.pool.get_or_init(|| self.start()));
        }
        match self.pool.get().filter(|_| !in_global_alloc()) {
            Some(Some(pool)) => inside(|| or_null(raw::alloc(pool, layout))),
            Some(None) => null_mut(),
            // SAFETY: `GlobalAlloc`'s callers never ask for zero bytes.
            None => unsafe { System.alloc(layout) },
        }
    }

    fn start(&self) -> Option<Pool<K>> {
        let pool = (self.build)(SideTables::new(&System)).inspect(Pool::mark_global);
        // Drivers often put their own start-up off until the first registration.
        let pool = pool.and_then(|pool| pool.alloc(1).map(|_| pool));
        let report = |error: &Error| {
            let _ = writeln!(std::io::stderr(), "pinpool: the global pool cannot start: {error}");
        };
        pool.inspect_err(report).ok()
    }
}

#[inline]
fn or_null(ptr: Option<NonNull<u8>>) -> *mut u8 {
    ptr.map_or(null_mut(), NonNull::as_ptr)
}

// SAFETY: each block comes from the pool or from the system, and goes back to where it came from:
// the pool knows every address of its segments for as long as a block in them is live.
unsafe impl<K> GlobalAlloc for GlobalPool<K> {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        match self.pool().filter(|_| !in_global_alloc()) {
            Some(pool) => inside(|| or_null(raw::alloc(pool, layout))),
            None => self.alloc_aside(layout),
        }
    }

    #[inline]
    unsafe fn dealloc(&self, ptr: *mut u8, layout: Layout) {
        // `free_raw` takes the lock to say that a pointer is foreign, and a thread that is inside
        // may hold it.
        let pool = self.pool().filter(|pool| !in_global_alloc() || pool.lookup(ptr).is_some());
        let is_foreign = |pool: &Pool<K>| {
            // SAFETY: the caller owns the block.
            let freed = inside(|| unsafe { pool.free_raw(ptr) });
            freed.is_err_and(|error| error.kind() == ErrorKind::UnknownPointer)
        };
        if pool.is_none_or(is_foreign) {
            // SAFETY: the block is not the pool's, so it is the system's.
            unsafe { System.dealloc(ptr, layout) }
        }
    }

    unsafe fn realloc(&self, ptr: *mut u8, old: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller owns the block, and promises that `size` makes a valid layout.
        unsafe {
            let new = Layout::from_size_align_unchecked(size, old.align());
            let may_stay = old.size() > raw::COPY_UP_TO && !in_global_alloc();
            if let Some(pool) = self.pool().filter(|pool| may_stay && pool.lookup(ptr).is_some()) {
                return inside(|| {
                    or_null(raw::resize(pool, NonNull::new_unchecked(ptr), old, new))
                });
            }
            let moved = self.alloc(new);
            if !moved.is_null() {
                moved.copy_from_nonoverlapping(ptr, old.size().min(size));
                self.dealloc(ptr, old);
            }
            moved
        }
    }
}

impl<K> fmt::Debug for GlobalPool<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("GlobalPool").field(&self.pool()).finish()
    }
}
