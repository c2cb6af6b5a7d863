//! The segments that blocks are cut from, and which of their mappings are idle.

use super::placement::Placement;
use super::plan::Plan;
use crate::heap::{Heap, MAX_SEGMENTS, round};
use crate::pool::config::Config;
use crate::pool::records::{
    Arena, Block, IdleList, List, Mapping, PoolId, Rec, Role, SegmentRecord, poison,
};
use crate::pool::stats::PoolStats;
use crate::range_index::{IndexWriter, RangeIndex};
use crate::sync::atomic::Ordering::Relaxed;
use crate::{Error, ErrorKind, Segment, SideTables};

pub(in crate::pool) type SegmentIndex = RangeIndex<Rec<SegmentRecord>>;

#[cold]
pub(in crate::pool) fn unknown_pointer() -> Error {
    Error::new(ErrorKind::UnknownPointer, "the pointer is not in this pool")
}

/// Invariants: a segment is in the heap and in the index exactly while its mapping is in the list.
/// `idle_list` has the listed mappings with no user, and `idle` is their bytes.
#[repr(C)]
pub(in crate::pool) struct Segments {
    /// The bytes of the heap's blocks, slabs included.
    used: usize,
    idle: usize,
    /// Up to this many idle bytes, an allocation need not think about trimming.
    tolerated_idle: usize,
    /// A mapping may be due for release.
    has_due: bool,
    /// Every mapping is due as soon as it is idle.
    is_ending: bool,
    is_scarce: bool,
    is_host: bool,
    records: Arena<SegmentRecord>,
    heap: Heap,
    mappings: List<Mapping>,
    idle_list: IdleList,
    placement: Placement,
    count: usize,
    bytes: usize,
    /// The longest mapping for small blocks so far.
    longest: usize,
    index: Rec<SegmentIndex>,
    writer: IndexWriter,
    pool: PoolId,
}

impl Segments {
    pub(in crate::pool) fn new(
        (pool, tables): (PoolId, SideTables),
        (index, writer): (Rec<SegmentIndex>, IndexWriter),
        heap: Heap,
        config: &Config,
    ) -> Self {
        let (idle, has_due, is_ending, mappings, count) = Default::default();
        Self {
            placement: Placement::new(config),
            idle_list: IdleList::default(),
            used: 0,
            bytes: 0,
            longest: 0,
            is_scarce: false,
            idle,
            tolerated_idle: config.idle_limit.unwrap_or(usize::MAX),
            has_due,
            is_ending,
            is_host: config.is_host,
            records: Arena::new(tables),
            heap,
            mappings,
            count,
            index,
            writer,
            pool,
        }
    }

    /// The segment that holds `addr`. Under the lock, the index stands still.
    pub(in crate::pool) fn at(&self, addr: usize) -> Option<Rec<SegmentRecord>> {
        self.index.find(addr, Some)
    }

    pub(in crate::pool) fn mappings(&self) -> impl Iterator<Item = Rec<Mapping>> + use<> {
        self.mappings.iter()
    }

    /// The one that became idle last comes first.
    pub(in crate::pool) fn idle_mappings(&self) -> impl Iterator<Item = Rec<Mapping>> + use<> {
        self.idle_list.iter()
    }

    pub(in crate::pool) fn iter(&self) -> impl Iterator<Item = Rec<SegmentRecord>> + use<> {
        self.mappings().flat_map(|mapping| mapping.segments.iter())
    }

    pub(in crate::pool) fn len(&self) -> usize {
        self.count
    }

    /// Makes room for the records of the next [`alloc`](Self::alloc) or [`resize`](Self::resize).
    #[inline]
    pub(in crate::pool) fn reserve(&mut self) -> Result<(), Error> {
        self.heap.reserve()
    }

    /// A block's segment, address and handle. `None` if the heap has no room, or needs records.
    #[inline(always)]
    pub(in crate::pool) fn alloc(
        &mut self,
        size: usize,
        align: usize,
    ) -> Option<(Rec<SegmentRecord>, usize, u32)> {
        let placed = self.heap.alloc(size, align)?;
        let segment = match self.records.all().get(placed.segment as usize) {
            Some(&segment) => segment,
            None => self.segment_of_custom(placed.addr, size, align)?,
        };
        let mapping = segment.mapping();
        if mapping.users.replace(mapping.users.get() + 1) == 0 && !self.take_idle(mapping, size) {
            self.heap.undo(placed.handle, size, segment.id);
            return None;
        }
        self.used += round(size);
        Some((segment, placed.addr, placed.handle))
    }

    /// A mapping has counted its first user. Says whether that may stay, and else counts it out.
    #[cold]
    fn take_idle(&mut self, mapping: Rec<Mapping>, size: usize) -> bool {
        if self.is_scarce {
            self.placement.note_use(&mapping, size);
        } else if !self.placement.admits(&mapping, size) {
            mapping.users.set(0);
            return false;
        }
        self.note_busy(mapping);
        true
    }

    fn note_busy(&mut self, mapping: Rec<Mapping>) {
        self.idle_list.remove(mapping);
        self.idle -= mapping.held.get();
        mapping.idle_since.set(None);
    }

    /// Whether an idle mapping should make way for one that serves `len` bytes, and its sizes too.
    pub(in crate::pool) fn is_outgrown(&self, mapping: &Mapping, len: usize) -> bool {
        let is_too_small = mapping.role.get() != Role::Common && mapping.held.get() < len;
        is_too_small || self.placement.is_misfit(mapping)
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
        self.at(addr).filter(|segment| segment.header.node.holds(last) && addr & (align - 1) == 0)
    }

    /// The heap comes last, since a custom one may panic.
    #[inline(always)]
    pub(in crate::pool) fn free(&mut self, segment: Rec<SegmentRecord>, handle: u32, size: usize) {
        self.used -= round(size);
        self.remove_user(segment);
        self.heap.free(handle, size, segment.id);
    }

    /// Changes the size of a heap block where it lies, if that can be done.
    pub(in crate::pool) fn resize(&mut self, block: &mut Block, size: usize) -> bool {
        let segment = block.segment();
        let is_shared = segment.mapping().role.get() != Role::Own;
        let handle = is_shared.then(|| self.heap.resize(block.handle(), size, segment.id));
        let Some(handle) = handle.flatten() else { return false };
        self.used = self.used + round(size) - round(block.size());
        block.set_handle(handle);
        true
    }

    #[inline]
    pub(in crate::pool) fn add_user(&mut self, segment: Rec<SegmentRecord>) {
        let mapping = segment.mapping();
        if mapping.users.replace(mapping.users.get() + 1) == 0 {
            self.note_busy(mapping);
        }
    }

    #[inline(always)]
    pub(in crate::pool) fn remove_user(&mut self, segment: Rec<SegmentRecord>) {
        let mapping = segment.mapping();
        if mapping.users.replace(mapping.users.get() - 1) == 1 {
            self.note_idle(mapping);
        }
    }

    #[cold]
    fn note_idle(&mut self, mapping: Rec<Mapping>) {
        self.idle_list.push(mapping);
        self.idle += mapping.held.get();
        self.placement.end_run();
        self.has_due |= self.is_due(&mapping);
    }

    /// Remembers a heap block that becomes a raw pointer.
    pub(in crate::pool) fn track_raw(&mut self, block: Block) {
        self.heap.track_raw(block.handle(), block.raw_info());
    }

    pub(in crate::pool) fn untrack_raw(&mut self, addr: usize) -> Result<Block, Error> {
        let segment = self.at(addr).ok_or_else(unknown_pointer)?;
        let (handle, info) = self.heap.untrack_raw(addr).ok_or_else(|| {
            let why = "no raw block starts here: the pointer is interior, freed already, or owned by a buffer";
            Error::new(ErrorKind::NotAllocated, why)
        })?;
        let mut block = Block::in_heap((segment, addr, handle), info.size, info.align());
        block.set_len(info.len);
        Ok(block)
    }

    pub(in crate::pool) fn untrack_any_raw(&mut self) -> Option<Block> {
        self.untrack_raw(self.heap.any_raw()?).ok()
    }

    /// Adds `range` to a mapping that is not in service yet.
    pub(in crate::pool) fn new_record(
        &mut self,
        mapping: Rec<Mapping>,
        range: Segment,
    ) -> Result<Rec<SegmentRecord>, Error> {
        let segment = self
            .records
            .take(|this, id| SegmentRecord::new(this, self.pool, id as u32, mapping))?;
        if segment.id as usize >= MAX_SEGMENTS {
            self.records.recycle(segment);
            return Err(Error::new(ErrorKind::Exhausted, "the pool has too many segments")
                .with_count_limit("the number of segments", MAX_SEGMENTS)
                .with_cure("raise the segment size"));
        }
        segment.assign(mapping, range);
        mapping.segments.push(segment);
        Ok(segment)
    }

    pub(in crate::pool) fn recycle(&mut self, segment: Rec<SegmentRecord>) {
        segment.progress.set(None);
        segment.is_registered.store(false, Relaxed);
        self.records.recycle(segment);
    }

    /// Puts the registered mapping that is in `from`, if any, in service, or changes nothing.
    pub(in crate::pool) fn install(
        &mut self,
        from: &List<Mapping>,
        plan: Plan,
    ) -> Result<(), Error> {
        let Some(mapping) = from.first() else { return Ok(()) };
        self.index.reserve(&mut self.writer, mapping.segments.iter().count())?;
        for segment in mapping.segments.iter() {
            let (range, is_own) = (segment.range(), mapping.role.get() == Role::Own);
            let len = if is_own { plan.own_len().min(range.len()) } else { range.len() };
            let added = self.heap.add_segment(range.addr(), len, segment.id);
            segment.heap_handle.set(Some(added.inspect_err(|_| self.remove_from_heap(mapping))?));
        }
        for segment in mapping.segments.iter() {
            poison::mark(self.is_host, segment.range().as_ptr(), segment.range().len(), false);
            self.index.insert(&mut self.writer, segment)?;
            segment.pins.enter_service();
            self.count += 1;
        }
        from.remove(mapping);
        self.mappings.push(mapping);
        self.idle_list.push(mapping);
        mapping.idle_since.set(None);
        self.bytes += mapping.held.get();
        if mapping.role.get() == Role::Common {
            self.longest = self.longest.max(mapping.held.get());
        }
        self.idle += mapping.held.get();
        Ok(())
    }

    /// Takes a mapping out of service and puts it in `into`, unless a block or a look-up uses it.
    pub(in crate::pool) fn uninstall(
        &mut self,
        mapping: Rec<Mapping>,
        into: &List<Mapping>,
    ) -> bool {
        if !mapping.is_idle() {
            return false;
        }
        if let Some(pinned) = mapping.segments.iter().position(|it| !it.pins.leave_service()) {
            mapping.segments.iter().take(pinned).for_each(|it| it.pins.enter_service());
            return false;
        }
        self.note_busy(mapping);
        self.unlist(mapping, into);
        self.remove_from_heap(mapping);
        true
    }

    /// For the end of the pool, when no block is live. The heap is not used again.
    pub(in crate::pool) fn uninstall_all(&mut self, into: &List<Mapping>) {
        self.iter().for_each(|segment| segment.pins.leave_for_good());
        self.mappings().for_each(|mapping| self.unlist(mapping, into));
        (self.idle, self.idle_list) = Default::default();
    }

    fn unlist(&mut self, mapping: Rec<Mapping>, into: &List<Mapping>) {
        for segment in mapping.segments.iter() {
            poison::mark(self.is_host, segment.range().as_ptr(), segment.range().len(), true);
            self.index.remove(&mut self.writer, segment);
            self.count -= 1;
        }
        self.mappings.remove(mapping);
        self.bytes -= mapping.held.get();
        into.push(mapping);
    }

    /// A custom heap that panics may go on giving out the range, which is then never used again.
    fn remove_from_heap(&mut self, mapping: Rec<Mapping>) {
        let was_tainted = mapping.is_tainted.replace(true);
        let handles = mapping.segments.iter().filter_map(|segment| segment.heap_handle.take());
        handles.for_each(|handle| self.heap.remove_segment(handle));
        mapping.is_tainted.set(was_tainted);
    }

    /// The bytes in service.
    pub(in crate::pool) fn bytes(&self) -> usize {
        self.bytes
    }

    pub(in crate::pool) fn used(&self) -> usize {
        self.used
    }

    pub(super) fn longest(&self) -> usize {
        self.longest
    }

    pub(in crate::pool) fn largest_hole(&self) -> usize {
        self.heap.largest_hole()
    }

    pub(in crate::pool) fn is_scarce(&self) -> bool {
        self.is_scarce
    }

    /// While memory is scarce, an allocation looks at every hole that might fit, and takes any.
    pub(in crate::pool) fn set_scarce(&mut self, is_scarce: bool) {
        self.is_scarce = is_scarce;
        self.heap.set_thorough(is_scarce);
    }

    #[inline]
    pub(in crate::pool) fn idle(&self) -> usize {
        self.idle
    }

    #[inline]
    pub(in crate::pool) fn has_excess(&self) -> bool {
        self.idle > self.tolerated_idle
    }

    /// Whether the idle bytes pass `limit` by more than a segment. If not, they are tolerated.
    pub(in crate::pool) fn should_trim(&mut self, limit: usize) -> bool {
        let margin = || self.idle_mappings().map(|it| it.held.get()).max();
        let should = self.idle > limit && Some(self.idle - limit) > margin();
        self.tolerate(limit);
        should
    }

    /// Makes the idle bytes that there are now, or `limit` if that is more, no excess.
    pub(in crate::pool) fn tolerate(&mut self, limit: usize) {
        self.tolerated_idle = self.idle.max(limit);
    }

    #[inline]
    pub(in crate::pool) fn is_ending(&self) -> bool {
        self.is_ending
    }

    /// From now on each mapping goes as soon as it is idle.
    pub(in crate::pool) fn begin_ending(&mut self) {
        (self.is_ending, self.has_due) = (true, true);
    }

    /// Whether a mapping should go as soon as it is idle.
    pub(in crate::pool) fn is_due(&self, mapping: &Mapping) -> bool {
        self.is_ending || mapping.role.get() == Role::Own
    }

    #[inline]
    pub(in crate::pool) fn has_due(&self) -> bool {
        self.has_due
    }

    pub(in crate::pool) fn take_has_due(&mut self) -> bool {
        core::mem::take(&mut self.has_due)
    }

    /// Notes a mapping that is due, but that a look-up has kept, so that a later free tries again.
    pub(in crate::pool) fn note_overdue(&mut self) {
        self.has_due = self.idle_mappings().any(|it| self.is_due(&it));
    }

    pub(in crate::pool) fn report(&self, stats: &mut PoolStats) {
        stats.idle_bytes = self.idle;
        stats.segments = self.count;
        stats.heap_free_bytes = self.bytes - self.used;
        stats.side_table_bytes += self.heap.bytes() + self.records.bytes() + self.index.bytes();
    }

    /// Returns the bytes in service.
    pub(in crate::pool) fn check(&self) -> usize {
        let idle = self.mappings().filter(|it| it.is_idle()).map(|it| it.held.get()).sum();
        assert!(self.idle_mappings().all(|it| it.is_idle()));
        assert_eq!(self.idle, self.idle_mappings().map(|it| it.held.get()).sum());
        assert_eq!((self.idle, self.count), (idle, self.iter().count()));
        for segment in self.iter() {
            assert!(self.at(segment.range().addr()) == Some(segment));
            assert!(segment.heap_handle.get().is_some() && segment.keys.newest().is_some());
        }
        assert_eq!(self.bytes, self.mappings().map(|mapping| mapping.held.get()).sum());
        assert!(self.used <= self.bytes - self.idle);
        self.bytes
    }
}
