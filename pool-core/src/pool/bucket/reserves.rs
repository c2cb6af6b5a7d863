//! The slabs that are set aside for reserves.

use super::classes::class_of_reserve;
use super::slabs::{Slabs, is_spare, put_in, take_from};
use crate::pool::records::{Entry, Geometry, List, RESERVED, Rec, Slab};
use crate::pool::segments::Segments;
use crate::tables::TableVec;
use crate::{Error, SideTables};

/// One reserve. It outlives its handle for as long as any of its slabs does.
#[derive(Default)]
struct ReserveState {
    /// Slabs with a free block.
    open: List<Slab>,
    total: usize,
    free: usize,
    stride: usize,
    has_handle: bool,
    /// Whether any thread can take its blocks back from any cache.
    can_take_back: bool,
}

/// Invariants: `free` counts the free blocks of `open`. A state is in `unused`, which has room for
/// all, exactly while it has no handle and no slab.
pub(in crate::pool) struct Reserves {
    states: TableVec<ReserveState>,
    unused: TableVec<usize>,
}

impl Reserves {
    pub(super) fn new(tables: SideTables) -> Self {
        Self { states: TableVec::new(tables), unused: TableVec::new(tables) }
    }

    /// The index of a new, empty reserve.
    pub(in crate::pool) fn open(&mut self, can_take_back: bool) -> Result<usize, Error> {
        if self.unused.is_empty() {
            self.states.reserve(1)?;
            self.unused.reserve_exact(self.states.capacity())?;
            self.unused.push(self.states.len())?;
            self.states.push(ReserveState::default())?;
        }
        let index = self.unused.pop().unwrap_or_default();
        self.states[index].has_handle = true;
        self.states[index].can_take_back = can_take_back;
        Ok(index)
    }

    pub(in crate::pool) fn any(&self) -> bool {
        self.unused.len() < self.states.len()
    }

    /// How many blocks of a reserve one cache may hold. Where they could not be taken back, that is
    /// none unless the program asked for a cache.
    pub(in crate::pool) fn cache_capacity(&self, index: usize, is_asked_for: bool) -> usize {
        let state = &self.states[index];
        match (state.can_take_back, is_asked_for) {
            _ if !state.has_handle || class_of_reserve(index) == RESERVED => 0,
            (true, _) => state.total / 2,
            (false, true) => state.total / 16,
            (false, false) => 0,
        }
    }

    pub(super) fn stride(&self, index: usize) -> usize {
        self.states.get(index).map_or(0, |state| state.stride)
    }

    pub(super) fn free_bytes(&self) -> usize {
        self.states.iter().map(|state| state.free * state.stride).sum()
    }

    /// How many blocks a reserve has, and how many of them are free.
    #[inline]
    pub(in crate::pool) fn counts(&self, index: usize) -> (usize, usize) {
        (self.states[index].total, self.states[index].free)
    }

    #[inline]
    pub(in crate::pool) fn take(&mut self, index: usize) -> Option<Entry> {
        let state = &mut self.states[index];
        take_from(&state.open).inspect(|_| state.free -= 1)
    }

    #[inline]
    pub(super) fn put(&mut self, entry: Entry) {
        let state = &mut self.states[entry.slab.reserve.get()];
        put_in(&state.open, entry);
        state.free += 1;
    }

    /// Adds a slab, and says whether the heap had room.
    pub(super) fn grow(
        &mut self,
        index: usize,
        geometry: Geometry,
        (slabs, segments): (&mut Slabs, &mut Segments),
    ) -> Result<bool, Error> {
        let Some(slab) = slabs.carve(class_of_reserve(index), geometry, segments)? else {
            return Ok(false);
        };
        let state = &mut self.states[index];
        slab.reserve.set(index);
        state.stride = geometry.stride;
        state.open.push(slab);
        state.total += geometry.blocks;
        state.free += geometry.blocks;
        Ok(true)
    }

    /// Gives back spare slabs, for as long as at least `keep` blocks are left.
    pub(super) fn shrink(&mut self, index: usize, keep: usize, to: (&mut Slabs, &mut Segments)) {
        for slab in self.states[index].open.iter() {
            if is_spare(&slab) && self.states[index].total - slab.blocks() >= keep {
                self.give_back(slab, (to.0, to.1));
            }
        }
    }

    /// The handle is gone, so each slab goes back as soon as it is spare.
    pub(super) fn close(&mut self, index: usize, to: (&mut Slabs, &mut Segments)) {
        self.states[index].has_handle = false;
        self.forget_if_over(index);
        self.shrink(index, 0, to);
    }

    /// Gives a spare slab back, unless its reserve still has a handle.
    #[inline]
    pub(super) fn offer(&mut self, slab: Rec<Slab>, to: (&mut Slabs, &mut Segments)) {
        if !self.states[slab.reserve.get()].has_handle {
            self.give_back(slab, to);
        }
    }

    fn give_back(&mut self, slab: Rec<Slab>, (slabs, segments): (&mut Slabs, &mut Segments)) {
        let state = &mut self.states[slab.reserve.get()];
        state.open.remove(slab);
        state.total -= slab.blocks();
        state.free -= slab.blocks();
        self.forget_if_over(slab.reserve.get());
        slabs.give_back(slab, segments);
    }

    fn forget_if_over(&mut self, index: usize) {
        if self.states[index].total == 0 && !self.states[index].has_handle {
            self.unused.push_within_capacity(index);
        }
    }

    /// The bytes that it takes from the side tables.
    pub(super) fn bytes(&self) -> usize {
        self.states.bytes() + self.unused.bytes()
    }

    pub(super) fn check(&self, slabs: &Slabs) {
        for (index, state) in self.states.iter().enumerate() {
            assert!(
                slabs.check(&state.open, class_of_reserve(index)) == state.free
                    && state.free <= state.total
            );
        }
        let over = self.states.iter().filter(|state| state.total == 0 && !state.has_handle);
        assert!(over.count() == self.unused.len() && self.unused.capacity() >= self.states.len());
    }
}
