//! How far the deregistration of one key has come, so that no member is deregistered twice.

use crate::resume::Resume;
use crate::{Error, ErrorKind, Segment};

/// Counts the members of a tuple or list that are done. Its owner keeps it beside the key and lets
/// the registrar update it in place, so that it is right after a panic too.
#[derive(Clone, Copy, Debug, Default)]
pub struct Progress {
    done: u16,
    /// The members that this attempt has passed.
    seen: u16,
    /// What the next member's last failure said, in case it wraps a tuple.
    inner: Resume,
    /// Set during a member's call. If it stays set, the member panicked and may have done its work.
    is_in_call: bool,
}

impl Progress {
    /// Readies it for an attempt.
    pub(crate) fn rewind(&mut self) -> &mut Self {
        self.seen = 0;
        self
    }

    /// Whether any member has been deregistered, or may have been.
    pub(crate) fn has_begun(&self) -> bool {
        let inner = self.inner.members_done().is_some_and(|done| done > 0);
        self.done > 0 || self.is_in_call || inner || self.inner.has_panicked()
    }

    /// Lets the next attempt call the member that panicked once more. It is told so through the
    /// segment, which makes any registrar that it wraps refuse.
    pub(crate) fn allow_retry_after_panic(&mut self) -> &mut Self {
        if core::mem::take(&mut self.is_in_call) {
            self.inner = Resume::PANICKED;
        }
        self
    }

    /// Runs the next member's `undo`, unless an earlier attempt did.
    pub(crate) fn step(&mut self, undo: impl FnOnce() -> Result<(), Error>) -> Result<(), Error> {
        if self.seen == self.done {
            if self.is_in_call {
                return Err(cannot_retry("a registrar panicked while deregistering"));
            }
            self.is_in_call = true;
            let result = undo();
            self.is_in_call = false;
            result?;
            self.done += 1;
        }
        self.seen += 1;
        Ok(())
    }

    /// [`step`](Self::step) for a member that is reached only through its public `deregister`. It
    /// may be a wrapper around a tuple, whose key has no room for progress. So that travels out in
    /// the error, and back in with the segment.
    pub(super) fn step_through(
        &mut self,
        segment: &Segment,
        undo: impl FnOnce(&Segment) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let mut inner = self.inner;
        let result = self.step(|| {
            let result = undo(&segment.with_resume(inner));
            inner = match &result {
                Ok(()) => Resume::START,
                Err(_) if inner.has_panicked() => inner,
                Err(error) => error.resume(),
            };
            result
        });
        self.inner = inner;
        result
    }

    /// The other end of [`step_through`](Self::step_through): the progress that `segment` carries.
    pub(super) fn carried_by(segment: &Segment) -> Result<Self, Error> {
        let done = segment.resume().members_done().ok_or_else(|| {
            cannot_retry("it is not known which members of the tuple are deregistered")
                .with_cure("have the wrapper return the tuple's error as it is")
        })?;
        Ok(Self { done, inner: segment.resume().of_next_member(), ..Self::default() })
    }

    /// Marks the error of a failed attempt with how far it came.
    pub(super) fn report(&self, error: Error) -> Error {
        error.with_resume(Resume::after(self.done, self.inner))
    }
}

impl Segment {
    /// Refuses a deregistration that is tried again after a wrapper panicked, since it may be done
    /// already. pinpool's registrars call this first.
    #[doc(hidden)]
    pub fn check_retry(&self) -> Result<(), Error> {
        if self.resume().has_panicked() {
            return Err(cannot_retry("a wrapper of the registrar panicked while deregistering"));
        }
        Ok(())
    }
}

#[cold]
fn cannot_retry(why: &'static str) -> Error {
    Error::new(ErrorKind::Busy, why).with_registration_left()
}
