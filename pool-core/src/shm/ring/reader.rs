//! The receiving end of a ring.

use super::*;
use crate::shm::bell::WakeFlag;
use crate::shm::errors::Damage;
use crate::shm::step::step;
use crate::sync::atomic::Ordering::Release;

/// What a record brings. Its ranges have been checked, and stay put until the record is consumed
/// and the credit is next returned, or for a loan until it is given back.
#[derive(Clone, Copy, Debug)]
pub enum Body {
    /// A message.
    Whole(SharedBytes),
    /// The length of a message that follows in pieces.
    Begin(usize),
    /// The next piece.
    Piece(SharedBytes),
    /// A buffer, and the slot through which it goes back.
    Loan(SharedBytes, usize),
}

/// A private copy of a record's header.
#[derive(Clone, Copy, Debug)]
pub struct Record {
    /// The message's tag.
    pub tag: u8,
    /// What it brings.
    pub body: Body,
    size: usize,
    /// How much of the sender's memory it ties up.
    weight: usize,
}

/// What [`Reader::take_inline`] found.
#[derive(Clone, Copy, Debug)]
pub enum Peek {
    /// Nothing.
    Empty,
    /// A message and its tag, now consumed.
    Inline(u8, SharedBytes),
    /// Something that takes [`Reader::peek`].
    Other,
}

/// The receiving end of a ring.
#[derive(Debug)]
pub struct Reader {
    cells: SharedBytes,
    /// Where the next record is. There is always a cell there.
    at: usize,
    stamp: u32,
    last_stamp: u32,
    /// The weight of what has been consumed and not yet handed back.
    owed: usize,
    lap: u32,
    credit: Word,
    heap: SharedBytes,
    return_path: ReturnPath,
    returns: [u32; MAX_LOANS / 32],
}

impl Reader {
    pub(in crate::shm) fn new(ring: SharedBytes, ends: Ends) -> Self {
        ring.word(READER_STATE).store(HELD, Relaxed);
        step("accept: held");
        let sender_flag = WakeFlag::new(ring.word(SENDER_FLAG), &ends.bell);
        Self {
            cells: cells(ring),
            at: 0,
            stamp: FIRST_STAMP,
            last_stamp: 0,
            owed: 0,
            lap: 0,
            credit: ring.word(CREDIT),
            heap: ends.heap,
            return_path: ReturnPath { ring, sender_flag, bell: ends.bell },
            returns: [0; _],
        }
    }

    /// What gives loans back, and says when this end is done.
    pub fn return_path(&self) -> ReturnPath {
        self.return_path
    }

    /// The position of the next record.
    #[inline]
    pub fn position(&self) -> u32 {
        self.lap.wrapping_add(self.at as u32)
    }

    /// The bytes of cells in the ring.
    pub fn capacity(&self) -> usize {
        self.cells.len()
    }

    #[inline]
    fn header(&self) -> u32 {
        // Acquire: pairs with the store that published the record.
        self.cells.word(self.at).load(Acquire)
    }

    #[inline]
    fn is_stale(&self, header: u32) -> bool {
        header & STAMP == self.last_stamp || header == 0
    }

    /// Whether [`peek`](Self::peek) would find neither a record nor damage.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.is_stale(self.header())
    }

    /// Consumes the next record if it is a whole inline message whose tag is `wanted`. This is the
    /// short way through [`peek`](Self::peek) and [`consume`](Self::consume).
    #[inline(always)]
    pub fn take_inline(&mut self, wanted: impl FnOnce(u8) -> bool) -> Peek {
        let header = self.header();
        if header & (STAMP | KIND) != self.stamp | INLINE {
            return if self.is_stale(header) { Peek::Empty } else { Peek::Other };
        }
        let (tag, len) = ((header >> 8) as u8, (header >> 16) as usize);
        // A branch, unlike arithmetic, lets the CPU fetch the next header before this one is here.
        let mut size = CELL;
        if len > CELL - PAYLOAD {
            core::hint::cold_path();
            size = footprint(len);
        }
        if self.at + size >= self.cells.len() || !wanted(tag) {
            return Peek::Other;
        }
        let bytes = self.cells.part(self.at + PAYLOAD, len);
        self.at += size;
        self.owed += size;
        Peek::Inline(tag, bytes)
    }

    /// The next record, which stays the next until it is consumed.
    #[inline]
    pub fn peek(&mut self) -> Result<Option<Record>, Damage> {
        let mut header = self.header();
        if header == self.stamp | WRAP && self.at != 0 {
            self.owed = self.owed.saturating_add(self.cells.len() - self.at);
            self.lap = self.lap.wrapping_add(self.cells.len() as u32);
            (self.at, self.last_stamp, self.stamp) = (0, self.stamp, next_stamp(self.stamp));
            header = self.header();
        }
        if self.is_stale(header) {
            return Ok(None);
        }
        self.parse(header).map(Some).ok_or(Damage("a peer's ring holds a malformed record"))
    }

    #[inline]
    fn parse(&self, header: u32) -> Option<Record> {
        let (kind, len) = (header & KIND, (header >> 16) as usize);
        let size = footprint(len);
        if header & STAMP != self.stamp || self.at + size >= self.cells.len() {
            return None;
        }
        let record = self.cells.part(self.at, PAYLOAD + len);
        let extra = || record.word(EXTRA).load(Relaxed);
        let part = |bytes| if kind & 1 == 0 { Body::Whole(bytes) } else { Body::Piece(bytes) };
        let mut weight = size;
        let body = match (kind, len) {
            _ if kind & !1 == INLINE => part(record.rest(PAYLOAD)),
            (_, 8) if kind & !1 == FRAGMENT => {
                let bytes = self.heap.get(record.load_wide(PAYLOAD), extra().into())?;
                weight = weight.saturating_add(bytes.len());
                part(bytes)
            }
            (BEGIN, 0) => Body::Begin(extra() as usize),
            (LOAN, 16) => Body::Loan(
                self.heap.get(record.load_wide(PAYLOAD), record.load_wide(PAYLOAD + 8))?,
                Some(extra() as usize).filter(|&slot| slot < MAX_LOANS)?,
            ),
            _ => return None,
        };
        Some(Record { tag: (header >> 8) as u8, body, size, weight })
    }

    /// Steps over the record that [`peek`](Self::peek) gave.
    #[inline]
    pub fn consume(&mut self, record: &Record) {
        self.at += record.size;
        self.owed = self.owed.saturating_add(record.weight).min(usize::MAX / 2);
    }

    /// Hands back what has been consumed, if it weighs `least` bytes or more.
    #[inline]
    pub fn return_credit(&mut self, least: usize) {
        if self.owed >= least {
            self.owed = 0;
            // Release: our reads are over before the sender writes there again.
            self.credit.store(self.position(), Release);
            step("receive: credited");
            self.return_path.notify();
        }
    }

    /// [`ReturnPath::give_back`], but cheaper.
    pub fn give_back(&mut self, slot: usize) {
        self.returns[slot / 32] ^= 1 << (slot % 32);
        // Release: our accesses to the buffer are over.
        self.return_path.ring.word(RETURNS + slot / 32 * 8).store(self.returns[slot / 32], Release);
        step("loan: returned");
        self.return_path.notify();
    }

    /// Asks the sender to ring our bell after each record, or to stop. After asking, the caller
    /// issues the platform's barrier and looks once more.
    pub fn set_wake_flag(&self, raised: bool) {
        WakeFlag::new(self.return_path.ring.word(RECEIVER_FLAG), &self.return_path.bell)
            .set(raised);
    }
}

/// The part of a receiving end that its loans keep. Any thread may use it, and it cannot fail.
#[derive(Clone, Copy, Debug)]
pub struct ReturnPath {
    ring: SharedBytes,
    sender_flag: WakeFlag,
    bell: Bell,
}

impl ReturnPath {
    /// Returns the loan in `slot`.
    pub fn give_back(&self, slot: usize) {
        // Release: our accesses to the buffer are over.
        self.ring.word(RETURNS + slot / 32 * 8 + 4).fetch_xor(1 << (slot % 32), Release);
        step("loan: returned");
        self.notify();
    }

    /// Says that no more records will be read, so that only the loans are still in use.
    pub fn stop_reading(&self) {
        // Release: our reads of the fragments are over.
        self.ring.word(DRAINED).store(1, Release);
    }

    /// Says that nothing will touch the ring or its loans again.
    pub fn finish(&self) {
        self.ring.word(READER_STATE).store(DONE, Release);
        step("accept: done");
        self.bell.ring(Bell::ROSTER);
    }

    #[inline]
    fn notify(&self) {
        if self.sender_flag.is_raised() {
            self.bell.ring(Bell::ROOM);
        }
    }
}
