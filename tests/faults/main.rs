//! Each call that pinpool makes to a user's code fails, panics or calls back into pinpool, in turn.
//!
//! `tests/sweep` has the rules that must hold, and `capi/tests/faults.rs` sweeps the C ABI.
#![cfg(feature = "posix")]
#![allow(clippy::undocumented_unsafe_blocks)]

mod backends;
mod caches;
mod endpoints;
mod heap;
mod leaks;
mod packets;
mod pools;
mod registry;
mod send_buffers;
mod support;
