//! The peers that an endpoint sends to: how each link opens, fails and ends.

use alloc::boxed::Box;
use alloc::collections::VecDeque;
use alloc::sync::Arc;
use alloc::vec::Vec;

use super::lent::LoanFence;
use super::out_link::{Common, OutLink};
use super::reports::{Departure, gone};
use super::settings::Settings;
use crate::shm::errors::{Damage, error};
use crate::shm::membership::Need;
use crate::shm::platform::{ForkGuard, Platform};
use crate::shm::seats::{PeerId, Standing};
use crate::{Error, ErrorKind};

/// What is known of the tenant of one seat.
#[derive(Default)]
struct Peer {
    /// Its id, while a new message needs nothing but room in the ring.
    ready: Option<PeerId>,
    link: Option<Box<OutLink>>,
    id: Option<PeerId>,
    is_removed: bool,
    /// Whether its seat is among the busy ones.
    is_busy: bool,
    /// Why nothing more can be sent to it.
    failure: Option<Box<Error>>,
}

pub(super) struct Peers<P> {
    /// By seat, up to the highest that has been added. It is empty once the endpoint has ended.
    peers: Vec<Peer>,
    /// The seats whose links wait for something from their peers. Each has a link.
    busy: Vec<usize>,
    departures: VecDeque<Departure>,
    me: PeerId,
    platform: Arc<P>,
}

fn removed(peer: PeerId) -> Error {
    error(ErrorKind::PeerGone, "the peer has been removed")
        .with_detail(peer)
        .with_cure("add it again")
}

impl<P: Platform> Peers<P> {
    pub(super) fn new(platform: Arc<P>, me: PeerId) -> Self {
        Self { peers: Vec::new(), busy: Vec::new(), departures: VecDeque::new(), me, platform }
    }

    #[inline]
    pub(super) fn me(&self) -> PeerId {
        self.me
    }

    #[inline]
    pub(super) fn platform(&self) -> &Arc<P> {
        &self.platform
    }

    /// The link to `id`, if a message may go straight into it.
    #[inline(always)]
    pub(super) fn ready(&mut self, id: PeerId) -> Option<&mut OutLink> {
        let peer = self.peers.get_mut(id.seat()).filter(|peer| peer.ready == Some(id))?;
        peer.link.as_deref_mut().filter(|link| link.writer().is_open())
    }

    /// The next send to this seat must [`connect`](Self::connect) first.
    #[inline]
    pub(super) fn clear_ready(&mut self, seat: usize) {
        self.peers[seat].ready = None;
    }

    pub(super) fn clear_all_ready(&mut self) {
        self.peers.iter_mut().for_each(|peer| peer.ready = None);
    }

    /// Lets sends go straight into a link that has just been connected, if its queue is empty.
    pub(super) fn set_ready(&mut self, id: PeerId) {
        self.peers[id.seat()].ready = self.link(id.seat()).is_clear().then_some(id);
    }

    /// The link of a seat that is busy, or has just been connected.
    #[inline]
    pub(super) fn link(&mut self, seat: usize) -> &mut OutLink {
        self.peers[seat].link.as_deref_mut().expect("the peer was connected")
    }

    pub(super) fn link_to(&self, id: PeerId) -> Option<&OutLink> {
        self.get(id)?.link.as_deref()
    }

    pub(super) fn links(&self) -> impl Iterator<Item = &OutLink> {
        self.peers.iter().filter_map(|peer| peer.link.as_deref())
    }

    /// Each link with its seat.
    pub(super) fn links_mut(&mut self) -> impl Iterator<Item = (usize, &mut OutLink)> {
        let seats = self.peers.iter_mut().enumerate();
        seats.filter_map(|(seat, peer)| Some((seat, peer.link.as_deref_mut()?)))
    }

    fn get(&self, id: PeerId) -> Option<&Peer> {
        self.peers.get(id.seat()).filter(|peer| peer.id == Some(id))
    }

    /// One more than the highest seat that has been added.
    pub(super) fn seats_seen(&self) -> usize {
        self.peers.len()
    }

    /// Whether the tenant of `seat` is one whose departure would be reported.
    pub(super) fn watches(&self, seat: usize) -> bool {
        self.peers.get(seat).is_some_and(|peer| peer.id.is_some() && peer.failure.is_none())
    }

    pub(super) fn is_removed(&self, id: PeerId) -> bool {
        self.get(id).is_some_and(|peer| peer.is_removed)
    }

    #[inline]
    pub(super) fn has_failed(&self, seat: usize) -> bool {
        self.peers[seat].failure.is_some()
    }

    #[inline]
    pub(super) fn busy(&self) -> &[usize] {
        &self.busy
    }

    #[inline]
    pub(super) fn mark_busy(&mut self, seat: usize) {
        if !core::mem::replace(&mut self.peers[seat].is_busy, true) {
            self.busy.push(seat);
        }
    }

    /// Takes a seat off the busy list, and puts the last in its place.
    #[inline]
    pub(super) fn unmark_busy(&mut self, index: usize) {
        self.peers[self.busy.swap_remove(index)].is_busy = false;
    }

    #[inline]
    pub(super) fn departure_count(&self) -> usize {
        self.departures.len()
    }

    #[inline]
    pub(super) fn pop_departure(&mut self) -> Option<Departure> {
        self.departures.pop_front()
    }

    pub(super) fn push_departure(&mut self, departure: Departure) {
        self.departures.push_back(departure);
    }

    /// Starts to keep track of `id`, and fails if nothing can be sent to it.
    fn track(&mut self, id: PeerId, common: &mut Common) -> Result<&mut Peer, Error> {
        if self.platform.view().standing(id) != Standing::Open {
            return Err(gone(self.platform.view(), id));
        }
        if self.get(id).is_none() {
            if self.peers.len() <= id.seat() {
                self.peers.resize_with(id.seat() + 1, Peer::default);
            }
            self.review(id.seat(), common);
            // Only damage makes a seat change hands while its last tenant still has our ring.
            if self.peers[id.seat()].link.is_some() {
                return Err(Damage("a seat has two tenants").into());
            }
            self.peers[id.seat()] = Peer { id: Some(id), ..Peer::default() };
        }
        let peer = &mut self.peers[id.seat()];
        peer.failure.as_deref().cloned().map_or(Ok(peer), Err)
    }

    /// Says whether `id` can be sent to.
    pub(super) fn add(&mut self, id: PeerId, common: &mut Common) -> bool {
        self.track(id, common).map(|peer| peer.is_removed = false).is_ok()
    }

    /// Fails what is pending for `id`, if it has been added, and all later sends.
    pub(super) fn remove(&mut self, id: PeerId, common: &mut Common) {
        if let Some(peer) = self.peers.get_mut(id.seat()).filter(|peer| peer.id == Some(id)) {
            (peer.is_removed, peer.ready) = (true, None);
            common.fail(peer.link.iter_mut().flat_map(|link| link.take_pending()), &removed(id));
        }
    }

    /// Makes sure of a link to `id`. The first time, that claims a ring and offers it.
    pub(super) fn connect(
        &mut self,
        id: PeerId,
        settings: &Settings,
        common: &mut Common,
    ) -> Result<(), Error> {
        let peer = self.track(id, common)?;
        if peer.is_removed {
            return Err(removed(id));
        }
        if peer.link.is_none() {
            let view = self.platform.view();
            let (capacity, endpoints) = (view.heap().len(), view.roster().open);
            common.free.fit(capacity, endpoints);
            let (least, preferred) = settings.ring_sizes(capacity, endpoints);
            let is_larger = preferred > least.max(view.header().chunk_size);
            let ring = match is_larger.then(|| self.platform.claim_for(Need::Preferred, preferred))
            {
                Some(Ok(ring)) => ring,
                _ => self.platform.claim_for(Need::Essential, least)?,
            };
            let writer = view.offer_ring(self.me, id, ring);
            let link = OutLink::new(writer, view.max_message(id), settings.longest_inline());
            self.peers[id.seat()].link = Some(Box::new(link));
            event!(debug, "{} opened a ring to {id}", self.me);
        }
        Ok(())
    }

    /// Fails the link of a peer that has broken the protocol, and returns the error.
    #[cold]
    pub(super) fn fail_damaged(
        &mut self,
        seat: usize,
        damage: Damage,
        common: &mut Common,
    ) -> Error {
        let Some(id) = self.peers[seat].id else { return damage.into() };
        let error = Error::from(damage).with_detail(id);
        self.departures.push_back((id, Some(error.clone())));
        self.fail(seat, &error, common);
        error
    }

    fn fail(&mut self, seat: usize, why: &Error, common: &mut Common) {
        let peer = &mut self.peers[seat];
        (peer.ready, peer.failure) = (None, Some(Box::new(why.clone())));
        common.retry.note_room();
        common.fail(peer.link.iter_mut().flat_map(|link| link.take_pending()), why);
    }

    pub(super) fn review_all(&mut self, common: &mut Common) {
        (0..self.peers.len()).for_each(|seat| self.review(seat, common));
    }

    /// Fails the sends to a peer that is no longer open, and frees its link once it is done with it.
    fn review(&mut self, seat: usize, common: &mut Common) {
        let (peer, view) = (&self.peers[seat], self.platform.view());
        let Some(id) = peer.id else { return };
        let is_done = peer.link.as_ref().is_some_and(|link| view.is_done(id, link.writer().ring()));
        let is_open = view.standing(id) == Standing::Open;
        if peer.failure.is_none() && (is_done || !is_open) {
            let why = gone(view, id);
            if !peer.is_removed {
                self.departures.push_back((id, is_open.then(|| why.clone())));
            }
            self.fail(seat, &why, common);
        }
        if let Some(link) = self.peers[seat].link.take_if(|_| is_done) {
            if let Some(index) = self.busy.iter().position(|&busy| busy == seat) {
                self.unmark_busy(index);
            }
            let (view, claims) = (self.platform.view(), link.writer().claims());
            link.end(common, &gone(view, id));
            view.withdraw_offer(self.me, id);
            claims.for_each(|claimed| self.platform.release(claimed));
        }
    }

    /// Fails everything. The rings stay with the seat, for their receivers to finish reading.
    pub(super) fn close(&mut self, common: &mut Common) {
        self.busy.clear();
        let peers = core::mem::take(&mut self.peers);
        if !self.platform.fork_guard().is_current() {
            return;
        }
        let (why, mut unsent) =
            (error(ErrorKind::WrongState, "the endpoint ended first"), Vec::new());
        for Peer { link, id, .. } in peers {
            let (Some(mut link), Some(peer)) = (link, id) else { continue };
            unsent.extend(link.take_pending());
            link.orphan_loans(common, &why, |writer, slot, address| {
                Box::new(LoanFence { platform: self.platform.clone(), writer, peer, slot, address })
            });
        }
        common.fail(unsent, &why);
    }
}
