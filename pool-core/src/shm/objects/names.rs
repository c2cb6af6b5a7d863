//! The index from names to records: a hash table in which each name has a choice of two buckets.
//!
//! Entries never move, so a search that runs beside any change finds what stays. The index may
//! hold a name twice. Writers settle which of them has it by their records' states.

use super::key::Key;
use super::order::write_then_read;
use super::records::clear;
use crate::shm::shared_bytes::{Block, Blocks, SharedBytes, Word};
use crate::sync::atomic::Ordering::{Relaxed, SeqCst};

const BUCKET_LEN: usize = 64;
/// Of a bucket's 16 entries, this many are in use on average when every record has a name.
const LOAD: u64 = 8;
/// A name goes to its first bucket while that has fewer entries, so most searches end there.
const ROOMY: usize = 10;

#[derive(Clone, Copy, Debug)]
pub(super) struct Names {
    buckets: Blocks<BUCKET_LEN>,
    /// The bits of an entry that hold its record's number plus one. The others are from the hash.
    index_mask: u32,
}

impl Names {
    pub(super) fn len_for(capacity: u64) -> u64 {
        capacity.div_ceil(LOAD) * BUCKET_LEN as u64
    }

    pub(super) fn new(buckets: SharedBytes, capacity: u32) -> Self {
        Self { buckets: Blocks::new(buckets), index_mask: u32::MAX >> capacity.leading_zeros() }
    }

    #[inline]
    fn bucket(&self, key: &Key, choice: u32) -> Block<BUCKET_LEN> {
        let (hash, count) = ((key.hash() >> (32 * choice)) as u32, self.buckets.count());
        let number = (u64::from(hash) * count as u64) >> 32;
        self.buckets.get(number as usize).expect("there is a bucket")
    }

    /// The buckets come from the high bits of each half of the hash, and this from the low ones.
    #[inline]
    fn tag(&self, key: &Key) -> u32 {
        (key.hash() as u32).swap_bytes() & !self.index_mask
    }

    /// Offers `accept` each record that may have the name, until it gives an answer.
    #[inline]
    pub(super) fn search<T>(
        &self,
        key: &Key,
        mut accept: impl FnMut(usize) -> Option<T>,
    ) -> Option<T> {
        let tag = self.tag(key);
        for choice in 0..2 {
            let bucket = self.bucket(key, choice);
            for at in 0..BUCKET_LEN / 4 {
                // What is left is the record's number, if the tags agree and the entry is in use.
                let index = (bucket.word(4 * at).load(SeqCst) ^ tag).wrapping_sub(1);
                if index < self.index_mask
                    && let Some(answer) = accept(index as usize)
                {
                    return Some(answer);
                }
            }
        }
        None
    }

    /// Adds an entry, unless both buckets are full.
    pub(super) fn insert(&self, key: &Key, index: u32) -> bool {
        let used = |bucket: SharedBytes| bucket.words().filter(|it| it.load(Relaxed) != 0).count();
        let mut buckets = [0, 1].map(|choice| self.bucket(key, choice).bytes());
        let first = used(buckets[0]);
        if first >= ROOMY && used(buckets[1]) < first {
            buckets.reverse();
        }
        let entry = self.tag(key) | (index + 1);
        let is_in = buckets.into_iter().flat_map(SharedBytes::words).any(|at| swap(at, 0, entry));
        write_then_read();
        is_in
    }

    /// Takes the entry out, if it is there.
    pub(super) fn remove(&self, key: &Key, index: u32) {
        let entry = self.tag(key) | (index + 1);
        (0..2)
            .flat_map(|choice| self.bucket(key, choice).bytes().words())
            .any(|at| swap(at, entry, 0));
    }

    /// Empties it, while no process uses the table.
    pub(super) fn reset(&self) {
        (0..self.buckets.count())
            .filter_map(|at| self.buckets.get(at))
            .for_each(|it| clear(it.bytes()));
    }
}

fn swap(word: Word, from: u32, to: u32) -> bool {
    word.load(Relaxed) == from && word.compare_exchange(from, to, SeqCst, Relaxed).is_ok()
}
