//! Takes idle mappings out of a pool: deregisters them, and gives them back to the source.

use super::backend_call::BackendCall;
use super::pool::Shared;
use crate::pool::records::{List, Mapping, Rec};
use crate::pool::segments::Segments;
use crate::sync::atomic::Ordering::Relaxed;
use crate::unwind::guarded;
use crate::{Error, ErrorKind};

/// Mappings that are in none of the pool's lists while a backend runs. Those that are still here
/// when it is dropped, as after a panic, are withheld. It takes the lock then.
pub(super) struct InHand<'a> {
    pool: &'a Shared,
    pub(super) mappings: List<Mapping>,
}

impl<'a> InHand<'a> {
    pub(super) fn new(pool: &'a Shared) -> Self {
        Self { pool, mappings: List::default() }
    }

    /// Undoes every mapping, and returns the bytes that went back. It goes on after a failure, and
    /// reports the first. The caller is counted as a backend call.
    pub(super) fn release(self) -> Result<usize, Error> {
        let mut result = Ok(0);
        while let Some(mapping) = self.mappings.first() {
            let undone = self.pool.undo(mapping);
            let mut state = self.pool.lock();
            self.mappings.remove(mapping);
            let released = match undone {
                Ok(true) => Ok(state.held.forget(mapping)),
                Ok(false) => {
                    state.held.keep_unregistered(mapping);
                    Ok(0)
                }
                // A device may still write to the memory.
                Err(error) => Err(error).inspect_err(|_| state.held.withhold(mapping)),
            };
            drop(state);
            result = result.and_then(|total| Ok(total + released?));
        }
        result
    }
}

impl Drop for InHand<'_> {
    fn drop(&mut self) {
        while let Some(mapping) = self.mappings.pop() {
            self.pool.lock().held.withhold(mapping);
        }
    }
}

impl Shared {
    /// Releases the idle mappings that `choose` picks, and returns the bytes that went back. The
    /// caller keeps the pool from ending.
    pub(super) fn release_where(
        &self,
        mut choose: impl FnMut(&Segments, &Mapping) -> bool,
    ) -> Result<usize, Error> {
        let (can_release, chosen) = (self.backend().can_release(), InHand::new(self));
        let mut state = self.lock();
        let segments = &mut state.segments;
        if can_release || segments.is_ending() {
            for mapping in segments.idle_mappings() {
                if choose(segments, &mapping) {
                    segments.uninstall(mapping, &chosen.mappings);
                }
            }
        }
        // Counted before the unlock, so that a thread which finds no room knows to wait for this.
        let _call = chosen.mappings.first().map(|_| BackendCall::begin(self, &mut state));
        drop(state);
        chosen.release()
    }

    /// Tries again to release what was withheld.
    pub(super) fn release_withheld(&self) -> Result<usize, Error> {
        let mut state = self.lock();
        let withheld = InHand { pool: self, mappings: state.held.take_withheld() };
        let _call = withheld.mappings.first().map(|_| BackendCall::begin(self, &mut state));
        drop(state);
        withheld.release()
    }

    /// Releases what was withheld and what is idle, even if the first fails.
    pub(super) fn release_all_idle(&self) -> Result<usize, Error> {
        let (retried, idle) = (self.release_withheld(), self.release_where(|_, _| true));
        Ok(retried? + idle?)
    }

    /// Releases what should go as soon as it is idle. A failure shows in the stats as withheld.
    pub(super) fn release_due(&self) {
        let _ = self.release_where(Segments::is_due);
    }

    /// A mark for [`roll_back`](Self::roll_back).
    #[inline]
    pub(in crate::pool) fn growths(&self) -> usize {
        self.growths.load(Relaxed)
    }

    /// Deregisters a mapping that is in hand, and says whether the source then took it back.
    fn undo(&self, mapping: Rec<Mapping>) -> Result<bool, Error> {
        mapping.segments.iter().try_for_each(|segment| self.deregister(&segment))?;
        self.drop_keys(mapping);
        if mapping.is_tainted.get() {
            let why = "a backend's work could not be undone, so its memory is withheld";
            return Err(Error::new(ErrorKind::Busy, why));
        }
        if !self.backend().can_release() {
            return Ok(false);
        }
        // A source that panics may have taken the memory back, and must not be given it twice.
        guarded(|| self.backend().release(&mapping), || mapping.is_tainted.set(true)).map(|()| true)
    }

    /// Drops the keys of a mapping that is in hand, and recycles the records of its segments.
    pub(super) fn drop_keys(&self, mapping: Rec<Mapping>) {
        while let Some(segment) = mapping.segments.pop() {
            let _keys = segment.keys.take();
            self.lock().segments.recycle(segment);
        }
    }
}
