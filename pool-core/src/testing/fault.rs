//! Counting and failing calls, for any source or registrar.

use core::ops::Range;
use std::sync::{Arc, Mutex};

use super::lock;
use crate::{Error, ErrorKind, Registrar, Source};

/// Counts one kind of call, and fails it on request.
#[derive(Debug)]
pub struct Fault(Mutex<Plan>);

#[derive(Debug)]
struct Plan {
    calls: usize,
    failures: usize,
    /// The values of `calls` at which a call fails.
    failing: Range<usize>,
    kind: ErrorKind,
}

impl Default for Fault {
    fn default() -> Self {
        Self::new()
    }
}

impl Fault {
    /// A counter that fails nothing yet.
    pub const fn new() -> Self {
        Self(Mutex::new(Plan { calls: 0, failures: 0, failing: 0..0, kind: ErrorKind::Backend }))
    }

    /// Fails the `n`th call from now, and no other. The next call is number 1.
    pub fn fail_nth(&self, n: usize) {
        self.arm(n, 1);
    }

    /// Fails the `n`th call from now and every later one, until [`heal`](Self::heal).
    pub fn fail_from(&self, n: usize) {
        self.arm(n, usize::MAX);
    }

    /// Fails no more calls.
    pub fn heal(&self) {
        lock(&self.0).failing = 0..0;
    }

    /// Sets the kind of the injected errors, which is [`ErrorKind::Backend`] at first.
    pub fn set_kind(&self, kind: ErrorKind) {
        lock(&self.0).kind = kind;
    }

    /// The calls so far, failed ones included.
    pub fn calls(&self) -> usize {
        lock(&self.0).calls
    }

    /// The failures injected so far.
    pub fn failures(&self) -> usize {
        lock(&self.0).failures
    }

    /// Counts a call to `backend`, and fails it if its turn has come.
    pub fn check(&self, backend: &'static str) -> Result<(), Error> {
        let mut plan = lock(&self.0);
        plan.calls += 1;
        if !plan.failing.contains(&plan.calls) {
            return Ok(());
        }
        plan.failures += 1;
        Err(Error::new(plan.kind, "injected fault").with_backend(backend))
    }

    #[track_caller]
    fn arm(&self, n: usize, count: usize) {
        assert!(n > 0, "calls are numbered from 1");
        let mut plan = lock(&self.0);
        let first = plan.calls.saturating_add(n);
        plan.failing = first..first.saturating_add(count);
    }
}

/// A real source or registrar, whose calls are counted and can be made to fail.
#[derive(Debug)]
pub struct Faulty<T>(Arc<Wrapped<T>>);

#[derive(Debug)]
struct Wrapped<T> {
    inner: T,
    take: Fault,
    give: Fault,
    live: Mutex<usize>,
}

impl<T> Clone for Faulty<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T> Faulty<T> {
    /// Wraps `inner`, which is dropped with the last clone.
    pub fn new(inner: T) -> Self {
        let (take, give) = Default::default();
        Self(Arc::new(Wrapped { inner, take, give, live: Mutex::new(0) }))
    }

    /// What it wraps.
    pub fn inner(&self) -> &T {
        &self.0.inner
    }

    /// The segments or registrations given out and not yet taken back.
    pub fn live(&self) -> usize {
        *lock(&self.0.live)
    }

    pub(super) fn take<V>(
        &self,
        name: &'static str,
        call: impl FnOnce(&T) -> Result<V, Error>,
    ) -> Result<V, Error> {
        self.0.take.check(name)?;
        call(self.inner()).inspect(|_| *lock(&self.0.live) += 1)
    }

    pub(super) fn give(
        &self,
        name: &'static str,
        call: impl FnOnce(&T) -> Result<(), Error>,
    ) -> Result<(), Error> {
        self.0.give.check(name)?;
        call(self.inner()).inspect(|()| self.count_return())
    }

    pub(super) fn count_return(&self) {
        *lock(&self.0.live) -= 1;
    }
}

impl<S: Source> Faulty<S> {
    /// The calls of [`Source::acquire`].
    pub fn acquires(&self) -> &Fault {
        &self.0.take
    }

    /// The calls of [`Source::release`].
    pub fn releases(&self) -> &Fault {
        &self.0.give
    }
}

impl<R: Registrar> Faulty<R> {
    /// The calls of [`Registrar::register`].
    pub fn registers(&self) -> &Fault {
        &self.0.take
    }

    /// The calls of [`Registrar::deregister`].
    pub fn deregisters(&self) -> &Fault {
        &self.0.give
    }
}
