//! Shared, read-only ranges of one block.
#![allow(unsafe_code)]

use core::fmt;
use core::ops::RangeBounds;

use super::buffer::Buffer;
use super::part::Part;
use super::slice::within;
use crate::{Error, Fence, Host, Mode, Refused, Segment};

/// Initialised bytes of a [`Buffer`], with its keys, which any number of owners can read and none
/// can write. A clone or a slice costs one atomic addition. The block goes back to its pool with
/// the last of them, and the last [`Part`].
///
/// ```
/// # use pinpool_core::testing::{MockRegistrar, MockSource};
/// # let pool = pinpool_core::Pool::builder(MockSource::new()).register(MockRegistrar::new("nic")).build()?;
/// let mut buffer = pool.alloc(4096)?;
/// buffer.extend_from_slice(b"read once")?;
/// let key = *buffer.keys();
///
/// let all = buffer.into_frozen()?;
/// let piece = all.slice(5..).unwrap();
/// assert_eq!((&*piece, piece.keys()), (&b"once"[..], &key));
/// # Ok::<(), pinpool_core::Error>(())
/// ```
///
/// ```compile_fail,E0594
/// fn write(mut frozen: pinpool_core::Frozen) {
///     frozen[0] = 1;
/// }
/// ```
pub struct Frozen<K = (), M: Mode = Host>(
    /// Never written through, so it may overlap other frozen ones.
    Part<K, M>,
);

impl<K, M: Mode> Buffer<K, M> {
    /// Shares its initialised bytes. It costs what [`into_part`](Self::into_part) does. For the
    /// `bytes` crate's `Bytes`, which has no keys, there is `freeze` under the feature `bytes`.
    #[allow(clippy::result_large_err, reason = "the caller must get the buffer back")]
    pub fn into_frozen(self) -> Result<Frozen<K, M>, Refused<Self>> {
        self.into_part().map(Frozen)
    }
}

impl<K, M: Mode> Part<K, M> {
    /// Shares its initialised bytes, at no cost. The block's other parts can still be written.
    #[inline]
    pub fn into_frozen(self) -> Frozen<K, M> {
        Frozen(self)
    }
}

impl<K, M: Mode> Frozen<K, M> {
    /// Another owner of some of the bytes, or `None` if `range` does not lie inside.
    #[inline]
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Option<Self> {
        // SAFETY: the range lies inside, and neither part is written through.
        within(range, self.len()).map(|range| Self(unsafe { self.0.alias(range) }))
    }

    /// The first byte.
    #[inline]
    pub fn as_ptr(&self) -> *const u8 {
        self.0.as_ptr()
    }

    /// How many bytes there are.
    #[inline]
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether there are none.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// As [`Buffer::keys`].
    #[inline]
    pub fn keys(&self) -> &K {
        self.0.keys()
    }

    /// As [`Buffer::try_keys`].
    #[inline]
    pub fn try_keys(&self) -> Result<&K, Error> {
        self.0.try_keys()
    }

    /// As [`Buffer::generation`].
    #[inline]
    pub fn generation(&self) -> u64 {
        self.0.generation()
    }

    /// As [`Buffer::segment`].
    pub fn segment(&self) -> Segment {
        self.0.segment()
    }

    /// As [`Part::retire`].
    #[allow(clippy::result_large_err, reason = "the caller must get the slice back")]
    pub fn retire(self, fence: impl Fence) -> Result<(), Refused<Self>> {
        self.0
            .retire(fence)
            .map_err(|Refused { error, value }| Refused { error, value: Self(value) })
    }
}

impl<K, M: Mode> Clone for Frozen<K, M> {
    #[inline]
    fn clone(&self) -> Self {
        // SAFETY: the length is at most the capacity, and neither part is written through.
        Self(unsafe { self.0.alias(0..self.len()) })
    }
}

impl<K, M: Mode> fmt::Debug for Frozen<K, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Frozen").field("ptr", &self.as_ptr()).field("len", &self.len()).finish()
    }
}
