//! An endpoint's settings.

use std::time::Duration;

use pinpool_core::shm::protocol::Settings;
use pinpool_core::{Error, Shared};

use super::handle::Endpoint;
use super::info::Options;
use crate::shm::region::Region;

/// The settings of a new [`Endpoint`]. Peers need not agree on any of them.
#[derive(Debug)]
#[must_use]
pub struct EndpointBuilder<M = Shared> {
    region: Region<M>,
    settings: Settings,
    options: Options,
}

impl<M> Endpoint<M> {
    /// Starts an endpoint in the seat of `region`.
    pub fn builder(region: &Region<M>) -> EndpointBuilder<M> {
        let (spin, latency) = (Duration::from_micros(20), Duration::from_nanos(100));
        let options = Options { spin, is_interruptible: false, latency, priority: 100 };
        EndpointBuilder { region: region.clone(), settings: Settings::default(), options }
    }
}

impl<M> EndpointBuilder<M> {
    /// The size of the ring to each peer that this endpoint sends to, from 4 KiB to 256 MiB, and
    /// rounded up to whole chunks. The default is 32 KiB, which holds about 500 short messages. It
    /// falls as far as 4 KiB where rings between all open endpoints would fill an eighth of the region.
    pub fn ring_size(mut self, bytes: usize) -> Self {
        (self.settings.ring_size, self.settings.fitted.ring_size) = (bytes, false);
        self
    }

    /// The longest message to put in the ring itself. The default is 512 bytes. It is lowered to
    /// the eager limit, and to about a quarter of the ring.
    pub fn inline_limit(mut self, bytes: usize) -> Self {
        self.settings.inline_limit = bytes;
        self
    }

    /// The size of an eager fragment. The default is 8 KiB.
    pub fn eager_limit(mut self, bytes: usize) -> Self {
        self.settings.eager_limit = bytes;
        self
    }

    /// The size of a large fragment, from the eager limit to 1 GiB. The default is 64 KiB.
    pub fn max_fragment(mut self, bytes: usize) -> Self {
        self.settings.max_fragment = bytes;
        self
    }

    /// The longest message that peers may send here, below 4 GiB. The default is 1 GiB. A peer can
    /// make this endpoint reserve that much private memory.
    pub fn max_message(mut self, bytes: usize) -> Self {
        self.settings.max_message = bytes;
        self
    }

    /// How many eager fragments to claim at once. The default is 8, or fewer if the region is full
    /// or small for its seats.
    pub fn initial_fragments(mut self, count: usize) -> Self {
        (self.settings.initial_fragments, self.settings.fitted.initial_fragments) = (count, false);
        self
    }

    /// How many more fragments of a size to claim when none is free. The default is 8.
    pub fn fragment_step(mut self, count: usize) -> Self {
        self.settings.fragment_step = count;
        self
    }

    /// The most fragments of each size. The default is 128, of which sends use fewer where the region
    /// is small for its open endpoints. When none can be had, messages travel through the ring in
    /// pieces.
    ///
    /// Copies to one peer take a quarter at most. An eighth is kept from all peers, so that those who
    /// do not read cannot make [`fragment`](super::Sender::fragment) fail.
    pub fn max_fragments(mut self, count: usize) -> Self {
        (self.settings.max_fragments, self.settings.fitted.max_fragments) = (count, false);
        self
    }

    /// How many bytes to receive from a busy peer before handing their space back. The default is
    /// 4 KiB. Space always goes back once the peer's ring is found empty.
    pub fn return_after(mut self, bytes: usize) -> Self {
        self.settings.return_after = bytes;
        self
    }

    /// The most sends that can be pending for one peer. The default is 1,024.
    pub fn max_pending(mut self, count: usize) -> Self {
        self.settings.max_pending = count;
        self
    }

    /// The most bytes to copy into one peer's pending queue. The default is 16 MiB. An empty queue
    /// takes one message of any length.
    pub fn max_pending_bytes(mut self, bytes: usize) -> Self {
        self.settings.max_pending_bytes = bytes;
        self
    }

    /// How many bytes of incoming messages [`send_blocking`](Endpoint::send_blocking) and
    /// [`flush`](Endpoint::flush) may copy into private memory while they wait. The last message may
    /// pass it. The default is [`max_message`](Self::max_message), and at least 16 MiB.
    ///
    /// Two peers that send each other more than this before either receives wait until their
    /// timeouts. The last quarter is only for the peer that `send_blocking` waits for.
    pub fn max_set_aside(mut self, bytes: usize) -> Self {
        self.settings.max_set_aside = Some(bytes);
        self
    }

    /// Whether [`wait`](Endpoint::wait), [`flush`](Endpoint::flush) and
    /// [`send_blocking`](Endpoint::send_blocking) fail with
    /// [`Interrupted`](pinpool_core::ErrorKind::Interrupted) when a signal's handler runs on their
    /// thread, whatever its `SA_RESTART`. By default they go on waiting.
    ///
    /// As with a system call, that is only while they sleep, and not while they spin or run callbacks.
    pub fn interruptible(mut self, is_interruptible: bool) -> Self {
        self.options.is_interruptible = is_interruptible;
        self
    }

    /// How long a wait polls before it sleeps. The default is 20 µs.
    pub fn spin(mut self, time: Duration) -> Self {
        self.options.spin = time;
        self
    }

    /// How often to ask the kernel whether peers live, 16 at a time: from 1 ms to an hour. The
    /// default is 100 ms.
    pub fn probe_interval(mut self, time: Duration) -> Self {
        self.settings.probe_interval = time;
        self
    }

    /// The latency to [report](Endpoint::info). The default is 100 ns.
    pub fn latency(mut self, time: Duration) -> Self {
        self.options.latency = time;
        self
    }

    /// The priority to [report](Endpoint::info). The default is 100.
    pub fn priority(mut self, priority: i32) -> Self {
        self.options.priority = priority;
        self
    }

    /// Takes the region's seat if it has none, and opens it to peers. A seat has one endpoint in
    /// its life: [`Region::reopen`] gives another.
    pub fn build(self) -> Result<Endpoint<M>, Error> {
        Endpoint::new(&self.region, self.settings, self.options)
    }
}
