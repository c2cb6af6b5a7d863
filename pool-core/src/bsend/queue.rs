//! Places messages where the MPI standard's circular queue would, and otherwise in any hole.
//!
//! Whenever the model accepts an entry, it puts it at its tail, or at the start if the end of the
//! buffer is too near. Its head decides only whether it accepts. So following the tail is enough
//! to match the model, and a completed entry can be unlinked at once, wherever it is.

use core::num::NonZeroUsize;
use core::ptr::NonNull;

use super::storage::{Header, Headers};

/// Stands for no entry.
const NONE: usize = usize::MAX;

/// The entries of one buffer, linked in the order of their addresses. No two overlap, and each
/// takes exactly its message's length plus [`OVERHEAD`](super::OVERHEAD).
pub(super) struct Queue {
    headers: Headers,
    /// The lowest live entry.
    first: usize,
    /// Where the newest entry ended. It never lies inside a live one.
    tail: usize,
    /// The last live entry below the tail.
    below_tail: usize,
}

/// A live entry, by one more than the offset at which it starts.
pub(super) struct Entry(NonZeroUsize);

/// Free room, and the live entry below it.
#[derive(Clone, Copy)]
struct Spot {
    start: usize,
    end: usize,
    before: usize,
}

impl Queue {
    pub(super) fn new(headers: Headers) -> Self {
        Self { headers, first: NONE, tail: 0, below_tail: NONE }
    }

    /// Makes an entry of `size` bytes where the model would, in O(1), or else if `any_hole`
    /// wherever it fits. It returns the message's address too.
    #[inline]
    pub(super) fn insert(&mut self, size: usize, any_hole: bool) -> Option<(Entry, NonNull<u8>)> {
        let spot = self.next_spot(size).or_else(|| any_hole.then(|| self.any_spot(size))?);
        let Spot { start, end, before } = spot?;
        let after = self.after(before);
        let message = self.headers.insert(start, Header { before, after, end });
        self.set_after(before, start);
        self.set_before(after, start);
        (self.tail, self.below_tail) = (end, start);
        Some((Entry(NonZeroUsize::MIN.saturating_add(start)), message))
    }

    /// Moves the tail past the entry that the model would make, and leaves its room free.
    pub(super) fn skip(&mut self, size: usize) {
        if let Some(spot) = self.next_spot(size) {
            (self.tail, self.below_tail) = (spot.end, spot.before);
        }
    }

    /// O(1).
    #[inline]
    pub(super) fn remove(&mut self, entry: Entry) {
        let entry = entry.0.get() - 1;
        let &Header { before, after, .. } = self.headers.get(entry).expect("it is live");
        self.set_after(before, after);
        self.set_before(after, before);
        if self.below_tail == entry {
            self.below_tail = before;
        }
    }

    #[inline]
    pub(super) fn tail(&self) -> usize {
        self.tail
    }

    /// Puts the tail back to where it was when every live entry was there. O(entries below it).
    #[inline]
    pub(super) fn rewind(&mut self, tail: usize) {
        (self.tail, self.below_tail) = (tail, NONE);
        while self.after(self.below_tail) < tail {
            self.below_tail = self.after(self.below_tail);
        }
    }

    #[inline]
    fn next_spot(&self, size: usize) -> Option<Spot> {
        if size <= self.headers.len() - self.tail {
            self.spot(self.tail, self.below_tail, size)
        } else {
            self.spot(0, NONE, size)
        }
    }

    /// The first hole that holds `size` bytes. It looks on from the tail, so that the entries which
    /// follow pass a stuck one only once a lap. O(entries).
    fn any_spot(&self, size: usize) -> Option<Spot> {
        let mut before = self.below_tail;
        loop {
            let start = self.headers.get(before).map_or(0, |header| header.end);
            if let Some(spot) = self.spot(start, before, size) {
                return Some(spot);
            }
            // Past the last entry comes `NONE`, which stands for the room before the first.
            before = self.after(before);
            if before == self.below_tail {
                return None;
            }
        }
    }

    #[inline]
    fn spot(&self, start: usize, before: usize, size: usize) -> Option<Spot> {
        let room = self.after(before).min(self.headers.len()) - start;
        (size <= room).then(|| Spot { start, end: start + size, before })
    }

    #[inline]
    fn after(&self, entry: usize) -> usize {
        self.headers.get(entry).map_or(self.first, |header| header.after)
    }

    #[inline]
    fn set_after(&mut self, entry: usize, after: usize) {
        *self.headers.get_mut(entry).map_or(&mut self.first, |header| &mut header.after) = after;
    }

    #[inline]
    fn set_before(&mut self, entry: usize, before: usize) {
        if let Some(header) = self.headers.get_mut(entry) {
            header.before = before;
        }
    }
}
