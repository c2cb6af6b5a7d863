//! The ring to one peer with the fragments in flight through it, and how a message is cut up.

use alloc::collections::VecDeque;

use super::free_lists::{Class, EAGER, FreeLists, LARGE, Slot};
use super::payload::Unsent;
use crate::shm::copy::gains_from_prefetch;
use crate::shm::errors::Damage;
use crate::shm::ring::{Portion, Writer};
use crate::shm::shared_bytes::SharedBytes;

/// How far an attempt to send got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Sent {
    All,
    /// The rest must wait until this peer hands something back.
    Blocked,
    /// The rest wants a fragment that the free list lacks.
    NeedsFragment(Class),
    /// The loan wants a place in the table that the ring does not have yet.
    NeedsLoanTable,
}

pub(super) struct OutRing {
    writer: Writer,
    /// The lower of our inline limit and the longest message that the peer takes.
    inline_limit: usize,
    /// Fragments that the peer may be reading, each with the position after its record.
    in_flight: VecDeque<(u32, Slot)>,
    /// By class.
    in_flight_counts: [usize; 2],
}

impl OutRing {
    pub(super) fn new(writer: Writer, inline_limit: usize) -> Self {
        Self { writer, inline_limit, in_flight: VecDeque::new(), in_flight_counts: [0; 2] }
    }

    #[inline]
    pub(super) fn writer(&self) -> &Writer {
        &self.writer
    }

    #[inline]
    pub(super) fn writer_mut(&mut self) -> &mut Writer {
        &mut self.writer
    }

    pub(super) fn into_writer(self) -> Writer {
        self.writer
    }

    /// Sends a short message if it is known to fit.
    #[inline(always)]
    pub(super) fn send_inline(
        &mut self,
        tag: u8,
        len: usize,
        fill: impl FnOnce(SharedBytes),
    ) -> bool {
        let fits = len <= self.inline_limit && self.writer.has_room(len);
        if fits {
            self.writer.inline(Portion::Whole, tag, len, fill);
        }
        fits
    }

    pub(super) fn has_in_flight(&self) -> bool {
        !self.in_flight.is_empty()
    }

    /// Reads the credit, and frees the fragments that it covers.
    pub(super) fn free_credited(&mut self, free: &mut FreeLists) -> Result<(), Damage> {
        self.writer.refresh()?;
        while let Some((_, slot)) =
            self.in_flight.pop_front_if(|(end, _)| self.writer.is_past(*end))
        {
            self.in_flight_counts[slot.class] -= 1;
            free.push(slot);
        }
        Ok(())
    }

    /// Frees every fragment, since the peer is done with the ring.
    pub(super) fn free_all(&mut self, free: &mut FreeLists) {
        self.in_flight.drain(..).for_each(|(_, slot)| free.push(slot));
    }

    /// Makes room for a record. Positions wrap, so fragments are freed at every lap at the latest.
    #[inline]
    pub(super) fn make_room(&mut self, len: usize, free: &mut FreeLists) -> Result<bool, Damage> {
        if self.writer.has_room(len) {
            return Ok(true);
        }
        self.free_credited(free)?;
        self.writer.make_room(len)
    }

    /// Sends a fragment that the caller has filled, if there is room for it. That saves a copy, so one
    /// peer may tie up three windows of them.
    #[inline]
    pub(super) fn send_filled(
        &mut self,
        tag: u8,
        (slot, len): (Slot, usize),
        free: &mut FreeLists,
    ) -> Result<bool, Damage> {
        let Some(&in_flight) = self.in_flight_counts.get(slot.class) else { return Ok(false) };
        let most = 3 * free.window(slot.class);
        if in_flight >= most {
            self.free_credited(free)?;
        }
        let fits = self.in_flight_counts[slot.class] < most
            && self.make_room(Writer::REFERENCE_LEN, free)?;
        if fits {
            self.send_fragment(Portion::Whole, tag, slot, len);
        }
        Ok(fits)
    }

    #[inline]
    fn send_fragment(&mut self, portion: Portion, tag: u8, slot: Slot, len: usize) {
        self.writer.fragment(portion, tag, slot.bytes.part(0, len));
        self.in_flight.push_back((self.writer.position(), slot));
        self.in_flight_counts[slot.class] += 1;
    }

    /// Prefetches the next eager fragment, whose cache lines its last reader holds, while the
    /// message just sent is on its way. The next message is guessed to be as long.
    #[inline]
    fn prefetch_next(&mut self, free: &mut FreeLists, len: usize) {
        if !free.has(EAGER) {
            // This send has succeeded, so damage is left for the next.
            let _ = self.free_credited(free);
        }
        if let Some(next) = free.next(EAGER) {
            next.part(0, len).prefetch_to_write();
        }
    }

    /// Sends as much as there is room for. If `is_exhausted`, the free lists cannot be refilled.
    #[inline]
    pub(super) fn push(
        &mut self,
        tag: u8,
        unsent: &mut Unsent<'_>,
        free: &mut FreeLists,
        is_exhausted: bool,
    ) -> Result<Sent, Damage> {
        loop {
            let portion = if unsent.has_begun() { Portion::Piece } else { Portion::Whole };
            let mut len = unsent.len().min(free.largest());
            let class = if unsent.has_begun() { LARGE } else { free.class_for(len) };
            let mut is_inline = unsent.len() <= self.inline_limit;
            if !is_inline {
                let window = free.window(class);
                if !free.has(class) || self.in_flight_counts[class] >= window {
                    self.free_credited(free)?;
                }
                let in_flight = self.in_flight_counts[class];
                if in_flight >= window || is_exhausted && in_flight > 0 && !free.has(class) {
                    return Ok(Sent::Blocked);
                }
                if !free.has(class) {
                    if !is_exhausted {
                        return Ok(Sent::NeedsFragment(class));
                    }
                    // Other peers, perhaps stopped, hold every fragment, so the ring carries pieces.
                    is_inline = true;
                    len = len.min(Writer::max_inline(self.writer.ring().len()));
                }
            }
            let must_begin = !unsent.has_begun() && len < unsent.len();
            let record = if is_inline && !must_begin { len } else { Writer::REFERENCE_LEN };
            if !self.make_room(record, free)? {
                return Ok(Sent::Blocked);
            }
            if must_begin {
                self.writer.begin(tag, unsent.len() as u32);
                unsent.begin();
                continue;
            }
            if is_inline {
                self.writer.inline(portion, tag, len, |to| unsent.copy_next(to));
            } else if let Some(slot) = free.pop(class) {
                unsent.copy_next(slot.bytes.part(0, len));
                self.send_fragment(portion, tag, slot, len);
                if class == EAGER && gains_from_prefetch(len) {
                    self.prefetch_next(free, len);
                }
            }
            if unsent.len() == 0 {
                return Ok(Sent::All);
            }
        }
    }
}
