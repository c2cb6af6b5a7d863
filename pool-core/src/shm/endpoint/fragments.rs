//! The fragment that a caller fills in place, and its way back to the free lists.

use alloc::sync::Arc;
use alloc::vec::Vec;
use core::fmt;
use core::panic::RefUnwindSafe;

use super::free_lists::{FreeLists, Slot};
use crate::shm::platform::{ForkGuard, Platform};
use crate::shm::shared_bytes::SharedBytes;
use crate::sync::Mutex;

/// Where a dropped [`Fragment`] waits for its endpoint.
pub(super) struct Dropped<P> {
    platform: Arc<P>,
    slots: Mutex<Vec<Slot>>,
}

// Nothing that can panic runs under the lock.
impl<P: RefUnwindSafe> RefUnwindSafe for Dropped<P> {}

impl<P: Platform> Dropped<P> {
    pub(super) fn new(platform: Arc<P>) -> Arc<Self> {
        Arc::new(Self { platform, slots: Mutex::new(Vec::new()) })
    }

    pub(super) fn move_to(&self, free: &mut FreeLists) {
        self.slots.lock().drain(..).for_each(|slot| free.push(slot));
    }
}

/// Shared memory in which to build a message. Dropping it gives it back unsent.
pub struct Fragment<P: Platform> {
    bytes: SharedBytes,
    slot: Slot,
    /// `None` once it is sent.
    owner: Option<Arc<Dropped<P>>>,
}

impl<P: Platform> Fragment<P> {
    #[inline]
    pub(super) fn new(slot: Slot, len: usize, owner: &Arc<Dropped<P>>) -> Self {
        Self { bytes: slot.bytes.part(0, len), slot, owner: Some(owner.clone()) }
    }

    /// The message, which is empty once it is sent.
    #[inline]
    pub fn bytes(&self) -> SharedBytes {
        self.bytes
    }

    /// Shortens the message to `len` bytes, if it is longer.
    #[inline]
    pub fn truncate(&mut self, len: usize) {
        self.bytes = self.bytes.part(0, len.min(self.bytes.len()));
    }

    #[inline]
    pub(super) fn belongs_to(&self, owner: &Arc<Dropped<P>>) -> bool {
        self.owner.as_ref().is_some_and(|mine| Arc::ptr_eq(mine, owner))
    }

    #[inline]
    pub(super) fn slot(&self) -> Slot {
        self.slot
    }

    #[inline]
    pub(super) fn take_slot(&mut self) -> Slot {
        self.owner = None;
        self.truncate(0);
        self.slot
    }
}

impl<P: Platform> Drop for Fragment<P> {
    fn drop(&mut self) {
        if let Some(owner) = self.owner.as_ref().filter(|it| it.platform.fork_guard().is_current())
        {
            owner.slots.lock().push(self.slot);
        }
    }
}

impl<P: Platform> fmt::Debug for Fragment<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Fragment").field("len", &self.bytes.len()).finish_non_exhaustive()
    }
}
