//! The memory that a pool holds: mappings from its source, and the heap over those in service.

mod held;
mod in_service;
mod placement;
mod plan;
mod trimming;

pub(super) use held::Held;
pub(super) use in_service::{SegmentIndex, Segments, unknown_pointer};
#[cfg(all(feature = "std", not(loom)))]
pub(super) use plan::LARGEST_STEP;
pub(super) use plan::{Need, Plan, Terms};
pub(super) use trimming::Trimming;
