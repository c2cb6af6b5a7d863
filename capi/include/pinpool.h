/* pinpool: memory that is already mapped, NUMA-placed and registered.
 * SPDX-License-Identifier: MIT OR Apache-2.0
 * Generated from capi/src by capi/generate-header.
 *
 * - A call that can fail returns a pinpool_status, and fills its last argument unless that is NULL.
 *   After a failure nothing has changed, and its outputs are NULL or empty.
 * - Any thread may use a handle at any time, apart from an endpoint or a packet cache. Nothing
 *   may use one while it is destroyed or takes an event.
 * - Zero a struct that has a struct_size, and set that to its sizeof. Zero is each option's
 *   default, and NULL options are all defaults. No call keeps a pointer to options or to a string.
 * - A callback may run on any thread, on several at once, and never under a lock. It returns 0 or
 *   an errno value of either sign, where ENOMEM, ENOSPC and EAGAIN mean that releasing something may
 *   help. It must not throw or longjmp.
 * - A callback may call pinpool. A call that would have to wait for the one in progress is
 *   PINPOOL_BUSY. It must not destroy a handle that a call in progress is using, or give it an event.
 */

#ifndef PINPOOL_H
#define PINPOOL_H

#include <stddef.h>
#include <stdint.h>

// Huge pages were asked for, and ordinary ones were used, or a source that chooses its own.
#define PINPOOL_FELL_BACK_SMALL_PAGES 1

// NUMA placement was asked for, and did not happen.
#define PINPOOL_FELL_BACK_UNBOUND 2

// The first sub-allocator that the settings name is unknown, and a later one is used.
#define PINPOOL_FELL_BACK_SUB_ALLOCATOR 4

// A setting was given that is not applied. pinpool_check_settings names it.
#define PINPOOL_FELL_BACK_SETTING 8

// The bytes of an attached buffer that a message takes beyond its length: MPI_BSEND_OVERHEAD.
#define PINPOOL_BSEND_OVERHEAD 96

// The message is a block that was handed over. It may be written, and kept.
#define PINPOOL_MESSAGE_LOAN 1

// With PINPOOL_PEER_GONE: the peer did not die, but closed its endpoint.
#define PINPOOL_MESSAGE_LEFT 2

// Keeps registrations of the application's own memory, and never serves a stale one.
typedef struct pinpool_cache pinpool_cache;

// One seat's way to exchange messages with the others. It is for one thread at a time.
typedef struct pinpool_endpoint pinpool_endpoint;

// A block of a packet reserve. Its bytes are a window of the block, with headroom before them and
// tailroom after. It is for one thread at a time, and is not for pinpool_destroy.
typedef struct pinpool_packet pinpool_packet;

// Free packets of one reserve, kept at hand. It is for one thread at a time.
typedef struct pinpool_packet_cache pinpool_packet_cache;

// A fixed number of equal blocks, which are taken and given back in bursts. To its pool they are
// all allocated until it is destroyed.
typedef struct pinpool_packet_reserve pinpool_packet_reserve;

// Takes segments from a source, registers each once, and divides them into blocks.
typedef struct pinpool_pool pinpool_pool;

// Memory that processes share, and this process's seat in it.
typedef struct pinpool_region pinpool_region;

// Makes memory usable by a device. Any number of pools and caches may share one.
typedef struct pinpool_registrar pinpool_registrar;

// Allocates from sources and registrars that are entered by name, as MPI_Alloc_mem does.
typedef struct pinpool_registry pinpool_registry;

// Blocks of one exact size, set aside in a pool.
typedef struct pinpool_reserve pinpool_reserve;

// Holds outgoing messages in an attached buffer until their sends complete.
typedef struct pinpool_send_buffer pinpool_send_buffer;

// Gives and takes back segments. Any number of pools may share one.
typedef struct pinpool_source pinpool_source;

// PINPOOL_OK, or why a call failed. Later releases may add values.
typedef int32_t pinpool_status;

// The details of a failure. A call that succeeds does not write it.
typedef struct pinpool_error {
  // What the call returned.
  pinpool_status status;
  // The backend's own code, such as an errno value or a CUresult, or 0.
  int32_t backend_code;
  // The cause and the cure, in UTF-8. It always ends in a zero byte.
  char message[504];
} pinpool_error;

// Each call names the flags that it takes, and refuses the others.
typedef uint32_t pinpool_flags;

// A source of the caller's own.
typedef struct pinpool_source_callbacks {
  // The sizeof this struct.
  size_t struct_size;
  // The first argument of each callback.
  void *context;
  // Sets `*address` to a segment that holds `*size` bytes at a multiple of `align`. It may be
  // larger and start earlier: then it raises `*size` to match.
  int (*acquire)(void *context, size_t *size, size_t align, void **address);
  // Takes a segment back. If NULL, pools keep their segments to the end.
  int (*release)(void *context, void *address, size_t size);
  // If not NULL, it is called last, once nothing uses the source.
  void (*destroy)(void *context);
  // The power of two to which pools round their requests, or 0.
  size_t page_size;
} pinpool_source_callbacks;

// What a device may do with memory. With 0, it may read and write on this process's behalf.
typedef uint32_t pinpool_access;

// What a device must be told to use an address.
typedef struct pinpool_key {
  // The lkey, the CUdeviceptr of the address asked about, or the io_uring buffer index.
  uint64_t local;
  // The rkey. It opens the whole of the registered range.
  uint64_t remote;
  // When this changes, as after a restart, peers need the new key.
  uint64_t generation;
  // The struct ibv_mr, or a word of the callback's.
  void *handle;
  // The start of the registered range. A transfer must stay inside that range.
  void *base;
  // Its length.
  size_t size;
} pinpool_key;

// A registrar of the caller's own.
typedef struct pinpool_registrar_callbacks {
  // The sizeof this struct.
  size_t struct_size;
  // The first argument of each callback.
  void *context;
  // What error messages call it, or NULL.
  const char *name;
  // Registers the `key->size` bytes at `key->base`, or changes nothing. It sets whichever of
  // `local`, `remote` and `handle` it has a use for.
  int (*register_range)(void *context, pinpool_access access, struct pinpool_key *key);
  // Undoes that. After a failure the memory is withheld from use, and a later trim tries again.
  int (*deregister_range)(void *context, const struct pinpool_key *key);
  // If not NULL, it is called last, once nothing uses the registrar.
  void (*destroy)(void *context);
  // The power of two that a range's address and length must be multiples of, or 0.
  size_t align;
  // The largest single registration, or 0 for no limit.
  size_t max_size;
  // How many bytes it can hold at once, or 0. This guides default budgets.
  size_t max_bytes;
  // How many registrations it can hold at once, or 0.
  size_t max_count;
} pinpool_registrar_callbacks;

// The options of a pool.
typedef struct pinpool_pool_options {
  // The sizeof this struct.
  size_t struct_size;
  // Text such as "limit=1G sub_allocator=basic huge_pages=prefer", or NULL.
  const char *settings;
  // If NULL, the pool maps its own memory as the settings say. If not, those for pages and
  // placement that this source does not have are reported, as PINPOOL_FELL_BACK_SETTING.
  struct pinpool_source *source;
  // Each segment is registered with all of these, or with none.
  struct pinpool_registrar *const *registrars;
  // How many there are.
  size_t registrar_count;
  // The rights to register with.
  pinpool_access access;
  // PINPOOL_ENVIRONMENT, PINPOOL_LAZY.
  pinpool_flags flags;
} pinpool_pool_options;

// Says, without blocking, whether a device has finished with a block. It is not called again once
// it has returned other than 0.
typedef int (*pinpool_fence_fn)(void *context);

// A pool's counts. They are exact when no other thread is allocating or freeing.
typedef struct pinpool_pool_stats {
  // The sizeof this struct, which the caller sets.
  size_t struct_size;
  // The sizes asked for, over the live blocks.
  size_t requested_bytes;
  // What the pool has from its source.
  size_t held_bytes;
  // What is registered.
  size_t registered_bytes;
  // The most that it has held.
  size_t peak_bytes;
  // Segments with no live or cached block.
  size_t idle_bytes;
  // Out of use because deregistering or releasing it failed.
  size_t withheld_bytes;
  // The pool's own records.
  size_t side_table_bytes;
  // Blocks that are allocated, or wait for a fence.
  size_t live_blocks;
  // Registered ranges in use.
  size_t segments;
  // Fences that have not been seen to complete.
  size_t fences;
  // The PINPOOL_FELL_BACK_* bits of the preferences that were not met.
  size_t fallbacks;
  // Blocks handed out so far.
  uint64_t allocations;
  // Blocks taken back so far.
  uint64_t frees;
  // Key sets made so far.
  uint64_t registrations;
  // Segments deregistered so far.
  uint64_t deregistrations;
  // Calls that wait for memory.
  uint64_t waiters;
  // The live blocks as they are rounded, apart from those that wait for a fence. This, the next
  // four and `withheld_bytes` add up to `held_bytes`.
  size_t live_bytes;
  // Freed blocks that wait for a fence.
  size_t fenced_bytes;
  // Free blocks in the threads' caches.
  size_t thread_cache_bytes;
  // The other free blocks of size classes and reserves, which serve their own size.
  size_t slab_free_bytes;
  // Room that serves any size, idle segments included.
  size_t heap_free_bytes;
  // The largest block that could be had now. Taking back cached blocks may allow more.
  size_t largest_available_bytes;
} pinpool_pool_stats;

// A timeout in nanoseconds. A negative one never passes.
typedef int64_t pinpool_timeout;

// Is told how many bytes are ready so far, on one thread at a time.
typedef void (*pinpool_prefill_fn)(void *context, size_t ready);

// The options of a registry. Each applies to each of its pools.
typedef struct pinpool_registry_options {
  // The sizeof this struct.
  size_t struct_size;
  // How much to ask a source for at a time, or 0 to leave that to the pool.
  size_t segment_size;
  // How many idle bytes to keep, or 0 to leave that to the setting idle_timeout.
  size_t idle_limit;
  // The rights to register with.
  pinpool_access access;
  // PINPOOL_ENVIRONMENT.
  pinpool_flags flags;
  // Text such as "limit=1G numa=local", or NULL. It overrides the fields above. With settings for
  // pages or placement, the default source maps memory as they say.
  const char *settings;
} pinpool_registry_options;

// A registry's counts, added up over its pools.
typedef struct pinpool_registry_stats {
  // The sizeof this struct, which the caller sets.
  size_t struct_size;
  // The pools that hold memory.
  size_t pools;
  // Their segments.
  size_t segments;
  // Blocks that are allocated, or wait for a fence.
  size_t live_blocks;
  // The sizes asked for, over the live blocks.
  size_t requested_bytes;
  // What the pools have from their sources.
  size_t held_bytes;
  // Out of use because deregistering or releasing it failed.
  size_t withheld_bytes;
  // The PINPOOL_FELL_BACK_* bits of the preferences that were not met.
  size_t fallbacks;
} pinpool_registry_stats;

// The options of a reserve.
typedef struct pinpool_reserve_options {
  // The sizeof this struct.
  size_t struct_size;
  // The size of each block, which is not rounded.
  size_t size;
  // The power of two that each block is aligned to, or 0 for none.
  size_t align;
  // How many blocks to map and register now.
  size_t initial;
  // How many to add when it runs out. With 0 it never grows.
  size_t step;
  // How many it may have in all, or 0 for no limit.
  size_t max;
} pinpool_reserve_options;

// The options of a packet reserve.
typedef struct pinpool_packet_reserve_options {
  // The sizeof this struct.
  size_t struct_size;
  // The size of each block, with its headroom.
  size_t size;
  // How many there are.
  size_t count;
  // The power of two that each block is aligned to, or 0 for 64.
  size_t align;
  // How many bytes a packet that has just been taken has before its own.
  size_t headroom;
  // If not NULL, it is given each whole block once, while the reserve is created.
  // pinpool_pool_key gives the block's keys.
  int (*init)(void *context, void *block, size_t size);
  // The first argument of `init`.
  void *context;
} pinpool_packet_reserve_options;

// Holds a registration, a message, a fragment or a loan until it is released. The caller supplies it, uninitialised,
// typically inside a request. While it is held it must not be moved, overwritten or freed; a copy
// holds nothing.
typedef struct pinpool_lease {
  // The first byte of what is held.
  void *data;
  // Its length.
  size_t size;
  // The library's own.
  uint64_t opaque[14];
} pinpool_lease;

// The options of a cache.
typedef struct pinpool_cache_options {
  // The sizeof this struct.
  size_t struct_size;
  // Text such as "cache_max_bytes=1G cache_policy=leave-pinned", or NULL.
  const char *settings;
  // Each range is registered with all of these, or with none.
  struct pinpool_registrar *const *registrars;
  // How many there are.
  size_t registrar_count;
  // Pools whose memory resolves to their own keys. Each was created with the cache's registrars
  // first, in the same order.
  struct pinpool_pool *const *pools;
  // How many there are.
  size_t pool_count;
  // A CUcontext through which to recognise device memory, or NULL.
  void *cuda_context;
  // PINPOOL_ENVIRONMENT, PINPOOL_ALLOW_REMOTE, and one of PINPOOL_EXPLICIT and
  // PINPOOL_WATCH_SHARED.
  pinpool_flags flags;
  // Zero.
  uint32_t reserved;
  // Registries whose blocks resolve to their own keys. Each has had all of the cache's registrars
  // entered. A block has the keys of only those that its allocation chose.
  struct pinpool_registry *const *registries;
  // How many there are.
  size_t registry_count;
} pinpool_cache_options;

// An address range.
typedef struct pinpool_range {
  // The first byte.
  const void *data;
  // The length.
  size_t size;
} pinpool_range;

// A cache's counts.
typedef struct pinpool_cache_stats {
  // The sizeof this struct, which the caller sets.
  size_t struct_size;
  // The registrations that stand now.
  size_t regions;
  // Their bytes.
  size_t pinned_bytes;
  // The part of those that could not be deregistered.
  size_t withheld_bytes;
  // The budget on `regions`.
  size_t max_regions;
  // The budget on `pinned_bytes`.
  size_t max_bytes;
  // Ranges served by a registration that was there already.
  uint64_t hits;
  // Ranges that were registered.
  uint64_t misses;
  // The misses that served one use only, because the memory could not be watched.
  uint64_t uncached;
  // Registrations replaced by a larger one.
  uint64_t merges;
  // Idle registrations given up for room, or by a trim.
  uint64_t evictions;
  // Registrations given up because their memory went away.
  uint64_t invalidations;
  // Times that so many invalidations piled up that everything was invalidated.
  uint64_t overflows;
  // Attempts to deregister that failed.
  uint64_t failed_deregistrations;
  // The part of `uncached` that the monitor refused, having used up its budget of mappings.
  uint64_t over_watch_budget;
  // The PINPOOL_FELL_BACK_* bits of the settings that are not applied.
  uint64_t fallbacks;
} pinpool_cache_stats;

// The options of a send buffer.
typedef struct pinpool_send_buffer_options {
  // The sizeof this struct.
  size_t struct_size;
  // "basic", "bucket", or NULL for the circular queue of the MPI standard's model.
  const char *sub_allocator;
  // Attached memory is registered with these.
  struct pinpool_registrar *const *registrars;
  // How many there are.
  size_t registrar_count;
  // The rights to register with. Peers may read, but not write.
  pinpool_access access;
  // None yet.
  pinpool_flags flags;
} pinpool_send_buffer_options;

// Completes sends and releases their leases. It runs outside any lock. Where it is NULL, the call
// does not wait.
typedef void (*pinpool_progress_fn)(void *context);

// A send buffer's counts.
typedef struct pinpool_send_buffer_stats {
  // The sizeof this struct, which the caller sets.
  size_t struct_size;
  // The size of the attached buffer, or 0 if there is none or it is a pool.
  size_t attached_bytes;
  // The bytes that pending messages take.
  size_t used_bytes;
  // The most that they have taken.
  size_t peak_bytes;
  // The messages ever given space.
  uint64_t messages;
  // The sends that failed for lack of room.
  uint64_t refused;
  // The messages not yet released.
  uint64_t pending;
} pinpool_send_buffer_stats;

// The options of a new region.
typedef struct pinpool_region_options {
  // The sizeof this struct.
  size_t struct_size;
  // Its size, tables included.
  size_t size;
  // A name, or a path if it has a slash. If NULL, the region is anonymous and leaves nothing behind.
  const char *name;
  // How many processes can use it at once, or 0 for 64.
  size_t seats;
  // The power of two in which processes claim space, or 0 to suit the size.
  size_t chunk_size;
  // 2 MiB or 1 GiB to prefer huge pages, or 0.
  size_t huge_page_size;
  // PINPOOL_PERSIST.
  pinpool_flags flags;
  // Zero.
  uint32_t reserved;
} pinpool_region_options;

// Where a region is, and how it is used.
typedef struct pinpool_region_stats {
  // The sizeof this struct, which the caller sets.
  size_t struct_size;
  // Its first byte in this process.
  void *base;
  // Its size, tables included.
  size_t size;
  // The bytes that can be claimed.
  size_t capacity_bytes;
  // Those that no one has claimed.
  size_t free_bytes;
  // Those that this seat has claimed.
  size_t claimed_bytes;
  // The unit in which they are claimed.
  size_t chunk_size;
  // The size of the backing pages.
  size_t page_size;
  // How many seats there are.
  size_t seats;
  // The seats whose tenants are not known to be gone.
  size_t seats_taken;
  // The seats whose tenants are gone, and which are yet to be reclaimed.
  size_t seats_gone;
  // The PINPOOL_FELL_BACK_* bits. Only the creator knows them.
  size_t fallbacks;
} pinpool_region_stats;

// Is told of one leftover, with its size in bytes. `path` lasts until it returns.
typedef int (*pinpool_leftover_fn)(void *context, const char *path, uint64_t size);

// The options of an endpoint. Peers need not agree on any, and 0 stands for the default.
typedef struct pinpool_endpoint_options {
  // The sizeof this struct.
  size_t struct_size;
  // The size of the ring to each peer.
  size_t ring_size;
  // The longest message to put in the ring itself.
  size_t inline_limit;
  // The size of an eager fragment.
  size_t eager_limit;
  // The size of a large fragment.
  size_t max_fragment;
  // The most fragments of each size.
  size_t max_fragments;
  // The longest message that peers may send here.
  size_t max_message;
  // The most sends that can be pending for one peer.
  size_t max_pending;
  // The most bytes to copy into one peer's pending queue.
  size_t max_pending_bytes;
  // The most bytes of incoming messages to copy into private memory while a flush waits.
  size_t max_set_aside;
  // If not 0, a wait or a flush is PINPOOL_INTERRUPTED when a signal's handler runs while it sleeps.
  size_t interruptible;
} pinpool_endpoint_options;

// Names an endpoint in its region, and no later one in the same seat. It is never 0.
typedef uint32_t pinpool_peer;

// An endpoint's limits, and what it holds now.
typedef struct pinpool_endpoint_stats {
  // The sizeof this struct, which the caller sets.
  size_t struct_size;
  // The longest message that travels in the ring itself.
  size_t inline_limit;
  // The longest that travels in one eager fragment.
  size_t eager_limit;
  // The longest that travels in one fragment of any kind.
  size_t max_fragment;
  // The longest that it takes, unless it is handed over.
  size_t max_message;
  // The fragments that it has claimed.
  size_t fragments;
  // The sends in its queues.
  size_t pending;
  // Its blocks that peers have on loan.
  size_t loans_out;
  // The private memory that holds the messages which a flush has set aside.
  size_t set_aside_bytes;
} pinpool_endpoint_stats;

// A message that has arrived.
typedef struct pinpool_message {
  // Its bytes, as a rule still in the sender's memory. A faulty peer can change them, so copy
  // before checking.
  void *data;
  // How many there are.
  size_t size;
  // Who sent it.
  pinpool_peer peer;
  // Its tag, which is below 256.
  uint16_t tag;
  // The PINPOOL_MESSAGE_* bits.
  uint16_t flags;
} pinpool_message;

// A step in the life of a checkpointed process.
typedef uint32_t pinpool_event;

// Is told the path of a file that belongs in the snapshot.
typedef void (*pinpool_file_fn)(void *context, const char *path);

// Success.
#define PINPOOL_OK 0

// An argument, a handle or a setting makes no sense.
#define PINPOOL_INVALID_ARGUMENT 1

// The request exceeds a hard limit, so freeing memory would not help.
#define PINPOOL_TOO_LARGE 2

// Memory, keys or a budget ran out. Releasing something may help.
#define PINPOOL_EXHAUSTED 3

// The device, the kernel or this build lacks the feature.
#define PINPOOL_UNSUPPORTED 4

// The system or the options forbid it.
#define PINPOOL_PERMISSION_DENIED 5

// No such name, file, device, driver or key.
#define PINPOOL_NOT_FOUND 6

// The name is taken, or the thing is attached already.
#define PINPOOL_ALREADY_EXISTS 7

// Something that is still in use is in the way.
#define PINPOOL_BUSY 8

// It cannot be done now. Make progress and try again.
#define PINPOOL_WOULD_BLOCK 9

// The deadline passed.
#define PINPOOL_TIMED_OUT 10

// The address belongs to no memory known here.
#define PINPOOL_UNKNOWN_POINTER 11

// The pointer is interior, or the block or lease was given back already.
#define PINPOOL_NOT_ALLOCATED 12

// The call is out of order.
#define PINPOOL_WRONG_STATE 13

// The backend takes calls from another thread, or belongs to the parent of this process.
#define PINPOOL_WRONG_THREAD 14

// The peer died or left.
#define PINPOOL_PEER_GONE 15

// Shared or stored bytes are damaged.
#define PINPOOL_CORRUPT 16

// Shared or stored bytes are foreign, or from a newer release.
#define PINPOOL_INCOMPATIBLE 17

// Its creator has not finished making it.
#define PINPOOL_NOT_READY 18

// Any other failure of a backend.
#define PINPOOL_BACKEND 19

// A bug in pinpool. Stop using the handle.
#define PINPOOL_INTERNAL 20

// A signal's handler ran during a wait that was asked to end for that.
#define PINPOOL_INTERRUPTED 21

// The device may not write on this process's behalf.
#define PINPOOL_READ_ONLY 1

// A peer may write.
#define PINPOOL_REMOTE_WRITE 2

// A peer may read.
#define PINPOOL_REMOTE_READ 4

// A peer may run atomic operations.
#define PINPOOL_REMOTE_ATOMIC 8

// Reads the PINPOOL_* variables, which override the settings text.
#define PINPOOL_ENVIRONMENT 256

// Puts registration off until a key is first asked for.
#define PINPOOL_LAZY 512

// The entry serves the allocations that name none.
#define PINPOOL_DEFAULT 1024

// The memory is a device's own, which the CPU must not touch.
#define PINPOOL_DEVICE_MEMORY 2048

// Exports device memory as a dma-buf, through which verbs registers it.
#define PINPOOL_DMA_BUF 4096

// Live registrations must not overlap.
#define PINPOOL_NO_OVERLAP 8192

// The device may reorder its accesses.
#define PINPOOL_RELAXED_ORDERING 16384

// Registers without pinning.
#define PINPOOL_ON_DEMAND_PAGING 32768

// The caller invalidates all memory that goes away, so the cache needs no monitor.
#define PINPOOL_EXPLICIT 65536

// Allows remote rights. A remote key works until it is deregistered, which may be long after its
// lease is released.
#define PINPOOL_ALLOW_REMOTE 131072

// It lasts: a registration is never evicted, and a region's file outlives its last process.
#define PINPOOL_PERSIST 262144

// Never registers: a miss is PINPOOL_NOT_FOUND.
#define PINPOOL_HIT_ONLY 524288

// A registration belongs to its address, as with mlock, and not to the pages that were there. A
// cache then keeps it only while it is leased or persistent.
#define PINPOOL_PINS_BY_ADDRESS 16777216

// Also caches MAP_SHARED mappings of memfd, tmpfs and hugetlbfs files, and shared anonymous ones.
// The kernel does not report what happens to the file. So invalidate a range before any process
// truncates its file, punches a hole in it, or discards its pages through another mapping.
#define PINPOOL_WATCH_SHARED 33554432

// Go quiet, deregister, and drop whatever a checkpointer cannot save.
#define PINPOOL_CHECKPOINT 1

// The process was saved and goes on: register again.
#define PINPOOL_CONTINUE 2

// The process was restored: register again, and give up shared regions.
#define PINPOOL_RESTART 3

// Release everything for good, allocated blocks included. The handles must still be destroyed.
#define PINPOOL_TERMINATE 4

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// The library's version, such as "0.1.0".
const char *pinpool_version(void);

// Destroys a handle of any type. Whatever was built from it keeps what it needs, so handles can go
// in any order.
//
// It is PINPOOL_BUSY, and changes nothing, while a pool or a registry has blocks allocated, a
// packet reserve has caches or has packets out, or a cache or a send buffer has leases on its memory
// out. Memory that it then fails to deregister is withheld for good, and not reported: trim or
// detach first to hear of that.
pinpool_status pinpool_destroy(void *handle,
                               struct pinpool_error *error);

// A source of private mappings. `settings`, which may be NULL, chooses huge pages, NUMA placement
// and prefaulting. Flags: PINPOOL_ENVIRONMENT.
pinpool_status pinpool_source_mmap(const char *settings,
                                   pinpool_flags flags,
                                   struct pinpool_source **source,
                                   struct pinpool_error *error);

// A source over the caller's memory, of any size and alignment, for one pool at a time. Only
// pinpool_pool_prefill and the calls that zero or resize a block write to the memory. Flags: PINPOOL_DEVICE_MEMORY.
pinpool_status pinpool_source_buffer(void *address,
                                     size_t size,
                                     pinpool_flags flags,
                                     struct pinpool_source **source,
                                     struct pinpool_error *error);

// Sets `*bytes` to the size of a buffer that holds `count` blocks of `size` bytes at `align`,
// wherever it lies. A registrar that needs alignment takes up to twice its own on top.
pinpool_status pinpool_buffer_size(size_t count,
                                   size_t size,
                                   size_t align,
                                   size_t *bytes,
                                   struct pinpool_error *error);

// A source that allocates in the caller's CUcontext, which must outlive it. It gives pinned host
// memory, or the GPU's own. Flags: PINPOOL_DEVICE_MEMORY, and with it PINPOOL_DMA_BUF.
pinpool_status pinpool_source_cuda(void *context,
                                   pinpool_flags flags,
                                   struct pinpool_source **source,
                                   struct pinpool_error *error);

// A source made of callbacks, which are copied. Flags: PINPOOL_DEVICE_MEMORY.
pinpool_status pinpool_source_create(const struct pinpool_source_callbacks *callbacks,
                                     pinpool_flags flags,
                                     struct pinpool_source **source,
                                     struct pinpool_error *error);

// A registrar made of callbacks, which are copied. Flags: PINPOOL_NO_OVERLAP,
// PINPOOL_PINS_BY_ADDRESS.
pinpool_status pinpool_registrar_create(const struct pinpool_registrar_callbacks *callbacks,
                                        pinpool_flags flags,
                                        struct pinpool_registrar **registrar,
                                        struct pinpool_error *error);

// A registrar in the caller's struct ibv_pd, which must outlive it. It loads libibverbs.so.1.
// Flags: PINPOOL_RELAXED_ORDERING, PINPOOL_ON_DEMAND_PAGING.
pinpool_status pinpool_registrar_verbs(void *pd,
                                       pinpool_flags flags,
                                       struct pinpool_registrar **registrar,
                                       struct pinpool_error *error);

// A registrar that pins host memory in the caller's CUcontext, which must outlive it. It takes no
// flags.
pinpool_status pinpool_registrar_cuda(void *context,
                                      pinpool_flags flags,
                                      struct pinpool_registrar **registrar,
                                      struct pinpool_error *error);

// A registrar of fixed buffers on the caller's io_uring, which has none yet. It takes no flags.
pinpool_status pinpool_registrar_io_uring(int ring_fd,
                                          pinpool_flags flags,
                                          struct pinpool_registrar **registrar,
                                          struct pinpool_error *error);

// A registrar that locks memory with mlock. It takes no flags.
pinpool_status pinpool_registrar_mlock(pinpool_flags flags,
                                       struct pinpool_registrar **registrar,
                                       struct pinpool_error *error);

// Lets go of `registrar`'s device, as a checkpointer needs, and moves that of `replacement` into
// its place unless that is NULL. Whatever uses `registrar` then uses the new device, and
// `replacement` is left to be destroyed. It is PINPOOL_BUSY while either has anything registered.
pinpool_status pinpool_registrar_replace(struct pinpool_registrar *registrar,
                                         struct pinpool_registrar *replacement,
                                         struct pinpool_error *error);

// Creates a pool, which holds no memory until its first allocation.
pinpool_status pinpool_pool_create(const struct pinpool_pool_options *options,
                                   struct pinpool_pool **pool,
                                   struct pinpool_error *error);

// Allocates `size` bytes at a multiple of `align`, which is a power of two, or 0 for 16. What the
// thread's cache serves takes no lock. Only growth calls the source and the registrars.
pinpool_status pinpool_pool_alloc(struct pinpool_pool *pool,
                                  size_t size,
                                  size_t align,
                                  void **block,
                                  struct pinpool_error *error);

// Frees a block, on any thread. A pointer that is NULL, foreign, interior or freed already is an
// error, and changes nothing.
pinpool_status pinpool_pool_free(struct pinpool_pool *pool,
                                 void *block,
                                 struct pinpool_error *error);

// Changes the size of `*block`, and keeps its contents and its alignment. If it moves, its keys may
// change. On failure it is as it was. Device memory cannot be resized.
pinpool_status pinpool_pool_realloc(struct pinpool_pool *pool,
                                    void **block,
                                    size_t size,
                                    struct pinpool_error *error);

// The key of the registrar at `index`, for any address in a live block. It stays valid until that
// block is freed. It takes no lock, unless it must first register under PINPOOL_LAZY.
pinpool_status pinpool_pool_key(struct pinpool_pool *pool,
                                const void *address,
                                size_t index,
                                struct pinpool_key *key,
                                struct pinpool_error *error);

// Adds a registrar to a live pool, and sets `*index`. Existing keys stay valid, and an existing
// segment is registered with it when a key of that segment is next asked for.
pinpool_status pinpool_pool_add_registrar(struct pinpool_pool *pool,
                                          struct pinpool_registrar *registrar,
                                          size_t *index,
                                          struct pinpool_error *error);

// Keeps the block that holds `address` from being reused, once it is freed, until the fence
// completes. The pool asks its fences as they pile up, before it grows, and when it is polled or
// trimmed.
pinpool_status pinpool_pool_fence(struct pinpool_pool *pool,
                                  const void *address,
                                  pinpool_fence_fn is_complete,
                                  void *context,
                                  struct pinpool_error *error);

// Frees the blocks whose fences have completed, releases what is over the settings idle_limit or
// idle_timeout, and wakes the calls that wait for memory.
pinpool_status pinpool_pool_poll(struct pinpool_pool *pool, struct pinpool_error *error);

// Deregisters and releases every idle segment, and reports one that it cannot.
pinpool_status pinpool_pool_trim(struct pinpool_pool *pool, struct pinpool_error *error);

// Fills `*stats`, under the pool's lock.
pinpool_status pinpool_pool_get_stats(struct pinpool_pool *pool,
                                      struct pinpool_pool_stats *stats,
                                      struct pinpool_error *error);

// As pinpool_pool_alloc, with every byte zero. Device memory cannot be zeroed.
pinpool_status pinpool_pool_alloc_zeroed(struct pinpool_pool *pool,
                                         size_t size,
                                         size_t align,
                                         void **block,
                                         struct pinpool_error *error);

// As pinpool_pool_alloc, but while memory is short it blocks, and in the end is PINPOOL_TIMED_OUT.
//
// Calls are served in the order in which they began to wait, and the first polls the fences. One
// that can never fit fails at once. pinpool_pool_alloc does not queue, and may take the room first.
pinpool_status pinpool_pool_alloc_timeout(struct pinpool_pool *pool,
                                          size_t size,
                                          size_t align,
                                          pinpool_timeout timeout,
                                          void **block,
                                          struct pinpool_error *error);

// Allocates `count` blocks as pinpool_pool_alloc does, or none. After a failure the pool is no
// larger than it was.
pinpool_status pinpool_pool_alloc_batch(struct pinpool_pool *pool,
                                        size_t size,
                                        size_t align,
                                        void **blocks,
                                        size_t count,
                                        struct pinpool_error *error);

// Frees `count` blocks, and sets each that it frees to NULL. It skips those that are NULL already.
// It goes on past one that pinpool_pool_free would refuse, leaves that as it is, and reports the first.
pinpool_status pinpool_pool_free_batch(struct pinpool_pool *pool,
                                       void **blocks,
                                       size_t count,
                                       struct pinpool_error *error);

// Sets `*size` to the bytes of a block that may be used, which is the size last asked for it. A
// pointer that pinpool_pool_free would refuse is an error. For a block of a size class or a reserve
// it takes no lock.
pinpool_status pinpool_pool_usable_size(struct pinpool_pool *pool,
                                        const void *block,
                                        size_t *size,
                                        struct pinpool_error *error);

// Grows the pool until it holds `bytes`, on up to `threads` threads of which the caller is one, or
// on the caller's alone if that is 0. `progress` may be NULL.
//
// Each segment is mapped, faulted in unless it is device memory, and registered unless the pool is
// PINPOOL_LAZY. Other threads can allocate from it as soon as it is ready. This memory does not
// decay. A size that can never fit fails at once, and after any other failure the new segments that
// are idle have been released.
pinpool_status pinpool_pool_prefill(struct pinpool_pool *pool,
                                    size_t bytes,
                                    size_t threads,
                                    pinpool_prefill_fn progress,
                                    void *context,
                                    struct pinpool_error *error);

// Creates a registry with no entries, which gives plain memory.
pinpool_status pinpool_registry_create(const struct pinpool_registry_options *options,
                                       struct pinpool_registry **registry,
                                       struct pinpool_error *error);

// Enters a source or a registrar under a name that has no comma. Flags: PINPOOL_DEFAULT.
pinpool_status pinpool_registry_add(struct pinpool_registry *registry,
                                    const char *name,
                                    void *source_or_registrar,
                                    pinpool_flags flags,
                                    struct pinpool_error *error);

// Allocates `size` bytes at a multiple of `align`, or of 16 if that is 0. Flags: PINPOOL_LAZY.
//
// `names`, such as "hugepages,mlx5_0", names at most one source and any registrars, and the block
// gets exactly those or is an error. If it is NULL or empty, the block comes from the default
// source, with the key of every default registrar that will take it.
pinpool_status pinpool_registry_alloc(struct pinpool_registry *registry,
                                      size_t size,
                                      size_t align,
                                      const char *names,
                                      pinpool_flags flags,
                                      void **block,
                                      struct pinpool_error *error);

// As pinpool_pool_free.
pinpool_status pinpool_registry_free(struct pinpool_registry *registry,
                                     void *block,
                                     struct pinpool_error *error);

// As pinpool_pool_usable_size.
pinpool_status pinpool_registry_usable_size(struct pinpool_registry *registry,
                                            const void *block,
                                            size_t *size,
                                            struct pinpool_error *error);

// As pinpool_pool_key, for the registrar called `name`. If that is a default registrar which
// refused the memory, its error is returned.
pinpool_status pinpool_registry_key(struct pinpool_registry *registry,
                                    const void *address,
                                    const char *name,
                                    struct pinpool_key *key,
                                    struct pinpool_error *error);

// As pinpool_pool_fence.
pinpool_status pinpool_registry_fence(struct pinpool_registry *registry,
                                      const void *address,
                                      pinpool_fence_fn is_complete,
                                      void *context,
                                      struct pinpool_error *error);

// As pinpool_pool_poll, for every pool.
pinpool_status pinpool_registry_poll(struct pinpool_registry *registry,
                                     struct pinpool_error *error);

// As pinpool_pool_trim, for every pool.
pinpool_status pinpool_registry_trim(struct pinpool_registry *registry,
                                     struct pinpool_error *error);

// Fills `*stats`, under each pool's lock in turn.
pinpool_status pinpool_registry_get_stats(struct pinpool_registry *registry,
                                          struct pinpool_registry_stats *stats,
                                          struct pinpool_error *error);

// Creates a reserve, so that a data path that stays within its initial count never has to grow.
pinpool_status pinpool_reserve_create(struct pinpool_pool *pool,
                                      const struct pinpool_reserve_options *options,
                                      struct pinpool_reserve **reserve,
                                      struct pinpool_error *error);

// Takes a block from a reserve. Free it, and ask for its keys, through the pool.
pinpool_status pinpool_reserve_alloc(struct pinpool_reserve *reserve,
                                     void **block,
                                     struct pinpool_error *error);

// As pinpool_pool_alloc_timeout, in a queue of the reserve's own.
pinpool_status pinpool_reserve_alloc_timeout(struct pinpool_reserve *reserve,
                                             pinpool_timeout timeout,
                                             void **block,
                                             struct pinpool_error *error);

// Takes `count` blocks from a reserve, or none. More than 32 need 32 bytes each from malloc
// during the call.
pinpool_status pinpool_reserve_alloc_batch(struct pinpool_reserve *reserve,
                                           void **blocks,
                                           size_t count,
                                           struct pinpool_error *error);

// Creates a packet reserve, and maps and registers all of its blocks or none.
pinpool_status pinpool_packet_reserve_create(struct pinpool_pool *pool,
                                             const struct pinpool_packet_reserve_options *options,
                                             struct pinpool_packet_reserve **reserve,
                                             struct pinpool_error *error);

// Creates a cache. Destroying it gives its free packets back to the reserve.
pinpool_status pinpool_packet_cache_create(struct pinpool_packet_reserve *reserve,
                                           struct pinpool_packet_cache **cache,
                                           struct pinpool_error *error);

// Puts up to `count` empty packets in `packets`, and sets `*taken`. That is less only if every other
// packet is in use, which is no failure. A count above the whole reserve is PINPOOL_TOO_LARGE. What
// the cache serves takes no lock.
pinpool_status pinpool_packet_take(struct pinpool_packet_cache *cache,
                                   struct pinpool_packet **packets,
                                   size_t count,
                                   size_t *taken,
                                   struct pinpool_error *error);

// Gives back `count` packets, through any cache of their reserve. If one is of another reserve, or
// is not held, none is given back.
pinpool_status pinpool_packet_give(struct pinpool_packet_cache *cache,
                                   struct pinpool_packet *const *packets,
                                   size_t count,
                                   struct pinpool_error *error);

// The first of a packet's bytes, or NULL if it is not held.
void *pinpool_packet_data(const struct pinpool_packet *packet);

// How many bytes it has, or 0 if it is not held.
size_t pinpool_packet_size(const struct pinpool_packet *packet);

// How many bytes can be put before its own, or 0 if it is not held.
size_t pinpool_packet_headroom(const struct pinpool_packet *packet);

// How many bytes can be put after its own, or 0 if it is not held.
size_t pinpool_packet_tailroom(const struct pinpool_packet *packet);

// The key of the registrar at `index`, for the first of its bytes, with no look-up by address.
pinpool_status pinpool_packet_key(const struct pinpool_packet *packet,
                                  size_t index,
                                  struct pinpool_key *key,
                                  struct pinpool_error *error);

// Sets how many bytes it has, as after a device has filled it. It writes none of them.
pinpool_status pinpool_packet_set_size(struct pinpool_packet *packet,
                                       size_t size,
                                       struct pinpool_error *error);

// Moves `size` bytes from the headroom to its front, for the caller to write a header in.
pinpool_status pinpool_packet_prepend(struct pinpool_packet *packet,
                                      size_t size,
                                      struct pinpool_error *error);

// Moves up to `size` bytes from its front into the headroom, as after parsing a header.
pinpool_status pinpool_packet_advance(struct pinpool_packet *packet,
                                      size_t size,
                                      struct pinpool_error *error);

// Turns a packet into a number, say for a work-request id. The packet is not held again until
// pinpool_packet_from_id brings it back.
pinpool_status pinpool_packet_to_id(struct pinpool_packet *packet,
                                    uint64_t *id,
                                    struct pinpool_error *error);

// Brings a packet back whole, on any thread. An id that is made up, is another reserve's or has
// come back already is PINPOOL_NOT_ALLOCATED.
pinpool_status pinpool_packet_from_id(struct pinpool_packet_reserve *reserve,
                                      uint64_t id,
                                      struct pinpool_packet **packet,
                                      struct pinpool_error *error);

// Releases `count` leases that lie side by side, on any thread. It goes on after a failure, and
// reports the first: a lease that holds nothing, or a deregistration that failed, which
// pinpool_cache_flush tries again.
pinpool_status pinpool_lease_release(struct pinpool_lease *leases,
                                     size_t count,
                                     struct pinpool_error *error);

// The key of the registrar at `index`, for an address in a lease from a cache or a send buffer. It
// stays valid until the lease is released. A range may span several registrations: if
// `key->base + key->size` comes before its end, ask again from there.
pinpool_status pinpool_lease_key(const struct pinpool_lease *lease,
                                 const void *address,
                                 size_t index,
                                 struct pinpool_key *key,
                                 struct pinpool_error *error);

// Creates a cache. Without PINPOOL_EXPLICIT it watches private anonymous memory through
// userfaultfd, on a thread that all caches share, and registers other memory for each use.
//
// The mlock and CUDA registrars pin addresses, not pages. With them a range stays registered only
// while it is leased or persistent. Call pinpool_cache_unpersist before freeing a persistent one.
pinpool_status pinpool_cache_create(const struct pinpool_cache_options *options,
                                    struct pinpool_cache **cache,
                                    struct pinpool_error *error);

// Holds registrations that cover a range with at least the rights in `access`. A hit takes no lock
// and does not allocate; without PINPOOL_EXPLICIT it makes one system call. Flags: one of
// PINPOOL_HIT_ONLY and PINPOOL_PERSIST.
//
// From the start of the call until the lease is released, no thread may free, unmap, move, map over
// or discard (MADV_DONTNEED, MADV_FREE) any of the range, and no such change may still be under way
// at the start. The kernel reports a discard before the pages go, so an acquire that overlaps one
// can cache the old pages, and give their key to later callers.
pinpool_status pinpool_cache_acquire(struct pinpool_cache *cache,
                                     const void *data,
                                     size_t size,
                                     pinpool_access access,
                                     pinpool_flags flags,
                                     struct pinpool_lease *lease,
                                     struct pinpool_error *error);

// Acquires all of `count` ranges, or none, in one lease. Its `data` is NULL. As with
// pinpool_cache_acquire, no range may be freed, unmapped or discarded until the lease is released.
pinpool_status pinpool_cache_acquire_batch(struct pinpool_cache *cache,
                                           const struct pinpool_range *ranges,
                                           size_t count,
                                           pinpool_access access,
                                           struct pinpool_lease *lease,
                                           struct pinpool_error *error);

// Gives up the PINPOOL_PERSIST registrations that overlap a range, each once it is not leased. It
// takes the lock and calls the registrars.
pinpool_status pinpool_cache_unpersist(struct pinpool_cache *cache,
                                       const void *data,
                                       size_t size,
                                       struct pinpool_error *error);

// Says that a range is going away, so that no registration which overlaps it is hit again, not even
// a persistent one. Leases stay valid. It never allocates, blocks or calls a registrar, so it may
// be called from inside free, a munmap hook or a signal handler.
pinpool_status pinpool_cache_invalidate(struct pinpool_cache *cache,
                                        const void *data,
                                        size_t size,
                                        struct pinpool_error *error);

// Deregisters what is invalidated and idle, and what failed before.
pinpool_status pinpool_cache_flush(struct pinpool_cache *cache, struct pinpool_error *error);

// Flushes, and evicts everything that is idle and not persistent.
pinpool_status pinpool_cache_trim(struct pinpool_cache *cache, struct pinpool_error *error);

// PINPOOL_OK if the cache can keep host memory registered. If not, it registers for each use, and
// this says why.
pinpool_status pinpool_cache_check_monitor(struct pinpool_cache *cache,
                                           struct pinpool_error *error);

// Fills `*stats`, under the cache's lock.
pinpool_status pinpool_cache_get_stats(struct pinpool_cache *cache,
                                       struct pinpool_cache_stats *stats,
                                       struct pinpool_error *error);

// Creates a send buffer with nothing attached.
pinpool_status pinpool_send_buffer_create(const struct pinpool_send_buffer_options *options,
                                          struct pinpool_send_buffer **buffer,
                                          struct pinpool_error *error);

// Attaches and registers the caller's memory, which may have any alignment.
pinpool_status pinpool_send_buffer_attach(struct pinpool_send_buffer *buffer,
                                          void *data,
                                          size_t size,
                                          struct pinpool_error *error);

// Takes each message's space, and its keys, from a pool of host memory, as MPI_BUFFER_AUTOMATIC does.
pinpool_status pinpool_send_buffer_attach_pool(struct pinpool_send_buffer *buffer,
                                               struct pinpool_pool *pool,
                                               struct pinpool_error *error);

// Holds room for a message of `size` bytes at `lease->data`, and copies `data` there unless it is
// NULL. Release the lease when the send completes. Where there is no room it calls `progress` for
// as long as that releases messages, and then is PINPOOL_EXHAUSTED.
pinpool_status pinpool_send_buffer_pack(struct pinpool_send_buffer *buffer,
                                        const void *data,
                                        size_t size,
                                        pinpool_progress_fn progress,
                                        void *context,
                                        struct pinpool_lease *lease,
                                        struct pinpool_error *error);

// Starts a flush of the messages that are pending now, as MPI_Buffer_iflush does. Release the lease
// when done with it.
pinpool_status pinpool_send_buffer_start_flush(struct pinpool_send_buffer *buffer,
                                               struct pinpool_lease *flush,
                                               struct pinpool_error *error);

// PINPOOL_OK once the messages of a flush are all released, and PINPOOL_WOULD_BLOCK until then.
pinpool_status pinpool_send_buffer_test_flush(const struct pinpool_lease *flush,
                                              struct pinpool_error *error);

// Refuses new messages, calls `progress` until the pending ones are released, and deregisters. It
// sets `*data` and `*size`, where those are not NULL, to what was attached. With no `progress` it is
// PINPOOL_WOULD_BLOCK while messages are pending.
pinpool_status pinpool_send_buffer_detach(struct pinpool_send_buffer *buffer,
                                          pinpool_progress_fn progress,
                                          void *context,
                                          void **data,
                                          size_t *size,
                                          struct pinpool_error *error);

// Fills `*stats`, under the buffer's lock.
pinpool_status pinpool_send_buffer_get_stats(struct pinpool_send_buffer *buffer,
                                             struct pinpool_send_buffer_stats *stats,
                                             struct pinpool_error *error);

// Creates a region and reserves all its space. The only file that it replaces is that of a region
// whose processes have all died, and that was not made to persist. Making or opening a region
// installs an at-fork handler, which keeps a child out of its parent's seat.
pinpool_status pinpool_region_create(const struct pinpool_region_options *options,
                                     struct pinpool_region **region,
                                     struct pinpool_error *error);

// Opens a region by its name, or by its path if that has a slash, and waits for it to be created.
pinpool_status pinpool_region_open(const char *name,
                                   pinpool_timeout timeout,
                                   struct pinpool_region **region,
                                   struct pinpool_error *error);

// Opens a region by a descriptor that was inherited or sent over a socket, and stays the caller's.
pinpool_status pinpool_region_open_fd(int fd,
                                      struct pinpool_region **region,
                                      struct pinpool_error *error);

// Opens a region once more, for another seat. This is how a forked child joins.
pinpool_status pinpool_region_reopen(struct pinpool_region *region,
                                     struct pinpool_region **again,
                                     struct pinpool_error *error);

// The descriptor to pass to another process. It is the region's, and closes on exec.
pinpool_status pinpool_region_fd(struct pinpool_region *region,
                                 int *fd,
                                 struct pinpool_error *error);

// A source of the region's memory. What this process claims comes back when it leaves or dies.
pinpool_status pinpool_source_region(struct pinpool_region *region,
                                     struct pinpool_source **source,
                                     struct pinpool_error *error);

// The offset of an address, which means the same in every process.
pinpool_status pinpool_region_offset(struct pinpool_region *region,
                                     const void *address,
                                     uint64_t *offset,
                                     struct pinpool_error *error);

// The address here of the `size` bytes at `offset`, which are checked to lie in the region.
pinpool_status pinpool_region_address(struct pinpool_region *region,
                                      uint64_t offset,
                                      size_t size,
                                      void **address,
                                      struct pinpool_error *error);

// The `size` bytes called `name`, which belong to the region and outlast any process. The first to
// ask makes them, as zeroes.
pinpool_status pinpool_region_area(struct pinpool_region *region,
                                   const char *name,
                                   size_t size,
                                   void **address,
                                   struct pinpool_error *error);

// Writes a file-backed region to its disk, and blocks until it is there.
pinpool_status pinpool_region_sync(struct pinpool_region *region, struct pinpool_error *error);

// Fills `*stats`, in time proportional to the number of seats and chunks.
pinpool_status pinpool_region_get_stats(struct pinpool_region *region,
                                        struct pinpool_region_stats *stats,
                                        struct pinpool_error *error);

// Calls `each`, in order of path, for the regions directly in `folder` that no process has open and
// that were not meant to persist. A NULL folder stands for the named regions. It stops, and fails,
// at the first call that returns other than 0. `each` may remove the leftover.
pinpool_status pinpool_leftover_list(const char *folder,
                                     pinpool_leftover_fn each,
                                     void *context,
                                     struct pinpool_error *error);

// Removes the file at `path` if it is a leftover. A region in use is PINPOOL_BUSY. Anything else, a
// persistent region too, is PINPOOL_NOT_FOUND.
pinpool_status pinpool_leftover_remove(const char *path, struct pinpool_error *error);

// Creates the endpoint of the region's seat, which has one in its life.
pinpool_status pinpool_endpoint_create(struct pinpool_region *region,
                                       const struct pinpool_endpoint_options *options,
                                       struct pinpool_endpoint **endpoint,
                                       struct pinpool_error *error);

// The id by which peers send to this endpoint.
pinpool_status pinpool_endpoint_id(struct pinpool_endpoint *endpoint,
                                   pinpool_peer *id,
                                   struct pinpool_error *error);

// Sets `*count` to the number of other endpoints in the region, and stores up to `capacity` of them.
pinpool_status pinpool_endpoint_peers(struct pinpool_endpoint *endpoint,
                                      pinpool_peer *peers,
                                      size_t capacity,
                                      size_t *count,
                                      struct pinpool_error *error);

// Checks that a peer can be sent to, and watches for its departure. Sending to it does so too.
pinpool_status pinpool_endpoint_add_peer(struct pinpool_endpoint *endpoint,
                                         pinpool_peer peer,
                                         struct pinpool_error *error);

// Fails the sends pending for a peer, and all later ones until it is added again.
pinpool_status pinpool_endpoint_remove_peer(struct pinpool_endpoint *endpoint,
                                            pinpool_peer peer,
                                            struct pinpool_error *error);

// Moves to the seat of another region, with a new id, as after PINPOOL_RESTART.
pinpool_status pinpool_endpoint_rejoin(struct pinpool_endpoint *endpoint,
                                       struct pinpool_region *region,
                                       struct pinpool_error *error);

// Fills `*stats`, in time proportional to the number of seats.
pinpool_status pinpool_endpoint_get_stats(struct pinpool_endpoint *endpoint,
                                          struct pinpool_endpoint_stats *stats,
                                          struct pinpool_error *error);

// Sends a copy of `parts`, end to end, and never blocks. What the ring cannot take is queued, and
// a full queue is PINPOOL_WOULD_BLOCK. Messages to one peer arrive once, whole and in order.
pinpool_status pinpool_endpoint_send(struct pinpool_endpoint *endpoint,
                                     pinpool_peer peer,
                                     uint32_t tag,
                                     const struct pinpool_range *parts,
                                     size_t count,
                                     struct pinpool_error *error);

// pinpool_endpoint_send, but it is PINPOOL_WOULD_BLOCK rather than join the queue. Only the rest of
// a message whose first pieces have gone is queued, which never happens up to the inline limit.
pinpool_status pinpool_endpoint_try_send(struct pinpool_endpoint *endpoint,
                                         pinpool_peer peer,
                                         uint32_t tag,
                                         const struct pinpool_range *parts,
                                         size_t count,
                                         struct pinpool_error *error);

// Sets `*count` to the number of sends that wait in the queue for `peer`, in constant time.
pinpool_status pinpool_endpoint_pending(struct pinpool_endpoint *endpoint,
                                        pinpool_peer peer,
                                        size_t *count,
                                        struct pinpool_error *error);

// Sends with `buffer` in place of the queue, as MPI_Bsend does.
pinpool_status pinpool_endpoint_send_buffered(struct pinpool_endpoint *endpoint,
                                              struct pinpool_send_buffer *buffer,
                                              pinpool_peer peer,
                                              uint32_t tag,
                                              const struct pinpool_range *parts,
                                              size_t count,
                                              struct pinpool_error *error);

// Sends straight from `data`, and blocks until it is all in shared memory. This is the fastest way
// to copy a long message. After an error the peer gets none of it.
pinpool_status pinpool_endpoint_send_blocking(struct pinpool_endpoint *endpoint,
                                              pinpool_peer peer,
                                              uint32_t tag,
                                              const void *data,
                                              size_t size,
                                              pinpool_timeout timeout,
                                              struct pinpool_error *error);

// Lends the first `size` bytes of a block to a peer, with no copy. `pool` is on the endpoint's
// region. On success the block is no longer the caller's: it is freed when the peer is done or dead.
pinpool_status pinpool_endpoint_hand_over(struct pinpool_endpoint *endpoint,
                                          pinpool_peer peer,
                                          uint32_t tag,
                                          struct pinpool_pool *pool,
                                          void *block,
                                          size_t size,
                                          struct pinpool_error *error);

// Drains the queues and takes the next message, or is PINPOOL_WOULD_BLOCK. Its bytes stay valid
// across pinpool_endpoint_send, _try_send, _fragment, _send_fragment, _hand_over and _pending, and
// no other call on the endpoint.
//
// After the last message of a peer that died or left, it is PINPOOL_PEER_GONE once, and for one that
// broke the protocol PINPOOL_CORRUPT. `message->peer` then says which peer.
pinpool_status pinpool_endpoint_recv(struct pinpool_endpoint *endpoint,
                                     struct pinpool_message *message,
                                     struct pinpool_error *error);

// Keeps the message just received, which was handed over, until the lease is released. It stays
// valid even if its owner dies.
pinpool_status pinpool_endpoint_keep(struct pinpool_endpoint *endpoint,
                                     struct pinpool_lease *lease,
                                     struct pinpool_error *error);

// Drains the queues and takes back loans, and leaves messages where they are. It never blocks.
pinpool_status pinpool_endpoint_progress(struct pinpool_endpoint *endpoint,
                                         struct pinpool_error *error);

// Blocks until there may be something for pinpool_endpoint_recv to do, or is PINPOOL_TIMED_OUT.
pinpool_status pinpool_endpoint_wait(struct pinpool_endpoint *endpoint,
                                     pinpool_timeout timeout,
                                     struct pinpool_error *error);

// Readies a descriptor for poll or epoll, which becomes readable when a wait would end. It sets
// `*fd` to -1 if there is work already. The descriptor is the endpoint's, and always the same. The
// first call starts a thread.
pinpool_status pinpool_endpoint_arm(struct pinpool_endpoint *endpoint,
                                    int *fd,
                                    struct pinpool_error *error);

// Makes progress until no send is queued. Destroying an endpoint drops those that still are.
pinpool_status pinpool_endpoint_flush(struct pinpool_endpoint *endpoint,
                                      pinpool_timeout timeout,
                                      struct pinpool_error *error);

// Holds `size` bytes of shared memory at `lease->data`, up to the endpoint's max_fragment, in which
// to build a message. Send it with pinpool_endpoint_send_fragment, or release the lease. It is
// PINPOOL_WOULD_BLOCK while every fragment of that size is in flight.
pinpool_status pinpool_endpoint_fragment(struct pinpool_endpoint *endpoint,
                                         size_t size,
                                         struct pinpool_lease *lease,
                                         struct pinpool_error *error);

// Sends the first `size` bytes of one of this endpoint's fragments, or queues them, and empties the
// lease. If the send is refused, the lease still holds those bytes.
pinpool_status pinpool_endpoint_send_fragment(struct pinpool_endpoint *endpoint,
                                              pinpool_peer peer,
                                              uint32_t tag,
                                              struct pinpool_lease *lease,
                                              size_t size,
                                              struct pinpool_error *error);

// Gives an event to pools, registries, caches, send buffers, regions and endpoints: to all or to
// none, and in the right order whatever theirs in `handles`. No device or other thread may be using
// them. Keys read before a checkpoint must not be used after it. `on_file` may be NULL.
pinpool_status pinpool_notify(void *const *handles,
                              size_t count,
                              pinpool_event event,
                              pinpool_file_fn on_file,
                              void *context,
                              struct pinpool_error *error);

// PINPOOL_OK if a source, a pool, a registry or a cache applies every setting that it was given.
// If not, this is PINPOOL_UNSUPPORTED, and names them and says why. A PINPOOL_* variable for another
// kind of handle does not count.
pinpool_status pinpool_check_settings(void *handle,
                                      struct pinpool_error *error);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* PINPOOL_H */
