//! Memory and messages shared between processes, any of which may be killed at any moment.
//!
//! A [`Region`] is the memory, and a [`Source`](pinpool_core::Source) for pools. An [`Endpoint`]
//! sends and receives through it.
// The protocol's words are loom's atomics there, which no kernel can wait on.
#![cfg(not(loom))]

mod endpoint;
mod objects;
mod region;
mod sys;

pub use endpoint::*;
pub use objects::*;
pub use pinpool_core::shm::{LAYOUT_VERSION, ObjectId, PeerId};
pub use region::*;
