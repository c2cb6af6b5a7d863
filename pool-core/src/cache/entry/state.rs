//! Where an entry is in its life, and the word through which hits hold it.

use crate::Access;
use crate::cache::seq_cst;
use crate::sync::atomic::AtomicUsize;
use crate::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};

/// Changed only under the cache's lock.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Status {
    Free,
    /// The registrar is being called. It is in the range index, so that invalidations get through.
    Registering,
    /// The same, but it will serve one use: it cannot be watched, or was invalidated meanwhile.
    RegisteringOnce,
    Live,
    /// Out of the range index, and waiting for its last holder.
    Retired,
    /// Waiting for, or in, its deregistration.
    Deregistering,
    /// Its deregistration failed, and can be tried again.
    Failed,
    /// A registration failed half way, and left no key to undo it with.
    Stuck,
    /// Deregistered under its holders, at the end of the cache.
    Ended,
}

/// The low bits of the word are the registration's [`Access`].
const RIGHTS: usize = 0x3f;
/// Each of its pages holds a part of a block whose free the global allocator will report. So a hit
/// need not ask the monitor.
pub(crate) const HEAP: usize = 1 << 6;
/// It must be deregistered before its memory moves. Unless it is also kept it is never [`LIVE`], so
/// that its only holders are guards, and the last of them can deregister it before it returns.
pub(crate) const BY_ADDRESS: usize = 1 << 7;
/// Holders may come without the lock.
pub(crate) const LIVE: usize = 1 << 8;
/// It stays registered when idle.
pub(crate) const KEEP: usize = 1 << 9;
/// It belongs to a device allocation, whose id a hit must check.
pub(crate) const DEVICE: usize = 1 << 10;
/// One counted holder. The rest of the word counts them.
const HOLDER: usize = 1 << 11;
/// Hits stop counting here, which leaves room for those that come from hazard slots.
const MOST_HOLDERS: usize = usize::MAX / 2;

const _: () = assert!(Access::all().bits() as usize <= RIGHTS);

#[inline]
pub(crate) fn rights(access: Access) -> usize {
    access.bits() as usize & RIGHTS
}

/// An entry's rights, flags and counted holders. The flags change only under the cache's lock.
#[derive(Default)]
pub(crate) struct State(AtomicUsize);

impl State {
    /// Starts a new use of the entry, with one holder.
    pub(crate) fn start(&self, flags: usize) {
        self.0.store(flags | HOLDER, Relaxed);
    }

    /// Ends a use that no one else has seen.
    pub(crate) fn clear(&self) {
        self.0.store(0, Relaxed);
    }

    /// Release: a hit that sees [`LIVE`] sees the range and the key.
    pub(crate) fn set(&self, flags: usize) {
        self.0.fetch_or(flags, Release);
    }

    /// Turns new holders away, before the hazard slots are read. Says whether it was [`LIVE`].
    pub(super) fn close(&self) -> bool {
        self.0.fetch_and(!LIVE, seq_cst::write(SeqCst)) & LIVE != 0
    }

    /// The flags, for a hit that has just taken a hazard slot.
    #[inline]
    pub(crate) fn confirm(&self) -> usize {
        self.0.load(seq_cst::read(SeqCst))
    }

    pub(crate) fn access(&self) -> Access {
        Access::from_bits_retain((self.0.load(Relaxed) & RIGHTS) as u32)
    }

    #[inline]
    pub(crate) fn has(&self, flags: usize) -> bool {
        self.0.load(Relaxed) & flags == flags
    }

    /// Acquire: if there are none, what they did with the key is over.
    pub(crate) fn holders(&self) -> usize {
        self.0.load(Acquire) / HOLDER
    }

    /// Counts a holder if all of `flags` are set. Without the lock, they include [`LIVE`].
    #[inline]
    pub(crate) fn try_hold(&self, flags: usize) -> bool {
        let add = |state| (state & flags == flags && state < MOST_HOLDERS).then(|| state + HOLDER);
        self.0.fetch_update(Acquire, Relaxed, add).is_ok()
    }

    /// Counts a holder that has a hazard slot.
    pub(super) fn add_holder(&self) {
        self.0.fetch_add(HOLDER, Relaxed);
    }

    /// Counts a holder out, and says whether the entry may now have to be deregistered.
    #[inline]
    pub(crate) fn release(&self) -> bool {
        let state = self.0.fetch_sub(HOLDER, AcqRel);
        state / HOLDER == 1 && state & (LIVE | KEEP) != LIVE | KEEP
    }
}
