//! The receiving half of an endpoint: which rings to poll.
//!
//! Rings with traffic are polled. The others are parked: their senders ring the bell, so an idle
//! peer costs nothing.

use alloc::collections::VecDeque;
use alloc::sync::Arc;
use alloc::vec::Vec;

use super::in_link::{Arrival, InLink, Interest, PrivateMemory};
use super::message::{Message, RingGuard};
use super::reports::Departure;
use super::settings::Settings;
use crate::Error;
use crate::shm::bell::Bell;
use crate::shm::platform::{ForkGuard, Platform};
use crate::shm::ring::Peek;
use crate::shm::seats::{PeerId, Standing};

/// What is known of the ring from one seat.
#[derive(Clone, Copy, Default)]
struct Seat {
    /// The last tenant whose ring was taken up.
    accepted: Option<PeerId>,
    place: Place,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Place {
    #[default]
    NoLink,
    Polled,
    /// At this index.
    Parked(u16),
}

/// A seat has at most one link, polled or parked, and its [`Place`] says which. A parked one has its
/// wake flag raised. Both lists have room for all the links, so that moving one does not allocate.
pub(super) struct Incoming<P: Platform> {
    polled: Vec<InLink<P>>,
    parked: Vec<InLink<P>>,
    /// Up to the highest that has offered a ring.
    seats: Vec<Seat>,
    /// The links that have ended. Each stays among the polled ones until it is popped from here.
    ended: VecDeque<Departure>,
    private: PrivateMemory,
    bell: Bell,
    me: PeerId,
    return_after: usize,
    platform: Arc<P>,
    is_open: bool,
}

impl<P: Platform> Incoming<P> {
    /// Opens the seat to peers.
    pub(super) fn new(platform: Arc<P>, me: PeerId, settings: &Settings) -> Self {
        let view = platform.view();
        view.open(me, settings.max_message as u32);
        Self {
            polled: Vec::new(),
            parked: Vec::new(),
            seats: Vec::new(),
            ended: VecDeque::new(),
            private: PrivateMemory::new(settings.max_message, settings.most_set_aside()),
            bell: view.bell(me.seat()),
            me,
            return_after: settings.return_after,
            platform,
            is_open: true,
        }
    }

    #[inline(always)]
    pub(super) fn bell(&self) -> &Bell {
        &self.bell
    }

    #[inline]
    pub(super) fn platform(&self) -> &Arc<P> {
        &self.platform
    }

    /// A link's index here holds until the next call that answers, reviews, parks or pops.
    #[inline(always)]
    pub(super) fn polled(&self) -> &[InLink<P>] {
        &self.polled
    }

    #[inline(always)]
    pub(super) fn only_polled(&mut self) -> Option<&mut InLink<P>> {
        if let [link] = &mut *self.polled { Some(link) } else { None }
    }

    pub(super) fn links(&self) -> impl Iterator<Item = &InLink<P>> {
        self.polled.iter().chain(&self.parked)
    }

    fn seat(&self, seat: usize) -> Seat {
        self.seats.get(seat).copied().unwrap_or_default()
    }

    /// One more than the highest seat that has offered a ring.
    pub(super) fn seats_seen(&self) -> usize {
        self.seats.len()
    }

    pub(super) fn has_link(&self, seat: usize) -> bool {
        self.seat(seat).place != Place::NoLink
    }

    pub(super) fn private(&self) -> &PrivateMemory {
        &self.private
    }

    pub(super) fn private_mut(&mut self) -> &mut PrivateMemory {
        &mut self.private
    }

    /// The next message of a polled link, unless its tag is not `wanted`.
    #[inline(always)]
    pub(super) fn next(&mut self, index: usize, wanted: impl Fn(u8) -> bool) -> Option<Arrival> {
        match self.polled[index].take_inline(&wanted) {
            Peek::Inline(tag, bytes) => Some(Arrival::in_place(tag, bytes)),
            Peek::Empty => None,
            Peek::Other => self.next_of_any_kind(index, &wanted),
        }
    }

    #[inline(never)]
    fn next_of_any_kind(&mut self, index: usize, wanted: &dyn Fn(u8) -> bool) -> Option<Arrival> {
        let link = &mut self.polled[index];
        if link.has_backlog() {
            return link.take_from_backlog(wanted, &mut self.private);
        }
        self.read(index, wanted)
    }

    /// The next message in a ring.
    fn read(&mut self, index: usize, wanted: &dyn Fn(u8) -> bool) -> Option<Arrival> {
        let (link, mut is_over) = (&mut self.polled[index], false);
        let peer = link.peer();
        if self.ended.iter().any(|(ended, _)| *ended == peer) {
            return None;
        }
        match link.read(wanted, &mut self.private, &mut is_over) {
            Ok(None) if is_over => self.ended.push_back((peer, None)),
            Ok(arrival) => return arrival,
            Err(error) => self.ended.push_back((peer, Some(error.with_detail(peer)))),
        }
        None
    }

    /// Makes a message of what [`next`](Self::next) has just given.
    #[inline(always)]
    pub(super) fn message(&mut self, index: usize, arrival: Arrival) -> Message<'_, P> {
        self.polled[index].message(arrival, &mut self.private)
    }

    /// Empties the rings that wait for `recv` into their backlogs.
    pub(super) fn fill_backlogs(&mut self) {
        for index in 0..self.polled.len() {
            for _ in 0..self.polled[index].budget() {
                if !self.polled[index].can_add_to_backlog(&self.private) {
                    break;
                }
                let next = self.read(index, &|_| true);
                self.polled[index].add_to_backlog(next, &mut self.private);
                if next.is_none() {
                    break;
                }
            }
        }
    }

    #[inline(always)]
    pub(super) fn has_ended_links(&self) -> bool {
        !self.ended.is_empty()
    }

    /// Drops a link that has ended, and says whose it was and why.
    pub(super) fn pop_ended(&mut self) -> Option<Departure> {
        let (peer, damage) = self.ended.pop_front()?;
        for link in self.polled.extract_if(.., |link| link.peer() == peer) {
            self.seats[peer.seat()].place = Place::NoLink;
            link.discard(&mut self.private);
        }
        Some((peer, damage))
    }

    /// Answers the bell, and returns its reasons.
    pub(super) fn answer(&mut self) -> u32 {
        let bell = self.bell;
        bell.answer(|seat| {
            if seat < self.platform.view().header().seats {
                self.accept(seat);
                self.start_polling(seat);
            }
        })
    }

    fn start_polling(&mut self, seat: usize) {
        if let Place::Parked(index) = self.seat(seat).place {
            let mut link = self.parked.swap_remove(index.into());
            if let Some(moved) = self.parked.get(usize::from(index)) {
                self.seats[moved.peer().seat()].place = Place::Parked(index);
            }
            self.seats[seat].place = Place::Polled;
            link.set_wake_flag(false);
            link.mark_active();
            self.polled.push(link);
        } else if let Some(link) = self.polled.iter_mut().find(|link| link.peer().seat() == seat) {
            link.set_wake_flag(false);
        }
    }

    /// Takes up the ring that the tenant of `seat` offers, if it is new.
    fn accept(&mut self, seat: usize) {
        let view = self.platform.view();
        let Some((peer, _)) = view.tenant(seat) else { return };
        if self.seat(seat).accepted == Some(peer) || self.has_link(seat) {
            return;
        }
        let Some(reader) = view.accept_ring(self.me, peer).transpose() else { return };
        self.seats.resize(self.seats.len().max(seat + 1), Seat::default());
        self.seats[seat].accepted = Some(peer);
        let reader = match reader {
            Ok(reader) => reader,
            Err(damage) => {
                return self.ended.push_back((peer, Some(Error::from(damage).with_detail(peer))));
            }
        };
        let guard = RingGuard::new(self.platform.clone(), &reader, self.bell);
        self.seats[seat].place = Place::Parked(self.parked.len() as u16);
        self.parked.push(InLink::new(reader, peer, self.return_after, guard));
        self.parked.reserve(self.polled.len());
        self.polled.reserve(self.parked.len());
    }

    /// Whether the departure of `peer`, which is no longer open, is this half's to report.
    pub(super) fn will_report(&mut self, peer: PeerId) -> bool {
        self.review(peer.seat()..peer.seat() + 1);
        self.seat(peer.seat()).accepted == Some(peer)
    }

    /// Finds the rings from `seats` that no bell told of, since their senders died first, and marks
    /// the links of all who have gone.
    pub(super) fn review(&mut self, seats: core::ops::Range<usize>) {
        seats.for_each(|seat| self.accept(seat));
        // From the end, since the last link takes the place of one that leaves.
        for index in (0..self.parked.len()).rev() {
            let (link, peer) = (&self.parked[index], self.parked[index].peer());
            if self.platform.view().standing(peer) != Standing::Open || !link.is_idle() {
                self.start_polling(peer.seat());
            }
        }
        for link in &mut self.polled {
            // Read before the ring is next found empty, so that all its sender wrote is seen.
            if self.platform.view().standing(link.peer()) != Standing::Open {
                link.start_closing();
            }
        }
    }

    /// Whether a polled link needs a visit.
    pub(super) fn has_work(&self, interest: Interest) -> bool {
        self.has_ended_links() || self.polled.iter().any(|it| it.has_work(interest, &self.private))
    }

    /// Has every link looked at anew, since a tag has got a callback.
    pub(super) fn unstall(&mut self) {
        self.polled.iter_mut().for_each(InLink::unstall);
    }

    /// Parks the links that brought nothing since the last sweep.
    pub(super) fn sweep(&mut self) {
        let quiet = self.polled.iter_mut().filter(|link| link.is_quiet());
        if quiet.map(|link| link.set_wake_flag(true)).count() > 0 {
            // A link can only stop being quiet, so those parked have their flags raised.
            self.park(InLink::is_quiet);
            self.polled.iter_mut().for_each(|link| link.set_wake_flag(false));
        }
        self.polled.iter_mut().for_each(InLink::mark_swept);
    }

    /// Raises every wake flag before a sleep, and parks the empty links. It issues a barrier if it
    /// raises any, or if the caller `needs_barrier` for its own.
    pub(super) fn park_all(&mut self, needs_barrier: bool) {
        self.polled.iter_mut().for_each(|link| link.set_wake_flag(true));
        if needs_barrier || !self.polled.is_empty() {
            self.park(InLink::is_idle);
        }
        self.polled.iter_mut().for_each(InLink::mark_swept);
    }

    /// Makes the raised flags visible, and parks the links that are empty even after that.
    fn park(&mut self, is_empty: impl Fn(&InLink<P>) -> bool) {
        self.platform.barrier();
        for link in self.polled.extract_if(.., |link| is_empty(link)) {
            self.seats[link.peer().seat()].place = Place::Parked(self.parked.len() as u16);
            self.parked.push(link);
        }
    }

    pub(super) fn trim(&mut self) {
        self.private.trim();
    }

    /// Closes the seat to peers, and lets go of their rings.
    pub(super) fn close(&mut self) {
        if core::mem::take(&mut self.is_open) && self.platform.fork_guard().is_current() {
            self.platform.view().close(self.me);
        }
        self.polled.clear();
        self.ended.clear();
        self.parked.clear();
        self.seats.iter_mut().for_each(|seat| seat.place = Place::NoLink);
    }
}

impl<P: Platform> Drop for Incoming<P> {
    fn drop(&mut self) {
        self.close();
    }
}
