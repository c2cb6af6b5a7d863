//! The runs of chunks that belong to objects rather than to a seat.
//!
//! A run is one [`FIRST`] chunk and the [`NEXT`] chunks that follow it. It grows upward and
//! shrinks downward, under the claim of its first chunk's descriptor. So whoever takes that claim
//! over can tell the run's extent from the owners alone. Neither value is the id of a peer, so no
//! release frees them with a seat.

use core::ops::Range;

use crate::shm::seats::PeerId;
use crate::shm::step::step;
use crate::shm::view::View;
use crate::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

const FREE: u32 = 0;
const FIRST: u32 = 2;
const NEXT: u32 = 3;

/// What a chunk is to objects.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Use {
    Free,
    First,
    Next,
    Other,
}

#[inline]
pub(super) fn use_of(view: &View, chunk: usize) -> Use {
    match view.owner(chunk).load(Acquire) {
        FREE => Use::Free,
        FIRST => Use::First,
        NEXT => Use::Next,
        _ => Use::Other,
    }
}

/// The first chunk of the run that `chunk` is in, or else `chunk`.
pub(super) fn start_of(view: &View, chunk: usize) -> usize {
    (0..=chunk).rfind(|&chunk| use_of(view, chunk) != Use::Next).unwrap_or(0)
}

/// The chunk after the run that starts at `first`.
pub(super) fn end_of(view: &View, first: usize) -> usize {
    let mut rest = first + 1..view.chunks();
    rest.find(|&chunk| use_of(view, chunk) != Use::Next).unwrap_or(view.chunks())
}

/// The first chunk of every run.
pub(super) fn starts(view: &View) -> impl Iterator<Item = usize> {
    (0..view.chunks()).filter(|&chunk| use_of(view, chunk) == Use::First)
}

/// The first place in `among` at which `count` chunks seem free.
pub(super) fn find_free(view: &View, mut among: Range<usize>, count: usize) -> Option<usize> {
    let mut free_until = among.start;
    while among.len() >= count {
        let unseen = free_until..among.start + count;
        free_until = unseen.end;
        match unseen.into_iter().rfind(|&chunk| view.owner(chunk).load(Relaxed) != FREE) {
            Some(taken) => among.start = taken + 1,
            None => return Some(among.start),
        }
    }
    None
}

/// Takes all the chunks of `run`, or none.
pub(super) fn take(view: &View, run: Range<usize>) -> bool {
    let lost = run.clone().find(|&chunk| {
        let mark = if chunk == run.start { FIRST } else { NEXT };
        // Acquire: the last owner's accesses come before ours. Release: so does the mark below.
        let outcome = view.owner(chunk).compare_exchange(FREE, mark, AcqRel, Relaxed);
        step("slab: chunk taken");
        outcome.is_err()
    });
    lost.inspect(|&chunk| free(view, run.start..chunk)).is_none()
}

pub(super) fn free(view: &View, run: Range<usize>) {
    for chunk in run.rev() {
        view.owner(chunk).store(FREE, Release);
        step("slab: chunk freed");
    }
}

impl View {
    /// The number of chunks that objects have.
    pub fn object_chunks_count(&self) -> usize {
        (0..self.chunks())
            .filter(|&chunk| matches!(use_of(self, chunk), Use::First | Use::Next))
            .count()
    }

    /// The seat's tenant, past or present, of each chunk that one has.
    pub fn chunk_owners(&self) -> impl Iterator<Item = PeerId> {
        let owners =
            (0..self.chunks()).map(|chunk| PeerId::from_bits(self.owner(chunk).load(Relaxed)));
        owners.filter(|owner| owner.incarnation() != 0)
    }
}
