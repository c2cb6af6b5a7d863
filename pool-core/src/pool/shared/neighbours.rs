//! How a pool and the other users of its device make way for each other.

use super::pool::Shared;
use crate::allowance::MakeWay;
use crate::pool::bucket::LocalBins;
use crate::{Error, ErrorKind};

impl MakeWay for Shared {
    fn make_way(&self, bytes: usize) -> bool {
        let release = || {
            let mut chosen = 0;
            let wants_more = |_: &_, mapping: &crate::pool::records::Mapping| {
                let wants_more = chosen < bytes;
                chosen += if wants_more { mapping.held.get() } else { 0 };
                wants_more
            };
            self.release_where(wants_more).is_ok_and(|released| released > 0)
        };
        // Its fences are not polled: they may want a lock that the asking thread holds.
        release() || {
            self.reclaim(None);
            release()
        }
    }

    fn room_returned(&self) {
        self.wake_waiters();
    }
}

pub(super) fn is_shortage(error: &Error) -> bool {
    error.kind() == ErrorKind::Exhausted && !error.registration_left()
}

/// How often a request asks for `bytes`. Each answer frees a page at least, so a request that is
/// still short after these is losing the room to others.
pub(super) fn asks_for(bytes: usize) -> core::ops::Range<usize> {
    0..(16 + bytes / 4096).min(4096)
}

impl Shared {
    /// After `error`, asks those who share the backend that is short for `bytes`. Says whether any
    /// has released something.
    pub(super) fn ask_neighbours(&self, error: &Error, bytes: usize) -> bool {
        let terms = self.terms();
        let allowances = match error.backend() {
            _ if !is_shortage(error) => return false,
            None | Some(crate::tables::NAME) => return false,
            Some(name) if name == terms.source => terms.source_allowances,
            Some(_) => terms.limits.allowances,
        };
        self.membership.ask(allowances, bytes)
    }

    /// After `error`, lets the other processes that draw on the source give back what is idle. Says
    /// whether any has answered.
    pub(super) fn ask_other_processes(&self, error: &Error) -> bool {
        is_shortage(error)
            && error.backend() == Some(self.backend().names().0)
            && self.backend().sharing().is_some_and(|others| others.wait_for_answers())
    }

    /// Releases all that is idle or cached, if a user of a shared source has found no room.
    pub(super) fn answer_shortage(&self, own: Option<&LocalBins>) {
        let Some(others) = self.backend().sharing() else { return };
        let shortages = others.shortages();
        let is_new = self.lock().trimming.take_shortage(shortages);
        // A registrar that takes calls from one thread is asked as a neighbour, from that thread.
        if is_new && (self.config.is_local || self.terms().limits.any_thread) {
            self.reclaim(own);
            let _ = self.release_where(|_, _| true);
            others.answer(shortages);
        }
    }
}
