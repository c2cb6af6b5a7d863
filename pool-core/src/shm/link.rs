//! The life of a ring: its sender offers it, its receiver takes it up, and says when it is done.
//!
//! A ring lies in its sender's chunks. Until the receiver is done or gone they are not reclaimed,
//! which keeps a dead sender's last messages and its loans intact.

use super::bell::ones;
use super::errors::Damage;
use super::ring::{self, CONTROL_LEN, Ends, Reader, Writer};
use super::seats::{PeerId, Standing};
use super::shared_bytes::{SharedBytes, Word};
use super::step::step;
use super::view::{OFFERED, View};
use crate::sync::atomic::Ordering::{Acquire, Relaxed, Release};

impl View {
    /// Makes `claimed` the ring from `me` to `peer`.
    pub fn offer_ring(&self, me: PeerId, peer: PeerId, claimed: SharedBytes) -> Writer {
        let writer = Writer::new(claimed, self.ends(me, peer), peer);
        let (addressee, chunk) = self.offer(me.seat(), peer.seat());
        let (offered, bit) = self.offered(me.seat(), peer.seat());
        offered.fetch_or(bit, Relaxed);
        chunk.store(self.chunks_of(claimed).start as u32, Relaxed);
        step("connect: placed");
        // Release: the addressee sees the ring set up.
        addressee.store(peer.to_bits(), Release);
        step("connect: offered");
        writer
    }

    /// Takes back the offer to a receiver that [`is_done`](Self::is_done).
    pub fn withdraw_offer(&self, me: PeerId, peer: PeerId) {
        self.offer(me.seat(), peer.seat()).0.store(0, Release);
        step("disconnect: withdrawn");
    }

    /// Takes up the ring from `peer` to `me`, if there is one. It can be taken up only once.
    pub fn accept_ring(&self, me: PeerId, peer: PeerId) -> Result<Option<Reader>, Damage> {
        let (addressee, chunk) = self.offer(peer.seat(), me.seat());
        // An offer to us pins its sender's tenure, so the seat is read after the offer.
        if addressee.load(Acquire) != me.to_bits()
            || self.tenant(peer.seat()).is_none_or(|(tenant, _)| tenant != peer)
        {
            return Ok(None);
        }
        let ring = self.ring_at(chunk.load(Relaxed), peer);
        let ring = ring.ok_or(Damage("a peer offers a ring that is not its own"))?;
        Ok(Some(Reader::new(ring, self.ends(me, peer))))
    }

    /// Whether `receiver` will never again touch `ring`, or anything sent through it.
    pub fn is_done(&self, receiver: PeerId, ring: SharedBytes) -> bool {
        // The standing is read first: a receiver takes rings up only while it is open.
        match (self.standing(receiver), ring::reader_state(ring)) {
            (Standing::Gone, _) | (_, ring::DONE) => true,
            (standing, reader_state) => standing == Standing::Closed && reader_state != ring::HELD,
        }
    }

    /// The word and bit, of 64 in all, that `sender` sets before it offers a ring to `receiver`.
    fn offered(&self, sender: usize, receiver: usize) -> (Word, u32) {
        (self.record(sender).word(OFFERED + receiver / 32 % 2 * 4), 1 << (receiver % 32))
    }

    /// Which of the 32 seats around `receiver` may have an offer from `sender`. In a large region a
    /// sender's offers lie on a page each, so the others are not read.
    fn maybe_offered(&self, sender: usize, receiver: usize) -> u32 {
        let is_noted = self.keeps_full_record(sender);
        if is_noted { self.offered(sender, receiver).0.load(Relaxed) } else { u32::MAX }
    }

    /// The seats to which `sender` offers a ring, in order, each with the addressee.
    fn offers_from(&self, sender: usize) -> impl Iterator<Item = (usize, u32)> {
        let seats = self.header().seats;
        let group =
            move |first| ones(self.maybe_offered(sender, first)).map(move |bit| first + bit);
        let receivers = (0..seats).step_by(32).flat_map(group).filter(move |&seat| seat < seats);
        let offers = receivers.map(move |seat| (seat, self.offer(sender, seat).0.load(Acquire)));
        offers.filter(|&(_, addressee)| addressee != 0)
    }

    /// Whether either seat offers the other a ring. It is cheap for one `first` and every `second`.
    pub(super) fn are_linked(&self, first: usize, second: usize) -> bool {
        let is_offered = |sender, receiver| self.offer(sender, receiver).0.load(Relaxed) != 0;
        is_offered(second, first)
            || self.maybe_offered(first, second) >> (second % 32) & 1 != 0
                && is_offered(first, second)
    }

    /// The rings of `gone` that a survivor has yet to read, or has a loan from, by seat.
    pub(super) fn needed_rings(&self, gone: PeerId) -> impl Iterator<Item = (PeerId, SharedBytes)> {
        self.offers_from(gone.seat()).filter_map(move |(seat, addressee)| {
            let (receiver, _) = self.tenant(seat).filter(|(it, _)| it.to_bits() == addressee)?;
            let ring = self.ring_at(self.offer(gone.seat(), seat).1.load(Relaxed), gone);
            Some((receiver, ring.filter(|&ring| !self.is_done(receiver, ring))?))
        })
    }

    pub(super) fn is_needed(&self, gone: PeerId) -> bool {
        self.needed_rings(gone).next().is_some()
    }

    /// Takes back the offers of a seat whose claim lock the caller holds, to the `chosen` seats.
    pub(super) fn withdraw_offers(&self, seat: usize, chosen: impl Fn(usize) -> bool) {
        for (receiver, _) in self.offers_from(seat).filter(|&(receiver, _)| chosen(receiver)) {
            self.offer(seat, receiver).0.store(0, Release);
            step("reclaim: offer");
        }
    }

    fn ring_at(&self, chunk: u32, sender: PeerId) -> Option<SharedBytes> {
        let start = self.at_chunk(chunk)?;
        let ring = start.get(0, ring::stated_len(start, sender)?.into())?;
        (ring.len() >= CONTROL_LEN + ring::MIN_DATA_LEN).then_some(ring)
    }

    fn ends(&self, me: PeerId, peer: PeerId) -> Ends {
        let (bell, state) = (self.bell(peer.seat()), self.state(peer.seat()));
        Ends { me, heap: self.heap(), chunk_shift: self.header().chunk_size.ilog2(), bell, state }
    }
}
