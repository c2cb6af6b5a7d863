//! The registration cache on real mappings, real allocators and real devices.
#![cfg(feature = "io-uring")]
#![allow(clippy::undocumented_unsafe_blocks)]

mod rig;

// An emulator has neither userfaultfd nor io_uring.
mod allocator_native;
mod mappings_native;
mod memlock_native;
mod monitor_native;
mod process_native;
mod stale_native;
#[cfg(feature = "ibverbs")]
mod verbs;
