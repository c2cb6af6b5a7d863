//! Makes a ring, turns it, and ends it.

use std::cell::{Cell, RefCell};
use std::os::fd::{AsFd, AsRawFd};
use std::rc::Weak;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;
use std::{fmt, io};

use io_uring::IoUring;
use pinpool_core::{Error, ErrorKind};

use super::bell::Bell;
use super::feed::Refill;
use super::membership::Membership;
use super::queue::Queue;
use crate::os;
use crate::pin::buffer_table::NAME;
use crate::uring::shared::{require_owner, with_room};
use crate::uring::{Key, RingGroup};

const MAX_ENTRIES: u32 = 1 << 15;

/// An io_uring for one thread, whose requests own their buffers and files. It has
/// `IORING_SETUP_SINGLE_ISSUER` and `IORING_SETUP_DEFER_TASKRUN` from Linux 6.1.
///
/// A request is a future, which gives its buffer back with the result. Its first poll queues it, and
/// the next [`turn`](Self::turn) submits it. Dropping the future cancels the request, and the ring
/// keeps the buffer until the kernel is done with it. Dropping the ring cancels all that is left,
/// and waits for it. Each request makes one small allocation.
///
/// A read or write uses its buffer's fixed index if the ring has that buffer or can get it. If not,
/// it is a plain request, and [`stats`](Self::stats) counts it as one.
///
/// ```
/// use std::{fs::File, rc::Rc};
/// use pinpool_core::Pool;
/// use pinpool_posix::{Mmap, uring::{RingGroup, Ring}};
///
/// # if RingGroup::new().is_err() { return Ok(()) }
/// let group = RingGroup::new()?;
/// let pool = Pool::builder(Mmap::new()).register(group.clone()).build()?;
/// let (ring, file) = (Ring::new(&group)?, Rc::new(File::open("/dev/zero")?));
///
/// let (read, buffer) = ring.block_on(ring.read_at(file.clone(), pool.alloc(4096)?, 100, 0))?;
/// assert_eq!((read?, &buffer[..]), (100, &[0; 100][..]));
/// assert_eq!(ring.stats().fixed_requests, 1);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Ring {
    queue: Queue,
    group: Option<(RingGroup, Arc<Membership>)>,
    waker: Waker,
    feeds: RefCell<Vec<Weak<dyn Refill>>>,
    stats: Cell<RingStats>,
    turns: Cell<u64>,
}

/// Options for a [`Ring`].
#[derive(Clone, Debug)]
#[must_use]
pub struct RingBuilder {
    group: Option<RingGroup>,
    entries: u32,
}

/// A ring's counts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize), serde(default))]
#[non_exhaustive]
pub struct RingStats {
    /// Requests that are queued or with the kernel.
    pub in_flight: usize,
    /// Reads and writes so far that had a fixed buffer.
    pub fixed_requests: u64,
    /// Those that had none: the memory was not the group's, or the ring could not pin it.
    pub plain_requests: u64,
}

impl RingBuilder {
    /// The group that it joins. With none, every request is a plain one.
    pub fn group(self, group: &RingGroup) -> Self {
        Self { group: Some(group.clone()), ..self }
    }

    /// How many requests one system call can submit: 64 by default, and 32,768 at most. It does not
    /// limit how many are in flight. Some kernels charge a ring to the memlock limit, at about 100
    /// bytes an entry and two pages at least.
    pub fn entries(self, entries: u32) -> Self {
        Self { entries, ..self }
    }

    /// Creates the ring, for the calling thread. If the memlock limit is met, pools and caches
    /// release what is idle first. Allocates and calls the OS.
    pub fn build(self) -> Result<Ring, Error> {
        let Self { group, entries } = self;
        if !(1..=MAX_ENTRIES).contains(&entries) {
            return Err(Error::new(ErrorKind::InvalidArgument, "too few or too many entries")
                .with_backend(NAME)
                .with_count_limit("the most", MAX_ENTRIES as usize));
        }
        group.iter().try_for_each(|group| require_owner(group.shared().owner))?;
        let create = || {
            let mut builder = IoUring::builder();
            match builder.setup_single_issuer().setup_defer_taskrun().build(entries) {
                Err(cause) if cause.raw_os_error() == Some(libc::EINVAL) => IoUring::new(entries),
                outcome => outcome,
            }
        };
        let ring =
            with_room(group.as_ref().map(RingGroup::shared), "cannot create a ring", create)?;
        let bell = Bell::new().map_err(|cause| os::error(NAME, "cannot create an eventfd", &cause));
        let bell = Arc::new(bell?);
        let queue = Queue::new(ring, bell.clone());
        let join = |group| Membership::new(group, queue.ring().clone(), bell.clone());
        let membership = group.as_ref().map(join).transpose()?;
        let (feeds, stats, turns) = Default::default();
        Ok(Ring { queue, group: group.zip(membership), waker: bell.into(), feeds, stats, turns })
    }
}

impl Ring {
    /// A ring for the calling thread, which joins `group`. Allocates and calls the OS.
    pub fn new(group: &RingGroup) -> Result<Self, Error> {
        Self::builder().group(group).build()
    }

    /// As [`new`](Self::new), with options.
    pub fn builder() -> RingBuilder {
        RingBuilder { group: None, entries: 64 }
    }

    /// Polls `future` and turns the ring, until the future is ready. It fails only if a turn does.
    pub fn block_on<F: Future>(&self, future: F) -> io::Result<F::Output> {
        let mut future = std::pin::pin!(future);
        loop {
            let turns = self.turns.get();
            match future.as_mut().poll(&mut Context::from_waker(&self.waker)) {
                Poll::Ready(output) => return Ok(output),
                // A turn from inside the future may have used up a wake that was meant for this loop.
                Poll::Pending => {
                    self.turn((self.turns.get() != turns).then_some(Duration::ZERO))?
                }
            }
        }
    }

    /// One round, for an executor of your own, which polls its woken tasks after each. It submits
    /// what is queued, and sleeps until a completion, a wake of [`waker`](Self::waker), a signal or
    /// the timeout. Then it wakes the requests that completed, and drops what the group has
    /// deregistered. Mostly that is one system call.
    pub fn turn(&self, timeout: Option<Duration>) -> io::Result<()> {
        require_owner(self.queue.owner())?;
        self.turns.set(self.turns.get() + 1);
        let feed = |index| self.feeds.borrow().get(index).map(Weak::upgrade);
        (0..).map_while(feed).flatten().for_each(|feed| feed.refill());
        let outcome = self.queue.turn(timeout);
        if let Some((_, membership)) = &self.group {
            membership.refresh();
        }
        outcome
    }

    /// Ends the sleep of this turn or the next, from any thread.
    pub fn waker(&self) -> &Waker {
        &self.waker
    }

    /// Cancels this ring's requests on the descriptor of `file`. Each gives its buffer back, with
    /// `ECANCELED` or with its result if it was too far along. Takes time linear in the requests.
    pub fn cancel(&self, file: impl AsFd) {
        self.queue.cancel(file.as_fd().as_raw_fd());
    }

    /// Its counts.
    pub fn stats(&self) -> RingStats {
        RingStats { in_flight: self.queue.in_flight(), ..self.stats.get() }
    }

    pub(super) fn queue(&self) -> &Queue {
        &self.queue
    }

    pub(super) fn group(&self) -> Option<&RingGroup> {
        self.group.as_ref().map(|(group, _)| group)
    }

    /// The index for a read or write, which is counted.
    pub(super) fn index(&self, key: Option<&Key>) -> Option<u16> {
        let index = self.group.as_ref().zip(key).and_then(|((_, member), key)| member.index(key));
        let mut stats = self.stats.get();
        *if index.is_some() { &mut stats.fixed_requests } else { &mut stats.plain_requests } += 1;
        self.stats.set(stats);
        index
    }

    /// Refills `feed` at each turn, for as long as it lives.
    pub(super) fn add_feed(&self, feed: Weak<dyn Refill>) {
        let mut feeds = self.feeds.borrow_mut();
        feeds.retain(|feed| feed.strong_count() > 0);
        feeds.push(feed);
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        self.queue.end();
        if let Some((_, membership)) = &self.group {
            membership.leave();
        }
    }
}

impl fmt::Debug for Ring {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Ring").field("stats", &self.stats()).finish_non_exhaustive()
    }
}
