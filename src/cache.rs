//! The registration cache: keeps registrations of memory that no pool owns, and never serves a
//! stale one.
//!
//! Start from `monitored`, which is safe. [`CacheBuilder::heap`] saves its system call on each hit
//! for vectors and their kin. `notified` and `explicit` save it for any memory, and rest on a promise
//! of yours. `docs/registration-cache.md` compares them.
#![allow(unsafe_code)]

pub use pinpool_core::cache::*;
#[cfg(feature = "posix")]
use {
    crate::Registrar,
    pinpool_posix::monitor::{Userfaultfd, process_word},
};

/// A cache that watches private anonymous memory through [`Userfaultfd`], and registers other
/// memory for each use. Where the kernel has no working monitor it keeps nothing, and
/// [`Cache::monitor_error`] says why.
///
/// ```
/// use pinpool::Access;
///
/// # let nic = pinpool::testing::MockRegistrar::new("nic");
/// let cache = pinpool::cache::monitored(nic).max_bytes(64 << 20).build()?;
/// let message = vec![7_u8; 1 << 20];
/// let guard = cache.acquire(&message, Access::default())?;
/// assert!(guard.keys().covers(message.as_ptr(), message.len()));
/// # Ok::<(), pinpool::Error>(())
/// ```
#[cfg(feature = "posix")]
pub fn monitored<R: Registrar>(registrar: R) -> CacheBuilder<R> {
    Cache::builder(registrar).monitor(Userfaultfd::private())
}

/// A cache that hears from `notifier`: a [`NotifyingAllocator`]'s, or one that your hooks call. It
/// refuses to serve a forked child.
///
/// # Safety
///
/// As [`CacheBuilder::notified_by`], less what that asks about forks.
#[cfg(feature = "posix")]
pub unsafe fn notified<R: Registrar>(registrar: R, notifier: &'static Notifier) -> CacheBuilder<R> {
    // SAFETY: the caller invalidates memory before it goes, and the word keeps forked children out.
    unsafe { Cache::builder(registrar).notified_by(notifier) }
        .process_word(process_word())
        .page_size(Userfaultfd::private().page_size())
}

/// A cache that relies on calls of [`Cache::invalidate`]. It refuses to serve a forked child.
///
/// # Safety
///
/// As [`CacheBuilder::explicit`], less what that asks about forks.
#[cfg(feature = "posix")]
pub unsafe fn explicit<R: Registrar>(registrar: R) -> CacheBuilder<R> {
    // SAFETY: the caller invalidates memory before it goes, and the word keeps forked children out.
    unsafe { Cache::builder(registrar).explicit() }
        .process_word(process_word())
        .page_size(Userfaultfd::private().page_size())
}
