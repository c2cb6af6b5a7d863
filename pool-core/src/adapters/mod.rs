//! Implementations of the traits of other crates.

#[cfg(feature = "allocator-api2")]
mod allocator;
#[cfg(feature = "bytes")]
mod bytes;
#[cfg(feature = "compio")]
mod compio;
#[cfg(feature = "global-allocator")]
mod global;
#[cfg(any(feature = "allocator-api2", feature = "global-allocator"))]
mod raw;

#[cfg(feature = "global-allocator")]
pub use global::GlobalPool;
