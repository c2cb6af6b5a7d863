//! The end of an object, which whoever comes last carries out.
//!
//! Removing an object, letting go of it and giving up its record's claim are each followed by
//! [`settle`]. Every step of the end can be repeated, so a survivor finishes what a dead process began.

use super::claim::{Taken, is_gone};
use super::record::{Phase, Record};
use super::slabs::Busy;
use super::table::{Chore, Table};
use crate::shm::seats::PeerId;
use crate::shm::step::step;
use crate::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

/// How often a slab's claim is tried before the work is left for later. It is held for nanoseconds.
const TRIES: usize = if cfg!(loom) { 1 } else { 32 };

impl Chore {
    pub(super) fn ask(self) {
        self.asked.fetch_add(1, AcqRel);
    }

    /// Does the work if it is due, and says whether it was.
    pub(super) fn run(self, work: impl FnOnce()) -> bool {
        let asked = self.asked.load(Acquire);
        let is_due = self.done.load(Acquire) != asked;
        if is_due {
            work();
            self.done.store(asked, Release);
        }
        is_due
    }

    pub(super) fn is_due(self) -> bool {
        self.done.load(Acquire) != self.asked.load(Acquire)
    }
}

/// Ends the object if it is removed and has no holder.
#[inline]
pub(super) fn settle(table: &Table, me: PeerId, record: Record) {
    if record.state().phase() == Phase::Removed {
        settle_removed(table, me, record);
    }
}

fn settle_removed(table: &Table, me: PeerId, record: Record) {
    // A round is repeated only if the record has had another whole life meanwhile.
    for _ in 0..TRIES + 2 {
        let state = record.state();
        if state.phase() != Phase::Removed
            || table.holds.is_held(&table.view, record.index())
            || !take_claim(table, me, record)
        {
            return;
        }
        step("end: claimed");
        if record.state() == state {
            return end(table, me, record);
        }
        record.claim().give_up();
    }
    defer(table, record);
}

/// Takes a record's claim. If that was a dead writer's, its object counts as removed.
#[inline]
pub(super) fn take_claim(table: &Table, me: PeerId, record: Record) -> bool {
    let taken = record.claim().try_take(&table.view, me);
    if taken == Some(Taken::FromTheDead) {
        match record.state() {
            now if now.is_unsealed() => _ = record.change(now, Phase::Removed),
            now if now.phase() == Phase::Free => table.records.mark(record, false),
            _ => {}
        }
    }
    taken.is_some()
}

/// Gives up a record's claim, and does what was left to its holder.
#[inline]
pub(super) fn give_up(table: &Table, me: PeerId, record: Record) {
    record.claim().give_up();
    settle(table, me, record);
}

/// Ends an unsealed object for its writer, who has its claim.
pub(super) fn abandon(table: &Table, me: PeerId, record: Record) {
    // If this fails, a rival for the name has just done the same.
    record.change(record.state(), Phase::Removed);
    step("end: abandoned");
    end(table, me, record);
}

/// Frees the name, the bytes and the record of a removed object with no holder, and its claim.
fn end(table: &Table, me: PeerId, record: Record) {
    if let Some(key) = record.key(&mut None) {
        table.names.remove(&key, record.index());
        step("end: unnamed");
    }
    if (0..TRIES)
        .all(|_| free_bytes(table, me, record).inspect_err(|_| core::hint::spin_loop()).is_err())
    {
        record.claim().release();
        return defer(table, record);
    }
    step("end: bytes freed");
    if record.end() {
        step("end: record freed");
        table.records.mark(record, false);
        table.notes(me.seat()).record.store(record.index(), Relaxed);
        if table.lacking_records().load(Relaxed) != 0 {
            table.lacking_records().store(0, Relaxed);
        }
        step("end: unmarked");
    }
    record.claim().release();
}

#[cold]
fn defer(table: &Table, record: Record) {
    table.deferred.insert(record.index() as usize);
    table.retries().ask();
}

/// A slab that this empties becomes the seat's spare, so that replacing an object takes no chunks.
fn free_bytes(table: &Table, me: PeerId, record: Record) -> Result<(), Busy> {
    let Some(place) = record.place() else { return Ok(()) };
    let Some(slab) = table.slabs.claim(&table.view, me, place.slab)? else { return Ok(()) };
    table.slabs.take_out(&slab, record, place.offset);
    if !slab.is_empty() {
        return Ok(());
    }
    if slab.shape().chunks > table.view.chunks() / 16 {
        table.slabs.free(&table.view, &slab);
        return Ok(());
    }
    let (spare, new) = (table.notes(me.seat()).spare, place.slab as u32 + 1);
    let old = spare.swap(new, AcqRel);
    drop(slab);
    step("end: spare kept");
    if old != new {
        free_spare(table, me, old);
    }
    Ok(())
}

/// Frees a slab that has just ceased to be a spare, unless it is in use again.
pub(super) fn free_spare(table: &Table, me: PeerId, spare: u32) -> bool {
    let Some(start) = (spare as usize).checked_sub(1) else { return false };
    for _ in 0..TRIES {
        // Whoever empties it once more sees to it.
        if !table.slabs.descriptor(start).is_some_and(|at| at.seems_empty()) {
            return false;
        }
        match table.slabs.trim(&table.view, me, start) {
            Ok(is_freed) => return is_freed,
            Err(Busy) => core::hint::spin_loop(),
        }
    }
    // Any seat's word will do to remember it, and a sweep would cost far more.
    let mut words = (0..table.holds.seats().end).map(|seat| table.notes(seat).spare);
    if !words.any(|word| word.compare_exchange(0, spare, AcqRel, Relaxed).is_ok()) {
        table.sweeps().ask();
    }
    false
}

/// Finishes or undoes whatever a process that is gone has left of this record.
pub(super) fn recover(table: &Table, me: PeerId, record: Record) {
    // The state is read first, so a claim seen on an unsealed object is its writer's.
    let state = record.state();
    if !record.claim().holder().is_some_and(|holder| is_gone(&table.view, holder)) {
        return settle(table, me, record);
    }
    // The name is free before the claim changes hands, or it would seem to have a live writer.
    if state.is_unsealed() {
        record.change(state, Phase::Removed);
        step("sweep: removed");
    }
    if take_claim(table, me, record) {
        give_up(table, me, record);
    }
}
