//! How a pool and the other users of its device make way for each other.

use super::alloc::is_shortage;
use super::pool::Shared;
use crate::Error;
use crate::allowance::MakeWay;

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
        release() || {
            self.poll_fences();
            self.reclaim(None);
            release()
        }
    }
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
}
