//! What hits and releases use, with no lock.

use super::ages::Clock;
use super::entry::{DEVICE, EntryRef, HEAP, HazardSlot, Hazards, KEEP, LIVE};
use super::notifier::Subscription;
use super::request::Request;
use crate::range_index::RangeIndex;

/// A hold on an entry: by a hazard slot, or else counted in the entry.
#[derive(Clone, Copy)]
pub(super) struct Hold<'a> {
    entry: EntryRef,
    slot: Option<&'a HazardSlot>,
}

impl Hold<'_> {
    /// A hold that the entry has counted.
    pub(super) fn counted(entry: EntryRef) -> Self {
        Self { entry, slot: None }
    }

    #[inline(always)]
    pub(super) fn entry(self) -> EntryRef {
        self.entry
    }

    /// Ends the hold, and says whether the entry may now have to be deregistered.
    #[inline(always)]
    pub(super) fn release(self) -> bool {
        self.slot.is_none_or(HazardSlot::clear) && self.entry.state.release()
    }
}

/// Each part keeps its own invariants. A hit may hold an entry for a moment and then
/// find that it will not do. It gives such a hold to `back_out`, as it may be the entry's last.
pub(super) struct ReadSide {
    /// Hears from the global allocator, and posts to `subscription`, so it is dropped before that.
    pub heap: Option<Subscription>,
    /// Before the index, so that notifiers have left that before it is dropped.
    pub subscription: Subscription,
    pub index: RangeIndex<EntryRef>,
    pub clock: Clock,
    pub hazards: Hazards,
}

impl ReadSide {
    /// Those that must hear of changes to the memory of `entry`.
    #[inline]
    pub(super) fn listeners_of(&self, entry: EntryRef) -> impl Iterator<Item = &Subscription> {
        core::iter::once(&self.subscription)
            .chain(self.heap.as_ref().filter(|_| entry.state.has(HEAP)))
    }

    /// The common hit, on an entry with `flags`, small enough to inline. `None` says nothing: [`hit`](Self::hit) may succeed.
    #[inline(always)]
    pub(super) fn quick_hit(
        &self,
        (addr, len, flags): (usize, usize, usize),
        back_out: impl Fn(Hold<'_>),
    ) -> Option<Hold<'_>> {
        let (slot, flags) = (&self.hazards.slots()[0], LIVE | flags);
        if let Some(entry) = self.index.guess(addr)
            && slot.take(entry)
        {
            let hold = Hold { entry, slot: Some(slot) };
            if entry.state.confirm() & (flags | KEEP | DEVICE) == flags | KEEP
                && entry.covers(addr, len)
            {
                return Some(self.count_hit(hold));
            }
            back_out(hold);
        }
        self.host_hit(addr, len, flags, back_out)
    }

    /// The rest of a quick hit: for a range of a rarer size, or a thread that has a guard already.
    #[inline(never)]
    fn host_hit(
        &self,
        addr: usize,
        len: usize,
        flags: usize,
        back_out: impl Fn(Hold<'_>),
    ) -> Option<Hold<'_>> {
        let entry = self.index.find(addr, Some)?;
        self.secure(entry, flags, || !entry.state.has(DEVICE) && entry.covers(addr, len), &back_out)
    }

    /// Holds `entry` for one range of many, which would use up the hazard slots. The caller has
    /// read the inbox, and counts the hit.
    #[inline(always)]
    pub(super) fn hold_counted(
        &self,
        entry: EntryRef,
        (addr, len, flags): (usize, usize, usize),
        back_out: impl Fn(Hold<'_>),
    ) -> Option<Hold<'_>> {
        let hold = entry.state.try_hold(LIVE | flags).then(|| Hold::counted(entry))?;
        if entry.state.has(DEVICE) || !entry.covers(addr, len) {
            back_out(hold);
            return None;
        }
        self.clock.note_hit(entry);
        Some(hold)
    }

    /// Any hit. The caller has read the inbox.
    pub(super) fn hit(
        &self,
        request: &Request,
        shortest_piece: usize,
        back_out: impl Fn(Hold<'_>),
    ) -> Option<Hold<'_>> {
        let flags = LIVE | request.flags();
        self.index.find(request.addr, |entry| {
            if !entry.state.has(flags) || !request.fits(entry, shortest_piece) {
                return None;
            }
            self.secure(entry, flags, || request.accepts(entry, shortest_piece), &back_out)
        })
    }

    /// Holds an entry that has `flags`, if it `will_do` once it can no longer change.
    #[inline(always)]
    fn secure(
        &self,
        entry: EntryRef,
        flags: usize,
        will_do: impl FnOnce() -> bool,
        back_out: &impl Fn(Hold<'_>),
    ) -> Option<Hold<'_>> {
        // The last release of an entry that is not kept must be noticed, so that is counted.
        let slots = if entry.state.has(KEEP) { &self.hazards.slots()[..] } else { &[] };
        let slot = slots.iter().find(|slot| slot.is_empty() && slot.take(entry));
        let is_held = match slot {
            Some(_) => entry.state.confirm() & (flags | KEEP) == flags | KEEP,
            None if entry.state.try_hold(flags) => true,
            None => return None,
        };
        if !is_held || !will_do() {
            back_out(Hold { entry, slot });
            return None;
        }
        Some(self.count_hit(Hold { entry, slot }))
    }

    #[inline(always)]
    pub(super) fn count_hit<'a>(&self, hold: Hold<'a>) -> Hold<'a> {
        match hold.slot {
            Some(slot) => slot.count_hit(),
            None => self.hazards.count_hits(1),
        }
        self.clock.note_hit(hold.entry);
        hold
    }
}
