//! The sending end of a ring.

use super::*;
use crate::shm::bell::{WakeFlag, ones};
use crate::shm::errors::Damage;
use crate::shm::step::step;
use crate::sync::atomic::Ordering::Release;

const LOAN_WORDS: usize = MAX_LOANS / 32;

/// The sending end of a ring. Each record needs [`make_room`](Self::make_room) to succeed first.
#[derive(Debug)]
pub struct Writer {
    cells: SharedBytes,
    /// Where the next record goes. Unless it is 0, the cell there is ours: a record always leaves
    /// one after it, for the next header or the end of the lap.
    at: usize,
    /// How far this lap is known to be free.
    limit: usize,
    stamp: u32,
    /// The last lap left cells that start with something other than its stamp, so each record
    /// clears the header after it.
    must_clear: bool,
    /// This lap has a record of several cells, so the next one must clear headers.
    has_long_records: bool,
    receiver_flag: WakeFlag,
    open_word: u32,
    ends: Ends,
    /// The position of this lap's start.
    lap: u32,
    credit: u32,
    ring: SharedBytes,
    /// The loan slots in use, and the bits of the receiver's returns as last seen.
    lent: [u32; LOAN_WORDS],
    returns: [u32; LOAN_WORDS],
    /// How many words of `lent` have been used since it was last empty.
    lent_words: usize,
    /// The entries of the later loan slots. It is `Some(None)` if there was no room for them.
    loan_table: Option<Option<SharedBytes>>,
}

impl Writer {
    /// The most that the record of a fragment, a beginning or a loan needs.
    pub const REFERENCE_LEN: usize = 16;
    /// The bytes to claim for [`set_loan_table`](Self::set_loan_table).
    pub const LOAN_TABLE_LEN: usize = loans::TABLE_LEN;

    pub(in crate::shm) fn new(ring: SharedBytes, ends: Ends, receiver: PeerId) -> Self {
        // Unnamed words too, so that a later release can take 0 there for "not known".
        (0..=CONTROL_LEN).step_by(4).for_each(|at| ring.word(at).store(0, Relaxed));
        ring.word(SENDER).store(ends.me.to_bits(), Relaxed);
        ring.word(LEN).store(ring.len() as u32, Relaxed);
        ring.word(LOAN_TABLE).store(loans::NO_TABLE, Relaxed);
        ring.word(RECEIVER_FLAG).store(1, Relaxed);
        let writer = Self {
            cells: cells(ring),
            at: 0,
            limit: cells(ring).len(),
            stamp: FIRST_STAMP,
            must_clear: true,
            has_long_records: false,
            receiver_flag: WakeFlag::new(ring.word(RECEIVER_FLAG), &ends.bell),
            open_word: receiver.open_word(),
            ends,
            lap: 0,
            credit: 0,
            ring,
            lent: [0; LOAN_WORDS],
            returns: [0; LOAN_WORDS],
            lent_words: 0,
            loan_table: None,
        };
        writer.set_wake_flag(false);
        writer
    }

    /// The most bytes that one record carries in a ring of `ring_len` bytes.
    pub fn max_inline(ring_len: usize) -> usize {
        (((ring_len - CONTROL_LEN) / 4 / CELL).max(1) * CELL - PAYLOAD).min(MAX_INLINE)
    }

    /// The ring, with its control block.
    pub fn ring(&self) -> SharedBytes {
        self.ring
    }

    /// Whether the receiver's endpoint is still open, as far as anyone has noticed.
    #[inline]
    pub fn is_open(&self) -> bool {
        self.ends.state.load(Relaxed) == self.open_word
    }

    /// The position after the last record.
    #[inline]
    pub fn position(&self) -> u32 {
        self.lap.wrapping_add(self.at as u32)
    }

    /// The receiver's position at the last [`refresh`](Self::refresh).
    #[inline]
    pub fn credit(&self) -> u32 {
        self.credit
    }

    /// Whether the receiver had finished with everything before `position` by then.
    #[inline]
    pub fn is_past(&self, position: u32) -> bool {
        self.credit.wrapping_sub(position) as i32 >= 0
    }

    /// Reads the receiver's position.
    pub fn refresh(&mut self) -> Result<(), Damage> {
        // Acquire: the receiver's reads of these cells and their fragments are over.
        let credit = self.ring.word(CREDIT).load(Acquire);
        if credit.wrapping_sub(self.credit) > self.position().wrapping_sub(self.credit)
            || !(credit as usize).is_multiple_of(CELL)
        {
            return Err(Damage("a peer hands back space that it was not sent"));
        }
        self.credit = credit;
        self.set_limit();
        Ok(())
    }

    fn set_limit(&mut self) {
        let behind = (self.lap.wrapping_sub(self.credit) as i32).max(0) as usize;
        self.limit = self.cells.len().saturating_sub(behind);
    }

    /// Whether a record of `len` bytes is known to fit.
    #[inline]
    pub fn has_room(&self, len: usize) -> bool {
        self.at + footprint(len) + CELL <= self.limit
    }

    /// Whether a record of `len` bytes, at most [`max_inline`](Self::max_inline), fits now.
    #[inline]
    pub fn make_room(&mut self, len: usize) -> Result<bool, Damage> {
        if self.has_room(len) { Ok(true) } else { self.look_for_room(len) }
    }

    fn look_for_room(&mut self, len: usize) -> Result<bool, Damage> {
        if self.at != 0 && self.at + footprint(len) + CELL > self.cells.len() {
            self.cells.word(self.at).store(self.stamp | WRAP, Release);
            step("send: wrapped");
            self.must_clear = self.has_long_records || self.at + CELL != self.cells.len();
            self.lap = self.lap.wrapping_add(self.cells.len() as u32);
            (self.at, self.stamp, self.has_long_records) = (0, next_stamp(self.stamp), false);
            self.notify();
        }
        self.refresh()?;
        Ok(self.has_room(len))
    }

    /// Sends `len` bytes, which `fill` writes, in the ring itself.
    #[inline]
    pub fn inline(
        &mut self,
        portion: Portion,
        tag: u8,
        len: usize,
        fill: impl FnOnce(SharedBytes),
    ) {
        self.push(
            INLINE + portion as u32,
            tag,
            len,
            #[inline(always)]
            |record| fill(record.rest(PAYLOAD)),
        );
    }

    /// Sends bytes of the heap, which stay untouched until the receiver [`is_past`](Self::is_past).
    #[inline]
    pub fn fragment(&mut self, portion: Portion, tag: u8, bytes: SharedBytes) {
        let offset = (bytes.addr() - self.ends.heap.addr()) as u64;
        self.push(FRAGMENT + portion as u32, tag, 8, |record| {
            record.word(EXTRA).store(bytes.len() as u32, Relaxed);
            record.store_wide(PAYLOAD, offset);
        });
    }

    /// Announces a message of `len` bytes in pieces. An unfinished one is thereby abandoned.
    pub fn begin(&mut self, tag: u8, len: u32) {
        self.push(BEGIN, tag, 0, |record| record.word(EXTRA).store(len, Relaxed));
    }

    /// Whether the next loan must wait for [`set_loan_table`](Self::set_loan_table).
    #[inline]
    pub fn needs_loan_table(&self) -> bool {
        self.lent[0].trailing_ones() as usize >= loans::SLOTS_IN_RING && self.loan_table.is_none()
    }

    /// Gives it chunks in which to note its later loans. With none, a loan that outlives this
    /// process keeps all of its chunks from being freed.
    pub fn set_loan_table(&mut self, table: Option<SharedBytes>) {
        let place = table.map_or(loans::UNKNOWN, |table| {
            table.part(0, loans::TABLE_LEN).words().for_each(|word| word.store(0, Relaxed));
            loans::TABLE_AT
                + ((table.addr() - self.ends.heap.addr()) >> self.ends.chunk_shift) as u32
        });
        self.ring.word(LOAN_TABLE).store(place, Release);
        self.loan_table = Some(table);
    }

    /// What was claimed for it: the ring, and any table of loans.
    pub fn claims(&self) -> impl Iterator<Item = SharedBytes> + use<> {
        self.loan_table.flatten().into_iter().chain([self.ring])
    }

    /// Lends bytes of the heap, and returns the loan's slot. It sends nothing if all are in use.
    pub fn lend(&mut self, tag: u8, bytes: SharedBytes) -> Option<usize> {
        let word = self.lent.iter().position(|&bits| bits != u32::MAX)?;
        let slot = 32 * word + self.lent[word].trailing_ones() as usize;
        self.lent[word] |= 1 << (slot % 32);
        self.lent_words = self.lent_words.max(word + 1);
        let offset = (bytes.addr() - self.ends.heap.addr()) as u64;
        if let Some(entry) = loans::entry(self.ring, self.loan_table.flatten(), slot) {
            let shift = self.ends.chunk_shift;
            let (first, last) =
                (offset >> shift, (offset + bytes.len() as u64 + (1 << shift) - 1) >> shift);
            let returned = self.returns[word] >> (slot % 32) & 1;
            entry.word(0).store(first as u32, Relaxed);
            entry.word(4).store(((last - first) as u32) << 1 | returned, Relaxed);
        }
        self.push(LOAN, tag, 16, |record| {
            record.word(EXTRA).store(slot as u32, Relaxed);
            record.store_wide(PAYLOAD, offset);
            record.store_wide(PAYLOAD + 8, bytes.len() as u64);
        });
        Some(slot)
    }

    /// Whether [`collect`](Self::collect) would find something.
    pub fn has_returns(&self) -> bool {
        (0..self.lent_words).any(|word| self.returned(word) != 0)
    }

    /// Names the slot of each loan that has come back.
    pub fn collect(&mut self, mut each: impl FnMut(usize)) -> Result<(), Damage> {
        let mut is_valid = true;
        for word in 0..self.lent_words {
            let returned = self.returned(word);
            is_valid &= returned & !self.lent[word] == 0;
            ones(returned & self.lent[word]).for_each(|bit| each(32 * word + bit));
            self.lent[word] &= !returned;
            self.returns[word] ^= returned;
        }
        while self.lent_words > 0 && self.lent[self.lent_words - 1] == 0 {
            self.lent_words -= 1;
        }
        if is_valid { Ok(()) } else { Err(Damage("a peer returns a buffer that it was not lent")) }
    }

    /// Whether the loan in `slot` has come back since the last [`collect`](Self::collect).
    pub fn is_returned(&self, slot: usize) -> bool {
        self.returned(slot / 32) >> (slot % 32) & 1 != 0
    }

    fn returned(&self, word: usize) -> u32 {
        loans::return_bits(self.ring, word) ^ self.returns[word]
    }

    /// Asks the receiver to ring our bell when it hands something back, or to stop. After asking,
    /// the caller issues the platform's barrier and looks once more.
    pub fn set_wake_flag(&self, raised: bool) {
        WakeFlag::new(self.ring.word(SENDER_FLAG), &self.ends.bell).set(raised);
    }

    #[inline(always)]
    fn push(&mut self, kind: u32, tag: u8, len: usize, fill: impl FnOnce(SharedBytes)) {
        debug_assert!(self.has_room(len) && len <= MAX_INLINE);
        let size = footprint(len);
        let record = self.cells.part(self.at, size + CELL);
        let header = self.stamp | kind | u32::from(tag) << 8 | (len as u32) << 16;
        if self.must_clear {
            record.word(size).store(0, Relaxed);
        }
        if size > CELL {
            self.has_long_records = true;
        }
        self.at += size;
        fill(record.part(0, PAYLOAD + len));
        step("send: filled");
        // Release: the receiver sees the record, its fragment and the cleared header.
        record.word(0).store(header, Release);
        step("send: published");
        self.notify();
    }

    #[inline(always)]
    fn notify(&self) {
        if self.receiver_flag.is_raised() {
            self.ring_bell();
        }
    }

    #[cold]
    fn ring_bell(&self) {
        self.ends.bell.ring_from(self.ends.me.seat());
    }
}
