//! A builder's settings, with the defaults filled in. They never change.

use crate::Access;

pub(super) struct Config {
    pub(super) access: Access,
    pub(super) limit: usize,
    /// `None` lets segments grow with the pool.
    pub(super) segment_size: Option<usize>,
    pub(super) huge_size: usize,
    pub(super) idle_limit: usize,
    /// The bytes that one bin of a thread's cache may hold.
    pub(super) bin_budget: usize,
    pub(super) has_classes: bool,
    pub(super) is_local: bool,
    /// For one thread and with `basic`, so that its usual paths need neither a cache nor a lock.
    pub(super) is_bare: bool,
    pub(super) is_host: bool,
    pub(super) sub_allocator: &'static str,
}
