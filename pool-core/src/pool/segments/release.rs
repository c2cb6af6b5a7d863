//! Takes idle mappings out of a pool: deregisters them, and gives them back to the source.

use super::{Mapping, RETIRED, Role};
use crate::Error;
use crate::pool::errand::Errand;
use crate::pool::inner::{Inner, State};
use crate::pool::poison;
use crate::pool::record::{List, Rec};
use crate::sync::atomic::Ordering::Acquire;

/// Mappings that are in none of the pool's lists while a backend runs. If it panics they are
/// withheld, and the first for good, since what the backend had done to that one is unknown.
pub(super) struct InHand<'a> {
    pool: &'a Inner,
    mappings: List<Mapping>,
}

impl<'a> InHand<'a> {
    pub(super) fn new(pool: &'a Inner, mapping: Rec<Mapping>) -> Self {
        let mappings = List::default();
        mappings.push(mapping);
        Self { pool, mappings }
    }

    /// Runs `call` on the first mapping, and then gives that up.
    pub(super) fn next<R>(
        &self,
        call: impl FnOnce(Rec<Mapping>) -> R,
    ) -> Option<(Rec<Mapping>, R)> {
        let result = call(self.mappings.first()?);
        Some((self.mappings.pop()?, result))
    }
}

impl Drop for InHand<'_> {
    fn drop(&mut self) {
        let Some(first) = self.mappings.first() else { return };
        let state = self.pool.state.lock();
        first.is_tainted.set(true);
        while let Some(mapping) = self.mappings.pop() {
            state.withheld.push(mapping);
        }
    }
}

impl State {
    pub(super) fn remove_from_heap(&mut self, mapping: Rec<Mapping>) {
        for segment in mapping.segments.iter() {
            if let Some(handle) = segment.heap_handle.take() {
                self.heap.remove_segment(handle);
            }
        }
    }

    fn is_due(&self, mapping: &Mapping) -> bool {
        self.is_ending || mapping.role.get() == Role::Own
    }

    /// Whether a look-up has kept a mapping that is due.
    pub(in crate::pool) fn has_overdue(&self) -> bool {
        self.idle > 0
            && self.mappings.iter().any(|mapping| mapping.is_idle() && self.is_due(&mapping))
    }

    /// Takes a mapping out of service, unless a block or a look-up is using it.
    pub(super) fn uninstall(&mut self, mapping: Rec<Mapping>) -> bool {
        if !mapping.is_idle() {
            return false;
        }
        if let Some(pinned) = mapping.segments.iter().position(|segment| !segment.leave_service()) {
            mapping.segments.iter().take(pinned).for_each(|segment| segment.enter_service());
            return false;
        }
        self.remove_from_heap(mapping);
        self.unlist(mapping);
        self.idle -= mapping.held;
        true
    }

    fn unlist(&mut self, mapping: Rec<Mapping>) {
        for segment in mapping.segments.iter() {
            let range = segment.range();
            poison::mark(self.pool.config.is_host, range.as_ptr(), range.len(), true);
            self.pool.segments.remove(&mut self.segment_writer, segment);
            self.segment_count -= 1;
        }
        self.mappings.remove(mapping);
    }

    /// For the end of the pool, when no block is live and every look-up is over or forgotten.
    pub(in crate::pool) fn abandon_mappings(&mut self) {
        for mapping in self.mappings.iter() {
            for segment in mapping.segments.iter() {
                segment.pins.swap(RETIRED, Acquire);
            }
            self.unlist(mapping);
            self.withheld.push(mapping);
        }
    }
}

impl Inner {
    /// Releases the idle mappings that `choose` picks, and returns the bytes that went back. The
    /// caller keeps the pool from ending.
    pub(in crate::pool) fn release_where(
        &self,
        mut choose: impl FnMut(&State, &Mapping) -> bool,
    ) -> Result<usize, Error> {
        let takes_back = self.backend().source.takes_back();
        let mut state = self.state.lock();
        let chosen = List::default();
        if state.idle > 0 && (takes_back || state.is_ending) {
            for mapping in state.mappings.iter() {
                if mapping.is_idle() && choose(&state, &mapping) && state.uninstall(mapping) {
                    chosen.push(mapping);
                }
            }
        }
        drop(state);
        self.dispose_all(chosen)
    }

    /// Releases what should go as soon as it is idle. A failure shows in the stats as withheld.
    pub(in crate::pool) fn release_due(&self) {
        let _ = self.release_where(State::is_due);
    }

    /// Before the pool grows: what was cut for one block and is idle has proved too small.
    pub(in crate::pool) fn release_fitted(&self) {
        let _ = self.release_where(|_, mapping| mapping.role.get() != Role::Common);
    }

    /// Tries again to release what was withheld.
    pub(in crate::pool) fn release_withheld(&self) -> Result<usize, Error> {
        let withheld = self.state.lock().withheld.take();
        self.dispose_all(withheld)
    }

    /// Goes on after a failure, and reports the first.
    fn dispose_all(&self, mappings: List<Mapping>) -> Result<usize, Error> {
        let _errand = mappings.first().map(|_| Errand::new(self));
        let (in_hand, mut result) = (InHand { pool: self, mappings }, Ok(0));
        while let Some((mapping, undone)) = in_hand.next(|mapping| self.undo(mapping)) {
            let released = self.account(mapping, undone);
            result = result.and_then(|total| Ok(total + released?));
        }
        result
    }

    /// Undoes a mapping that is in no list, and returns the bytes that went back.
    pub(super) fn dispose(&self, mapping: Rec<Mapping>) -> Result<usize, Error> {
        self.dispose_all(InHand::new(self, mapping).mappings.take())
    }

    fn undo(&self, mapping: Rec<Mapping>) -> Result<(), Error> {
        mapping.segments.iter().try_for_each(|segment| segment.deregister())?;
        self.recycle_records(mapping);
        if mapping.is_tainted.get() {
            let why = "a registration could not be undone, so its memory is withheld";
            return Err(Error::new(crate::ErrorKind::Busy, why));
        }
        let source = &self.backend().source;
        // SAFETY: the source gave this segment, and no block or registration is left in it.
        if source.takes_back() { unsafe { source.give_back(&mapping.whole) } } else { Ok(()) }
    }

    /// If undoing a mapping failed, a device may still write to the memory, so it is withheld.
    fn account(&self, mapping: Rec<Mapping>, undone: Result<(), Error>) -> Result<usize, Error> {
        let takes_back = self.backend().source.takes_back();
        let mut state = self.state.lock();
        undone.inspect_err(|_| state.withheld.push(mapping))?;
        if !takes_back {
            state.unregistered.push(mapping);
            return Ok(0);
        }
        let held = mapping.held;
        state.held -= held;
        drop(state);
        // SAFETY: it is in no list, and has no segment left.
        unsafe { mapping.free(self.tables) };
        Ok(held)
    }

    pub(in crate::pool) fn recycle_records(&self, mapping: Rec<Mapping>) {
        while let Some(segment) = mapping.segments.pop() {
            segment.discard_keys();
            self.state.lock().unused_records.push(segment);
        }
    }
}
