//! From any address in a pool to its segment and keys.
#![allow(unsafe_code)]

use core::fmt;
use core::marker::PhantomData;

use super::Pool;
use crate::pool::records::{Rec, SegmentRecord};
use crate::pool::shared::Shared;
use crate::{Access, Error, Host, Mode, Readable, Segment};

/// A segment of a pool, from [`Pool::lookup`]. It stays mapped and registered while this is held.
pub struct SegmentRef<'a, K = (), M: Mode = Host> {
    record: Rec<SegmentRecord>,
    pool: PhantomData<&'a Pool<K, M>>,
}

impl<K, M: Mode> Pool<K, M> {
    /// The segment that holds `ptr`, whether or not a block is live there. It takes no lock, never
    /// waits, and costs the same however many segments there are. A pool that is checkpointed or
    /// terminated finds nothing.
    #[inline]
    pub fn lookup(&self, ptr: *const u8) -> Option<SegmentRef<'_, K, M>> {
        self.shared.pin(ptr.addr()).map(|record| SegmentRef { record, pool: PhantomData })
    }

    /// Registers every segment with the members of a run-time list that lack it, all or nothing.
    /// Existing keys stay valid. It calls the registrars, so it may block.
    pub fn refresh_keys(&self) -> Result<(), Error> {
        self.shared.refresh_keys()
    }
}

impl<K, M: Readable> Pool<K, M> {
    /// The keys of `memory` if it lies in this pool, as a part of a buffer or of a pooled `Vec` does.
    ///
    /// The borrow shows that the segment stays, so unlike [`lookup`](Self::lookup) this writes
    /// nothing that threads share. An empty slice has no keys.
    #[inline]
    pub fn keys_of<'a, T>(&'a self, memory: &'a [T]) -> Option<&'a K> {
        let addr = (size_of_val(memory) > 0).then(|| memory.as_ptr().addr())?;
        // SAFETY: `K` is the pool's. Only a live block can be borrowed, and it keeps its segment.
        self.shared.segment_in_use(addr).map(|segment| unsafe { segment.keys.get() })
    }
}

impl<'a, K, M: Mode> SegmentRef<'a, K, M> {
    /// The same hold, with the type of memory forgotten. It gives no access to the bytes.
    pub(crate) fn erase_memory(self) -> SegmentRef<'a, K> {
        SegmentRef { record: core::mem::ManuallyDrop::new(self).record, pool: PhantomData }
    }
}

impl<K, M: Mode> SegmentRef<'_, K, M> {
    /// The registered range.
    #[inline]
    pub fn segment(&self) -> Segment {
        self.record.range()
    }

    /// The rights that it is registered with.
    #[inline]
    pub fn access(&self) -> Access {
        Shared::of(self.record.header.pool).config.access
    }

    /// As [`Buffer::keys`](crate::Buffer::keys).
    #[inline]
    pub fn keys(&self) -> &K {
        // SAFETY: `K` is the pool's, and the pin keeps the segment in service.
        unsafe { self.record.keys.get() }
    }

    /// As [`Buffer::try_keys`](crate::Buffer::try_keys).
    #[inline]
    pub fn try_keys(&self) -> Result<&K, Error> {
        Shared::complete_keys(self.record)?;
        Ok(self.keys())
    }

    /// As [`Buffer::generation`](crate::Buffer::generation).
    #[inline]
    pub fn generation(&self) -> u64 {
        self.record.keys.generation()
    }
}

impl<K, M: Mode> Drop for SegmentRef<'_, K, M> {
    #[inline]
    fn drop(&mut self) {
        self.record.pins.remove();
    }
}

impl<K, M: Mode> fmt::Debug for SegmentRef<'_, K, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("SegmentRef").field(&self.record.range()).finish()
    }
}
