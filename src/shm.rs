//! Memory and messages shared between processes, any of which may be killed at any moment.
//!
//! Regions and endpoints need the `posix` feature.

#[cfg(feature = "alloc")]
pub use pinpool_core::shm::ObjectId;
pub use pinpool_core::shm::{LAYOUT_VERSION, PeerId};
#[cfg(all(feature = "posix", not(loom)))]
pub use pinpool_posix::shm::*;
