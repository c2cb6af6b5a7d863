//! `bucket`: size classes and reserves over the heap.
//!
//! A free block waits in a thread's cache, in its class's central stack, or in its slab's bitmap.
//! Each level is bounded and spills into the next, and an empty slab goes back to the heap.

mod bins;
mod caches;
mod central;
mod classes;
mod counts;
#[cfg(all(feature = "std", any(test, not(loom))))]
mod hints;
mod reserves;
mod slabs;
mod slots;
mod stack;

pub(super) use bins::{Closed, LocalBins, Owner};
pub(super) use caches::Caches;
pub(super) use central::Buckets;
pub(super) use classes::{CLASSES, MAX_CLASS_SIZE, class_of, class_of_reserve, geometry_of};
pub(super) use counts::Tally;
#[cfg(all(feature = "std", any(test, not(loom))))]
pub(super) use hints::Hint;
pub(super) use slabs::{SlabIndex, Slabs};
pub(super) use slots::ReserveSlots;
