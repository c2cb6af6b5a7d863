//! Regions and endpoints, with real processes and real signals.
//!
//! Tests with `native` in their names need more of Linux than a user-mode emulator gives.
#![allow(clippy::undocumented_unsafe_blocks)]

mod chaos;
mod compat;
mod deaths;
mod events;
mod files;
mod messages;
mod object_kills;
mod objects;
mod panics;
mod regions;
mod released;
mod room;
mod scribbles;
mod startup;
mod steps;
mod support;
mod waiting;
mod windows;
