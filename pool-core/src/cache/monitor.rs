//! How a cache learns that its memory went away, or that it is in a forked child.
#![allow(unsafe_code)]

use core::sync::atomic::AtomicUsize;

use super::notifier::Notifier;
use crate::sync::atomic::AtomicBool;
use crate::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use crate::{Error, ErrorKind};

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
/// `pinpool::posix::monitor::Userfaultfd`. No method is called under a lock. `catch_up` is called
/// on every hit, so it must not acquire from the cache.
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

    /// [`watch`](Self::watch), with the reason for a refusal. This is what a cache calls. The
    /// flag is set for [`persist`](super::Cache::persist), which calls it even if it hits.
    ///
    /// # Safety
    ///
    /// The caller is between `start` and `stop`.
    #[doc(hidden)]
    unsafe fn try_watch(
        &self,
        addr: usize,
        len: usize,
        _is_persistent: bool,
    ) -> Result<Watched, Error> {
        // SAFETY: the caller is between `start` and `stop`.
        Ok(if unsafe { self.watch(addr, len) }? { Watched::Yes } else { Watched::No })
    }

    /// Waits until every change so far has been reported. It may give up and return `false`: the
    /// cache then registers for the one use, and keeps what it has.
    ///
    /// # Safety
    ///
    /// The caller is between `start` and `stop`.
    unsafe fn catch_up(&self) -> bool;
}

#[derive(Clone, Copy)]
pub(super) enum InvalidationMode {
    /// The cache hears nothing, so it keeps nothing.
    Never,
    Monitor(&'static dyn Monitor),
    Caller(Option<&'static Notifier>),
}

/// Shows that no other thread is using a cache, and that no device is using its keys.
pub(super) struct Exclusive(());

impl Exclusive {
    /// # Safety
    ///
    /// That is so for the cache that it is shown to, for as long as it lives.
    pub(super) unsafe fn new() -> Self {
        Self(())
    }
}

/// One cache's use of its monitor, which it calls only between `start` and `stop`.
pub(super) struct Watcher {
    mode: InvalidationMode,
    is_started: AtomicBool,
}

impl Watcher {
    pub(super) fn new(mode: InvalidationMode) -> Self {
        Self { mode, is_started: AtomicBool::new(false) }
    }

    /// Whether the caller has promised to invalidate.
    pub(super) fn trusts_caller(&self) -> bool {
        matches!(self.mode, InvalidationMode::Caller(_))
    }

    #[inline]
    fn started(&self) -> Option<&dyn Monitor> {
        match self.mode {
            InvalidationMode::Monitor(monitor) if self.is_started.load(Relaxed) => Some(monitor),
            _ => None,
        }
    }

    /// The error says why nothing will be kept.
    pub(super) fn start(&self) -> Result<(), Error> {
        match self.mode {
            InvalidationMode::Monitor(monitor) if self.started().is_none() => {
                monitor.start().map(|()| self.is_started.store(true, Relaxed))
            }
            InvalidationMode::Never => {
                Err(Error::new(ErrorKind::Unsupported, "the cache has no monitor")
                    .with_cure("give its builder one, or promise to invalidate"))
            }
            _ => Ok(()),
        }
    }

    pub(super) fn stop(&self, _: &Exclusive) {
        if let Some(monitor) = self.started() {
            self.is_started.store(false, Relaxed);
            // SAFETY: it was started, no other thread is in it, and later calls see that it is not.
            unsafe { monitor.stop() }
        }
    }

    /// Whether the cache will hear of it when a range of host memory goes away.
    pub(super) fn watch(
        &self,
        addr: usize,
        len: usize,
        is_persistent: bool,
    ) -> Result<Watched, Error> {
        match self.started() {
            // SAFETY: it is started, and `stop` does not run beside another call.
            Some(monitor) => unsafe { monitor.try_watch(addr, len, is_persistent) },
            None => Ok(if self.trusts_caller() { Watched::Yes } else { Watched::No }),
        }
    }

    /// How often the monitor has stopped watching live memory.
    pub(super) fn lapses(&self) -> usize {
        self.started().map_or(0, |monitor| monitor.notifier().lapses())
    }

    /// Whether the inbox has been told of everything that happened before this call.
    #[inline(always)]
    pub(super) fn catch_up(&self) -> bool {
        // SAFETY: it is started, and `stop` does not run beside another call.
        self.started().is_none_or(|monitor| unsafe { monitor.catch_up() })
    }
}

type Resolver = fn(&'static AtomicUsize) -> &'static AtomicUsize;

static RESOLVER: core::sync::atomic::AtomicPtr<Resolver> =
    core::sync::atomic::AtomicPtr::new(core::ptr::null_mut());

/// Lets a backend hand out a process word that anyone may write to, while caches that are given it
/// read a private one.
///
/// # Safety
///
/// `resolve` returns its argument, or a word that tells this process from its forked children.
#[doc(hidden)]
pub unsafe fn set_process_word_resolver(resolve: &'static Resolver) {
    RESOLVER.store(core::ptr::from_ref(resolve).cast_mut(), Release);
}

/// Tells the process that made a cache from its forked children.
pub(super) struct ForkGuard {
    word: &'static AtomicUsize,
    value: usize,
}

impl ForkGuard {
    pub(super) fn new(word: Option<&'static AtomicUsize>) -> Self {
        static CONSTANT: AtomicUsize = AtomicUsize::new(0);
        // SAFETY: it is null, or was made from a `'static` reference.
        let resolve = unsafe { RESOLVER.load(Acquire).as_ref() };
        let word = word.map_or(&CONSTANT, |word| resolve.map_or(word, |resolve| resolve(word)));
        Self { word, value: word.load(Relaxed) }
    }

    #[inline]
    pub(super) fn is_forked(&self) -> bool {
        self.word.load(Relaxed) != self.value
    }
}
