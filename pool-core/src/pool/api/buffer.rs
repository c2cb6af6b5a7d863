//! Owned blocks, and borrowed parts of them.
#![allow(unsafe_code)]

use core::fmt;
use core::marker::PhantomData;
use core::mem::{ManuallyDrop, MaybeUninit};
use core::ops::{Bound, Deref, DerefMut, RangeBounds};
use core::ptr::NonNull;

use crate::pool::local::fast_path;
use crate::pool::records::{Block, poison};
use crate::pool::shared::Shared;
use crate::{Addressable, Error, ErrorKind, Fence, Host, Mode, Readable, Refused, Segment};

/// Bytes inside one registration, with its keys: a [`Buffer`], or a [`Slice`] of one.
pub trait Registered<K> {
    /// The first byte.
    fn as_ptr(&self) -> *const u8;

    /// How many bytes there are. For a buffer, these are the initialised ones.
    fn len(&self) -> usize;

    /// Whether there are none.
    fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The keys of the registration.
    fn keys(&self) -> &K;
}

/// An owned block of a pool. It knows its keys, and frees itself on drop, on any thread.
///
/// Like a `Vec<u8>` that never grows by itself, it has a [`capacity`](Self::capacity), which is
/// the size asked for, and a [`len`](Self::len) of initialised bytes, which starts at zero. It
/// keeps its pool's memory alive, even after the last [`Pool`](crate::Pool) handle is gone.
///
/// Dropping it calls no backend and allocates nothing, unless it is a huge block or the last thing
/// left of its pool. No other method takes a lock or calls the OS unless it says so.
///
/// Device memory cannot be read:
///
/// ```compile_fail,E0608
/// fn first_byte(buffer: &pinpool_core::Buffer<(), pinpool_core::Device>) -> u8 {
///     buffer[0]
/// }
/// ```
///
/// Nor can keys outlive their buffer:
///
/// ```compile_fail,E0505
/// fn stale(buffer: pinpool_core::Buffer<u32>) -> u32 {
///     let key = buffer.keys();
///     drop(buffer);
///     *key
/// }
/// ```
pub struct Buffer<K = (), M: Mode = Host> {
    pub(in crate::pool) block: Block,
    marker: PhantomData<(K, M)>,
}

impl<K, M: Mode> Unpin for Buffer<K, M> {}

impl<K, M: Mode> Buffer<K, M> {
    /// The block is from a pool with this key type and mode.
    #[inline(always)]
    pub(super) fn new(block: Block) -> Self {
        poison::mark(M::HOST, block.ptr().as_ptr(), block.size(), true);
        Self { block, marker: PhantomData }
    }

    #[inline(always)]
    fn into_block(self) -> Block {
        // SAFETY: the buffer is never dropped or used again.
        unsafe { ManuallyDrop::new(self).block.take() }
    }

    /// Gives the block up, for the caller to free.
    #[inline(always)]
    pub(in crate::pool) fn into_freed(self) -> Block {
        poison::mark(M::HOST, self.as_ptr(), self.capacity(), false);
        self.into_block()
    }

    /// The first byte.
    #[inline]
    pub fn as_ptr(&self) -> *const u8 {
        self.block.ptr().as_ptr()
    }

    /// The first byte, through which all of the capacity may be written.
    #[inline]
    pub fn as_mut_ptr(&mut self) -> *mut u8 {
        self.block.ptr().as_ptr()
    }

    /// The size that was asked for.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.block.size()
    }

    /// How many bytes at the front are initialised.
    #[inline]
    pub fn len(&self) -> usize {
        self.block.len()
    }

    /// Whether no byte is initialised.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Declares the first `len` bytes initialised, as after a device has filled them.
    ///
    /// # Safety
    ///
    /// They are, and `len` is at most the capacity.
    #[inline]
    pub unsafe fn set_len(&mut self, len: usize) {
        debug_assert!(len <= self.capacity());
        self.block.set_len(len);
    }

    /// Shortens the initialised part to at most `len` bytes.
    #[inline]
    pub fn truncate(&mut self, len: usize) {
        self.block.set_len(len.min(self.len()));
    }

    /// Sets the length to zero.
    #[inline]
    pub fn clear(&mut self) {
        self.truncate(0);
    }

    /// The keys of the segment that holds it: a few loads, and no search. From a lazy or growing
    /// list of registrars, these are the keys made so far.
    #[inline]
    pub fn keys(&self) -> &K {
        // SAFETY: `K` is the pool's, and a live block keeps its segment in service.
        unsafe { self.block.segment().keys.get() }
    }

    /// The keys, after registering the segment with any member of a run-time list that lacks it.
    /// That may block and call the OS. It fails while the pool is checkpointed.
    #[inline]
    pub fn try_keys(&self) -> Result<&K, Error> {
        Shared::complete_keys(self.block.segment())?;
        Ok(self.keys())
    }

    /// A number that no other keys of this pool have had. When it changes, as after a restart,
    /// peers need the new keys.
    #[inline]
    pub fn generation(&self) -> u64 {
        self.block.segment().keys.generation()
    }

    /// The registered range that holds it, all of which its keys open.
    pub fn segment(&self) -> Segment {
        self.block.segment().range()
    }

    /// A part of the capacity, with the keys, or `None` if `range` does not lie inside. An open end
    /// stands for the capacity.
    #[inline]
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Option<Slice<'_, K, M>> {
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(&before) => before.checked_add(1)?,
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&last) => last.checked_add(1)?,
            Bound::Excluded(&end) => end,
            Bound::Unbounded => self.capacity(),
        };
        (start <= end && end <= self.capacity()).then_some(Slice { buffer: self, start, end })
    }

    /// The part after the initialised bytes, with the keys: what a device receives into.
    #[inline]
    pub fn spare(&self) -> Slice<'_, K, M> {
        Slice { buffer: self, start: self.len(), end: self.capacity() }
    }

    /// Turns it into its address, say for a work-request id. [`Pool::from_raw`] brings it back
    /// whole, length included. It never allocates; for a block above the size classes it takes the
    /// pool's lock.
    ///
    /// [`Pool::from_raw`]: crate::Pool::from_raw
    #[inline]
    #[must_use = "the block leaks unless the pointer goes back to its pool"]
    pub fn into_raw(self) -> NonNull<u8> {
        let ptr = self.block.ptr();
        Shared::track_raw(self.into_block());
        ptr
    }

    /// Frees it once `fence` completes, and not before. An allocation polls the pool's fences when
    /// they pile up and before the pool grows, as does [`Pool::poll`](crate::Pool::poll).
    ///
    /// This takes the pool's lock and allocates a record. If that fails, the buffer comes back, and
    /// must be kept until the device has finished.
    #[allow(clippy::result_large_err, reason = "the caller must get the buffer back")]
    pub fn retire(self, fence: impl Fence) -> Result<(), Refused<Self>> {
        Shared::retire(self.into_block(), fence)
            .map_err(|Refused { error, value }| Refused { error, value: Self::new(value) })
    }
}

impl<K, M: Addressable> Buffer<K, M> {
    /// Appends `bytes`, or fails and changes nothing if they do not fit in the capacity.
    #[inline]
    pub fn extend_from_slice(&mut self, bytes: &[u8]) -> Result<(), Error> {
        let len = self.len();
        if bytes.len() > self.capacity() - len {
            return Err(Error::new(ErrorKind::TooLarge, "the bytes do not fit in the buffer")
                .with_request(bytes.len())
                .with_limit("the capacity", self.capacity())
                .with_usage(len));
        }
        // SAFETY: the bytes written lie inside the block, which `&mut self` keeps from being borrowed.
        unsafe { self.as_mut_ptr().add(len).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        self.block.set_len(len + bytes.len());
        Ok(())
    }

    /// Fills `out` from the initialised bytes at `offset`, or fails if there are too few.
    pub fn copy_to_slice(&self, offset: usize, out: &mut [u8]) -> Result<(), Error> {
        if offset.checked_add(out.len()).is_none_or(|end| end > self.len()) {
            return Err(Error::invalid("the range is not inside the initialised bytes")
                .with_request(offset.saturating_add(out.len()))
                .with_limit("the length", self.len()));
        }
        // SAFETY: the bytes read are initialised, and `out` is exclusive.
        unsafe { self.as_ptr().add(offset).copy_to_nonoverlapping(out.as_mut_ptr(), out.len()) };
        Ok(())
    }

    /// Takes the place of `new`, with as much of the contents as fits there, and frees the old block.
    pub(super) fn move_to(&mut self, mut new: Self) {
        let kept = self.capacity().min(new.capacity());
        // SAFETY: the blocks are distinct, and both hold this many bytes. All are copied, since a
        // device may have written past the length.
        unsafe { new.as_mut_ptr().copy_from_nonoverlapping(self.as_ptr(), kept) };
        new.block.set_len(self.len().min(kept));
        *self = new;
    }

    /// Sets the length to `len`, and any new bytes to `value`. Fails above the capacity.
    pub fn resize(&mut self, len: usize, value: u8) -> Result<(), Error> {
        if len > self.capacity() {
            return Err(Error::new(ErrorKind::TooLarge, "the length does not fit in the buffer")
                .with_request(len)
                .with_limit("the capacity", self.capacity()));
        }
        let old = self.len();
        // SAFETY: the bytes written lie inside the block.
        unsafe { self.as_mut_ptr().add(old).write_bytes(value, len.saturating_sub(old)) };
        self.block.set_len(len);
        Ok(())
    }
}

impl<K, M: Readable> Buffer<K, M> {
    /// The bytes between the length and the capacity.
    #[inline]
    pub fn spare_capacity_mut(&mut self) -> &mut [MaybeUninit<u8>] {
        let (len, spare) = (self.len(), self.capacity() - self.len());
        // SAFETY: they lie inside the block, which is this buffer's alone.
        unsafe { core::slice::from_raw_parts_mut(self.as_mut_ptr().add(len).cast(), spare) }
    }
}

impl<K, M: Readable> Deref for Buffer<K, M> {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the first `len` bytes are initialised, and this buffer's alone.
        unsafe { core::slice::from_raw_parts(self.block.ptr().as_ptr(), self.block.len()) }
    }
}

impl<K, M: Readable> DerefMut for Buffer<K, M> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: the first `len` bytes are initialised, and this buffer's alone.
        unsafe { core::slice::from_raw_parts_mut(self.block.ptr().as_ptr(), self.block.len()) }
    }
}

impl<K, M: Readable> AsRef<[u8]> for Buffer<K, M> {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl<K, M: Readable> AsMut<[u8]> for Buffer<K, M> {
    fn as_mut(&mut self) -> &mut [u8] {
        self
    }
}

impl<K, M: Mode> Drop for Buffer<K, M> {
    #[inline(always)]
    fn drop(&mut self) {
        poison::mark(M::HOST, self.as_ptr(), self.capacity(), false);
        // SAFETY: the buffer is being dropped, so its block is not used again.
        fast_path::free::<M>(unsafe { self.block.take() });
    }
}

impl<K, M: Mode> Registered<K> for Buffer<K, M> {
    #[inline]
    fn as_ptr(&self) -> *const u8 {
        Buffer::as_ptr(self)
    }

    #[inline]
    fn len(&self) -> usize {
        Buffer::len(self)
    }

    #[inline]
    fn keys(&self) -> &K {
        Buffer::keys(self)
    }
}

impl<K, M: Mode> fmt::Debug for Buffer<K, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (ptr, len, capacity) = (self.as_ptr(), self.len(), self.capacity());
        f.debug_struct("Buffer")
            .field("ptr", &ptr)
            .field("len", &len)
            .field("capacity", &capacity)
            .finish()
    }
}

/// A part of a [`Buffer`], with its keys. It may cover bytes that are not initialised.
pub struct Slice<'a, K = (), M: Mode = Host> {
    buffer: &'a Buffer<K, M>,
    start: usize,
    end: usize,
}

impl<'a, K, M: Mode> Slice<'a, K, M> {
    /// The first byte.
    #[inline]
    pub fn as_ptr(&self) -> *const u8 {
        self.buffer.as_ptr().wrapping_add(self.start)
    }

    /// How many bytes it covers.
    #[inline]
    pub fn len(&self) -> usize {
        self.end - self.start
    }

    /// Whether it covers none.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The buffer's [keys](Buffer::keys).
    #[inline]
    pub fn keys(&self) -> &'a K {
        self.buffer.keys()
    }
}

impl<'a, K, M: Readable> Slice<'a, K, M> {
    /// The bytes, if all are initialised.
    pub fn bytes(&self) -> Option<&'a [u8]> {
        self.buffer.get(self.start..self.end)
    }
}

impl<K, M: Mode> Registered<K> for Slice<'_, K, M> {
    #[inline]
    fn as_ptr(&self) -> *const u8 {
        Slice::as_ptr(self)
    }

    #[inline]
    fn len(&self) -> usize {
        Slice::len(self)
    }

    #[inline]
    fn keys(&self) -> &K {
        Slice::keys(self)
    }
}

impl<K, M: Mode> Clone for Slice<'_, K, M> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<K, M: Mode> Copy for Slice<'_, K, M> {}

impl<K, M: Mode> fmt::Debug for Slice<'_, K, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Slice").field("ptr", &self.as_ptr()).field("len", &self.len()).finish()
    }
}
