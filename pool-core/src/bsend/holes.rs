//! The holes between a queue's entries, in order of size. Each keeps its record in its own bytes.
#![allow(unsafe_code)]

use core::cell::Cell;
use core::ptr::NonNull;

use super::storage::{ALIGN, Header, Headers, OVERHEAD};
use crate::ordered::{Order, Ordered};

/// Free room, and the live entry below it.
#[derive(Clone, Copy)]
pub(super) struct Spot {
    pub(super) start: usize,
    pub(super) end: usize,
    pub(super) before: usize,
}

/// Lies where the header of an entry at the start of the hole would.
struct Record {
    links: [Cell<Option<NonNull<Record>>>; 2],
    len: usize,
    before: usize,
}

const _: () = assert!(size_of::<Record>() + ALIGN - 1 <= OVERHEAD);
const _: () = assert!(align_of::<Record>() <= align_of::<Header>());

struct BySize;

impl Order for BySize {
    type Item = NonNull<Record>;
    type Key = (usize, usize);

    fn key(item: Self::Item) -> Self::Key {
        // SAFETY: a record is removed from the set before its hole is written to.
        let record = unsafe { item.as_ref() };
        (record.len, record.before)
    }

    fn id(item: Self::Item) -> usize {
        item.addr().get()
    }

    fn links(item: &Self::Item) -> &[Cell<Option<Self::Item>>; 2] {
        #[cfg(test)]
        super::storage::STEPS.with(|steps| steps.set(steps.get() + 1));
        // SAFETY: a record is removed from the set before its hole is written to.
        unsafe { &item.as_ref().links }
    }
}

/// Its owner adds only whole holes of one [`Headers`], and removes each before it changes.
pub(super) struct Holes(Ordered<BySize>);

// SAFETY: the records lie in free room of the storage, which only the queue that owns this uses.
unsafe impl Send for Holes {}

impl Holes {
    pub(super) fn new() -> Self {
        Self(Ordered::new())
    }

    /// A hole that is too small for any message has no record.
    fn record(headers: &Headers, hole: Spot) -> Option<NonNull<Record>> {
        headers.ptr(hole.start).filter(|_| hole.end - hole.start > OVERHEAD).map(NonNull::cast)
    }

    pub(super) fn add(&mut self, headers: &Headers, hole: Spot) {
        if let Some(record) = Self::record(headers, hole) {
            let (len, before) = (hole.end - hole.start, hole.before);
            // SAFETY: the place is aligned, and within the hole's first `OVERHEAD` bytes.
            unsafe { record.write(Record { links: Default::default(), len, before }) };
            self.0.insert(record);
        }
    }

    pub(super) fn remove(&mut self, headers: &Headers, hole: Spot) {
        Self::record(headers, hole).inspect(|&record| self.0.remove(record));
    }

    /// The entry below the smallest hole that holds `size` bytes.
    pub(super) fn best_fit(&self, size: usize) -> Option<usize> {
        self.0.ceiling((size, 0)).map(|record| BySize::key(record).1)
    }
}
