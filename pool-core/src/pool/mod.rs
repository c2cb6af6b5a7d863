//! The pool: a source, a registrar and a sub-allocator, behind one handle.
//!
//! Each layer imports only those after it.
//!
//! | Layer | Job |
//! |---|---|
//! | `api` | The public types |
//! | `local` | Finds the thread's cache, and tries it |
//! | `shared` | Takes the pool's lock and calls the backends, which no other layer does |
//! | `fences`, `waiters` | Blocks that wait for a completion, and requests that wait for memory |
//! | `bucket` | Size classes, reserves, and the threads' caches |
//! | `segments` | The heap, and the mappings that feed it |
//! | `records` | What a block, a slab and a segment are |

mod api;
mod bucket;
mod config;
mod fences;
mod local;
#[cfg(all(test, loom))]
pub(crate) mod loom_tests;
mod records;
mod segments;
mod shared;
mod stats;
mod waiters;

pub use api::*;
pub use stats::PoolStats;
