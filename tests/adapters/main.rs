//! The Rust ecosystem's traits: `allocator-api2`, `bytes`, compio, `serde` and `log`.
#![allow(clippy::undocumented_unsafe_blocks)]

#[cfg(feature = "allocator-api2")]
mod allocator;
#[cfg(feature = "bytes")]
mod bytes;
#[cfg(feature = "compio")]
mod compio;
#[cfg(feature = "log")]
mod log;
#[cfg(all(feature = "serde", feature = "posix"))]
mod serde;

#[cfg(any(
    feature = "allocator-api2",
    feature = "bytes",
    feature = "compio",
    feature = "log",
    feature = "serde"
))]
mod fixture {
    use pinpool::Pool;
    use pinpool_core::testing::{MockKey, MockRegistrar, MockSource};

    pub fn pool() -> (Pool<MockKey>, MockSource, MockRegistrar) {
        let (source, nic) = (MockSource::new().with_fill(0xEE), MockRegistrar::new("nic"));
        (Pool::builder(source.clone()).register(nic.clone()).build().unwrap(), source, nic)
    }
}
