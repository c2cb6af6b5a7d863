//! What is left to do for a member that has left its list.
#![allow(unsafe_code)]

use alloc::sync::Arc;
use core::fmt;

use super::member::Member;
use crate::Error;

/// A member that [`RegistrarList::remove`](super::RegistrarList::remove) has taken out.
///
/// Its registrations stand until their ranges are released, as by a pool's `trim`, since its device
/// may still be at work. The registrar is dropped with the last, whether or not this is kept.
pub struct Removed(pub(super) Arc<Member>);

impl Removed {
    /// How many of its registrations still stand.
    pub fn registrations(&self) -> usize {
        self.0.live()
    }

    /// Undoes them all now, in every pool and cache that uses the list, and drops the registrar.
    /// Buffers keep their contents and the other members' keys, and other threads can go on.
    ///
    /// It calls the registrar, so it may block. It goes on after a failure and returns the first;
    /// what failed still stands, and is tried again by the next call or when its range is released.
    ///
    /// # Safety
    ///
    /// The member's device has finished with these ranges, and is not given any of its keys again.
    /// A key that is still borrowed can be read, but opens nothing.
    pub unsafe fn deregister(&self) -> Result<(), Error> {
        // SAFETY: the device has finished with every range.
        unsafe { self.0.deregister_all() }
    }
}

impl fmt::Debug for Removed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Removed")
            .field("name", &self.0.label.name)
            .field("registrations", &self.registrations())
            .finish()
    }
}
