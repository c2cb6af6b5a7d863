//! The array of records, and a bit for each that is in use.

use super::claim::Claim;
use super::record::{RECORD_LEN, Record};
use crate::shm::shared_bytes::{Blocks, SharedBytes};
use crate::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};

/// A set of small numbers.
#[derive(Clone, Copy, Debug)]
pub(super) struct Bits(Blocks<4>);

impl Bits {
    #[inline]
    pub(super) fn new(bytes: SharedBytes) -> Self {
        Self(Blocks::new(bytes))
    }

    pub(super) fn len_for(count: u64) -> u64 {
        count.div_ceil(32) * 4
    }

    #[inline]
    pub(super) fn insert(self, number: usize) {
        self.0.word(number / 32).fetch_or(1 << (number % 32), AcqRel);
    }

    #[inline]
    pub(super) fn remove(self, number: usize) {
        self.0.word(number / 32).fetch_and(!(1 << (number % 32)), AcqRel);
    }

    #[inline]
    pub(super) fn contains(self, number: usize) -> bool {
        self.0.word(number / 32).load(Acquire) >> (number % 32) & 1 != 0
    }

    /// The members, going round from the word that has `start`.
    #[inline]
    pub(super) fn members(self, start: usize) -> impl Iterator<Item = usize> {
        self.scan(start, 0)
    }

    /// The numbers that are not members, in the same order.
    #[inline]
    pub(super) fn others(self, start: usize) -> impl Iterator<Item = usize> {
        self.scan(start, u32::MAX)
    }

    #[inline]
    fn scan(self, start: usize, flip: u32) -> impl Iterator<Item = usize> {
        let first = if start / 32 < self.0.count() { start / 32 } else { 0 };
        let (mut places, mut at, mut bits) = ((first..self.0.count()).chain(0..first), 0, 0);
        core::iter::from_fn(move || {
            if bits == 0 {
                let word = |at| (at, self.0.word(at).load(Acquire) ^ flip);
                (at, bits) = places.by_ref().map(word).find(|&(_, bits)| bits != 0)?;
            }
            let bit = bits.trailing_zeros() as usize;
            bits &= bits - 1;
            Some(32 * at + bit)
        })
    }

    pub(super) fn clear(self) {
        (0..self.0.count()).for_each(|at| self.0.word(at).store(0, Relaxed));
    }
}

/// Zeroes words that others may be reading. It leaves clean pages clean.
pub(super) fn clear(bytes: SharedBytes) {
    bytes.words().filter(|word| word.load(Relaxed) != 0).for_each(|word| word.store(0, Relaxed));
}

/// A record's bit is set, under its claim, from before it is used until after it is free.
#[derive(Clone, Copy, Debug)]
pub(super) struct Records {
    array: Blocks<RECORD_LEN>,
    in_use: Bits,
}

impl Records {
    pub(super) fn new(bytes: SharedBytes, in_use: SharedBytes) -> Self {
        Self { array: Blocks::new(bytes), in_use: Bits::new(in_use) }
    }

    #[inline]
    pub(super) fn capacity(&self) -> usize {
        self.array.count()
    }

    #[inline]
    pub(super) fn get(&self, index: usize) -> Option<Record> {
        self.array.get(index).map(|bytes| Record::new(index as u32, bytes))
    }

    pub(super) fn all(&self) -> impl Iterator<Item = Record> {
        (0..self.capacity()).filter_map(|index| self.get(index))
    }

    pub(super) fn in_use(&self, start: usize) -> impl Iterator<Item = Record> {
        self.in_use.members(start).filter_map(|index| self.get(index))
    }

    /// The records that seem free, from about `start` on.
    #[inline]
    pub(super) fn unused(&self, start: usize) -> impl Iterator<Item = Record> {
        self.in_use.others(start).filter_map(|index| self.get(index))
    }

    #[inline]
    pub(super) fn mark(&self, record: Record, is_in_use: bool) {
        match is_in_use {
            true => self.in_use.insert(record.index() as usize),
            false => self.in_use.remove(record.index() as usize),
        }
    }

    /// Forgets every claim, while no process uses the table.
    pub(super) fn drop_claims(&self) {
        let claims = self.all().map(Record::claim).filter(|claim| claim.holder().is_some());
        claims.for_each(Claim::release);
    }
}
