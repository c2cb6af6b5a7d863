//! What an endpoint does between messages: answering its bell, parking rings, and noticing deaths.

use alloc::sync::Arc;
use core::ops::Range;
use core::time::Duration;

use super::in_link::Interest;
use super::incoming::Incoming;
use super::outgoing::Outgoing;
use super::probes::Probes;
use super::reports::Reports;
use super::timers::Timers;
use crate::Error;
use crate::shm::bell::Bell;
use crate::shm::errors::{Damage, invalid};
use crate::shm::platform::{ForkGuard, Platform};
use crate::shm::roster::Roster;
use crate::shm::seats::{FEW_TENANTS, Standing};

/// So few rings are cheaper to poll than to park.
const ALWAYS_POLLED: usize = 2;

/// The receiving half, and the periodic work of both halves. The sending half is passed in, since
/// callbacks borrow it while a message borrows this.
pub(super) struct Poller<P: Platform> {
    incoming: Incoming<P>,
    timers: Timers,
    reports: Reports,
    probes: Probes,
    /// As of the last full review.
    roster: Roster,
    /// The region's count of changes for which not everyone was rung, as of the last probe.
    quiet_changes: u32,
    /// That count has moved, which ends a wait.
    is_roster_new: bool,
    /// The region's count of shortages when it last gave back what was idle.
    shortages: u32,
    has_lost_seat: bool,
}

impl<P: Platform> Poller<P> {
    pub(super) fn new(out: &Outgoing<P>, reports: Reports) -> Self {
        let (platform, me) = (out.peers().platform(), out.peers().me());
        Self {
            incoming: Incoming::new(platform.clone(), me, out.settings()),
            timers: Timers::new(platform.now(), out.settings().probe_interval),
            reports,
            probes: Probes::new(me.seat()),
            roster: platform.view().roster(),
            quiet_changes: platform.view().quiet_changes(),
            is_roster_new: false,
            shortages: platform.view().shortages(),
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
        let reasons = if self.incoming.bell().is_quiet() { 0 } else { self.incoming.answer() };
        if reasons & Bell::ROSTER != 0 {
            self.review(out);
        }
        if reasons & Bell::SHORTAGE != 0 {
            self.answer_shortage(out);
        }
        core::mem::take(&mut self.is_roster_new) || reasons & Bell::ROSTER != 0
    }

    /// Gives back what this process holds idle, if a claim has failed since the last time.
    #[cold]
    fn answer_shortage(&mut self, out: &mut Outgoing<P>) {
        let platform = self.incoming.platform();
        let shortages = platform.view().shortages();
        if core::mem::replace(&mut self.shortages, shortages) != shortages {
            out.release_fragments();
            platform.release_idle();
            if let Ok(membership) = platform.membership() {
                membership.answer_shortages(platform.view(), shortages);
            }
        }
    }

    /// Reads the clock, and does what is due. It runs no callback.
    pub(super) fn run_timers(&mut self, out: &mut Outgoing<P>) {
        self.timers.set_time(self.incoming.platform().now());
        if self.incoming.polled().len() > ALWAYS_POLLED && self.timers.take_sweep() {
            self.incoming.sweep();
        }
        if self.timers.take_probe() {
            self.probe(out);
            self.incoming.trim();
            out.age_fragments(self.timers.take_trim());
            self.answer_shortage(out);
        }
    }

    /// Looks for dead peers, and for what no bell told of, since its ringer may have died first.
    #[cold]
    fn probe(&mut self, out: &mut Outgoing<P>) {
        let (incoming, platform) = (&self.incoming, &**self.incoming.platform());
        let changes = platform.view().quiet_changes();
        self.is_roster_new |= core::mem::replace(&mut self.quiet_changes, changes) != changes;
        if self.roster.taken <= FEW_TENANTS {
            self.probes.among_few(platform);
            return self.review(out);
        }
        let watches = |seat| incoming.has_link(seat) || out.peers().watches(seat);
        let end = incoming.seats_seen().max(out.peers().seats_seen());
        let seats = self.probes.among_many(platform, (watches, end));
        if seats.start == 0 {
            return self.review(out);
        }
        self.review_seats(out, seats.clone());
        let platform = self.incoming.platform();
        if seats.filter_map(|seat| platform.view().tenant(seat)).any(|it| it.1 == Standing::Gone) {
            platform.reclaim();
        }
    }

    /// Brings both halves up to date with all the seats.
    #[cold]
    fn review(&mut self, out: &mut Outgoing<P>) {
        let view = self.incoming.platform().view();
        self.roster = view.roster();
        out.fit(self.roster.open);
        self.review_seats(out, 0..view.header().seats);
        if self.roster.gone > 0 {
            self.incoming.platform().reclaim();
        }
    }

    /// Brings every link up to date, and looks for new rings from `seats`.
    fn review_seats(&mut self, out: &mut Outgoing<P>, seats: Range<usize>) {
        self.incoming.review(seats);
        out.review();
        let (platform, me) = (self.incoming.platform(), out.peers().me());
        if platform.view().standing(me) != Standing::Open
            && !core::mem::replace(&mut self.has_lost_seat, true)
        {
            let damage = Damage("this endpoint's seat was overwritten");
            out.peers_mut().push_departure((me, Some(damage.into())));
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
                    if let Ok(membership) = peers.platform().membership() {
                        membership.reclaim_from(peers.platform().view(), ended.0);
                    }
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
