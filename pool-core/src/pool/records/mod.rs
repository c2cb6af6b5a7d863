//! What a pool knows of each block, slab and segment. Records lie in the side tables.

mod block;
mod keys;
mod pins;
pub(super) mod poison;
mod rec;
mod request;
mod segment;
mod slab;

pub(super) use block::{Block, Entry, HEAP, RESERVED, Shape};
pub(super) use keys::KeySet;
pub(super) use rec::{Arena, Link, Linked, Links, List, PLACES, PoolId, Rec};
pub(super) use request::{DEFAULT_ALIGN, check_request, is_power_of_two, is_valid};
pub(super) use segment::{IdleList, Mapping, RecordHeader, Role, SegmentRecord};
pub(super) use slab::{Geometry, Slab};
