//! The shared-memory protocol, over a plain byte range.
//!
//! Programs use it through the regions and endpoints of `pinpool::shm`.

mod areas;
mod atomic_bytes;
mod bell;
mod chunks;
mod copy;
mod header;
mod link;
#[cfg(all(test, loom))]
mod loom_tests;
mod ring;
mod seats;
mod span;
mod view;

pub use header::LAYOUT_VERSION;
pub use seats::PeerId;

use crate::{Error, ErrorKind};

/// What a backend builds regions and endpoints from. It may change in any release.
///
/// Everything that reads or writes shared bytes is here. A value read from them is copied once and
/// checked before use, and every write leaves a state that a survivor can clean up.
#[doc(hidden)]
pub mod protocol {
    pub use super::areas::MAX_AREA_NAME;
    pub use super::atomic_bytes::AtomicBytes;
    pub use super::bell::{Bell, Signals};
    pub use super::chunks::Claims;
    pub use super::header::{HEADER_LEN, Header, MAX_PLACEMENTS, MAX_SEATS, Placement};
    pub use super::ring::{Body, Glance, MAX_LOANS, Part, Reader, Receipt, Record, Writer};
    pub use super::seats::{Locks, PRESENCE_BYTE, Standing};
    pub use super::span::Span;
    pub use super::view::View;

    /// What a test runs between the steps of the protocol, to kill the process there.
    #[cfg(feature = "testing")]
    pub static STEP_HOOK: std::sync::OnceLock<fn(&'static str)> = std::sync::OnceLock::new();

    /// Marks a point between two writes that others can see.
    #[inline(always)]
    pub fn step(_name: &'static str) {
        #[cfg(feature = "testing")]
        if let Some(hook) = STEP_HOOK.get() {
            hook(_name);
        }
    }
}

/// Shared bytes that break the protocol, and how. It is small, for the hot paths.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Damage(pub &'static str);

impl From<Damage> for Error {
    #[cold]
    fn from(damage: Damage) -> Self {
        Error::new(ErrorKind::Corrupt, damage.0).with_backend("shm")
    }
}
