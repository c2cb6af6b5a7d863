//! Which seats an endpoint asks about at each probe.
//!
//! A kernel's list of locks is linear, so a large region's endpoints share the probing out. Each
//! starts at its own seat, and tells the others of a death that it finds.

use crate::shm::platform::Platform;
use crate::shm::seats::{FEW_TENANTS, Standing};

const PROBES_AT_ONCE: usize = 16;

/// Where the next probe starts, among the seats that the endpoint watches and among all.
pub(super) struct Probes {
    next_watched: usize,
    next: usize,
}

impl Probes {
    pub(super) fn new(seat: usize) -> Self {
        Self { next_watched: seat, next: seat }
    }

    /// Among many `tenants` it asks about those that it `watches`, and one more. So the calls of all
    /// endpoints together grow with the pairs that talk.
    pub(super) fn run(
        &mut self,
        platform: &impl Platform,
        tenants: usize,
        watches: impl Fn(usize) -> bool,
    ) {
        if tenants <= FEW_TENANTS {
            return probe(platform, &mut self.next, PROBES_AT_ONCE, |_| true);
        }
        probe(platform, &mut self.next_watched, PROBES_AT_ONCE, watches);
        probe(platform, &mut self.next, 1, |_| true);
    }
}

fn probe(platform: &impl Platform, next: &mut usize, most: usize, wanted: impl Fn(usize) -> bool) {
    let view = platform.view();
    let is_alive = |seat| view.tenant(seat).is_some_and(|(_, is)| is != Standing::Gone);
    let seats = (*next..view.header().seats).chain(0..*next);
    let seats = seats.filter(|&seat| wanted(seat) && is_alive(seat));
    platform.probe(seats.take(most).inspect(|seat| *next = seat + 1));
}
