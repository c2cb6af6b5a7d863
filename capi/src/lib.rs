//! The C ABI of pinpool. `capi/install` builds it, and `docs/c-api.md` is its manual.
//!
//! The doc comments of the public items become `include/pinpool.h`.
//!
//! # Safety
//!
//! Every function has the same contract, which the header states: a pointer is null, or valid for
//! its type and for the length that goes with it; a string ends in a zero byte; and nothing uses a
//! handle while it is destroyed or takes an event.
#![deny(unsafe_code)]
#![allow(non_camel_case_types, reason = "the names are C's")]
#![allow(unsafe_op_in_unsafe_fn, clippy::missing_safety_doc, reason = "one contract covers all")]
#![allow(missing_debug_implementations, reason = "no Rust program uses these types")]

mod args;
mod named_keys;
mod thread;
mod wording;

// The header follows this order.
pub mod error;
pub mod fallbacks;
pub mod handle;
pub mod options;
pub mod source;

pub mod registrar;

pub mod pool;

pub mod blocks;
pub mod registry;
pub mod reserve;

pub mod packets;

pub mod lease;

pub mod cache;
pub mod send_buffer;

pub mod region;

pub mod leftovers;

pub mod endpoint;
pub mod events;
pub mod settings;
