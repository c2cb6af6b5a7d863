//! The life of a ring: its sender offers it, its receiver takes it up, and says when it is done.
//!
//! A ring lies in its sender's chunks. Until the receiver is done or gone they are not reclaimed,
//! which keeps a dead sender's last messages and its loans intact.

use super::errors::Damage;
use super::ring::{self, CONTROL_LEN, Ends, Reader, Writer};
use super::seats::{PeerId, Standing};
use super::shared_bytes::SharedBytes;
use super::step::step;
use super::view::View;
use crate::sync::atomic::Ordering::{Acquire, Relaxed, Release};

impl View {
    /// Makes `claimed` the ring from `me` to `peer`.
    pub fn offer_ring(&self, me: PeerId, peer: PeerId, claimed: SharedBytes) -> Writer {
        let writer = Writer::new(claimed, self.ends(me, peer), peer);
        let (addressee, chunk) = self.offer(me.seat(), peer.seat());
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

    /// Whether a survivor has yet to read a message of `gone`, or holds one of its buffers.
    pub(super) fn is_needed(&self, gone: PeerId) -> bool {
        self.tenants().any(|(receiver, _)| {
            let (addressee, chunk) = self.offer(gone.seat(), receiver.seat());
            addressee.load(Acquire) == receiver.to_bits()
                && (self.ring_at(chunk.load(Relaxed), gone))
                    .is_some_and(|ring| !self.is_done(receiver, ring))
        })
    }

    pub(super) fn withdraw_offers(&self, seat: usize) {
        for receiver in 0..self.header().seats {
            let (addressee, _) = self.offer(seat, receiver);
            if addressee.load(Relaxed) != 0 {
                addressee.store(0, Release);
                step("reclaim: offer");
            }
        }
    }

    fn ring_at(&self, chunk: u32, sender: PeerId) -> Option<SharedBytes> {
        let start = self.at_chunk(chunk)?;
        let ring = start.get(0, ring::stated_len(start, sender)?.into())?;
        (ring.len() >= CONTROL_LEN + ring::MIN_DATA_LEN).then_some(ring)
    }

    fn ends(&self, me: PeerId, peer: PeerId) -> Ends {
        Ends { me, heap: self.heap(), bell: self.bell(peer.seat()), state: self.state(peer.seat()) }
    }
}
