//! Freeing the chunks of a departed tenant while survivors still need some of them.
//!
//! Its rings no longer change, and say what those are: see [`ring::in_use`]. The seat stays taken
//! until the last of them is free.

use alloc::vec::Vec;
use core::ops::Range;

use super::ring;
use super::seats::{Locks, PeerId};
use super::view::View;

impl View {
    /// Frees what no survivor needs of the chunks of `gone`. Unless `is_urgent`, it waits until all
    /// the messages have been read, since they may name offsets in those chunks.
    pub(super) fn free_remains(&self, locks: &impl Locks, gone: PeerId, is_urgent: bool) {
        self.with_claim_lock(locks, gone, || {
            let (mut needed, mut receivers) = (Vec::<Range<usize>>::new(), Vec::new());
            for (receiver, ring) in self.needed_rings(gone) {
                let may_free = is_urgent || ring::is_drained(ring);
                if !may_free || !ring::in_use(self, ring, |chunks| needed.push(chunks)) {
                    return;
                }
                receivers.push(receiver.seat());
            }
            // No offer may lead to a chunk that has another owner.
            self.withdraw_offers(gone.seat(), |seat| receivers.binary_search(&seat).is_err());
            self.keep_areas(gone.seat());
            needed.sort_unstable_by_key(|chunks| chunks.start);
            let (mut needed, mut end) = (needed.into_iter().peekable(), 0);
            self.free_chunks(gone.seat(), |chunk| {
                while let Some(chunks) = needed.next_if(|chunks| chunks.start <= chunk) {
                    end = end.max(chunks.end);
                }
                chunk < end
            });
        });
    }
}
