//! `bucket`: size classes and reserves over the heap.
//!
//! A free block waits in a thread's cache, in its class's central stack, or in its slab's bitmap.
//! Each level is bounded and spills into the next, and an empty slab goes back to the heap.

mod bins;
mod caches;
mod central;
mod classes;
#[cfg(all(feature = "std", any(test, not(loom))))]
mod hints;
mod reserves;
mod slabs;
mod stack;

pub(super) use bins::{Closed, LocalBins, Owner, ReserveSlots, Tally};
pub(super) use caches::Caches;
pub(super) use central::Buckets;
pub(super) use classes::{CLASSES, MAX_CLASS_SIZE, class_of, class_of_reserve, geometry_of};
#[cfg(all(feature = "std", any(test, not(loom))))]
pub(super) use hints::Hint;
pub(super) use slabs::{SlabIndex, Slabs};
