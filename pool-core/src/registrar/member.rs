//! A registrar's place in a list, with every registration that it has made there.
//!
//! The owner of a range and the remover of the member may both undo a registration. Each claims it
//! first, so that it is undone once, and is not reported as undone while the other is at work.
#![allow(unsafe_code)]

use alloc::sync::Arc;
use alloc::vec::Vec;

use super::erased::{AnyKey, AnyRegistrar};
use super::{Access, Limits, Progress};
use crate::resume::Resume;
use crate::sync::atomic::Ordering::Relaxed;
use crate::sync::atomic::{AtomicBool, AtomicUsize};
use crate::sync::{Backoff, Mutex};
use crate::{Error, ErrorKind, Segment, SideTables, thread};

/// How often a thread backs off for another's call, where it may be waiting for itself. With `std`
/// that is a second or two.
const WAITS: u32 = 20_000;

/// What a key's reader needs to know of its member.
pub(super) struct Label {
    pub(super) name: Arc<str>,
    /// Set once, under the member's lock. It publishes nothing.
    is_removed: AtomicBool,
}

impl Label {
    #[inline]
    pub(super) fn is_removed(&self) -> bool {
        self.is_removed.load(Relaxed)
    }
}

/// One member's registration of one range. Its key can be read after it has been undone.
pub(super) struct Registration {
    pub(super) key: AnyKey,
    segment: Segment,
    /// Its place in [`State::live`], which changes under the member's lock.
    index: AtomicUsize,
    stage: Mutex<Stage>,
}

#[derive(Clone, Copy)]
enum Stage {
    Live(Progress),
    /// This thread is deregistering it.
    Claimed(Option<usize>),
    Undone,
}

pub(super) struct Member {
    pub(super) label: Arc<Label>,
    pub(super) is_optional: bool,
    state: Mutex<State>,
}

/// Invariants: `live` has spare capacity for `pending` more. The registrar is there until the member
/// is removed and has nothing live or pending. Nothing is allocated, freed or called under the lock.
struct State {
    registrar: Option<Arc<dyn AnyRegistrar>>,
    live: Vec<Arc<Registration>>,
    /// The calls of `register` that are under way.
    pending: usize,
}

/// Counts a call of `register`, and enters its result when dropped.
struct Pending<'a>(&'a Member, Option<Arc<Registration>>);

impl Drop for Pending<'_> {
    fn drop(&mut self) {
        self.0.change(|state| {
            state.pending -= 1;
            if let Some(made) = self.1.take() {
                made.index.store(state.live.len(), Relaxed);
                state.live.push(made);
            }
        });
    }
}

/// The right to deregister. Dropping it stores the progress back, after a panic too.
struct Claim<'a> {
    registration: &'a Registration,
    progress: Progress,
    is_undone: bool,
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        let stage = if self.is_undone { Stage::Undone } else { Stage::Live(self.progress) };
        *self.registration.stage.lock() = stage;
    }
}

impl Registration {
    /// Waits for any other thread that is deregistering it. `None` means that it is undone.
    fn claim(&self) -> Result<Option<Claim<'_>>, Error> {
        let (this_thread, mut backoff, mut waits) = (thread::id(), Backoff::default(), WAITS);
        loop {
            let mut stage = self.stage.lock();
            match *stage {
                Stage::Undone => return Ok(None),
                Stage::Live(progress) => {
                    *stage = Stage::Claimed(this_thread);
                    return Ok(Some(Claim { registration: self, progress, is_undone: false }));
                }
                Stage::Claimed(None) if waits > 0 => waits -= 1,
                Stage::Claimed(other) if other != this_thread => {}
                Stage::Claimed(_) => {
                    return Err(Error::new(ErrorKind::Busy, "the range is being deregistered"));
                }
            }
            drop(stage);
            backoff.wait();
        }
    }
}

impl Member {
    pub(super) fn new(name: Arc<str>, registrar: Arc<dyn AnyRegistrar>, is_optional: bool) -> Self {
        let label = Arc::new(Label { name, is_removed: AtomicBool::new(false) });
        let state = State { registrar: Some(registrar), live: Vec::new(), pending: 0 };
        Self { label, is_optional, state: Mutex::new(state) }
    }

    /// Runs `change` under the lock, and then lets go of the registrar if its work is over.
    fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state.lock();
        let result = change(&mut state);
        let is_over = self.label.is_removed() && state.live.is_empty() && state.pending == 0;
        let over = is_over.then(|| (state.registrar.take(), core::mem::take(&mut state.live)));
        drop(state);
        drop(over);
        result
    }

    fn registrar(&self) -> Option<Arc<dyn AnyRegistrar>> {
        self.state.lock().registrar.clone()
    }

    pub(super) fn limits(&self) -> Limits {
        let limits = self.registrar().map_or_else(Limits::default, |it| it.limits());
        if !self.is_optional && !self.label.is_removed() {
            return limits;
        }
        // What is too much for an optional member makes it be skipped, and stops no one else.
        let Limits { max_len, max_bytes, max_device_bytes, max_count, .. } = Limits::default();
        Limits { max_len, max_bytes, max_device_bytes, max_count, ..limits }
    }

    /// The registrations that are not undone.
    pub(super) fn live(&self) -> usize {
        self.state.lock().live.len()
    }

    /// Stops it from registering, and says whether this call was the one to do so.
    pub(super) fn remove(&self) -> bool {
        let allowances = self.limits().allowances;
        let is_first = self.change(|_| !self.label.is_removed.swap(true, Relaxed));
        // Allocations may be waiting for room that this member no longer limits.
        allowances.room_returned();
        is_first
    }

    /// Counts a registration that is about to be made, unless the member has been removed.
    fn begin(&self) -> Option<(Pending<'_>, Arc<dyn AnyRegistrar>)> {
        // Declared first, so that it is freed after the lock is given up.
        let mut larger = Vec::new();
        loop {
            let mut state = self.state.lock();
            if self.label.is_removed() {
                return None;
            }
            let needed = state.live.len() + state.pending + 1;
            if state.live.capacity() < needed && needed <= larger.capacity() {
                larger.append(&mut state.live);
                core::mem::swap(&mut state.live, &mut larger);
            }
            if needed <= state.live.capacity() {
                let registrar = state.registrar.clone()?;
                state.pending += 1;
                return Some((Pending(self, None), registrar));
            }
            drop(state);
            larger = Vec::with_capacity(2 * needed);
        }
    }

    /// `None` means that the member has been removed.
    ///
    /// # Safety
    ///
    /// As [`Registrar::register`](super::Registrar::register).
    pub(super) unsafe fn register(
        &self,
        segment: &Segment,
        access: Access,
    ) -> Option<Result<Arc<Registration>, Error>> {
        let (mut pending, registrar) = self.begin()?;
        // SAFETY: the caller lets the device use the range.
        let key =
            unsafe { AnyKey::register(&*registrar, SideTables::global(), segment, access, None) };
        Some(key.map(|key| {
            let stage = Mutex::new(Stage::Live(Progress::default()));
            let made = Registration { key, segment: *segment, index: AtomicUsize::new(0), stage };
            pending.1.insert(Arc::new(made)).clone()
        }))
    }

    /// Goes on from where an earlier attempt failed, and does nothing if the registration is undone.
    /// The error's mark says whether any of it has been undone.
    ///
    /// # Safety
    ///
    /// This member made the registration, and no device is using it.
    pub(super) unsafe fn deregister(
        &self,
        registration: &Registration,
        may_follow_panic: bool,
    ) -> Result<(), Error> {
        let Some(mut claim) = registration.claim()? else { return Ok(()) };
        let registrar = self.registrar().expect("a live registration keeps its registrar");
        if may_follow_panic {
            claim.progress.allow_retry_after_panic();
        }
        let (segment, key) = (&registration.segment, registration.key.ptr());
        // SAFETY: the registrar made the key for this range, and the claim has its only progress.
        unsafe { registrar.deregister(segment, key, claim.progress.rewind()) }.map_err(
            |error| {
                error.with_resume(Resume::after(claim.progress.has_begun().into(), Resume::START))
            },
        )?;
        claim.is_undone = true;
        let _left = self.change(|state| {
            let index = registration.index.load(Relaxed);
            state.live.last().inspect(|last| last.index.store(index, Relaxed));
            state.live.swap_remove(index)
        });
        Ok(())
    }

    /// Undoes every registration of a removed member, and goes on after a failure.
    ///
    /// # Safety
    ///
    /// The member's device is using none of them.
    pub(super) unsafe fn deregister_all(&self) -> Result<(), Error> {
        let allowances = self.limits().allowances;
        let (mut backoff, mut result) = (Backoff::default(), Ok(()));
        let is_pending = || self.state.lock().pending > 0;
        (0..WAITS).take_while(|_| is_pending()).for_each(|_| backoff.wait());
        if is_pending() {
            let error = Error::new(ErrorKind::Busy, "the member is still registering a range");
            result = Err(error.with_cure("try again when that call has returned"));
        }
        // From the end, since a removal fills its hole with the last one, which has had its turn.
        for index in (0..self.live()).rev() {
            let registration = self.state.lock().live.get(index).cloned();
            // SAFETY: it is this member's, and the device is not using it.
            let undone = registration.map(|it| unsafe { self.deregister(&it, false) });
            result = result.and(undone.unwrap_or(Ok(())));
        }
        allowances.room_returned();
        result
    }
}
