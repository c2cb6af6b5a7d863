//! Registers and deregisters one segment, and publishes its keys.

use super::backend_call::BackendCall;
use super::pool::Shared;
use crate::pool::records::{KeySet, Rec, SegmentRecord};
use crate::registrar::Progress;
use crate::sync::Backoff;
use crate::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use crate::tables::TableVec;
use crate::unwind::guarded;
use crate::{Error, ErrorKind};

/// The right to add to a segment's keys, and the newer set, which is published when this is
/// dropped. So a panic loses no registration, and no registrar is called while one unwinds.
struct Update<'a> {
    pool: &'a Shared,
    segment: Rec<SegmentRecord>,
    newer: Option<KeySet>,
}

impl<'a> Update<'a> {
    /// Waits for any other update, since registrars such as CUDA refuse the same range twice.
    fn prepare(
        pool: &'a Shared,
        segment: Rec<SegmentRecord>,
        mut waits: u64,
    ) -> Result<Self, Error> {
        let mut backoff = Backoff::default();
        while segment.is_updating.compare_exchange(false, true, Acquire, Relaxed).is_err() {
            let why = "the segment is being registered, perhaps by this very call";
            waits = waits.checked_sub(1).ok_or_else(|| Error::new(ErrorKind::Busy, why))?;
            backoff.wait();
        }
        let mut update = Self { pool, segment, newer: None };
        if pool.backend().is_behind(&segment) {
            update.newer = Some(pool.new_keys(&segment)?);
        }
        Ok(update)
    }

    fn undo(mut self) {
        let (pool, segment) = (self.pool, self.segment);
        let undo = |newer| pool.backend().fall_back(&segment, newer);
        let undo = || self.newer.take().map_or(Ok(()), undo).map_err(Error::with_registration_left);
        let _ = pool.tainting(&segment, undo);
    }
}

impl Drop for Update<'_> {
    fn drop(&mut self) {
        if let Some(newer) = self.newer.take() {
            self.pool.publish(&self.segment, newer, 0);
        }
        // Release: the next update sees this set, and so does not register its members again.
        self.segment.is_updating.store(false, Release);
    }
}

/// A pin that is taken for the length of a call.
struct Pinned(Rec<SegmentRecord>);

impl Drop for Pinned {
    fn drop(&mut self) {
        self.0.pins.remove();
    }
}

impl Shared {
    /// Makes the keys complete, for a segment that the caller keeps in service.
    #[inline]
    pub(in crate::pool) fn complete_keys(segment: Rec<SegmentRecord>) -> Result<(), Error> {
        let pool = Self::of(segment.header.pool);
        if pool.are_keys_complete(&segment) { Ok(()) } else { pool.catch_up(segment) }
    }

    #[inline]
    pub(in crate::pool) fn are_keys_complete(&self, segment: &SegmentRecord) -> bool {
        segment.is_registered.load(Acquire) && !self.backend().is_behind(segment)
    }

    #[cold]
    fn catch_up(&self, segment: Rec<SegmentRecord>) -> Result<(), Error> {
        if !segment.is_registered.load(Acquire) {
            let why = "the pool is checkpointed or terminated, so its keys are not live";
            return Err(Error::new(ErrorKind::WrongState, why));
        }
        let call = BackendCall::new(self);
        Update::prepare(self, segment, call.max_waits()).map(drop)
    }

    /// Completes the keys of every segment, or of none.
    pub(in crate::pool) fn refresh_keys(&self) -> Result<(), Error> {
        let mut pins = TableVec::new(self.tables);
        loop {
            let state = self.lock();
            state.status.phase().require_running()?;
            let count = state.segments.len();
            if count <= pins.capacity() {
                let pinned = state.segments.iter().filter(|it| it.pin(it.range().addr()));
                pinned.map(Pinned).try_for_each(|pin| pins.push(pin))?;
                break;
            }
            drop(state);
            pins.reserve(count)?;
        }
        // One order for all threads, so that two refreshes cannot wait for each other.
        pins.sort_unstable_by_key(|pin| pin.0.id);
        let call = BackendCall::new(self);
        let mut updates = TableVec::new(self.tables);
        updates.reserve_exact(pins.len())?;
        let prepare = |pin: &Pinned| updates.push(Update::prepare(self, pin.0, call.max_waits())?);
        let prepared = pins.iter().try_for_each(prepare);
        prepared.inspect_err(|_| core::iter::from_fn(|| updates.pop()).for_each(Update::undo))
    }

    /// Makes a call after whose panic, or whose failure to undo, some registration is lost.
    fn tainting<T>(
        &self,
        segment: &SegmentRecord,
        call: impl FnOnce() -> Result<T, Error>,
    ) -> Result<T, Error> {
        let taint = || {
            let _state = self.lock();
            segment.mapping().is_tainted.set(true);
        };
        guarded(call, taint)
            .inspect_err(|error| error.registration_left().then(taint).unwrap_or(()))
    }

    fn new_keys(&self, segment: &SegmentRecord) -> Result<KeySet, Error> {
        self.tainting(segment, || self.backend().register(self.tables, segment, self.config.access))
    }

    fn publish(&self, segment: &SegmentRecord, keys: KeySet, newly_registered: usize) {
        let mut state = self.lock();
        segment.keys.publish(keys, state.held.count_registration(newly_registered));
    }

    /// Does nothing if it is registered. No other thread is using the segment.
    pub(super) fn register(&self, segment: &SegmentRecord) -> Result<(), Error> {
        if segment.is_registered.load(Relaxed) {
            return Ok(());
        }
        self.deregister(segment)?;
        self.publish(segment, self.new_keys(segment)?, segment.range().len());
        segment.progress.set(Some(Progress::default()));
        // Relaxed would do. Readers reach a new segment only after `enter_service` or the pool's lock,
        // and those of a pool that resumes are ordered after the event by its contract.
        segment.is_registered.store(true, Release);
        Ok(())
    }

    /// Goes on from where an earlier attempt failed. No other thread is using the segment.
    pub(super) fn deregister(&self, segment: &SegmentRecord) -> Result<(), Error> {
        /// Stores the progress back, after a panic too.
        struct Attempt<'a>(&'a SegmentRecord, Option<Progress>);
        impl Drop for Attempt<'_> {
            fn drop(&mut self) {
                self.0.progress.set(self.1);
                if self.1.is_none_or(|progress| progress.has_begun()) {
                    self.0.is_registered.store(false, Relaxed);
                }
            }
        }
        let mut attempt = Attempt(segment, segment.progress.get());
        let Some(progress) = &mut attempt.1 else { return Ok(()) };
        self.backend().deregister(segment, progress)?;
        attempt.1 = None;
        self.lock().held.count_deregistration(segment.range().len());
        Ok(())
    }
}
