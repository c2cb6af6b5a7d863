//! Chooses what to watch, so that the process keeps about the mappings that it would have had.
//!
//! Mappings are watched and unwatched under one lock. The reader's thread only tries that lock, or
//! waits for it briefly: its holder may be stopped, or may itself be waiting for the reader.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError, TryLockError};
use std::time::{Duration, Instant};
use std::{io, ptr, thread};

use pinpool_core::cache::{Notifier, Watched};
use pinpool_core::{Error, ErrorKind};

use super::budget::{Budget, Rank};
use super::heap::{self, TopPage};
use super::uffd::{Change, NAME, Uffd};
use crate::os::maps::{Backing, Mapping, Mappings};
use crate::os::{self, PerProcess};

/// Bounds the time of a recount where the kernel's limit is huge.
const MOST_MAPPINGS: usize = 1 << 15;

struct State {
    /// Outlives the watcher, as the cost does.
    budget: Budget,
    top_page: TopPage,
    /// The pages that were made persistent and are still mapped: sorted, and disjoint.
    persistent: Vec<Range<usize>>,
}

impl State {
    /// Where in `persistent` the ranges that overlap `range` are.
    fn persistent_in(&self, range: &Range<usize>) -> Range<usize> {
        let first = self.persistent.partition_point(|it| it.end <= range.start);
        first..self.persistent.partition_point(|it| it.start < range.end).max(first)
    }

    fn is_persistent(&self, range: &Range<usize>) -> bool {
        !self.persistent_in(range).is_empty()
    }

    fn add_persistent(&mut self, pages: Range<usize>) {
        let overlaps = self.persistent_in(&pages);
        let join = |a: Range<usize>, b: Range<usize>| a.start.min(b.start)..a.end.max(b.end);
        let union = self.persistent.drain(overlaps.clone()).fold(pages, join);
        self.persistent.insert(overlaps.start, union);
    }

    /// Neither allocates nor frees.
    fn remove_persistent(&mut self, hole: &Range<usize>) {
        let first = self.persistent.partition_point(|it| it.start < hole.start);
        let after = self.persistent.partition_point(|it| it.end <= hole.end);
        self.persistent.drain(first..after.max(first));
    }
}

pub(super) struct Watcher {
    uffd: Uffd,
    mappings: Mappings,
    notifier: &'static Notifier,
    state: &'static Mutex<State>,
    /// Where the watched part of the heap ends, or zero. Written under the lock.
    heap_end: AtomicUsize,
}

impl Watcher {
    /// A process has one at a time.
    pub(super) fn open(notifier: &'static Notifier) -> Result<Self, Error> {
        static STATE: PerProcess<Mutex<State>> = PerProcess::new();
        let uffd = Uffd::open()?;
        let mappings = Mappings::open().map_err(|e| os::error(NAME, "cannot list mappings", &e))?;
        let state = STATE.get_or_init(|| {
            let budget = Budget::new((os::kernel::max_map_count() / 8).min(MOST_MAPPINGS));
            Mutex::new(State { budget, top_page: TopPage::default(), persistent: Vec::new() })
        });
        let watcher = Self { uffd, mappings, notifier, state, heap_end: AtomicUsize::new(0) };
        watcher.lock().persistent.clear();
        Ok(watcher)
    }

    #[inline]
    pub(super) fn uffd(&self) -> &Uffd {
        &self.uffd
    }

    pub(super) fn notifier(&self) -> &Notifier {
        self.notifier
    }

    fn lock(&self) -> MutexGuard<'static, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn try_lock_for(&self, timeout: Duration) -> Option<MutexGuard<'static, State>> {
        let mut began = None;
        loop {
            match self.state.try_lock() {
                Ok(state) => return Some(state),
                Err(TryLockError::Poisoned(poisoned)) => return Some(poisoned.into_inner()),
                Err(_) if began.get_or_insert_with(Instant::now).elapsed() >= timeout => {
                    return None;
                }
                Err(_) => thread::yield_now(),
            }
        }
    }

    /// Watches the mappings that hold a range, if `may_keep` accepts each.
    pub(super) fn watch(
        &self,
        addr: usize,
        len: usize,
        is_persistent: bool,
        may_keep: impl Fn(&Mapping) -> bool,
    ) -> Result<Watched, Error> {
        let (page, end) = (os::page_size(), addr.saturating_add(len));
        let (mut next, end) =
            (addr & !(page - 1), end.checked_next_multiple_of(page).unwrap_or(end));
        let mut answer = Watched::Yes;
        let listed = self.mappings.each_from(next, |mapping| {
            if mapping.start > next {
                return false;
            }
            if !may_keep(&mapping) {
                answer = Watched::No;
            } else if answer == Watched::Yes {
                answer = self.watch_mapping(&mapping, next..mapping.end.min(end), is_persistent);
            }
            next = mapping.end;
            next < end
        });
        match listed {
            Ok(()) if next < end => {
                let error = Error::new(ErrorKind::InvalidArgument, "the range is not all mapped");
                Err(error.with_backend(NAME).with_request(len))
            }
            Ok(()) => Ok(answer),
            Err(_) => Ok(Watched::No),
        }
    }

    /// Watches all of `mapping` for the sake of `pages`. Watching only those would split it, and
    /// `mremap` cannot grow a mapping that is split.
    fn watch_mapping(
        &self,
        mapping: &Mapping,
        pages: Range<usize>,
        is_persistent: bool,
    ) -> Watched {
        let mut state = self.lock();
        let (mut range, is_heap) = (mapping.range(), mapping.backing == Backing::Heap);
        let mut reserve = None;
        if is_heap {
            let top = heap::top_page();
            if pages.end <= top {
                range.end = range.end.min(top);
            } else if !is_persistent && !state.top_page.is_worth_watching(top, &self.mappings) {
                return Watched::OverBudget;
            }
        } else {
            reserve = self.mappings.at(mapping.end).filter(|next| is_reserve(mapping, next));
        }
        let is_favoured = is_heap || is_persistent || reserve.is_some();
        let rank = if is_favoured { Rank::Favoured } else { Rank::Ordinary };
        if state.budget.is_stale() {
            self.recount(&mut state);
        }
        if !state.budget.admit(range.start..reserve.map_or(range.end, |it| it.end), rank) {
            return Watched::OverBudget;
        }
        // The rest of the mapping may have changed since it was listed.
        if !self.uffd.register(range.clone()) && !self.uffd.register(pages.clone()) {
            return Watched::No;
        }
        if let Some(reserve) = reserve {
            self.uffd.register(reserve.range());
        }
        if is_heap {
            self.heap_end.fetch_max(range.end, Relaxed);
        }
        if is_persistent {
            state.add_persistent(pages);
        }
        Watched::Yes
    }

    fn recount(&self, state: &mut State) {
        state.budget.recount(|visit| self.each_mapping(visit));
    }

    fn each_mapping(&self, mut visit: impl FnMut(Mapping)) -> io::Result<()> {
        self.mappings.each_from(0, |mapping| {
            visit(mapping);
            true
        })
    }

    /// If the heap has shrunk into its watched part, stops watching its new top page. The reader
    /// calls this while hits wait, and before it reads the event, so that the heap cannot have grown
    /// again.
    pub(super) fn follow_heap(&self) {
        let is_cut = |top: usize| top.saturating_add(os::page_size()) < self.heap_end.load(Relaxed);
        if self.heap_end.load(Relaxed) == 0 || !is_cut(heap::top_page()) {
            return;
        }
        let Some(state) = self.try_lock_for(Duration::from_millis(2)) else { return };
        let top = heap::top_page();
        let top = top..top.saturating_add(os::page_size());
        if !is_cut(top.start) {
            return;
        }
        let is_kept = state.is_persistent(&top);
        self.heap_end.store(if is_kept { top.end } else { top.start }, Relaxed);
        if !is_kept {
            self.uffd.unregister(top.clone());
            self.lapse(top);
        }
    }

    /// Charges `changes` to the budget, or says no if the lock stays taken for `timeout`.
    ///
    /// If they have used the budget up, this unwatches mappings inside a call of `holding_hits`,
    /// which must keep caches from hitting until its argument has returned.
    pub(super) fn charge(
        &self,
        changes: &[Change],
        timeout: Duration,
        holding_hits: impl FnOnce(&mut dyn FnMut()),
    ) -> bool {
        let Some(mut state) = self.try_lock_for(timeout) else { return false };
        for change in changes {
            match change {
                Change::Moved(_, to) => state.budget.add(to.clone()),
                Change::Discarded(_) => {}
                Change::Unmapped(hole) => {
                    state.budget.unmapped(hole);
                    state.remove_persistent(hole);
                }
            }
        }
        if state.budget.may_be_exceeded() {
            self.recount(&mut state);
        }
        if let Some(rank) = state.budget.take_excess() {
            holding_hits(&mut || self.unwatch_up_to(rank, &state));
        }
        true
    }

    /// Unwatches each mapping of `rank` or below, and invalidates what was cached there.
    fn unwatch_up_to(&self, rank: Rank, state: &State) {
        // One invalidation for each run of mappings, since a full queue would invalidate the rest.
        let (mut run_start, mut previous) = (0, None);
        let mut unwatch = |mapping: Mapping, is_arena: bool| {
            let is_favoured = is_arena
                || mapping.backing == Backing::Heap
                || state.is_persistent(&mapping.range());
            if is_favoured && rank == Rank::Ordinary {
                self.lapse(run_start..mapping.start);
                run_start = mapping.end;
            } else {
                self.uffd.unregister(mapping.range());
            }
        };
        let _ = self.each_mapping(|next| {
            let has_reserve = previous.is_some_and(|(it, _)| is_reserve(&it, &next));
            if let Some((mapping, is_reserve)) = previous.replace((next, has_reserve)) {
                unwatch(mapping, is_reserve || has_reserve);
            }
        });
        previous.inspect(|&(last, is_reserve)| unwatch(last, is_reserve));
        self.lapse(run_start..usize::MAX);
    }

    fn lapse(&self, range: Range<usize>) {
        self.notifier.lapse(ptr::without_provenance(range.start), range.len());
    }

    /// Unwatches every mapping, once no cache is left to tell.
    pub(super) fn unwatch_all(&self) -> io::Result<()> {
        self.each_mapping(|mapping| self.uffd.unregister(mapping.range()))
    }
}

/// Whether `next` is address space that `mapping` may grow into by `mprotect`, as a thread's malloc
/// arena does. New pages join a watched mapping only if they are watched before they are touched.
fn is_reserve(mapping: &Mapping, next: &Mapping) -> bool {
    // A single page is a guard.
    next.start == mapping.end
        && next.protection == 0
        && next.range().len() > os::page_size()
        && mapping.is_private_anonymous()
        && next.is_private_anonymous()
}
