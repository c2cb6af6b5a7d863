//! The array of records, and a bit for each that is in use.

use super::claim::Claim;
use super::record::{RECORD_LEN, Record};
use crate::shm::bell::ones;
use crate::shm::shared_bytes::SharedBytes;
use crate::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};

/// A set of small numbers.
#[derive(Clone, Copy, Debug)]
pub(super) struct Bits(pub(super) SharedBytes);

impl Bits {
    pub(super) fn len_for(count: u64) -> u64 {
        count.div_ceil(32) * 4
    }

    #[inline]
    pub(super) fn insert(self, number: usize) {
        self.0.word(number / 32 * 4).fetch_or(1 << (number % 32), AcqRel);
    }

    #[inline]
    pub(super) fn remove(self, number: usize) {
        self.0.word(number / 32 * 4).fetch_and(!(1 << (number % 32)), AcqRel);
    }

    #[inline]
    pub(super) fn contains(self, number: usize) -> bool {
        self.0.word(number / 32 * 4).load(Acquire) >> (number % 32) & 1 != 0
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
        let words = self.0.len() / 4;
        let first = if start / 32 < words { start / 32 } else { 0 };
        (first..words).chain(0..first).flat_map(move |at| {
            ones(self.0.word(4 * at).load(Acquire) ^ flip).map(move |bit| 32 * at + bit)
        })
    }

    pub(super) fn clear(self) {
        clear(self.0);
    }
}

/// Zeroes words that others may be reading. It leaves clean pages clean.
pub(super) fn clear(bytes: SharedBytes) {
    bytes.words().filter(|word| word.load(Relaxed) != 0).for_each(|word| word.store(0, Relaxed));
}

/// A record's bit is set, under its claim, from before it is used until after it is free.
#[derive(Clone, Copy, Debug)]
pub(super) struct Records {
    bytes: SharedBytes,
    in_use: Bits,
}

impl Records {
    pub(super) fn new(bytes: SharedBytes, in_use: SharedBytes) -> Self {
        Self { bytes, in_use: Bits(in_use) }
    }

    #[inline]
    pub(super) fn capacity(&self) -> usize {
        self.bytes.len() / RECORD_LEN
    }

    #[inline]
    pub(super) fn get(&self, index: usize) -> Option<Record> {
        (index < self.capacity())
            .then(|| Record::new(index as u32, self.bytes.part(index * RECORD_LEN, RECORD_LEN)))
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
        claims.for_each(Claim::give_up);
    }
}
