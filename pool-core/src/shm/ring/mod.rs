//! The ring from one sender to one receiver: its format.
//!
//! A ring is a control block and then cells. A record takes one or more cells, and starts with a
//! word that holds the stamp of the current lap, so the receiver polls the very cache line that
//! brings the message. The receiver hands cells back by storing its position as the credit.

mod loans;
mod reader;
#[cfg(feature = "alloc")]
mod references;
mod writer;

pub use reader::{Body, Peek, Reader, Record, ReturnPath};
#[cfg(feature = "alloc")]
pub(super) use references::{in_use, is_drained};
pub use writer::Writer;

use super::bell::Bell;
use super::seats::PeerId;
use super::shared_bytes::{SharedBytes, Word};
use crate::sync::atomic::Ordering::{Acquire, Relaxed};

// The control block. Each word has one writer, and those that change often have 128 bytes each.
/// Sender: its id.
const SENDER: usize = 0;
/// Sender: the length of the ring, with this block.
const LEN: usize = 4;
/// Sender: the wake flag for credit and loans.
const SENDER_FLAG: usize = 8;
/// Sender: where the entries of later loan slots are. See [`loans`].
const LOAN_TABLE: usize = 12;
/// Receiver: the wake flag for messages. It starts raised.
const RECEIVER_FLAG: usize = 64;
/// Receiver: 0, then [`HELD`], then [`DONE`].
const READER_STATE: usize = 68;
/// Receiver: 1 once it will read no more records, although it may still hold loans.
const DRAINED: usize = 72;
/// Receiver: how many bytes of cells it has finished with, wrapping.
const CREDIT: usize = 128;
/// Sender: the entries of the first loan slots.
const FIRST_LOANS: usize = 192;
/// Receiver: pairs of words with a bit for each of 32 loan slots, and a return flips one of the two.
/// The first word is the reader's alone, which spares it a locked instruction.
const RETURNS: usize = 256;
/// The bytes of a ring that come before its cells.
pub(super) const CONTROL_LEN: usize = 512;

pub(super) const HELD: u32 = 1;
pub(super) const DONE: u32 = 2;

/// The most buffers that one sender can have on loan to one receiver.
pub const MAX_LOANS: usize = 1024;
/// The most bytes that one record can carry.
const MAX_INLINE: usize = u16::MAX as usize;

const CELL: usize = 16;
pub(super) const MIN_DATA_LEN: usize = 64;

// A record is a word of stamp, kind, tag and length, then a word whose meaning depends on the
// kind, then that length of bytes.
const STAMP: u32 = 0xf0;
const FIRST_STAMP: u32 = 0x10;
const KIND: u32 = 0x0f;
const EXTRA: usize = 4;
const PAYLOAD: usize = 8;

/// Whether a record holds a whole message or the next piece of one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Portion {
    /// The bytes are a message.
    Whole = 0,
    /// The bytes continue the message that was begun.
    Piece = 1,
}

/// Plus a [`Portion`]: the bytes are in the record.
const INLINE: u32 = 0;
/// Plus a [`Portion`]: the extra word is a length, and the bytes are an offset in the heap.
const FRAGMENT: u32 = 2;
/// The extra word is the length of a message that follows in pieces.
const BEGIN: u32 = 4;
/// The extra word is a loan slot, and the bytes are an offset in the heap and a length.
const LOAN: u32 = 5;
/// The rest of this lap is skipped. Every lap ends with one.
const WRAP: u32 = 6;

/// What one end of a ring knows of the region.
#[derive(Clone, Copy, Debug)]
pub(super) struct Ends {
    pub(super) me: PeerId,
    pub(super) heap: SharedBytes,
    /// The logarithm of the chunk size.
    pub(super) chunk_shift: u32,
    /// The other end's bell.
    pub(super) bell: Bell,
    /// The other end's state word.
    pub(super) state: Word,
}

/// The bytes of cells that a record of `len` bytes takes.
#[inline]
const fn footprint(len: usize) -> usize {
    (PAYLOAD + len + CELL - 1) & !(CELL - 1)
}

/// Stamps run from 1 to 15, so a zeroed word has none.
fn next_stamp(stamp: u32) -> u32 {
    stamp % STAMP + FIRST_STAMP
}

fn cells(ring: SharedBytes) -> SharedBytes {
    ring.part(CONTROL_LEN, (ring.len() - CONTROL_LEN) / CELL * CELL)
}

/// The length of the ring at the start of `bytes`, if `sender` made it.
pub(super) fn stated_len(bytes: SharedBytes, sender: PeerId) -> Option<u32> {
    (bytes.word(SENDER).load(Relaxed) == sender.to_bits()).then(|| bytes.word(LEN).load(Relaxed))
}

pub(super) fn reader_state(ring: SharedBytes) -> u32 {
    // Acquire: after `DONE` the memory is reused, and the receiver's reads must be over.
    ring.word(READER_STATE).load(Acquire)
}
