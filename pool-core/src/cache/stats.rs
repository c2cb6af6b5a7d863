//! A cache's counters.

/// What a cache has done and holds. A range that comes back as pieces counts once for each.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct CacheStats {
    /// Ranges served by a registration that was there already, a pool's included.
    pub hits: u64,
    /// Ranges that were registered.
    pub misses: u64,
    /// The misses that served one use only, because the memory could not be watched.
    pub uncached: u64,
    /// The part of `uncached` that the monitor refused because it had used up its budget of mappings.
    #[cfg_attr(feature = "serde", serde(default))]
    pub over_watch_budget: u64,
    /// Registrations replaced by a larger one that overlaps them.
    pub merges: u64,
    /// Idle registrations given up for room, or by a trim.
    pub evictions: u64,
    /// Registrations given up because their memory went away.
    pub invalidations: u64,
    /// Times that the queue of invalidations was full, so that a wider range was invalidated.
    pub overflows: u64,
    /// Attempts to deregister that failed.
    pub failed_deregistrations: u64,
    /// The registrations that stand now, also those invalidated and not yet deregistered.
    pub regions: usize,
    /// Their bytes. What is registered twice counts twice.
    pub pinned_bytes: usize,
    /// The part of `pinned_bytes` that could not be deregistered.
    pub withheld_bytes: usize,
    /// The budget on `regions`.
    pub max_regions: usize,
    /// The budget on `pinned_bytes`.
    pub max_bytes: usize,
    /// The bytes of the cache's own records.
    pub side_table_bytes: usize,
}
