//! A request that no quick hit served: ask the driver and the monitor, plan, and register.

use core::cell::Cell;

use super::{Lock, SharedCache};
use crate::cache::device;
use crate::cache::entry::{Chunk, EntryRef, Overlaps, Status};
use crate::cache::monitor::Watched;
use crate::cache::options::Policy;
use crate::cache::plan::{self, Attempt, Planner, Step};
use crate::cache::read_side::Hold;
use crate::cache::reentry::Call;
use crate::cache::request::{Purpose, Request};
use crate::cache::span::Span;
use crate::cache::table::{Shortfall, Table};
use crate::sync::atomic::Ordering::Relaxed;
use crate::{Access, Error, ErrorKind};

/// How often one miss evicts and retries when the registrar is exhausted. Each round evicts twice
/// as much as the last, so this ends only a contest with other threads.
const MOST_ROUNDS: u32 = 64;
/// How often the monitor is asked to catch up for a request that cannot do without it.
const MOST_CATCH_UPS: usize = 2000;

/// How far a registration came.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    NotTried,
    /// A registrar that panics here may have done a part of its work, which no one can undo.
    Trying,
    Registered,
}

impl SharedCache {
    /// Checks a range, and says why it cannot be served.
    #[inline(always)]
    pub(crate) fn admit(&self, addr: usize, len: usize) -> Result<(), Error> {
        self.refuse_if_forked()?;
        if !self.published.is_running.load(Relaxed) {
            self.locked.lock().phase.require_running()?;
        }
        if len == 0 {
            return Err(Error::invalid("the range is empty"));
        }
        if addr == 0 || addr.checked_add(len).is_none() || len > isize::MAX as usize {
            return Err(Error::invalid("the range is null, or wraps around").with_request(len));
        }
        Ok(())
    }

    /// Asks the driver or the monitor about an admitted range, so that no stale entry can be hit.
    #[inline]
    pub(crate) fn request(
        &self,
        span: Span<'_>,
        access: Access,
        purpose: Purpose,
        is_caught_up: &mut bool,
    ) -> Result<Request, Error> {
        let block = span.block().filter(|_| self.heap_flag != 0);
        let allocation = match &self.backends.find_allocation {
            Some(find) if block.is_none() => {
                self.enter().and_then(|_call| device::holding(&**find, span.ptr, span.len))?
            }
            _ => None,
        };
        // A block whose address is exposed cannot be optimised away, and nor can its free.
        let (addr, len) = (span.ptr.expose_provenance(), span.len);
        let is_unsure = allocation.is_none() && block.is_none() && !self.catch_up(is_caught_up);
        Ok(Request { addr, len, access, allocation, block, purpose, is_pooled: false, is_unsure })
    }

    /// A hold on a registration that is there already and will do.
    #[inline]
    pub(crate) fn lookup(&self, request: &Request) -> Option<Hold<'_>> {
        self.hit(request).or_else(|| self.lookup_locked(request))
    }

    /// Finds the entries that pin by address, which are shared only under the lock.
    fn lookup_locked(&self, request: &Request) -> Option<Hold<'_>> {
        if !self.read.subscription.pins_by_address() {
            return None;
        }
        let lock = self.lock();
        let found = lock.table.walk(Overlaps::new(request.addr, request.end())).find(|&entry| {
            entry.status.get() == Status::Live
                && request.accepts(entry, lock.rules.shortest_piece())
                && entry.state.try_hold(0)
        });
        self.unlock(lock);
        found.map(|entry| self.read.count_hit(Hold::counted(entry)))
    }

    /// A hold on a registration that will do, and whether it was made for this request.
    #[inline]
    pub(crate) fn acquire(&self, request: &Request) -> Result<(Hold<'_>, bool), Error> {
        if request.will_persist() {
            // The monitor must know of it even if it is a hit, so as not to give its mapping up.
            self.enter().and_then(|_call| self.watch(request))?;
        }
        match self.hit(request) {
            Some(hold) => Ok((hold, false)),
            None if request.is_unsure => self.acquire_unsure(request),
            None => self.miss(request),
        }
    }

    /// Registers for the one use. Where that will not do, or the registration that might have been
    /// hit is in its way, it waits longer for the monitor.
    #[cold]
    fn acquire_unsure(&self, request: &Request) -> Result<(Hold<'_>, bool), Error> {
        let error = match request.purpose {
            Purpose::PersistentPiece => {
                Error::new(ErrorKind::Busy, "the monitor is not keeping up with changes of memory")
                    .with_cure("try again when fewer threads unmap or discard")
            }
            _ => match self.miss(request) {
                Err(error)
                    if matches!(error.kind(), ErrorKind::Busy | ErrorKind::Exhausted)
                        && !error.registration_left() =>
                {
                    error
                }
                result => return result,
            },
        };
        let catch_up = |_call| (0..MOST_CATCH_UPS).any(|_| self.backends.watcher.catch_up());
        if !self.enter().is_ok_and(catch_up) {
            return Err(error);
        }
        self.acquire(&Request { is_unsure: false, ..*request })
    }

    /// Whether the cache will hear of it when the memory goes away.
    fn watch(&self, request: &Request) -> Result<Watched, Error> {
        let watcher = &self.backends.watcher;
        let watched = match request.allocation {
            _ if request.is_pooled => false,
            _ if request.is_heap() => true,
            Some(allocation) => watcher.trusts_caller() || allocation.allocation_id().is_some(),
            None => return watcher.watch(request.addr, request.len, request.will_persist()),
        };
        Ok(if watched { Watched::Yes } else { Watched::No })
    }

    #[inline(never)]
    fn miss(&self, request: &Request) -> Result<(Hold<'_>, bool), Error> {
        if request.access.is_remote() && !self.options.allows_remote {
            let what = "this cache gives only local access";
            return Err(Error::new(ErrorKind::PermissionDenied, what)
                .with_cure("a remote key outlasts the borrow, so opt in with `remote_access`"));
        }
        let call = self.enter()?;
        if request.allocation.is_some() {
            self.drop_some_freed();
        }
        let lapses = self.backends.watcher.lapses();
        let watched = self.watch(request)?;
        let mut lock = self.lock();
        let is_watched = watched == Watched::Yes && lock.rules.stays_in_pages(request);
        let is_cached = is_watched && !request.is_unsure;
        // Until its entry is in the index, a miss cannot be told that the monitor gave its range up.
        let is_lapsed = || {
            is_cached
                && self.backends.watcher.lapses() != lapses
                && self.watch(request) != Ok(Watched::Yes)
        };
        let (mut attempt, mut wait, mut rounds) = (Attempt::new(is_cached), call.waiter(), 0);
        loop {
            let deregistered = lock.table.deregistered();
            match self.plan(&mut lock, request, &mut attempt) {
                Ok(Step::Hit(entry)) => {
                    let hold = self.read.count_hit(Hold::counted(entry));
                    return Ok((self.run_deregisters_holding(lock, hold), false));
                }
                Ok(Step::Register(entry, is_merged)) => {
                    match self.register(&call, lock, (entry, request), is_lapsed) {
                        Ok(None) => {}
                        Ok(Some(by_address)) => {
                            let mut lock = self.lock();
                            if !is_watched {
                                lock.table.count_uncached(watched == Watched::OverBudget);
                            }
                            lock.table.publish(&self.read, entry, self.options.policy, by_address);
                            return Ok((
                                self.run_deregisters_holding(lock, Hold::counted(entry)),
                                true,
                            ));
                        }
                        Err(error) if error.registration_left() => return Err(error),
                        // A union can fail over memory that the caller never asked for.
                        Err(_) if is_merged => attempt.may_merge = false,
                        Err(error) => {
                            (attempt.may_merge, rounds) = (false, rounds + 1);
                            let (refusal, so_far) = ((&error, request.len), (deregistered, rounds));
                            if rounds > MOST_ROUNDS
                                || !self.make_room(&call, refusal, so_far, &mut attempt)
                            {
                                return Err(error);
                            }
                        }
                    }
                }
                Ok(Step::Grow(shortfall)) => {
                    let _ = self.run_deregisters(lock);
                    self.grow(shortfall)?;
                }
                Ok(Step::Wait) => {
                    let has_work = lock.table.has_queued();
                    let _ = self.run_deregisters(lock);
                    if !has_work {
                        wait()?;
                    }
                }
                Err(error) => {
                    let _ = self.run_deregisters(lock);
                    // The program may have raised its memlock limit.
                    let is_short =
                        matches!(error.kind(), ErrorKind::TooLarge | ErrorKind::Exhausted);
                    rounds += 1;
                    if !(is_short
                        && rounds <= MOST_ROUNDS
                        && self.adopt_budget(self.backends.keys.limits()))
                    {
                        return Err(error.with_backend(self.registrar_name()));
                    }
                }
            }
            lock = self.lock();
        }
    }

    fn plan(
        &self,
        lock: &mut Lock<'_>,
        request: &Request,
        attempt: &mut Attempt,
    ) -> Result<Step, Error> {
        let locked = &mut **lock;
        locked.phase.require_running()?;
        Planner {
            table: &mut locked.table,
            rules: &locked.rules,
            read: &self.read,
            request,
            attempt,
        }
        .plan()
    }

    /// Allocates what the table lacks. The side tables are a backend too, so it holds no lock.
    #[cold]
    fn grow(&self, shortfall: Shortfall) -> Result<(), Error> {
        let tables = self.backends.tables;
        match shortfall {
            Shortfall::Entries(count) => {
                let chunk = Chunk::new(tables, &self.backends.keys, count)?;
                self.locked.lock().table.add_entries(chunk);
            }
            Shortfall::Slots(need) => {
                let slots = need.allocate(tables)?;
                let unneeded = self.locked.lock().table.add_slots(&self.read, slots);
                drop(unneeded);
            }
        }
        Ok(())
    }

    /// Calls the registrar for an entry that was just opened, and says whether it pins by address.
    /// It is `None` if a range that the entry replaces had to be deregistered first, and could not
    /// be. Unless it is registered, the entry is abandoned.
    fn register(
        &self,
        call: &Call<'_>,
        lock: Lock<'_>,
        (entry, request): (EntryRef, &Request),
        is_lapsed: impl Fn() -> bool,
    ) -> Result<Option<bool>, Error> {
        let (keys, start, len) = (&self.backends.keys, entry.start(), entry.len());
        let mut obstacle = plan::obstacle(&lock.table, &lock.rules, entry);
        let (stage, misses) = (Cell::new(Stage::NotTried), lock.table.misses());
        let register = || {
            let _ = self.run_deregisters(lock);
            if obstacle.is_some() {
                self.wait_until(call, |locked| {
                    obstacle = plan::obstacle(&locked.table, &locked.rules, entry);
                    obstacle != Some(Status::Deregistering)
                })?;
            }
            if obstacle.is_some() {
                return Ok(None);
            }
            if is_lapsed() {
                self.locked.lock().table.invalidate(&self.read, entry);
            }
            event!(debug, "cache: registering {len} bytes at {start:#x}");
            stage.set(Stage::Trying);
            let occasion = request.occasion(entry, self.options.policy == Policy::Persistent);
            keys.register(entry, request.allocation.and_then(|it| it.exporter()), occasion)?;
            stage.set(Stage::Registered);
            self.join_neighbours(misses);
            // Asked each time, and afterwards, since a run-time list can gain such a member.
            let may_go = entry.allocation_id().is_none() && !self.options.memory_stays;
            Ok(Some(may_go && keys.pins_by_address()))
        };
        let undo = |table: &mut Table| match stage.get() {
            Stage::Registered => {
                table.publish(&self.read, entry, Policy::DeregisterOnRelease, true);
                self.release_locked(table, Hold::counted(entry));
            }
            stage => table.abandon(&self.read, entry, stage == Stage::Trying),
        };
        let result: Result<_, Error> = self.call_backend(register, undo);
        if stage.get() != Stage::Registered {
            let mut lock = self.lock();
            let is_left = result.as_ref().is_err_and(Error::registration_left);
            lock.table.abandon(&self.read, entry, is_left);
            let _ = self.run_deregisters(lock);
        }
        result.map_err(
            |error| if error.request().is_some() { error } else { error.with_request(len) },
        )
    }

    /// Deregisters what is queued, on the way out of a miss that has no guard for its hold yet.
    fn run_deregisters_holding<'a>(&self, lock: Lock<'_>, hold: Hold<'a>) -> Hold<'a> {
        if lock.table.has_queued() {
            let release = |table: &mut Table| self.release_locked(table, hold);
            let _ = self.call_backend(|| self.run_deregisters(lock), release);
        }
        hold
    }
}
