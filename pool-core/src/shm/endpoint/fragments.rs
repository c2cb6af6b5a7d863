//! The free lists of an endpoint's fragments, and the fragment that a caller fills in place.

use alloc::sync::Arc;
use alloc::vec::Vec;
use core::fmt;
use core::panic::RefUnwindSafe;

use super::settings::Settings;
use crate::Error;
use crate::shm::platform::{ForkGuard, Platform};
use crate::shm::shared_bytes::SharedBytes;
use crate::sync::Mutex;

/// Which of the two sizes a fragment has.
pub(super) type Class = usize;
pub(super) const EAGER: Class = 0;
pub(super) const LARGE: Class = 1;

/// A whole fragment.
#[derive(Clone, Copy, Debug)]
pub(super) struct Slot {
    pub(super) bytes: SharedBytes,
    pub(super) class: Class,
}

#[derive(Debug)]
struct List {
    size: usize,
    count: usize,
    /// A stack, so that the fragments in use are the ones in the cache.
    free: Vec<SharedBytes>,
}

pub(super) struct FreeLists {
    lists: [List; 2],
    step: usize,
    max: usize,
}

/// Fragments do not share a pair of cache lines.
fn stride(size: usize) -> usize {
    size.next_multiple_of(128)
}

impl FreeLists {
    /// The bytes to claim for [`new`](Self::new).
    pub(super) fn first_claim(settings: &Settings) -> usize {
        stride(settings.eager_limit).saturating_mul(settings.initial_fragments)
    }

    pub(super) fn new(settings: &Settings, first: Option<SharedBytes>) -> Self {
        let sizes = [settings.eager_limit, settings.max_fragment];
        let lists = sizes.map(|size| List { size, count: 0, free: Vec::new() });
        let mut free = Self { lists, step: settings.fragment_step, max: settings.max_fragments };
        first.into_iter().for_each(|claimed| free.divide(EAGER, claimed));
        free
    }

    /// The class that holds `len` bytes, or else the largest.
    #[inline]
    pub(super) fn class_for(&self, len: usize) -> Class {
        if len <= self.lists[EAGER].size { EAGER } else { LARGE }
    }

    #[inline]
    pub(super) fn largest(&self) -> usize {
        self.lists[LARGE].size
    }

    /// How many of a class one peer may tie up.
    #[inline]
    pub(super) fn window(&self) -> usize {
        (self.max / 4).max(1)
    }

    pub(super) fn count(&self) -> usize {
        self.lists.iter().map(|list| list.count).sum()
    }

    #[inline]
    pub(super) fn has(&self, class: Class) -> bool {
        !self.lists[class].free.is_empty()
    }

    /// The bytes that [`pop`](Self::pop) would give.
    #[inline]
    pub(super) fn next(&self, class: Class) -> Option<SharedBytes> {
        self.lists[class].free.last().copied()
    }

    #[inline]
    pub(super) fn pop(&mut self, class: Class) -> Option<Slot> {
        self.lists[class].free.pop().map(|bytes| Slot { bytes, class })
    }

    #[inline]
    pub(super) fn push(&mut self, slot: Slot) {
        self.lists[slot.class].free.push(slot.bytes);
    }

    /// Claims a step of fragments, or one if the region is short. At the maximum it does nothing.
    pub(super) fn grow(&mut self, class: Class, platform: &impl Platform) -> Result<(), Error> {
        let list = &self.lists[class];
        let claim = |count: usize| platform.claim(stride(list.size).saturating_mul(count), 1);
        let claimed = match self.step.min(self.max - list.count) {
            0 => return Ok(()),
            1 => claim(1)?,
            count => claim(count).or_else(|_| claim(1))?,
        };
        self.divide(class, claimed);
        Ok(())
    }

    fn divide(&mut self, class: Class, claimed: SharedBytes) {
        let list = &mut self.lists[class];
        let (stride, size) = (stride(list.size), list.size);
        let count = (claimed.len() / stride).min(self.max - list.count);
        list.count += count;
        list.free.reserve(list.count);
        list.free.extend((0..count).rev().map(|index| claimed.part(index * stride, size)));
    }
}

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
