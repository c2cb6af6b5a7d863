//! The pools whose memory a cache resolves to their own registrations.

use crate::tables::{TableBox, TableVec};
use crate::{Error, Memory, Pool, SegmentRef, SideTables};

/// A pool with its type of memory erased, or a set of pools.
pub(crate) trait AnyPool<K>: Send + Sync {
    fn lookup(&self, ptr: *const u8) -> Option<SegmentRef<'_, K>>;
}

impl<K: Send + Sync, M: Memory> AnyPool<K> for Pool<K, M> {
    fn lookup(&self, ptr: *const u8) -> Option<SegmentRef<'_, K>> {
        Pool::lookup(self, ptr).map(SegmentRef::erase_memory)
    }
}

pub(super) struct Pools<K>(TableVec<TableBox<dyn AnyPool<K>>>);

impl<K> Pools<K> {
    pub(super) fn new(tables: SideTables) -> Self {
        Self(TableVec::new(tables))
    }

    pub(super) fn add(
        &mut self,
        tables: SideTables,
        pool: impl AnyPool<K> + 'static,
    ) -> Result<(), Error>
    where
        K: 'static,
    {
        self.0.push(TableBox::new(tables, pool)?.unsize::<dyn AnyPool<K>>(|it| it))
    }

    #[inline]
    pub(super) fn lookup(&self, ptr: *const u8) -> Option<SegmentRef<'_, K>> {
        self.0.iter().find_map(|pool| pool.lookup(ptr))
    }
}
