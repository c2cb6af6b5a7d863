//! Verbs memory registration for pinpool: InfiniBand, RoCE and iWARP.
//!
//! Open a [`Domain`], or borrow the protection domain of whichever verbs binding posts your work
//! requests, and give a pool a [`Verbs`] registrar over it. Each buffer then knows its
//! scatter-gather entry, and the descriptor that a peer needs to reach it.
//!
//! `libibverbs.so.1` is loaded on first use, so nothing of rdma-core is needed to build. The feature
//! `rdma-sys` adds conversions to that crate's types, and needs what that crate needs.
//!
//! ```
//! use pinpool_core::{Access, Error, ErrorKind, Pool};
//! use pinpool_ibverbs::{Domain, Verbs, VerbsExt};
//! # use pinpool_core::testing::MockSource as Mmap;
//!
//! let domain = match Domain::open_first() {
//!     Err(why) if why.kind() == ErrorKind::NotFound => return Ok(println!("{why}")),
//!     other => other?,
//! };
//! let pool = Pool::builder(Mmap::new())
//!     .register(Verbs::new(&domain))
//!     .access(Access::LOCAL_WRITE | Access::REMOTE_READ)
//!     .build()?;
//!
//! let mut buffer = pool.alloc(4096)?;
//! buffer.extend_from_slice(b"hello")?;
//! let for_post_send = buffer.sge()?;
//! let for_the_peer = buffer.remote()?.to_bytes();
//! # Ok::<(), Error>(())
//! ```
#![deny(unsafe_code)]

#[cfg_attr(feature = "rdma-sys", allow(dead_code, reason = "`sys` is then that crate"))]
mod bindings;
mod device;
mod domain;
mod error;
#[cfg(feature = "rdma-sys")]
mod interop;
mod key;
mod registrar;

pub use device::{DeviceInfo, devices};
pub use domain::{Capabilities, Domain};
pub use key::{Remote, Sge, VerbsExt, VerbsKey};
pub use registrar::{Verbs, VerbsBuilder};

/// The raw binding, for this project's examples and tests. It may change in any release.
///
/// The first release's examples used it, so it keeps what they need: enough for a reliable queue pair.
#[doc(hidden)]
#[cfg(not(feature = "rdma-sys"))]
pub mod sys {
    pub use crate::bindings::*;
}
#[doc(hidden)]
#[cfg(feature = "rdma-sys")]
pub use rdma_sys as sys;
