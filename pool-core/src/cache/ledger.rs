//! Every change of an entry's status, made under one lock. Nothing here calls a backend.

use core::mem;
use core::ptr::NonNull;

use super::entry::{Entry, EntryRef, HOLDER, KEEP, LIVE, List, Status, Tree};
use super::inbox::Inbox;
use super::ordered::{ByAddress, ByAge, Ordered, Overlaps};
use super::plan::Rules;
use super::seats::Seats;
use super::store::Store;
use super::{CacheStats, Policy};
use crate::lifecycle::Phase;
use crate::range_index::IndexWriter;
use crate::registrar::Progress;
use crate::sync::atomic::AtomicUsize;
use crate::sync::atomic::Ordering::{Relaxed, Release};
use crate::{Error, Segment};

/// What hits use without the lock.
pub(super) struct Front {
    pub tree: Tree,
    inbox: NonNull<Inbox>,
    /// The clock at the last miss. An entry is stamped only at its first hit since then, so that
    /// hits alone write nothing shared.
    epoch: AtomicUsize,
    clock: AtomicUsize,
    pub seats: Seats,
}

// SAFETY: an inbox is made of atomics.
unsafe impl Send for Front {}
// SAFETY: as above.
unsafe impl Sync for Front {}

impl Front {
    /// # Safety
    ///
    /// The inbox outlives every use of the front.
    pub(super) unsafe fn new(tree: Tree, inbox: NonNull<Inbox>) -> Self {
        let [epoch, clock] = [0; 2].map(AtomicUsize::new);
        Self { tree, inbox, epoch, clock, seats: Seats::new() }
    }

    #[inline]
    pub(super) fn inbox(&self) -> &Inbox {
        // SAFETY: the promise made to `new`.
        unsafe { self.inbox.as_ref() }
    }

    #[inline]
    pub(super) fn is_stamped(&self, entry: &Entry) -> bool {
        entry.stamp.load(Relaxed).wrapping_sub(self.epoch.load(Relaxed)) as isize >= 0
    }

    #[cold]
    pub(super) fn stamp(&self, entry: &Entry) {
        entry.stamp.store(self.clock.fetch_add(1, Relaxed), Relaxed);
    }
}

#[derive(Clone, Copy, Default)]
pub(super) struct Usage {
    pub count: usize,
    pub bytes: usize,
}

impl Usage {
    fn add(&mut self, entry: EntryRef) {
        (self.count, self.bytes) = (self.count + 1, self.bytes + entry.len());
    }

    fn remove(&mut self, entry: EntryRef) {
        (self.count, self.bytes) = (self.count - 1, self.bytes - entry.len());
    }
}

pub(super) struct Ledger {
    pub rules: Rules,
    pub phase: Phase,
    pub monitor_error: Option<Error>,
    pub stats: CacheStats,
    /// Every entry that is not free.
    pub index: Ordered<ByAddress>,
    /// The live entries that may be evicted once they are idle.
    ages: Ordered<ByAge>,
    /// The front's clock, in enough bits not to wrap.
    now: u64,
    /// Everything in the index but what has ended.
    pub pinned: Usage,
    pub dying: Usage,
    /// Dying entries that no thread has taken yet.
    pub doomed: List,
    pub failed: List,
    /// Counts deregistrations, so that a thread can tell that room was made.
    pub departures: usize,
    pub store: Store,
    writer: IndexWriter,
}

impl Ledger {
    pub(super) fn new(rules: Rules, writer: IndexWriter, store: Store) -> Self {
        Self {
            rules,
            phase: Phase::Running,
            monitor_error: None,
            stats: CacheStats::default(),
            index: Ordered::new(),
            ages: Ordered::new(),
            now: 0,
            pinned: Usage::default(),
            dying: Usage::default(),
            doomed: List::default(),
            failed: List::default(),
            departures: 0,
            store,
            writer,
        }
    }

    /// Makes an entry for a registration that the caller is about to try, and holds it.
    pub(super) fn open(
        &mut self,
        front: &Front,
        segment: &Segment,
        flags: usize,
        is_cached: bool,
    ) -> Result<EntryRef, Error> {
        front.tree.reserve(&mut self.writer, 1)?;
        let entry = self.store.take()?;
        entry.describe(segment);
        entry.progress.set(Progress::default());
        entry.persistent.set(false);
        entry.state.store(flags | HOLDER, Relaxed);
        entry.status.set(if is_cached { Status::Registering } else { Status::RegisteringOnce });
        if is_cached {
            front.inbox().widen(entry.start(), entry.end());
            front.tree.insert(&mut self.writer, entry)?;
        }
        self.index.insert(entry);
        self.pinned.add(entry);
        Ok(entry)
    }

    fn leave_tree(&mut self, front: &Front, entry: EntryRef, status: Status) {
        if matches!(entry.status.replace(status), Status::Registering | Status::Live) {
            front.tree.remove(&mut self.writer, entry);
        }
    }

    /// The registration failed. With `is_left`, a part of it stands for good.
    pub(super) fn abandon(&mut self, front: &Front, entry: EntryRef, is_left: bool) {
        entry.state.store(0, Relaxed);
        self.leave_tree(front, entry, Status::Stuck);
        if is_left {
            self.stats.withheld_bytes += entry.len();
        } else {
            self.recycle(entry);
        }
    }

    /// The registration succeeded, so hits may come, and it replaces the entries that it covers.
    pub(super) fn publish(&mut self, front: &Front, entry: EntryRef) {
        self.stats.misses += 1;
        if entry.status.get() == Status::RegisteringOnce {
            return entry.status.set(Status::Retired);
        }
        entry.persistent.set(self.rules.policy == Policy::Persistent);
        let mut overlaps = Overlaps::new(entry.start(), entry.end());
        while let Some(old) = overlaps.next(&self.index) {
            if old.status.get() == Status::Live
                && entry.covers(old.start(), old.len())
                && entry.access().contains(old.access())
                && entry.allocation_id() == old.allocation_id()
                && entry.persistent.get() >= old.persistent.get()
            {
                self.stats.merges += 1;
                self.withdraw(front, old);
            }
        }
        entry.status.set(Status::Live);
        front.stamp(&entry);
        front.epoch.store(front.clock.load(Relaxed), Relaxed);
        if self.rules.policy == Policy::LeavePinned {
            self.enqueue(front, entry);
        }
        let keep = if self.rules.policy == Policy::DeregisterOnRelease { 0 } else { KEEP };
        // Release: a hit that sees this sees the range and the key.
        entry.state.fetch_or(LIVE | keep, Release);
    }

    /// Exempts a held entry from eviction, unless it serves one use only.
    pub(super) fn persist(&mut self, entry: EntryRef) {
        if entry.status.get() == Status::Live {
            self.ages.remove(entry);
            entry.persistent.set(true);
            entry.state.fetch_or(KEEP, Relaxed);
        }
    }

    /// A value of the front's clock, which is near its present one, in 64 bits.
    fn widen(&mut self, front: &Front, time: usize) -> u64 {
        let near = |now: u64, time: usize| {
            now.saturating_add_signed(time.wrapping_sub(now as usize) as isize as i64)
        };
        self.now = near(self.now, front.clock.load(Relaxed));
        near(self.now, time)
    }

    fn enqueue(&mut self, front: &Front, entry: EntryRef) {
        entry.queued.set(self.widen(front, entry.stamp.load(Relaxed)));
        self.ages.insert(entry);
    }

    /// Ends a live entry's service. It is deregistered once its holders are gone.
    pub(super) fn withdraw(&mut self, front: &Front, entry: EntryRef) {
        entry.close();
        front.seats.count_holders(entry);
        self.retire(front, entry);
    }

    /// Withdraws a live entry only if no one holds it.
    pub(super) fn withdraw_idle(&mut self, front: &Front, entry: EntryRef) -> bool {
        let is_idle = self.close_idle(front, entry);
        if is_idle {
            self.retire(front, entry);
        }
        is_idle
    }

    fn close_idle(&mut self, front: &Front, entry: EntryRef) -> bool {
        if entry.holders() != 0 {
            return false;
        }
        entry.close();
        front.seats.count_holders(entry);
        let is_idle = entry.holders() == 0;
        if !is_idle {
            entry.state.fetch_or(LIVE, Release);
        }
        is_idle
    }

    fn retire(&mut self, front: &Front, entry: EntryRef) {
        self.ages.remove(entry);
        self.leave_tree(front, entry, Status::Retired);
        self.settle(front, entry);
    }

    /// Dooms an entry that was waiting to be idle, if it is. Any entry may be offered.
    pub(super) fn settle(&mut self, front: &Front, entry: EntryRef) {
        match entry.status.get() {
            Status::Retired if entry.holders() == 0 => self.doom(entry),
            Status::Live if !entry.has(KEEP) => drop(self.withdraw_idle(front, entry)),
            _ => {}
        }
    }

    fn doom(&mut self, entry: EntryRef) {
        entry.status.set(Status::Dying);
        self.dying.add(entry);
        self.doomed.push(entry);
    }

    /// Dooms the least recently used idle entry, if there is one.
    pub(super) fn evict_oldest(&mut self, front: &Front) -> bool {
        // Entries that turn out to be in use go behind this, so each is looked at once.
        let began = self.widen(front, front.clock.load(Relaxed));
        while let Some(entry) = self.ages.ceiling((0, 0)).filter(|e| e.queued.get() < began) {
            if entry.queued.get() as usize == entry.stamp.load(Relaxed) {
                if self.withdraw_idle(front, entry) {
                    self.stats.evictions += 1;
                    return true;
                }
                front.stamp(&entry);
            }
            self.ages.remove(entry);
            self.enqueue(front, entry);
        }
        // Racing hits may have stamped every idle entry since it began.
        let mut from = (began, 0);
        while let Some(entry) = self.ages.ceiling(from) {
            from = (entry.queued.get(), entry.id() + 1);
            if self.withdraw_idle(front, entry) {
                self.stats.evictions += 1;
                return true;
            }
        }
        false
    }

    /// Dooms again the entries whose deregistration failed, and says whether there were any.
    pub(super) fn retry_failed(&mut self) -> bool {
        let mut failed = mem::take(&mut self.failed);
        let any = !failed.is_empty();
        while let Some(entry) = failed.pop() {
            self.stats.withheld_bytes -= entry.len();
            self.doom(entry);
        }
        any
    }

    /// Records how a dying entry's deregistration went.
    pub(super) fn bury(&mut self, entry: EntryRef, is_gone: bool) {
        self.dying.remove(entry);
        if is_gone {
            self.departures = self.departures.wrapping_add(1);
            self.recycle(entry);
        } else {
            entry.status.set(Status::Failed);
            self.stats.failed_deregistrations += 1;
            self.stats.withheld_bytes += entry.len();
            self.failed.push(entry);
        }
    }

    /// Records that a retired entry was deregistered under its holders.
    pub(super) fn end(&mut self, entry: EntryRef) {
        entry.status.set(Status::Ended);
        self.pinned.remove(entry);
    }

    fn recycle(&mut self, entry: EntryRef) {
        self.index.remove(entry);
        self.pinned.remove(entry);
        entry.status.set(Status::Free);
        self.store.free.push(entry);
    }

    /// Stops serving an entry whose memory went away.
    pub(super) fn invalidate(&mut self, front: &Front, entry: EntryRef) {
        match entry.status.get() {
            Status::Live => self.withdraw(front, entry),
            Status::Registering => self.leave_tree(front, entry, Status::RegisteringOnce),
            _ => return,
        }
        self.stats.invalidations += 1;
    }

    pub(super) fn read_inbox(&mut self, front: &Front) {
        let overflowed = front.inbox().read(|start, end| {
            let mut overlaps = Overlaps::new(start, end);
            while let Some(entry) = overlaps.next(&self.index) {
                self.invalidate(front, entry);
            }
        });
        self.stats.overflows += u64::from(overflowed);
    }

    /// Calls `act` on each live entry of a walk.
    pub(super) fn each_live(
        &mut self,
        mut walk: Overlaps,
        mut act: impl FnMut(&mut Self, EntryRef),
    ) {
        while let Some(entry) = walk.next(&self.index) {
            if entry.status.get() == Status::Live {
                act(self, entry);
            }
        }
    }
}
