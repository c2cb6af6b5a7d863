//! A word that says which process is changing a record or a slab.
//!
//! No one waits for a claim. Whoever finds it taken goes elsewhere, or leaves the work to its
//! holder. The claim of a process that is gone can be taken over, with whatever it left half done.

use super::order::write_then_read;
use crate::shm::seats::{PeerId, Standing};
use crate::shm::shared_bytes::Word;
use crate::shm::view::View;
use crate::sync::atomic::Ordering::{Acquire, Release, SeqCst};

#[derive(Clone, Copy, Debug)]
pub(super) struct Claim(pub(super) Word);

/// How a claim was had.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Taken {
    Free,
    FromTheDead,
}

impl Claim {
    #[inline]
    pub(super) fn try_take(self, view: &View, me: PeerId) -> Option<Taken> {
        let Err(holder) = self.0.compare_exchange(0, me.to_bits(), SeqCst, SeqCst) else {
            return Some(Taken::Free);
        };
        let is_ours = is_gone(view, PeerId::from_bits(holder))
            && self.0.compare_exchange(holder, me.to_bits(), SeqCst, SeqCst).is_ok();
        is_ours.then_some(Taken::FromTheDead)
    }

    /// Gives it up. The caller's next read sees the work of anyone who found it taken.
    #[inline]
    pub(super) fn give_up(self) {
        self.0.swap(0, SeqCst);
        write_then_read();
    }

    /// Gives it up where no one who found it taken has left work to its holder.
    #[inline]
    pub(super) fn release(self) {
        self.0.store(0, Release);
    }

    #[inline]
    pub(super) fn holder(self) -> Option<PeerId> {
        Some(self.0.load(Acquire)).filter(|&bits| bits != 0).map(PeerId::from_bits)
    }
}

pub(super) fn is_gone(view: &View, peer: PeerId) -> bool {
    view.standing(peer) == Standing::Gone
}
