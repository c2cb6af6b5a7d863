//! Acquiring several ranges or pieces: all of them, or none.

use super::guard::Guards;
use super::handle::Cache;
use crate::cache::request::Purpose;
use crate::cache::span::Span;
use crate::tables::TableVec;
use crate::{Access, Error};

/// The most ranges that room is made for on an iterator's word.
const MOST_EXPECTED: usize = 1024;

/// A batch in the making.
struct Batch<'a, K> {
    /// It has room for one guard of each range that is still to come.
    guards: Guards<'a, K>,
    /// The places of the guards whose registrations it made.
    new: TableVec<usize>,
    is_caught_up: bool,
}

impl<K> Cache<K> {
    /// Like [`acquire`](Self::acquire), but the range may come back as several pieces in address
    /// order: if it is above the registrar's largest size, or if the registrar cannot overlap and
    /// a part is registered already. It allocates the list.
    pub fn acquire_pieces<'a>(
        &'a self,
        memory: impl Into<Span<'a>>,
        access: Access,
    ) -> Result<Guards<'a, K>, Error> {
        self.acquire_batch([memory], access)
    }

    /// Like [`acquire_pieces`](Self::acquire_pieces), for an array of blocks of `stride` bytes: each
    /// piece ends between two blocks, so no block crosses two registrations. There are as few as the
    /// registrar's largest size allows.
    ///
    /// If the registrar cannot overlap, pieces meet on its alignment. It is `InvalidArgument` if no
    /// block ends on that, and `Busy` if a part of the range is held in other pieces.
    pub fn acquire_strided<'a>(
        &'a self,
        memory: impl Into<Span<'a>>,
        stride: usize,
        access: Access,
    ) -> Result<Guards<'a, K>, Error> {
        let (span, mut spans) = (memory.into(), TableVec::new(self.shared.tables()));
        self.shared.admit(span.ptr.addr(), span.len)?;
        if stride == 0 {
            return Err(Error::invalid("the stride is zero"));
        }
        let (rules, mut rest) = (self.shared.rules(), Some(span));
        while let Some(span) = rest {
            let front = rules.strided_front(span.ptr.addr(), span.len, stride)?;
            self.reserve(&mut spans, 1)?;
            spans.push_within_capacity(span.front(front));
            rest = span.slice(front..).filter(|rest| rest.len > 0);
        }
        self.acquire_spans(&spans, access, Purpose::Whole)
    }

    /// The [pieces](Self::acquire_pieces) of every range, in order, or an error and none. After an
    /// error, what the call registered has been deregistered, unless another guard holds it. Idle
    /// registrations that made room for it do not come back.
    ///
    /// It takes all the ranges from the iterator first, so that a monitor is asked only once.
    pub fn acquire_batch<'a>(
        &'a self,
        ranges: impl IntoIterator<Item = impl Into<Span<'a>>>,
        access: Access,
    ) -> Result<Guards<'a, K>, Error> {
        self.acquire_all(ranges, access, Purpose::Piece)
    }

    pub(super) fn acquire_all<'a>(
        &'a self,
        ranges: impl IntoIterator<Item = impl Into<Span<'a>>>,
        access: Access,
        purpose: Purpose,
    ) -> Result<Guards<'a, K>, Error> {
        // The iterator may map memory, so an answer of the monitor counts only once it has ended.
        let (ranges, mut spans) = (ranges.into_iter(), TableVec::new(self.shared.tables()));
        self.reserve(&mut spans, ranges.size_hint().0.min(MOST_EXPECTED))?;
        for memory in ranges {
            self.reserve(&mut spans, 1)?;
            spans.push_within_capacity(memory.into());
        }
        self.acquire_spans(&spans, access, purpose)
    }

    fn acquire_spans<'a>(
        &'a self,
        spans: &[Span<'a>],
        access: Access,
        purpose: Purpose,
    ) -> Result<Guards<'a, K>, Error> {
        let tables = self.shared.tables();
        let (guards, new) = (Guards(TableVec::new(tables)), TableVec::new(tables));
        let mut batch = Batch { guards, new, is_caught_up: false };
        self.reserve(&mut batch.guards.0, spans.len())?;
        let (mut rest, mut result) = (spans, Ok(()));
        while result.is_ok() {
            // One range alone is better held by a hazard slot.
            if spans.len() > 1 {
                rest = &rest[self.add_hits(&mut batch, rest, access)..];
            }
            let Some((&span, others)) = rest.split_first() else { break };
            result = self.add_pieces(&mut batch, (span, access, purpose), rest.len());
            rest = others;
        }
        let Batch { mut guards, mut new, .. } = batch;
        let Err(error) = result else { return Ok(guards) };
        while let Some(guard) = guards.0.pop() {
            if new.last() == Some(&guards.len()) {
                new.pop();
                guard.take_back();
            }
        }
        Err(error)
    }

    /// Adds the common hits at the front of `spans`, and returns their number.
    #[inline(never)]
    fn add_hits<'a>(
        &'a self,
        batch: &mut Batch<'a, K>,
        spans: &[Span<'a>],
        access: Access,
    ) -> usize {
        let before = batch.guards.len();
        for &span in spans {
            let guard = self.shared.batch_guard(span, access, &mut batch.is_caught_up);
            if !guard.is_some_and(|guard| batch.guards.0.push_within_capacity(guard)) {
                break;
            }
        }
        let hits = batch.guards.len() - before;
        if hits > 0 {
            self.shared.read().hazards.count_hits(hits);
        }
        hits
    }

    /// Adds the pieces of the first of `left` ranges.
    #[inline(never)]
    fn add_pieces<'a>(
        &'a self,
        batch: &mut Batch<'a, K>,
        (span, access, purpose): (Span<'a>, Access, Purpose),
        left: usize,
    ) -> Result<(), Error> {
        let mut rest = Some(span);
        while let Some(span) = rest {
            self.reserve(&mut batch.guards.0, left)?;
            let (piece, is_new) =
                self.acquire_front(span, access, purpose, &mut batch.is_caught_up)?;
            if is_new {
                if let Err(error) = self.reserve(&mut batch.new, 1) {
                    piece.take_back();
                    return Err(error);
                }
                batch.new.push(batch.guards.len())?;
            }
            rest = span.slice(piece.len()..).filter(|rest| rest.len > 0);
            batch.guards.0.push(piece)?;
        }
        Ok(())
    }

    /// The side tables are a backend, so they are called as one.
    #[inline]
    fn reserve<T>(&self, list: &mut TableVec<T>, more: usize) -> Result<(), Error> {
        if list.capacity() - list.len() >= more {
            return Ok(());
        }
        self.grow(list, more)
    }

    #[inline(never)]
    fn grow<T>(&self, list: &mut TableVec<T>, more: usize) -> Result<(), Error> {
        self.shared.enter().and_then(|_call| list.reserve(more))
    }
}
