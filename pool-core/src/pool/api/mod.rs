//! The pool's public types, which add a key type and a mode to the untyped layers below.

mod batch;
mod buffer;
mod builder;
mod events;
mod handle;
mod lookup;
#[cfg(all(feature = "std", not(loom)))]
mod prefill;
mod raw;
mod realloc;
mod reserve;
mod send_sync;
mod thread_cache;
mod wait;

pub use buffer::{Buffer, Registered, Slice};
pub use builder::PoolBuilder;
pub use handle::Pool;
pub use lookup::SegmentRef;
#[cfg(all(feature = "std", not(loom)))]
#[doc(hidden)]
pub use raw::cached::ThreadSlot;
pub use reserve::{Reserve, ReserveBuilder};
pub use thread_cache::ThreadCache;
