//! Who is in a region, who is told when that changes, and how each tenure ended.

use super::bell::Bell;
use super::header::CHANGES;
use super::seats::{FEW_TENANTS, PeerId, Standing, TENURES};
use super::view::{CLOSED_BITS, HAS_OPENED, ORDERLY_SINCE, View};
use crate::sync::atomic::Ordering::{Acquire, Relaxed, Release};

/// A seat has a bit for each of its last 32 tenures. A newcomer clears its own before its state
/// shows that it is there, so the oldest bit cannot be relied on.
const REMEMBERED: u32 = 31;

/// How many endpoints of a large region are woken for every change. A server is among them, as a rule.
const ALWAYS_RUNG: usize = 4;

/// The seats of a region, counted in one pass.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Roster {
    /// Those that are not free.
    pub(super) taken: usize,
    pub(super) open: usize,
    pub(super) gone: usize,
}

fn closed_bit(peer: PeerId) -> u32 {
    1 << (peer.incarnation() % 32)
}

/// How many tenures of a seat `later` comes after `earlier`.
fn distance(earlier: u32, later: u32) -> u32 {
    (later % TENURES + TENURES - earlier % TENURES) % TENURES
}

impl View {
    pub(super) fn roster(&self) -> Roster {
        let mut roster = Roster::default();
        for (_, standing) in self.tenants() {
            roster.taken += 1;
            roster.gone += usize::from(standing == Standing::Gone);
            roster.open += usize::from(standing == Standing::Open);
        }
        roster
    }

    /// Whether the tenant of `seat` keeps the words that the first release leaves at 0.
    pub(super) fn keeps_full_record(&self, seat: usize) -> bool {
        self.record(seat).word(ORDERLY_SINCE).load(Relaxed) != 0
    }

    /// Records that `me` follows `last`, under the seat's claim lock. From the tenure in
    /// `ORDERLY_SINCE` up to the current one, no endpoint has ended by a death.
    pub(super) fn begin_tenure(&self, last: PeerId, me: PeerId) {
        let record = self.record(me.seat());
        let has_died = record.word(HAS_OPENED).load(Relaxed) != 0
            && record.word(CLOSED_BITS).load(Relaxed) & closed_bit(last) == 0;
        let since = record.word(ORDERLY_SINCE).load(Relaxed);
        // Incarnations wrap, so the run is kept to half of their range.
        if has_died || since == 0 || distance(since, me.incarnation()) > TENURES / 2 {
            record.word(ORDERLY_SINCE).store(me.incarnation(), Relaxed);
        }
        record.word(CLOSED_BITS).fetch_and(!closed_bit(me), Relaxed);
    }

    pub(super) fn note_opened(&self, me: PeerId) {
        self.record(me.seat()).word(HAS_OPENED).store(1, Relaxed);
    }

    pub(super) fn note_closed(&self, me: PeerId) {
        // Release: whoever takes this bit for an earlier tenant's also sees our incarnation.
        self.record(me.seat()).word(CLOSED_BITS).fetch_or(closed_bit(me), Release);
    }

    /// Whether a peer that is no longer open closed its endpoint itself. It is `None` if the seat
    /// has had too many tenants since, of which one died or was of the first release.
    pub fn closed_itself(&self, peer: PeerId) -> Option<bool> {
        let record = self.record(peer.seat());
        let bits = record.word(CLOSED_BITS).load(Acquire);
        let current = PeerId::from_bits(self.state(peer.seat()).load(Acquire)).incarnation();
        let age = distance(peer.incarnation(), current);
        if age < REMEMBERED {
            return Some(bits & closed_bit(peer) != 0);
        }
        let since = record.word(ORDERLY_SINCE).load(Relaxed);
        (since != 0 && (age..=TENURES / 2).contains(&distance(since, current))).then_some(true)
    }

    /// A count that moves whenever [`announce`](Self::announce) leaves someone out.
    #[cfg(feature = "alloc")]
    pub(super) fn quiet_changes(&self) -> u32 {
        // Acquire: the seat's new state is seen.
        self.bytes().word(CHANGES).load(Acquire)
    }

    /// Tells endpoints that the seat of `changed` has a new state. Of many, it rings the first few and
    /// those with a ring to or from it. The others find out at their next probe.
    pub(super) fn announce(&self, changed: PeerId) {
        let others = || {
            self.tenants().filter_map(|(peer, standing)| {
                (standing == Standing::Open && peer.seat() != changed.seat()).then_some(peer.seat())
            })
        };
        let are_many = others().nth(FEW_TENANTS).is_some();
        if are_many {
            self.bytes().word(CHANGES).fetch_add(1, Release);
        }
        for (index, seat) in others().enumerate() {
            if !are_many
                || index < ALWAYS_RUNG
                || !self.keeps_full_record(seat)
                || self.are_linked(changed.seat(), seat)
            {
                self.bell(seat).ring(Bell::ROSTER);
            }
        }
    }
}
