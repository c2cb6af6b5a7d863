//! What each slot of a group's table holds, and which members still have it.
//!
//! A deregistration retires its slot, moves the generation, and wakes the members. Each compares the
//! generation with its own by one load, and updates its table on its own thread. The slot is free
//! once the last has done so. A new slot moves nothing: a member fetches it when it meets its key.
//!
//! Each table changes under the lock, together with its record. Nothing allocates under the lock,
//! since the group may serve the global allocator.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::task::Waker;

use super::sync::atomic::Ordering::Relaxed;
use super::sync::atomic::{AtomicBool, AtomicUsize};
use super::sync::{Mutex, lock};

/// Names a registration of a [`RingGroup`](super::RingGroup). [`Member::index`](super::Member::index) turns
/// it into a buffer index, which is the same on every member.
// It is not `Clone`, so safe code has one only while it holds the memory.
#[derive(Debug, PartialEq, Eq)]
pub struct Key {
    group: usize,
    serial: u64,
    index: u16,
}

/// A group's counts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize), serde(default))]
#[non_exhaustive]
pub struct RingGroupStats {
    /// Whether the group pins memory once, for members to clone. That needs Linux 6.13.
    pub clones_buffers: bool,
    /// The rings that have joined and not left.
    pub members: usize,
    /// Those that cannot clone, and so register and pin for themselves.
    pub self_registering_members: usize,
    /// The pages that are registered with the group.
    pub registered_bytes: usize,
    /// The pages that are deregistered, and that some member has yet to drop.
    pub retired_bytes: usize,
    /// What the group and its members keep pinned. Each pin of a page counts.
    pub pinned_bytes: usize,
}

/// A member's table in the kernel.
pub(super) trait MemberTable {
    /// Makes it a copy of the group's own.
    fn clone_group(&self) -> io::Result<()>;
    fn fill(&self, index: u16, range: Range<usize>) -> io::Result<()>;
    fn empty(&self, index: u16) -> io::Result<()>;
}

/// How a member gets its buffers. It is also an index into the counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Mode {
    Clones,
    RegistersItself,
}

#[derive(Clone, Debug, Default)]
struct Slot {
    /// That of its key while it is registered, and otherwise 0.
    serial: u64,
    range: Range<usize>,
    bytes: usize,
    /// How many members of each mode have it in their tables.
    holders: [usize; 2],
}

/// Invariant: a slot is in `free` exactly when its serial is 0 and it has no holder. `registered`
/// and `retired` are the bytes of the others, with and without a serial.
#[derive(Debug)]
struct State {
    slots: Box<[Slot]>,
    /// Oldest first, so that a stale index most likely names an empty slot.
    free: VecDeque<u16>,
    last_serial: u64,
    registered: u64,
    retired: u64,
    members: [usize; 2],
    /// Replaced whole, so that a copy can be woken with no lock held.
    watchers: Arc<[Arc<Watcher>]>,
}

/// A member that has a waker, as other threads see it.
#[derive(Debug)]
struct Watcher {
    waker: Waker,
    generation: AtomicUsize,
    /// It has not updated since a wait for it ran out.
    is_stuck: AtomicBool,
}

/// A member's own record of its table.
#[derive(Debug)]
pub(super) struct View {
    mode: Mode,
    generation: usize,
    /// The serial in each slot of its table, or 0.
    serials: Box<[u64]>,
    watcher: Option<Arc<Watcher>>,
}

/// Why a range is not in a table, and what the group held then.
#[derive(Debug)]
pub(super) struct Refusal {
    /// `None` if no slot is free.
    pub(super) cause: Option<io::Error>,
    pub(super) bytes: usize,
    pub(super) stats: RingGroupStats,
}

#[derive(Debug)]
pub(super) struct Ledger {
    id: usize,
    clones: bool,
    /// Written under the lock. A member that sees it move takes the lock, so `Relaxed` is enough.
    generation: AtomicUsize,
    state: Mutex<State>,
    /// Held while the next list of watchers is made.
    editing_watchers: Mutex<()>,
}

impl State {
    /// Records that `view` has `serial` at `index`, and says whether that freed the slot.
    fn record(&mut self, view: &mut View, index: usize, serial: u64) -> bool {
        let (slot, old) =
            (&mut self.slots[index], std::mem::replace(&mut view.serials[index], serial));
        slot.holders[view.mode as usize] += usize::from(serial != 0);
        slot.holders[view.mode as usize] -= usize::from(old != 0);
        old != 0 && self.free_if_unheld(index)
    }

    fn free_if_unheld(&mut self, index: usize) -> bool {
        let slot = &self.slots[index];
        let is_free = slot.serial == 0 && slot.holders == [0; 2];
        if is_free {
            self.retired -= slot.bytes as u64;
            self.free.push_back(index as u16);
        }
        is_free
    }

    fn stats(&self, clones: bool) -> RingGroupStats {
        let pinned = self.slots.iter().map(|slot| {
            let is_shared = clones && (slot.serial != 0 || slot.holders[Mode::Clones as usize] > 0);
            let pins = usize::from(is_shared) + slot.holders[Mode::RegistersItself as usize];
            pins as u64 * slot.bytes as u64
        });
        // Overlapping ranges can add up to more than the address space.
        let clamp = |bytes| usize::try_from(bytes).unwrap_or(usize::MAX);
        RingGroupStats {
            clones_buffers: clones,
            members: self.members.iter().sum(),
            self_registering_members: self.members[Mode::RegistersItself as usize],
            registered_bytes: clamp(self.registered),
            retired_bytes: clamp(self.retired),
            pinned_bytes: clamp(pinned.sum()),
        }
    }
}

impl Ledger {
    pub(super) fn new(slots: usize, clones: bool) -> Self {
        static GROUPS: std::sync::atomic::AtomicUsize = std::sync::atomic::AtomicUsize::new(0);
        let state = State {
            slots: vec![Slot::default(); slots].into(),
            free: (0..slots).map(|index| index as u16).collect(),
            last_serial: 0,
            registered: 0,
            retired: 0,
            members: [0; 2],
            watchers: Arc::new([]),
        };
        Self {
            id: GROUPS.fetch_add(1, Relaxed),
            clones,
            generation: AtomicUsize::new(0),
            state: Mutex::new(state),
            editing_watchers: Mutex::new(()),
        }
    }

    pub(super) fn stats(&self) -> RingGroupStats {
        lock(&self.state).stats(self.clones)
    }

    pub(super) fn members(&self) -> usize {
        lock(&self.state).members.iter().sum()
    }

    /// Gives `range` a slot, if `pin` agrees. That gets the slot and the bytes registered so far.
    pub(super) fn register(
        &self,
        range: Range<usize>,
        bytes: usize,
        pin: impl FnOnce(u16, u64) -> io::Result<()>,
    ) -> Result<Key, Refusal> {
        let mut state = lock(&self.state);
        let refusal = |cause| Refusal { cause, bytes, stats: state.stats(self.clones) };
        let index = *state.free.front().ok_or_else(|| refusal(None))?;
        pin(index, state.registered).map_err(|cause| refusal(Some(cause)))?;
        state.free.pop_front();
        state.last_serial += 1;
        state.registered += bytes as u64;
        let serial = state.last_serial;
        state.slots[usize::from(index)] = Slot { serial, range, bytes, holders: [0; 2] };
        Ok(Key { group: self.id, serial, index })
    }

    /// Retires the slot of `key` once `unpin` has emptied it, and wakes the members if any has it.
    pub(super) fn deregister(
        &self,
        key: &Key,
        unpin: impl FnOnce(u16) -> io::Result<()>,
    ) -> io::Result<()> {
        let (mut state, index) = (lock(&self.state), usize::from(key.index));
        unpin(key.index)?;
        let bytes = state.slots[index].bytes as u64;
        state.slots[index].serial = 0;
        state.registered -= bytes;
        state.retired += bytes;
        if !state.free_if_unheld(index) {
            self.generation.fetch_add(1, Relaxed);
            let watchers = state.watchers.clone();
            drop(state);
            watchers.iter().for_each(|watcher| watcher.waker.wake_by_ref());
        }
        Ok(())
    }

    /// Wakes the watchers that are behind, until each has caught up with this moment. It calls
    /// `pause` between rounds. If that says to give up, they are not waited for until they update.
    pub(super) fn wait_for_watchers(&self, mut pause: impl FnMut() -> bool) {
        let (watchers, target) = {
            let state = lock(&self.state);
            (state.watchers.clone(), self.generation.load(Relaxed))
        };
        let behind = |target: usize| {
            let lag = move |it: &Watcher| target.wrapping_sub(it.generation.load(Relaxed));
            watchers.iter().filter(move |it| lag(it).cast_signed() > 0)
        };
        loop {
            // This thread's own ring may be among them, and another thread be waiting for that.
            behind(self.generation.load(Relaxed)).for_each(|it| it.waker.wake_by_ref());
            if behind(target).all(|it| it.is_stuck.load(Relaxed)) {
                return;
            }
            if !pause() {
                let _state = lock(&self.state);
                return behind(target).for_each(|it| it.is_stuck.store(true, Relaxed));
            }
        }
    }

    /// Adds a member whose table is empty.
    pub(super) fn join(&self, mode: Mode, slots: usize) -> View {
        let serials = vec![0; slots].into();
        let mut state = lock(&self.state);
        state.members[mode as usize] += 1;
        View { mode, generation: self.generation.load(Relaxed), serials, watcher: None }
    }

    /// Forgets a member, and says whether that freed a slot.
    pub(super) fn leave(&self, view: &mut View) -> bool {
        self.set_waker(view, None);
        let mut state = lock(&self.state);
        state.members[view.mode as usize] -= 1;
        (0..view.serials.len()).fold(false, |any, index| any | state.record(view, index, 0))
    }

    /// Sets what is woken when the member falls behind, which is at once if it is so already.
    pub(super) fn set_waker(&self, view: &mut View, waker: Option<Waker>) {
        let generation = AtomicUsize::new(view.generation);
        let new =
            waker.map(|waker| Watcher { waker, generation, is_stuck: AtomicBool::new(false) });
        let old = std::mem::replace(&mut view.watcher, new.map(Arc::new));
        if let Some(old) = &old {
            old.is_stuck.store(true, Relaxed);
        }
        let editing = lock(&self.editing_watchers);
        let before = lock(&self.state).watchers.clone();
        let is_kept = |it: &&Arc<Watcher>| old.as_ref().is_none_or(|old| !Arc::ptr_eq(old, it));
        let after = before.iter().filter(is_kept).chain(&view.watcher).cloned().collect();
        lock(&self.state).watchers = after;
        drop(editing);
        if let Some(watcher) = view.watcher.as_ref().filter(|_| self.is_behind(view)) {
            watcher.waker.wake_by_ref();
        }
    }

    #[inline]
    pub(super) fn is_behind(&self, view: &View) -> bool {
        self.generation.load(Relaxed) != view.generation
    }

    pub(super) fn has_retired_any(&self) -> bool {
        self.generation.load(Relaxed) != 0
    }

    /// The index of `key`, if the member is up to date and has it. It takes no lock.
    #[inline]
    pub(super) fn held(&self, view: &View, key: &Key) -> Option<u16> {
        let has_it = self.owns(key) && view.serials[usize::from(key.index)] == key.serial;
        (has_it && !self.is_behind(view)).then_some(key.index)
    }

    #[inline]
    pub(super) fn owns(&self, key: &Key) -> bool {
        key.group == self.id
    }

    /// Drops the retired slots from a member's table, and gives it `wanted`, a key of this group.
    /// The index is `None` if that is deregistered. Sets `has_freed` if a slot became free.
    pub(super) fn update(
        &self,
        view: &mut View,
        table: &impl MemberTable,
        wanted: Option<&Key>,
        has_freed: &mut bool,
    ) -> Result<Option<u16>, Refusal> {
        let mut state = lock(&self.state);
        let refusal = |state: &State, bytes, cause| Refusal {
            cause: Some(cause),
            bytes,
            stats: state.stats(self.clones),
        };
        if view.mode == Mode::Clones {
            table.clone_group().map_err(|cause| refusal(&state, 0, cause))?;
        }
        for index in 0..view.serials.len() {
            let (held, serial) = (view.serials[index], state.slots[index].serial);
            if held != serial && (view.mode == Mode::Clones || held != 0) {
                if view.mode == Mode::RegistersItself {
                    table.empty(index as u16).map_err(|cause| refusal(&state, 0, cause))?;
                }
                *has_freed |= state.record(view, index, serial);
            }
        }
        view.generation = self.generation.load(Relaxed);
        if let Some(watcher) = &view.watcher {
            watcher.generation.store(view.generation, Relaxed);
            watcher.is_stuck.store(false, Relaxed);
        }
        let is_live = |key: &&Key| state.slots[usize::from(key.index)].serial == key.serial;
        let Some(key) = wanted.filter(is_live) else { return Ok(None) };
        let index = usize::from(key.index);
        if view.serials[index] == 0 {
            let Slot { range, bytes, .. } = state.slots[index].clone();
            table.fill(key.index, range).map_err(|cause| refusal(&state, bytes, cause))?;
            state.record(view, index, key.serial);
        }
        Ok(Some(key.index))
    }
}
