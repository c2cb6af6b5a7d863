//! The public types of a cache, which know the type of its keys.

mod batch;
mod builder;
mod guard;
mod handle;
mod lifecycle;
mod pools;

pub use builder::CacheBuilder;
pub use guard::{Guard, Guards};
pub use handle::Cache;
#[cfg(feature = "alloc")]
pub(crate) use pools::AnyPool;
