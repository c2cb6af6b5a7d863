//! What both allocator traits ask of a pool: blocks that are known by their address alone.
#![allow(unsafe_code)]

use core::alloc::Layout;
use core::ptr::NonNull;

use crate::{Buffer, Pool, Readable};

/// Up to this size, copying a block costs less than taking the pool's lock to grow it in place.
pub(super) const COPY_UP_TO: usize = 1024;

#[inline]
pub(super) fn alloc<K, M: Readable>(pool: &Pool<K, M>, layout: Layout) -> Option<NonNull<u8>> {
    pool.alloc_aligned(layout.size(), layout.align()).ok().map(Buffer::into_raw)
}

/// Gives a block the layout `new`. On failure it is as it was.
///
/// # Safety
///
/// The caller owns the raw block at `ptr`, which is this pool's and has the layout `old`.
pub(super) unsafe fn resize<K, M: Readable>(
    pool: &Pool<K, M>,
    ptr: NonNull<u8>,
    old: Layout,
    new: Layout,
) -> Option<NonNull<u8>> {
    if old.size() <= COPY_UP_TO || old.align() < new.align() {
        let moved = alloc(pool, new)?;
        // SAFETY: the blocks are distinct, both hold this many bytes, and the old one is the caller's.
        unsafe {
            moved.copy_from_nonoverlapping(ptr, old.size().min(new.size()));
            let _ = pool.free_raw(ptr.as_ptr());
        }
        return Some(moved);
    }
    // SAFETY: the caller owns the raw block at `ptr`.
    let mut borrowed = StaysRaw(Some(unsafe { pool.from_raw(ptr.as_ptr()) }.ok()?));
    pool.realloc(borrowed.0.as_mut()?, new.size()).ok()?;
    borrowed.0.take().map(Buffer::into_raw)
}

/// A block whose owner still has its pointer after an error, or after a backend's panic.
struct StaysRaw<K, M: Readable>(Option<Buffer<K, M>>);

impl<K, M: Readable> Drop for StaysRaw<K, M> {
    fn drop(&mut self) {
        let _ = self.0.take().map(Buffer::into_raw);
    }
}
