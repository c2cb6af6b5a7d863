//! What stands for a name in a record: the name itself, or its start and a digest if it is long.

use twox_hash::{XxHash3_64, XxHash3_128};

use crate::Error;
use crate::shm::errors::invalid;

/// The longest name of an object, in bytes.
pub const MAX_OBJECT_NAME: usize = 4096;
/// The bytes of a key. A longer name is also stored whole, after the object's bytes.
pub(super) const KEY_LEN: usize = 92;
const DIGEST_LEN: usize = 16;

#[derive(Clone, Debug)]
pub(super) struct Key {
    /// Padded with zeroes.
    bytes: [u8; KEY_LEN],
    name_len: usize,
    hash: u64,
}

impl Key {
    #[inline]
    pub(super) fn of(name: &[u8]) -> Result<Self, Error> {
        let mut bytes = [0; KEY_LEN];
        match name.len() {
            1..=KEY_LEN => bytes[..name.len()].copy_from_slice(name),
            0 => return Err(invalid("the object's name is empty")),
            ..=MAX_OBJECT_NAME => {
                let (start, digest) = bytes.split_at_mut(KEY_LEN - DIGEST_LEN);
                start.copy_from_slice(&name[..start.len()]);
                digest.copy_from_slice(&XxHash3_128::oneshot(name).to_le_bytes());
            }
            _ => {
                return Err(invalid("the object's name is too long")
                    .with_request(name.len())
                    .with_limit("the longest", MAX_OBJECT_NAME));
            }
        }
        // Hashing the caller's bytes does not wait for the copy.
        let hash = XxHash3_64::oneshot(if name.len() <= KEY_LEN { name } else { &bytes });
        Ok(Self { bytes, name_len: name.len(), hash })
    }

    /// The key whose [`words`](Self::words) were stored.
    pub(super) fn from_words(name_len: usize, words: impl Iterator<Item = u32>) -> Self {
        let mut bytes = [0; KEY_LEN];
        let used = name_len.min(KEY_LEN);
        for (to, word) in bytes.as_chunks_mut().0.iter_mut().zip(words.take(used.div_ceil(4))) {
            *to = word.to_ne_bytes();
        }
        Self { hash: XxHash3_64::oneshot(&bytes[..used]), bytes, name_len }
    }

    #[inline]
    pub(super) fn words(&self) -> impl Iterator<Item = u32> {
        let words = &self.bytes.as_chunks().0[..self.name_len.min(KEY_LEN).div_ceil(4)];
        words.iter().map(|&word| u32::from_ne_bytes(word))
    }

    #[inline]
    pub(super) fn name_len(&self) -> usize {
        self.name_len
    }

    #[inline]
    pub(super) fn hash(&self) -> u64 {
        self.hash
    }

    /// The name, unless it is long.
    pub(super) fn short_name(&self) -> Option<&[u8]> {
        self.bytes.get(..self.name_len)
    }
}

/// The bytes that a name takes after its object.
#[inline]
pub(super) fn tail_len(name_len: usize) -> usize {
    if name_len > KEY_LEN { name_len } else { 0 }
}
