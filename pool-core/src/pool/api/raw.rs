//! Blocks that are held as raw pointers, and checked when they come back.
#![allow(unsafe_code)]

use core::ptr::NonNull;

use super::{Buffer, Pool};
use crate::{Error, Mode};

impl<K, M: Mode> Pool<K, M> {
    /// The buffer that [`Buffer::into_raw`] turned into `ptr`.
    ///
    /// A pointer that is foreign, interior, or has come back already is an error, and changes
    /// nothing. It takes no lock for a block of a size class or a reserve.
    ///
    /// # Safety
    ///
    /// If `ptr` is the address of a raw block of this pool, the caller owns that block, and no
    /// other thread is bringing it back.
    #[inline]
    pub unsafe fn from_raw(&self, ptr: *mut u8) -> Result<Buffer<K, M>, Error> {
        let block = match NonNull::new(ptr).and_then(|ptr| self.shared.untrack_raw_in_slab(ptr)) {
            Some(block) => block,
            None => self.shared.untrack_raw_in_heap(ptr.addr())?.unpacked(),
        };
        Ok(Buffer::new(block))
    }

    /// The capacity of the raw block at `ptr`, which stays raw. It makes the checks of `from_raw`.
    #[doc(hidden)]
    pub fn raw_capacity(&self, ptr: *mut u8) -> Result<usize, Error> {
        self.shared.raw_size(ptr)
    }

    /// Frees the block that [`Buffer::into_raw`] turned into `ptr`, with the checks of
    /// [`from_raw`](Self::from_raw).
    ///
    /// # Safety
    ///
    /// As [`from_raw`](Self::from_raw).
    #[inline]
    pub unsafe fn free_raw(&self, ptr: *mut u8) -> Result<(), Error> {
        // SAFETY: the caller owns the raw block at `ptr`, if there is one.
        unsafe { self.from_raw(ptr) }.map(drop)
    }
}

/// The hot paths for raw pointers, which call nothing and so need no stack frame. They serve the C
/// ABI, which falls back on the ordinary methods.
#[cfg(all(feature = "std", not(loom)))]
pub(super) mod cached {
    use super::{NonNull, Pool};
    use crate::Memory;
    use crate::pool::bucket::{Hint, LocalBins};
    use crate::pool::local::{fast_path, thread_local};
    use crate::pool::records::{Block, Rec, poison};

    /// Where a thread keeps its caches. A caller with a cheaper kind of thread-local storage than a
    /// shared library's can keep this there. It is valid on that thread for as long as it runs.
    #[doc(hidden)]
    #[derive(Clone, Copy, Debug)]
    #[repr(transparent)]
    pub struct ThreadSlot(NonNull<thread_local::Places>);

    impl ThreadSlot {
        #[inline(always)]
        pub fn current() -> Self {
            Self(thread_local::places())
        }
    }

    impl<K, M: Memory> Pool<K, M> {
        #[inline(always)]
        fn running_cache(&self, thread: ThreadSlot) -> Option<Rec<LocalBins>> {
            // SAFETY: a slot is not `Send`, and has no destructor, so it lasts as long as its thread.
            let cache = unsafe { thread.0.as_ref() }[self.shared.id().place()].get()?;
            (cache.tag() == self.shared.tag()).then_some(cache)
        }

        /// `alloc_aligned(size, align)?.into_raw()`, if this thread's cache has a block ready.
        #[doc(hidden)]
        #[inline(always)]
        pub fn alloc_raw_cached(
            &self,
            thread: ThreadSlot,
            size: usize,
            align: usize,
        ) -> Option<NonNull<u8>> {
            let cache = self.running_cache(thread)?;
            let block = cache.pop(size, align, true)?;
            let ptr = block.ptr();
            poison::mark(M::HOST, ptr.as_ptr(), size, true);
            // SAFETY: a cache holds only blocks in slabs.
            if let Some(hint) = Hint::track_raw(unsafe { block.entry_unchecked() }, block) {
                cache.hints.at(ptr).set(Some(hint));
            }
            Some(ptr)
        }

        /// The complete keys of the raw block at `ptr` and their generation, if this thread allocated
        /// it lately.
        ///
        /// # Safety
        ///
        /// If `ptr` is a raw block, it is not freed during the call, nor while the keys are used.
        #[doc(hidden)]
        #[inline(always)]
        pub unsafe fn keys_cached(
            &self,
            thread: ThreadSlot,
            ptr: NonNull<u8>,
        ) -> Option<(&K, u64)> {
            let segment = self.running_cache(thread)?.hints.at(ptr).get()?.segment_of(ptr)?;
            // SAFETY: `K` is the pool's, and the live block keeps its segment in service.
            let keys = || (unsafe { segment.keys.get() }, segment.keys.generation());
            self.shared.are_keys_complete(&segment).then(keys)
        }

        /// [`free_raw`](Self::free_raw), if this thread allocated `ptr` lately and has room to cache it.
        /// If not, it changes nothing.
        ///
        /// # Safety
        ///
        /// As `free_raw`.
        #[doc(hidden)]
        #[inline(always)]
        pub unsafe fn free_raw_cached(&self, thread: ThreadSlot, ptr: NonNull<u8>) -> Option<()> {
            let cache = self.running_cache(thread)?;
            cache.hints.at(ptr).get()?.untrack_raw(ptr, |block| {
                poison::mark(M::HOST, ptr.as_ptr(), block.size(), false);
                let unmark = |block: Block| poison::mark(M::HOST, ptr.as_ptr(), block.size(), true);
                fast_path::push::<M>(cache, block).map_err(unmark).is_ok()
            })
        }
    }
}
