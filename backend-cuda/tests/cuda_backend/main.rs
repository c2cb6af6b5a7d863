//! The CUDA backend against the fake driver, or the installed one if `CUDA_TEST_INSTALLED_DRIVER` is set.
#![cfg(target_pointer_width = "64")]
#![allow(clippy::undocumented_unsafe_blocks)]

mod caches;
mod captures;
mod contexts;
mod device_caches;
mod events;
mod loading;
mod pins;
mod questions;
mod rig;
mod sources;
