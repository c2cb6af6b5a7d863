//! The shared-memory protocol, over a plain byte range.
//!
//! Programs use it through the regions and endpoints of `pinpool::shm`.

mod areas;
mod atomic_bytes;
mod bell;
mod chunks;
mod copy;
#[cfg(feature = "alloc")]
mod endpoint;
mod errors;
mod header;
mod link;
#[cfg(all(test, loom))]
mod loom_tests;
#[cfg(feature = "alloc")]
mod membership;
#[cfg(feature = "alloc")]
mod objects;
#[cfg(feature = "alloc")]
mod plain;
#[cfg(feature = "alloc")]
mod platform;
#[cfg(feature = "alloc")]
mod remains;
mod ring;
mod roster;
mod seats;
mod shared_bytes;
mod shortage;
mod step;
mod view;

pub use header::LAYOUT_VERSION;
#[cfg(feature = "alloc")]
pub use objects::ObjectId;
pub use seats::PeerId;

/// What a backend builds regions and endpoints from. It may change in any release.
///
/// Everything that reads or writes shared bytes is here. A value read from them is copied once and
/// checked before use, and every write leaves a state that a survivor can clean up.
#[doc(hidden)]
pub mod protocol {
    pub use super::areas::{MAX_AREA_NAME, NewArea};
    pub use super::atomic_bytes::AtomicBytes;
    pub use super::bell::{Bell, Signals};
    pub use super::chunks::Claims;
    pub use super::errors::{Damage, error, inherited, invalid};
    pub use super::header::{HEADER_LEN, Header, MAX_PLACEMENTS, MAX_SEATS, Placement};
    #[cfg(feature = "alloc")]
    pub use super::objects::{Found, ObjectEntry, ObjectState, Store, System, Table};
    pub use super::ring::{Body, MAX_LOANS, Peek, Portion, Reader, Record, ReturnPath, Writer};
    pub use super::seats::{Locks, PRESENCE_BYTE, Standing, is_alive};
    pub use super::shared_bytes::SharedBytes;
    pub use super::step::*;
    pub use super::view::View;
    #[cfg(feature = "alloc")]
    pub use super::{endpoint::*, membership::*, plain::*, platform::*};
}
