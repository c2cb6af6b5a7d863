//! An endpoint's fragments: how many it claims, how many one peer gets, and when they go back.

use alloc::vec::Vec;
use core::cmp::Reverse;

use super::settings::Settings;
use crate::Error;
use crate::shm::membership::Need;
use crate::shm::platform::Platform;
use crate::shm::shared_bytes::SharedBytes;

/// Which of the two sizes a fragment has, and whether it is a spare.
pub(super) type Class = usize;
pub(super) const EAGER: Class = 0;
pub(super) const LARGE: Class = 1;
/// Plus a size: a fragment that is only filled and copied out. It never enters a ring, so no peer can
/// keep it.
pub(super) const SPARE: Class = 2;

/// A whole fragment.
#[derive(Clone, Copy, Debug)]
pub(super) struct Slot {
    pub(super) bytes: SharedBytes,
    pub(super) class: Class,
}

/// Invariant: `count` is the sum of the counts in `claims`, and at most `max`.
#[derive(Debug, Default)]
struct List {
    /// A stack, so that the fragments in use are the ones in the cache.
    free: Vec<SharedBytes>,
    size: usize,
    /// How many one peer may tie up.
    window: usize,
    count: usize,
    max: usize,
    /// How many it claims for sends, given the room in the region.
    allowed: usize,
    /// How many it keeps however long they are idle.
    kept: usize,
    /// The most that were seen in use since it was last trimmed.
    peak: usize,
    /// The runs of chunks, each with the number of fragments in it.
    claims: Vec<(SharedBytes, usize)>,
}

pub(super) struct FreeLists {
    lists: [List; 4],
    step: usize,
    max: usize,
    is_fitted: bool,
}

/// Fragments do not share a pair of cache lines.
fn stride(size: usize) -> usize {
    size.next_multiple_of(128)
}

impl List {
    fn divide(&mut self, claimed: SharedBytes) {
        let (stride, size) = (stride(self.size), self.size);
        let count = (claimed.len() / stride).min(self.max - self.count);
        self.count += count;
        self.claims.push((claimed, count));
        self.free.reserve(self.count);
        self.free.extend((0..count).rev().map(|index| claimed.part(index * stride, size)));
    }

    /// Releases the runs whose fragments are all free, the newest first, and leaves `keep` fragments.
    fn release(&mut self, keep: usize, platform: &impl Platform) {
        if self.count <= keep {
            return;
        }
        self.free.sort_unstable_by_key(|bytes| Reverse(bytes.addr()));
        for index in (0..self.claims.len()).rev() {
            let (claimed, count) = self.claims[index];
            let from = |address| self.free.partition_point(|bytes| bytes.addr() >= address);
            let inside = from(claimed.addr() + claimed.len())..from(claimed.addr());
            if inside.len() == count && self.count - count >= keep {
                self.free.drain(inside);
                self.claims.remove(index);
                self.count -= count;
                platform.release(claimed);
            }
        }
    }
}

impl FreeLists {
    /// The bytes of eager fragments to start with. Unless they are set, they take an eighth at most
    /// of a seat's `share` of the heap.
    pub(super) fn first_claim(settings: &Settings, share: usize) -> usize {
        let stride = stride(settings.eager_limit);
        let most = if settings.fitted.initial_fragments { share / 8 / stride } else { usize::MAX };
        stride.saturating_mul(settings.initial_fragments.min(most))
    }

    /// An eighth of `max_fragments` is left for spares.
    pub(super) fn new(settings: &Settings, first: Option<SharedBytes>) -> Self {
        let (all, eager, large) =
            (settings.max_fragments, settings.eager_limit, settings.max_fragment);
        let common = (all - all / 8).max(settings.initial_fragments);
        let lists =
            [(eager, common), (large, common), (eager, all - common), (large, all - common)];
        let window = (all / 4).max(1);
        let mut lists =
            lists.map(|(size, max)| List { size, window, max, allowed: max, ..List::default() });
        first.into_iter().for_each(|claimed| lists[EAGER].divide(claimed));
        lists[EAGER].kept = lists[EAGER].count;
        let (step, is_fitted) = (settings.fragment_step, settings.fitted.max_fragments);
        Self { lists, step, max: all, is_fitted }
    }

    /// Bounds the lists so that the large fragments of all open `endpoints` would take a quarter of a
    /// heap of `capacity` bytes, and the eager ones an eighth.
    pub(super) fn fit(&mut self, capacity: usize, endpoints: usize) {
        for (class, part) in [(EAGER, 8), (LARGE, 4)].into_iter().filter(|_| self.is_fitted) {
            let list = &mut self.lists[class];
            let room = capacity / part / endpoints.max(1) / stride(list.size);
            list.allowed = room.max(2).min(list.max);
            list.window = (room / 4).max(2).min((self.max / 4).max(1));
        }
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

    /// How many of a class the messages copied to one peer may tie up.
    #[inline]
    pub(super) fn window(&self, class: Class) -> usize {
        self.lists[class].window
    }

    pub(super) fn count(&self) -> usize {
        self.lists.iter().map(|list| list.count).sum()
    }

    /// Whether it has more than it always keeps.
    pub(super) fn has_grown(&self) -> bool {
        self.lists.iter().any(|list| list.count > list.kept)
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

    /// Claims a step of fragments for sends, or one if the region is short. It does nothing once it
    /// has all that it is allowed.
    pub(super) fn grow(&mut self, class: Class, platform: &impl Platform) -> Result<(), Error> {
        let list = &mut self.lists[class];
        let claim = |need, count| platform.claim_for(need, stride(list.size).saturating_mul(count));
        let claimed = match self.step.min(list.allowed.saturating_sub(list.count)) {
            0 => return Ok(()),
            1 => claim(Need::Useful, 1)?,
            count => claim(Need::Preferred, count).or_else(|_| claim(Need::Useful, 1))?,
        };
        list.divide(claimed);
        Ok(())
    }

    /// A fragment for a caller when [`grow`](Self::grow) gives none: a spare, or failing that one
    /// more than sends are allowed. It is `None` at the maximum.
    pub(super) fn last_resort(
        &mut self,
        class: Class,
        platform: &impl Platform,
    ) -> Result<Option<Slot>, Error> {
        for class in [class + SPARE, class] {
            let list = &mut self.lists[class];
            if list.free.is_empty() && list.count < list.max {
                let need = if list.count == 0 { Need::Essential } else { Need::Useful };
                list.divide(platform.claim_for(need, stride(list.size))?);
            }
            if let slot @ Some(_) = self.pop(class) {
                return Ok(slot);
            }
        }
        Ok(None)
    }

    /// Notes how many are in use. Those that peers have finished with count until they are freed.
    pub(super) fn note_use(&mut self) {
        self.lists.iter_mut().for_each(|it| it.peak = it.peak.max(it.count - it.free.len()));
    }

    /// Releases what is beyond twice the most that was seen in use since the last call.
    pub(super) fn trim(&mut self, platform: &impl Platform) {
        for list in &mut self.lists {
            let peak = core::mem::take(&mut list.peak);
            list.release(list.kept.max(2 * peak), platform);
        }
    }

    /// Releases all that it can.
    pub(super) fn release_all(&mut self, platform: &impl Platform) {
        self.lists.iter_mut().for_each(|list| list.release(0, platform));
    }
}
