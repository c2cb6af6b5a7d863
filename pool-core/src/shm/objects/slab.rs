//! One slab: a run of chunks in equal slots, changed only under its descriptor's claim.
//!
//! A slot's word names the record of the object in it. The free list and the count follow from
//! those words, so whoever takes over a dead process's claim works them out again.

use super::claim::Claim;
use super::classes::{FEW_SLOTS, Shape};
use super::record::{Place, Record};
use super::runs::{self, Use};
use crate::shm::shared_bytes::{Block, Blocks, Word};
use crate::shm::step::step;
use crate::shm::view::View;
use crate::sync::atomic::Ordering::{Acquire, Relaxed, Release};

pub(super) const DESCRIPTOR_LEN: usize = 64;

const CLAIM: usize = 0;
/// 0 unless the slab is whole.
const CHUNKS: usize = 4;
const CLASS: usize = 8;
const USED: usize = 12;
/// The slots from here on have never been used, and their words mean nothing.
const FRESH: usize = 16;
/// The first free slot plus one, or 0.
const FREE_LIST: usize = 20;
const SLOTS: usize = DESCRIPTOR_LEN - 4 * FEW_SLOTS;

/// Marks a slot's word as a link of the free list. Otherwise it is a record's number.
const LINK: u32 = 1 << 31;

/// What is known of the slab that starts at a chunk, if one does. It outlives the slab.
#[derive(Clone, Copy, Debug)]
pub(super) struct Descriptor {
    start: usize,
    bytes: Block<DESCRIPTOR_LEN>,
}

impl Descriptor {
    #[inline]
    pub(super) fn new(start: usize, bytes: Block<DESCRIPTOR_LEN>) -> Self {
        Self { start, bytes }
    }

    #[inline]
    pub(super) fn start(self) -> usize {
        self.start
    }

    #[inline]
    pub(super) fn claim(self) -> Claim {
        Claim(self.bytes.word(CLAIM))
    }

    #[inline]
    fn get(self, field: usize) -> usize {
        self.bytes.word(field).load(Acquire) as usize
    }

    /// Release keeps the stores in their order, on which the repair after a kill relies.
    #[inline]
    fn set(self, field: usize, value: usize) {
        self.bytes.word(field).store(value as u32, Release);
    }

    /// Whether an empty slab may be here. It is only a hint without the claim.
    #[inline]
    pub(super) fn seems_empty(self) -> bool {
        self.get(USED) == 0
    }

    /// Whether a slab that serves such objects may be here, likewise.
    #[inline]
    pub(super) fn seems_to_serve(self, wanted: Shape) -> bool {
        self.get(CLASS) == wanted.class as usize && self.get(CHUNKS) >= wanted.chunks
    }

    /// The slab, if it is whole. Without the claim, only its shape and count may be used, as hints.
    #[inline(always)]
    pub(super) fn slab(self, view: &View) -> Option<Slab> {
        let (chunks, size) = (self.get(CHUNKS), view.header().chunk_size);
        let bytes = view.heap().get((self.start * size) as u64, chunks as u64 * size as u64)?;
        let shape = Shape::new(self.get(CLASS) as u32, chunks, size)?;
        let slots = match shape.slots {
            ..=FEW_SLOTS => self.bytes.bytes().rest(SLOTS),
            many => bytes.rest(bytes.len() - 4 * many),
        };
        let slots = Blocks::new(slots);
        (runs::use_of(view, self.start) == Use::First).then_some(Slab { at: self, shape, slots })
    }

    /// Makes a slab here, if its chunks are free.
    pub(super) fn make(self, view: &View, shape: Shape) -> Option<Slab> {
        if !runs::take(view, self.start..self.start + shape.chunks) {
            return None;
        }
        self.set(CLASS, shape.class as usize);
        [USED, FRESH, FREE_LIST].into_iter().for_each(|field| self.set(field, 0));
        self.set(CHUNKS, shape.chunks);
        step("slab: made");
        self.slab(view)
    }

    /// Records that no whole slab starts here.
    pub(super) fn forget(self) {
        if self.get(CHUNKS) != 0 {
            self.set(CHUNKS, 0);
        }
    }

    /// Frees whatever chunks it has, whole or not.
    pub(super) fn dissolve(self, view: &View) {
        self.forget();
        if runs::use_of(view, self.start) == Use::First {
            runs::free(view, self.start..runs::end_of(view, self.start));
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Slab {
    at: Descriptor,
    shape: Shape,
    slots: Blocks<4>,
}

impl Slab {
    #[inline]
    pub(super) fn descriptor(&self) -> Descriptor {
        self.at
    }

    #[inline]
    pub(super) fn shape(&self) -> Shape {
        self.shape
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.at.get(USED) == 0
    }

    #[inline]
    pub(super) fn has_room(&self) -> bool {
        self.at.get(USED) < self.shape.slots
    }

    #[inline]
    fn fresh(&self) -> usize {
        self.at.get(FRESH).min(self.shape.slots)
    }

    #[inline]
    fn slot(&self, slot: usize) -> Word {
        self.slots.word(slot)
    }

    /// Gives the record a slot, if there is one.
    #[inline]
    pub(super) fn put(&self, record: Record) -> bool {
        let (listed, fresh) = (self.at.get(FREE_LIST).checked_sub(1), self.fresh());
        let listed = listed.filter(|&slot| slot < fresh && self.slot(slot).load(Relaxed) >= LINK);
        let slot = listed.unwrap_or(fresh);
        if slot == self.shape.slots {
            return false;
        }
        // The record learns its place first, so that no slot is taken that no record leads to.
        record.set_place(Place { slab: self.at.start, offset: (slot * self.shape.stride) as u64 });
        step("slab: slot chosen");
        match listed {
            Some(slot) => self.at.set(FREE_LIST, (self.slot(slot).load(Relaxed) - LINK) as usize),
            None => self.at.set(FREE_LIST, 0),
        }
        self.slot(slot).store(record.index(), Release);
        self.at.set(FRESH, fresh.max(slot + 1));
        step("slab: slot taken");
        self.at.set(USED, self.at.get(USED).wrapping_add(1));
        true
    }

    #[inline]
    fn slot_at(&self, offset: u64) -> Option<usize> {
        let slot = if offset == 0 { 0 } else { usize::try_from(offset).ok()? / self.shape.stride };
        (slot < self.fresh()).then_some(slot)
    }

    /// Frees the slot at `offset`, if it is still the record's. So this can be repeated.
    #[inline]
    pub(super) fn take_out(&self, record: Record, offset: u64) {
        let is_its = |&slot: &usize| self.slot(slot).load(Relaxed) == record.index();
        if let Some(slot) = self.slot_at(offset).filter(is_its) {
            self.link(slot);
            step("slab: slot freed");
            self.at.set(USED, self.at.get(USED).saturating_sub(1));
        }
    }

    #[inline]
    fn link(&self, slot: usize) {
        self.slot(slot).store(LINK | self.at.get(FREE_LIST) as u32, Release);
        self.at.set(FREE_LIST, slot + 1);
    }

    /// The numbers of the records in it, going round from about the slot `start`.
    pub(super) fn occupants(&self, start: usize) -> impl Iterator<Item = usize> {
        let (fresh, start) = (self.fresh(), start % self.fresh().max(1));
        let words = (start..fresh).chain(0..start).map(|slot| self.slot(slot).load(Relaxed));
        words.filter(|&word| word < LINK).map(|word| word as usize)
    }

    /// Works the free list and the count out from the slots.
    pub(super) fn recount(&self) {
        self.at.set(FREE_LIST, 0);
        let free = (0..self.fresh()).rev().filter(|&slot| self.slot(slot).load(Relaxed) >= LINK);
        let free = free.map(|slot| self.link(slot)).count();
        self.at.set(USED, self.fresh().saturating_sub(free));
    }

    /// Empties every slot, for [`put_back`](Self::put_back) and then [`recount`](Self::recount).
    pub(super) fn reset(&self) {
        self.at.set(FRESH, self.shape.slots);
        (0..self.shape.slots).for_each(|slot| self.slot(slot).store(LINK, Relaxed));
    }

    /// Gives the record the slot that it claims to have, if `len` bytes fit and no other has it.
    pub(super) fn put_back(&self, record: Record, offset: u64, len: usize) -> bool {
        let fits = |&slot: &usize| {
            (slot * self.shape.stride) as u64 == offset
                && len <= self.shape.stride
                && self.slot(slot).load(Relaxed) >= LINK
        };
        let slot = self.slot_at(offset).filter(fits);
        slot.inspect(|&slot| self.slot(slot).store(record.index(), Relaxed)).is_some()
    }
}
