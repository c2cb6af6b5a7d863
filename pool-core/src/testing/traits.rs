//! The backend traits, whose methods are `unsafe`, for [`Faulty`] and [`MockRegistrar`].
#![allow(unsafe_code)]

use super::{Faulty, MockKey, MockRegistrar};
use crate::registrar::private::Token;
use crate::registrar::{Limits, Progress};
use crate::{Access, Error, Registrar, Segment, Source};

// SAFETY: its segments are the inner source's, and a call that it fails never reaches that.
unsafe impl<S: Source> Source for Faulty<S> {
    type Memory = S::Memory;

    fn name(&self) -> &'static str {
        self.inner().name()
    }

    fn page_size(&self) -> usize {
        self.inner().page_size()
    }

    fn acquire(&self, len: usize, align: usize) -> Result<Segment, Error> {
        self.take(self.inner().name(), |source| source.acquire(len, align))
    }

    fn can_release(&self) -> bool {
        self.inner().can_release()
    }

    unsafe fn release(&self, segment: &Segment) -> Result<(), Error> {
        // SAFETY: the segment came from the inner source, and the caller no longer uses it.
        self.give(self.inner().name(), |source| unsafe { source.release(segment) })
    }
}

impl<R: Registrar> Registrar for Faulty<R> {
    type Key = R::Key;

    fn name(&self) -> &'static str {
        self.inner().name()
    }

    fn limits(&self) -> Limits {
        // An injected shortage must not make strangers release their memory.
        let allowances = crate::Allowances::of(self.inner());
        Limits { allowances, ..Limits::of(self.inner()) }
    }

    unsafe fn register(&self, segment: &Segment, access: Access) -> Result<R::Key, Error> {
        // SAFETY: the caller lets the inner registrar's device use the range.
        self.take(self.inner().name(), |inner| unsafe { inner.register(segment, access) })
    }

    unsafe fn deregister(&self, segment: &Segment, key: &R::Key) -> Result<(), Error> {
        // SAFETY: the key is the inner registrar's, and is live.
        self.give(self.inner().name(), |inner| unsafe { inner.deregister(segment, key) })
    }

    unsafe fn deregister_rest(
        &self,
        segment: &Segment,
        key: &R::Key,
        progress: &mut Progress,
    ) -> Result<(), Error> {
        let inner = self.inner();
        // The fault is a step of its own, so that a retry is counted and failed only if it has
        // not got past this member yet.
        progress.step(|| self.deregisters().check(inner.name()))?;
        // SAFETY: the key is the inner registrar's, and `progress` skips the members that are done.
        unsafe { inner.deregister_rest(segment, key, progress) }?;
        progress.step(|| {
            self.count_return();
            Ok(())
        })
    }

    fn is_behind(&self, key: &R::Key, token: Token) -> bool {
        self.inner().is_behind(key, token)
    }

    unsafe fn catch_up(
        &self,
        segment: &Segment,
        access: Access,
        key: &R::Key,
        token: Token,
    ) -> Result<R::Key, Error> {
        self.registers().check(self.inner().name())?;
        // SAFETY: the key is the inner registrar's live key for this segment.
        unsafe { self.inner().catch_up(segment, access, key, token) }
    }

    unsafe fn fall_back(
        &self,
        segment: &Segment,
        old: &R::Key,
        new: &R::Key,
        token: Token,
    ) -> Result<(), Error> {
        // SAFETY: the inner registrar made `new` from `old`, and no one has seen it.
        unsafe { self.inner().fall_back(segment, old, new, token) }
    }
}

impl Registrar for MockRegistrar {
    type Key = MockKey;

    fn name(&self) -> &'static str {
        self.label()
    }

    fn limits(&self) -> Limits {
        self.enforced_limits()
    }

    unsafe fn register(&self, segment: &Segment, access: Access) -> Result<MockKey, Error> {
        self.add(segment, access)
    }

    unsafe fn deregister(&self, segment: &Segment, key: &MockKey) -> Result<(), Error> {
        self.remove(segment, key)
    }
}
