//! Objects: bytes that are written once, sealed, and then held by any number of processes.
//!
//! Nothing here runs when a seat is reclaimed, since an older release may be the one that does it.
//! Every word that stands for a process holds its id instead, and counts for nothing once that id
//! is gone. `docs/region-layout.md` has the format.

mod claim;
mod classes;
mod evict;
mod holds;
mod id;
mod key;
mod life;
#[cfg(all(test, loom))]
mod loom_tests;
mod names;
mod order;
mod record;
mod records;
mod report;
mod restore;
mod room;
mod runs;
mod slab;
mod slabs;
mod store;
mod table;
mod tenancy;

pub use id::ObjectId;
pub use report::{ObjectEntry, ObjectState};
pub use room::System;
pub use store::{Found, Store};
pub use table::Table;
pub(super) use tenancy::tidy_as_guest;
