//! A seat's bell: how peers get the attention of an endpoint that is asleep or looking elsewhere.
//!
//! Every change of the bell's word is a read-modify-write, so going to sleep and ringing cannot
//! miss each other. A ring's `WakeFlag` avoids that cost while the other end is polling.

use super::shared_bytes::{SharedBytes, Word};
use super::step::step;
use crate::sync::atomic::AtomicU32;
use crate::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};

/// What the platform provides for waking.
#[derive(Clone, Copy, Debug)]
pub struct Signals {
    /// Wakes all who sleep on the word.
    pub wake: fn(&AtomicU32),
    /// Whether this process can issue, and is reached by, a barrier on every running thread of the
    /// region's processes. If not, all that it sends and receives rings the bell.
    pub barrier: bool,
}

/// A word to sleep on, and a bit for each seat that has called.
#[derive(Clone, Copy, Debug)]
pub struct Bell {
    word: Word,
    callers: SharedBytes,
    signals: Signals,
}

impl Bell {
    /// The value of the word while its owner sleeps and nothing has happened.
    pub const ASLEEP: u32 = 1;
    /// A ring has a message, and its sender's bit is set among the callers.
    pub const MESSAGE: u32 = 2;
    /// A receiver has handed back space or a loan.
    pub const ROOM: u32 = 4;
    /// A seat or a link has changed its state.
    pub const ROSTER: u32 = 8;
    /// Someone has found no room in the region.
    pub const SHORTAGE: u32 = 16;

    pub(super) fn new(word: Word, callers: SharedBytes, signals: Signals) -> Self {
        Self { word, callers, signals }
    }

    /// The word to sleep on.
    pub fn word(&self) -> &AtomicU32 {
        &self.word
    }

    /// Rings for `reason`. Only the first to ring a sleeper calls the OS.
    pub fn ring(&self, reason: u32) {
        // Release: the owner sees what it was rung for.
        if self.word.fetch_or(reason, AcqRel) == Self::ASLEEP {
            step("wake: rung");
            (self.signals.wake)(&self.word);
        }
    }

    pub(super) fn ring_from(&self, seat: usize) {
        self.callers.word(seat / 32 * 4).fetch_or(1 << (seat % 32), Release);
        step("wake: caller named");
        self.ring(Self::MESSAGE);
    }

    /// Whether there is nothing to [`answer`](Self::answer).
    #[inline]
    pub fn is_quiet(&self) -> bool {
        self.word.load(Relaxed) == 0
    }

    /// Marks the owner awake, names each seat that called, and returns the reasons.
    pub fn answer(&self, mut caller: impl FnMut(usize)) -> u32 {
        let reasons = self.word.swap(0, AcqRel);
        if reasons & Self::MESSAGE != 0 {
            for index in 0..self.callers.len() / 4 {
                let word = self.callers.word(4 * index);
                let bits = if word.load(Relaxed) == 0 { 0 } else { word.swap(0, Acquire) };
                ones(bits).for_each(|bit| caller(32 * index + bit));
            }
        }
        reasons
    }

    /// Marks the owner asleep, unless the bell has rung since it last answered.
    pub fn fall_asleep(&self) -> bool {
        matches!(self.word.compare_exchange(0, Self::ASLEEP, AcqRel, Acquire), Ok(_) | Err(1))
    }
}

/// The numbers of the bits that are set.
pub(super) fn ones(mut bits: u32) -> impl Iterator<Item = usize> {
    core::iter::from_fn(move || {
        let bit = (bits != 0).then(|| bits.trailing_zeros() as usize)?;
        bits &= bits - 1;
        Some(bit)
    })
}

/// A flag by which one end of a ring says that it has stopped polling, and wants its bell rung.
///
/// The listener raises it, issues the platform's barrier, and looks at the ring once more. The
/// other end writes to the ring and then reads the flag. The barrier acts as a fence between that
/// write and that read, so the busy end needs no fence.
#[derive(Clone, Copy, Debug)]
pub(super) struct WakeFlag {
    flag: Word,
    /// 1 if this process has no barrier: the flag then stays raised, or is taken to be.
    always: u32,
}

impl WakeFlag {
    pub(super) fn new(flag: Word, bell: &Bell) -> Self {
        Self { flag, always: u32::from(!bell.signals.barrier) }
    }

    pub(super) fn set(&self, raised: bool) {
        self.flag.store(u32::from(raised) | self.always, Relaxed);
    }

    /// Whether the write just made must be followed by ringing.
    #[inline]
    pub(super) fn is_raised(&self) -> bool {
        // Loom has no asymmetric barrier, so this side issues a fence in its place.
        #[cfg(loom)]
        if self.always == 0 && MODELS_BARRIERS.get() {
            loom::sync::atomic::fence(SeqCst);
        }
        core::sync::atomic::compiler_fence(SeqCst);
        self.flag.load(Relaxed) | self.always != 0
    }
}

#[cfg(loom)]
extern crate std;

#[cfg(loom)]
std::thread_local! {
    pub(super) static MODELS_BARRIERS: core::cell::Cell<bool> = const { core::cell::Cell::new(true) };
}
