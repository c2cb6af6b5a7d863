//! One process's part in a region: its locks, and the seat and chunks that it takes when needed.

use alloc::vec::Vec;

use super::atomic_bytes::AtomicBytes;
use super::chunks::Claims;
use super::errors::error;
use super::seats::{Locks, PeerId};
use super::shared_bytes::SharedBytes;
use super::view::View;
use crate::lifecycle::Phase;
use crate::{Error, ErrorKind, SideTables};

/// What a process privately knows of its seat. No method waits for another process.
#[derive(Debug)]
pub struct Membership<L> {
    phase: Phase,
    /// `None` once the region has been given up.
    locks: Option<L>,
    claims: Option<Claims>,
    has_had_endpoint: bool,
    /// Addresses that a peer still has on loan although their pool has ended.
    withheld: Vec<usize>,
}

impl<L: Locks> Membership<L> {
    /// It has no seat yet.
    pub fn new(locks: L) -> Self {
        let (phase, locks) = (Phase::Running, Some(locks));
        Self { phase, locks, claims: None, has_had_endpoint: false, withheld: Vec::new() }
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

    /// Claims chunks, on `node` if it can. If there is no room it first takes back what the dead owned.
    pub fn claim(
        &mut self,
        view: &View,
        len: usize,
        align: usize,
        node: u32,
    ) -> Result<SharedBytes, Error> {
        let (claims, locks) = self.seat(view)?;
        let (me, capacity) = (Some(claims.id()), view.heap().len());
        let found = claims.claim(view, len, align, node).or_else(|| {
            view.probe_all(locks, me);
            view.reclaim(locks, me);
            claims.claim(view, len, align, node)
        });
        found.ok_or_else(|| {
            error(ErrorKind::Exhausted, "the region has no free run of that length")
                .with_request(len)
                .with_limit("its capacity", capacity)
                .with_usage(capacity - view.free_chunks_count() * view.header().chunk_size)
                .with_cure("free some, trim the pools, or create a larger region")
        })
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
        name: &[u8],
        len: usize,
        node: u32,
    ) -> Result<AtomicBytes, Error> {
        let claimed = self.claim(view, View::area_footprint(len), 1, node)?;
        view.add_area(self.seat(view)?.0, claimed, name, len)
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
        let claimed = (len > 0).then(|| self.claim(view, len, 1, node)).transpose()?;
        self.has_had_endpoint = true;
        Ok((me, claimed))
    }

    pub(super) fn probe(&self, view: &View, seats: impl Iterator<Item = usize>) {
        let (Some(locks), mine) = (&self.locks, self.me().map(PeerId::seat)) else { return };
        seats.filter(|&seat| Some(seat) != mine).for_each(|seat| view.probe(locks, seat));
    }

    pub(super) fn reclaim(&self, view: &View) -> usize {
        self.locks.as_ref().map_or(0, |locks| view.reclaim(locks, self.me()))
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
