//! What stands for a name in a record: the name itself, or its start and a digest if it is long.

use twox_hash::{XxHash3_64, XxHash3_128};

use crate::Error;
use crate::shm::errors::invalid;

/// The longest name of an object, in bytes.
const MAX_OBJECT_NAME: usize = 4096;
/// The most bytes of a key. A longer name is also stored whole, after the object's bytes.
pub(super) const KEY_LEN: usize = 92;
const DIGEST_LEN: usize = 16;

/// Where a key is put together, unless it is the caller's name as it stands.
pub(super) type KeyBuffer = Option<[u8; KEY_LEN]>;

#[derive(Clone, Copy, Debug)]
pub(super) struct Key<'a> {
    bytes: &'a [u8],
    name_len: usize,
    hash: u64,
}

impl<'a> Key<'a> {
    #[inline]
    pub(super) fn of(name: &'a [u8], buffer: &'a mut KeyBuffer) -> Result<Self, Error> {
        let bytes = match name.len() {
            1..=KEY_LEN => name,
            _ => shorten(name, buffer)?,
        };
        Ok(Self { bytes, name_len: name.len(), hash: XxHash3_64::oneshot(bytes) })
    }

    /// The key whose words were stored.
    pub(super) fn from_words(
        name_len: usize,
        word: impl Fn(usize) -> u32,
        buffer: &'a mut KeyBuffer,
    ) -> Self {
        let (bytes, used) = (buffer.insert([0; KEY_LEN]), name_len.min(KEY_LEN));
        for (at, to) in bytes.as_chunks_mut().0[..used.div_ceil(4)].iter_mut().enumerate() {
            *to = word(at).to_ne_bytes();
        }
        Self { bytes: &bytes[..used], name_len, hash: XxHash3_64::oneshot(&bytes[..used]) }
    }

    /// Whether `test` holds for each word and its number. The last is padded with zeroes.
    #[inline]
    pub(super) fn all_words(&self, mut test: impl FnMut(usize, u32) -> bool) -> bool {
        let (whole, rest) = self.bytes[..self.bytes.len().min(KEY_LEN)].as_chunks();
        let last = || u32::from_ne_bytes([0, 1, 2, 3].map(|at| rest.get(at).copied().unwrap_or(0)));
        whole.iter().enumerate().all(|(at, &word)| test(at, u32::from_ne_bytes(word)))
            && (rest.is_empty() || test(whole.len(), last()))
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
    pub(super) fn short_name(&self) -> Option<&'a [u8]> {
        self.bytes.get(..self.name_len)
    }
}

fn shorten<'a>(name: &[u8], buffer: &'a mut KeyBuffer) -> Result<&'a [u8], Error> {
    if name.is_empty() {
        return Err(invalid("the object's name is empty"));
    }
    if name.len() > MAX_OBJECT_NAME {
        return Err(invalid("the object's name is too long")
            .with_request(name.len())
            .with_limit("the longest", MAX_OBJECT_NAME));
    }
    let bytes = buffer.insert([0; KEY_LEN]);
    let (start, digest) = bytes.split_at_mut(KEY_LEN - DIGEST_LEN);
    start.copy_from_slice(&name[..start.len()]);
    digest.copy_from_slice(&XxHash3_128::oneshot(name).to_le_bytes());
    Ok(bytes)
}

/// The bytes that a name takes after its object.
#[inline]
pub(super) fn tail_len(name_len: usize) -> usize {
    if name_len > KEY_LEN { name_len } else { 0 }
}
