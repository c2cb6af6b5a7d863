//! A registry's settings.

use crate::{Access, PoolBuilder, Registrar, Source};

/// Builds a [`Registry`](super::Registry). Each setting applies to each of its pools, as in [`PoolBuilder`].
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct RegistryBuilder {
    pub(super) access: Access,
    segment_size: Option<usize>,
    idle_limit: Option<usize>,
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

    /// How many idle bytes a pool keeps. By default it keeps them all until it is trimmed.
    pub fn idle_limit(self, bytes: usize) -> Self {
        Self { idle_limit: Some(bytes), ..self }
    }

    pub(super) fn apply<S: Source, R: Registrar>(
        &self,
        pool: PoolBuilder<S, R>,
    ) -> PoolBuilder<S, R> {
        let pool = self.segment_size.into_iter().fold(pool, PoolBuilder::segment_size);
        self.idle_limit.into_iter().fold(pool, PoolBuilder::idle_limit)
    }
}
