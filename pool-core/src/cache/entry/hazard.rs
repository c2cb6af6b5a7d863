//! Hazard slots: how a hit holds an entry without writing to it.
//!
//! Counting holders in the entry would move its cache line between all the threads that use it. So
//! a hit names the entry in a slot of its own thread's shard, and then checks that it is still live.
//! Whoever closes an entry then looks through the slots, and turns each hold that it finds into a
//! counted one. Both sides write and then read in `SeqCst` order, so one of them sees the other.

use core::mem::MaybeUninit;

use super::record::EntryRef;
use super::state::LIVE;
use crate::cache::seq_cst;
use crate::sync::atomic::AtomicUsize;
use crate::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};

pub(crate) const SHARDS: usize = if cfg!(any(loom, target_os = "none")) { 1 } else { 64 };
const SLOTS: usize = if cfg!(loom) { 1 } else { 3 };
const EMPTY: usize = 0;
/// Set in a slot whose hold has been counted in the entry.
const COUNTED: usize = 1;

/// The calling thread's shard, told by its stack, since the core may have no thread-local storage.
/// Threads that share a shard lose only speed.
#[inline]
#[allow(clippy::modulo_one, reason = "there is one shard under loom, and with no OS")]
pub(crate) fn shard_index() -> usize {
    let local = MaybeUninit::<u8>::uninit();
    let stack = (local.as_ptr().addr() >> 18) as u32;
    (stack.wrapping_mul(0x9e37_79b9) >> 26) as usize % SHARDS
}

#[derive(Default)]
pub(crate) struct HazardSlot {
    /// The id of the entry that it holds.
    entry: AtomicUsize,
    /// Written only by the thread that has the slot.
    hits: AtomicUsize,
}

impl HazardSlot {
    /// Takes the slot if it is empty. The entry is held only if it is then confirmed to be live.
    #[inline]
    pub(crate) fn take(&self, entry: EntryRef) -> bool {
        self.entry.compare_exchange(EMPTY, entry.id(), seq_cst::write(SeqCst), Relaxed).is_ok()
    }

    #[inline]
    pub(crate) fn count_hit(&self) {
        self.hits.store(self.hits.load(Relaxed).wrapping_add(1), Relaxed);
    }

    /// Empties the slot, and says whether the hold has become a counted one, which must be released.
    /// Release orders the uses of the key before its deregistration, and Acquire orders the count
    /// before its release.
    #[inline]
    pub(crate) fn clear(&self) -> bool {
        self.entry.swap(EMPTY, AcqRel) & COUNTED != 0
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.entry.load(Relaxed) == EMPTY
    }
}

#[derive(Default)]
#[repr(align(64))]
struct Shard {
    slots: [HazardSlot; SLOTS],
    /// Hits that took no slot.
    hits: AtomicUsize,
    /// Guards of pool memory taken here, less those dropped here.
    pool_guards: AtomicUsize,
}

pub(crate) struct Hazards([Shard; SHARDS]);

impl Hazards {
    pub(crate) fn new() -> Self {
        Self(core::array::from_fn(|_| Shard::default()))
    }

    #[inline]
    fn shard(&self) -> &Shard {
        &self.0[shard_index()]
    }

    /// The calling thread's slots.
    #[inline]
    pub(crate) fn slots(&self) -> &[HazardSlot; SLOTS] {
        &self.shard().slots
    }

    #[inline]
    pub(crate) fn count_hits(&self, count: usize) {
        self.shard().hits.fetch_add(count, Relaxed);
    }

    #[inline]
    pub(crate) fn add_pool_guard(&self) {
        self.count_hits(1);
        self.shard().pool_guards.fetch_add(1, Relaxed);
    }

    #[inline]
    pub(crate) fn remove_pool_guard(&self) {
        self.shard().pool_guards.fetch_sub(1, Release);
    }

    fn all(&self) -> impl Iterator<Item = &HazardSlot> {
        self.0.iter().flat_map(|shard| &shard.slots)
    }

    /// Turns hits away from `entry`, and counts in it everyone who holds it by a slot. Says whether
    /// hits could come before. Called under the cache's lock.
    pub(crate) fn close(&self, entry: EntryRef) -> bool {
        if !entry.state.close() {
            return false;
        }
        let id = entry.id();
        for slot in self.all().filter(|slot| slot.entry.load(seq_cst::read(SeqCst)) == id) {
            // Counted first, since the holder may release it as soon as it is told.
            entry.state.add_holder();
            if slot.entry.compare_exchange(id, id | COUNTED, AcqRel, Acquire).is_err() {
                entry.state.release();
            }
        }
        true
    }

    /// Closes `entry` only if no one holds it, and says whether it did.
    pub(crate) fn close_idle(&self, entry: EntryRef) -> bool {
        if entry.state.holders() != 0 {
            return false;
        }
        let was_open = self.close(entry);
        let is_idle = entry.state.holders() == 0;
        if was_open && !is_idle {
            entry.state.set(LIVE);
        }
        is_idle
    }

    /// The guards that no entry counts.
    pub(crate) fn uncounted(&self) -> usize {
        let words = self.all().map(|slot| slot.entry.load(Acquire));
        let in_slots = words.filter(|&word| word != EMPTY && word & COUNTED == 0).count();
        self.0.iter().fold(in_slots, |sum, shard| sum.wrapping_add(shard.pool_guards.load(Acquire)))
    }

    pub(crate) fn hits(&self) -> u64 {
        let counters =
            self.all().map(|slot| &slot.hits).chain(self.0.iter().map(|shard| &shard.hits));
        counters.map(|hits| hits.load(Relaxed) as u64).sum()
    }
}
