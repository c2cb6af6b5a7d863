//! Entering and leaving the table, and tidying up after those who died in it.

use super::life::{free_spare, recover, settle};
use super::runs;
use super::table::Table;
use crate::shm::seats::PeerId;
use crate::shm::step::step;
use crate::sync::atomic::Ordering::{AcqRel, Relaxed};

/// From now until it leaves, the death of `me` leads to a sweep.
pub(super) fn enter(table: &Table, me: PeerId) {
    table.holds.enter(me, || {
        table.sweeps().ask();
        step("enter: noted");
    });
    // Seats start far apart, so that they seldom want the same record.
    let seats = table.view.header().seats;
    let start = table.capacity() / seats * me.seat();
    table.notes(me.seat()).record.store(start as u32, Relaxed);
    step("enter: entered");
}

pub(super) fn leave(table: &Table, me: PeerId) {
    retry(table, me);
    free_spare(table, me, table.notes(me.seat()).spare.swap(0, AcqRel));
    table.holds.leave(me);
}

/// Ends the objects that had to be left for later, and says whether there were any.
pub(super) fn retry(table: &Table, me: PeerId) -> bool {
    table.retries().run(|| {
        for index in table.deferred.members(0) {
            table.deferred.remove(index);
            table.records.get(index).into_iter().for_each(|record| settle(table, me, record));
        }
    })
}

/// Frees what only the dead had a use for, and says whether it had to look. That takes time in
/// proportion to the objects and the chunks.
pub(super) fn sweep(table: &Table, me: PeerId) -> bool {
    for (seat, dead) in table.holds.dead(&table.view) {
        table.sweeps().ask();
        step("sweep: asked");
        table.holds.mark_noted(seat, dead);
    }
    table.sweeps().run(|| {
        table.records.in_use(0).for_each(|record| recover(table, me, record));
        step("sweep: records");
        for start in runs::starts(&table.view) {
            let is_claimed = table.slabs.descriptor(start).and_then(|at| at.claim().holder());
            let is_empty = || table.slabs.peek(&table.view, start).is_none_or(|it| it.is_empty());
            // A live process that has the claim of an empty slab fills it, keeps it or frees it.
            if is_claimed.is_some() || is_empty() {
                let _ = table.slabs.trim(&table.view, me, start);
            }
        }
    })
}

/// Frees all that is in no one's use, and says whether there may be more room now.
pub(super) fn tidy(table: &Table, me: PeerId) -> bool {
    let mut has_changed = sweep(table, me) | retry(table, me);
    for spare in table.holds.seats().map(|seat| table.notes(seat).spare) {
        has_changed |= spare.load(Relaxed) != 0 && free_spare(table, me, spare.swap(0, AcqRel));
    }
    has_changed
}

/// [`tidy`] for a seat that need not have entered. No other thread may enter for it meanwhile.
pub(in crate::shm) fn tidy_as_guest(table: &Table, me: PeerId) -> bool {
    if table.holds.has_entered(me) {
        return tidy(table, me);
    }
    enter(table, me);
    let has_changed = tidy(table, me);
    leave(table, me);
    has_changed
}

impl Table {
    /// Whether tidying might free something, going by the deaths that are known.
    pub(in crate::shm) fn is_untidy(&self) -> bool {
        self.sweeps().is_due()
            || self.retries().is_due()
            || self.holds.dead(&self.view).next().is_some()
            || self.holds.seats().any(|seat| self.notes(seat).spare.load(Relaxed) != 0)
    }
}
