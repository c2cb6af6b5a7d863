//! A builder's settings, with the defaults filled in. They never change.

use core::time::Duration;

use crate::{Access, Error, ErrorKind};

pub(super) struct Config {
    pub(super) access: Access,
    pub(super) limit: usize,
    /// `None` lets segments grow with the pool.
    pub(super) segment_size: Option<usize>,
    pub(super) huge_size: Option<usize>,
    pub(super) idle_limit: Option<usize>,
    pub(super) idle_timeout: Duration,
    /// The least of the limit and of what the backends said that they could hold.
    pub(super) ceiling: usize,
    /// That, if it is a limit and the pool is free to choose and replace its mappings.
    pub(super) fill_ceiling: Option<usize>,
    /// This process's part of a source that others draw on too, and otherwise unlimited.
    pub(super) share: usize,
    pub(super) largest_block: usize,
    /// The bytes of slabs that all the caches may keep, where they cannot be taken back.
    pub(super) cache_ration: Option<usize>,
    /// The bytes that one bin of a thread's cache may hold.
    pub(super) bin_budget: usize,
    pub(super) has_classes: bool,
    pub(super) is_local: bool,
    /// For one thread and with `basic`, so that its usual paths need neither a cache nor a lock.
    pub(super) is_bare: bool,
    pub(super) is_custom: bool,
    pub(super) uses_global_tables: bool,
    pub(super) is_host: bool,
    pub(super) sub_allocator: &'static str,
}

impl Config {
    /// Fails if `bytes` are above the limit.
    pub(super) fn admit(&self, bytes: usize) -> Result<(), Error> {
        if bytes <= self.limit {
            return Ok(());
        }
        Err(Error::new(ErrorKind::TooLarge, "the request can never fit in the pool")
            .with_request(bytes)
            .with_limit("the pool's limit", self.limit)
            .with_cure("raise the limit"))
    }
}
