//! Takes back the blocks that threads have cached, even threads that are blocked for good.
//!
//! An owner moves a bin's top, makes a light barrier, and checks that its cache is open. A taker
//! closes the cache, makes a heavy barrier, and reads the tops. So either the taker sees the
//! operation, or the owner sees the cache closed, and comes to the lock to empty what is left. The
//! taker writes nothing that the owner does, and never waits for it.

use super::pool::Shared;
use crate::barrier;
use crate::pool::bucket::LocalBins;
use crate::pool::records::Rec;

/// While this lives, no cache takes or gives a block.
pub(super) struct ClosedCaches<'a>(&'a Shared);

impl ClosedCaches<'_> {
    /// Empties the central stacks and every cache. With no heavy barrier, that is only the calling
    /// thread's and `own`, and the others empty themselves at their next operation.
    pub(super) fn take_back(&self, own: Option<&LocalBins>) {
        let (pool, thread) = (self.0, self.0.this_thread());
        let mut state = pool.lock();
        for cache in state.caches.iter() {
            let is_given = own.is_some_and(|own| core::ptr::eq(own, &*cache));
            if is_given || pool.config.is_local || Some(cache.owner()) == thread {
                state.flush(&cache);
            }
        }
        state.unstack();
        let others_have_blocks = state.caches.tally().blocks > 0;
        drop(state);
        if others_have_blocks && barrier::heavy() {
            let mut state = pool.lock();
            state.caches.iter().for_each(|cache| state.steal(&cache));
            // An owner that has emptied its own cache meanwhile has put the blocks there.
            state.unstack();
        }
    }
}

impl Drop for ClosedCaches<'_> {
    fn drop(&mut self) {
        self.0.lock().caches.stop_closing();
    }
}

impl Shared {
    pub(super) fn close_caches(&self) -> ClosedCaches<'_> {
        self.lock().caches.close();
        ClosedCaches(self)
    }

    /// Takes back all that is cached. `own` is the cache that the caller is using.
    pub(super) fn reclaim(&self, own: Option<&LocalBins>) {
        self.close_caches().take_back(own);
    }

    /// Gives the blocks of the caller's cache back to its pool, which may then end.
    #[cold]
    #[inline(never)]
    pub(in crate::pool) fn flush(cache: Rec<LocalBins>) {
        let pool = Self::of(cache.pool);
        let mut state = pool.lock();
        state.flush(&cache);
        Self::unlock_after_free(pool, state);
    }
}
