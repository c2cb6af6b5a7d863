//! A sender's note of which chunks each loan slot holds, for survivors to read after its death.
//!
//! An entry is two words: the first chunk, and then the number of chunks above one bit. While the
//! slot's return bits still add up to that bit, the loan is out. The first entries are in the ring's
//! control block, and the rest in a table that the sender claims when it needs them.

use super::{FIRST_LOANS, MAX_LOANS, RETURNS};
use crate::shm::shared_bytes::SharedBytes;
use crate::sync::atomic::Ordering::Acquire;

pub(super) const ENTRY: usize = 8;
pub(super) const SLOTS_IN_RING: usize = (RETURNS - FIRST_LOANS) / ENTRY;
pub(super) const TABLE_LEN: usize = MAX_LOANS * ENTRY;

// The values of the word `LOAN_TABLE`.
/// Some loans have no entry, as with a sender of the first release.
pub(super) const UNKNOWN: u32 = 0;
/// No later slot has been used.
pub(super) const NO_TABLE: u32 = 1;
/// Plus the table's first chunk.
pub(super) const TABLE_AT: u32 = 2;

/// The entry of `slot`, if it has one.
#[inline]
pub(super) fn entry(
    ring: SharedBytes,
    table: Option<SharedBytes>,
    slot: usize,
) -> Option<SharedBytes> {
    if slot < SLOTS_IN_RING {
        return Some(ring.part(FIRST_LOANS + slot * ENTRY, ENTRY));
    }
    Some(table?.part(slot * ENTRY, ENTRY))
}

/// For 32 slots, whether each has been returned an odd number of times.
#[inline]
pub(super) fn return_bits(ring: SharedBytes, word: usize) -> u32 {
    // Acquire: the borrower's accesses are over.
    let flips = |at| ring.word(RETURNS + 8 * word + at).load(Acquire);
    flips(0) ^ flips(4)
}
