//! The registration cache: keeps registrations of memory that no pool owns, and never serves a
//! stale one.
//!
//! [`Cache::acquire`] returns a [`Guard`] with the keys of a range. The registration stays after
//! the guard is dropped, so the next use is a hit, until it is evicted or its memory goes away. A
//! cache learns that memory went away in one of three ways, and patches nothing:
//!
//! | Way | Builder call | Who vouches |
//! |---|---|---|
//! | A [`Monitor`], such as userfaultfd | [`monitor`](CacheBuilder::monitor) | the monitor |
//! | [`NotifyingAllocator`], or a runtime's hooks | [`notified_by`](CacheBuilder::notified_by) | the caller |
//! | Calls of [`Cache::invalidate`] | [`explicit`](CacheBuilder::explicit) | the caller |
//!
//! With none of them it registers on each use.

mod allocator;
mod builder;
mod engine;
mod entry;
mod guard;
mod handle;
mod inbox;
mod keyed;
mod ledger;
mod lifecycle;
#[cfg(all(test, loom))]
mod loom_tests;
mod miss;
mod monitor;
mod ordered;
mod plan;
mod pools;
mod seats;
mod span;
mod stats;
mod store;

#[cfg(fuzzing)]
pub use crate::range_index::model::run as fuzz_tree;
pub use allocator::NotifyingAllocator;
pub use builder::{CacheBuilder, Policy};
pub use guard::{Guard, Guards};
pub use handle::Cache;
pub use inbox::Notifier;
pub use monitor::{Monitor, Watched};
pub use span::Span;
pub use stats::CacheStats;

/// The most registrations that one cache holds.
pub const MAX_REGIONS: usize = 1 << 24;

/// Stands between a `SeqCst` write and a `SeqCst` read of another word. Real machines order those
/// already, but loom models that order only for fences.
#[inline]
fn store_then_load() {
    #[cfg(loom)]
    loom::sync::atomic::fence(core::sync::atomic::Ordering::SeqCst);
}
