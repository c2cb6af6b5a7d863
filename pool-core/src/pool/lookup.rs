//! From any address in a pool to its segment and keys.

use core::fmt;
use core::marker::PhantomData;

use super::Pool;
use super::record::Rec;
use super::segments::SegmentRecord;
use crate::tables::TableVec;
use crate::{Access, Error, Host, Memory, Mode, Readable, Segment};

/// A segment of a pool, from [`Pool::lookup`]. It stays mapped and registered while this is held.
pub struct SegmentRef<'a, K = (), M: Mode = Host> {
    record: Rec<SegmentRecord>,
    pool: PhantomData<&'a Pool<K, M>>,
}

// SAFETY: it is a shared borrow of a pool that is `Sync`, and an atomic pin.
unsafe impl<K: Send + Sync, M: Memory> Send for SegmentRef<'_, K, M> {}
// SAFETY: as above.
unsafe impl<K: Send + Sync, M: Memory> Sync for SegmentRef<'_, K, M> {}

impl<K, M: Mode> Pool<K, M> {
    /// The segment that holds `ptr`, whether or not a block is live there. It takes no lock, never
    /// waits, and costs the same however many segments there are. A pool that is checkpointed or
    /// terminated finds nothing.
    #[inline]
    pub fn lookup(&self, ptr: *const u8) -> Option<SegmentRef<'_, K, M>> {
        self.inner.pin(ptr.addr()).map(|record| SegmentRef { record, pool: PhantomData })
    }

    /// Registers every segment with the members of a run-time list that lack it, all or nothing.
    /// Existing keys stay valid. It calls the registrars, so it may block.
    pub fn refresh_keys(&self) -> Result<(), Error> {
        let (mut pins, mut records) =
            (TableVec::new(self.inner.tables), TableVec::new(self.inner.tables));
        let state = self.inner.state.lock();
        state.phase.require_running()?;
        pins.reserve_exact(state.segment_count)?;
        records.reserve_exact(state.segment_count)?;
        for record in state.all_segments().filter(|record| record.pin(record.range().addr())) {
            pins.push(SegmentRef::<K, M> { record, pool: PhantomData })?;
            records.push(record)?;
        }
        drop(state);
        // One order for all threads, so that two refreshes cannot wait for each other.
        records.sort_unstable_by_key(|record| record.id());
        SegmentRecord::complete_all(&records)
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
        self.inner.segment_in_use(addr).map(|segment| unsafe { segment.key() })
    }
}

impl<'a, K, M: Mode> SegmentRef<'a, K, M> {
    /// The same hold, with the type of memory forgotten. It gives no access to the bytes.
    #[allow(dead_code)]
    pub(crate) fn erase_memory(self) -> SegmentRef<'a, K> {
        SegmentRef { record: core::mem::ManuallyDrop::new(self).record, pool: PhantomData }
    }

    /// The registered range.
    #[inline]
    pub fn segment(&self) -> Segment {
        *self.record.range()
    }

    /// The rights that it is registered with.
    #[inline]
    pub fn access(&self) -> Access {
        self.record.span.pool.config.access
    }

    /// As [`Buffer::keys`](crate::Buffer::keys).
    #[inline]
    pub fn keys(&self) -> &K {
        // SAFETY: `K` is the pool's, and the pin keeps the segment in service.
        unsafe { self.record.key() }
    }

    /// As [`Buffer::try_keys`](crate::Buffer::try_keys).
    #[inline]
    pub fn try_keys(&self) -> Result<&K, Error> {
        SegmentRecord::complete(self.record)?;
        Ok(self.keys())
    }

    /// As [`Buffer::generation`](crate::Buffer::generation).
    #[inline]
    pub fn generation(&self) -> u64 {
        self.record.generation()
    }
}

impl<K, M: Mode> Drop for SegmentRef<'_, K, M> {
    #[inline]
    fn drop(&mut self) {
        self.record.unpin();
    }
}

impl<K, M: Mode> fmt::Debug for SegmentRef<'_, K, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("SegmentRef").field(self.record.range()).finish()
    }
}
