//! What to do about a miss: which range to register, and what must go first.

use super::entry::{EntryRef, HEAP, KEEP, Overlaps, Status};
use super::options::{Policy, Rules};
use super::read_side::ReadSide;
use super::request::Request;
use super::table::{Shortfall, Table, Usage};
use crate::{Error, ErrorKind};

/// What one miss has tried so far.
pub(super) struct Attempt {
    is_cached: bool,
    pub may_merge: bool,
    may_retry_failed: bool,
}

impl Attempt {
    pub(super) fn new(is_cached: bool) -> Self {
        Self { is_cached, may_merge: true, may_retry_failed: true }
    }

    /// Queues the failed deregistrations again, once for each miss, and says whether it did.
    pub(super) fn retry_failed(&mut self, table: &mut Table, read: &ReadSide) -> bool {
        core::mem::take(&mut self.may_retry_failed) && table.retry_failed(read, false)
    }
}

pub(super) enum Step {
    /// This live entry will do, and is now held.
    Hit(EntryRef),
    /// Register this entry, which is larger than need be if the flag is set.
    Register(EntryRef, bool),
    /// Allocate this, and plan again.
    Grow(Shortfall),
    /// Deregister what is queued, or wait for another thread, and plan again.
    Wait,
}

fn busy(what: &'static str, cure: &'static str) -> Error {
    Error::new(ErrorKind::Busy, what).with_cure(cure)
}

/// The status of another entry that keeps `entry` from being registered.
pub(super) fn obstacle(table: &Table, rules: &Rules, entry: EntryRef) -> Option<Status> {
    let mut others = table.walk(Overlaps::new(entry.start(), entry.end())).filter(|&e| e != entry);
    if rules.overlap { None } else { others.next().map(|other| other.status.get()) }
}

/// One look at the table for one request, under the lock.
pub(super) struct Planner<'a> {
    pub table: &'a mut Table,
    pub rules: &'a Rules,
    pub read: &'a ReadSide,
    pub request: &'a Request,
    pub attempt: &'a mut Attempt,
}

impl Planner<'_> {
    pub(super) fn plan(mut self) -> Result<Step, Error> {
        if let Some(step) = self.look_again()? {
            return Ok(step);
        }
        let exact = self.rules.round(self.request)?;
        if self.rules.overlap {
            return self.open(exact);
        }
        // Here the old entries leave the index first. So the new one must be ready to take their
        // place, and invalidations must get through meanwhile.
        match self.table.shortfall(self.read, self.attempt.is_cached) {
            Some(shortfall) => Ok(Step::Grow(shortfall)),
            None => self.read.index.replacing(|| self.open(exact)),
        }
    }

    /// Looks for an entry that will do, or soon will, and drops those of a dead allocation.
    fn look_again(&mut self) -> Result<Option<Step>, Error> {
        let (request, mut step) = (self.request, None);
        let mut walk = Overlaps::new(request.addr, request.end());
        while let Some(entry) = self.table.next(&mut walk) {
            if request.outdates(entry) {
                self.table.invalidate(self.read, entry);
            } else if request.accepts(entry, self.rules.shortest_piece()) {
                match entry.status.get() {
                    Status::Live if entry.state.try_hold(0) => return Ok(Some(Step::Hit(entry))),
                    Status::Live => {
                        let what = "a registration has as many guards as can be counted";
                        return Err(Error::new(ErrorKind::Exhausted, what));
                    }
                    Status::Registering => step = Some(Step::Wait),
                    _ => {}
                }
            }
        }
        Ok(step)
    }

    /// Opens an entry for `exact` or for a union with its neighbours, if there is room.
    fn open(&mut self, exact: (usize, usize)) -> Result<Step, Error> {
        let Attempt { is_cached, may_merge, .. } = *self.attempt;
        let merges = may_merge && is_cached && !self.request.access.is_remote();
        let (start, mut end) = if merges { self.union(exact) } else { exact };
        if !self.rules.overlap {
            match self.clear_overlaps(start, end) {
                Ok(Some(free_until)) => end = free_until,
                Ok(None) => return Ok(Step::Wait),
                Err(error) => return self.give_up_merging((start, end) != exact, error),
            }
        }
        let is_merged = start < exact.0 || end > exact.1;
        let segment = self.request.segment(start, end, self.rules.page_size)?;
        match self.fit_budgets(end - start) {
            Ok(true) => {}
            Ok(false) => return Ok(Step::Wait),
            Err(error) => return self.give_up_merging(is_merged, error),
        }
        let opened = self.table.open(self.read, &segment, self.request.flags(), is_cached);
        Ok(opened.map_or_else(Step::Grow, |entry| Step::Register(entry, is_merged)))
    }

    /// A range that failed only as a union gets another try alone.
    fn give_up_merging(&mut self, is_merged: bool, error: Error) -> Result<Step, Error> {
        self.attempt.may_merge = false;
        if is_merged { Ok(Step::Wait) } else { Err(error) }
    }

    /// `range`, grown within the bound over the overlapping entries that have the same rights.
    fn union(&self, range: (usize, usize)) -> (usize, usize) {
        let (request, rules) = (self.request, self.rules);
        self.table.walk(Overlaps::new(range.0, range.1)).fold(range, |union, entry| {
            let grown = (union.0.min(entry.start()), union.1.max(entry.end()));
            let shared = range.1.min(entry.end()).saturating_sub(range.0.max(entry.start()));
            let merges = entry.status.get() == Status::Live
                && entry.state.has(KEEP)
                && entry.state.access() == request.access
                && request.is_same_memory(entry)
                && request.may_reach(grown)
                && request.is_heap() == entry.state.has(HEAP)
                && (rules.policy == Policy::Persistent || !entry.persistent.get())
                && grown.1 - grown.0 <= rules.longest_union(range.1 - range.0, shared)
                // Where overlaps must go first, pieces use them instead.
                && (rules.overlap || !request.takes_piece());
            if merges { grown } else { union }
        })
    }

    /// For a registrar that cannot overlap: clears `start..end`, or as much of its front as makes a
    /// piece, and says how far. `None` means that something must be waited for.
    fn clear_overlaps(&mut self, start: usize, mut end: usize) -> Result<Option<usize>, Error> {
        let (table, read) = (&mut *self.table, self.read);
        if self.request.takes_piece() {
            for entry in table.walk(Overlaps::new(start, end)) {
                if entry.start() > self.request.addr && entry.status.get() == Status::Live {
                    end = end.min(entry.start());
                }
            }
        }
        let (mut is_clear, mut walk) = (true, Overlaps::new(start, end));
        while let Some(entry) = table.next(&mut walk) {
            match entry.status.get() {
                Status::Live if entry.persistent.get() => {
                    let cure = "use `acquire_pieces` with the rights that it has, or unpersist it";
                    return Err(busy("the range overlaps a persistent registration", cure));
                }
                // The new entry is opened before the lock is released, so that it hears of what
                // happens to this memory.
                Status::Live if table.replace_idle(read, entry) => continue,
                Status::Live => {
                    let cure = "use `acquire_pieces` with the rights that it has, or release it";
                    return Err(busy("the range overlaps a registration that is held", cure));
                }
                Status::Retired => {
                    table.queue_if_unused(read, entry);
                    if entry.status.get() == Status::Retired {
                        let what = "the range overlaps an invalidated or one-use registration";
                        return Err(busy(what, "release its guards"));
                    }
                }
                Status::Failed if self.attempt.retry_failed(table, read) => {}
                Status::Failed | Status::Stuck => {
                    let what = "the range overlaps one that could not be deregistered";
                    return Err(busy(what, "`flush` tries again, and says why"));
                }
                _ => {}
            }
            is_clear = false;
        }
        Ok(is_clear.then_some(end))
    }

    /// Evicts until `len` more bytes will fit the budgets, and says whether they do already.
    fn fit_budgets(&mut self, len: usize) -> Result<bool, Error> {
        let (rules, request) = (self.rules, self.request);
        let (max_bytes, max_regions) = (rules.budget(request), rules.max_regions);
        let charge = |usage: Usage| rules.charge(request, usage.bytes, usage.device_bytes);
        let fits = |count, bytes| count < max_regions && len <= max_bytes.saturating_sub(bytes);
        loop {
            let (pinned, leaving) = (self.table.pinned(), self.table.leaving());
            let (count, bytes) = (pinned.count - leaving.count, charge(pinned) - charge(leaving));
            if fits(count, bytes) {
                return Ok(fits(pinned.count, charge(pinned)));
            }
            if self.table.evict_oldest(self.read)
                || self.attempt.retry_failed(self.table, self.read)
            {
                continue;
            }
            let error = Error::new(ErrorKind::Exhausted, "nothing in the cache can be evicted")
                .with_request(len)
                .with_cure("release some guards, or raise the budget");
            return Err(if len > max_bytes.saturating_sub(bytes) {
                error.with_limit("max_bytes", max_bytes).with_usage(bytes)
            } else {
                error.with_count_limit("max_regions", max_regions).with_usage(count)
            });
        }
    }
}
