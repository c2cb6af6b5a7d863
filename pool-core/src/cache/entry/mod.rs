//! Entries: the record of one registration, how it is held, and the sets that it can be in.

mod hazard;
mod orders;
mod origin;
mod record;
mod state;
mod store;

pub(super) use hazard::{HazardSlot, Hazards, SHARDS, shard_index};
pub(super) use orders::{ByAddress, ByAge, Overlaps};
pub(super) use record::{Chunk, EntryRef, Keys};
pub(super) use state::{BY_ADDRESS, DEVICE, HEAP, KEEP, LIVE, Status, rights};
pub(super) use store::{List, Store};
