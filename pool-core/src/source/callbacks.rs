//! A source made of a pair of callbacks.
#![allow(unsafe_code)]

use core::fmt;
use core::marker::PhantomData;

use super::Source;
use crate::{Error, Host, Memory, Segment};

type NoRelease = fn(&Segment) -> Result<(), Error>;

/// A source made of callbacks that stand for [`Source::acquire`] and [`Source::release`].
pub struct FnSource<A, R = NoRelease, M = Host> {
    acquire: A,
    release: Option<R>,
    page_size: usize,
    memory: PhantomData<M>,
}

impl<A, R> FnSource<A, R>
where
    A: Fn(usize, usize) -> Result<Segment, Error>,
    R: Fn(&Segment) -> Result<(), Error>,
{
    /// A source of host memory. `acquire` takes a length and an alignment.
    ///
    /// # Safety
    ///
    /// The segments meet the contract of [`Source`].
    pub unsafe fn new(acquire: A, release: R) -> Self {
        Self { acquire, release: Some(release), page_size: 1, memory: PhantomData }
    }
}

impl<A: Fn(usize, usize) -> Result<Segment, Error>> FnSource<A> {
    /// A source of host memory that never takes a segment back.
    ///
    /// # Safety
    ///
    /// The segments meet the contract of [`Source`].
    pub unsafe fn without_release(acquire: A) -> Self {
        Self { acquire, release: None, page_size: 1, memory: PhantomData }
    }
}

impl<A, R> FnSource<A, R> {
    /// Declares another type of memory than [`Host`].
    pub fn with_memory<M: Memory>(self) -> FnSource<A, R, M> {
        let Self { acquire, release, page_size, .. } = self;
        FnSource { acquire, release, page_size, memory: PhantomData }
    }
}

impl<A, R, M> FnSource<A, R, M> {
    /// Sets [`Source::page_size`].
    #[must_use]
    pub fn with_page_size(self, page_size: usize) -> Self {
        Self { page_size, ..self }
    }
}

// SAFETY: the constructors' callers vouch for the segments.
unsafe impl<A, R, M> Source for FnSource<A, R, M>
where
    A: Fn(usize, usize) -> Result<Segment, Error> + Send + Sync + 'static,
    R: Fn(&Segment) -> Result<(), Error> + Send + Sync + 'static,
    M: Memory,
{
    type Memory = M;

    fn name(&self) -> &'static str {
        "source callback"
    }

    fn page_size(&self) -> usize {
        self.page_size
    }

    fn acquire(&self, len: usize, align: usize) -> Result<Segment, Error> {
        (self.acquire)(len, align)
    }

    fn can_release(&self) -> bool {
        self.release.is_some()
    }

    unsafe fn release(&self, segment: &Segment) -> Result<(), Error> {
        self.release.as_ref().map_or(Ok(()), |release| release(segment))
    }
}

impl<A, R, M> fmt::Debug for FnSource<A, R, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FnSource").field("page_size", &self.page_size).finish_non_exhaustive()
    }
}
