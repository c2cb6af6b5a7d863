//! The shared state of a cache, and the paths that take no lock: hits and releases.

use core::ptr::NonNull;

use super::Monitor;
use super::entry::{DEVICE, EntryRef, KEEP, LIVE, rights};
use super::inbox::Inbox;
use super::keyed::Keyed;
use super::ledger::{Front, Ledger};
use super::plan::{Ask, Options};
use super::seats::Seat;
use crate::sync::atomic::Ordering::{Relaxed, SeqCst};
use crate::sync::atomic::{AtomicBool, AtomicUsize};
use crate::sync::{Mutex, MutexGuard};
use crate::tables::TableBox;
use crate::{Access, Error, ErrorKind, Segment, SideTables};

/// How a cache learns that memory went away.
#[derive(Clone, Copy)]
pub(super) enum Way {
    /// It does not, so it keeps nothing.
    Never,
    Monitor(&'static dyn Monitor),
    Caller(Option<&'static super::Notifier>),
}

pub(super) type FindAllocation = dyn Fn(*const u8) -> Result<Option<Segment>, Error> + Send + Sync;

/// Tells the process that made the cache from its forked children.
pub(super) struct Home {
    word: &'static core::sync::atomic::AtomicUsize,
    value: usize,
}

impl Home {
    pub(super) fn new(word: Option<&'static core::sync::atomic::AtomicUsize>) -> Self {
        static CONSTANT: core::sync::atomic::AtomicUsize = core::sync::atomic::AtomicUsize::new(0);
        let word = word.unwrap_or(&CONSTANT);
        Self { word, value: word.load(Relaxed) }
    }

    #[inline]
    pub(super) fn is_here(&self) -> bool {
        self.word.load(Relaxed) == self.value
    }

    pub(super) fn require(&self) -> Result<(), Error> {
        if self.is_here() {
            return Ok(());
        }
        Err(Error::new(ErrorKind::WrongThread, "the cache belongs to the parent of this process")
            .with_cure("build a new cache after a fork"))
    }
}

/// An inbox that no notifier keeps.
pub(super) struct OwnInbox(pub NonNull<Inbox>, pub SideTables);

// SAFETY: an inbox is made of atomics.
unsafe impl Send for OwnInbox {}
// SAFETY: as above.
unsafe impl Sync for OwnInbox {}

impl Drop for OwnInbox {
    fn drop(&mut self) {
        // SAFETY: `Inbox::create` placed it, and its cache is over.
        unsafe { self.1.remove(self.0) }
    }
}

/// A hold on an entry: by a seat, or else counted in the entry.
#[derive(Clone, Copy)]
pub(super) struct Hold<'a> {
    pub entry: EntryRef,
    pub seat: Option<&'a Seat>,
}

/// What hits read comes first, and what misses write comes last.
#[repr(C)]
pub(super) struct Engine {
    pub home: Home,
    /// Whether a hit has no monitor or driver to ask first.
    pub is_direct: bool,
    pub is_running: AtomicBool,
    /// Whether this cache is one of its monitor's users.
    pub is_monitored: AtomicBool,
    pub way: Way,
    pub shortest_piece: AtomicUsize,
    pub front: Front,
    pub generation: AtomicUsize,
    pub options: Options,
    pub registrar: TableBox<dyn Keyed>,
    pub find_allocation: Option<TableBox<FindAllocation>>,
    pub tables: SideTables,
    pub ledger: Mutex<Ledger>,
    pub _inbox: Option<OwnInbox>,
}

impl Engine {
    /// The common hit, small enough to inline. `None` says nothing: [`hit`](Self::hit) may succeed.
    #[inline(always)]
    pub(super) fn quick_hit(&self, addr: usize, len: usize, access: Access) -> Option<Hold<'_>> {
        let front = &self.front;
        if !self.home.is_here() {
            return None;
        }
        if !self.is_direct {
            core::hint::cold_path();
            // SAFETY: this cache has started it.
            if !self.worth_asking(addr).is_some_and(|monitor| unsafe { monitor.catch_up() }) {
                return None;
            }
        }
        if front.inbox().has_news() {
            return None;
        }
        let (seat, flags) = (&front.seats.lane().seats[0], LIVE | rights(access));
        if let Some(entry) = front.tree.guess(addr)
            && seat.take(entry)
        {
            if entry.state.load(SeqCst) & (flags | KEEP | DEVICE) == flags | KEEP
                && entry.covers(addr, len)
            {
                self.count_hit(entry, Some(seat));
                return Some(Hold { entry, seat: Some(seat) });
            }
            self.back_out(entry, Some(seat));
        }
        self.host_hit(addr, len, flags)
    }

    /// The monitor, if there may be a hit and nothing else has to be asked.
    #[inline(never)]
    fn worth_asking(&self, addr: usize) -> Option<&dyn Monitor> {
        let may_hit = self.find_allocation.is_none() && self.front.tree.find(addr, Some).is_some();
        self.monitor().filter(|_| may_hit)
    }

    /// The rest of a quick hit: for a range of a rarer size, or a thread that has a guard already.
    #[inline(never)]
    fn host_hit(&self, addr: usize, len: usize, flags: usize) -> Option<Hold<'_>> {
        let entry = self.front.tree.find(addr, Some)?;
        self.secure(entry, flags, || !entry.has(DEVICE) && entry.covers(addr, len))
    }

    #[cold]
    fn back_out(&self, entry: EntryRef, seat: Option<&Seat>) {
        if self.let_go(Hold { entry, seat }) {
            self.tidy_quietly(Some(entry));
        }
    }

    /// Any hit, with no lock. The caller has read the inbox.
    pub(super) fn hit(&self, ask: &Ask) -> Option<Hold<'_>> {
        let (flags, shortest_piece) = (LIVE | ask.flags(), self.shortest_piece.load(Relaxed));
        self.front.tree.find(ask.addr, |entry| {
            if !entry.has(flags) || !ask.fits(entry, shortest_piece) {
                return None;
            }
            self.secure(entry, flags, || ask.accepts(entry, shortest_piece))
        })
    }

    /// Holds an entry that has `flags`, if it `will_do` once it can no longer change.
    #[inline(always)]
    fn secure(
        &self,
        entry: EntryRef,
        flags: usize,
        will_do: impl FnOnce() -> bool,
    ) -> Option<Hold<'_>> {
        // The last release of an entry that is not kept must be noticed, so that is counted.
        let seats = if entry.has(KEEP) { &self.front.seats.lane().seats[..] } else { &[] };
        let seat = seats.iter().find(|seat| seat.is_empty() && seat.take(entry));
        let is_held = match seat {
            Some(_) => entry.state.load(SeqCst) & (flags | KEEP) == flags | KEEP,
            None if entry.try_hold(flags) => true,
            None => return None,
        };
        if !is_held || !will_do() {
            self.back_out(entry, seat);
            return None;
        }
        self.count_hit(entry, seat);
        Some(Hold { entry, seat })
    }

    #[inline(always)]
    pub(super) fn count_hit(&self, entry: EntryRef, seat: Option<&Seat>) {
        match seat {
            Some(seat) => seat.count_hit(),
            None => drop(self.front.seats.lane().hits.fetch_add(1, Relaxed)),
        }
        if !self.front.is_stamped(&entry) {
            self.front.stamp(&entry);
        }
    }

    /// Ends a hold, and says whether [`tidy`](Self::tidy) is due.
    #[inline(always)]
    pub(super) fn let_go(&self, hold: Hold<'_>) -> bool {
        let is_counted = hold.seat.is_none_or(Seat::leave);
        (is_counted && hold.entry.let_go()) || self.front.inbox().has_news()
    }

    pub(super) fn release(&self, hold: Hold<'_>) -> Result<(), Error> {
        if self.let_go(hold) { self.tidy(Some(hold.entry)) } else { Ok(()) }
    }

    /// Takes in invalidations, and deregisters what they or a release have left idle.
    fn tidy(&self, released: Option<EntryRef>) -> Result<(), Error> {
        if !self.home.is_here() {
            return Ok(());
        }
        let mut ledger = self.lock();
        if let Some(entry) = released {
            ledger.settle(&self.front, entry);
        }
        self.reap(ledger)
    }

    /// A failure stays in the stats, and `flush` reports it.
    #[cold]
    pub(super) fn tidy_quietly(&self, released: Option<EntryRef>) {
        let _ = self.tidy(released);
    }

    /// The ledger, with every invalidation so far taken in.
    pub(super) fn lock(&self) -> MutexGuard<'_, Ledger> {
        let mut ledger = self.ledger.lock();
        ledger.read_inbox(&self.front);
        ledger
    }

    /// The monitor, if this cache is one of its users.
    #[inline]
    pub(super) fn monitor(&self) -> Option<&dyn Monitor> {
        match self.way {
            Way::Monitor(monitor) if self.is_monitored.load(Relaxed) => Some(monitor),
            _ => None,
        }
    }

    /// Whether the inbox has been told of everything that happened before this call.
    #[inline]
    pub(super) fn catch_up(&self) -> bool {
        // SAFETY: this cache has started it.
        self.monitor().is_none_or(|monitor| unsafe { monitor.catch_up() })
    }

    /// Checks a request, and says why it cannot be served.
    #[inline]
    pub(super) fn admit(&self, addr: usize, len: usize) -> Result<(), Error> {
        self.home.require()?;
        if !self.is_running.load(Relaxed) {
            self.ledger.lock().phase.require_running()?;
        }
        if len == 0 {
            return Err(Error::invalid("the range is empty"));
        }
        if addr == 0 || addr.checked_add(len).is_none() || len > isize::MAX as usize {
            return Err(Error::invalid("the range is null, or wraps around").with_request(len));
        }
        Ok(())
    }

    /// Makes sure that no stale entry can be hit for the range, and finds its device allocation.
    #[inline]
    pub(super) fn prepare(&self, ptr: *const u8, len: usize) -> Result<Option<Segment>, Error> {
        let allocation = self.find_allocation.as_ref().map_or(Ok(None), |find| find(ptr))?;
        if let Some(allocation) = &allocation {
            let offset = ptr.addr().checked_sub(allocation.addr());
            if offset.and_then(|offset| allocation.slice(offset, len)).is_none() {
                return Err(Error::invalid("the range runs out of its device allocation")
                    .with_request(len)
                    .with_limit("the allocation", allocation.len()));
            }
        } else if !self.catch_up() {
            self.front.inbox().post(ptr.addr(), len);
        }
        Ok(allocation)
    }
}
