//! Shadow models, each driven by bytes from a seeded generator or from the fuzzer.
#![cfg(not(loom))]
#![allow(missing_docs, clippy::undocumented_unsafe_blocks)]

pub mod bsend;
pub mod cache;
pub mod endpoint;
pub mod lists;
pub mod objects;
pub mod packets;
pub mod parts;
pub mod pool;
pub mod registry;
#[cfg(feature = "settings")]
pub mod settings;
#[cfg(feature = "shm")]
pub mod shm;
#[cfg(feature = "uring")]
pub mod uring;
