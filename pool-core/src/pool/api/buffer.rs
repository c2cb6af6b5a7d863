//! An owned block.
#![allow(unsafe_code)]

use core::fmt;
use core::marker::PhantomData;
use core::mem::ManuallyDrop;
use core::ptr::NonNull;

use crate::pool::local::fast_path;
use crate::pool::records::{Block, poison};
use crate::pool::shared::Shared;
use crate::{Addressable, Error, Fence, Host, Mode, Refused, Segment};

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
    /// Takes the place of `new`, with as much of the contents as fits there, and frees the old block.
    pub(super) fn move_to(&mut self, mut new: Self) {
        let kept = self.capacity().min(new.capacity());
        // SAFETY: the blocks are distinct, and both hold this many bytes. All are copied, since a
        // device may have written past the length.
        unsafe { new.as_mut_ptr().copy_from_nonoverlapping(self.as_ptr(), kept) };
        new.block.set_len(self.len().min(kept));
        *self = new;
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
