//! The records of a mapping and of its segments, and the header that slabs share with segments.
//!
//! A mapping is one segment, unless it is larger than the registrar can take.

use core::cell::Cell;
use core::ptr::NonNull;
use core::time::Duration;

use super::keys::Keys;
use super::pins::Pins;
use super::rec::{Linked, Links, List, PoolId, Rec};
use crate::Segment;
use crate::range_index::Node;
use crate::registrar::Progress;
use crate::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use crate::sync::atomic::{AtomicBool, AtomicUsize, fence};

const NOWHERE: Segment = Segment::new(NonNull::dangling(), 0);

/// The start of a slab's record and of a segment's, which is what a block points to.
#[repr(C)]
pub(in crate::pool) struct RecordHeader {
    pub(in crate::pool) node: Node,
    /// The pool's [tag](PoolId::tag), or 0 while a fence is attached. A block goes into a thread's
    /// cache only if this equals the cache's tag, so one comparison checks both.
    cache_tag: AtomicUsize,
    pub(in crate::pool) pool: PoolId,
    /// Constant while a block is live, so the block's owner reads it without the lock.
    pub(in crate::pool) segment: Cell<Rec<SegmentRecord>>,
    /// Fences on blocks that have not been freed yet.
    fences: Cell<usize>,
}

impl RecordHeader {
    pub(super) fn new(pool: PoolId, segment: Rec<SegmentRecord>) -> Self {
        let (cache_tag, segment) = (AtomicUsize::new(pool.tag()), Cell::new(segment));
        Self { node: Node::new(), cache_tag, pool, segment, fences: Cell::new(0) }
    }

    #[inline(always)]
    pub(in crate::pool) fn cache_tag(&self) -> usize {
        self.cache_tag.load(Relaxed)
    }

    #[inline]
    pub(in crate::pool) fn has_fences(&self) -> bool {
        self.fences.get() > 0
    }

    /// The program orders a fence before the free of its block, so that free sees the tag change.
    pub(in crate::pool) fn count_fences(&self, change: isize) {
        self.fences.set(self.fences.get().wrapping_add_signed(change));
        self.cache_tag.store(if self.has_fences() { 0 } else { self.pool.tag() }, Relaxed);
    }
}

/// Why a mapping was made, which decides when it goes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::pool) enum Role {
    /// For many blocks.
    Common,
    /// Cut to fit large blocks. It is reused, but goes if it is idle when a larger one is needed.
    Large,
    /// A huge block's own. It goes with the block.
    Own,
}

/// What one call of the source gave. While it is in none of the pool's lists, its fields and its
/// segments' belong to the thread that holds it.
pub(in crate::pool) struct Mapping {
    /// Heap blocks and attached fences.
    pub(in crate::pool) users: Cell<usize>,
    /// The bytes that count against the pool's limit.
    pub(in crate::pool) held: Cell<usize>,
    pub(in crate::pool) role: Cell<Role>,
    /// While memory is not scarce, no smaller block becomes its first user. One that did could keep
    /// the room of large blocks from them for good.
    pub(in crate::pool) smallest_block: Cell<usize>,
    /// When it was first seen to be idle, unless it has been used since.
    pub(in crate::pool) idle_since: Cell<Option<Duration>>,
    pub(in crate::pool) is_prefilled: Cell<bool>,
    /// A backend may still use it in a way that cannot be undone, so it never goes to the source.
    pub(in crate::pool) is_tainted: Cell<bool>,
    /// How many mappings the pool had acquired before it.
    pub(in crate::pool) number: Cell<usize>,
    pub(in crate::pool) whole: Cell<Segment>,
    pub(in crate::pool) segments: List<SegmentRecord>,
    links: Links<Mapping>,
    idle_links: Links<Mapping>,
}

pub(in crate::pool) type IdleList = List<Mapping, 1>;

impl Linked<1> for Mapping {
    #[allow(clippy::misnamed_getters, reason = "the second list has links of its own")]
    fn links(&self) -> &Links<Self> {
        &self.idle_links
    }
}

impl Mapping {
    pub(in crate::pool) fn new() -> Self {
        let (users, held, is_tainted, number, segments, links) = Default::default();
        let (role, whole) = (Cell::new(Role::Common), Cell::new(NOWHERE));
        let (smallest_block, idle_since, is_prefilled, idle_links) = Default::default();
        Self {
            idle_links,
            smallest_block,
            idle_since,
            is_prefilled,
            users,
            held,
            role,
            is_tainted,
            number,
            whole,
            segments,
            links,
        }
    }

    #[inline]
    pub(in crate::pool) fn is_idle(&self) -> bool {
        self.users.get() == 0
    }
}

/// One registered range.
#[repr(C)]
pub(in crate::pool) struct SegmentRecord {
    pub(in crate::pool) header: RecordHeader,
    pub(in crate::pool) keys: Keys,
    pub(in crate::pool) pins: Pins,
    /// Odd while the node's range changes, and higher afterwards.
    epoch: AtomicUsize,
    /// Whether the newest keys are live in every member of the registrar.
    pub(in crate::pool) is_registered: AtomicBool,
    /// Held by the one thread that is adding to the keys.
    pub(in crate::pool) is_updating: AtomicBool,
    pub(in crate::pool) id: u32,
    /// These two are constant while it is in service, so they are read without the lock.
    range: Cell<Segment>,
    mapping: Cell<Rec<Mapping>>,
    /// How far deregistration has come, or `None` if there is nothing to deregister.
    pub(in crate::pool) progress: Cell<Option<Progress>>,
    pub(in crate::pool) heap_handle: Cell<Option<u32>>,
    links: Links<SegmentRecord>,
}

impl Linked for Mapping {
    fn links(&self) -> &Links<Self> {
        &self.links
    }
}

impl Linked for SegmentRecord {
    fn links(&self) -> &Links<Self> {
        &self.links
    }
}

impl SegmentRecord {
    pub(in crate::pool) fn new(this: Rec<Self>, pool: PoolId, id: u32, of: Rec<Mapping>) -> Self {
        let (keys, epoch, is_registered, is_updating, progress, heap_handle, links) =
            Default::default();
        Self {
            header: RecordHeader::new(pool, this),
            keys,
            pins: Pins::retired(),
            epoch,
            is_registered,
            is_updating,
            id,
            range: Cell::new(NOWHERE),
            mapping: Cell::new(of),
            progress,
            heap_handle,
            links,
        }
    }

    /// Puts a record that is out of service and out of the index to a new use.
    pub(in crate::pool) fn assign(&self, mapping: Rec<Mapping>, range: Segment) {
        self.mapping.set(mapping);
        self.range.set(range);
        let epoch = self.epoch.load(Relaxed);
        self.epoch.store(epoch.wrapping_add(1), Relaxed);
        fence(Release);
        self.header.node.set(range.addr(), range.len());
        self.epoch.store(epoch.wrapping_add(2), Release);
    }

    #[inline]
    pub(in crate::pool) fn range(&self) -> Segment {
        self.range.get()
    }

    #[inline]
    pub(in crate::pool) fn mapping(&self) -> Rec<Mapping> {
        self.mapping.get()
    }

    /// A pointer to `addr`, which lies inside, with the provenance that the source gave.
    #[inline]
    pub(in crate::pool) fn ptr_at(&self, addr: usize) -> NonNull<u8> {
        NonNull::new(self.range().as_ptr().with_addr(addr)).unwrap_or(NonNull::dangling())
    }

    /// Whether it is registered and holds `addr`, and not only by a mix of two uses' ranges.
    #[inline]
    pub(in crate::pool) fn surely_holds(&self, addr: usize) -> bool {
        let epoch = self.epoch.load(Acquire);
        let holds = self.header.node.holds(addr);
        fence(Acquire);
        holds && self.epoch.load(Relaxed) == epoch & !1 && self.is_registered.load(Acquire)
    }

    /// Keeps the segment in service, if it is in service, registered, and holds `addr`.
    #[inline]
    pub(in crate::pool) fn pin(&self, addr: usize) -> bool {
        let pinned =
            self.pins.add() && self.header.node.holds(addr) && self.is_registered.load(Acquire);
        if !pinned {
            self.pins.remove();
        }
        pinned
    }
}
