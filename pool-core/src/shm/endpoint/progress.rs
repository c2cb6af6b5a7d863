//! What an endpoint does between messages: answering its bell, parking rings, and noticing deaths.

use alloc::sync::Arc;
use core::time::Duration;

use super::in_link::Interest;
use super::incoming::Incoming;
use super::outgoing::Outgoing;
use super::reports::Reports;
use super::timers::Timers;
use crate::Error;
use crate::shm::bell::Bell;
use crate::shm::errors::{Damage, invalid};
use crate::shm::platform::{ForkGuard, Platform};
use crate::shm::seats::Standing;

/// A kernel's list of locks is linear, so a large region's endpoints share the probing out. Each
/// starts at its own seat, and tells all the others of a death that it finds.
const PROBES_AT_ONCE: usize = 16;
/// So few rings are cheaper to poll than to park.
const ALWAYS_POLLED: usize = 2;

/// The receiving half, and the periodic work of both halves. The sending half is passed in, since
/// callbacks borrow it while a message borrows this.
pub(super) struct Poller<P: Platform> {
    incoming: Incoming<P>,
    timers: Timers,
    reports: Reports,
    next_probed_seat: usize,
    has_lost_seat: bool,
}

impl<P: Platform> Poller<P> {
    pub(super) fn new(out: &Outgoing<P>, reports: Reports) -> Self {
        let (platform, me) = (out.peers().platform(), out.peers().me());
        Self {
            incoming: Incoming::new(platform.clone(), me, out.settings()),
            timers: Timers::new(platform.now(), out.settings().probe_interval),
            reports,
            next_probed_seat: me.seat(),
            has_lost_seat: false,
        }
    }

    #[inline(always)]
    pub(super) fn incoming(&self) -> &Incoming<P> {
        &self.incoming
    }

    #[inline(always)]
    pub(super) fn incoming_mut(&mut self) -> &mut Incoming<P> {
        &mut self.incoming
    }

    pub(super) fn reports(&mut self) -> &mut Reports {
        &mut self.reports
    }

    /// Has the next call take the slow path, which looks at the endpoint's status.
    pub(super) fn expire(&mut self) {
        self.timers.expire();
    }

    /// What comes before polling the rings. It returns the number of callbacks that it ran, or
    /// `None` if the rings are not ours to poll.
    #[inline(always)]
    pub(super) fn begin(&mut self, out: &mut Outgoing<P>) -> Option<usize> {
        if self.try_begin(out) { Some(0) } else { self.run_due_work(out) }
    }

    /// [`begin`](Self::begin), if nothing is due.
    #[inline(always)]
    pub(super) fn try_begin(&mut self, out: &Outgoing<P>) -> bool {
        let is_nothing_due = !self.timers.needs_clock()
            && out.is_idle() & !self.incoming.has_ended_links()
            && self.incoming.bell().is_quiet()
            && out.status().fork_guard().is_surely_current();
        if is_nothing_due {
            self.timers.count_call();
        }
        is_nothing_due
    }

    /// Safe code can swap the senders of two endpoints, and then neither can receive.
    #[inline]
    pub(super) fn require_usable(&self, out: &Outgoing<P>) -> Result<(), Error> {
        if !Arc::ptr_eq(self.incoming.platform(), out.peers().platform()) {
            return Err(invalid("the endpoint has another endpoint's sender"));
        }
        out.status().require_usable()
    }

    #[inline(never)]
    fn run_due_work(&mut self, out: &mut Outgoing<P>) -> Option<usize> {
        if self.require_usable(out).is_err() {
            self.timers.expire();
            return None;
        }
        if self.timers.needs_clock() {
            self.run_timers(out);
        }
        self.timers.count_call();
        self.answer(out);
        Some(out.serve() + self.report(out))
    }

    /// What comes after polling. It returns the number of callbacks that it ran.
    #[inline(always)]
    pub(super) fn end(&mut self, out: &mut Outgoing<P>) -> usize {
        if self.incoming.has_ended_links() { self.report(out) } else { 0 }
    }

    /// Answers the bell, and says whether a seat has changed. It runs no callback.
    #[inline]
    fn answer(&mut self, out: &mut Outgoing<P>) -> bool {
        let has_changed =
            !self.incoming.bell().is_quiet() && self.incoming.answer() & Bell::ROSTER != 0;
        if has_changed {
            self.review(out);
        }
        has_changed
    }

    /// Reads the clock, and does what is due. It runs no callback.
    pub(super) fn run_timers(&mut self, out: &mut Outgoing<P>) {
        self.timers.set_time(self.incoming.platform().now());
        if self.incoming.polled().len() > ALWAYS_POLLED && self.timers.take_sweep() {
            self.incoming.sweep();
        }
        if self.timers.take_probe() {
            let (platform, next) = (self.incoming.platform(), &mut self.next_probed_seat);
            let view = platform.view();
            let seats = (*next..view.header().seats).chain(0..*next);
            let is_alive =
                |&seat: &usize| view.tenant(seat).is_some_and(|(_, is)| is != Standing::Gone);
            platform.probe(
                seats.filter(is_alive).take(PROBES_AT_ONCE).inspect(|seat| *next = seat + 1),
            );
            // Whoever should have rung the bell may have died first.
            self.review(out);
            self.incoming.trim();
        }
    }

    /// Brings both halves up to date with the seats.
    #[cold]
    fn review(&mut self, out: &mut Outgoing<P>) {
        self.incoming.review(0..self.incoming.platform().view().header().seats);
        out.review();
        let (platform, me) = (self.incoming.platform(), out.peers().me());
        if platform.view().standing(me) != Standing::Open
            && !core::mem::replace(&mut self.has_lost_seat, true)
        {
            let damage = Damage("this endpoint's seat was overwritten");
            out.peers_mut().push_departure((me, Some(damage.into())));
        }
        if platform.view().tenants().any(|(_, standing)| standing == Standing::Gone) {
            platform.reclaim();
        }
    }

    /// Runs the callbacks for peers that are gone or broken, and counts them.
    fn report(&mut self, out: &mut Outgoing<P>) -> usize {
        let (peers, mut count) = (out.peers_mut(), 0);
        loop {
            let (peer, damage) = match peers.pop_departure() {
                // Its last messages come first.
                Some((peer, None)) if self.incoming.will_report(peer) => continue,
                Some(departure) => departure,
                None => {
                    let Some(ended) = self.incoming.pop_ended() else { return count };
                    peers.platform().reclaim();
                    ended
                }
            };
            if damage.is_some() || !peers.is_removed(peer) {
                let view = peers.platform().view();
                count += usize::from(self.reports.report(view, peers.me(), (peer, damage)));
            }
        }
    }

    pub(super) fn has_work(&mut self, out: &mut Outgoing<P>, interest: Interest) -> bool {
        self.answer(out) || self.incoming.has_work(interest) || out.has_work()
    }

    pub(super) fn prepare_sleep(
        &mut self,
        out: &mut Outgoing<P>,
        interest: Interest,
    ) -> Option<Duration> {
        self.run_timers(out);
        // Whoever ends the sleep reads the clock.
        self.timers.expire();
        if self.has_work(out, interest) {
            return None;
        }
        self.incoming.park_all(out.raise_wake_flags());
        let is_idle = !self.incoming.has_work(interest) && !out.has_work();
        (is_idle && self.incoming.bell().fall_asleep())
            .then(|| self.timers.until_probe().max(Duration::from_millis(1)))
    }
}
