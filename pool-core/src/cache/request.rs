//! What a caller asked for, and which entries will do for it.

use core::ptr::NonNull;

use super::device;
use super::entry::{DEVICE, EntryRef, HEAP, rights};
use crate::segment::Occasion;
use crate::{Access, Error, MemoryKind, Segment};

/// Its range is not empty and does not wrap.
#[derive(Clone, Copy)]
pub(super) struct Request {
    pub addr: usize,
    pub len: usize,
    pub access: Access,
    /// The device allocation that holds the range.
    pub allocation: Option<Segment>,
    /// The start and end of the heap block that holds the range, if its free will be reported.
    pub block: Option<(usize, usize)>,
    pub purpose: Purpose,
    /// A pool's memory, which may go away unannounced, asked for with rights that the pool lacks.
    pub is_pooled: bool,
    /// The monitor may not have reported everything yet, so no entry can be trusted for it, and
    /// what is registered for it serves that one use.
    pub is_unsure: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Purpose {
    /// One registration must cover the range.
    Whole,
    /// A registration of the front of the range will do.
    Piece,
    /// The same, and it is going to be made persistent.
    PersistentPiece,
}

impl Request {
    #[inline]
    pub(super) fn end(&self) -> usize {
        self.addr + self.len
    }

    #[inline]
    pub(super) fn takes_piece(&self) -> bool {
        self.purpose != Purpose::Whole
    }

    #[inline]
    pub(super) fn will_persist(&self) -> bool {
        self.purpose == Purpose::PersistentPiece
    }

    #[inline]
    pub(super) fn is_heap(&self) -> bool {
        self.block.is_some()
    }

    pub(super) fn is_device(&self) -> bool {
        self.allocation.is_some_and(|it| it.kind() == MemoryKind::Device)
    }

    /// The monitor has not been asked about a heap block, so only a heap entry will do for one.
    #[inline]
    fn needs(&self) -> usize {
        rights(self.access) | if self.is_heap() { HEAP } else { 0 }
    }

    #[inline]
    pub(super) fn flags(&self) -> usize {
        self.needs() | if self.allocation.is_some() { DEVICE } else { 0 }
    }

    /// Whether `entry`, which is held or locked, is of the same device allocation, or of none.
    #[inline]
    pub(super) fn is_same_memory(&self, entry: EntryRef) -> bool {
        match &self.allocation {
            Some(it) => entry.state.has(DEVICE) && device::is_unchanged(it, &entry.segment()),
            None => !entry.state.has(DEVICE),
        }
    }

    /// Whether an overlapping `entry` is known to be of memory that has gone. A newer chunk says
    /// nothing against an entry that may lie beside it.
    pub(super) fn outdates(&self, entry: EntryRef) -> bool {
        let are_chunks =
            || self.allocation.is_some_and(|it| it.is_chunks()) && entry.segment().is_chunks();
        !self.is_same_memory(entry) && (entry.covers(self.addr, self.len) || !are_chunks())
    }

    /// Whether `start..end` stays in the device memory that the driver was asked about, if any.
    pub(super) fn may_reach(&self, (start, end): (usize, usize)) -> bool {
        self.allocation.is_none_or(|it| it.addr() <= start && end <= it.addr() + it.len())
    }

    /// Whether the range and the rights of `entry` will do.
    #[inline]
    pub(super) fn fits(&self, entry: EntryRef, shortest_piece: usize) -> bool {
        let is_piece = self.takes_piece() && entry.len() >= shortest_piece;
        !self.is_unsure
            && entry.state.has(self.needs())
            && entry.covers(self.addr, if is_piece { 1 } else { self.len })
    }

    /// Whether `entry`, which is held or locked, will do.
    #[inline]
    pub(super) fn accepts(&self, entry: EntryRef, shortest_piece: usize) -> bool {
        self.fits(entry, shortest_piece) && self.is_same_memory(entry)
    }

    /// How the registration of `entry` relates to this request.
    pub(super) fn occasion(&self, entry: EntryRef, are_all_persistent: bool) -> Occasion {
        let narrow = |bytes: usize| bytes.try_into().unwrap_or(0);
        let head = narrow(self.addr.saturating_sub(entry.start()));
        let tail = narrow(entry.end().saturating_sub(self.end()));
        Occasion { padding: (head, tail), is_brief: !are_all_persistent && !self.will_persist() }
    }

    /// `start..end` of the same memory.
    pub(super) fn segment(
        &self,
        start: usize,
        end: usize,
        page_size: usize,
    ) -> Result<Segment, Error> {
        let Some(allocation) = self.allocation else {
            let ptr = NonNull::new(core::ptr::with_exposed_provenance_mut(start));
            let ptr = ptr.ok_or_else(|| Error::invalid("the range starts at address 0"))?;
            return Ok(Segment::new(ptr, end - start).with_page_size(page_size));
        };
        let offset = start.checked_sub(allocation.addr());
        offset.and_then(|offset| allocation.slice(offset, end - start)).ok_or_else(|| {
            Error::invalid("the aligned range does not lie inside one device allocation")
                .with_request(end - start)
                .with_limit("the allocation", allocation.len())
        })
    }
}
