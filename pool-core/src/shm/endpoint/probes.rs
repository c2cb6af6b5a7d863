//! Which seats an endpoint looks at in each probe.
//!
//! Among many tenants it looks at those that it talks to and at a few more, so that the work of all
//! endpoints together grows with the pairs that talk. Each starts at its own seat, and tells the
//! others of a death that it finds.

use core::ops::Range;

use crate::shm::platform::Platform;
use crate::shm::seats::{FEW_TENANTS, Standing};

/// Each is a system call, which walks the kernel's list of locks.
const PROBES_AT_ONCE: usize = 16;

/// Where the next probe starts: among the seats that the endpoint watches, among all, and among
/// those to review.
pub(super) struct Probes {
    next_watched: usize,
    next: usize,
    next_reviewed: usize,
}

impl Probes {
    pub(super) fn new(seat: usize) -> Self {
        Self { next_watched: seat, next: seat, next_reviewed: seat }
    }

    pub(super) fn among_few(&mut self, platform: &impl Platform) {
        let seats = platform.view().header().seats;
        probe(platform, (&mut self.next, seats), PROBES_AT_ONCE, |_| true);
    }

    /// The endpoint `watches` no seat from `end` on. It returns some other seats to review.
    pub(super) fn among_many(
        &mut self,
        platform: &impl Platform,
        (watches, end): (impl Fn(usize) -> bool, usize),
    ) -> Range<usize> {
        let (seats, start) = (platform.view().header().seats, self.next_reviewed);
        probe(platform, (&mut self.next_watched, end), PROBES_AT_ONCE, watches);
        probe(platform, (&mut self.next, seats), 1, |_| true);
        let reviewed = start..seats.min(start + FEW_TENANTS);
        self.next_reviewed = reviewed.end % seats;
        reviewed
    }
}

/// Asks about the `most` next seats below `end` that are `wanted` and not known to be gone.
fn probe(
    platform: &impl Platform,
    (next, end): (&mut usize, usize),
    most: usize,
    wanted: impl Fn(usize) -> bool,
) {
    let is_alive = |seat| platform.view().tenant(seat).is_some_and(|(_, is)| is != Standing::Gone);
    let seats =
        (*next..end).chain(0..end.min(*next)).filter(|&seat| wanted(seat) && is_alive(seat));
    platform.probe(seats.take(most).inspect(|seat| *next = seat + 1));
}
