//! Buffers as the `bytes` crate's writers, and as the storage of its `Bytes`.
#![allow(unsafe_code)]

use bytes::buf::UninitSlice;
use bytes::{BufMut, Bytes};

use crate::{Buffer, Readable};

/// Appends to the initialised bytes. A buffer never grows by itself, so writing more than
/// `remaining_mut()` panics, as it does for a slice.
// SAFETY: the chunk is the spare capacity, and the length never passes the capacity.
unsafe impl<K, M: Readable> BufMut for Buffer<K, M> {
    #[inline]
    fn remaining_mut(&self) -> usize {
        self.capacity() - self.len()
    }

    #[inline]
    unsafe fn advance_mut(&mut self, count: usize) {
        assert!(count <= self.remaining_mut(), "cannot advance past the buffer's capacity");
        // SAFETY: the caller has initialised these bytes, which lie inside the capacity.
        unsafe { self.set_len(self.len() + count) }
    }

    #[inline]
    fn chunk_mut(&mut self) -> &mut UninitSlice {
        UninitSlice::uninit(self.spare_capacity_mut())
    }
}

impl<K: Send + Sync + 'static> Buffer<K> {
    /// Turns the initialised bytes into [`Bytes`], with no copy. The block goes back to its pool
    /// with the last clone or slice. This takes one small record from the global allocator.
    ///
    /// [`Pool::keys_of`](crate::Pool::keys_of) finds the keys from any slice that is not empty.
    /// [`into_frozen`](Self::into_frozen) gives slices that carry them.
    ///
    /// ```
    /// use bytes::BufMut;
    /// use pinpool_core::testing::{MockRegistrar, MockSource};
    ///
    /// let pool = pinpool_core::Pool::builder(MockSource::new()).register(MockRegistrar::new("nic")).build()?;
    /// let mut buffer = pool.alloc(1500)?;
    /// buffer.put_u16(5);
    /// buffer.put_slice(b"hello");
    /// let key = *buffer.keys();
    ///
    /// let body = buffer.freeze().slice(2..);
    /// assert_eq!(body, "hello");
    /// assert_eq!(pool.keys_of(&body), Some(&key));
    /// # Ok::<(), pinpool_core::Error>(())
    /// ```
    pub fn freeze(self) -> Bytes {
        Bytes::from_owner(self)
    }
}

/// See [`Buffer::freeze`].
impl<K: Send + Sync + 'static> From<Buffer<K>> for Bytes {
    fn from(buffer: Buffer<K>) -> Self {
        buffer.freeze()
    }
}
