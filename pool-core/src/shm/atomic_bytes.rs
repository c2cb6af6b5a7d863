//! Shared bytes that no protocol orders, so that threads may copy to and from them at once.

use super::shared_bytes::SharedBytes;
use crate::sync::atomic::Ordering::Relaxed;

/// Bytes that are accessed only as whole 32-bit atomic words, since atomics of different sizes may
/// not race either. A copy is not atomic as a whole, and changes no byte outside its range.
#[derive(Clone, Copy, Debug)]
pub struct AtomicBytes {
    /// The bytes, and the rest of their last word.
    words: SharedBytes,
    len: usize,
}

/// The lengths of a range before its first whole word, and of its whole words.
fn split(offset: usize, len: usize) -> (usize, usize) {
    let head = len.min(offset.wrapping_neg() % 4);
    (head, (len - head) / 4 * 4)
}

impl AtomicBytes {
    /// The first `len` bytes of `room`, which is whole words.
    pub(super) fn new(room: SharedBytes, len: usize) -> Self {
        Self { words: room.part(0, len.next_multiple_of(4)), len }
    }

    /// Where the bytes are.
    #[inline]
    pub fn place(&self) -> SharedBytes {
        self.words.part(0, self.len)
    }

    /// Fills `to` from the bytes at `offset`, which lie inside.
    pub fn read(&self, offset: usize, to: &mut [u8]) {
        let (head, body) = split(offset, to.len());
        let (first, rest) = to.split_at_mut(head);
        let (middle, last) = rest.as_chunks_mut();
        self.read_in_word(offset, first);
        for (to, word) in middle.iter_mut().zip(self.words.part(offset + head, body).words()) {
            *to = word.load(Relaxed).to_ne_bytes();
        }
        self.read_in_word(offset + head + body, last);
    }

    /// Overwrites the bytes at `offset`, which lie inside.
    pub fn write(&self, offset: usize, from: &[u8]) {
        let (head, body) = split(offset, from.len());
        let (middle, last) = from[head..].as_chunks();
        self.write_in_word(offset, &from[..head]);
        for (from, word) in middle.iter().zip(self.words.part(offset + head, body).words()) {
            word.store(u32::from_ne_bytes(*from), Relaxed);
        }
        self.write_in_word(offset + head + body, last);
    }

    fn read_in_word(&self, offset: usize, to: &mut [u8]) {
        if !to.is_empty() {
            let bytes = self.words.word(offset / 4 * 4).load(Relaxed).to_ne_bytes();
            to.copy_from_slice(&bytes[offset % 4..][..to.len()]);
        }
    }

    /// Someone else may be writing the word's other bytes, so this is a compare-and-swap.
    fn write_in_word(&self, offset: usize, from: &[u8]) {
        if !from.is_empty() {
            let _ = self.words.word(offset / 4 * 4).fetch_update(Relaxed, Relaxed, |word| {
                let mut bytes = word.to_ne_bytes();
                bytes[offset % 4..][..from.len()].copy_from_slice(from);
                Some(u32::from_ne_bytes(bytes))
            });
        }
    }
}
