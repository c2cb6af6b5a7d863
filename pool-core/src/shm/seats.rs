//! Seats: joining, leaving, noticing a death, and taking back what the dead owned.
//!
//! Each seat has two locks that the platform drops when their holder dies. No one ever waits for
//! them. The claim lock belongs to the seat's holder, or to whoever is reclaiming the seat. The
//! life lock belongs to the holder alone, from before its state says so until after it has left.

use core::fmt;

use super::errors::error;
use super::step::step;
use super::view::{CALLERS, MAX_MESSAGE, ORDERLY_SINCE, View};
use crate::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use crate::{Error, ErrorKind};

const SEAT_BITS: u32 = 12;
const SEAT_MASK: u32 = (1 << SEAT_BITS) - 1;
/// Incarnations run from 1 to this.
pub(super) const TENURES: u32 = u32::MAX >> SEAT_BITS;

/// A kernel's list of locks is linear. So with more tenants than this, no one probes them all at a
/// time unless there is cause to, or wakes them all.
pub(super) const FEW_TENANTS: usize = 64;

/// The low bits of a seat's state word. The high bits are its incarnation.
const FREE: u32 = 0;
const JOINED: u32 = 1;
const OPEN: u32 = 2;
const CLOSED: u32 = 3;
const GONE: u32 = 4;

/// The byte on which every process that has the region open holds a shared lock.
pub const PRESENCE_BYTE: u32 = 0;

/// Whether the tenant of `seat` lives, whatever its state says.
pub fn is_alive(locks: &impl Locks, seat: usize) -> bool {
    locks.is_locked(life_byte(seat))
}

fn claim_byte(seat: usize) -> u32 {
    16 + 2 * seat as u32
}

fn life_byte(seat: usize) -> u32 {
    claim_byte(seat) + 1
}

/// One tenure of one seat in a region. The next process in that seat has another id.
///
/// Ids mean the same in every process of the region, so they can be sent in messages. A seat's
/// ids repeat after 1,048,575 tenures.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct PeerId(u32);

impl PeerId {
    /// The seat's number, counted from 0.
    #[inline]
    pub const fn seat(self) -> usize {
        (self.0 & SEAT_MASK) as usize
    }

    /// The id as a number, which is never 0 for a real peer.
    #[inline]
    pub const fn to_bits(self) -> u32 {
        self.0
    }

    /// The id that [`to_bits`](Self::to_bits) gave. Any other number names no reachable peer.
    #[inline]
    pub const fn from_bits(bits: u32) -> Self {
        Self(bits)
    }

    pub(super) fn incarnation(self) -> u32 {
        self.0 >> SEAT_BITS
    }

    fn in_state(self, state: u32) -> u32 {
        self.0 & !SEAT_MASK | state
    }

    /// Its seat's state word while its endpoint is open.
    pub(super) fn open_word(self) -> u32 {
        self.in_state(OPEN)
    }
}

impl fmt::Display for PeerId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.seat(), self.incarnation())
    }
}

impl fmt::Debug for PeerId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PeerId({self})")
    }
}

/// Numbered locks that end with their holder's life.
pub trait Locks {
    /// Takes the lock if no one else has it.
    fn try_lock(&self, byte: u32) -> Result<bool, Error>;
    /// Gives it up.
    fn unlock(&self, byte: u32);
    /// Whether someone else has it. In doubt, the answer is yes.
    fn is_locked(&self, byte: u32) -> bool;
}

/// How far a tenure has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    /// It may own chunks, and has no endpoint yet.
    Joined,
    /// It has an endpoint.
    Open,
    /// Its endpoint has ended. It may still own chunks and hold loans.
    Closed,
    /// It has died or left, and touches the region no more.
    Gone,
}

impl View {
    /// Who has `seat`, unless it is free.
    pub fn tenant(&self, seat: usize) -> Option<(PeerId, Standing)> {
        // Acquire: all that the tenant wrote before this state is seen.
        let word = self.state(seat).load(Acquire);
        let standing = match word & SEAT_MASK {
            FREE => return None,
            OPEN => Standing::Open,
            CLOSED => Standing::Closed,
            GONE => Standing::Gone,
            _ => Standing::Joined,
        };
        Some((PeerId(word & !SEAT_MASK | seat as u32), standing))
    }

    /// Every seat that is not free.
    pub fn tenants(&self) -> impl Iterator<Item = (PeerId, Standing)> {
        (0..self.header().seats).filter_map(|seat| self.tenant(seat))
    }

    /// The standing of any id, real or not.
    pub fn standing(&self, peer: PeerId) -> Standing {
        let tenant = (peer.seat() < self.header().seats).then(|| self.tenant(peer.seat()));
        tenant.flatten().filter(|(id, _)| *id == peer).map_or(Standing::Gone, |(_, is)| is)
    }

    /// Takes the first free seat.
    pub fn join(&self, locks: &impl Locks) -> Result<PeerId, Error> {
        if self.should_probe_all(locks) {
            self.probe_all(locks, None);
        }
        self.reclaim(locks, None);
        for seat in 0..self.header().seats {
            if self.tenant(seat).is_some() || !locks.try_lock(claim_byte(seat))? {
                continue;
            }
            step("join: claimed");
            let word = self.state(seat).load(Acquire);
            let alive = (word & SEAT_MASK == FREE).then(|| locks.try_lock(life_byte(seat)));
            if let Some(Ok(true)) = alive {
                step("join: alive");
                let incarnation = (word >> SEAT_BITS) % TENURES + 1;
                let me = PeerId(incarnation << SEAT_BITS | seat as u32);
                self.begin_tenure(PeerId(word & !SEAT_MASK | seat as u32), me);
                // A later release may give these words a meaning, and takes 0 for "not known".
                let spare = (ORDERLY_SINCE + 4..CALLERS).step_by(4);
                spare.for_each(|at| self.record(seat).word(at).store(0, Relaxed));
                self.state(seat).store(me.in_state(JOINED), Release);
                step("join: seated");
                return Ok(me);
            }
            locks.unlock(claim_byte(seat));
            alive.transpose()?;
        }
        Err(error(ErrorKind::Exhausted, "every seat in the region is taken")
            .with_count_limit("the number of seats", self.header().seats)
            .with_cure("create it with more, or let survivors finish with what the dead sent"))
    }

    /// Whether a newcomer looks for the dead in every seat: if that is cheap, if it needs one of
    /// their seats, or if a sample of them holds one.
    fn should_probe_all(&self, locks: &impl Locks) -> bool {
        let taken = self.roster().taken;
        taken <= FEW_TENANTS
            || taken == self.header().seats
            || (self.tenants().step_by(taken / 8))
                .any(|(peer, is)| is != Standing::Gone && !locks.is_locked(life_byte(peer.seat())))
    }

    /// Lets peers send to `me`, up to `max_message` bytes at a time.
    pub fn open(&self, me: PeerId, max_message: u32) {
        self.bell(me.seat()).answer(|_| ());
        self.record(me.seat()).word(MAX_MESSAGE).store(max_message, Relaxed);
        self.note_opened(me);
        self.state(me.seat()).store(me.in_state(OPEN), Release);
        step("join: open");
        self.announce(me);
    }

    /// The longest message that an open peer takes.
    pub fn max_message(&self, peer: PeerId) -> usize {
        self.record(peer.seat()).word(MAX_MESSAGE).load(Relaxed) as usize
    }

    /// Ends the endpoint of `me`.
    pub fn close(&self, me: PeerId) {
        self.note_closed(me);
        self.state(me.seat()).store(me.in_state(CLOSED), Release);
        step("leave: closed");
        self.announce(me);
    }

    /// Gives the seat up. What it owns comes back as soon as no one needs it.
    pub fn leave(&self, locks: &impl Locks, me: PeerId) {
        self.state(me.seat()).store(me.in_state(GONE), Release);
        step("leave: gone");
        locks.unlock(life_byte(me.seat()));
        locks.unlock(claim_byte(me.seat()));
        self.reclaim(locks, None);
        self.announce(me);
    }

    /// Asks the platform whether the tenant of another process's `seat` lives, and tells everyone
    /// if not.
    pub fn probe(&self, locks: &impl Locks, seat: usize) {
        let state = self.state(seat);
        let word = state.load(Acquire);
        if matches!(word & SEAT_MASK, FREE | GONE) || locks.is_locked(life_byte(seat)) {
            return;
        }
        // The incarnation in the word keeps a late verdict from hitting the next tenant.
        if state.compare_exchange(word, word & !SEAT_MASK | GONE, AcqRel, Relaxed).is_ok() {
            step("reclaim: marked");
            self.announce(PeerId(seat as u32));
        }
    }

    /// [`probe`](Self::probe)s every seat but that of `me`.
    pub fn probe_all(&self, locks: &impl Locks, me: Option<PeerId>) {
        let others = (0..self.header().seats).filter(|&seat| Some(seat) != me.map(PeerId::seat));
        others.for_each(|seat| self.probe(locks, seat));
    }

    /// Frees each seat whose tenant is gone and no longer needed, and counts them. Every step can
    /// be repeated, so another process finishes the work if this one dies.
    pub fn reclaim(&self, locks: &impl Locks, me: Option<PeerId>) -> usize {
        self.gone_tenants(me).filter(|&gone| self.reclaim_seat(locks, gone)).count()
    }

    /// The tenants that are gone, apart from one in the seat of `me`, which is damage.
    pub(super) fn gone_tenants(&self, me: Option<PeerId>) -> impl Iterator<Item = PeerId> {
        let others = self.tenants().filter(move |(it, _)| Some(it.seat()) != me.map(PeerId::seat));
        others.filter_map(|(peer, is)| (is == Standing::Gone).then_some(peer))
    }

    pub(super) fn reclaim_seat(&self, locks: &impl Locks, gone: PeerId) -> bool {
        let seat = gone.seat();
        let free = || {
            self.withdraw_offers(seat, |_| true);
            self.keep_areas(seat);
            self.free_chunks(seat, |_| false);
            self.state(seat).store(gone.in_state(FREE), Release);
            step("reclaim: freed");
        };
        !self.is_needed(gone) && self.with_claim_lock(locks, gone, free)
    }

    /// Runs `work` under the claim lock of a seat that `gone` still has, and says whether it did.
    pub(super) fn with_claim_lock(
        &self,
        locks: &impl Locks,
        gone: PeerId,
        work: impl FnOnce(),
    ) -> bool {
        let is_there = || self.tenant(gone.seat()) == Some((gone, Standing::Gone));
        if !is_there() || !locks.try_lock(claim_byte(gone.seat())).unwrap_or(false) {
            return false;
        }
        step("reclaim: locked");
        let has_run = is_there().then(work).is_some();
        locks.unlock(claim_byte(gone.seat()));
        has_run
    }
}
