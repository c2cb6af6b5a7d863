//! The registration cache: keeps registrations of memory that no pool owns, and never serves a
//! stale one.
//!
//! [`Cache::acquire`] returns a [`Guard`] with the keys of a range. The registration stays after
//! the guard is dropped, so the next use is a hit, until it is evicted or its memory goes away. A
//! cache learns that memory went away in these ways, and patches nothing:
//!
//! | Way | Builder call | Who vouches |
//! |---|---|---|
//! | A [`Monitor`], such as userfaultfd | [`monitor`](CacheBuilder::monitor) | the monitor |
//! | The global allocator, for vectors and their kin | [`heap`](CacheBuilder::heap) | their types |
//! | [`NotifyingAllocator`], or a runtime's hooks | [`notified_by`](CacheBuilder::notified_by) | the caller |
//! | Calls of [`Cache::invalidate`] | [`explicit`](CacheBuilder::explicit) | the caller |
//!
//! With none of them it registers on each use.
//!
//! A registrar that [pins by address](crate::Registrar::pins_by_address) cannot be told late, so its
//! registrations last only while a guard is held, unless they are made persistent.

// Imports point down this list: `api`, `shared`, `plan`, `table`, `read_side`, and then the parts
// that those are made of, with `entry` at the bottom.
mod ages;
mod api;
mod device;
mod entry;
mod heap;
mod inbox;
#[cfg(all(test, loom))]
mod loom_tests;
mod monitor;
mod notifier;
mod options;
mod plan;
mod read_side;
mod reentry;
mod request;
mod seq_cst;
mod shared;
mod span;
mod stats;
mod table;

#[cfg(fuzzing)]
pub use crate::range_index::model::run as fuzz_tree;
#[cfg(feature = "alloc")]
pub(crate) use api::AnyPool;
pub use api::{Cache, CacheBuilder, Guard, Guards};
#[doc(hidden)]
pub use core::prelude::v1::global_allocator as __global_allocator;
pub use heap::GlobalHeap;
pub use monitor::{Monitor, Watched, set_process_word_resolver};
pub use notifier::{Notifier, NotifyingAllocator};
pub use options::{MAX_REGIONS, Policy};
pub use span::Span;
pub use stats::CacheStats;
