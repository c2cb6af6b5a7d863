//! The record that all of a pool's handles, caches and buffers share.
#![allow(unsafe_code)]

use core::cell::UnsafeCell;

use super::backend::Backend;
use super::places::Place;
use super::state::State;
use super::status::Status;
use crate::allowance::Membership;
use crate::heap::Heap;
use crate::pool::bucket::{Buckets, Caches, LocalBins, Owner, SlabIndex, Slabs, class_of};
use crate::pool::config::Config;
use crate::pool::fences::Fences;
use crate::pool::records::{Block, HEAP, Link, PoolId, Rec, SegmentRecord};
use crate::pool::segments::{Held, SegmentIndex, Segments, Terms, Trimming};
use crate::pool::stats::PoolStats;
use crate::pool::waiters::Waiters;
use crate::range_index::RangeIndex;
use crate::sync::atomic::Ordering::{AcqRel, Relaxed};
use crate::sync::atomic::{AtomicBool, AtomicUsize};
use crate::sync::{Exclusion, Mutex, MutexGuard};
use crate::tables::{Staged, TableBox};
use crate::{Error, ErrorKind, SideTables, SubAllocator};

/// Keeps the lock, which every slow path writes, off the lines that every look-up reads.
#[repr(align(64))]
struct Padded(Mutex<State>);

/// Fields are dropped in order, so the state goes before the indexes and the tables that it uses.
pub(in crate::pool) struct Shared {
    state: Padded,
    pub(in crate::pool) config: Config,
    pub(in crate::pool) tables: SideTables,
    segments: SegmentIndex,
    slabs: SlabIndex,
    /// The one cache of a pool for one thread.
    pub(super) local: Link<LocalBins>,
    /// Taken when the pool ends, which no handle, live block or backend call allows.
    backend: UnsafeCell<Option<Backend>>,
    /// How many mappings it has acquired.
    pub(super) growths: AtomicUsize,
    pub(super) handles: AtomicUsize,
    /// One until the pool has ended, and one for each thread's cache. The last frees this record.
    refs: AtomicUsize,
    /// It is the program's global allocator.
    pub(in crate::pool) is_global: AtomicBool,
    /// A copy for those that would rather not take the lock to find that there are none.
    has_waiters: AtomicBool,
    #[cfg(all(feature = "std", not(loom)))]
    pub(super) built: std::time::Instant,
    pub(super) membership: Membership,
    id: PoolId,
    _place: Place,
    /// The side tables, as the state sees them.
    staged: Staged,
}

impl Shared {
    /// A pool with one handle.
    pub(in crate::pool) fn create(
        config: Config,
        tables: SideTables,
        backend: Backend,
        custom: Option<TableBox<dyn SubAllocator>>,
        lock: Option<TableBox<dyn crate::Lock>>,
    ) -> Result<Rec<Self>, Error> {
        let staged = Staged::new(tables)?;
        // SAFETY: only the state and the indexes use them, and both are dropped first.
        let own = unsafe { staged.tables() };
        let (heap, classes) = (Heap::new(own, custom)?, Buckets::classes(own, &config)?);
        let ((segments, segment_writer), (slabs, slab_writer)) =
            (RangeIndex::new(own), RangeIndex::new(own));
        let exclusion = match lock {
            _ if config.is_local => Exclusion::OneThread(Default::default()),
            Some(lock) => Exclusion::Custom(lock),
            None => Exclusion::Spin,
        };
        staged.close();
        let place = Place::take();
        // Dropped as one if the record cannot be made, and `staged` last.
        let parts = (heap, classes, segments, slabs, staged);
        Rec::new(tables, |this: Rec<Self>| {
            let (heap, classes, segments, slabs, staged) = { parts };
            // SAFETY: `this` is a pool's record, whose fields last as long as the state in it.
            let (id, segment_index, slab_index) = unsafe {
                let field = |offset| this.ptr().byte_add(offset);
                let segment_index = field(core::mem::offset_of!(Self, segments)).cast();
                let slab_index = field(core::mem::offset_of!(Self, slabs)).cast();
                (
                    PoolId::new(this, place.index()),
                    Rec::from_ptr(segment_index),
                    Rec::from_ptr(slab_index),
                )
            };
            let state = State {
                status: Status::default(),
                segments: Segments::new((id, own), (segment_index, segment_writer), heap, &config),
                buckets: Buckets::new(
                    classes,
                    Slabs::new(own, slab_index, slab_writer),
                    config.bin_budget,
                ),
                caches: Caches::new(id.tag(), config.cache_ration),
                fences: Fences::new(own),
                waiters: Waiters::new(own),
                held: Held::new(own, config.limit),
                trimming: Trimming::default(),
            };
            Self {
                // SAFETY: a pool for one thread is not `Send`, nor is anything that it hands out.
                state: Padded(unsafe { Mutex::with(exclusion, state) }),
                config,
                tables,
                segments,
                slabs,
                local: Link::new(None),
                backend: UnsafeCell::new(Some(backend)),
                growths: AtomicUsize::new(0),
                handles: AtomicUsize::new(1),
                refs: AtomicUsize::new(1),
                is_global: AtomicBool::new(false),
                has_waiters: AtomicBool::new(false),
                #[cfg(all(feature = "std", not(loom)))]
                built: std::time::Instant::now(),
                membership: Membership::default(),
                id,
                _place: place,
                staged,
            }
        })
    }

    #[inline(always)]
    pub(in crate::pool) fn of(id: PoolId) -> Rec<Self> {
        // SAFETY: only `create` makes an id, and only the pool's own records keep it.
        unsafe { Rec::from_ptr(id.ptr().cast()) }
    }

    pub(in crate::pool) fn id(&self) -> PoolId {
        self.id
    }

    #[inline(always)]
    pub(in crate::pool) fn tag(&self) -> usize {
        self.id.tag()
    }

    #[inline(always)]
    pub(super) fn lock(&self) -> MutexGuard<'_, State> {
        self.state.0.lock()
    }

    /// Runs `work` under the lock, where it may grow the state's tables. It is run again after each
    /// such growth, so it must leave nothing half done when it fails.
    pub(super) fn with_tables<T>(
        &self,
        mut work: impl FnMut(&mut State) -> Result<T, Error>,
    ) -> Result<T, Error> {
        self.staged.run(|| self.lock(), |state| work(state))
    }

    /// A block from the heap of a [bare](Config::is_bare) pool, in the usual case.
    #[inline(always)]
    pub(in crate::pool) fn take_bare(&self, size: usize, align: usize) -> Option<Block> {
        // SAFETY: a bare pool is one thread's, and runs no foreign code while it holds its state.
        let state = self.config.is_bare.then(|| unsafe { self.state.0.unlocked() })?;
        state.take_plain(HEAP, size, align, None)
    }

    /// Frees a block of a [bare](Config::is_bare) pool in the usual case, or else hands it back.
    #[inline(always)]
    pub(in crate::pool) fn put_bare(&self, block: Block) -> Result<(), Block> {
        if !self.config.is_bare {
            return Err(block);
        }
        // SAFETY: a bare pool is one thread's, and runs no foreign code while it holds its state.
        unsafe { self.state.0.unlocked() }.put_plain(block)
    }

    /// The caller has a handle or a live block, or is counted as a backend call.
    #[inline]
    pub(in crate::pool) fn backend(&self) -> &Backend {
        // SAFETY: any of those keeps the pool from ending, and only that writes the cell.
        unsafe { (*self.backend.get()).as_ref() }.expect("the pool has not ended")
    }

    /// # Safety
    ///
    /// The calling thread has ended the pool, so no other can reach the backend.
    pub(super) unsafe fn take_backend(&self) -> Option<Backend> {
        // SAFETY: with no handle, live block or backend call, nothing borrows it.
        unsafe { (*self.backend.get()).take() }
    }

    pub(super) fn add_ref(&self) {
        self.refs.fetch_add(1, Relaxed);
    }

    /// # Safety
    ///
    /// The caller gives up a reference that it has, and does not use the pool again.
    pub(super) unsafe fn release_ref(this: Rec<Self>) {
        if this.refs.fetch_sub(1, AcqRel) == 1 {
            // SAFETY: the pool has ended, and no thread has a cache for it.
            unsafe { this.free(this.tables) }
        }
    }

    #[inline]
    pub(in crate::pool) fn class_for(&self, size: usize, align: usize) -> usize {
        if self.config.has_classes { class_of(size, align) } else { HEAP }
    }

    #[inline(always)]
    pub(in crate::pool) fn local_cache(&self) -> Option<Rec<LocalBins>> {
        self.local.get()
    }

    /// The owner of the caches that the calling thread may empty, apart from those of handles.
    pub(in crate::pool) fn this_thread(&self) -> Option<Owner> {
        if self.config.is_local { Some(0) } else { crate::thread::id() }.map(Owner::Thread)
    }

    /// The segment that holds `addr`, pinned. It takes no lock.
    #[inline]
    pub(in crate::pool) fn pin(&self, addr: usize) -> Option<Rec<SegmentRecord>> {
        self.segments.find(addr, |segment| segment.pin(addr).then_some(segment))
    }

    /// The segment that holds `addr`, which is in use throughout the call. Nothing can release or
    /// acquire such an address meanwhile, so this needs no pin.
    #[inline]
    pub(in crate::pool) fn segment_in_use(&self, addr: usize) -> Option<Rec<SegmentRecord>> {
        self.segments.find(addr, |segment| segment.surely_holds(addr).then_some(segment))
    }

    /// The raw block at `ptr`, if it lies in a slab. It takes no lock.
    #[inline]
    pub(in crate::pool) fn untrack_raw_in_slab(
        &self,
        ptr: core::ptr::NonNull<u8>,
    ) -> Option<Block> {
        self.slabs.find(ptr.addr().get(), |slab| Block::untrack_raw(slab, ptr))
    }

    /// The size of the raw block at `ptr`, if it lies in a slab. It takes no lock.
    pub(super) fn raw_size_in_slab(&self, ptr: core::ptr::NonNull<u8>) -> Option<usize> {
        self.slabs.find(ptr.addr().get(), |slab| slab.raw_size(ptr))
    }

    /// Relaxed will do: whoever must not miss a waiter has held the lock since that one joined.
    #[inline]
    pub(super) fn has_waiters(&self) -> bool {
        self.has_waiters.load(Relaxed)
    }

    /// After a waiter has joined or left.
    pub(super) fn count_waiters(&self, state: &mut State) {
        state.status.set_has_waiters(state.waiters.len() > 0);
        self.has_waiters.store(state.waiters.len() > 0, Relaxed);
    }

    pub(super) fn terms(&self) -> Terms {
        self.backend().terms()
    }

    /// Lets the other users of its backends ask it to make way. The caller has a handle, and its
    /// thread is one that the registrar has accepted.
    pub(super) fn join_neighbours(&self, terms: &Terms) {
        let allowances = terms.limits.allowances.and(terms.source_allowances);
        if !allowances.is_empty() {
            let any_thread = terms.limits.any_thread && !self.config.is_local;
            // SAFETY: the record does not move, and the pool leaves before it loses its last handle.
            // Any thread may call a pool that is not for one thread.
            unsafe { self.membership.join(self, allowances, any_thread) }
        }
    }

    /// Fails if the pool can never hold `bytes`, with `kind` where a backend is the cause.
    pub(in crate::pool) fn admit(&self, bytes: usize, kind: ErrorKind) -> Result<(), Error> {
        self.config.admit(bytes)?;
        self.terms().admit(bytes, kind)
    }

    pub(in crate::pool) fn stats(&self) -> PoolStats {
        let mut stats = self.lock().stats(self.config.ceiling);
        stats.side_table_bytes += size_of::<Self>();
        stats.largest_available_bytes =
            stats.largest_available_bytes.min(self.config.largest_block);
        stats
    }

    pub(in crate::pool) fn check(&self) {
        self.lock().check();
    }
}
