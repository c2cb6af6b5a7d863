//! The hot paths, which find the calling thread's cache and try it.

pub(super) mod fast_path;
#[cfg(all(feature = "std", not(loom)))]
pub(super) mod thread_local;

/// With no thread-local storage, only explicit handles and pools for one thread have caches.
#[cfg(not(all(feature = "std", not(loom))))]
pub(super) mod thread_local {
    use crate::pool::bucket::LocalBins;
    use crate::pool::records::{Block, Rec};
    use crate::pool::shared::Shared;

    #[inline(always)]
    pub(super) fn recent(_: usize) -> Option<Rec<LocalBins>> {
        None
    }

    pub(super) fn for_alloc(_: &Shared) -> Option<Rec<LocalBins>> {
        None
    }

    pub(super) fn for_free(_: &Block) -> Option<Rec<LocalBins>> {
        None
    }

    pub(in crate::pool) fn drop_cache(_: &Shared) {}
}
