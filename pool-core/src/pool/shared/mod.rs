//! The one layer that takes the pool's lock and calls its backends, and never does both at once.

mod alloc;
mod backend;
mod backend_call;
mod blocks;
mod end;
mod events;
mod grow;
mod neighbours;
mod places;
mod poll;
mod pool;
#[cfg(all(feature = "std", not(loom)))]
mod prefill;
mod reclaim;
mod register;
mod release;
mod reserves;
mod state;
mod status;
mod upkeep;
mod wait;

pub(super) use backend::Backend;
pub(super) use end::OwnedCache;
pub(super) use pool::Shared;
pub(super) use reserves::ReserveShape;
pub(super) use wait::Turn;
