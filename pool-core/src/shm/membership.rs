//! One process's part in a region: its locks, and the seat and chunks that it takes when needed.

use alloc::vec::Vec;

use super::areas::NewArea;
use super::atomic_bytes::AtomicBytes;
use super::chunks::Claims;
use super::errors::error;
use super::objects::{Store, Table, tidy_as_guest};
use super::seats::{Locks, PeerId, Standing};
use super::shared_bytes::SharedBytes;
use super::view::View;
use crate::lifecycle::Phase;
use crate::{Error, ErrorKind, SideTables};

/// What an endpoint claims chunks for, which decides how much of the reserve it may take.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Need {
    /// It has a smaller claim to fall back on. This leaves half, and a failure disturbs no one.
    Preferred,
    /// Messages are slower without it. This leaves half. It disturbs no one if another has reported a
    /// shortage since its last failure, so that of many endpoints in a full region one keeps asking.
    Useful,
    /// A call fails without it.
    Essential,
}

/// What a process privately knows of its seat. No method waits for another process.
#[derive(Debug)]
pub struct Membership<L> {
    phase: Phase,
    /// `None` once the region has been given up.
    locks: Option<L>,
    claims: Option<Claims>,
    has_had_endpoint: bool,
    /// The region's count of shortages after the last [useful](Need::Useful) claim that failed.
    shortages_seen: Option<u32>,
    /// Addresses that a peer still has on loan although their pool has ended.
    withheld: Vec<usize>,
}

impl<L: Locks> Membership<L> {
    /// It has no seat yet.
    pub fn new(locks: L) -> Self {
        let (phase, locks) = (Phase::Running, Some(locks));
        Self {
            phase,
            locks,
            claims: None,
            has_had_endpoint: false,
            shortages_seen: None,
            withheld: Vec::new(),
        }
    }

    /// Claims are refused unless it is running.
    pub fn phase(&self) -> Phase {
        self.phase
    }

    /// Records a checkpoint event.
    pub fn set_phase(&mut self, phase: Phase) {
        self.phase = phase;
    }

    /// Its locks, unless the region has been given up.
    pub fn locks(&self) -> Result<&L, Error> {
        self.locks.as_ref().ok_or_else(given_up)
    }

    /// The number of chunks that it holds.
    pub fn chunk_count(&self) -> usize {
        self.claims.as_ref().map_or(0, Claims::count)
    }

    fn me(&self) -> Option<PeerId> {
        self.claims.as_ref().map(Claims::id)
    }

    /// The seat, which is taken on first use.
    fn seat(&mut self, view: &View) -> Result<(&mut Claims, &L), Error> {
        self.phase.require_running()?;
        let locks = self.locks.as_ref().ok_or_else(given_up)?;
        let claims = match self.claims.take() {
            Some(claims) => claims,
            None => Claims::new(view, SideTables::global(), || view.join(locks))?,
        };
        Ok((self.claims.insert(claims), locks))
    }

    /// Claims chunks, on `node` if it can, and leaves the endpoints' reserve. If there is no room it
    /// takes back what the dead owned, and failing that asks the living for what is idle.
    pub fn claim(
        &mut self,
        view: &View,
        len: usize,
        align: usize,
        node: u32,
    ) -> Result<SharedBytes, Error> {
        let claim = |claims: &mut Claims| claims.claim(view, len, align, node);
        self.claim_leaving(view, || view.reserved_chunks(), true, claim)
            .map_err(|it| it.with_request(len))
    }

    /// [`claim`](Self::claim) for an endpoint.
    pub(super) fn claim_for(
        &mut self,
        view: &View,
        need: Need,
        len: usize,
        node: u32,
    ) -> Result<SharedBytes, Error> {
        let left = || if need == Need::Essential { 0 } else { view.reserved_chunks() / 2 };
        let claim = |claims: &mut Claims| claims.claim_next(view, len, node);
        let insists = match need {
            Need::Preferred => false,
            Need::Useful => self.shortages_seen.is_none_or(|seen| seen == view.shortages()),
            Need::Essential => true,
        };
        self.claim_leaving(view, left, insists, claim).map_err(|error| {
            if need == Need::Useful {
                self.shortages_seen = Some(view.shortages());
            }
            error.with_request(len)
        })
    }

    fn claim_leaving(
        &mut self,
        view: &View,
        left: impl Fn() -> usize,
        insists: bool,
        claim: impl Fn(&mut Claims) -> Option<SharedBytes>,
    ) -> Result<SharedBytes, Error> {
        let mut why = "the region has no free run of that length";
        let mut attempt = |claims: &mut Claims| {
            let claimed = claim(claims)?;
            // Counted afterwards, so that rivals cannot take the reserve between them.
            // Objects leave only the last chunks, so where there are any those are the reserve.
            let left = left();
            let is_last = view.chunks_of(claimed).end > view.chunks().saturating_sub(left);
            if view.has_free_chunks(left) && !(is_last && matches!(Table::find(view), Ok(Some(_))))
            {
                return Some(claimed);
            }
            claims.release(view, claimed);
            why = "the region's last free chunks are kept for its endpoints' rings";
            None
        };
        if let Some(claimed) = attempt(self.seat(view)?.0) {
            return Ok(claimed);
        }
        if !insists {
            return Err(error(ErrorKind::Exhausted, why));
        }
        self.reclaim_all(view);
        if let Some(claimed) = attempt(self.seat(view)?.0) {
            return Ok(claimed);
        }
        view.report_shortage();
        let capacity = view.heap().len();
        Err(error(ErrorKind::Exhausted, why)
            .with_limit("its capacity", capacity)
            .with_usage(capacity - view.free_chunks_count() * view.header().chunk_size)
            .with_cure("free some, or create a larger region"))
    }

    /// Frees what [`claim`](Self::claim) gave, unless a part of it is withheld.
    pub fn release(&mut self, view: &View, bytes: SharedBytes) {
        let is_lent = self.withheld.iter().any(|at| at.wrapping_sub(bytes.addr()) < bytes.len());
        if !is_lent && let Some(claims) = &mut self.claims {
            claims.release(view, bytes);
        }
    }

    /// Keeps the chunks around `address` until the seat is reclaimed.
    pub(super) fn withhold(&mut self, address: usize) {
        self.withheld.push(address);
    }

    /// Makes an area, or returns the one that another process has just made under that name.
    pub fn add_area(
        &mut self,
        view: &View,
        area: NewArea<'_>,
        node: u32,
    ) -> Result<AtomicBytes, Error> {
        let (len, align) = area.footprint();
        let claimed = self.claim(view, len, align, node)?;
        view.add_area(self.seat(view)?.0, claimed, area)
    }

    /// Enters the table of objects, which a seat does once.
    pub fn enter(&mut self, view: &View, table: Table) -> Result<Store, Error> {
        Ok(Store::new(table, self.seat(view)?.0.id()))
    }

    /// Frees what objects no longer need. With no seat of its own, it takes one meanwhile.
    fn tidy_objects(&self, view: &View) {
        let table = Table::find(view).ok().flatten().filter(Table::is_untidy);
        let (Some(table), Some(locks)) = (table, &self.locks) else { return };
        if let Some(me) = self.me() {
            tidy_as_guest(&table, me);
        } else if let Ok(guest) = view.join(locks) {
            tidy_as_guest(&table, guest);
            view.leave(locks, guest);
        }
    }

    /// The seat, for the one endpoint that it ever has. It also claims `len` bytes.
    pub(super) fn seat_endpoint(
        &mut self,
        view: &View,
        len: usize,
        node: u32,
    ) -> Result<(PeerId, Option<SharedBytes>), Error> {
        let me = self.seat(view)?.0.id();
        if self.has_had_endpoint {
            return Err(error(ErrorKind::AlreadyExists, "this seat has had its endpoint")
                .with_cure("take another with `Region::reopen`"));
        }
        let claimed = (len > 0).then(|| self.claim_for(view, Need::Essential, len, node));
        let claimed = claimed.transpose()?;
        self.has_had_endpoint = true;
        Ok((me, claimed))
    }

    pub(super) fn probe(&mut self, view: &View, seats: impl Iterator<Item = usize>) {
        self.claims.iter_mut().for_each(Claims::rewind);
        let (Some(locks), mine) = (&self.locks, self.me().map(PeerId::seat)) else { return };
        seats.filter(|&seat| Some(seat) != mine).for_each(|seat| view.probe(locks, seat));
    }

    pub(super) fn reclaim(&self, view: &View) -> usize {
        self.locks.as_ref().map_or(0, |locks| view.reclaim(locks, self.me()))
    }

    /// Frees the seat of a peer that is gone, or else those of its chunks that no one needs.
    pub(super) fn reclaim_from(&self, view: &View, gone: PeerId) {
        if let Some(locks) = &self.locks
            && self.me().is_none_or(|me| me.seat() != gone.seat())
            && view.tenant(gone.seat()) == Some((gone, Standing::Gone))
            && !view.reclaim_seat(locks, gone)
        {
            view.free_remains(locks, gone, false);
        }
    }

    /// Looks for the dead, and frees all of theirs that no one needs. It counts the seats freed.
    pub fn reclaim_all(&self, view: &View) -> usize {
        let Some(locks) = &self.locks else { return 0 };
        view.probe_all(locks, self.me());
        let freed = view.reclaim(locks, self.me());
        view.gone_tenants(self.me()).for_each(|gone| view.free_remains(locks, gone, true));
        self.tidy_objects(view);
        freed
    }

    /// Says that it has a pool or an endpoint, which give back what is idle in a shortage.
    pub fn promise_answers(&self, view: &View, process: u32) {
        self.me().into_iter().for_each(|me| view.promise_answers(me, process));
    }

    /// Says that what was idle has gone back, as of that [count](View::shortages).
    pub fn answer_shortages(&self, view: &View, shortages: u32) {
        self.me().into_iter().for_each(|me| view.answer_shortages(me, shortages));
    }

    /// Gives up the seat, and returns the locks the first time.
    pub fn leave(&mut self, view: &View) -> Option<L> {
        let locks = self.locks.take()?;
        if let Some(claims) = self.claims.take() {
            view.leave(&locks, claims.id());
        }
        Some(locks)
    }

    /// Drops the locks without writing to the region, which to its peers is a death.
    pub fn abandon(&mut self) {
        (self.locks, self.claims) = (None, None);
    }
}

fn given_up() -> Error {
    error(ErrorKind::WrongState, "the region has been given up").with_cure("join a new one")
}
