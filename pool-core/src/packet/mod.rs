//! Packet buffers: a fixed set of equal blocks, taken and given back in bursts of one-word handles.
//!
//! ```
//! use pinpool_core::testing::{MockRegistrar, MockSource};
//!
//! let pool = pinpool_core::Pool::builder(MockSource::new()).register(MockRegistrar::new("nic")).build()?;
//! let packets = pool.packets(2176, 1023).headroom(128).build()?;
//! let (mut cache, mut burst) = (packets.cache()?, packets.burst::<32>());
//!
//! assert_eq!(cache.take(&mut burst, 32)?, 32);
//! burst.retain_mut(|packet| packet.extend_from_slice(b"body").and(packet.prepend(b"head ")).is_ok());
//! assert_eq!(&burst[0][..], b"head body");
//!
//! let id = burst.pop().unwrap().into_id(); // goes to the device with the address and the key
//! burst.push(packets.from_id(id)?)?; // and comes back in its completion
//! cache.give(&mut burst)?;
//! # Ok::<(), pinpool_core::Error>(())
//! ```

mod burst;
mod cache;
mod free_lists;
mod handle;
mod home;
#[cfg(all(test, loom))]
mod loom_tests;
mod reserve;
mod word;

pub use burst::Burst;
pub use cache::PacketCache;
pub use handle::Packet;
pub use reserve::{PacketReserve, PacketReserveBuilder};
