//! A thread's cache as an explicit handle.

use core::fmt;

use super::{Buffer, Pool, Reserve};
use crate::pool::bucket::Owner;
use crate::pool::local::fast_path;
use crate::pool::records::DEFAULT_ALIGN;
use crate::pool::shared::{OwnedCache, Shared};
use crate::{Error, Host, Mode};

/// A cache of free blocks that one thread owns, from [`Pool::thread_cache`].
///
/// It is the fastest way to allocate, and without `std` the only one that skips a shared pool's
/// lock. It is bounded by [`thread_cache_size`](crate::PoolBuilder::thread_cache_size), and gives its blocks back
/// when it is dropped.
///
/// ```
/// # use pinpool_core::{Pool, source::BufferSource};
/// # let memory = Box::leak(Box::new([core::mem::MaybeUninit::uninit(); 1 << 16]));
/// # let pool = Pool::builder(BufferSource::new(memory)).build()?;
/// let mut cache = pool.thread_cache()?;
/// let buffer = cache.alloc(64)?;
/// cache.free(buffer);
/// # Ok::<(), pinpool_core::Error>(())
/// ```
pub struct ThreadCache<K = (), M: Mode = Host> {
    pub(super) cache: OwnedCache,
    pub(super) pool: Pool<K, M>,
}

impl<K, M: Mode> Pool<K, M> {
    /// A new cache for the caller to own. It allocates its records.
    pub fn thread_cache(&self) -> Result<ThreadCache<K, M>, Error> {
        Ok(ThreadCache { cache: self.shared.new_cache(Owner::Handle)?, pool: self.clone() })
    }
}

impl<K, M: Mode> ThreadCache<K, M> {
    /// As [`Pool::alloc`].
    #[inline(always)]
    pub fn alloc(&mut self, size: usize) -> Result<Buffer<K, M>, Error> {
        self.alloc_aligned(size, DEFAULT_ALIGN)
    }

    /// As [`Pool::alloc_aligned`].
    #[inline(always)]
    pub fn alloc_aligned(&mut self, size: usize, align: usize) -> Result<Buffer<K, M>, Error> {
        let (shared, cache) = (&self.pool.shared, Some(*self.cache));
        fast_path::alloc_through::<M, _>(shared, cache, (size, align), Buffer::new)
    }

    /// As [`Reserve::alloc`], through this cache. A reserve of another pool is an error.
    #[inline(always)]
    pub fn alloc_from(&mut self, reserve: &Reserve<K, M>) -> Result<Buffer<K, M>, Error> {
        if reserve.pool.shared != self.pool.shared {
            return Err(Error::invalid("the reserve is of another pool"));
        }
        reserve.alloc_through(Some(*self.cache), || Some(*self.cache))
    }

    /// Frees `buffer` into this cache. One from another pool goes back to its own.
    #[inline(always)]
    pub fn free(&mut self, buffer: Buffer<K, M>) {
        fast_path::free_through::<M>(*self.cache, buffer.into_freed());
    }

    /// Gives its blocks back to the pool. Where the platform has no asymmetric barrier, other threads
    /// and [`Pool::trim`] cannot reach them before.
    pub fn flush(&mut self) {
        Shared::flush(*self.cache);
    }

    /// Its pool.
    pub fn pool(&self) -> &Pool<K, M> {
        &self.pool
    }
}

impl<K, M: Mode> Drop for ThreadCache<K, M> {
    /// The cache gives its blocks back as its field is dropped.
    fn drop(&mut self) {}
}

impl<K, M: Mode> fmt::Debug for ThreadCache<K, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ThreadCache").field("pool", &self.pool).finish_non_exhaustive()
    }
}
