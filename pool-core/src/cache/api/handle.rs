//! The cache's public operations.

use core::fmt;
use core::mem::ManuallyDrop;

use super::guard::{Guard, Typed};
use super::pools::{AnyPool, Pools};
use crate::cache::request::{Purpose, Request};
use crate::cache::span::Span;
use crate::cache::stats::CacheStats;
use crate::{Access, Error, Memory, Pool, SegmentRef};

/// A cache of registrations, whose keys are `K`. Any number of threads may share it.
///
/// Its registrar and its other backends may call it to hit, to invalidate and to drop guards. A call
/// that would need a backend again is `Busy`. Dropping the cache deregisters everything.
///
/// ```
/// use pinpool_core::cache::Cache;
/// use pinpool_core::Access;
///
/// # let nic = pinpool_core::testing::MockRegistrar::new("nic");
/// // SAFETY: `message` is invalidated before it is freed, and the process does not fork.
/// let cache = unsafe { Cache::builder(nic).explicit() }.max_bytes(64 << 20).build()?;
/// let message = vec![7_u8; 100_000];
/// for part in message.chunks(25_000).rev().chain([&message[..], &message[10..20]]) {
///     let guard = cache.acquire(part, Access::default())?;
///     assert!(guard.keys().covers(part.as_ptr(), part.len()));
/// }
/// cache.invalidate(message.as_ptr(), message.len());
/// drop(message);
/// cache.flush()?;
/// assert_eq!(cache.stats().pinned_bytes, 0);
/// # Ok::<(), pinpool_core::Error>(())
/// ```
pub struct Cache<K> {
    /// Leaked in a forked child, where its lock may be held by a thread that is not there.
    pub(super) shared: ManuallyDrop<Typed<K>>,
    pub(super) pools: ManuallyDrop<Pools<K>>,
}

impl<K> Cache<K> {
    pub(super) fn new(shared: Typed<K>) -> Self {
        let pools = ManuallyDrop::new(Pools::new(shared.tables()));
        Self { shared: ManuallyDrop::new(shared), pools }
    }

    /// Resolves the memory of `pool` to the pool's own registrations from now on, as hits that
    /// count against no budget. Rights that the pool lacks are registered for the one use. The
    /// cache keeps a handle to the pool. This allocates.
    pub fn add_pool<M: Memory>(&mut self, pool: &Pool<K, M>) -> Result<(), Error>
    where
        K: Send + Sync + 'static,
    {
        self.add_any_pool(pool.clone())
    }

    pub(crate) fn add_any_pool(&mut self, pool: impl AnyPool<K> + 'static) -> Result<(), Error>
    where
        K: 'static,
    {
        self.shared.refuse_if_forked()?;
        self.pools.add(self.shared.tables(), pool)
    }

    /// One registration that covers `memory` with at least the rights in `access`.
    ///
    /// A hit takes no lock and does not allocate; under a monitor it makes one system call,
    /// unless the memory is kept as a part of the [`heap`](crate::cache::CacheBuilder::heap). The
    /// first call after an invalidation takes the lock, and may deregister. A miss calls the
    /// registrar, may evict and allocate, and waits for a thread that is registering the same range.
    ///
    /// # Errors
    ///
    /// - `InvalidArgument`: the range is empty, wraps around or is not mapped.
    /// - `TooLarge`: it is above the byte budget, or needs [pieces](Self::acquire_pieces).
    /// - `Exhausted`: a budget or the registrar is full, and nothing is idle, here or in the other
    ///   caches and pools of the device.
    /// - `Busy`: the registrar cannot overlap, and a registration that is in use is in the way.
    ///   Or it is a miss from inside one of the cache's own backends.
    /// - `PermissionDenied`: remote rights were not [allowed](crate::cache::CacheBuilder::remote_access).
    #[inline(always)]
    pub fn acquire<'a>(
        &'a self,
        memory: impl Into<Span<'a>>,
        access: Access,
    ) -> Result<Guard<'a, K>, Error> {
        let span = memory.into();
        let slow = || Ok(self.acquire_front(span, access, Purpose::Whole, &mut false)?.0);
        self.shared.quick_hit_or((span, access), slow)
    }

    /// A guard of the range or of its front, and whether it was registered.
    #[inline(never)]
    pub(super) fn acquire_front(
        &self,
        span: Span<'_>,
        access: Access,
        purpose: Purpose,
        is_caught_up: &mut bool,
    ) -> Result<(Guard<'_, K>, bool), Error> {
        let Span { ptr, len, .. } = span;
        let (shared, addr, takes_piece) = (&*self.shared, ptr.addr(), purpose != Purpose::Whole);
        shared.admit(addr, len)?;
        let pooled = self.pools.lookup(ptr);
        if let Some(len) = pooled.as_ref().and_then(|s| served(s, addr, len, access, takes_piece))
            && let Some(segment) = pooled
        {
            segment.try_keys()?;
            return Ok((shared.pool_guard(segment, ptr, len), false));
        }
        let request = shared.request(span, access, purpose, is_caught_up)?;
        let request = Request { is_pooled: pooled.is_some(), ..request };
        shared.acquire_guard(ptr, &request)
    }

    /// A guard if [`acquire`](Self::acquire) would hit. It never registers, and costs the same.
    pub fn lookup<'a>(
        &'a self,
        memory: impl Into<Span<'a>>,
        access: Access,
    ) -> Option<Guard<'a, K>> {
        let span @ Span { ptr, len, .. } = memory.into();
        let shared = &*self.shared;
        shared.admit(ptr.addr(), len).ok()?;
        if let Some(segment) = self.pools.lookup(ptr) {
            let len = served(&segment, ptr.addr(), len, access, false)?;
            return Some(shared.pool_guard(segment, ptr, len));
        }
        shared.lookup_guard(ptr, &shared.request(span, access, Purpose::Whole, &mut false).ok()?)
    }

    /// Registers `memory` as [`acquire_pieces`](Self::acquire_pieces) does, and keeps it whatever
    /// the policy and the budgets, until it is invalidated or [unpersisted](Self::unpersist).
    /// Memory that the cache cannot keep is `Unsupported`.
    ///
    /// If the registrar [pins by address](crate::Registrar::pins_by_address), unpersist the range
    /// before it is freed or moved. Otherwise the pin is undone late, and may be left behind.
    pub fn persist<'a>(&'a self, memory: impl Into<Span<'a>>, access: Access) -> Result<(), Error> {
        let pieces = self.acquire_all([memory], access, Purpose::PersistentPiece)?;
        self.shared.persist(pieces.iter().filter_map(Guard::entry))
    }

    /// Gives up the persistent registrations that overlap a range, each once it is idle. It takes
    /// the lock and calls the registrar.
    pub fn unpersist(&self, ptr: *const u8, len: usize) -> Result<(), Error> {
        self.shared.unpersist(ptr.addr(), len)
    }

    /// Says that a range is going away: no registration that overlaps it is hit again. Guards that
    /// are held stay valid, and a later call deregisters.
    ///
    /// It never allocates, blocks, logs or calls the OS or the registrar, so it may be called from
    /// inside `free`, a `munmap` hook or a signal handler. A range that touches nothing cached is
    /// dropped at once. If 512 others pile up between calls, what lies around the rest goes too.
    #[inline]
    pub fn invalidate(&self, ptr: *const u8, len: usize) {
        self.shared.read().subscription.invalidate(ptr.addr(), len);
    }

    /// Deregisters what is invalidated and idle, what belongs to a device allocation that is gone,
    /// and what failed before, and reports the first failure. Keys that lack a member since added
    /// to a run-time list of registrars go too. It takes time linear in the regions.
    pub fn flush(&self) -> Result<(), Error> {
        self.shared.flush(false)
    }

    /// [`flush`](Self::flush), and evicts everything that is idle and not persistent.
    pub fn trim(&self) -> Result<(), Error> {
        self.shared.flush(true)
    }

    /// The counters. It takes the lock and asks the monitor. In a forked child they are all zero.
    pub fn stats(&self) -> CacheStats {
        self.shared.stats()
    }

    /// Why the cache keeps no host memory pinned but the heap's, if that is so: it has no monitor, or
    /// the monitor did not start. It takes the lock.
    pub fn monitor_error(&self) -> Option<Error> {
        self.shared.monitor_error()
    }

    /// The generation of the keys, which goes up with each checkpoint.
    pub fn generation(&self) -> u64 {
        self.shared.generation()
    }

    /// The guards that are held, or 0 once it is terminated and in a forked child.
    #[doc(hidden)]
    pub fn guards_held(&self) -> usize {
        self.shared.guards_held()
    }
}

/// How much of a range that starts in a pool's segment the pool's registration serves.
fn served<K>(
    found: &SegmentRef<'_, K>,
    addr: usize,
    len: usize,
    access: Access,
    takes_piece: bool,
) -> Option<usize> {
    let room = found.segment().len() - (addr - found.segment().addr());
    (found.access().contains(access) && (takes_piece || len <= room)).then(|| len.min(room))
}

impl<K> fmt::Debug for Cache<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Cache")
            .field("registrar", &self.shared.registrar_name())
            .finish_non_exhaustive()
    }
}
