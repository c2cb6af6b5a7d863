//! Every change of an entry's status. It runs under the cache's lock, and never allocates or calls
//! a backend.

#[cfg(any(test, fuzzing, loom, all(feature = "testing", debug_assertions)))]
mod check;

use core::mem;

use super::ages::Ages;
use super::device;
use super::entry::{BY_ADDRESS, ByAddress, Chunk, EntryRef, HEAP, KEEP, LIVE, List};
use super::entry::{Overlaps, Status, Store};
use super::options::Policy;
use super::read_side::ReadSide;
use super::stats::CacheStats;
use crate::ordered::Ordered;
use crate::range_index::{IndexWriter, Need, Supply};
use crate::{MemoryKind, Segment};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Usage {
    pub count: usize,
    pub bytes: usize,
    /// Those of `bytes` that are device memory.
    pub device_bytes: usize,
}

fn device_bytes(entry: EntryRef) -> usize {
    if entry.segment().kind() == MemoryKind::Device { entry.len() } else { 0 }
}

impl Usage {
    fn add(&mut self, entry: EntryRef) {
        (self.count, self.bytes) = (self.count + 1, self.bytes + entry.len());
        self.device_bytes += device_bytes(entry);
    }

    fn remove(&mut self, entry: EntryRef) {
        (self.count, self.bytes) = (self.count - 1, self.bytes - entry.len());
        self.device_bytes -= device_bytes(entry);
    }
}

/// What the table must be given before it can open an entry.
pub(super) enum Shortfall {
    /// A chunk of this many entries.
    Entries(usize),
    /// A table for the range index.
    Slots(Need),
}

/// Invariants, which `check` tests:
///
/// - An entry is in `store` if it is free, and in `entries` if it is not.
/// - It is in the range index exactly while it is `Registering` or `Live`.
/// - Only a `Live` entry is open to hits, and one that pins by address only if it is persistent.
/// - `ages` has the `Live` entries that are kept and not persistent.
/// - `queue` has `Deregistering` entries that no thread has taken, and `failed` the `Failed` ones.
/// - `pinned` counts all of `entries` but what has `Ended`, and `leaving` the `Deregistering` ones.
/// - The withheld bytes are those of the `Failed` and `Stuck` entries.
pub(super) struct Table {
    entries: Ordered<ByAddress>,
    ages: Ages,
    queue: List,
    failed: List,
    pinned: Usage,
    leaving: Usage,
    /// Counts deregistrations, so that a thread can tell that room was made.
    deregistered: usize,
    stats: CacheStats,
    store: Store,
    writer: IndexWriter,
}

impl Table {
    pub(super) fn new(writer: IndexWriter) -> Self {
        let (queue, failed, pinned, leaving, deregistered, stats, store) = Default::default();
        let (entries, ages) = (Ordered::new(), Ages::new());
        Self { entries, ages, queue, failed, pinned, leaving, deregistered, stats, store, writer }
    }

    /// The next entry of a walk, whatever its status.
    pub(super) fn next(&self, walk: &mut Overlaps) -> Option<EntryRef> {
        walk.next(&self.entries)
    }

    pub(super) fn walk(&self, mut walk: Overlaps) -> impl Iterator<Item = EntryRef> {
        core::iter::from_fn(move || self.next(&mut walk))
    }

    pub(super) fn pinned(&self) -> Usage {
        self.pinned
    }

    pub(super) fn leaving(&self) -> Usage {
        self.leaving
    }

    pub(super) fn deregistered(&self) -> usize {
        self.deregistered
    }

    pub(super) fn misses(&self) -> u64 {
        self.stats.misses
    }

    pub(super) fn has_queued(&self) -> bool {
        !self.queue.is_empty()
    }

    /// The counters that it knows.
    pub(super) fn stats(&self) -> CacheStats {
        let (regions, pinned_bytes) = (self.pinned.count, self.pinned.bytes);
        CacheStats { regions, pinned_bytes, side_table_bytes: self.store.bytes(), ..self.stats }
    }

    pub(super) fn count_uncached(&mut self, is_over_budget: bool) {
        self.stats.uncached += 1;
        self.stats.over_watch_budget += u64::from(is_over_budget);
    }

    pub(super) fn shortfall(&self, read: &ReadSide, is_cached: bool) -> Option<Shortfall> {
        if self.store.free().is_empty() {
            return Some(Shortfall::Entries(self.store.next_chunk()));
        }
        read.index.shortfall(&self.writer, 1).filter(|_| is_cached).map(Shortfall::Slots)
    }

    pub(super) fn add_entries(&mut self, chunk: Chunk) {
        self.store.add(chunk);
    }

    /// Returns the slots if another thread has brought some meanwhile.
    pub(super) fn add_slots(&mut self, read: &ReadSide, slots: Supply) -> Option<Supply> {
        read.index.grow(&mut self.writer, slots)
    }

    /// Makes an entry for a registration that the caller is about to try, and holds it.
    pub(super) fn open(
        &mut self,
        read: &ReadSide,
        segment: &Segment,
        flags: usize,
        is_cached: bool,
    ) -> Result<EntryRef, Shortfall> {
        self.shortfall(read, is_cached).map_or(Ok(()), Err)?;
        let entry = self.store.take().ok_or(Shortfall::Entries(1))?;
        entry.describe(segment);
        entry.persistent.set(false);
        entry.state.start(flags);
        entry.status.set(if is_cached { Status::Registering } else { Status::RegisteringOnce });
        if is_cached {
            read.listeners_of(entry).for_each(|it| it.widen(entry.start(), entry.end()));
            read.index.insert_reserved(&mut self.writer, entry);
        }
        self.entries.insert(entry);
        self.pinned.add(entry);
        Ok(entry)
    }

    fn leave_index(&mut self, read: &ReadSide, entry: EntryRef, status: Status) {
        if matches!(entry.status.replace(status), Status::Registering | Status::Live) {
            read.index.remove(&mut self.writer, entry);
        }
    }

    /// The registration failed. With `is_left`, a part of it stands for good.
    pub(super) fn abandon(&mut self, read: &ReadSide, entry: EntryRef, is_left: bool) {
        entry.state.clear();
        self.leave_index(read, entry, Status::Stuck);
        if is_left {
            self.stats.withheld_bytes += entry.len();
        } else {
            self.recycle(entry);
        }
    }

    /// The registration succeeded, so hits may come, and it replaces the entries that it covers.
    pub(super) fn publish(
        &mut self,
        read: &ReadSide,
        entry: EntryRef,
        policy: Policy,
        by_address: bool,
    ) {
        self.stats.misses += 1;
        if by_address {
            read.listeners_of(entry).for_each(|it| it.note_pin_by_address());
            entry.state.set(BY_ADDRESS);
        }
        if entry.status.get() == Status::RegisteringOnce {
            return entry.status.set(Status::Retired);
        }
        entry.persistent.set(policy == Policy::Persistent);
        self.each_live(Overlaps::new(entry.start(), entry.end()), |table, old| {
            if entry.covers(old.start(), old.len())
                && entry.state.access().contains(old.state.access())
                && device::is_unchanged(&old.segment(), &entry.segment())
                && entry.persistent.get() >= old.persistent.get()
                && entry.state.has(HEAP) >= old.state.has(HEAP)
            {
                table.stats.merges += 1;
                table.withdraw(read, old);
            }
        });
        entry.status.set(Status::Live);
        read.clock.note_miss(entry);
        entry.state.set(match policy {
            Policy::Persistent => LIVE | KEEP,
            // An invalidation cannot call the registrar, and the cache's next call comes too late.
            _ if by_address => 0,
            Policy::DeregisterOnRelease => LIVE,
            Policy::LeavePinned => {
                self.ages.insert(&read.clock, entry);
                LIVE | KEEP
            }
        });
    }

    /// Exempts a live entry, which the caller holds, from eviction.
    pub(super) fn persist(&mut self, entry: EntryRef) {
        self.ages.remove(entry);
        entry.persistent.set(true);
        entry.state.set(LIVE | KEEP);
    }

    /// Calls `act` on each live entry of a walk.
    pub(super) fn each_live(
        &mut self,
        mut walk: Overlaps,
        mut act: impl FnMut(&mut Self, EntryRef),
    ) {
        while let Some(entry) = self.next(&mut walk) {
            if entry.status.get() == Status::Live {
                act(self, entry);
            }
        }
    }

    /// Ends a live entry's service. It is deregistered once its holders are gone.
    pub(super) fn withdraw(&mut self, read: &ReadSide, entry: EntryRef) {
        read.hazards.close(entry);
        self.retire(read, entry);
    }

    /// Withdraws a live entry only if no one holds it.
    pub(super) fn withdraw_idle(&mut self, read: &ReadSide, entry: EntryRef) -> bool {
        let is_idle = read.hazards.close_idle(entry);
        if is_idle {
            self.retire(read, entry);
        }
        is_idle
    }

    /// The same, for an entry whose range a new one takes over.
    pub(super) fn replace_idle(&mut self, read: &ReadSide, entry: EntryRef) -> bool {
        let is_idle = self.withdraw_idle(read, entry);
        self.stats.merges += u64::from(is_idle);
        is_idle
    }

    /// Withdraws the least recently used idle entry, if there is one.
    pub(super) fn evict_oldest(&mut self, read: &ReadSide) -> bool {
        let oldest = self.ages.find_oldest(&read.clock, |entry| read.hazards.close_idle(entry));
        let Some(entry) = oldest else { return false };
        self.stats.evictions += 1;
        self.retire(read, entry);
        true
    }

    /// Stops serving an entry whose memory went away.
    pub(super) fn invalidate(&mut self, read: &ReadSide, entry: EntryRef) {
        match entry.status.get() {
            Status::Live => self.withdraw(read, entry),
            Status::Registering => self.leave_index(read, entry, Status::RegisteringOnce),
            _ => return,
        }
        self.stats.invalidations += 1;
    }

    pub(super) fn read_inbox(&mut self, read: &ReadSide) {
        let overflowed = read.subscription.inbox().read(|start, end| {
            let mut walk = Overlaps::new(start, end);
            while let Some(entry) = self.next(&mut walk) {
                self.invalidate(read, entry);
            }
        });
        self.stats.overflows += u64::from(overflowed);
    }

    fn retire(&mut self, read: &ReadSide, entry: EntryRef) {
        self.ages.remove(entry);
        self.leave_index(read, entry, Status::Retired);
        self.queue_if_unused(read, entry);
    }

    /// Queues the deregistration of an entry that is idle and not to be kept. Any entry may be offered.
    pub(super) fn queue_if_unused(&mut self, read: &ReadSide, entry: EntryRef) {
        match entry.status.get() {
            Status::Retired if entry.state.holders() == 0 => {
                self.start_deregister(entry);
                self.queue.push(entry);
            }
            Status::Live if !entry.state.has(KEEP) => drop(self.withdraw_idle(read, entry)),
            _ => {}
        }
    }

    /// Queues again the entries whose deregistration failed, and says whether there were any. Those
    /// that are held, as after a failed termination, are retired with `also_held`, or else stay.
    pub(super) fn retry_failed(&mut self, read: &ReadSide, also_held: bool) -> bool {
        let (mut failed, mut any) = (mem::take(&mut self.failed), false);
        while let Some(entry) = failed.pop() {
            if also_held || entry.state.holders() == 0 {
                any = true;
                self.stats.withheld_bytes -= entry.len();
                entry.status.set(Status::Retired);
                self.queue_if_unused(read, entry);
            } else {
                self.failed.push(entry);
            }
        }
        any
    }

    /// Gives the caller an entry to deregister, for [`finish_deregister`](Self::finish_deregister).
    pub(super) fn take_queued(&mut self) -> Option<EntryRef> {
        self.queue.pop()
    }

    /// Gives the caller a retired entry to deregister, so that its last release will not.
    pub(super) fn start_deregister(&mut self, entry: EntryRef) {
        entry.status.set(Status::Deregistering);
        self.leaving.add(entry);
    }

    /// Records how a deregistration went: the entry is now `Free`, `Ended` or `Failed`.
    pub(super) fn finish_deregister(&mut self, entry: EntryRef, status: Status) {
        self.leaving.remove(entry);
        entry.status.set(status);
        match status {
            Status::Free => {
                self.deregistered = self.deregistered.wrapping_add(1);
                self.recycle(entry);
            }
            Status::Ended => self.pinned.remove(entry),
            _ => {
                self.stats.failed_deregistrations += 1;
                self.stats.withheld_bytes += entry.len();
                self.failed.push(entry);
            }
        }
    }

    fn recycle(&mut self, entry: EntryRef) {
        self.entries.remove(entry);
        self.pinned.remove(entry);
        entry.status.set(Status::Free);
        self.store.give_back(entry);
    }
}
