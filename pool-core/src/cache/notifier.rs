//! How word of freed memory reaches caches, from inside a hook or an allocator.
#![allow(unsafe_code)]

use core::alloc::{GlobalAlloc, Layout};
use core::fmt;
use core::ops::Deref;
use core::ptr::{self, NonNull};

use super::entry::{EntryRef, HEAP, SHARDS, shard_index};
use super::inbox::Inbox;
use super::seq_cst;
use crate::range_index::RangeIndex;
use crate::sync::Backoff;
use crate::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use crate::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize, fence};
use crate::{Error, SideTables};

/// Counts the threads of some shards that are looking at the range index.
#[derive(Default)]
#[repr(align(64))]
struct Readers(AtomicUsize);

/// Passes on to one cache's inbox the ranges that may touch its entries.
#[derive(Default)]
#[repr(C)]
pub(super) struct Listener {
    /// Everything cached lies between these.
    low: AtomicUsize,
    high: AtomicUsize,
    index: AtomicPtr<RangeIndex<EntryRef>>,
    /// If this is not null, only heap entries count, and their ranges go to that listener's inbox.
    /// It is valid while `index` is.
    main: AtomicPtr<Listener>,
    /// Constant once the listener is in a notifier's list.
    next: Option<&'static Listener>,
    is_taken: AtomicBool,
    pins_by_address: AtomicBool,
    inbox: Inbox,
    readers: [Readers; SHARDS.div_ceil(4)],
}

impl Listener {
    #[inline]
    pub(super) fn inbox(&self) -> &Inbox {
        &self.inbox
    }

    pub(super) fn bytes(&self) -> usize {
        size_of::<Self>()
    }

    /// Called under the cache's lock, before a range enters the index.
    pub(super) fn widen(&self, start: usize, end: usize) {
        if start < self.low.load(Relaxed) {
            self.low.store(start, Relaxed);
        }
        if end > self.high.load(Relaxed) {
            self.high.store(end, Relaxed);
        }
    }

    pub(super) fn note_pin_by_address(&self) {
        if !self.pins_by_address() {
            self.pins_by_address.store(true, Relaxed);
        }
    }

    /// Whether the cache has ever had a registration that pins by address.
    pub(super) fn pins_by_address(&self) -> bool {
        self.pins_by_address.load(Relaxed)
    }

    /// Says whether the range may touch an entry.
    #[inline]
    pub(super) fn invalidate(&self, start: usize, len: usize) -> bool {
        let end = start.saturating_add(len).min(self.high.load(Relaxed));
        let start = start.max(self.low.load(Relaxed));
        start < end && self.post_if_touching(start, end)
    }

    #[allow(clippy::modulo_one, reason = "there is one counter under loom, and with no OS")]
    fn post_if_touching(&self, start: usize, end: usize) -> bool {
        let readers = &self.readers[shard_index() % self.readers.len()].0;
        readers.fetch_add(1, seq_cst::write(SeqCst));
        // SAFETY: either the subscription's drop sees this reader and waits, or this sees no index.
        let index = unsafe { self.index.load(seq_cst::read(SeqCst)).as_ref() };
        let touches = index.is_some_and(|index| {
            // SAFETY: `attach` stored it before the index, which it lives as long as.
            let main = unsafe { self.main.load(Relaxed).as_ref() };
            let touches = index.may_touch(start, end, |it| main.is_none() || it.state.has(HEAP));
            if touches {
                main.unwrap_or(self).inbox.post(start, end);
            }
            touches
        });
        readers.fetch_sub(1, Release);
        touches
    }
}

/// One cache's use of a listener, which it owns or has from a notifier.
pub(super) struct Subscription {
    listener: NonNull<Listener>,
    /// Where the listener came from, if no notifier keeps it.
    owner: Option<SideTables>,
}

// SAFETY: it gives out only `&Listener`, which is made of atomics and a constant link.
unsafe impl Send for Subscription {}
// SAFETY: `&Listener` is `Sync`, being made of atomics and a constant link.
unsafe impl Sync for Subscription {}

impl Subscription {
    pub(super) fn new(
        notifier: Option<&'static Notifier>,
        tables: SideTables,
    ) -> Result<Self, Error> {
        let mut listeners = notifier.into_iter().flat_map(Notifier::listeners);
        if let Some(spare) = listeners.find(|it| !it.is_taken.swap(true, Acquire)) {
            spare.inbox.read(|_, _| ());
            return Ok(Self { listener: spare.into(), owner: None });
        }
        let (low, is_taken) = (AtomicUsize::new(usize::MAX), AtomicBool::new(true));
        let listener = tables.place(Listener { low, is_taken, ..Listener::default() })?;
        let Some(notifier) = notifier else { return Ok(Self { listener, owner: Some(tables) }) };
        notifier.first.update(AcqRel, Acquire, |first| {
            // SAFETY: no one else can reach the new listener yet, and listed ones are never freed.
            unsafe { (*listener.as_ptr()).next = first.as_ref() };
            listener.as_ptr()
        });
        Ok(Self { listener, owner: None })
    }

    /// With `main`, it passes on to that listener what may touch heap entries.
    ///
    /// # Safety
    ///
    /// The index, its entries and `main` stay where they are until the subscription has been dropped.
    pub(super) unsafe fn attach(&self, index: &RangeIndex<EntryRef>, main: Option<&Listener>) {
        self.main.store(main.map_or(ptr::null(), ptr::from_ref).cast_mut(), Relaxed);
        self.index.store(ptr::from_ref(index).cast_mut(), Release);
    }
}

impl Deref for Subscription {
    type Target = Listener;

    #[inline]
    fn deref(&self) -> &Listener {
        // SAFETY: the subscription owns the listener, or a notifier keeps it for good.
        unsafe { self.listener.as_ref() }
    }
}

/// Waits until no one is looking at the index, and lets a notifier give the listener out again.
impl Drop for Subscription {
    fn drop(&mut self) {
        self.low.store(usize::MAX, Relaxed);
        self.high.store(0, Relaxed);
        self.pins_by_address.store(false, Relaxed);
        self.index.store(ptr::null_mut(), seq_cst::write(SeqCst));
        let mut backoff = Backoff::default();
        for readers in &self.readers {
            while readers.0.load(seq_cst::read(SeqCst)) != 0 {
                backoff.wait();
            }
        }
        self.is_taken.store(false, Release);
        if let Some(tables) = self.owner {
            // SAFETY: `new` placed it in these tables, and no notifier knows of it.
            unsafe { tables.remove(self.listener) }
        }
    }
}

/// Tells any number of caches that memory is going away. Keep one in a `static`, call it from
/// your hooks, and name it in [`CacheBuilder::notified_by`](super::CacheBuilder::notified_by).
///
/// It keeps a queue of about 9 KiB for each cache, which passes to a later cache and is never
/// freed.
#[derive(Default)]
pub struct Notifier {
    /// Listeners join the list for good, so walking it takes no lock and writes nothing.
    first: core::sync::atomic::AtomicPtr<Listener>,
    lapses: core::sync::atomic::AtomicUsize,
}

impl Notifier {
    /// A notifier that no cache listens to yet.
    pub const fn new() -> Self {
        let lapses = core::sync::atomic::AtomicUsize::new(0);
        Self { first: core::sync::atomic::AtomicPtr::new(ptr::null_mut()), lapses }
    }

    /// [`Cache::invalidate`](super::Cache::invalidate) for every cache that listens. It never
    /// allocates, blocks or calls the OS. With no cache it is one load.
    #[inline]
    pub fn invalidate(&self, ptr: *const u8, len: usize) {
        self.listeners().for_each(|listener| _ = listener.invalidate(ptr.addr(), len));
    }

    /// Invalidates a range that a monitor has just stopped watching. A miss that it had answered,
    /// and whose entry cannot be invalidated yet, sees the count move and asks it again.
    #[doc(hidden)]
    pub fn lapse(&self, ptr: *const u8, len: usize) {
        self.lapses.fetch_add(1, SeqCst);
        fence(SeqCst);
        self.invalidate(ptr, len);
    }

    /// The fence pairs with that of `lapse`: either this sees the count move, or the invalidation
    /// sees the entries that were in the index before this call.
    pub(super) fn lapses(&self) -> usize {
        fence(SeqCst);
        self.lapses.load(SeqCst)
    }

    #[inline]
    fn listeners(&self) -> impl Iterator<Item = &'static Listener> {
        // SAFETY: listed listeners are never freed.
        core::iter::successors(unsafe { self.first.load(Acquire).as_ref() }, |it| it.next)
    }
}

impl fmt::Debug for Notifier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Notifier").finish_non_exhaustive()
    }
}

/// Wraps an allocator, and tells caches of each block before it is freed or reallocated.
///
/// Hits then need no system call. Allocation costs nothing extra, and a free costs one
/// [`Notifier::invalidate`].
///
/// ```
/// use pinpool_core::cache::{Cache, NotifyingAllocator};
/// use pinpool_core::Access;
/// use std::alloc::System;
///
/// #[global_allocator]
/// static HEAP: NotifyingAllocator<System> = NotifyingAllocator::new(System);
///
/// # let nic = pinpool_core::testing::MockRegistrar::new("nic");
/// // SAFETY: only memory from the global allocator is acquired, and the process does not fork.
/// let cache = unsafe { Cache::builder(nic).notified_by(HEAP.notifier()) }.build()?;
/// let message = vec![7_u8; 1 << 20];
/// drop(cache.acquire(&message, Access::default())?);
/// drop(message);
/// assert_eq!(cache.stats().invalidations, 1);
/// # Ok::<(), pinpool_core::Error>(())
/// ```
#[derive(Debug, Default)]
pub struct NotifyingAllocator<A> {
    inner: A,
    notifier: Notifier,
}

impl<A> NotifyingAllocator<A> {
    /// Wraps `inner`, which must leave the pages of a live block where they are.
    pub const fn new(inner: A) -> Self {
        Self { inner, notifier: Notifier::new() }
    }

    /// What to pass to [`CacheBuilder::notified_by`](super::CacheBuilder::notified_by).
    pub const fn notifier(&self) -> &Notifier {
        &self.notifier
    }

    /// The allocator that it wraps.
    pub const fn inner(&self) -> &A {
        &self.inner
    }
}

// SAFETY: every call is forwarded, and notifying neither allocates nor unwinds.
unsafe impl<A: GlobalAlloc> GlobalAlloc for NotifyingAllocator<A> {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the layout's size is not zero.
        unsafe { self.inner.alloc(layout) }
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the layout's size is not zero.
        unsafe { self.inner.alloc_zeroed(layout) }
    }

    #[inline]
    unsafe fn dealloc(&self, ptr: *mut u8, layout: Layout) {
        self.notifier.invalidate(ptr, layout.size());
        // SAFETY: `inner` gave the block out with this layout.
        unsafe { self.inner.dealloc(ptr, layout) }
    }

    #[inline]
    unsafe fn realloc(&self, ptr: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // Afterwards would be too late: another thread may have been given the address by then.
        let mut is_pinned = false;
        for listener in self.notifier.listeners() {
            is_pinned |=
                listener.invalidate(ptr.addr(), layout.size()) && listener.pins_by_address();
        }
        // SAFETY: `inner` gave the block out with this layout, and `size` is valid for its alignment.
        unsafe {
            if !is_pinned {
                return self.inner.realloc(ptr, layout, size);
            }
            // Remapping the block would carry its pin to an address that no cache knows of.
            let new = self.inner.alloc(Layout::from_size_align_unchecked(size, layout.align()));
            if !new.is_null() {
                new.copy_from_nonoverlapping(ptr, size.min(layout.size()));
                self.inner.dealloc(ptr, layout);
            }
            new
        }
    }
}
