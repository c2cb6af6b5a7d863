//! What a cache needs from something that watches the address space.

use core::sync::atomic::AtomicUsize;

use super::Notifier;
use crate::Error;

/// A monitor's answer about a range. Only `Yes` is a promise to report its changes.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Watched {
    Yes,
    /// The memory is of a kind that it cannot watch.
    No,
    /// Watching it would cost the process more mappings than the monitor allows itself.
    OverBudget,
}

/// Watches mappings for a cache, so that safe code can leave memory pinned. On Linux this is
/// `pinpool::posix::monitor::Userfaultfd`. No method is called under a lock.
///
/// # Safety
///
/// If [`watch`](Self::watch) returned `true` for a range, and one of its pages is later unmapped,
/// moved or discarded, then the notifier is told of that page before any call of
/// [`catch_up`](Self::catch_up) that starts after the address can be used again returns `true`.
pub unsafe trait Monitor: Sync {
    /// The notifier that it reports to: always the same one.
    fn notifier(&self) -> &Notifier;

    /// The unit in which memory is mapped and watched.
    fn page_size(&self) -> usize;

    /// See [`CacheBuilder::process_word`](super::CacheBuilder::process_word). Without one, the
    /// monitor vouches that the process never forks.
    fn process_word(&self) -> Option<&AtomicUsize>;

    /// Adds a user, and starts watching if it is the first.
    fn start(&self) -> Result<(), Error>;

    /// Removes a user. After the last one, nothing is left that a checkpoint could not save.
    ///
    /// # Safety
    ///
    /// The caller has a `start` that succeeded, and calls nothing else until its next one.
    unsafe fn stop(&self);

    /// Starts to watch a range. It is `false` if that cannot be done reliably, and an error if the
    /// range is not all mapped.
    ///
    /// # Safety
    ///
    /// The caller is between `start` and `stop`.
    unsafe fn watch(&self, addr: usize, len: usize) -> Result<bool, Error>;

    /// [`watch`](Self::watch), with the reason for a refusal. This is what a cache calls.
    ///
    /// # Safety
    ///
    /// The caller is between `start` and `stop`.
    #[doc(hidden)]
    unsafe fn try_watch(&self, addr: usize, len: usize) -> Result<Watched, Error> {
        // SAFETY: the caller is between `start` and `stop`.
        Ok(if unsafe { self.watch(addr, len) }? { Watched::Yes } else { Watched::No })
    }

    /// Waits until every change so far has been reported. It may give up and return `false`: the
    /// cache then registers afresh.
    ///
    /// # Safety
    ///
    /// The caller is between `start` and `stop`.
    unsafe fn catch_up(&self) -> bool;
}
