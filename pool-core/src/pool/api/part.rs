//! Owned ranges of one block, which do not overlap.
#![allow(unsafe_code)]

use core::fmt;
use core::ops::Range;

use super::buffer::Buffer;
use super::counted::Counted;
use crate::{Error, Fence, Host, Mode, Refused, Segment};

/// An owned range of a [`Buffer`], which can be split further. It has its own length and capacity,
/// and is written and read as a buffer is. The block goes back to its pool with the last part.
///
/// ```
/// # use pinpool_core::testing::{MockRegistrar, MockSource};
/// # let pool = pinpool_core::Pool::builder(MockSource::new()).register(MockRegistrar::new("nic")).build()?;
/// let mut body = pool.alloc(4096)?.into_part()?;
/// let mut header = body.split_to(16)?;
/// body.extend_from_slice(b"hello")?;
/// header.extend_from_slice(&5_u32.to_le_bytes())?;
/// assert_eq!((header.capacity(), body.capacity()), (16, 4080));
/// assert_eq!(header.keys(), body.keys());
/// # Ok::<(), pinpool_core::Error>(())
/// ```
///
/// Those of a pool for one thread stay on it:
///
/// ```compile_fail,E0277
/// fn send(part: pinpool_core::Part<(), pinpool_core::Local>) {
///     std::thread::spawn(move || drop(part));
/// }
/// ```
pub struct Part<K = (), M: Mode = Host> {
    owner: Counted<K, M>,
    /// The `capacity` bytes at this offset lie in the block. No other part has any of them, unless
    /// both are frozen. The first `len` are initialised.
    offset: usize,
    capacity: usize,
    len: usize,
}

impl<K, M: Mode> Unpin for Part<K, M> {}

impl<K, M: Mode> Buffer<K, M> {
    /// Makes it one [`Part`], which can be split. This takes a record of five words from the pool's
    /// side tables. If that fails, the buffer comes back.
    #[allow(clippy::result_large_err, reason = "the caller must get the buffer back")]
    pub fn into_part(self) -> Result<Part<K, M>, Refused<Self>> {
        let (capacity, len) = (self.capacity(), self.len());
        Ok(Part { owner: Counted::new(self)?, offset: 0, capacity, len })
    }
}

impl<K, M: Mode> Part<K, M> {
    /// Takes the first `at` bytes of the capacity as a new part, and keeps the rest. Each has the
    /// initialised bytes that lie in it. It costs one atomic addition, and fails above the capacity.
    #[inline]
    pub fn split_to(&mut self, at: usize) -> Result<Self, Error> {
        let back = self.split_off(at)?;
        Ok(core::mem::replace(self, back))
    }

    /// As [`split_to`](Self::split_to), but keeps the first `at` bytes, and returns the rest.
    #[inline]
    pub fn split_off(&mut self, at: usize) -> Result<Self, Error> {
        if at > self.capacity {
            return Err(Error::invalid("the place to split at is not inside the part")
                .with_request(at)
                .with_limit("the capacity", self.capacity));
        }
        // SAFETY: the range lies inside, and this part gives it up just below.
        let back = unsafe { self.alias(at..self.capacity) };
        (self.capacity, self.len) = (at, self.len.min(at));
        Ok(back)
    }

    /// Another owner of `range`.
    ///
    /// # Safety
    ///
    /// It lies inside the capacity, and is not written through either part while both have it.
    #[inline]
    pub(super) unsafe fn alias(&self, range: Range<usize>) -> Self {
        let len = self.len.min(range.end).saturating_sub(range.start);
        let (offset, capacity) = (self.offset + range.start, range.len());
        Self { owner: self.owner.clone(), offset, capacity, len }
    }

    /// The whole block, and where in it this starts.
    #[inline]
    pub(super) fn place(&self) -> (&Buffer<K, M>, usize) {
        (self.owner.buffer(), self.offset)
    }

    /// The first byte.
    #[inline]
    pub fn as_ptr(&self) -> *const u8 {
        self.owner.buffer().as_ptr().wrapping_add(self.offset)
    }

    /// The first byte, through which all of the capacity may be written.
    #[inline]
    pub fn as_mut_ptr(&mut self) -> *mut u8 {
        self.as_ptr().cast_mut()
    }

    /// How many bytes it owns.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// How many bytes at the front are initialised.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether no byte is initialised.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Declares the first `len` bytes initialised, as after a device has filled them.
    ///
    /// # Safety
    ///
    /// They are, and `len` is at most the capacity.
    #[inline]
    pub unsafe fn set_len(&mut self, len: usize) {
        debug_assert!(len <= self.capacity);
        self.len = len;
    }

    /// Shortens the initialised bytes to at most `len`.
    #[inline]
    pub fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
    }

    /// Sets the length to zero.
    #[inline]
    pub fn clear(&mut self) {
        self.len = 0;
    }

    /// As [`Buffer::keys`].
    #[inline]
    pub fn keys(&self) -> &K {
        self.owner.buffer().keys()
    }

    /// As [`Buffer::try_keys`].
    #[inline]
    pub fn try_keys(&self) -> Result<&K, Error> {
        self.owner.buffer().try_keys()
    }

    /// As [`Buffer::generation`].
    #[inline]
    pub fn generation(&self) -> u64 {
        self.owner.buffer().generation()
    }

    /// As [`Buffer::segment`].
    pub fn segment(&self) -> Segment {
        self.owner.buffer().segment()
    }

    /// As [`Buffer::retire`]. The block is freed when every part is gone, and every fence given to
    /// one of them has completed.
    #[allow(clippy::result_large_err, reason = "the caller must get the part back")]
    pub fn retire(self, fence: impl Fence) -> Result<(), Refused<Self>> {
        self.owner.fence(fence).map_err(|error| Refused { error, value: self })
    }
}

impl<K, M: Mode> fmt::Debug for Part<K, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Part")
            .field("ptr", &self.as_ptr())
            .field("len", &self.len)
            .field("capacity", &self.capacity)
            .finish()
    }
}
