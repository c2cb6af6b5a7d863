//! Multishot receives into buffers that the kernel picks.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::future::poll_fn;
use std::os::fd::{AsFd, AsRawFd};
use std::rc::Rc;
use std::sync::Arc;
use std::task::Poll;
use std::{fmt, io};

use io_uring::{cqueue, opcode, squeue, types::Fd};
use pinpool_core::{Buffer, Error, ErrorKind, Host, Readable, Reserve};

use super::feed::{Feed, Refill};
use super::handle::Ring;
use super::queue::{Finished, Operation, Ticket};
use crate::os;
use crate::pin::buffer_table::NAME;
use crate::uring::shared::{require_owner, with_room};
use crate::uring::{Key, RingGroup};

const MAX_BUFFERS: usize = 1 << 15;

/// A ring of provided buffers, fed from a reserve. See [`Ring::provide`].
pub struct Provided<'r, K = Key, M: Readable = Host> {
    ring: &'r Ring,
    feed: Rc<Feed<K, M>>,
    id: u16,
}

/// A socket's bytes, in buffers of a [`Provided`]. Dropping it cancels its request, and discards
/// what has been received and not taken.
pub struct Receiver<'r, K = Key, M: Readable = Host> {
    provided: Provided<'r, K, M>,
    socket: Rc<dyn AsFd>,
    request: Option<Ticket<'r, Receive<K, M>>>,
    hangup: Hangup<'r>,
    /// Its waker's place in the feed.
    waiting: Option<usize>,
}

/// A multishot receive can miss an end of stream that comes with the last bytes, and then waits for
/// good. So a second request watches for it, and from then on each receive completes once.
enum Hangup<'r> {
    Unwatched,
    Watched(Ticket<'r, Rc<dyn AsFd>>),
    Seen,
}

impl Operation for Rc<dyn AsFd> {}

/// What a [`Receiver`] gives.
#[derive(Debug)]
#[non_exhaustive]
pub enum Received<K = Key, M: Readable = Host> {
    /// The next bytes. The buffer goes back to the reserve when it is dropped, on any thread.
    Data(Buffer<K, M>),
    /// The kernel ran out of buffers. No byte is lost, and the next call waits for a buffer.
    Dry,
    /// The peer has closed its side.
    Closed,
}

struct Receive<K, M: Readable> {
    feed: Rc<Feed<K, M>>,
    socket: Rc<dyn AsFd>,
    inbox: VecDeque<Buffer<K, M>>,
    /// The receiver has cancelled it, and will make another.
    is_paused: bool,
}

impl<K: 'static, M: Readable> Operation for Receive<K, M> {
    fn complete(&mut self, result: i32, flags: u32) -> bool {
        if let Some(id) = cqueue::buffer_select(flags) {
            // SAFETY: the completion names the entry, and its result is the bytes written.
            self.inbox.push_back(unsafe { self.feed.take(id, result.max(0) as usize) });
        }
        let should_pause = !self.is_paused && self.inbox.len() > self.feed.count();
        self.is_paused |= should_pause;
        !should_pause
    }
}

impl Ring {
    /// Lends the kernel `count` buffers of `reserve`, 32,768 at most, so that a socket takes a buffer
    /// only when bytes arrive. Each turn replaces those that were used, as far as the reserve can.
    /// Needs Linux 6.0. Allocates and calls the OS.
    ///
    /// The reserve's maximum bounds the memory. Rings that share one keep up to `count` buffers each,
    /// so its maximum should be more than their sum.
    ///
    /// ```
    /// use std::{io::Write, os::unix::net::UnixStream};
    /// use pinpool_posix::uring::{RingGroup, Received, Ring};
    ///
    /// # if RingGroup::new().is_err() { return Ok(()) }
    /// # let group = RingGroup::new()?;
    /// # let pool = pinpool_core::Pool::builder(pinpool_posix::Mmap::new()).register(group.clone()).build()?;
    /// let (ring, (ours, mut theirs)) = (Ring::new(&group)?, UnixStream::pair()?);
    /// let provided = ring.provide(pool.reserve(2048).max(64).build()?, 16)?;
    /// let mut receiver = provided.receive(ours);
    ///
    /// theirs.write_all(b"hello")?;
    /// let Received::Data(buffer) = ring.block_on(receiver.next())?? else { panic!() };
    /// assert_eq!(&buffer[..], b"hello");
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn provide<K: 'static, M: Readable>(
        &self,
        reserve: impl Into<Arc<Reserve<K, M>>>,
        count: usize,
    ) -> Result<Provided<'_, K, M>, Error> {
        require_owner(self.queue().owner())?;
        if !(1..=MAX_BUFFERS).contains(&count) {
            return Err(Error::new(ErrorKind::InvalidArgument, "too few or too many buffers")
                .with_backend(NAME)
                .with_count_limit("the most", MAX_BUFFERS));
        }
        if os::kernel::version().is_some_and(|version| version < (6, 0)) {
            return Err(Error::new(ErrorKind::Unsupported, "the kernel has no multishot receive")
                .with_backend(NAME)
                .with_cure("use Linux 6.0 or later, or `recv`"));
        }
        let mut feed = Feed::new(self.queue().ring().clone(), reserve.into(), count)?;
        let group = self.group().map(RingGroup::shared);
        let id = with_room(group, "cannot register provided buffers", || feed.register())?;
        let feed = Rc::new(feed);
        feed.refill();
        self.add_feed(Rc::<Feed<K, M>>::downgrade(&feed));
        Ok(Provided { ring: self, feed, id })
    }
}

impl<'r, K: 'static, M: Readable> Provided<'r, K, M> {
    /// A receiver for `socket`, which it owns as a request does. A datagram that is longer than a
    /// buffer is cut short, and an empty one reads as [`Closed`](Received::Closed).
    pub fn receive(&self, socket: impl AsFd + 'static) -> Receiver<'r, K, M> {
        let provided = Provided { feed: self.feed.clone(), ..*self };
        let hangup = Hangup::Unwatched;
        Receiver { provided, socket: Rc::new(socket), request: None, hangup, waiting: None }
    }

    /// How many buffers the kernel had at the last turn.
    pub fn lent(&self) -> usize {
        self.feed.len()
    }
}

impl<K: 'static, M: Readable> Receiver<'_, K, M> {
    /// What comes next. Dropping the future loses nothing.
    ///
    /// One request serves many calls. It is stopped once more buffers are unread than the ring has,
    /// and goes on when they have been taken.
    #[allow(clippy::should_implement_trait, reason = "it is asynchronous")]
    pub async fn next(&mut self) -> io::Result<Received<K, M>> {
        loop {
            let Some(request) = &self.request else {
                self.wait_for_a_buffer().await?;
                self.start();
                continue;
            };
            let next = poll_fn(|context| {
                if let Hangup::Watched(watch) = &self.hangup
                    && watch.poll(context, |_| None::<()>).is_ready()
                    && !watch.is_cancelled()
                {
                    self.hangup = Hangup::Seen;
                    request.stop(|it| it.is_paused = true);
                }
                request.poll(context, |it| it.inbox.pop_front())
            });
            match next.await {
                // Some kernels use up a buffer for the end of the stream.
                Some(buffer) if buffer.is_empty() => continue,
                Some(buffer) => return Ok(Received::Data(buffer)),
                None => {}
            }
            let request = self.request.take().expect("it was just polled");
            let Finished { operation, result, is_cancelled } = request.finish().await;
            if is_cancelled {
                self.hangup = Hangup::Unwatched;
            }
            match result.as_ref().map_err(io::Error::raw_os_error) {
                Ok(0) => return Ok(Received::Closed),
                Ok(_) | Err(Some(libc::ENOBUFS)) if is_cancelled => {
                    return Err(io::Error::from_raw_os_error(libc::ECANCELED));
                }
                // It completed once, or the kernel ended it because the completion queue was full.
                Ok(_) => {}
                Err(Some(libc::ENOBUFS)) => return Ok(Received::Dry),
                Err(Some(libc::ECANCELED)) if operation.is_paused && !is_cancelled => {}
                Err(_) => return result.map(|_| Received::Closed),
            }
        }
    }

    /// The buffer may come from the reserve, or from a turn or another receiver that got it first.
    async fn wait_for_a_buffer(&mut self) -> io::Result<()> {
        let (feed, place) = (&self.provided.feed, &mut self.waiting);
        let mut allocation = std::pin::pin!(feed.reserve().alloc_async());
        poll_fn(|context| {
            feed.set_waker(place, None);
            // With no receive in flight, a cancellation reaches only the watch.
            if let Hangup::Watched(watch) = &self.hangup {
                let _ = watch.poll(context, |_| None::<()>);
                if watch.is_cancelled() {
                    self.hangup = Hangup::Unwatched;
                    return Poll::Ready(Err(io::Error::from_raw_os_error(libc::ECANCELED)));
                }
            }
            if feed.len() > 0 {
                return Poll::Ready(Ok(()));
            }
            let pushed = allocation.as_mut().poll(context).map_ok(|buffer| feed.push(buffer));
            feed.set_waker(place, pushed.is_pending().then(|| context.waker().clone()));
            pushed.map_err(io::Error::from)
        })
        .await
    }

    fn start(&mut self) {
        let Provided { ring, id, ref feed } = self.provided;
        let (feed, socket) = (feed.clone(), self.socket.clone());
        let operation = Receive { feed, socket, inbox: VecDeque::new(), is_paused: false };
        if let Hangup::Unwatched = self.hangup {
            let prepare = |socket: &mut Rc<dyn AsFd>| {
                let fd = socket.as_fd().as_raw_fd();
                (opcode::PollAdd::new(Fd(fd), libc::POLLRDHUP as u32).build(), fd)
            };
            // SAFETY: the request refers to no memory, and the operation keeps the socket open.
            self.hangup =
                Hangup::Watched(unsafe { ring.queue().start(self.socket.clone(), prepare) });
        }
        let prepare = |operation: &mut Receive<K, M>| {
            let fd = operation.socket.as_fd().as_raw_fd();
            let Hangup::Seen = self.hangup else {
                return (opcode::RecvMulti::new(Fd(fd), id).build(), fd);
            };
            let once = opcode::Recv::new(Fd(fd), std::ptr::null_mut(), 0).buf_group(id);
            (once.build().flags(squeue::Flags::BUFFER_SELECT), fd)
        };
        // SAFETY: the operation owns the socket, and the feed whose buffers the request writes to.
        self.request = Some(unsafe { ring.queue().start(operation, prepare) });
    }
}

impl<K, M: Readable> Drop for Receiver<'_, K, M> {
    fn drop(&mut self) {
        self.provided.feed.set_waker(&mut self.waiting, None);
    }
}

impl<K, M: Readable> fmt::Debug for Provided<'_, K, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Provided").field("lent", &self.feed.len()).finish_non_exhaustive()
    }
}

impl<K, M: Readable> fmt::Debug for Receiver<'_, K, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Receiver").field("socket", &self.socket.as_fd()).finish_non_exhaustive()
    }
}
