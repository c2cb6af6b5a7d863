//! The endpoint as a backend sees it. The backend's `Endpoint` documents each call for programs.

use alloc::boxed::Box;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::time::Duration;

use super::in_link::{Arrival, Interest};
use super::message::Message;
use super::outgoing::Outgoing;
use super::payload::{Payload, Pending, Unsent};
use super::progress::Poller;
use super::reports::Reports;
use super::sender::Sender;
use super::settings::Settings;
use crate::bsend::SendBuffer;
use crate::lifecycle::{Event, Phase};
use crate::shm::bell::Bell;
use crate::shm::errors::{error, inherited};
use crate::shm::platform::{ForkGuard, Platform};
use crate::shm::ring::Peek;
use crate::shm::seats::{PeerId, Standing};
use crate::{Error, ErrorKind};

type Handler<P> = Box<dyn FnMut(&mut Sender<P>, Message<'_, P>) + Send>;

/// One seat's way to exchange messages. It never blocks: the backend supplies each wait.
#[allow(missing_debug_implementations)]
pub struct Endpoint<P: Platform> {
    /// The methods that send.
    pub sender: Sender<P>,
    poller: Poller<P>,
    handlers: Box<[Option<Handler<P>>; 256]>,
    /// The polled link that `recv` tries first.
    turn: usize,
}

/// What an endpoint holds now, as in the backend's `EndpointStats`.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Counts {
    pub rings_out: usize,
    pub rings_in: usize,
    pub rings_polled: usize,
    pub fragments: usize,
    pub pending: usize,
    pub loans_out: usize,
    pub set_aside_bytes: usize,
}

impl<P: Platform> Endpoint<P> {
    /// Takes the platform's seat, and opens it to peers.
    pub fn new(platform: &Arc<P>, settings: Settings) -> Result<Self, Error> {
        settings.check()?;
        let out = Outgoing::new(platform, settings)?;
        let (poller, handlers) = (Poller::new(&out, Reports::default()), [const { None }; 256]);
        Ok(Self { sender: Sender(out), poller, handlers: Box::new(handlers), turn: 0 })
    }

    /// The platform that it receives through.
    pub fn platform(&self) -> &Arc<P> {
        self.poller.incoming().platform()
    }

    /// The bell that peers ring.
    #[inline]
    pub fn bell(&self) -> &Bell {
        self.poller.incoming().bell()
    }

    /// What it was made with.
    pub fn settings(&self) -> &Settings {
        self.sender.0.settings()
    }

    /// Sets or clears the callback for `tag`.
    pub fn set_handler(&mut self, tag: u8, handler: Option<Handler<P>>) {
        if handler.is_some() {
            self.poller.incoming_mut().unstall();
        }
        self.handlers[usize::from(tag)] = handler;
    }

    /// Sets the callback for a peer that dies or breaks the protocol.
    pub fn on_error(&mut self, callback: impl FnMut(PeerId, Error) + Send + 'static) {
        self.poller.reports().on_error(Box::new(callback));
    }

    /// Sets the callback for a peer that drops its endpoint.
    pub fn on_leave(&mut self, callback: impl FnMut(PeerId) + Send + 'static) {
        self.poller.reports().on_leave(Box::new(callback));
    }

    /// The oldest error that had no callback to go to.
    pub fn take_error(&mut self) -> Option<(PeerId, Error)> {
        self.poller.reports().take_error()
    }

    /// Drains the pending queues, runs the callbacks that are due, and returns how many ran.
    #[inline]
    pub fn progress(&mut self) -> usize {
        let Some(mut count) = self.poller.begin(&mut self.sender.0) else { return 0 };
        let (incoming, handlers) = (self.poller.incoming_mut(), &mut self.handlers);
        for index in 0..incoming.polled().len() {
            for _ in 0..incoming.polled()[index].budget() {
                let has_handler = |tag| handlers[usize::from(tag)].is_some();
                let Some(arrival) = incoming.next(index, has_handler) else { break };
                if let Some(handler) = &mut handlers[usize::from(arrival.tag())] {
                    handler(&mut self.sender, incoming.message(index, arrival));
                }
                count += 1;
            }
        }
        count + self.poller.end(&mut self.sender.0)
    }

    /// The next message whose tag has no callback. It makes progress on the way.
    #[inline(always)]
    pub fn recv(&mut self) -> Option<Message<'_, P>> {
        if self.poller.try_begin(&self.sender.0)
            && let Some(link) = self.poller.incoming_mut().only_polled()
        {
            match link.take_inline(|tag| self.handlers[usize::from(tag)].is_none()) {
                Peek::Inline(tag, bytes) => return Some(Message::shared(link.peer(), tag, bytes)),
                Peek::Empty => return None,
                Peek::Other => {}
            }
        }
        let (index, arrival) = self.poll()?;
        Some(self.poller.incoming_mut().message(index, arrival))
    }

    #[inline(never)]
    fn poll(&mut self) -> Option<(usize, Arrival)> {
        self.poller.begin(&mut self.sender.0)?;
        let incoming = self.poller.incoming_mut();
        let links = incoming.polled().len();
        for _ in 0..links {
            let index = if self.turn < links { self.turn } else { 0 };
            self.turn = index + 1;
            for _ in 0..incoming.polled()[index].budget() {
                let Some(arrival) = incoming.next(index, |_| true) else { break };
                let Some(handler) = &mut self.handlers[usize::from(arrival.tag())] else {
                    return Some((index, arrival));
                };
                handler(&mut self.sender, incoming.message(index, arrival));
            }
        }
        self.poller.end(&mut self.sender.0);
        None
    }

    /// The other endpoints in the region that are not known to be gone, by seat.
    pub fn peers(&self) -> Vec<PeerId> {
        let tenants = self.sender.0.peers().platform().view().tenants();
        let open = tenants.filter(|&(peer, is)| is == Standing::Open && peer != self.sender.id());
        open.map(|(peer, _)| peer).collect()
    }

    /// Probes `peers`, says which can be sent to, and watches those for their departure.
    pub fn add_peers(&mut self, peers: &[PeerId]) -> Vec<bool> {
        let out = &mut self.sender.0;
        if out.status().require_usable().is_ok() {
            let (platform, seats) = (out.peers().platform(), peers.iter().map(|peer| peer.seat()));
            platform.probe(seats.filter(|&seat| seat < platform.view().header().seats));
        }
        peers.iter().map(|&peer| out.add(peer)).collect()
    }

    /// Fails the sends pending for `peer`, and all later ones until it is added again.
    pub fn remove_peer(&mut self, peer: PeerId) {
        self.sender.0.remove(peer);
    }

    /// Counts what it holds.
    pub fn counts(&self) -> Counts {
        let (peers, incoming) = (self.sender.0.peers(), self.poller.incoming());
        Counts {
            rings_out: peers.links().count(),
            rings_in: incoming.links().count(),
            rings_polled: incoming.polled().len(),
            fragments: self.sender.0.fragment_count(),
            pending: peers.links().map(|link| link.pending_count()).sum(),
            loans_out: peers.links().map(|link| link.loan_count()).sum(),
            set_aside_bytes: incoming.private().backlog_bytes(),
        }
    }

    /// Sends `parts`, with `buffer` in place of the bounded pending queue.
    pub fn send_buffered<K: Send + Sync + 'static>(
        &mut self,
        buffer: &SendBuffer<K>,
        peer: PeerId,
        tag: u8,
        parts: &[&[u8]],
    ) -> Result<(), Error> {
        let (out, mut unsent) = (&mut self.sender.0, Unsent::of_parts(parts));
        let len = unsent.len();
        buffer.admit(len)?;
        let seat = out.reach(peer, len)?;
        // A longer one could be left half sent, if the buffer then had no room for it.
        let is_short = len <= out.settings().max_fragment;
        if is_short && out.is_clear(seat) && out.push(seat, tag, &mut unsent)? {
            return Ok(());
        }
        // If pieces have gone after all, the receiver drops them when the message starts again.
        let message = buffer.pack_vectored(parts, || _ = self.progress())?;
        let seat = self.sender.0.reach(peer, len)?;
        self.sender.0.enqueue(seat, Pending::new(tag, Payload::Buffered(Box::new(message))));
        Ok(())
    }

    /// Sends straight from `bytes`. Whenever the ring is full it calls `wait`, which blocks until
    /// there [is work](Self::has_work) for [`Interest::Backlog`], or fails.
    #[inline]
    pub fn send_blocking(
        &mut self,
        peer: PeerId,
        tag: u8,
        bytes: &[u8],
        wait: impl FnMut(&mut Self) -> Result<(), Error>,
    ) -> Result<(), Error> {
        if self.sender.send_inline(peer, tag, bytes) {
            return Ok(());
        }
        Stream::send(self, peer, tag, bytes, wait)
    }

    /// Makes progress until no send is pending, with `wait` as for a blocking send.
    pub fn flush(
        &mut self,
        mut wait: impl FnMut(&mut Self) -> Result<(), Error>,
    ) -> Result<(), Error> {
        self.require_usable()?;
        self.progress();
        while self.sender.0.peers().links().any(|link| link.pending_count() > 0) {
            self.advance(&mut wait)?;
        }
        Ok(())
    }

    /// One round of a blocking call. It keeps receiving, since the peer may be blocked on us.
    fn advance(&mut self, wait: impl FnOnce(&mut Self) -> Result<(), Error>) -> Result<(), Error> {
        self.require_usable()?;
        wait(self)?;
        self.progress();
        self.poller.incoming_mut().fill_backlogs();
        Ok(())
    }

    /// Fails unless it can send and receive. The methods for waiting need this to have passed.
    #[inline]
    pub fn require_usable(&self) -> Result<(), Error> {
        self.poller.require_usable(&self.sender.0)
    }

    /// Answers the bell, and says whether a wait should end. It runs no callback.
    #[inline]
    pub fn has_work(&mut self, interest: Interest) -> bool {
        self.poller.has_work(&mut self.sender.0, interest)
    }

    /// Whether it has nothing to do for callbacks, and waits for nothing from its peers.
    pub fn is_idle(&self) -> bool {
        self.sender.0.is_idle() && !self.poller.incoming().has_work(Interest::Callbacks)
    }

    /// Reads the clock, and probes or parks if that is due. It runs no callback.
    pub fn run_timers(&mut self) {
        self.poller.run_timers(&mut self.sender.0);
    }

    /// Has peers ring the bell from now on, and returns how long to sleep on it at most. It returns
    /// `None` if there is work instead.
    pub fn prepare_sleep(&mut self, interest: Interest) -> Option<Duration> {
        self.poller.prepare_sleep(&mut self.sender.0, interest)
    }

    /// Moves to another platform's seat. Dropping the old sender runs its completions.
    pub fn rejoin(&mut self, platform: &Arc<P>) -> Result<Sender<P>, Error> {
        self.sender.0.status().phase().require_running()?;
        let out = Outgoing::new(platform, *self.settings())?;
        self.poller = Poller::new(&out, self.poller.reports().take_callbacks());
        Ok(core::mem::replace(&mut self.sender, Sender(out)))
    }

    /// The phase that `event` leads to, unless it would be refused now.
    pub fn check(&self, event: Event) -> Result<Phase, Error> {
        let status = self.sender.0.status();
        if !status.fork_guard().is_current() {
            return Err(inherited());
        }
        let phase = status.phase().after(event)?;
        if event != Event::Checkpoint {
            return Ok(phase);
        }
        status.require_usable()?;
        let (counts, busy) = (self.counts(), |why| error(ErrorKind::Busy, why));
        if counts.pending > 0 {
            Err(busy("a send is still pending").with_cure("flush the endpoint"))
        } else if counts.loans_out > 0 {
            Err(busy("a peer still has a buffer on loan"))
        } else if self.poller.incoming().links().any(|link| link.loan_count() > 0) {
            Err(busy("a peer's buffer is still on loan here"))
        } else {
            Ok(phase)
        }
    }

    /// Takes a checkpoint event. At a restart, `abandon` first cuts the platform off its region.
    pub fn apply(
        &mut self,
        event: Event,
        abandon: impl FnOnce(&P) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let (phase, out) = (self.check(event)?, &mut self.sender.0);
        if event == Event::Restart {
            abandon(out.peers().platform())?;
        }
        self.poller.expire();
        out.set_phase(phase, event == Event::Restart);
        if matches!(event, Event::Restart | Event::Terminate) {
            self.poller.incoming_mut().close();
            out.close();
            out.serve();
        }
        Ok(())
    }
}

/// A blocking send. While it is first in line, what callbacks send to its peer is queued.
struct Stream<'a, P: Platform> {
    endpoint: &'a mut Endpoint<P>,
    peer: PeerId,
    is_first: bool,
}

impl<'a, P: Platform> Stream<'a, P> {
    #[inline(never)]
    fn send(
        endpoint: &'a mut Endpoint<P>,
        peer: PeerId,
        tag: u8,
        bytes: &[u8],
        mut wait: impl FnMut(&mut Endpoint<P>) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let (mut stream, mut unsent) =
            (Self { endpoint, peer, is_first: false }, Unsent::of(bytes));
        stream.endpoint.poller.incoming_mut().private_mut().set_awaited(Some(peer));
        loop {
            let out = &mut stream.endpoint.sender.0;
            let seat = out.reach(peer, bytes.len())?;
            if (stream.is_first || out.is_clear(seat)) && out.push(seat, tag, &mut unsent)? {
                return Ok(());
            }
            if !stream.is_first && out.is_clear(seat) {
                stream.is_first = true;
                out.set_streaming(peer, true);
            }
            stream.endpoint.advance(&mut wait)?;
        }
    }
}

impl<P: Platform> Drop for Stream<'_, P> {
    fn drop(&mut self) {
        self.endpoint.poller.incoming_mut().private_mut().set_awaited(None);
        if self.is_first {
            self.endpoint.sender.0.set_streaming(self.peer, false);
        }
    }
}
