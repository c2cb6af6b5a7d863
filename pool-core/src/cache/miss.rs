//! The paths that call the registrar, always with the lock released.

use core::cell::Cell;
use core::mem;

use super::engine::{Engine, FindAllocation, Hold, Way};
use super::entry::{DEVICE, EntryRef, LIVE, Status};
use super::ledger::Ledger;
use super::ordered::Overlaps;
use super::plan::{Ask, Attempt, Step};
use super::{Monitor, Watched};
use crate::sync::{Backoff, MutexGuard};
use crate::{Error, ErrorKind};

/// How often one miss evicts and retries when the registrar is exhausted. Each round evicts twice
/// as much as the last, so this ends only a contest with other threads.
const MOST_ROUNDS: u32 = 64;

/// Keeps the ledger right if a backend panics, so that no other thread waits for ever.
struct OnUnwind<F: FnMut()>(F);

impl<F: FnMut()> OnUnwind<F> {
    fn during<T>(self, call: impl FnOnce() -> T) -> T {
        let result = call();
        mem::forget(self);
        result
    }
}

impl<F: FnMut()> Drop for OnUnwind<F> {
    fn drop(&mut self) {
        (self.0)();
    }
}

impl Engine {
    /// A hold on a registration that will do for `ask`, for which `prepare` has been called, and
    /// whether it was made for it.
    #[inline]
    pub(super) fn hit_or_miss(&self, ask: &Ask) -> Result<(Hold<'_>, bool), Error> {
        self.find(ask).map_or_else(|| self.miss(ask), |hold| Ok((hold, false)))
    }

    #[inline]
    pub(super) fn find(&self, ask: &Ask) -> Option<Hold<'_>> {
        if self.front.inbox().has_news() {
            self.tidy_quietly(None);
        }
        self.hit(ask)
    }

    /// Whether the cache will hear of it when the memory goes away.
    fn will_hear(&self, ask: &Ask) -> Result<bool, Error> {
        if ask.is_pooled {
            return Ok(false);
        }
        let is_promised = matches!(self.way, Way::Caller(_));
        if let Some(allocation) = ask.allocation {
            return Ok(is_promised || allocation.allocation_id().is_some());
        }
        // SAFETY: this cache has started it.
        let watch = |monitor: &dyn Monitor| unsafe { monitor.try_watch(ask.addr, ask.len) };
        let watched = self.monitor().map(watch).transpose()?;
        if watched == Some(Watched::OverBudget) {
            self.ledger.lock().stats.over_watch_budget += 1;
        }
        let is_heard = watched.map_or(is_promised, |watched| watched == Watched::Yes);
        // No one reports in time what happens to a page that the caller has no claim on.
        Ok(is_heard && self.ledger.lock().rules.stays_in_pages(ask))
    }

    #[inline(never)]
    fn miss(&self, ask: &Ask) -> Result<(Hold<'_>, bool), Error> {
        if ask.access.is_remote() && !self.options.allows_remote {
            return Err(Error::new(
                ErrorKind::PermissionDenied,
                "this cache gives only local access",
            )
            .with_cure("a remote key outlasts the borrow, so opt in with `remote_access`"));
        }
        let is_cached = self.will_hear(ask)?;
        let mut attempt = Attempt { is_cached, may_merge: true, may_retry_failed: true };
        let (mut backoff, mut rounds) = (Backoff::default(), 0);
        loop {
            let mut ledger = self.lock();
            let step = ledger.plan(&self.front, ask, &mut attempt);
            let (is_idle, departures) = (ledger.doomed.is_empty(), ledger.departures);
            let (entry, is_merged) = match step {
                Ok(Step::Register(entry, is_merged)) => (entry, is_merged),
                Ok(Step::Wait) => {
                    let _ = self.reap(ledger);
                    if is_idle {
                        backoff.wait();
                    }
                    continue;
                }
                Ok(Step::Hit(entry)) => {
                    self.count_hit(entry, None);
                    return Ok((self.reap_holding(ledger, entry), false));
                }
                Err(error) => {
                    let _ = self.reap(ledger);
                    return Err(error.with_backend(self.registrar.name()));
                }
            };
            let Some(registered) = self.register(ledger, entry, ask) else {
                self.lock().abandon(&self.front, entry, false);
                continue;
            };
            let mut ledger = self.lock();
            let Err(error) = registered else {
                ledger.stats.uncached += u64::from(!is_cached);
                ledger.publish(&self.front, entry);
                return Ok((self.reap_holding(ledger, entry), true));
            };
            ledger.abandon(&self.front, entry, error.registration_left());
            // A union can fail over memory that the caller never asked for.
            attempt.may_merge = false;
            let is_exhausted = !is_merged && error.kind() == ErrorKind::Exhausted;
            rounds += u32::from(is_exhausted);
            let has_room = is_exhausted
                && rounds <= MOST_ROUNDS
                && (ledger.departures != departures
                    || self.shed(&mut ledger, rounds, &mut attempt));
            let departures = ledger.departures;
            let _ = self.reap(ledger);
            if error.registration_left() || !(is_merged || has_room) {
                return Err(error);
            }
            if has_room {
                self.wait_until(|ledger| {
                    ledger.dying.count == 0 || ledger.departures != departures
                });
            }
        }
    }

    /// Helps with deregistrations, or waits for those of other threads, until `is_done`.
    fn wait_until(&self, mut is_done: impl FnMut(&Ledger) -> bool) {
        let mut backoff = Backoff::default();
        loop {
            let ledger = self.lock();
            if is_done(&ledger) {
                return;
            }
            let _ = self.reap(ledger);
            backoff.wait();
        }
    }

    /// Calls the registrar for an entry that was just opened. It is `None` if a range that the
    /// entry replaces had to be deregistered first, and could not be.
    fn register<'a>(
        &'a self,
        ledger: MutexGuard<'a, Ledger>,
        entry: EntryRef,
        ask: &Ask,
    ) -> Option<Result<(), Error>> {
        let (start, len, mut obstacle) = (entry.start(), entry.len(), ledger.obstacle(entry));
        // A registrar that panics may have done a part of its work, which no one can undo.
        let is_entered = Cell::new(false);
        let abandon = || self.lock().abandon(&self.front, entry, is_entered.get());
        let result = OnUnwind(abandon).during(|| {
            let _ = self.reap(ledger);
            if obstacle.is_some() {
                self.wait_until(|ledger| {
                    obstacle = ledger.obstacle(entry);
                    obstacle != Some(Status::Dying)
                });
            }
            event!(debug, "cache: registering {len} bytes at {start:#x}");
            is_entered.set(obstacle.is_none());
            // SAFETY: the entry is this thread's until it is published, and has no key yet.
            obstacle.is_none().then(|| unsafe { self.registrar.register(entry, ask.access) })
        })?;
        Some(result.map_err(|error| {
            let error = error.with_backend(self.registrar.name());
            if error.request().is_some() { error } else { error.with_request(len) }
        }))
    }

    /// Makes room in the registrar, and says whether any is on its way.
    fn shed(&self, ledger: &mut Ledger, round: u32, attempt: &mut Attempt) -> bool {
        if ledger.dying.count == 0 {
            for _ in 0..1_u32 << (round - 1).min(24) {
                if !ledger.evict_oldest(&self.front) {
                    break;
                }
            }
        }
        ledger.dying.count != 0 || mem::take(&mut attempt.may_retry_failed) && ledger.retry_failed()
    }

    /// Reaps on the way out of a miss that holds `entry`.
    fn reap_holding<'a>(&'a self, ledger: MutexGuard<'a, Ledger>, entry: EntryRef) -> Hold<'a> {
        let hold = Hold { entry, seat: None };
        let _ =
            OnUnwind(|| self.release_locked(&mut self.lock(), entry)).during(|| self.reap(ledger));
        hold
    }

    /// Ends a hold, and undoes the registration unless someone else holds it.
    pub(super) fn take_back(&self, hold: Hold<'_>) {
        let mut ledger = self.lock();
        let entry = hold.entry;
        self.let_go(hold);
        if entry.status.get() == Status::Live {
            ledger.withdraw_idle(&self.front, entry);
        }
        ledger.settle(&self.front, entry);
        let _ = self.reap(ledger);
    }

    fn release_locked(&self, ledger: &mut Ledger, entry: EntryRef) {
        entry.let_go();
        ledger.settle(&self.front, entry);
    }

    /// Deregisters the doomed entries, and returns the first failure.
    pub(super) fn reap<'a>(&'a self, mut ledger: MutexGuard<'a, Ledger>) -> Result<(), Error> {
        let mut result = Ok(());
        while let Some(entry) = ledger.doomed.pop() {
            drop(ledger);
            // SAFETY: a dying entry has a live key and no holder, and this thread took it.
            let outcome = OnUnwind(|| self.ledger.lock().bury(entry, false))
                .during(|| unsafe { self.registrar.deregister(entry) });
            OnUnwind(|| self.ledger.lock().bury(entry, outcome.is_ok())).during(
                || match &outcome {
                    // SAFETY: as above, and the key is not read again.
                    Ok(()) => unsafe { self.registrar.drop_key(entry) },
                    Err(error) => event!(warn, "cache: a range stays registered: {error}"),
                },
            );
            let is_gone = outcome.is_ok();
            result = result.and(outcome);
            ledger = self.lock();
            ledger.bury(entry, is_gone);
        }
        result
    }

    /// Takes in all that the cache can find out, and deregisters what is dead or failed before.
    /// `also` may doom more.
    pub(super) fn flush(&self, also: impl FnOnce(&mut Ledger)) -> Result<(), Error> {
        self.home.require()?;
        self.catch_up();
        let mut walk = Overlaps::all();
        let mut ledger = self.lock();
        while let Some(entry) = walk.next(&ledger.index) {
            if entry.status.get() != Status::Live || !entry.try_hold(LIVE) {
                continue;
            }
            drop(ledger);
            let is_outdated = OnUnwind(|| self.release_locked(&mut self.lock(), entry))
                .during(|| self.is_outdated(entry));
            ledger = self.lock();
            if is_outdated {
                ledger.invalidate(&self.front, entry);
            }
            self.release_locked(&mut ledger, entry);
        }
        ledger.retry_failed();
        also(&mut ledger);
        self.reap(ledger)
    }

    /// Whether a held entry's device allocation is gone, or its key lacks a newly added registrar.
    fn is_outdated(&self, entry: EntryRef) -> bool {
        let is_freed = |find: &FindAllocation| {
            let now = find(entry.segment().as_ptr()).ok().flatten();
            now.is_none_or(|now| now.allocation_id() != entry.allocation_id())
        };
        // SAFETY: a held entry has a key.
        let is_behind = unsafe { self.registrar.is_behind(entry) };
        is_behind || entry.has(DEVICE) && self.find_allocation.as_deref().is_some_and(is_freed)
    }
}
