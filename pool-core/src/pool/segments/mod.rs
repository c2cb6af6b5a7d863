//! The records of what a pool holds: mappings from its source, each registered as segments.
//!
//! A mapping is one segment, unless it is larger than the registrar can take.

mod grow;
mod keys;
mod release;

use core::cell::Cell;
use core::ptr::{self, NonNull};

pub(super) use grow::Need;

use super::backend::KeyHeader;
use super::block::Span;
use super::inner::{Inner, State};
use super::record::{Link, Linked, Links, List, Rec};
use crate::Segment;
use crate::heap::Placed;
use crate::range_index::{Node, Record};
use crate::registrar::Progress;
use crate::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use crate::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize, fence};

/// Why a mapping was made, which decides when it goes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    /// For many blocks. It stays until it is trimmed.
    Common,
    /// Cut to fit a large block. It is reused, but goes if it is idle when the pool must grow.
    Fitted,
    /// A huge block's own. It goes with the block.
    Own,
}

/// What one call of the source gave. While it is in none of the pool's lists, its fields and its
/// segments' belong to the thread that holds it.
pub(super) struct Mapping {
    links: Links<Mapping>,
    pub(super) whole: Segment,
    /// The bytes that count against the pool's limit.
    pub(super) held: usize,
    role: Cell<Role>,
    /// How many mappings the pool had acquired before it.
    pub(super) born: usize,
    /// Heap blocks and attached fences.
    users: Cell<usize>,
    pub(super) segments: List<SegmentRecord>,
    /// A registration of it was lost, so it can never go back to the source.
    pub(super) is_tainted: Cell<bool>,
}

/// In `pins`: the segment is not in service, and a pin taken now does not count.
const RETIRED: usize = 1 << (usize::BITS - 1);

/// One registered range.
#[repr(C)]
pub(super) struct SegmentRecord {
    pub(super) span: Span,
    keys: AtomicPtr<KeyHeader>,
    /// Look-ups that keep it in service, and `RETIRED`.
    pins: AtomicUsize,
    /// Odd while the node's range changes, and higher afterwards.
    epoch: AtomicUsize,
    /// Whether `keys` is live in every member of the registrar.
    is_registered: AtomicBool,
    /// Held by the one thread that is adding to `keys`.
    is_updating: AtomicBool,
    id: u32,
    /// Constant while it is in service, so blocks' owners and pins read it without the lock.
    range: Cell<Segment>,
    mapping: Link<Mapping>,
    /// How far deregistration has come, or `None` if there is nothing to deregister.
    leaving: Cell<Option<Progress>>,
    heap_handle: Cell<Option<u32>>,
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

impl Mapping {
    pub(super) fn is_idle(&self) -> bool {
        self.users.get() == 0
    }
}

// SAFETY: the record starts with its node, and lives as long as the pool's.
unsafe impl Record for Rec<SegmentRecord> {
    fn into_node(self) -> NonNull<Node> {
        self.ptr().cast()
    }

    unsafe fn from_node(node: NonNull<Node>) -> Self {
        // SAFETY: `into_node` made it from such a record.
        unsafe { Rec::from_ptr(node.cast()) }
    }
}

impl SegmentRecord {
    fn new(pool: Rec<Inner>, id: u32) -> Self {
        Self {
            span: Span::new(pool),
            keys: AtomicPtr::new(ptr::null_mut()),
            pins: AtomicUsize::new(RETIRED),
            epoch: AtomicUsize::new(0),
            is_registered: AtomicBool::new(false),
            is_updating: AtomicBool::new(false),
            id,
            range: Cell::new(Segment::new(NonNull::dangling(), 0)),
            mapping: Cell::new(None),
            leaving: Cell::new(None),
            heap_handle: Cell::new(None),
            links: Links::default(),
        }
    }

    #[inline]
    pub(super) fn range(&self) -> &Segment {
        // SAFETY: the cell is set only while the record is out of service and unborrowed.
        unsafe { &*self.range.as_ptr() }
    }

    #[inline]
    pub(super) fn id(&self) -> u32 {
        self.id
    }

    /// A pointer to `addr`, which lies inside, with the provenance that the source gave.
    #[inline]
    pub(super) fn ptr_at(&self, addr: usize) -> NonNull<u8> {
        // SAFETY: the range starts above null and does not wrap.
        unsafe { NonNull::new_unchecked(self.range().as_ptr().with_addr(addr)) }
    }

    #[inline]
    fn mapping(&self) -> Rec<Mapping> {
        // SAFETY: it is set whenever the record is in use.
        unsafe { self.mapping.get().unwrap_unchecked() }
    }

    /// Whether one block can leave with no more to do than count it.
    #[inline]
    pub(super) fn has_other_users(&self) -> bool {
        self.mapping().users.get() > 1
    }

    pub(super) fn is_own(&self) -> bool {
        self.mapping().role.get() == Role::Own
    }

    /// Only while the record is out of the tree.
    fn set_node(&self) {
        let epoch = self.epoch.load(Relaxed);
        self.epoch.store(epoch.wrapping_add(1), Relaxed);
        fence(Release);
        self.span.node.set(self.range().addr(), self.range().len());
        self.epoch.store(epoch.wrapping_add(2), Release);
    }

    /// Whether it is registered and holds `addr`, and not only by a mix of two uses' ranges.
    #[inline]
    pub(super) fn surely_holds(&self, addr: usize) -> bool {
        let epoch = self.epoch.load(Acquire);
        let holds = self.span.node.holds(addr);
        fence(Acquire);
        holds && self.epoch.load(Relaxed) == epoch & !1 && self.is_registered.load(Acquire)
    }

    /// Keeps the segment in service, if it is in service, registered, and holds `addr`.
    #[inline]
    pub(super) fn pin(&self, addr: usize) -> bool {
        // Acquire: pairs with `enter_service`, so the range read next is this use's.
        let pinned = self.pins.fetch_add(1, Acquire) & RETIRED == 0
            && self.span.node.holds(addr)
            && self.is_registered.load(Acquire);
        if !pinned {
            self.unpin();
        }
        pinned
    }

    #[inline]
    pub(super) fn unpin(&self) {
        // Release: the holder's reads of the keys come before their deregistration.
        self.pins.fetch_sub(1, Release);
    }

    pub(super) fn is_pinned(&self) -> bool {
        self.pins.load(Relaxed) & !RETIRED != 0
    }

    /// A subtraction, because a failed `pin` may be about to undo its own addition.
    fn enter_service(&self) {
        self.pins.fetch_sub(RETIRED, Release);
    }

    fn leave_service(&self) -> bool {
        self.pins.compare_exchange(0, RETIRED, Acquire, Relaxed).is_ok()
    }
}

impl Inner {
    #[inline]
    fn find_segment(
        &self,
        addr: usize,
        accept: impl Fn(&SegmentRecord) -> bool,
    ) -> Option<Rec<SegmentRecord>> {
        self.segments.find(addr, |segment| Some(segment).filter(|segment| accept(segment)))
    }

    /// The segment that holds `addr`, pinned. Takes no lock.
    #[inline]
    pub(super) fn pin(&self, addr: usize) -> Option<Rec<SegmentRecord>> {
        self.find_segment(addr, |segment| segment.pin(addr))
    }

    /// The segment that holds `addr`, which is in use throughout the call. Nothing can release or
    /// acquire such an address meanwhile, so this needs no pin.
    #[inline]
    pub(super) fn segment_in_use(&self, addr: usize) -> Option<Rec<SegmentRecord>> {
        self.find_segment(addr, |segment| segment.surely_holds(addr))
    }
}

impl State {
    /// The segment that holds `addr`. Under the lock, the tree stands still.
    pub(super) fn segment_at(&self, addr: usize) -> Option<Rec<SegmentRecord>> {
        self.pool.find_segment(addr, |_| true)
    }

    pub(super) fn all_segments(&self) -> impl Iterator<Item = Rec<SegmentRecord>> + use<> {
        self.mappings.iter().flat_map(|mapping| mapping.segments.iter())
    }

    /// `None` if the heap has no room, or needs more records.
    #[inline(always)]
    pub(super) fn take_from_heap(
        &mut self,
        size: usize,
        align: usize,
    ) -> Option<(Rec<SegmentRecord>, Placed)> {
        let placed = self.heap.alloc(size, align)?;
        let segment = match self.records.get(placed.segment as usize) {
            Some(&segment) => segment,
            None => self.segment_of_custom(placed.addr, size, align)?,
        };
        self.add_user(segment);
        Some((segment, placed))
    }

    /// A block that is misaligned or not inside one segment counts as no room.
    #[inline(never)]
    fn segment_of_custom(
        &self,
        addr: usize,
        size: usize,
        align: usize,
    ) -> Option<Rec<SegmentRecord>> {
        let last = addr.saturating_add(size - 1);
        self.segment_at(addr)
            .filter(|segment| segment.span.node.holds(last) && addr & (align - 1) == 0)
    }

    #[inline(always)]
    pub(super) fn put_in_heap(&mut self, segment: Rec<SegmentRecord>, handle: u32, size: usize) {
        self.heap.free(handle, size, segment.id);
        self.remove_user(segment);
    }

    #[inline]
    pub(super) fn add_user(&mut self, segment: Rec<SegmentRecord>) {
        let mapping = segment.mapping();
        if mapping.users.replace(mapping.users.get() + 1) == 0 {
            self.idle -= mapping.held;
        }
    }

    #[inline]
    pub(super) fn remove_user(&mut self, segment: Rec<SegmentRecord>) {
        let mapping = segment.mapping();
        if mapping.users.replace(mapping.users.get() - 1) == 1 {
            self.idle += mapping.held;
            self.has_due |= self.is_ending || mapping.role.get() == Role::Own;
        }
    }
}
