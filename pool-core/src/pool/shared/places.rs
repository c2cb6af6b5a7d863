//! Gives each pool the place among a thread's recent caches that the fewest others have.

use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::Relaxed;

use crate::pool::records::PLACES;

/// How many pools have each place. Two that race may take the same, which costs them only time.
static POOLS: [AtomicUsize; PLACES] = [const { AtomicUsize::new(0) }; _];

pub(super) struct Place(usize);

impl Place {
    pub(super) fn take() -> Self {
        let place = (0..PLACES).min_by_key(|&place| POOLS[place].load(Relaxed)).unwrap_or(0);
        POOLS[place].fetch_add(1, Relaxed);
        Self(place)
    }

    pub(super) fn index(&self) -> usize {
        self.0
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        POOLS[self.0].fetch_sub(1, Relaxed);
    }
}
