//! The allocators and the loops that the `alloc` and `path` groups share.
#![allow(clippy::new_without_default, reason = "a subject is always made by name")]

pub mod subjects;
pub mod work;
