//! Where an endpoint finds free fragments, and how it gives them back to the region.

use alloc::sync::Arc;

use super::fragments::Dropped;
use super::free_lists::{Class, FreeLists};
use super::peers::Peers;
use crate::shm::platform::Platform;

pub(super) struct Supply<P> {
    dropped: Arc<Dropped<P>>,
    /// The last claim for sends failed, and none is tried until [`try_again`](Self::try_again).
    is_region_full: bool,
}

impl<P: Platform> Supply<P> {
    pub(super) fn new(platform: Arc<P>) -> Self {
        Self { dropped: Dropped::new(platform), is_region_full: false }
    }

    /// Where a fragment that the caller drops goes.
    #[inline]
    pub(super) fn dropped(&self) -> &Arc<Dropped<P>> {
        &self.dropped
    }

    pub(super) fn try_again(&mut self) {
        self.is_region_full = false;
    }

    /// Tries every way to put a fragment on a free list.
    #[cold]
    pub(super) fn refill(
        &mut self,
        class: Class,
        peers: &mut Peers<P>,
        free: &mut FreeLists,
    ) -> bool {
        self.dropped.move_to(free);
        if !free.has(class) && !self.is_region_full {
            self.is_region_full = free.grow(class, &**peers.platform()).is_err();
        }
        free_credited(peers, free, |free| free.has(class));
        free.has(class)
    }

    /// Gives the region all the fragments that are not in use.
    pub(super) fn release(&self, peers: &mut Peers<P>, free: &mut FreeLists) {
        self.dropped.move_to(free);
        free_credited(peers, free, |_| false);
        free.release_all(&**peers.platform());
    }

    /// Notes how many fragments are in use. If a trim `is_due`, the region gets the idle ones.
    pub(super) fn age(&self, peers: &mut Peers<P>, free: &mut FreeLists, is_due: bool) {
        if !free.has_grown() {
            return;
        }
        free.note_use();
        self.dropped.move_to(free);
        free_credited(peers, free, |_| false);
        if is_due {
            free.trim(&**peers.platform());
        }
    }
}

/// Frees the fragments that peers have finished with, a link at a time until that `is_enough`.
fn free_credited<P: Platform>(
    peers: &mut Peers<P>,
    free: &mut FreeLists,
    is_enough: impl Fn(&FreeLists) -> bool,
) {
    for (_, link) in peers.links_mut() {
        if is_enough(free) {
            return;
        }
        if link.ring().has_in_flight() {
            // Damage is reported when that link is next used.
            let _ = link.ring().free_credited(free);
        }
    }
}
