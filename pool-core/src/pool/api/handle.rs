//! The handle that programs allocate through.

use core::fmt;
use core::marker::PhantomData;

use super::buffer::Buffer;
use crate::pool::bucket::{CLASSES, class_of, geometry_of};
use crate::pool::local::{fast_path, thread_local};
use crate::pool::records::{DEFAULT_ALIGN, Rec, check_request};
use crate::pool::shared::Shared;
use crate::pool::stats::PoolStats;
use crate::source::BufferSource;
use crate::{Access, Addressable, Error, Fence, Host, Mode};

/// Takes segments from a source, registers each once, and hands out buffers that carry their keys.
///
/// `K` is the registrar's key, and `M` the type of memory. A clone is another handle to the same
/// pool. The pool ends when its handles and its buffers are all gone: it then deregisters and
/// releases its segments, and drops its registrar and its source.
///
/// With `std`, each thread gets a cache on its first allocation. An allocation or a free that the
/// cache serves takes no lock and makes no system call. One that it cannot serve takes the pool's
/// lock, in constant time. Only when the pool must grow does it call the source and the registrar,
/// with no lock held.
///
/// ```
/// use core::mem::MaybeUninit;
/// use pinpool_core::{Pool, registrar::FnRegistrar, source::BufferSource};
///
/// let memory = Box::leak(Box::new([MaybeUninit::uninit(); 1 << 16]));
/// let nic = FnRegistrar::new("nic", |_, _| Ok(0x5eed_u32), |_, _| Ok(()));
/// let pool = Pool::builder(BufferSource::new(memory)).register(nic).build()?;
///
/// let mut buffer = pool.alloc(1500)?;
/// buffer.extend_from_slice(b"hello")?;
/// assert_eq!((&buffer[..], *buffer.keys()), (&b"hello"[..], 0x5eed));
/// # Ok::<(), pinpool_core::Error>(())
/// ```
pub struct Pool<K = (), M: Mode = Host> {
    pub(in crate::pool) shared: Rec<Shared>,
    marker: PhantomData<(K, M)>,
}

impl<K, M: Mode> Unpin for Pool<K, M> {}

impl BufferSource {
    /// How large a buffer must be, wherever it lies, for a pool over it to hold `count` blocks of
    /// `size` bytes at `align`. A registrar that needs alignment takes up to twice its own on top.
    /// `None` if the arguments are invalid or the result overflows.
    pub fn size_for(count: usize, size: usize, align: usize) -> Option<usize> {
        check_request(size, align).ok()?;
        let (stride, align) = match class_of(size, align) {
            class if class < CLASSES => {
                let slab = geometry_of(class);
                (slab.stride, slab.align)
            }
            _ => {
                (size.checked_next_multiple_of(align.max(DEFAULT_ALIGN))?, align.max(DEFAULT_ALIGN))
            }
        };
        count.checked_mul(stride)?.checked_add(align - 1)
    }
}

impl<K, M: Mode> Pool<K, M> {
    /// The record counts this handle, and has this key type and mode.
    pub(super) fn new(shared: Rec<Shared>) -> Self {
        Self { shared, marker: PhantomData }
    }

    /// A buffer of `size` bytes, aligned to 16, with none initialised.
    ///
    /// Before it reports exhaustion, the pool takes back what every thread has cached, lifts
    /// completed fences, releases idle segments, has its neighbours release theirs, and asks for less.
    #[inline(always)]
    pub fn alloc(&self, size: usize) -> Result<Buffer<K, M>, Error> {
        self.alloc_aligned(size, DEFAULT_ALIGN)
    }

    /// [`alloc`](Self::alloc) at a multiple of `align`, which is any power of two.
    #[inline(always)]
    pub fn alloc_aligned(&self, size: usize, align: usize) -> Result<Buffer<K, M>, Error> {
        fast_path::alloc::<M, _>(&self.shared, (size, align), Buffer::new)
    }

    /// Keeps the block that holds `ptr` from being reused, once it is freed, until `fence`
    /// completes. `ptr` may point anywhere in the block, which may have several fences.
    ///
    /// This takes the lock and allocates a record. An address outside the pool is an error.
    pub fn fence(&self, ptr: *const u8, fence: impl Fence) -> Result<(), Error> {
        self.shared.attach_fence(ptr.addr(), fence)
    }

    /// Does the pool's upkeep: frees the blocks whose fences have completed, releases what is over
    /// the [idle limit](crate::PoolBuilder::idle_limit) or [timeout](crate::PoolBuilder::idle_timeout),
    /// and wakes the requests that wait. Returns how many fences completed.
    pub fn poll(&self) -> usize {
        self.shared.poll()
    }

    /// Deregisters and releases every idle segment, and returns how many bytes went back.
    ///
    /// It first takes back what every thread has cached. A segment that cannot
    /// be deregistered is withheld from use: this reports it, and the next call tries again.
    pub fn trim(&self) -> Result<usize, Error> {
        let released = self.shared.trim();
        match &released {
            Ok(bytes) => event!(debug, "the pool was trimmed by {bytes} bytes"),
            Err(error) => event!(warn, "the pool withholds memory: {error}"),
        }
        released
    }

    /// Adds up the counts of the pool and of every thread's cache, under the pool's lock.
    pub fn stats(&self) -> PoolStats {
        self.shared.stats()
    }

    /// Panics unless the invariants of every part hold. It takes time linear in the pool.
    #[doc(hidden)]
    pub fn check_invariants(&self) {
        self.shared.check();
    }

    pub(crate) fn side_tables(&self) -> crate::SideTables {
        self.shared.tables
    }

    /// Notes that it is the program's global allocator.
    #[cfg(feature = "global-allocator")]
    pub(crate) fn mark_global(&self) {
        self.shared.is_global.store(true, core::sync::atomic::Ordering::Relaxed);
    }

    /// The rights that its segments are registered with.
    pub fn access(&self) -> Access {
        self.shared.config.access
    }

    /// The name of its sub-allocator.
    pub fn sub_allocator(&self) -> &'static str {
        self.shared.config.sub_allocator
    }
}

impl<K, M: Addressable> Pool<K, M> {
    /// A buffer of `size` zero bytes at a multiple of `align`. Its length is `size`.
    #[inline]
    pub fn alloc_zeroed(&self, size: usize, align: usize) -> Result<Buffer<K, M>, Error> {
        let mut buffer = self.alloc_aligned(size, align)?;
        buffer.resize(size, 0)?;
        Ok(buffer)
    }
}

impl<K, M: Mode> Clone for Pool<K, M> {
    fn clone(&self) -> Self {
        self.shared.add_handle();
        Self::new(self.shared)
    }
}

impl<K, M: Mode> Drop for Pool<K, M> {
    fn drop(&mut self) {
        Shared::drop_handle(self.shared, || thread_local::drop_cache(&self.shared));
    }
}

impl<K, M: Mode> fmt::Debug for Pool<K, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (source, registrar) = self.shared.backend().names();
        f.debug_struct("Pool")
            .field("source", &source)
            .field("registrar", &registrar)
            .field("sub_allocator", &self.sub_allocator())
            .finish_non_exhaustive()
    }
}
