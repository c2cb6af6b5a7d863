//! A ring for one thread, whose requests own their buffers and files.

mod bell;
mod buffers;
mod feed;
mod handle;
mod membership;
mod provided;
mod queue;
mod requests;

pub use buffers::{HasRingKey, Payload, PayloadMut};
pub use handle::{Ring, RingBuilder, RingStats};
pub use provided::{Provided, Received, Receiver};
