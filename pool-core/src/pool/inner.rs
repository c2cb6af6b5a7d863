//! What all of a pool's handles, caches and buffers share.

use core::cell::UnsafeCell;
use core::ops::Deref;

use super::backend::Backend;
use super::bucket::{CLASSES, Cache, Class, Slab};
use super::fences::FenceRecord;
use super::record::{Link, List, Rec};
use super::segments::{Mapping, SegmentRecord};
use crate::heap::Heap;
use crate::lifecycle::Phase;
use crate::range_index::{IndexWriter, RangeIndex};
use crate::sync::atomic::AtomicUsize;
use crate::sync::{Exclusion, Mutex};
use crate::tables::TableVec;
use crate::{Access, Error, Fallbacks, SideTables};

/// A builder's settings, with the defaults filled in.
pub(super) struct Config {
    pub(super) access: Access,
    pub(super) limit: usize,
    /// `None` lets segments grow with the pool.
    pub(super) segment_size: Option<usize>,
    pub(super) huge_size: usize,
    pub(super) idle_limit: usize,
    pub(super) bin_budget: usize,
    pub(super) has_classes: bool,
    pub(super) is_local: bool,
    pub(super) is_host: bool,
    pub(super) sub_allocator: &'static str,
}

/// Keeps the lock, which every slow path writes, off the lines that every look-up reads.
#[repr(align(64))]
pub(super) struct Padded<T>(T);

impl<T> Deref for Padded<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.0
    }
}

pub(super) struct Inner {
    pub(super) config: Config,
    pub(super) tables: SideTables,
    pub(super) segments: RangeIndex<Rec<super::segments::SegmentRecord>>,
    pub(super) slabs: RangeIndex<Rec<Slab>>,
    /// The one cache of a pool for one thread.
    pub(super) local: Link<Cache>,
    /// Taken when the pool ends, which no handle, live block or errand allows.
    pub(super) backend: UnsafeCell<Option<Backend>>,
    /// How many mappings it has acquired.
    pub(super) growths: AtomicUsize,
    pub(super) handles: AtomicUsize,
    /// One until the pool has ended, and one for each thread's cache. The last frees this record.
    pub(super) refs: AtomicUsize,
    pub(super) state: Padded<Mutex<State>>,
}

/// What the pool's lock guards. What every slow path writes comes first, on the lock's own line.
///
/// Its three counters are not neighbours. The compiler would update those with one wide load, which
/// stalls behind the narrow store of the call before.
#[repr(C)]
pub(super) struct State {
    /// Blocks that are live or in a thread's cache.
    pub(super) out: usize,
    pub(super) pool: Rec<Inner>,
    /// Those that no cache has counted.
    pub(super) allocations: u64,
    pub(super) phase: Phase,
    /// Orphaned or terminated, so memory goes back as soon as it is idle.
    pub(super) is_ending: bool,
    pub(super) is_orphaned: bool,
    pub(super) has_ended: bool,
    /// A mapping may be due for release.
    pub(super) has_due: bool,
    /// A thread that only frees would like a cache, and may not allocate one itself.
    pub(super) wants_spare: bool,
    /// The bytes that no cache has counted. It wraps, as their counts do.
    pub(super) requested: usize,
    pub(super) heap: Heap,

    pub(super) classes: TableVec<Class>,
    pub(super) slab_writer: IndexWriter,
    pub(super) unused_slabs: List<Slab>,
    pub(super) newest_slab: Option<Rec<Slab>>,
    pub(super) slab_records: usize,
    pub(super) caches: List<Cache>,
    pub(super) spare_cache: Option<Rec<Cache>>,
    pub(super) reserves: usize,

    pub(super) segment_writer: IndexWriter,
    /// Every segment record, by its id.
    pub(super) records: TableVec<Rec<SegmentRecord>>,
    pub(super) unused_records: List<SegmentRecord>,
    pub(super) mappings: List<Mapping>,
    /// Mappings that could not be deregistered or released, to be tried again.
    pub(super) withheld: List<Mapping>,
    /// Mappings that failed to register, from a source that takes nothing back.
    pub(super) unregistered: List<Mapping>,
    /// Threads that are in a source, a registrar or a fence, and will take the lock again.
    pub(super) errands: usize,

    pub(super) fences: List<FenceRecord>,
    pub(super) fence_count: usize,
    /// With this many fences, the next allocation that takes the lock polls them.
    pub(super) poll_at: usize,
    /// The threads that have taken fences away to poll, and how often that has fallen to none.
    pub(super) pollers: usize,
    pub(super) poll_lulls: usize,

    pub(super) held: usize,
    /// Bytes that are being acquired, which count against the limit already.
    pub(super) promised: usize,
    pub(super) peak: usize,
    pub(super) idle: usize,
    /// Up to this many idle bytes, an allocation need not think about trimming.
    pub(super) tolerated_idle: usize,
    pub(super) registered: usize,
    pub(super) segment_count: usize,
    /// Also the generation of the newest keys.
    pub(super) registrations: u64,
    pub(super) deregistrations: u64,
    pub(super) fallbacks: Fallbacks,
}

// SAFETY: the records that it points to are the pool's own, and hold only `Send` values.
unsafe impl Send for State {}

impl Inner {
    pub(super) fn create(
        config: Config,
        tables: SideTables,
        backend: Backend,
        heap: Heap,
        exclusion: Exclusion,
    ) -> Result<Rec<Self>, Error> {
        let count = if config.has_classes { CLASSES } else { 0 };
        let classes = TableVec::from_fn(tables, count, |class| Class::new(tables, class))?;
        let ((segments, segment_writer), (slabs, slab_writer)) =
            (RangeIndex::new(tables), RangeIndex::new(tables));
        let ptr = tables.allocate(core::alloc::Layout::new::<Self>())?.cast::<Self>();
        // SAFETY: the record is written below, before anything follows the pointer.
        let pool = unsafe { Rec::from_ptr(ptr) };
        let state = State {
            pool,
            out: 0,
            allocations: 0,
            requested: 0,
            phase: Phase::Running,
            is_ending: false,
            is_orphaned: false,
            has_ended: false,
            has_due: false,
            wants_spare: false,
            heap,
            classes,
            slab_writer,
            unused_slabs: List::default(),
            newest_slab: None,
            slab_records: 0,
            caches: List::default(),
            spare_cache: None,
            reserves: 0,
            segment_writer,
            records: TableVec::new(tables),
            unused_records: List::default(),
            mappings: List::default(),
            withheld: List::default(),
            unregistered: List::default(),
            errands: 0,
            fences: List::default(),
            fence_count: 0,
            poll_at: super::fences::poll_at(0),
            pollers: 0,
            poll_lulls: 0,
            held: 0,
            promised: 0,
            peak: 0,
            idle: 0,
            tolerated_idle: config.idle_limit,
            registered: 0,
            segment_count: 0,
            registrations: 0,
            deregistrations: 0,
            fallbacks: Fallbacks::empty(),
        };
        // SAFETY: the memory is fresh. A pool with no lock is not `Send`, and the only foreign code
        // that runs under its guard is a sub-allocator or side tables, which must not call it.
        unsafe {
            ptr.write(Self {
                config,
                tables,
                segments,
                slabs,
                local: Link::new(None),
                backend: UnsafeCell::new(Some(backend)),
                growths: AtomicUsize::new(0),
                handles: AtomicUsize::new(1),
                refs: AtomicUsize::new(1),
                state: Padded(Mutex::with(exclusion, state)),
            });
        }
        Ok(pool)
    }

    /// What open gates and open caches hold. No other pool has it while any of those exists.
    #[inline]
    pub(super) fn key(&self) -> usize {
        core::ptr::from_ref(self).addr()
    }

    /// The caller has a handle, a live block or an errand.
    #[inline]
    pub(super) fn backend(&self) -> &Backend {
        // SAFETY: any of those keeps the pool from ending, and only that writes the cell.
        unsafe { (*self.backend.get()).as_ref().unwrap_unchecked() }
    }
}

impl Drop for State {
    fn drop(&mut self) {
        let tables = self.records.tables();
        // SAFETY: the pool's record is being freed, so nothing can reach these.
        unsafe {
            self.all_slabs().for_each(|slab| slab.free(tables));
            self.records.iter().for_each(|record| record.free(tables));
        }
    }
}
