//! The part of libibverbs that pinpool and its examples use, declared without its header.
//!
//! Names and shapes are those of the crate rdma-sys, so that code builds against either.
#![allow(missing_docs, missing_debug_implementations, non_camel_case_types, non_snake_case)]
#![allow(clippy::missing_safety_doc, reason = "each function has a manual page of its name")]

#[macro_use]
mod declare;

mod constants;
mod functions;
#[cfg(test)]
mod header_check;
mod structs;

pub use constants::*;
pub use functions::*;
pub use structs::*;
