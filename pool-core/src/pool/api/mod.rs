//! The pool's public types, which add a key type and a mode to the untyped layers below.

mod batch;
mod buffer;
mod builder;
mod contents;
mod counted;
mod events;
mod frozen;
mod handle;
mod lookup;
mod part;
#[cfg(all(feature = "std", not(loom)))]
mod prefill;
mod raw;
mod realloc;
mod registered;
mod reserve;
mod send_sync;
mod slice;
mod thread_cache;
mod wait;

pub use buffer::Buffer;
pub use builder::PoolBuilder;
pub use frozen::Frozen;
pub use handle::Pool;
pub use lookup::SegmentRef;
pub use part::Part;
#[cfg(all(feature = "std", not(loom)))]
#[doc(hidden)]
pub use raw::cached::ThreadSlot;
pub use registered::Registered;
pub use reserve::{Reserve, ReserveBuilder};
pub use slice::Slice;
pub use thread_cache::ThreadCache;
