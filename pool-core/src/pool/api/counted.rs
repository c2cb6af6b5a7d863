//! A buffer with several owners, which the last of them frees.
#![allow(unsafe_code)]

use core::marker::PhantomData;
use core::ptr::NonNull;

use super::buffer::Buffer;
use crate::pool::shared::Shared;
use crate::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use crate::sync::atomic::{AtomicUsize, fence};
use crate::{Error, Fence, Memory, Mode, Refused};

struct Record<K, M: Mode> {
    owners: AtomicUsize,
    /// Its length is zero, so that nothing reads the parts' bytes through it.
    buffer: Buffer<K, M>,
}

/// An `Arc` whose record is in the pool's side tables, and whose allocation can fail.
pub(super) struct Counted<K, M: Mode>(NonNull<Record<K, M>>, PhantomData<Buffer<K, M>>);

// SAFETY: the count is atomic, and such a buffer is `Send` and `Sync`.
unsafe impl<K: Send + Sync, M: Memory> Send for Counted<K, M> {}
// SAFETY: `&self` changes only the count.
unsafe impl<K: Send + Sync, M: Memory> Sync for Counted<K, M> {}

impl<K, M: Mode> Counted<K, M> {
    #[allow(clippy::result_large_err, reason = "the caller must get the buffer back")]
    pub(super) fn new(mut buffer: Buffer<K, M>) -> Result<Self, Refused<Buffer<K, M>>> {
        let tables = Shared::of(buffer.block.pool()).tables;
        let record = match tables.allocate(core::alloc::Layout::new::<Record<K, M>>()) {
            Ok(record) => record.cast(),
            Err(error) => return Err(Refused { error, value: buffer }),
        };
        buffer.clear();
        // SAFETY: the memory is fresh, and has a record's layout.
        unsafe { record.write(Record { owners: AtomicUsize::new(1), buffer }) };
        Ok(Self(record, PhantomData))
    }

    #[inline]
    fn record(&self) -> &Record<K, M> {
        // SAFETY: the record lives while it has an owner, and is never borrowed exclusively.
        unsafe { self.0.as_ref() }
    }

    #[inline]
    pub(super) fn buffer(&self) -> &Buffer<K, M> {
        &self.record().buffer
    }

    /// Keeps the block from being reused, once it is freed, until `fence` completes.
    pub(super) fn fence(&self, fence: impl Fence) -> Result<(), Error> {
        let block = &self.buffer().block;
        Shared::of(block.pool()).attach_fence(block.ptr().addr().get(), fence)
    }

    /// # Safety
    ///
    /// This was the last owner, and is not used again.
    #[inline(never)]
    unsafe fn free(&mut self) {
        // Acquire: what the other owners did to the block, and their fences, come before its free.
        fence(Acquire);
        // SAFETY: no other owner is left, and `new` took the record from these tables.
        unsafe {
            let record = self.0.read();
            let tables = Shared::of(record.buffer.block.pool()).tables;
            tables.deallocate(self.0.cast(), core::alloc::Layout::new::<Record<K, M>>());
        }
    }
}

impl<K, M: Mode> Clone for Counted<K, M> {
    #[inline]
    fn clone(&self) -> Self {
        let before = self.record().owners.fetch_add(1, Relaxed);
        // Made first, so that a panic takes the count down again. Only forgotten owners come to this.
        let clone = Self(self.0, PhantomData);
        assert!(before < usize::MAX / 2, "a buffer has too many parts");
        clone
    }
}

impl<K, M: Mode> Drop for Counted<K, M> {
    #[inline]
    fn drop(&mut self) {
        if self.record().owners.fetch_sub(1, Release) == 1 {
            // SAFETY: the count says that this was the last owner.
            unsafe { self.free() }
        }
    }
}
