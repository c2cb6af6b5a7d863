//! Making room in an exhausted registrar, for the cache itself and for the other users of its device.

use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::{Lock, Neighbours, SharedCache};
use crate::allowance::MakeWay;
use crate::cache::options::Rules;
use crate::cache::plan::Attempt;
use crate::cache::reentry::Call;
use crate::cache::table::Table;
use crate::{Error, ErrorKind};

/// After how many misses the registrar's limits are read again. That may take system calls.
const REFRESH_PERIOD: u64 = 256;

impl MakeWay for SharedCache {
    fn make_way(&self, bytes: usize) -> bool {
        let Ok(call) = self.refuse_if_forked().and_then(|()| self.enter()) else { return false };
        let mut lock = self.lock();
        let deregistered = lock.table.deregistered();
        while lock.table.leaving().bytes < bytes.max(1) && lock.table.evict_oldest(&self.read) {}
        self.finish_evicting(&call, lock) && self.locked.lock().table.deregistered() != deregistered
    }
}

impl SharedCache {
    /// Called after a registration, on a thread that the registrar has therefore accepted.
    /// `misses` came before it.
    #[inline]
    #[allow(unsafe_code)]
    pub(super) fn join_neighbours(&self, misses: u64) {
        let Neighbours { membership, is_listed } = &self.neighbours;
        if is_listed.load(Acquire) && !misses.is_multiple_of(REFRESH_PERIOD) {
            return;
        }
        let limits = self.backends.keys.limits();
        self.adopt_budget(limits);
        // SAFETY: a cache is in its box before its first miss, and leaves before it is freed. It is
        // `Sync`.
        unsafe { membership.join(self, limits.allowances, limits.any_thread) };
        is_listed.store(true, Release);
    }

    /// Waits for the neighbours that are in the cache, and keeps them out until its next miss. It is
    /// `false` if the calling thread is one of them.
    pub(crate) fn leave_neighbours(&self) -> bool {
        self.neighbours.is_listed.store(false, Relaxed);
        self.neighbours.membership.leave()
    }

    /// Takes the default byte budget from `limits`, and says whether it has grown.
    pub(super) fn adopt_budget(&self, limits: crate::registrar::Limits) -> bool {
        let new = Rules::new(&self.options, limits);
        new.is_ok_and(|new| self.locked.lock().rules.set_budget(&new))
    }

    /// After the registrar has refused `len` bytes for the `round`th time, makes room in it, and says
    /// whether a retry may find some. It may if more than `deregistered` ranges have gone by now.
    pub(super) fn make_room(
        &self,
        call: &Call<'_>,
        (error, len): (&Error, usize),
        (deregistered, round): (usize, u32),
        attempt: &mut Attempt,
    ) -> bool {
        if error.kind() == ErrorKind::WrongThread {
            self.neighbours.is_listed.store(false, Relaxed);
        }
        if error.kind() != ErrorKind::Exhausted {
            return false;
        }
        let mut lock = self.lock();
        let table = &mut lock.table;
        let has_room = table.deregistered() != deregistered || {
            let victims = if table.leaving().count == 0 { 1_u32 << (round - 1).min(24) } else { 0 };
            let _ = (0..victims).all(|_| table.evict_oldest(&self.read));
            table.leaving().count != 0 || attempt.retry_failed(table, &self.read)
        };
        if has_room {
            return self.finish_evicting(call, lock);
        }
        let _ = self.run_deregisters(lock);
        error.backend() != Some(crate::tables::NAME)
            && self.neighbours.membership.ask(self.backends.keys.limits().allowances, len)
    }

    /// Deregisters what is queued, and waits until some range has gone or none is going.
    fn finish_evicting(&self, call: &Call<'_>, lock: Lock<'_>) -> bool {
        let deregistered = lock.table.deregistered();
        let _ = self.run_deregisters(lock);
        let is_over = |it: &Table| it.leaving().count == 0 || it.deregistered() != deregistered;
        self.wait_until(call, |locked| is_over(&locked.table)).is_ok()
    }
}
