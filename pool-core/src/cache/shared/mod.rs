//! What the threads of a cache share. Only this module takes the lock and calls the backends, and it
//! never does both at once.
//!
//! This file has hits, releases and deregistrations. Every backend call that leaves an entry half
//! way goes through `call_backend`, so that a panic strands no other thread.

mod miss;
mod phases;
mod room;
mod upkeep;

use super::device::FindAllocation;
use super::entry::{BY_ADDRESS, EntryRef, HEAP, Keys, Overlaps, Status, rights};
use super::monitor::{ForkGuard, Watcher};
use super::options::{Options, Rules};
use super::read_side::{Hold, ReadSide};
use super::reentry::{Call, Reentry};
use super::request::Request;
use super::span::Span;
use super::table::Table;
use crate::allowance::Membership;
use crate::lifecycle::Phase;
use crate::range_index::IndexWriter;
use crate::sync::atomic::Ordering::Relaxed;
use crate::sync::atomic::{AtomicBool, AtomicUsize};
use crate::sync::{Mutex, MutexGuard};
use crate::tables::TableBox;
use crate::unwind::guarded;
use crate::{Access, Error, ErrorKind, SideTables};

/// The caller's code, which may fail, panic or call back.
pub(super) struct Backends {
    pub watcher: Watcher,
    pub keys: Keys,
    pub find_allocation: Option<TableBox<FindAllocation>>,
    pub tables: SideTables,
}

/// Copies of what changes only at a checkpoint, for readers with no lock.
struct Published {
    is_running: AtomicBool,
    shortest_piece: AtomicUsize,
    generation: AtomicUsize,
}

/// The cache's place among the users of its device.
#[derive(Default)]
struct Neighbours {
    membership: Membership,
    /// Whether it is listed, with limits that are not known to be out of date.
    is_listed: core::sync::atomic::AtomicBool,
}

struct Locked {
    table: Table,
    rules: Rules,
    phase: Phase,
    monitor_error: Option<Error>,
    /// Where the search for freed device memory goes on.
    patrol: Overlaps,
}

type Lock<'a> = MutexGuard<'a, Locked>;

/// What hits read comes first, and what misses write comes last. The read side is dropped before
/// the entries are.
#[repr(C)]
pub(super) struct SharedCache {
    fork: ForkGuard,
    /// Whether a hit has no monitor or driver to ask first.
    is_direct: bool,
    /// [`HEAP`] if it keeps heap blocks in entries of their own, or else 0.
    heap_flag: usize,
    published: Published,
    read: ReadSide,
    backends: Backends,
    options: Options,
    reentry: Reentry,
    neighbours: Neighbours,
    locked: Mutex<Locked>,
}

impl SharedCache {
    pub(super) fn new(
        (read, writer): (ReadSide, IndexWriter),
        backends: Backends,
        options: Options,
        fork: ForkGuard,
    ) -> Result<Self, Error> {
        let rules = Rules::new(&options, backends.keys.limits())?;
        let (table, phase) = (Table::new(writer), Phase::Running);
        Ok(Self {
            fork,
            is_direct: backends.find_allocation.is_none() && backends.watcher.trusts_caller(),
            // Entries of the two kinds may have to overlap.
            heap_flag: if read.heap.is_some() && rules.overlap { HEAP } else { 0 },
            published: Published {
                is_running: AtomicBool::new(true),
                shortest_piece: AtomicUsize::new(rules.shortest_piece()),
                generation: AtomicUsize::new(0),
            },
            read,
            backends,
            options,
            reentry: Reentry::default(),
            neighbours: Neighbours::default(),
            locked: Mutex::new(Locked {
                table,
                rules,
                phase,
                monitor_error: None,
                patrol: Overlaps::all(),
            }),
        })
    }

    #[inline]
    pub(super) fn read(&self) -> &ReadSide {
        &self.read
    }

    pub(super) fn tables(&self) -> SideTables {
        self.backends.tables
    }

    pub(super) fn registrar_name(&self) -> &'static str {
        self.backends.keys.name()
    }

    pub(super) fn generation(&self) -> u64 {
        self.published.generation.load(Relaxed) as u64
    }

    /// In a forked child the lock may be held by a thread that is not there.
    #[inline]
    pub(super) fn is_forked(&self) -> bool {
        self.fork.is_forked()
    }

    #[inline]
    pub(super) fn refuse_if_forked(&self) -> Result<(), Error> {
        if !self.is_forked() {
            return Ok(());
        }
        Err(Error::new(ErrorKind::WrongThread, "the cache belongs to the parent of this process")
            .with_cure("build a new cache after a fork"))
    }

    /// Starts an operation that may call a backend, unless this thread is inside one already.
    #[inline]
    pub(super) fn enter(&self) -> Result<Call<'_>, Error> {
        self.reentry.enter()
    }

    /// The common hit, small enough to inline. `None` says nothing: [`hit`](Self::hit) may succeed.
    #[inline(always)]
    pub(super) fn quick_hit(&self, span: Span<'_>, access: Access) -> Option<Hold<'_>> {
        if self.is_forked() {
            return None;
        }
        let (addr, heap) = (span.ptr.addr(), if span.is_in_block() { self.heap_flag } else { 0 });
        if !self.is_direct && heap == 0 {
            core::hint::cold_path();
            let entry = self.find_indirect(addr)?;
            if entry.state.has(HEAP) {
                return self.hit_on_heap(addr, span.len, access);
            }
            // The system call is made from here, so that few frames have to be returned through.
            if !self.backends.watcher.catch_up() {
                return None;
            }
        }
        self.hit_unless_news((addr, span.len, rights(access) | heap))
    }

    #[inline(always)]
    fn hit_unless_news(&self, wanted: (usize, usize, usize)) -> Option<Hold<'_>> {
        if self.read.subscription.inbox().has_news() {
            return None;
        }
        self.read.quick_hit(wanted, |hold| self.back_out(hold))
    }

    /// A heap entry serves any range inside it, whatever its type says.
    #[inline(never)]
    fn hit_on_heap(&self, addr: usize, len: usize, access: Access) -> Option<Hold<'_>> {
        self.hit_unless_news((addr, len, rights(access) | HEAP))
    }

    /// An entry that may be hit with no one to ask but the monitor.
    #[inline(never)]
    fn find_indirect(&self, addr: usize) -> Option<EntryRef> {
        self.backends.find_allocation.is_none().then(|| self.read.index.find(addr, Some))?
    }

    /// The common hit for one range of a batch, which the caller counts. `is_caught_up` says that
    /// the monitor has been asked since the batch's ranges were borrowed.
    #[inline(always)]
    pub(super) fn batch_hit(
        &self,
        span: Span<'_>,
        access: Access,
        is_caught_up: &mut bool,
    ) -> Option<Hold<'_>> {
        let addr = span.ptr.addr();
        let entry = self.read.index.guess(addr).filter(|entry| entry.covers(addr, span.len));
        let entry = entry.or_else(|| self.find_indirect(addr))?;
        let is_heap = entry.state.has(HEAP) || span.is_in_block() && self.heap_flag != 0;
        let may_hit = !self.is_forked()
            && (is_heap || self.backends.find_allocation.is_none() && self.catch_up(is_caught_up))
            && !self.read.subscription.inbox().has_news();
        let flags = rights(access) | if is_heap { HEAP } else { 0 };
        let back_out = |hold: Hold<'_>| self.back_out(hold);
        may_hit.then(|| self.read.hold_counted(entry, (addr, span.len, flags), back_out))?
    }

    #[inline(always)]
    fn catch_up(&self, is_caught_up: &mut bool) -> bool {
        *is_caught_up = *is_caught_up || self.backends.watcher.catch_up();
        *is_caught_up
    }

    /// Any hit that needs no lock.
    #[inline]
    fn hit(&self, request: &Request) -> Option<Hold<'_>> {
        if self.read.subscription.inbox().has_news() {
            self.tidy_quietly(None);
        }
        let shortest_piece = self.published.shortest_piece.load(Relaxed);
        self.read.hit(request, shortest_piece, |hold| self.back_out(hold))
    }

    #[cold]
    fn back_out(&self, hold: Hold<'_>) {
        self.release_quietly(hold);
    }

    /// Ends a hold. A failure to deregister stays in the stats, and `flush` reports it.
    #[inline(always)]
    pub(super) fn release_quietly(&self, hold: Hold<'_>) {
        if hold.release() || self.read.subscription.inbox().has_news() {
            self.tidy_quietly(Some(hold.entry()));
        }
    }

    pub(super) fn release(&self, hold: Hold<'_>) -> Result<(), Error> {
        let is_due = hold.release() || self.read.subscription.inbox().has_news();
        if is_due { self.tidy(Some(hold.entry())) } else { Ok(()) }
    }

    /// Ends a hold, and undoes the registration unless someone else holds it.
    pub(super) fn take_back(&self, hold: Hold<'_>) {
        let (mut lock, entry) = (self.lock(), hold.entry());
        hold.release();
        if entry.status.get() == Status::Live {
            lock.table.withdraw_idle(&self.read, entry);
        }
        let _ = self.tidy_locked(lock, Some(entry));
    }

    fn release_locked(&self, table: &mut Table, hold: Hold<'_>) {
        hold.release();
        table.queue_if_unused(&self.read, hold.entry());
    }

    #[cold]
    fn tidy_quietly(&self, released: Option<EntryRef>) {
        let _ = self.tidy(released);
    }

    /// Takes in invalidations, and deregisters what they or a release have left unused.
    fn tidy(&self, released: Option<EntryRef>) -> Result<(), Error> {
        if self.is_forked() { Ok(()) } else { self.tidy_locked(self.lock(), released) }
    }

    fn tidy_locked(&self, mut lock: Lock<'_>, released: Option<EntryRef>) -> Result<(), Error> {
        if let Some(entry) = released {
            lock.table.queue_if_unused(&self.read, entry);
        }
        let Ok(call) = self.enter() else {
            self.unlock(lock);
            return Ok(());
        };
        let by_address = released.filter(|entry| entry.state.has(BY_ADDRESS));
        let result = self.run_deregisters(lock);
        result.and(by_address.map_or(Ok(()), |entry| self.wait_until_unpinned(&call, entry)))
    }

    /// Waits for another thread that is deregistering `entry`, since the caller may move the memory.
    fn wait_until_unpinned(&self, call: &Call<'_>, entry: EntryRef) -> Result<(), Error> {
        self.wait_until(call, |_| entry.status.get() != Status::Deregistering)
    }

    /// Helps with deregistrations, or waits for those of other threads, until `is_done`.
    fn wait_until(
        &self,
        call: &Call<'_>,
        mut is_done: impl FnMut(&Locked) -> bool,
    ) -> Result<(), Error> {
        let mut wait = call.waiter();
        loop {
            let lock = self.lock();
            let is_done = is_done(&lock);
            let _ = self.run_deregisters(lock);
            if is_done {
                return Ok(());
            }
            wait()?;
        }
    }

    /// Takes the lock, and takes in every invalidation so far. It is given up by `unlock` or
    /// `run_deregisters`, so that what this has queued is not forgotten.
    fn lock(&self) -> Lock<'_> {
        let mut lock = self.locked.lock();
        lock.table.read_inbox(&self.read);
        lock
    }

    /// Gives the lock up, and leaves what is queued to the next call.
    fn unlock(&self, lock: Lock<'_>) {
        if lock.table.has_queued() {
            self.read.subscription.inbox().request_tidy();
        }
    }

    /// The next entry of a walk, with the lock given up again.
    fn next_entry(&self, walk: &mut Overlaps) -> Option<EntryRef> {
        self.locked.lock().table.next(walk)
    }

    /// Runs `call`, for which the lock has been given up. If it panics, `undo` mends the table.
    fn call_backend<T>(&self, call: impl FnOnce() -> T, undo: impl FnOnce(&mut Table)) -> T {
        guarded(call, || {
            let mut lock = self.lock();
            undo(&mut lock.table);
            self.unlock(lock);
        })
    }

    /// Gives the lock up, deregisters what is queued, and returns the first failure.
    #[inline(always)]
    fn run_deregisters(&self, lock: Lock<'_>) -> Result<(), Error> {
        #[cfg(any(test, fuzzing, loom, all(feature = "testing", debug_assertions)))]
        lock.table.check_now_and_then(&self.read);
        if lock.table.has_queued() { self.drain_queue(lock) } else { Ok(()) }
    }

    fn drain_queue<'a>(&'a self, mut lock: Lock<'a>) -> Result<(), Error> {
        let mut result = Ok(());
        while let Some(entry) = lock.table.take_queued() {
            lock = self.deregister(lock, entry, Status::Free, &mut result);
        }
        result
    }

    /// Deregisters an entry that the table gave to this thread, which then is `Free`, or `Ended` if
    /// holders may still read its key. `result` keeps the first failure.
    fn deregister(
        &self,
        lock: Lock<'_>,
        entry: EntryRef,
        then: Status,
        result: &mut Result<(), Error>,
    ) -> Lock<'_> {
        drop(lock);
        let (keys, status) = (&self.backends.keys, core::cell::Cell::new(Status::Failed));
        let call = || match keys.deregister(entry) {
            Ok(()) => {
                status.set(then);
                if then == Status::Free {
                    keys.drop_key(entry);
                }
            }
            Err(error) => {
                event!(warn, "cache: a range stays registered: {error}");
                if result.is_ok() {
                    *result = Err(error);
                }
            }
        };
        self.call_backend(call, |table| table.finish_deregister(entry, status.get()));
        let mut lock = self.lock();
        lock.table.finish_deregister(entry, status.get());
        lock
    }
}

const _: () = {
    const fn is_shareable<T: Send + Sync>() {}
    is_shareable::<SharedCache>();
};
