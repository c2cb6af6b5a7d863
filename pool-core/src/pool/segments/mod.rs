//! The memory that a pool holds: mappings from its source, and the heap over those in service.

mod held;
mod in_service;
mod plan;

pub(super) use held::Held;
pub(super) use in_service::{SegmentIndex, Segments, unknown_pointer};
pub(super) use plan::{Need, Plan, Terms};
