//! Blocks of one exact size, set aside ahead of a data path.

use core::fmt;

use super::{Buffer, Pool};
use crate::pool::bucket::{LocalBins, class_of_reserve};
use crate::pool::local::fast_path;
use crate::pool::records::{Block, Rec, check_request};
use crate::pool::shared::{ReserveShape, Shared};
use crate::{Error, ErrorKind, Host, Mode};

/// Offsets in a slab are 32 bits wide.
const MAX_STRIDE: usize = 1 << 31;
const STEP_BYTES: usize = 2 << 20;

/// Builds a [`Reserve`]. Start with [`Pool::reserve`].
#[derive(Debug)]
#[must_use]
pub struct ReserveBuilder<'a, K = (), M: Mode = Host> {
    pool: &'a Pool<K, M>,
    size: usize,
    align: usize,
    initial: usize,
    step: usize,
    max: usize,
}

impl<K, M: Mode> Pool<K, M> {
    /// Starts building a reserve of blocks of exactly `size` bytes, 2 GiB at most.
    pub fn reserve(&self, size: usize) -> ReserveBuilder<'_, K, M> {
        let step = (STEP_BYTES / size.max(1)).clamp(1, 16);
        ReserveBuilder { pool: self, size, align: 1, initial: 0, step, max: usize::MAX }
    }
}

impl<K, M: Mode> ReserveBuilder<'_, K, M> {
    /// Aligns every block, by spacing them at the next multiple of `align`. The default is 1.
    pub fn align(self, align: usize) -> Self {
        Self { align, ..self }
    }

    /// How many blocks to make now. The default is none.
    pub fn initial(self, initial: usize) -> Self {
        Self { initial, ..self }
    }

    /// How many blocks to add when it runs out; with 0 it never grows. The default is 16, or as few
    /// as one to stay within 2 MiB.
    pub fn step(self, step: usize) -> Self {
        Self { step, ..self }
    }

    /// How many blocks it may have in all. By default only the pool limits it.
    pub fn max(self, max: usize) -> Self {
        Self { max, ..self }
    }

    /// Maps and registers the initial blocks, all or none. A count that the pool's limit, the
    /// source or the registrar can never hold fails before anything is mapped.
    pub fn build(self) -> Result<Reserve<K, M>, Error> {
        let Self { pool, size, align, initial, step, max } = self;
        check_request(size, align)?;
        let stride = size.checked_next_multiple_of(align).filter(|&stride| stride <= MAX_STRIDE);
        let stride = stride.ok_or_else(|| {
            Error::new(ErrorKind::TooLarge, "the block is too large for a reserve")
                .with_request(size.max(align))
                .with_limit("the largest reserved block", MAX_STRIDE)
        })?;
        let max = if step == 0 { max.min(initial) } else { max };
        if initial > max || max == 0 {
            return Err(Error::invalid(
                "a reserve needs a maximum of at least one block, and of its initial count",
            ));
        }
        let limit = pool.shared.config.limit.min(isize::MAX as usize);
        if stride.checked_mul(initial).is_none_or(|bytes| bytes > limit) {
            return Err(Error::new(ErrorKind::TooLarge, "the initial blocks can never fit")
                .with_request(stride.saturating_mul(initial))
                .with_limit("the pool's limit", limit));
        }
        let index = pool.shared.open_reserve()?;
        let shape =
            ReserveShape { index, class: class_of_reserve(index), size, stride, align, step, max };
        let reserve = Reserve { pool: pool.clone(), shape };
        pool.shared.fill_new_reserve(&shape, initial)?;
        Ok(reserve)
    }
}

/// Blocks of one exact size, with no rounding, that only this handle gives out.
///
/// Its free blocks are cached for each thread, as the pool's are, and taken back from the other
/// threads before it grows or refuses. So a data path that stays within the initial count never
/// makes the pool grow. Its memory goes back to the pool after the handle is dropped.
///
/// ```
/// # use pinpool_core::{Pool, source::BufferSource};
/// # let memory = Box::leak(Box::new([core::mem::MaybeUninit::uninit(); 1 << 16]));
/// # let pool = Pool::builder(BufferSource::new(memory)).build()?;
/// let packets = pool.reserve(1514).initial(2).max(2).build()?;
/// let (first, second) = (packets.alloc()?, packets.alloc()?);
/// assert_eq!(second.as_ptr().addr() - first.as_ptr().addr(), 1514);
/// assert!(packets.alloc().is_err());
/// # Ok::<(), pinpool_core::Error>(())
/// ```
pub struct Reserve<K = (), M: Mode = Host> {
    pub(super) pool: Pool<K, M>,
    pub(super) shape: ReserveShape,
}

impl<K, M: Mode> Reserve<K, M> {
    /// A buffer of the reserve's size. If none is free, the reserve grows by its step.
    #[inline(always)]
    pub fn alloc(&self) -> Result<Buffer<K, M>, Error> {
        let shared = &*self.pool.shared;
        self.alloc_through(fast_path::cache_at_hand::<M>(shared), || {
            fast_path::own_cache::<M>(shared)
        })
    }

    /// Tries the cache `at_hand`, and then goes to the lock with the one that `find` gives.
    #[inline(always)]
    pub(super) fn alloc_through(
        &self,
        at_hand: Option<Rec<LocalBins>>,
        find: impl FnOnce() -> Option<Rec<LocalBins>>,
    ) -> Result<Buffer<K, M>, Error> {
        #[inline(never)]
        fn slow(
            shared: &Shared,
            shape: &ReserveShape,
            cache: Option<Rec<LocalBins>>,
        ) -> Result<Block, Error> {
            if let Some(entry) = cache.and_then(|it| it.pop_entry(shape.class, shape.size, true)) {
                return Ok(shape.block(entry));
            }
            let mut slot = [None];
            shared.take_reserved(shape, cache.as_deref(), &mut slot, |block| block)?;
            Ok(slot[0].take().expect("a batch fills every slot"))
        }
        let (shared, shape) = (&*self.pool.shared, &self.shape);
        if let Some(entry) =
            at_hand.and_then(|cache| cache.pop_entry(shape.class, shape.size, !M::LOCAL))
        {
            return Ok(Buffer::new(shape.block(entry)));
        }
        core::hint::cold_path();
        Ok(Buffer::new(slow(shared, shape, find())?.unpacked()))
    }

    /// Puts a new buffer in every slot. On failure every slot is empty. Whatever the slots held is
    /// freed first.
    #[inline]
    pub fn alloc_batch(&self, slots: &mut [Option<Buffer<K, M>>]) -> Result<(), Error> {
        if slots.iter().fold(false, |any, slot| any | slot.is_some()) {
            slots.fill_with(|| None);
        }
        let (shared, shape) = (&*self.pool.shared, &self.shape);
        let cache =
            fast_path::cache_at_hand::<M>(shared).or_else(|| fast_path::own_cache::<M>(shared));
        let count = slots.len();
        let cache = cache.as_deref().filter(|_| count > 0);
        let Some(entries) =
            cache.and_then(|it| it.pop_entries(shape.class, count, shape.size, !M::LOCAL))
        else {
            return shared.take_reserved(shape, cache, slots, Buffer::new);
        };
        let shape = *shape;
        for (slot, &entry) in slots.iter_mut().zip(entries) {
            // The slot is empty, so there is nothing to drop.
            core::mem::forget(slot.replace(Buffer::new(shape.block(entry))));
        }
        Ok(())
    }

    /// How many blocks it has, live and free.
    pub fn total(&self) -> usize {
        self.pool.shared.reserve_counts(&self.shape).0
    }

    /// How many blocks are free, in the threads' caches too.
    pub fn available(&self) -> usize {
        self.pool.shared.reserve_counts(&self.shape).1
    }
}

impl<K, M: Mode> Drop for Reserve<K, M> {
    fn drop(&mut self) {
        Shared::close_reserve(self.pool.shared, &self.shape);
    }
}

impl<K, M: Mode> fmt::Debug for Reserve<K, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reserve")
            .field("size", &self.shape.size)
            .field("max", &self.shape.max)
            .finish_non_exhaustive()
    }
}
