//! The sending half of an endpoint: it keeps its links supplied with fragments, and drains them.

use alloc::sync::Arc;
use alloc::vec::Vec;

use super::fragments::Fragment;
use super::free_lists::{Class, FreeLists, Slot};
use super::out_link::{Common, OutLink};
use super::out_ring::Sent;
use super::payload::{Pending, Unsent};
use super::peers::Peers;
use super::settings::Settings;
use super::status::Status;
use super::supply::Supply;
use crate::lifecycle::Phase;
use crate::shm::errors::{Damage, error};
use crate::shm::membership::Need;
use crate::shm::platform::{ForkGuard, Platform};
use crate::shm::ring::Writer;
use crate::shm::seats::PeerId;
use crate::{Error, ErrorKind};

pub(super) struct Outgoing<P: Platform> {
    peers: Peers<P>,
    status: Status<P::ForkGuard>,
    common: Common,
    supply: Supply<P>,
    settings: Settings,
}

impl<P: Platform> Outgoing<P> {
    /// Takes the platform's seat, and claims the first fragments.
    pub(super) fn new(platform: &Arc<P>, settings: Settings) -> Result<Self, Error> {
        let view = platform.view();
        let len = FreeLists::first_claim(&settings, view.heap().len() / view.header().seats);
        // Fragments that no one asked for are no reason to fail.
        let needed = if settings.fitted.initial_fragments { 0 } else { len };
        let (me, mut claimed) = platform
            .with_room(|| platform.membership()?.seat_endpoint(view, needed, platform.node()))?;
        if len > needed {
            claimed = platform.claim_for(Need::Preferred, len).ok();
        }
        platform.membership()?.promise_answers(view, platform.process());
        event!(debug, "{me} opened its endpoint");
        let (completions, retry) = Default::default();
        Ok(Self {
            peers: Peers::new(platform.clone(), me),
            status: Status::new(platform.fork_guard().clone()),
            common: Common { free: FreeLists::new(&settings, claimed), completions, retry },
            supply: Supply::new(platform.clone()),
            settings,
        })
    }

    #[inline]
    pub(super) fn peers(&self) -> &Peers<P> {
        &self.peers
    }

    #[inline]
    pub(super) fn peers_mut(&mut self) -> &mut Peers<P> {
        &mut self.peers
    }

    #[inline]
    pub(super) fn status(&self) -> &Status<P::ForkGuard> {
        &self.status
    }

    #[inline]
    pub(super) fn settings(&self) -> &Settings {
        &self.settings
    }

    pub(super) fn fragment_count(&self) -> usize {
        self.common.free.count()
    }

    /// The link to `peer`, if a message may go straight into it.
    #[inline(always)]
    pub(super) fn ready(&mut self, peer: PeerId) -> Option<&mut OutLink> {
        self.peers.ready(peer).filter(|_| self.status.fork_guard().is_surely_current())
    }

    pub(super) fn add(&mut self, peer: PeerId) -> bool {
        self.status.require_usable().is_ok() && self.peers.add(peer, &mut self.common)
    }

    pub(super) fn remove(&mut self, peer: PeerId) {
        self.add(peer);
        self.peers.remove(peer, &mut self.common);
    }

    pub(super) fn set_streaming(&mut self, peer: PeerId, is_streaming: bool) {
        if self.peers.link_to(peer).is_some() {
            self.peers.clear_ready(peer.seat());
            self.peers.link(peer.seat()).set_streaming(is_streaming);
        }
    }

    /// Makes sure of a link to `peer` that takes `len` bytes, and returns its seat.
    #[inline]
    pub(super) fn reach(&mut self, peer: PeerId, len: usize) -> Result<usize, Error> {
        if self.ready(peer).is_none() {
            self.connect(peer)?;
        }
        let most = self.peers.link(peer.seat()).max_message();
        if len > most {
            return Err(error(ErrorKind::TooLarge, "the message is too long")
                .with_request(len)
                .with_limit("the peer's max_message", most)
                .with_cure("hand a buffer over instead"));
        }
        Ok(peer.seat())
    }

    #[inline(never)]
    fn connect(&mut self, peer: PeerId) -> Result<(), Error> {
        self.status.require_usable()?;
        match self.peers.connect(peer, &self.settings, &mut self.common) {
            Err(error) if error.kind() == ErrorKind::Exhausted => {
                self.release_fragments();
                let platform = self.peers.platform().clone();
                platform
                    .with_room(|| self.peers.connect(peer, &self.settings, &mut self.common))?;
            }
            outcome => outcome?,
        }
        self.drain(peer.seat())?;
        self.peers.set_ready(peer);
        Ok(())
    }

    /// Whether a new message to a seat that has been reached would be next in line.
    #[inline]
    pub(super) fn is_clear(&mut self, seat: usize) -> bool {
        self.peers.link(seat).is_clear()
    }

    /// Sends as much of a message as there is room for, and says whether that was all.
    #[inline]
    pub(super) fn push(
        &mut self,
        seat: usize,
        tag: u8,
        unsent: &mut Unsent<'_>,
    ) -> Result<bool, Error> {
        self.with_fragments(seat, |link, common, is_exhausted| {
            link.ring().push(tag, unsent, &mut common.free, is_exhausted)
        })
    }

    /// Repeats `attempt` for as long as all it lacks can be claimed.
    #[inline]
    fn with_fragments(
        &mut self,
        seat: usize,
        mut attempt: impl FnMut(&mut OutLink, &mut Common, bool) -> Result<Sent, Damage>,
    ) -> Result<bool, Error> {
        let mut is_exhausted = false;
        loop {
            let link = self.peers.link(seat);
            match attempt(link, &mut self.common, is_exhausted) {
                Ok(Sent::All) => return Ok(true),
                Ok(Sent::NeedsFragment(class)) => {
                    is_exhausted =
                        !self.supply.refill(class, &mut self.peers, &mut self.common.free);
                }
                Ok(Sent::NeedsLoanTable) => self.claim_loan_table(seat),
                Ok(Sent::Blocked) => {
                    link.block();
                    self.peers.mark_busy(seat);
                    return Ok(false);
                }
                Err(damage) => return Err(self.peers.fail_damaged(seat, damage, &mut self.common)),
            }
        }
    }

    #[cold]
    fn claim_loan_table(&mut self, seat: usize) {
        let table = self.peers.platform().claim_for(Need::Useful, Writer::LOAN_TABLE_LEN);
        self.peers.link(seat).ring().writer_mut().set_loan_table(table.ok());
    }

    /// Gives the region all the fragments that are not in use.
    pub(super) fn release_fragments(&mut self) {
        self.supply.release(&mut self.peers, &mut self.common.free);
    }

    /// Gives it the idle ones, if a trim `is_due`. It is called at each probe.
    pub(super) fn age_fragments(&mut self, is_due: bool) {
        self.supply.age(&mut self.peers, &mut self.common.free, is_due);
    }

    /// A fragment for the caller to fill.
    pub(super) fn fragment(&mut self, len: usize) -> Result<Fragment<P>, Error> {
        self.status.require_usable()?;
        let (class, largest) = (self.common.free.class_for(len), self.common.free.largest());
        if len > largest {
            return Err(error(ErrorKind::TooLarge, "no fragment is that large")
                .with_request(len)
                .with_limit("max_fragment", largest));
        }
        if !self.common.free.has(class) {
            self.supply.refill(class, &mut self.peers, &mut self.common.free);
        }
        let slot = self.common.free.pop(class).map_or_else(|| self.last_resort(class), Ok)?;
        Ok(Fragment::new(slot, len, self.supply.dropped()))
    }

    #[cold]
    fn last_resort(&mut self, class: Class) -> Result<Slot, Error> {
        let (platform, free) = (&**self.peers.platform(), &mut self.common.free);
        match platform.with_room(|| free.last_resort(class, platform)) {
            Ok(Some(slot)) => Ok(slot),
            outcome => Err(self.out_of_fragments(outcome.err())),
        }
    }

    /// Sends a fragment to a seat that has been reached. One that would have to wait is copied into
    /// the queue, so that a peer which does not read cannot tie it up there.
    #[inline]
    pub(super) fn send_fragment(
        &mut self,
        seat: usize,
        tag: u8,
        fragment: &mut Fragment<P>,
    ) -> Result<(), Error> {
        let (link, bytes) = (self.peers.link(seat), fragment.bytes());
        if link.is_clear() {
            match link.ring().send_filled(
                tag,
                (fragment.slot(), bytes.len()),
                &mut self.common.free,
            ) {
                Ok(true) => return Ok(_ = fragment.take_slot()),
                Ok(false) => {}
                Err(damage) => return Err(self.peers.fail_damaged(seat, damage, &mut self.common)),
            }
        }
        self.admit(seat, bytes.len())?;
        let copy = Pending::copy_of(tag, bytes)?;
        self.common.free.push(fragment.take_slot());
        self.enqueue(seat, copy);
        Ok(())
    }

    #[inline]
    pub(super) fn owns(&self, fragment: &Fragment<P>) -> bool {
        fragment.belongs_to(self.supply.dropped())
    }

    /// The error for a caller who finds no fragment, and may now wait for one.
    #[cold]
    fn out_of_fragments(&mut self, shortage: Option<Error>) -> Error {
        let links = self.peers.links_mut();
        let holders = links.filter_map(|(seat, link)| link.ring().has_in_flight().then_some(seat));
        for seat in holders.collect::<Vec<_>>() {
            self.peers.link(seat).block();
            self.peers.mark_busy(seat);
        }
        if !self.peers.busy().is_empty() {
            return self.refuse("every fragment is in flight");
        }
        shortage.unwrap_or_else(|| {
            error(ErrorKind::Exhausted, "the caller holds every fragment of that size")
                .with_count_limit("max_fragments", self.settings.max_fragments)
        })
    }

    #[cold]
    pub(super) fn refuse(&mut self, why: &'static str) -> Error {
        self.common.retry.note_refusal();
        error(ErrorKind::WouldBlock, why).with_cure("make progress, and try again")
    }

    /// Fails unless the queue takes one more send, of `copied` bytes.
    pub(super) fn admit(&mut self, seat: usize, copied: usize) -> Result<(), Error> {
        let Settings { max_pending, max_pending_bytes, .. } = self.settings;
        let link = self.peers.link(seat);
        let (count, bytes) = (link.pending_count(), link.pending_bytes());
        if count >= max_pending.max(1) {
            Err(self
                .refuse("the peer's queue is full")
                .with_count_limit("max_pending", max_pending))
        } else if count > 0 && copied > max_pending_bytes.saturating_sub(bytes) {
            let error = self.refuse("the peer's queue is full").with_request(copied);
            Err(error.with_limit("max_pending_bytes", max_pending_bytes).with_usage(bytes))
        } else {
            Ok(())
        }
    }

    /// Queues a send, and sends what it can. Damage found on the way fails it with the rest.
    pub(super) fn enqueue(&mut self, seat: usize, pending: Pending) {
        /// Records what is left, even if the caller's `as_ref` panics.
        struct Queued<'a, P: Platform>(&'a mut Outgoing<P>, usize);

        impl<P: Platform> Drop for Queued<'_, P> {
            #[inline]
            fn drop(&mut self) {
                let (peers, seat) = (&mut self.0.peers, self.1);
                let link = peers.link(seat);
                let (is_clear, has_loans) = (link.is_clear(), link.loan_count() > 0);
                if !is_clear {
                    peers.clear_ready(seat);
                }
                if !is_clear || has_loans {
                    peers.mark_busy(seat);
                }
            }
        }

        let link = self.peers.link(seat);
        link.enqueue(pending);
        let (is_first, queued) = (link.pending_count() == 1, Queued(self, seat));
        if is_first {
            let _ = queued.0.drain(seat);
        }
    }

    fn drain(&mut self, seat: usize) -> Result<(), Error> {
        while self.peers.link(seat).can_drain()
            && self.with_fragments(seat, OutLink::push_pending)?
        {}
        Ok(())
    }

    #[inline]
    pub(super) fn is_idle(&self) -> bool {
        self.peers.busy().len() | self.common.completions.len() | self.peers.departure_count() == 0
    }

    /// Takes back what peers have returned, drains the queues, and runs the completions, which it
    /// counts.
    pub(super) fn serve(&mut self) -> usize {
        let mut index = 0;
        while let Some(&seat) = self.peers.busy().get(index) {
            if self.peers.has_failed(seat) {
                self.peers.link(seat).collect_loans(&mut self.common);
            } else if let Err(damage) = self.peers.link(seat).collect(&mut self.common) {
                self.peers.fail_damaged(seat, damage, &mut self.common);
            } else {
                let _ = self.drain(seat);
            }
            let link = self.peers.link(seat);
            link.set_wake_flag(false);
            if link.is_waiting() {
                index += 1;
            } else {
                self.peers.unmark_busy(index);
            }
        }
        self.common.completions.run()
    }

    /// Whether [`serve`](Self::serve) has something to do, or a refused send should be tried again.
    pub(super) fn has_work(&mut self) -> bool {
        let peers = &mut self.peers;
        self.common.retry.take()
            || self.common.completions.len() | peers.departure_count() != 0
            || (0..peers.busy().len()).any(|index| {
                let seat = peers.busy()[index];
                let (has_failed, link) = (peers.has_failed(seat), peers.link(seat));
                !has_failed && link.can_go_on() || link.writer().has_returns()
            })
    }

    /// Asks every peer that we wait for to ring our bell, and says whether there is one.
    pub(super) fn raise_wake_flags(&mut self) -> bool {
        for index in 0..self.peers.busy().len() {
            self.peers.link(self.peers.busy()[index]).set_wake_flag(true);
        }
        !self.peers.busy().is_empty()
    }

    /// Fits the fragments to a region with that many open `endpoints`.
    pub(super) fn fit(&mut self, endpoints: usize) {
        self.common.free.fit(self.peers.platform().view().heap().len(), endpoints);
    }

    /// Looks at every peer's seat, and lets claims be tried again.
    pub(super) fn review(&mut self) {
        self.supply.try_again();
        self.peers.review_all(&mut self.common);
    }

    pub(super) fn set_phase(&mut self, phase: Phase, needs_rejoin: bool) {
        self.peers.clear_all_ready();
        self.status.set(phase, needs_rejoin);
    }

    /// Fails everything. The completions run at the next [`serve`](Self::serve).
    pub(super) fn close(&mut self) {
        // A pool may keep the seat for long after this.
        if self.status.fork_guard().is_current() {
            self.release_fragments();
        }
        self.peers.close(&mut self.common);
    }
}

impl<P: Platform> Drop for Outgoing<P> {
    fn drop(&mut self) {
        self.close();
        // A callback that panicked now would abort the process.
        #[cfg(feature = "std")]
        if std::thread::panicking() {
            return;
        }
        if self.status.fork_guard().is_current() {
            self.common.completions.run();
        }
    }
}
