//! The registration cache, for memory that no pool owns.
#![allow(unsafe_code)]

use std::ffi::{c_char, c_void};

use pinpool::cache::{Cache, Span};
use pinpool::posix::monitor::Userfaultfd;
use pinpool::registrar::KeyList;
use pinpool::settings::Scope;
use pinpool::{Error, ErrorKind, cuda};

use crate::args::{self, growable, invalid, stats};
use crate::error::{call, pinpool_error, pinpool_status};
use crate::fallbacks::{Given, Unmet};
use crate::handle::{Watch, create, get, kind, refuse_if_any};
use crate::lease::{Held, Lease, Lender, pinpool_lease};
use crate::named_keys::NamedKeys;
use crate::options::{
    self, PINPOOL_ALLOW_REMOTE, PINPOOL_ENVIRONMENT, PINPOOL_EXPLICIT, PINPOOL_HIT_ONLY,
    PINPOOL_PERSIST, PINPOOL_WATCH_SHARED, pinpool_access, pinpool_flags,
};
use crate::pool::pinpool_pool;
use crate::registrar::{Registrars, pinpool_registrar};
use crate::registry::pinpool_registry;

/// Keeps registrations of the application's own memory, and never serves a stale one.
pub struct pinpool_cache {
    pub(crate) cache: Box<Cache<KeyList>>,
    registries: NamedKeys,
    pub(crate) unmet: Box<Unmet>,
}
kind!(pinpool_cache, Cache, |it| refuse_if_any(it.cache.guards_held(), "leases are still held"));

/// The cache, for guards that a lease holds, and how the lease tells that it is still there.
#[inline(always)]
unsafe fn lend(cache: *mut pinpool_cache) -> Result<(&'static Cache<KeyList>, Lender), Error> {
    let it = get(cache)?;
    Ok((&it.cache, Lender { watch: Watch::new(cache), registries: &it.registries }))
}

/// The options of a cache.
#[repr(C)]
pub struct pinpool_cache_options {
    /// The sizeof this struct.
    pub struct_size: usize,
    /// Text such as "cache_max_bytes=1G cache_policy=leave-pinned", or NULL.
    pub settings: *const c_char,
    /// Each range is registered with all of these, or with none.
    pub registrars: *const *mut pinpool_registrar,
    /// How many there are.
    pub registrar_count: usize,
    /// Pools whose memory resolves to their own keys. Each was created with the cache's registrars
    /// first, in the same order.
    pub pools: *const *mut pinpool_pool,
    /// How many there are.
    pub pool_count: usize,
    /// A CUcontext through which to recognise device memory, or NULL.
    pub cuda_context: *mut c_void,
    /// PINPOOL_ENVIRONMENT, PINPOOL_ALLOW_REMOTE, and one of PINPOOL_EXPLICIT and
    /// PINPOOL_WATCH_SHARED.
    pub flags: pinpool_flags,
    /// Zero.
    pub reserved: u32,
    /// Registries whose blocks resolve to their own keys. Each has had all of the cache's registrars
    /// entered. A block has the keys of only those that its allocation chose.
    pub registries: *const *mut pinpool_registry,
    /// How many there are.
    pub registry_count: usize,
}

/// A cache's counts.
#[repr(C)]
pub struct pinpool_cache_stats {
    /// The sizeof this struct, which the caller sets.
    pub struct_size: usize,
    /// The registrations that stand now.
    pub regions: usize,
    /// Their bytes.
    pub pinned_bytes: usize,
    /// The part of those that could not be deregistered.
    pub withheld_bytes: usize,
    /// The budget on `regions`.
    pub max_regions: usize,
    /// The budget on `pinned_bytes`.
    pub max_bytes: usize,
    /// Ranges served by a registration that was there already.
    pub hits: u64,
    /// Ranges that were registered.
    pub misses: u64,
    /// The misses that served one use only, because the memory could not be watched.
    pub uncached: u64,
    /// Registrations replaced by a larger one.
    pub merges: u64,
    /// Idle registrations given up for room, or by a trim.
    pub evictions: u64,
    /// Registrations given up because their memory went away.
    pub invalidations: u64,
    /// Times that so many invalidations piled up that everything was invalidated.
    pub overflows: u64,
    /// Attempts to deregister that failed.
    pub failed_deregistrations: u64,
    /// The part of `uncached` that the monitor refused, having used up its budget of mappings.
    pub over_watch_budget: u64,
    /// The PINPOOL_FELL_BACK_* bits of the settings that are not applied.
    pub fallbacks: u64,
}
growable!(pinpool_cache_options, pinpool_cache_stats);

/// An address range.
#[repr(C)]
pub struct pinpool_range {
    /// The first byte.
    pub data: *const c_void,
    /// The length.
    pub size: usize,
}

/// Creates a cache. Without PINPOOL_EXPLICIT it watches private anonymous memory through
/// userfaultfd, on a thread that all caches share, and registers other memory for each use.
///
/// The mlock and CUDA registrars pin addresses, not pages. With them a range stays registered only
/// while it is leased or persistent. Call pinpool_cache_unpersist before freeing a persistent one.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinpool_cache_create(
    options: *const pinpool_cache_options,
    cache: *mut *mut pinpool_cache,
    error: *mut pinpool_error,
) -> pinpool_status {
    create(cache, error, || {
        let given = args::read(options)?;
        options::flags(given.reserved, [])?;
        let [environment, explicit, remote, shared] = options::flags(
            given.flags,
            [PINPOOL_ENVIRONMENT, PINPOOL_EXPLICIT, PINPOOL_ALLOW_REMOTE, PINPOOL_WATCH_SHARED],
        )?;
        let registrars = Registrars::new(given.registrars, given.registrar_count, false)?;
        let list = registrars.list.clone();
        let builder = match [explicit, shared] {
            [false, false] => pinpool::cache::monitored(list),
            [false, true] => Cache::builder(list).monitor(Userfaultfd::private_and_shared()),
            [true, false] => pinpool::cache::explicit(list),
            [true, true] => {
                return Err(invalid(
                    "PINPOOL_EXPLICIT and PINPOOL_WATCH_SHARED exclude each other",
                ));
            }
        };
        let builder = if remote { builder.remote_access() } else { builder };
        let settings = Given::read(given.settings, environment)?;
        let builder = settings.all.cache(builder);
        let mut cache = if given.cuda_context.is_null() {
            builder.build()?
        } else {
            let context = cuda::Context::from_raw(given.cuda_context)?;
            builder.device_memory(move |ptr| context.device_allocation(ptr)).build()?
        };
        for &pool in args::array(given.pools, given.pool_count, "pools")? {
            let pool = get(pool)?;
            if !pool.registrars.starts_with(&registrars) {
                return Err(invalid("a pool's first registrars are not the cache's"));
            }
            cache.add_pool(&pool.pool)?;
        }
        let mut registries = NamedKeys::default();
        for &registry in args::array(given.registries, given.registry_count, "registries")? {
            let registry = get(registry)?;
            registries.add(registry, &registrars)?;
            cache.add_registry(&registry.0)?;
        }
        let unmet = Box::new(settings.outside(&[Scope::Cache]));
        Ok(pinpool_cache { cache: Box::new(cache), registries, unmet })
    })
}

/// Holds registrations that cover a range with at least the rights in `access`. A hit takes no lock
/// and does not allocate; without PINPOOL_EXPLICIT it makes one system call. Flags: one of
/// PINPOOL_HIT_ONLY and PINPOOL_PERSIST.
///
/// From the start of the call until the lease is released, no thread may free, unmap, move, map over
/// or discard (MADV_DONTNEED, MADV_FREE) any of the range, and no such change may still be under way
/// at the start. The kernel reports a discard before the pages go, so an acquire that overlaps one
/// can cache the old pages, and give their key to later callers.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinpool_cache_acquire(
    cache: *mut pinpool_cache,
    data: *const c_void,
    size: usize,
    access: pinpool_access,
    flags: pinpool_flags,
    lease: *mut pinpool_lease,
    error: *mut pinpool_error,
) -> pinpool_status {
    call(error, || {
        let lease = Lease::prepare(lease)?;
        let (cache, lender) = lend(cache)?;
        let (ptr, access) = (args::address(data, "data")?, options::access(access)?);
        let span = || Span::from_raw(ptr, size);
        let guard = match options::flags(flags, [PINPOOL_HIT_ONLY, PINPOOL_PERSIST])? {
            [false, false] => cache.acquire(span(), access),
            [false, true] => {
                cache.persist(span(), access).and_then(|()| cache.acquire(span(), access))
            }
            [true, false] => cache
                .lookup(span(), access)
                .ok_or_else(|| Error::new(ErrorKind::NotFound, "the range is not cached")),
            [true, true] => Err(invalid("PINPOOL_HIT_ONLY and PINPOOL_PERSIST exclude each other")),
        };
        let held = match guard {
            Err(error) if matches!(error.kind(), ErrorKind::TooLarge | ErrorKind::Busy) => {
                if flags & PINPOOL_PERSIST != 0 {
                    cache.persist(span(), access)?;
                }
                Held::Guards(cache.acquire_pieces(span(), access)?, lender)
            }
            guard => Held::Guard(guard?, lender),
        };
        lease.hold(ptr, size, held);
        Ok(())
    })
}

/// Acquires all of `count` ranges, or none, in one lease. Its `data` is NULL. As with
/// pinpool_cache_acquire, no range may be freed, unmapped or discarded until the lease is released.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinpool_cache_acquire_batch(
    cache: *mut pinpool_cache,
    ranges: *const pinpool_range,
    count: usize,
    access: pinpool_access,
    lease: *mut pinpool_lease,
    error: *mut pinpool_error,
) -> pinpool_status {
    call(error, || {
        let lease = Lease::prepare(lease)?;
        let (cache, lender) = lend(cache)?;
        let ranges = args::array(ranges, count, "ranges")?;
        ranges
            .iter()
            .try_for_each(|range| args::address(range.data, "a range's data").map(drop))?;
        let spans = ranges.iter().map(|range| Span::from_raw(range.data.cast(), range.size));
        lease.hold(
            std::ptr::null(),
            0,
            Held::Guards(cache.acquire_batch(spans, options::access(access)?)?, lender),
        );
        Ok(())
    })
}

/// Gives up the PINPOOL_PERSIST registrations that overlap a range, each once it is not leased. It
/// takes the lock and calls the registrars.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinpool_cache_unpersist(
    cache: *mut pinpool_cache,
    data: *const c_void,
    size: usize,
    error: *mut pinpool_error,
) -> pinpool_status {
    call(error, || get(cache)?.cache.unpersist(args::address(data, "data")?, size))
}

/// Says that a range is going away, so that no registration which overlaps it is hit again, not even
/// a persistent one. Leases stay valid. It never allocates, blocks or calls a registrar, so it may
/// be called from inside free, a munmap hook or a signal handler.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinpool_cache_invalidate(
    cache: *mut pinpool_cache,
    data: *const c_void,
    size: usize,
    error: *mut pinpool_error,
) -> pinpool_status {
    call(error, || get(cache).map(|it| it.cache.invalidate(data.cast(), size)))
}

/// Deregisters what is invalidated and idle, and what failed before.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinpool_cache_flush(
    cache: *mut pinpool_cache,
    error: *mut pinpool_error,
) -> pinpool_status {
    call(error, || get(cache)?.cache.flush())
}

/// Flushes, and evicts everything that is idle and not persistent.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinpool_cache_trim(
    cache: *mut pinpool_cache,
    error: *mut pinpool_error,
) -> pinpool_status {
    call(error, || get(cache)?.cache.trim())
}

/// PINPOOL_OK if the cache can keep host memory registered. If not, it registers for each use, and
/// this says why.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinpool_cache_check_monitor(
    cache: *mut pinpool_cache,
    error: *mut pinpool_error,
) -> pinpool_status {
    call(error, || get(cache)?.cache.monitor_error().map_or(Ok(()), Err))
}

/// Fills `*stats`, under the cache's lock.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinpool_cache_get_stats(
    cache: *mut pinpool_cache,
    stats: *mut pinpool_cache_stats,
    error: *mut pinpool_error,
) -> pinpool_status {
    call(error, || {
        let (from, unmet) = get(cache).map(|it| (it.cache.stats(), it.unmet.bits()))?;
        args::write(
            stats,
            stats!(pinpool_cache_stats, from, [
                regions, pinned_bytes, withheld_bytes, max_regions, max_bytes, hits, misses,
                uncached, merges, evictions, invalidations, overflows, failed_deregistrations
            ], over_watch_budget: from.over_watch_budget, fallbacks: unmet as u64),
        )
    })
}
