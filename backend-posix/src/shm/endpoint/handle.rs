//! The endpoint that programs use: the core's, with Linux to wait on.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::os::fd::BorrowedFd;
use std::time::Duration;

use pinpool_core::bsend::SendBuffer;
use pinpool_core::shm::PeerId;
use pinpool_core::shm::protocol::{self, Interest, MAX_LOANS, Settings};
use pinpool_core::{Error, Shared};

use super::info::{EndpointInfo, EndpointStats, Options};
use super::message::Message;
use super::sender::Sender;
use super::wait::{self, CoreEndpoint};
use super::watcher::Watcher;
use crate::shm::region::Region;

/// One seat's way to exchange messages with the others in its region.
///
/// Messages carry one of 256 tags, and arrive once, whole and in order for each sender. Those whose
/// tag has a [callback](Self::on_message) go to it, and the others come out of [`recv`](Self::recv).
/// The methods that send are those of [`Sender`].
///
/// ```
/// use pinpool_posix::shm::{Endpoint, Region};
///
/// let region = Region::builder(4 << 20).build()?;
/// let mut client = Endpoint::builder(&region).build()?;
/// // In another process, as a rule.
/// let mut server = Endpoint::builder(&region.reopen()?).build()?;
/// server.on_message(1, |sender, message| {
///     sender.send(message.sender(), 2, &message.to_vec().to_ascii_uppercase()).unwrap();
/// });
///
/// client.send(server.id(), 1, b"ping")?;
/// server.progress();
/// assert_eq!(client.recv().unwrap().to_vec(), b"PING");
/// # Ok::<(), pinpool_core::Error>(())
/// ```
///
/// Dropping it fails its pending sends, so [`flush`](Self::flush) first. What has left the queue
/// is still delivered.
pub struct Endpoint<M = Shared> {
    inner: CoreEndpoint,
    watcher: Watcher,
    options: Options,
    memory: PhantomData<fn() -> M>,
}

impl<M> Endpoint<M> {
    pub(super) fn new(
        region: &Region<M>,
        settings: Settings,
        options: Options,
    ) -> Result<Self, Error> {
        let inner = CoreEndpoint::new(region.attachment(), settings)?;
        Ok(Self { inner, watcher: Watcher::default(), options, memory: PhantomData })
    }

    pub(super) fn inner(&self) -> &CoreEndpoint {
        &self.inner
    }

    pub(super) fn inner_mut(&mut self) -> &mut CoreEndpoint {
        &mut self.inner
    }

    pub(super) fn pause_watcher(&mut self) {
        self.watcher.pause();
    }

    /// Sends the messages that carry `tag` to `callback`, in place of any earlier one.
    #[inline]
    pub fn on_message(
        &mut self,
        tag: u8,
        mut callback: impl FnMut(&mut Sender<M>, Message<'_, M>) + Send + 'static,
    ) {
        let handler = Box::new(move |sender: &mut _, message: protocol::Message<'_, _>| {
            callback(Sender::from_mut(sender), Message::new(message));
        });
        self.inner.set_handler(tag, Some(handler));
    }

    /// Leaves the messages that carry `tag` for [`recv`](Self::recv) again.
    #[inline]
    pub fn clear_callback(&mut self, tag: u8) {
        self.inner.set_handler(tag, None);
    }

    /// Sets the callback for a peer that dies ([`PeerGone`]) or breaks the protocol ([`Corrupt`]).
    ///
    /// It fires for peers that were added, sent to or heard from, and not removed. For a death it
    /// fires once, after all that the peer had fully sent has been delivered. Damage to this
    /// endpoint's own seat is reported under its own id.
    ///
    /// [`PeerGone`]: pinpool_core::ErrorKind::PeerGone
    /// [`Corrupt`]: pinpool_core::ErrorKind::Corrupt
    #[inline]
    pub fn on_error(&mut self, callback: impl FnMut(PeerId, Error) + Send + 'static) {
        self.inner.on_error(callback);
    }

    /// Sets the callback for such a peer that drops its endpoint. It too comes after its messages.
    #[inline]
    pub fn on_leave(&mut self, callback: impl FnMut(PeerId) + Send + 'static) {
        self.inner.on_leave(callback);
    }

    /// The oldest error that had no [callback](Self::on_error) to go to. The last 4,096 are kept.
    #[inline]
    pub fn take_error(&mut self) -> Option<(PeerId, Error)> {
        self.inner.take_error()
    }

    /// Drains the pending queues, runs the callbacks that are due, and returns how many ran.
    ///
    /// A message whose tag has no callback waits for [`recv`](Self::recv), and so do its sender's
    /// later ones. This never blocks, and takes at most about a ring's worth from each peer. It
    /// calls the OS only to wake a sleeping peer, to stop polling idle ones, and to probe for dead
    /// ones. It allocates only for long messages and new peers. If someone has found the region
    /// full, it has this process's pools release their idle segments, which calls their registrars.
    #[inline]
    pub fn progress(&mut self) -> usize {
        self.inner.progress()
    }

    /// The next message whose tag has no callback, if there is one. Senders take turns.
    ///
    /// On the way it makes [`progress`](Self::progress), and costs the same.
    #[inline(always)]
    pub fn recv(&mut self) -> Option<Message<'_, M>> {
        self.inner.recv().map(Message::new)
    }

    /// The other endpoints in the region that are not known to be gone, by seat.
    #[inline]
    pub fn peers(&self) -> Vec<PeerId> {
        self.inner.peers()
    }

    /// Says which of `peers` can be sent to, and watches those for their departure. It makes a
    /// system call for each. Sending to a peer adds it too, unless it has been removed.
    #[inline]
    pub fn add_peers(&mut self, peers: &[PeerId]) -> Vec<bool> {
        self.inner.add_peers(peers)
    }

    /// Fails the sends pending for `peer`, and all later ones until it is added again. Its messages
    /// are still delivered, and its departure is not reported.
    #[inline]
    pub fn remove_peer(&mut self, peer: PeerId) {
        self.inner.remove_peer(peer);
    }

    /// Its size limits, latency and priority.
    #[inline]
    pub fn info(&self) -> EndpointInfo {
        let settings = self.inner.settings();
        EndpointInfo {
            inline_limit: settings.longest_inline(),
            eager_limit: settings.eager_limit,
            max_fragment: settings.max_fragment,
            max_message: settings.max_message,
            max_loans: MAX_LOANS,
            latency: self.options.latency,
            priority: self.options.priority,
        }
    }

    /// Counts what it holds, in time proportional to the number of seats.
    #[inline]
    pub fn stats(&self) -> EndpointStats {
        let counts = self.inner.counts();
        EndpointStats {
            rings_out: counts.rings_out,
            rings_in: counts.rings_in,
            rings_polled: counts.rings_polled,
            fragments: counts.fragments,
            pending: counts.pending,
            loans_out: counts.loans_out,
            set_aside_bytes: counts.set_aside_bytes,
        }
    }

    /// Sends `parts`, end to end, with `buffer` in place of the bounded pending queue. They may be
    /// overwritten as soon as this returns.
    ///
    /// A message that the ring can take at once goes straight there. Otherwise it is copied into
    /// `buffer`, and holds its room there until [`progress`](Self::progress) has sent it or its
    /// peer has gone. If `buffer` is full this makes progress, and then fails as
    /// [`SendBuffer::reserve`] does. It never waits for the peer.
    #[inline]
    pub fn send_buffered<K: Send + Sync + 'static>(
        &mut self,
        buffer: &SendBuffer<K>,
        peer: PeerId,
        tag: u8,
        parts: &[&[u8]],
    ) -> Result<(), Error> {
        self.inner.send_buffered(buffer, peer, tag, parts)
    }

    /// Moves to the seat of another region, with the same settings and callbacks and a new id. To
    /// its old peers the endpoint has been dropped.
    ///
    /// This is how it carries on after a restart, and it keeps its [descriptor](Self::descriptor).
    #[inline]
    pub fn rejoin(&mut self, region: &Region<M>) -> Result<(), Error> {
        let old = self.inner.rejoin(region.attachment())?;
        self.watcher.reset();
        // It goes last, since its completions may panic.
        drop(old);
        Ok(())
    }

    /// Blocks until there may be something to do, or `timeout` passes, and says which.
    ///
    /// It ends for a message, a completion, room for a send that was refused or queued, and a peer
    /// that joins, leaves or dies. It runs no callback, so follow it with
    /// [`progress`](Self::progress) or [`recv`](Self::recv). It polls for the
    /// [spin time](super::EndpointBuilder::spin), and then sleeps. A signal ends it only if the
    /// endpoint is [`interruptible`](super::EndpointBuilder::interruptible).
    #[inline]
    pub fn wait(&mut self, timeout: Duration) -> Result<bool, Error> {
        self.inner.require_usable()?;
        wait::for_work(&mut self.inner, &self.options, timeout)
    }

    /// A descriptor for epoll or an async runtime. Once [armed](Self::arm), it becomes readable when
    /// a [`wait`](Self::wait) would end, and at each probe interval.
    ///
    /// The first call starts a thread, which sleeps on the bell and passes its ringing on. That
    /// works whatever namespaces the peers are in.
    #[inline]
    pub fn descriptor(&mut self) -> Result<BorrowedFd<'_>, Error> {
        self.watcher.start(&self.inner)
    }

    /// Clears the [`descriptor`](Self::descriptor) and readies it. If this returns `true`, wait for
    /// it before using the endpoint again. If `false`, there is work already.
    #[inline]
    pub fn arm(&mut self) -> Result<bool, Error> {
        self.watcher.start(&self.inner)?;
        self.watcher.clear();
        Ok(self.inner.prepare_sleep(Interest::All).is_some())
    }

    /// Makes [`progress`](Self::progress) until no send is pending, or fails with
    /// [`TimedOut`](pinpool_core::ErrorKind::TimedOut). Sends to a peer that dies meanwhile are dropped. It sets
    /// messages aside as [`send_blocking`](Self::send_blocking) does.
    #[inline]
    pub fn flush(&mut self, timeout: Duration) -> Result<(), Error> {
        self.inner.flush(wait::while_blocked(&self.options, timeout, "sends are still pending"))
    }

    /// Sends `bytes` straight from the slice, and blocks until they are all in shared memory. It
    /// makes [`progress`](Self::progress) meanwhile, and sets aside up to
    /// [`max_set_aside`](super::EndpointBuilder::max_set_aside) bytes of messages for
    /// [`recv`](Self::recv), so two peers can do this to each other.
    ///
    /// This is the fastest way to send a long message, since nothing is copied into the queue. After
    /// [`TimedOut`](pinpool_core::ErrorKind::TimedOut), as after any error, the peer gets none of it.
    #[inline]
    pub fn send_blocking(
        &mut self,
        peer: PeerId,
        tag: u8,
        bytes: &[u8],
        timeout: Duration,
    ) -> Result<(), Error> {
        let wait =
            wait::while_blocked(&self.options, timeout, "the peer has not taken the message");
        self.inner.send_blocking(peer, tag, bytes, wait)
    }
}

impl<M> Deref for Endpoint<M> {
    type Target = Sender<M>;

    #[inline]
    fn deref(&self) -> &Sender<M> {
        Sender::from_ref(&self.inner.sender)
    }
}

impl<M> DerefMut for Endpoint<M> {
    #[inline]
    fn deref_mut(&mut self) -> &mut Sender<M> {
        Sender::from_mut(&mut self.inner.sender)
    }
}

impl<M> fmt::Debug for Endpoint<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Endpoint").field("id", &self.id()).field("stats", &self.stats()).finish()
    }
}
