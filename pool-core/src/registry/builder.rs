//! A registry's settings.

use alloc::boxed::Box;
use core::time::Duration;

use crate::{Access, PoolBuilder, Registrar, Source};

/// Builds a [`Registry`](super::Registry). Each setting applies to each of its pools, as in
/// [`PoolBuilder`]. Pools are built as allocations need them, so a bad value fails those.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct RegistryBuilder {
    pub(super) access: Access,
    segment_size: Option<usize>,
    idle_limit: Option<usize>,
    idle_timeout: Option<Duration>,
    limit: Option<usize>,
    huge_size: Option<usize>,
    thread_cache_size: Option<usize>,
    sub_allocator: Option<Box<str>>,
}

impl RegistryBuilder {
    /// The rights to register with, unless a hint asks for others. The default gives none to peers.
    pub fn access(self, access: Access) -> Self {
        Self { access, ..self }
    }

    /// How much a pool asks its source for at a time. Zero leaves that to the pool.
    pub fn segment_size(self, bytes: usize) -> Self {
        Self { segment_size: Some(bytes).filter(|&bytes| bytes > 0), ..self }
    }

    /// How many idle bytes a pool keeps. By default only the idle timeout trims.
    pub fn idle_limit(self, bytes: usize) -> Self {
        Self { idle_limit: Some(bytes), ..self }
    }

    /// How long a pool keeps an idle segment.
    pub fn idle_timeout(self, timeout: Duration) -> Self {
        Self { idle_timeout: Some(timeout), ..self }
    }

    /// The most bytes that each pool may hold.
    pub fn limit(self, bytes: usize) -> Self {
        Self { limit: Some(bytes), ..self }
    }

    /// The size from which a block gets a segment of its own.
    pub fn huge_size(self, bytes: usize) -> Self {
        Self { huge_size: Some(bytes), ..self }
    }

    /// The most free bytes that a thread keeps of each pool.
    pub fn thread_cache_size(self, bytes: usize) -> Self {
        Self { thread_cache_size: Some(bytes), ..self }
    }

    /// `bucket` or `basic`.
    pub fn sub_allocator(self, name: &str) -> Self {
        Self { sub_allocator: Some(name.into()), ..self }
    }

    pub(super) fn apply<S: Source, R: Registrar>(
        &self,
        pool: PoolBuilder<S, R>,
    ) -> PoolBuilder<S, R> {
        let pool = self.segment_size.into_iter().fold(pool, PoolBuilder::segment_size);
        let pool = self.idle_timeout.into_iter().fold(pool, PoolBuilder::idle_timeout);
        let pool = self.limit.into_iter().fold(pool, PoolBuilder::limit);
        let pool = self.huge_size.into_iter().fold(pool, PoolBuilder::huge_size);
        let pool = self.thread_cache_size.into_iter().fold(pool, PoolBuilder::thread_cache_size);
        let pool = self.sub_allocator.as_deref().into_iter().fold(pool, PoolBuilder::sub_allocator);
        self.idle_limit.into_iter().fold(pool, PoolBuilder::idle_limit)
    }
}
