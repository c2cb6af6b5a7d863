//! How a look-up that holds no lock keeps a segment in service.

use crate::sync::atomic::AtomicUsize;
use crate::sync::atomic::Ordering::{Acquire, Relaxed, Release};

/// The segment is not in service, and a pin taken now does not count.
const RETIRED: usize = 1 << (usize::BITS - 1);

/// The number of look-ups, and [`RETIRED`].
pub(in crate::pool) struct Pins(AtomicUsize);

impl Pins {
    pub(super) fn retired() -> Self {
        Self(AtomicUsize::new(RETIRED))
    }

    /// Says whether the segment is in service. Either way, [`remove`](Self::remove) must follow.
    #[inline]
    pub(in crate::pool) fn add(&self) -> bool {
        // Acquire: pairs with `enter_service`, so the range read next is this use's.
        self.0.fetch_add(1, Acquire) & RETIRED == 0
    }

    #[inline]
    pub(in crate::pool) fn remove(&self) {
        // Release: the holder's reads of the keys come before their deregistration.
        self.0.fetch_sub(1, Release);
    }

    pub(in crate::pool) fn any(&self) -> bool {
        self.0.load(Relaxed) & !RETIRED != 0
    }

    /// A subtraction, because a look-up that failed may be about to undo its own addition.
    pub(in crate::pool) fn enter_service(&self) {
        self.0.fetch_sub(RETIRED, Release);
    }

    /// Fails while there is a pin.
    pub(in crate::pool) fn leave_service(&self) -> bool {
        self.0.compare_exchange(0, RETIRED, Acquire, Relaxed).is_ok()
    }

    /// For the end of the pool, when any pin that is left was forgotten.
    pub(in crate::pool) fn leave_for_good(&self) {
        self.0.swap(RETIRED, Acquire);
    }
}
