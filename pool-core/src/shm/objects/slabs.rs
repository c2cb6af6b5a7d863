//! All the slabs: finding one with room, making one, and freeing one that is empty.

use core::ops::{Deref, Range};

use super::claim::Taken;
use super::classes::{self, LARGE, Shape};
use super::record::Record;
use super::records::{Bits, clear};
use super::runs;
use super::slab::{DESCRIPTOR_LEN, Descriptor, Slab};
use crate::shm::seats::PeerId;
use crate::shm::shared_bytes::{Blocks, SharedBytes, Word};
use crate::shm::view::View;
use crate::sync::atomic::Ordering::{AcqRel, Relaxed};

/// Another process or thread has the claim.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Busy;

/// A slab under this thread's claim, which ends when this is dropped.
pub(super) struct Claimed(Slab);

impl Deref for Claimed {
    type Target = Slab;

    #[inline]
    fn deref(&self) -> &Slab {
        &self.0
    }
}

impl Drop for Claimed {
    #[inline]
    fn drop(&mut self) {
        self.0.descriptor().claim().release();
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Slabs {
    descriptors: Blocks<DESCRIPTOR_LEN>,
    /// For each class: the slab that last had room, how many have, and a bit for each that has.
    classes: SharedBytes,
    class_len: usize,
    /// Where a search for free chunks starts.
    cursor: Word,
    /// The fewest chunks that a search has failed to find since objects last freed any, or 0.
    lacking: Word,
}

impl Slabs {
    /// The bytes of the descriptors, and of the classes.
    pub(super) fn lens(view: &View) -> [u64; 2] {
        let (chunks, classes) = (view.chunks() as u64, classes::count(view.header().chunk_size));
        [chunks * DESCRIPTOR_LEN as u64, classes as u64 * (8 + Bits::len_for(chunks))]
    }

    pub(super) fn new(view: &View, parts: [SharedBytes; 2], cursor: Word, lacking: Word) -> Self {
        let ([descriptors, classes], class_len) = (parts, 8 + view.chunks().div_ceil(32) * 4);
        Self { descriptors: Blocks::new(descriptors), classes, class_len, cursor, lacking }
    }

    #[inline]
    pub(super) fn descriptor(&self, start: usize) -> Option<Descriptor> {
        self.descriptors.get(start).map(|bytes| Descriptor::new(start, bytes))
    }

    /// The slab at `start` as it seems to be, without its claim.
    #[inline]
    pub(super) fn peek(&self, view: &View, start: usize) -> Option<Slab> {
        self.descriptor(start)?.slab(view)
    }

    #[inline]
    fn class(&self, class: u32) -> Option<(Word, Word, Bits)> {
        let bytes = (class != LARGE)
            .then(|| self.classes.part(class as usize * self.class_len, self.class_len))?;
        Some((bytes.word(0), bytes.word(4), Bits::new(bytes.rest(8))))
    }

    /// Claims the slab at `start`, if there is one, and repairs what a dead process left of it.
    #[inline(always)]
    pub(super) fn claim(
        &self,
        view: &View,
        me: PeerId,
        start: usize,
    ) -> Result<Option<Claimed>, Busy> {
        let Some(descriptor) = self.descriptor(start) else { return Ok(None) };
        let slab = self.claim_descriptor(view, me, descriptor)?;
        if slab.is_none() {
            descriptor.claim().release();
        }
        Ok(slab.map(Claimed))
    }

    #[inline(always)]
    fn claim_descriptor(
        &self,
        view: &View,
        me: PeerId,
        at: Descriptor,
    ) -> Result<Option<Slab>, Busy> {
        let taken = at.claim().try_take(view, me).ok_or(Busy)?;
        let slab = at.slab(view);
        if taken == Taken::FromTheDead {
            match &slab {
                Some(slab) => self.repair(slab),
                None => self.dissolve(view, at),
            }
        }
        Ok(slab)
    }

    #[cold]
    pub(super) fn repair(&self, slab: &Slab) {
        slab.recount();
        self.list(slab, slab.has_room());
    }

    /// Records whether the slab has room.
    #[inline]
    fn list(&self, slab: &Slab, has_room: bool) {
        let Some((last, count, open)) = self.class(slab.shape().class) else { return };
        let start = slab.descriptor().start();
        match (open.contains(start), has_room) {
            (false, true) => {
                // In this order a kill leaves the count too high, which only costs searches.
                count.fetch_add(1, AcqRel);
                open.insert(start);
                last.store(start as u32, Relaxed);
            }
            (true, false) => {
                open.remove(start);
                count.fetch_sub(1, AcqRel);
            }
            _ => {}
        }
    }

    /// Puts the record in the slab at `start`, if that serves it and has room.
    #[inline]
    pub(super) fn put_at(
        &self,
        view: &View,
        me: PeerId,
        start: usize,
        record: Record,
        wanted: Shape,
    ) -> Result<bool, Busy> {
        let slab = self.claim(view, me, start)?.filter(|slab| slab.shape().serves(wanted));
        Ok(slab.is_some_and(|slab| self.put(&slab, record)))
    }

    #[inline]
    fn put(&self, slab: &Slab, record: Record) -> bool {
        let is_in = slab.put(record);
        self.list(slab, is_in && slab.has_room());
        is_in
    }

    /// Puts the record in some slab of its class that has room.
    pub(super) fn put_in_class(
        &self,
        view: &View,
        me: PeerId,
        record: Record,
        wanted: Shape,
    ) -> Result<bool, Busy> {
        let class = self.class(wanted.class).filter(|(_, count, _)| count.load(Relaxed) != 0);
        let Some((last, _, open)) = class else { return Ok(false) };
        let mut outcome = Ok(false);
        for start in open.members(last.load(Relaxed) as usize) {
            match self.put_at(view, me, start, record, wanted) {
                Ok(true) => {
                    if last.load(Relaxed) != start as u32 {
                        last.store(start as u32, Relaxed);
                    }
                    return Ok(true);
                }
                Ok(false) => {}
                Err(Busy) => outcome = Err(Busy),
            }
        }
        outcome
    }

    /// Whether a search for that many free chunks has failed, and objects have freed none since.
    pub(super) fn is_lacking(&self, chunks: usize) -> bool {
        (1..=chunks).contains(&(self.lacking.load(Relaxed) as usize))
    }

    /// Has the next search for free chunks start here.
    pub(super) fn look_from(&self, chunk: usize) {
        self.cursor.store(chunk as u32, Relaxed);
    }

    /// The chunks where a slab of that many was last made or freed, and a few more.
    pub(super) fn near_cursor(&self, chunks: usize, among: &Range<usize>) -> Range<usize> {
        let cursor = (self.cursor.load(Relaxed) as usize).min(among.end);
        cursor..among.end.min(cursor + chunks + 64)
    }

    /// Puts the record in a new slab, somewhere `among` those chunks.
    pub(super) fn put_in_new(
        &self,
        view: &View,
        me: PeerId,
        record: Record,
        shape: Shape,
        among: Range<usize>,
    ) -> Result<bool, Busy> {
        let cursor = (self.cursor.load(Relaxed) as usize).max(among.start).min(among.end);
        let mut outcome = Ok(false);
        for mut part in [cursor..among.end, among.start..among.end.min(cursor + shape.chunks)] {
            while let Some(start) = runs::find_free(view, part.clone(), shape.chunks) {
                if self.make_at(view, me, start, record, shape) {
                    self.look_from(start + shape.chunks);
                    return Ok(true);
                }
                (part.start, outcome) = (start + 1, Err(Busy));
            }
        }
        outcome
    }

    pub(super) fn set_lacking(&self, chunks: usize) {
        if !self.is_lacking(chunks) {
            self.lacking.store(chunks as u32, Relaxed);
        }
    }

    fn make_at(&self, view: &View, me: PeerId, start: usize, record: Record, shape: Shape) -> bool {
        let Some(at) = self.descriptor(start) else { return false };
        let Ok(found) = self.claim_descriptor(view, me, at) else { return false };
        let made = found.is_none().then(|| at.make(view, shape)).flatten();
        let is_in = made.is_some_and(|slab| self.put(&slab, record));
        at.claim().release();
        is_in
    }

    /// Frees the record's slot.
    #[inline]
    pub(super) fn take_out(&self, slab: &Slab, record: Record, offset: u64) {
        slab.take_out(record, offset);
        self.list(slab, slab.has_room());
    }

    /// Gives an empty slab's chunks back to the region.
    pub(super) fn free(&self, view: &View, slab: &Slab) {
        self.list(slab, false);
        self.dissolve(view, slab.descriptor());
    }

    pub(super) fn dissolve(&self, view: &View, at: Descriptor) {
        at.dissolve(view);
        self.cursor.fetch_min(at.start() as u32, Relaxed);
        self.lacking.store(0, Relaxed);
    }

    /// Frees the slab at `start` if it is empty, and says whether it was.
    pub(super) fn trim(&self, view: &View, me: PeerId, start: usize) -> Result<bool, Busy> {
        let slab = self.claim(view, me, start)?.filter(|slab| slab.is_empty());
        Ok(slab.inspect(|slab| self.free(view, slab)).is_some())
    }

    /// Forgets which slabs have room, while no process uses the table.
    pub(super) fn reset(&self) {
        clear(self.classes);
    }
}
