//! The mmap source and the kernel's registrars, against the real kernel.
//!
//! Tests with `native` in their names need more of Linux than a user-mode emulator gives.
#![allow(clippy::undocumented_unsafe_blocks)]

#[cfg(feature = "io-uring")]
mod group;
mod guest;
mod huge;
mod mlock;
mod mmap;
mod numa;
mod pools;
#[cfg(feature = "io-uring")]
mod provided;
mod read;
#[cfg(feature = "io-uring")]
mod requests;
mod support;
#[cfg(feature = "io-uring")]
mod uring;
#[cfg(feature = "io-uring")]
mod windows;
