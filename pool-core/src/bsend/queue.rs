//! Places messages where the MPI standard's circular queue would, and otherwise in any hole.
//!
//! Whenever the model accepts an entry, it puts it at its tail, or at the start if the end of the
//! buffer is too near. Its head decides only whether it accepts. So following the tail is enough
//! to match the model, and a completed entry can be unlinked at once, wherever it is.
//!
//! Holes are indexed only while sends search for them. The index is dropped after more changes with
//! no search than there are entries, and those changes pay for building it again.

use core::num::NonZeroUsize;
use core::ptr::NonNull;

use super::holes::{Holes, Spot};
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
    /// The same two, before the tail last moved.
    old_tail: usize,
    below_old_tail: usize,
    index: Option<Index>,
}

struct Index {
    /// Every hole, by the entry below it.
    holes: Holes,
    entries: usize,
    /// The entries made and removed since the last search.
    changes: usize,
}

/// A live entry, by one more than the offset at which it starts.
pub(super) struct Entry(NonZeroUsize);

impl Queue {
    pub(super) fn new(headers: Headers) -> Self {
        Self {
            headers,
            first: NONE,
            tail: 0,
            below_tail: NONE,
            old_tail: 0,
            below_old_tail: NONE,
            index: None,
        }
    }

    /// Makes an entry of `size` bytes where the model would, in O(1), or else if `any_hole`
    /// wherever it fits. It returns the message's address too.
    #[inline]
    pub(super) fn insert(&mut self, size: usize, any_hole: bool) -> Option<(Entry, NonNull<u8>)> {
        let spot = self.next_spot(size).or_else(|| any_hole.then(|| self.any_spot(size))?);
        let Spot { start, end, before } = spot?;
        let after = self.after(before);
        if self.index.is_some() {
            self.split_hole(Spot { start, end, before });
        }
        let message = self.headers.insert(start, Header { before, after, end });
        self.set_after(before, start);
        self.set_before(after, start);
        self.move_tail(end, start);
        Some((Entry(NonZeroUsize::MIN.saturating_add(start)), message))
    }

    /// Moves the tail past the entry that the model would make, and leaves its room free.
    pub(super) fn skip(&mut self, size: usize) {
        let spot = self.next_spot(size);
        let (tail, below) = spot.map_or((self.tail, self.below_tail), |it| (it.end, it.before));
        self.move_tail(tail, below);
    }

    #[inline]
    pub(super) fn remove(&mut self, entry: Entry) {
        let entry = entry.0.get() - 1;
        let &Header { before, after, .. } = self.headers.get(entry).expect("it is live");
        if self.below_tail == entry {
            self.below_tail = before;
        }
        if self.below_old_tail == entry {
            self.below_old_tail = before;
        }
        if self.index.is_some() {
            self.join_holes(before, entry);
        }
        self.set_after(before, after);
        self.set_before(after, before);
    }

    /// Takes back the tail's last move, whose entry has been removed.
    pub(super) fn rewind(&mut self) {
        (self.tail, self.below_tail) = (self.old_tail, self.below_old_tail);
    }

    /// Puts the tail of an empty queue at the start.
    #[inline]
    pub(super) fn restart(&mut self) {
        self.tail = 0;
    }

    #[inline]
    fn move_tail(&mut self, tail: usize, below_tail: usize) {
        (self.old_tail, self.below_old_tail) = (self.tail, self.below_tail);
        (self.tail, self.below_tail) = (tail, below_tail);
    }

    #[inline]
    fn next_spot(&self, size: usize) -> Option<Spot> {
        if size <= self.headers.len() - self.tail {
            self.spot(self.tail, self.below_tail, size)
        } else {
            self.spot(0, NONE, size)
        }
    }

    /// A hole that holds `size` bytes. It tries the tail's and the next, so that the entries which
    /// follow pass a stuck one only once a lap, and then takes the smallest that will do.
    #[inline(never)]
    fn any_spot(&mut self, size: usize) -> Option<Spot> {
        // Past the last entry comes `NONE`, which stands for the room before the first.
        let near = [self.below_tail, self.after(self.below_tail)];
        let fit = |this: &Self, before| this.spot(this.hole(before).start, before, size);
        near.into_iter().find_map(|before| fit(self, before)).or_else(|| {
            let index = self.index.take().unwrap_or_else(|| self.new_index());
            let before = self.index.insert(Index { changes: 0, ..index }).holes.best_fit(size)?;
            fit(self, before)
        })
    }

    /// All the room between `before` and the next entry.
    fn hole(&self, before: usize) -> Spot {
        let start = self.headers.get(before).map_or(0, |header| header.end);
        Spot { start, end: self.after(before).min(self.headers.len()), before }
    }

    fn new_index(&self) -> Index {
        let (mut index, mut before) = (Index { holes: Holes::new(), entries: 0, changes: 0 }, NONE);
        loop {
            index.holes.add(&self.headers, self.hole(before));
            before = self.after(before);
            if before == NONE {
                return index;
            }
            index.entries += 1;
        }
    }

    /// Indexes what an entry that is about to take `spot` leaves of its hole.
    #[cold]
    fn split_hole(&mut self, spot: Spot) {
        let whole = self.hole(spot.before);
        let above = Spot { start: spot.end, before: spot.start, ..whole };
        self.reindex(&[whole], &[Spot { end: spot.start, ..whole }, above], 1);
    }

    /// Indexes the hole that `entry` is about to leave, which may overwrite its header.
    #[cold]
    fn join_holes(&mut self, before: usize, entry: usize) {
        let (below, above) = (self.hole(before), self.hole(entry));
        self.reindex(&[below, above], &[Spot { end: above.end, ..below }], -1);
    }

    fn reindex(&mut self, old: &[Spot], new: &[Spot], entries: isize) {
        self.index.take_if(|index| index.changes > index.entries);
        let Some(index) = &mut self.index else { return };
        old.iter().for_each(|&hole| index.holes.remove(&self.headers, hole));
        new.iter().for_each(|&hole| index.holes.add(&self.headers, hole));
        index.entries = index.entries.wrapping_add_signed(entries);
        index.changes += 1;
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

#[cfg(all(test, not(loom)))]
mod tests {
    use std::vec::Vec;

    use crate::bsend::storage::STEPS;
    use crate::bsend::{Message, OVERHEAD, SendBuffer};
    use crate::{Error, ErrorKind};

    /// The steps for each `round`, in a buffer where `count` messages lie between as many holes.
    fn steps(count: usize, round: impl Fn(&SendBuffer, &mut Vec<Message>, usize)) -> usize {
        let buffer = SendBuffer::builder().build().unwrap();
        buffer.attach(std::vec![0; count * (72 + 2 * OVERHEAD)]).unwrap();
        let pair = |_| [8, 64].map(|len| buffer.reserve(len, || ()).unwrap());
        let pairs: Vec<_> = (0..count).map(pair).collect();
        let mut pending = pairs.into_iter().map(|[_, kept]| kept).collect();
        let (mut rng, before) = (fastrand::Rng::with_seed(1), STEPS.get());
        (0..count).for_each(|_| round(&buffer, &mut pending, rng.usize(..count)));
        (STEPS.get() - before) / count
    }

    #[track_caller]
    fn assert_logarithmic(round: impl Fn(&SendBuffer, &mut Vec<Message>, usize)) {
        let [small, large] = [1_000, 10_000].map(|count| steps(count, &round));
        std::println!("{small} and {large} steps");
        assert!(large <= 3 * small && large < 600, "{small} and {large} steps");
    }

    #[test]
    fn a_send_finds_the_one_hole_that_fits_in_logarithmic_steps() {
        assert_logarithmic(|buffer, pending, any| {
            drop(pending.swap_remove(any));
            pending.push(buffer.reserve(64, || ()).unwrap());
        });
    }

    #[test]
    fn a_refusal_takes_logarithmic_steps() {
        assert_logarithmic(|buffer, _, _| {
            assert_eq!(buffer.reserve(9, || ()).unwrap_err().kind(), ErrorKind::Exhausted);
        });
    }

    #[test]
    fn a_failed_pack_takes_logarithmic_steps() {
        assert_logarithmic(|buffer, _, _| {
            let failed = buffer.pack_with(8, || (), |_| Err(Error::new(ErrorKind::Backend, "no")));
            assert_eq!(failed.unwrap_err().kind(), ErrorKind::Backend);
        });
    }

    #[test]
    fn sends_in_order_stop_paying_for_an_earlier_search() {
        let [searched, not] = [true, false].map(|is_searched| {
            let buffer = SendBuffer::builder().build().unwrap();
            buffer.attach(std::vec![0; 64 << 10]).unwrap();
            let mut _pending = buffer.reserve(64, || ()).unwrap();
            assert!(!is_searched || buffer.reserve((64 << 10) - OVERHEAD, || ()).is_err());
            let before = STEPS.get();
            (0..1000).for_each(|_| _pending = buffer.reserve(64, || ()).unwrap());
            STEPS.get() - before
        });
        assert!(searched < not + 100, "{searched} and {not} steps");
    }
}
