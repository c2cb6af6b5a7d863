//! Words the library's messages for C, whose functions, flags and settings have names of their own.

use std::fmt::{self, Write};

use pinpool::Error;

/// A whole cause, cure or name of a limit as Rust has it, and as C should.
const IN_C: &[(&str, &str)] = &[
    // Pools.
    ("raise the limit", "raise the setting limit"),
    ("raise the segment size", "raise the setting segment_size"),
    ("free buffers, or raise the limit", "free blocks, or raise the setting limit"),
    ("free buffers, or raise the maximum", "free blocks, or raise max in pinpool_reserve_options"),
    ("free some buffers, or trim the pool", "free some blocks, or call pinpool_pool_trim"),
    ("reserve the memory beforehand", "call pinpool_pool_prefill or pinpool_reserve_create first"),
    (
        "no raw block starts here: the pointer is interior, freed already, or owned by a buffer",
        "no block of the caller's starts here: the pointer is interior, or freed already",
    ),
    (
        "a cache guard or a look-up still holds a segment of the pool",
        "a lease still holds a segment of the pool",
    ),
    ("drop it", "call pinpool_lease_release"),
    // Pages and placement.
    (
        "allow mbind and get_mempolicy (in a container, CAP_SYS_NICE), or ask for best effort",
        "allow mbind and get_mempolicy (in a container, CAP_SYS_NICE), or set numa_best_effort=yes",
    ),
    (
        "use a kernel built with NUMA, or ask for best effort",
        "use a kernel built with NUMA, or set numa_best_effort=yes",
    ),
    // Registrars.
    ("put a newly opened one in", "give pinpool_registrar_replace a newly opened one"),
    (
        "checkpoint every part that uses it first",
        "give PINPOOL_CHECKPOINT to every handle that uses it first",
    ),
    (
        "share one registrar through an `Arc`, or use `shared_slots`",
        "share one pinpool_registrar among the ring's users",
    ),
    (
        "have the source export a dma-buf, or load a peer-memory driver",
        "give pinpool_source_cuda PINPOOL_DMA_BUF, or load a peer-memory driver",
    ),
    (
        "stage through host memory, or export no dma-buf and load a peer-memory driver",
        "stage through host memory, or leave PINPOOL_DMA_BUF off and load a peer-memory driver",
    ),
    (
        "map all of the range, and ask to write only where it is writable",
        "map all of the range, and give PINPOOL_READ_ONLY where it is not writable",
    ),
    (
        "ask only for the rights that peers use: EFA, for one, has no REMOTE_ATOMIC",
        "ask only for the rights that peers use: EFA, for one, has no PINPOOL_REMOTE_ATOMIC",
    ),
    ("leave it off, so that the memory is pinned", "leave PINPOOL_ON_DEMAND_PAGING off"),
    (
        "continue or restart it first",
        "give pinpool_notify PINPOOL_CONTINUE or PINPOOL_RESTART first",
    ),
    (
        "call on the ring's thread; a `uring::RingGroup` lets any thread grow and trim the pool",
        "call on the ring's thread, or make the ring without IORING_SETUP_SINGLE_ISSUER",
    ),
    (
        "pin it in pieces, with a cache's `acquire_strided`",
        "lease it from a cache in smaller pieces",
    ),
    // The registration cache.
    ("max_bytes", "cache_max_bytes"),
    ("max_regions", "cache_max_regions"),
    ("MAX_REGIONS", "the largest cache_max_regions"),
    ("use `acquire_pieces`", "use pinpool_cache_acquire, which takes it in pieces"),
    (
        "use `acquire_pieces` with the rights that it has, or unpersist it",
        "use pinpool_cache_acquire with the rights that it has, or call pinpool_cache_unpersist",
    ),
    (
        "use `acquire_pieces` with the rights that it has, or release it",
        "use pinpool_cache_acquire with the rights that it has, or call pinpool_lease_release",
    ),
    (
        "a remote key outlasts the borrow, so opt in with `remote_access`",
        "a remote key outlasts its lease, so opt in with PINPOOL_ALLOW_REMOTE",
    ),
    ("`flush` tries again, and says why", "pinpool_cache_flush tries again, and says why"),
    (
        "a registration has as many guards as can be counted",
        "a registration has as many leases as can be counted",
    ),
    ("release its guards", "call pinpool_lease_release on its leases"),
    (
        "release some guards, or raise the budget",
        "call pinpool_lease_release, or raise cache_max_bytes or cache_max_regions",
    ),
    (
        "raise the budget, which by default follows `ulimit -l` and the device",
        "raise cache_max_bytes, which by default follows `ulimit -l` and the device",
    ),
    (
        "to keep nothing pinned, deregister on release",
        "to keep nothing pinned, set cache_policy=deregister-on-release",
    ),
    ("a cache guard is still held", "a lease of the cache is still held"),
    ("the most guards at a checkpoint", "the most leases at a checkpoint"),
    ("release every guard first", "call pinpool_lease_release on each first"),
    (
        "hold a guard instead",
        "hold a lease without PINPOOL_PERSIST, or for a shared mapping give PINPOOL_WATCH_SHARED",
    ),
    ("give its builder one, or promise to invalidate", "create it with PINPOOL_EXPLICIT"),
    (
        "use Linux 5.19 or later, or a notified cache",
        "use Linux 5.19 or later, or PINPOOL_EXPLICIT",
    ),
    ("build a new cache after a fork", "call pinpool_cache_create again after a fork"),
    // The send buffer.
    ("detach it first", "call pinpool_send_buffer_detach first"),
    ("flush the send buffer first", "call pinpool_send_buffer_start_flush, and let it end, first"),
    ("drop each message once it is sent", "call pinpool_lease_release on each once it is sent"),
    (
        "flush or detach once the message has been packed or dropped",
        "flush or detach once pinpool_send_buffer_pack has returned",
    ),
    (
        "attach less, or use an automatic buffer",
        "attach less, or use pinpool_send_buffer_attach_pool",
    ),
    ("ask for no remote right but REMOTE_READ", "ask for no remote right but PINPOOL_REMOTE_READ"),
    // Regions and endpoints.
    ("take another with `Region::reopen`", "take another with pinpool_region_reopen"),
    ("`rejoin` a new region", "give pinpool_endpoint_rejoin a new region"),
    (
        "take it from a pool on a clone of that `Region`",
        "take it from a pool whose source is pinpool_source_region of that region",
    ),
    ("hand a buffer over instead", "use pinpool_endpoint_hand_over instead"),
    ("flush the endpoint", "call pinpool_endpoint_flush"),
    ("make progress, and try again", "call pinpool_endpoint_progress, and try again"),
    ("add it again", "call pinpool_endpoint_add_peer again"),
];

/// Displays an error in C's words. It does not allocate.
pub(crate) struct InC<'a>(pub(crate) &'a Error);

/// An error writes each phrase in one piece. One that it quotes as its detail ends in a cure.
struct Reworded<'a, 'b>(&'a mut fmt::Formatter<'b>);

impl Write for Reworded<'_, '_> {
    fn write_str(&mut self, piece: &str) -> fmt::Result {
        let found = IN_C.iter().find_map(|&(rust, c)| {
            let before = piece.strip_suffix(rust)?;
            (before.is_empty() || before.ends_with("; ")).then_some([before, c])
        });
        found.unwrap_or([piece, ""]).into_iter().try_for_each(|piece| self.0.write_str(piece))
    }
}

impl fmt::Display for InC<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(Reworded(f), "{}", self.0)
    }
}
