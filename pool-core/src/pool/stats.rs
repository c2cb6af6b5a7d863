//! What a pool reports about itself. Each part fills in its own figures.

use core::fmt;

use crate::Fallbacks;

/// A pool's counts. They are exact when no other thread is allocating or freeing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize), serde(default))]
#[non_exhaustive]
pub struct PoolStats {
    /// The sizes asked for, over the live blocks.
    pub requested_bytes: usize,
    /// What the pool has from its source. It is the sum of the next five and `withheld_bytes`, but
    /// for memory that failed to register and that its source cannot take back.
    pub held_bytes: usize,
    /// The live blocks as they are rounded, apart from those that wait for a fence.
    pub live_bytes: usize,
    /// Freed blocks that wait for a fence.
    pub fenced_bytes: usize,
    /// Free blocks in the threads' caches.
    pub thread_cache_bytes: usize,
    /// The other free blocks of size classes and reserves, which serve their own size.
    pub slab_free_bytes: usize,
    /// Room that serves any size, idle segments included.
    pub heap_free_bytes: usize,
    /// The largest block that could be had now: from a hole, or by growing within the pool's limit
    /// and what its backends say that they can hold. Taking back cached blocks may allow more.
    pub largest_available_bytes: usize,
    /// What is registered, and so pinned.
    pub registered_bytes: usize,
    /// The most that the pool has held.
    pub peak_bytes: usize,
    /// Segments with no live or cached block.
    pub idle_bytes: usize,
    /// Held, but out of use because deregistering or releasing it failed.
    pub withheld_bytes: usize,
    /// The pool's own records, apart from keys and the fences' own values.
    pub side_table_bytes: usize,
    /// Buffers, raw blocks, and blocks that wait for a fence.
    pub live_blocks: usize,
    /// Registered ranges in use.
    pub segments: usize,
    /// Fences that have not been seen to complete.
    pub fences: usize,
    /// Requests that wait for memory.
    pub waiters: usize,
    /// Blocks handed out so far.
    pub allocations: u64,
    /// Blocks taken back so far.
    pub frees: u64,
    /// Key sets made so far.
    pub registrations: u64,
    /// Segments deregistered so far.
    pub deregistrations: u64,
    /// Every preference that the source has failed to meet.
    pub fallbacks: Fallbacks,
}

impl PoolStats {
    /// Where the held bytes are, for a message.
    pub(super) fn whereabouts(self) -> impl fmt::Display {
        fmt::from_fn(move |f| {
            let places = [
                (self.live_bytes, "live"),
                (self.fenced_bytes, "behind fences"),
                (self.thread_cache_bytes, "in thread caches"),
                (self.slab_free_bytes, "free in slabs"),
                (self.heap_free_bytes, "free in the heap"),
                (self.withheld_bytes, "withheld"),
            ];
            for (bytes, place) in places.into_iter().filter(|&(bytes, _)| bytes > 0) {
                write!(f, "{bytes} B {place}, ")?;
            }
            write!(f, "and room for a block of {} B", self.largest_available_bytes)
        })
    }
}

/// One line with the main figures.
impl fmt::Display for PoolStats {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} B requested in {} blocks, {} B held in {} segments, {} B registered, {} B at the \
             peak, {} allocations",
            self.requested_bytes,
            self.live_blocks,
            self.held_bytes,
            self.segments,
            self.registered_bytes,
            self.peak_bytes,
            self.allocations,
        )
    }
}
