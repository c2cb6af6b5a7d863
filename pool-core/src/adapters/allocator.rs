//! A pool as the allocator of `allocator-api2`'s collections.
#![allow(unsafe_code)]

use core::alloc::Layout;
use core::ptr::NonNull;

use allocator_api2::alloc::{AllocError, Allocator};

use super::raw;
use crate::{Pool, Readable};

fn block(ptr: Option<NonNull<u8>>, layout: Layout) -> Result<NonNull<[u8]>, AllocError> {
    ptr.map(|ptr| NonNull::slice_from_raw_parts(ptr, layout.size())).ok_or(AllocError)
}

/// # Safety
///
/// As [`Allocator::grow`] and [`Allocator::shrink`].
unsafe fn resize<K, M: Readable>(
    pool: &Pool<K, M>,
    ptr: NonNull<u8>,
    old: Layout,
    new: Layout,
) -> Result<NonNull<[u8]>, AllocError> {
    if old.size() == 0 || new.size() == 0 {
        let fresh = pool.allocate(new)?;
        // SAFETY: the caller owns the block, and there is nothing to copy.
        unsafe { pool.deallocate(ptr, old) };
        return Ok(fresh);
    }
    // SAFETY: the block is this pool's, has the layout `old`, and is the caller's.
    block(unsafe { raw::resize(pool, ptr, old, new) }, new)
}

/// Puts a `Vec` or a `Box` of `allocator-api2` in registered memory, where [`Pool::keys_of`] finds
/// its keys. Each call costs what [`Pool::alloc`], [`Pool::free_raw`] or [`Pool::realloc`] does.
// SAFETY: a raw block is its holder's until it is freed, and clones are handles to one pool.
unsafe impl<K, M: Readable> Allocator for Pool<K, M> {
    #[inline]
    fn allocate(&self, layout: Layout) -> Result<NonNull<[u8]>, AllocError> {
        let is_empty = layout.size() == 0;
        block(if is_empty { Some(layout.dangling_ptr()) } else { raw::alloc(self, layout) }, layout)
    }

    #[inline]
    unsafe fn deallocate(&self, ptr: NonNull<u8>, layout: Layout) {
        if layout.size() != 0 {
            // SAFETY: the caller owns the block. Only a pool that was terminated has forgotten it.
            let _ = unsafe { self.free_raw(ptr.as_ptr()) };
        }
    }

    unsafe fn grow(
        &self,
        ptr: NonNull<u8>,
        old: Layout,
        new: Layout,
    ) -> Result<NonNull<[u8]>, AllocError> {
        // SAFETY: the block is this pool's, has the layout `old`, and is the caller's.
        unsafe { resize(self, ptr, old, new) }
    }

    unsafe fn shrink(
        &self,
        ptr: NonNull<u8>,
        old: Layout,
        new: Layout,
    ) -> Result<NonNull<[u8]>, AllocError> {
        // SAFETY: the block is this pool's, has the layout `old`, and is the caller's.
        unsafe { resize(self, ptr, old, new) }
    }
}
