//! Who holds each object: a row of two-bit counts for each seat, which its tenant alone writes.
//!
//! A holder counts itself and then reads the record's state. Whoever ends an object changes the
//! state and then reads the counts. So one of them sees the other. A row counts only while the id
//! beside it is not gone, which is how a dead holder's references fall away.

use core::ops::Range;

use hashbrown::HashMap;

use super::claim::is_gone;
use super::order::write_then_read;
use super::records::clear;
use crate::shm::seats::PeerId;
use crate::shm::shared_bytes::{Blocks, SharedBytes, Word};
use crate::shm::view::View;
use crate::sync::Mutex;
use crate::sync::atomic::Ordering::{Relaxed, SeqCst};

/// In place of a tenant's id: the row is clean, or its tenant's death has been noted.
const VACANT: u32 = 0;
const NOTED: u32 = 1;
/// A count that stands for this many holds or more.
const MANY: u32 = 3;

#[derive(Clone, Copy, Debug)]
pub(super) struct Holds {
    /// One more than the highest seat that has used objects.
    seats_used: Word,
    tenants: SharedBytes,
    rows: SharedBytes,
    row_len: usize,
}

impl Holds {
    pub(super) fn row_len(capacity: u64) -> u64 {
        capacity.div_ceil(4).next_multiple_of(64)
    }

    pub(super) fn new(seats_used: Word, tenants: SharedBytes, rows: SharedBytes) -> Self {
        Self { seats_used, tenants, rows, row_len: rows.len() / (tenants.len() / 4) }
    }

    /// The seats that have ever used objects.
    #[inline]
    pub(super) fn seats(&self) -> Range<usize> {
        0..(self.seats_used.load(SeqCst) as usize).min(self.tenants.len() / 4)
    }

    #[inline]
    fn tenant(&self, seat: usize) -> Word {
        self.tenants.word(4 * seat)
    }

    #[inline]
    fn row(&self, seat: usize) -> SharedBytes {
        self.rows.part(seat * self.row_len, self.row_len)
    }

    /// The live processes that hold the record's object.
    #[inline]
    pub(super) fn holders(&self, view: &View, index: u32) -> impl Iterator<Item = PeerId> {
        self.seats().filter_map(move |seat| {
            // The id is read first, so that a dead tenant's count is not taken for its successor's.
            let tenant = PeerId::from_bits(self.tenant(seat).load(SeqCst));
            let (word, shift) = count_of(Blocks::new(self.row(seat)), index);
            let holds = tenant.incarnation() != 0 && word.load(SeqCst) >> shift & MANY != 0;
            (holds && !is_gone(view, tenant)).then_some(tenant)
        })
    }

    #[inline]
    pub(super) fn is_held(&self, view: &View, index: u32) -> bool {
        self.holders(view, index).next().is_some()
    }

    pub(super) fn has_entered(&self, me: PeerId) -> bool {
        self.tenant(me.seat()).load(Relaxed) == me.to_bits()
    }

    /// Gives `me` a clean row. It first calls `note` if the last tenant never left.
    pub(super) fn enter(&self, me: PeerId, note: impl FnOnce()) {
        self.seats_used.fetch_max(me.seat() as u32 + 1, SeqCst);
        let last = self.tenant(me.seat()).load(SeqCst);
        if last > NOTED {
            note();
        }
        if last != VACANT {
            clear(self.row(me.seat()));
        }
        self.tenant(me.seat()).swap(me.to_bits(), SeqCst);
    }

    /// For a tenant that holds nothing and has nothing half done.
    pub(super) fn leave(&self, me: PeerId) {
        let _ = self.tenant(me.seat()).compare_exchange(me.to_bits(), VACANT, SeqCst, Relaxed);
    }

    /// The tenants that have gone without leaving, and whose deaths have yet to be noted.
    pub(super) fn dead(&self, view: &View) -> impl Iterator<Item = (usize, PeerId)> {
        let tenants = self.seats().map(|seat| (seat, self.tenant(seat).load(SeqCst)));
        let tenants = tenants.filter(|&(_, bits)| bits > NOTED);
        tenants.map(|(seat, bits)| (seat, PeerId::from_bits(bits))).filter(|it| is_gone(view, it.1))
    }

    pub(super) fn mark_noted(&self, seat: usize, dead: PeerId) {
        let _ = self.tenant(seat).compare_exchange(dead.to_bits(), NOTED, SeqCst, Relaxed);
    }

    /// Forgets every hold, while no process uses the table.
    pub(super) fn reset(&self) {
        clear(self.tenants);
        clear(self.rows);
    }

    /// The row of a tenant that has entered.
    pub(super) fn own_row(&self, me: PeerId) -> OwnRow {
        OwnRow { row: Blocks::new(self.row(me.seat())), extra: Mutex::new(HashMap::new()) }
    }
}

#[inline]
fn count_of(row: Blocks<4>, index: u32) -> (Word, u32) {
    (row.word(index as usize / 16), index % 16 * 2)
}

/// This process's holds.
pub(super) struct OwnRow {
    row: Blocks<4>,
    /// By record, the holds beyond [`MANY`]. A count falls from that value only under this lock.
    extra: Mutex<HashMap<u32, usize>>,
}

impl OwnRow {
    /// Fetches the count while the caller reads the record.
    #[inline]
    pub(super) fn prefetch(&self, index: u32) {
        self.row.get(index as usize / 16).inspect(|word| word.bytes().prefetch_to_write());
    }

    /// Adds 1 to a count, or takes 1 off, if it is within `from`. It returns what the count was.
    #[inline(always)]
    fn change(&self, index: u32, from: Range<u32>, by: i32) -> Option<u32> {
        let (word, shift) = count_of(self.row, index);
        let step = |all: u32| {
            from.contains(&(all >> shift & MANY)).then(|| all.wrapping_add_signed(by << shift))
        };
        let before = word.fetch_update(SeqCst, SeqCst, step);
        write_then_read();
        before.ok().map(|all| all >> shift & MANY)
    }

    #[inline]
    pub(super) fn add(&self, index: u32) {
        if self.change(index, 0..MANY, 1).is_none() {
            self.add_to_many(index);
        }
    }

    #[cold]
    fn add_to_many(&self, index: u32) {
        let mut extra = self.extra.lock();
        if self.change(index, 0..MANY, 1).is_none() {
            *extra.entry(index).or_default() += 1;
        }
    }

    /// Says whether that was this process's last hold on the object.
    #[inline]
    pub(super) fn remove(&self, index: u32) -> bool {
        self.change(index, 1..MANY, -1).or_else(|| self.remove_from_many(index)) == Some(1)
    }

    #[cold]
    fn remove_from_many(&self, index: u32) -> Option<u32> {
        let mut extra = self.extra.lock();
        match extra.get_mut(&index) {
            Some(count @ 2..) => *count -= 1,
            Some(_) => _ = extra.remove(&index),
            None => return self.change(index, 1..MANY + 1, -1),
        }
        None
    }
}
