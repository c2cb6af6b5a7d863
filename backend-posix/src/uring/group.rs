//! The registrar that serves many rings.

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;

use pinpool_core::registrar::Limits;
use pinpool_core::{Access, Allowances, Error, Registrar, Segment};

use super::ledger::{Key, RingGroupStats};
use super::member::Member;
use super::shared::Shared;
use crate::os::memlock;
use crate::pin::buffer_table::{self, DEFAULT_SLOTS, MAX_LEN, NAME};

/// Registers ranges as fixed buffers of any number of rings. A clone is the same group.
///
/// Memory is pinned once, in a ring of the group's own, and members clone its table. So any thread
/// may grow or trim the pool, even if the rings have `IORING_SETUP_SINGLE_ISSUER`. Before Linux
/// 6.13 each member pins the ranges that it uses, under the same indexes; [`stats`](Self::stats)
/// says so.
///
/// Deregistering never waits. The pages stay pinned, and their slot is not reused, until every
/// member has dropped them. A registration that needs that room wakes the members, and waits for
/// them for up to 50 ms. Neither allocates.
///
/// ```
/// use pinpool_core::Pool;
/// use pinpool_posix::{Mmap, uring::RingGroup};
///
/// # if RingGroup::new().is_err() { return Ok(()) }
/// let group = RingGroup::new()?;
/// let pool = Pool::builder(Mmap::new()).register(group.clone()).build()?;
/// let buffer = pool.alloc(4096)?;
///
/// let (first, second) = (io_uring::IoUring::new(8)?, io_uring::IoUring::new(8)?);
/// let (mut a, mut b) = (group.join(&first)?, group.join(&second)?);
/// assert_eq!(a.index(&first, buffer.keys())?, b.index(&second, buffer.keys())?);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
pub struct RingGroup(Arc<Shared>);

/// Options for a [`RingGroup`].
#[derive(Clone, Debug)]
#[must_use]
pub struct RingGroupBuilder {
    slots: usize,
    clone_buffers: bool,
}

impl RingGroupBuilder {
    /// How many ranges can be registered at once. The default is 1,024, and the kernel allows 16,384.
    pub fn slots(self, slots: usize) -> Self {
        Self { slots, ..self }
    }

    /// With `false`, each member registers for itself as on an old kernel, so that you can test it.
    pub fn clone_buffers(self, clone_buffers: bool) -> Self {
        Self { clone_buffers, ..self }
    }

    /// Creates the group's own ring. Allocates and calls the OS.
    pub fn build(self) -> Result<RingGroup, Error> {
        Shared::new(self.slots, self.clone_buffers).map(|shared| RingGroup(Arc::new(shared)))
    }
}

impl RingGroup {
    /// A group with no members. Needs Linux 5.13. Allocates and calls the OS.
    pub fn new() -> Result<Self, Error> {
        Self::builder().build()
    }

    /// As [`new`](Self::new), with options.
    pub fn builder() -> RingGroupBuilder {
        RingGroupBuilder { slots: DEFAULT_SLOTS, clone_buffers: true }
    }

    /// Gives `ring`, which has no fixed buffers yet, the group's table. Call it on the ring's thread.
    /// The membership does not keep the ring open. Allocates and calls the OS.
    pub fn join(&self, ring: impl AsFd) -> Result<Member, Error> {
        Member::join(self.0.clone(), ring.as_fd())
    }

    /// Its counts, which are all zero in a forked child. Takes the lock, and time linear in the slots.
    pub fn stats(&self) -> RingGroupStats {
        if self.0.owner.is_current() { self.0.ledger.stats() } else { RingGroupStats::default() }
    }

    #[allow(dead_code, reason = "only `Ring` needs it, and not every target has that")]
    pub(super) fn shared(&self) -> &Shared {
        &self.0
    }
}

#[allow(unsafe_code, reason = "two methods of the trait are `unsafe`")]
impl Registrar for RingGroup {
    type Key = Key;

    fn name(&self) -> &'static str {
        NAME
    }

    fn limits(&self) -> Limits {
        let mut limits = Limits::default();
        (limits.max_len, limits.max_count) = (MAX_LEN, self.0.slots);
        limits.allowances = Allowances::of(&*self.0);
        let mut limits = memlock::bound(limits);
        if limits.max_bytes < usize::MAX {
            // A request that only the rings' own pages keep from fitting must not wait for good.
            limits.max_bytes = limits.max_bytes.saturating_sub(self.0.ring_bytes());
        }
        limits
    }

    unsafe fn register(&self, segment: &Segment, _: Access) -> Result<Key, Error> {
        let shared = &*self.0;
        let (range, bytes) = buffer_table::admit(shared.owner, segment)?;
        let pin = |index, registered| match shared.source() {
            Some(table) => table.fill(index, range.clone()),
            // Members pin it later. The pool is still held to what one of them could pin.
            None if registered + bytes as u64 <= memlock::budget() as u64 => Ok(()),
            None => Err(io::Error::from_raw_os_error(libc::ENOMEM)),
        };
        let attempt = || shared.ledger.register(range.clone(), bytes, pin);
        let outcome = attempt().or_else(|refusal| {
            let lacks_room = refusal.cause.as_ref().is_none_or(|cause| {
                cause.raw_os_error() == Some(libc::ENOMEM) && refusal.stats.clones_buffers
            });
            if !lacks_room || refusal.stats.retired_bytes == 0 {
                return Err(refusal);
            }
            shared.wait_for_members();
            attempt()
        });
        outcome.map_err(|refusal| shared.explain(refusal))
    }

    unsafe fn deregister(&self, segment: &Segment, key: &Key) -> Result<(), Error> {
        segment.check_retry()?;
        // A child shares the rings, and the slot is still the parent's.
        if !self.0.owner.is_current() {
            return Ok(());
        }
        let unpin = |index| self.0.source().map_or(Ok(()), |table| table.empty(index));
        let outcome = self.0.ledger.deregister(key, unpin);
        outcome.map_err(|cause| buffer_table::error("cannot deregister a buffer", &cause))
    }
}
