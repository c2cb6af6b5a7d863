//! The send buffer: what `MPI_Buffer_attach`, `MPI_Bsend` and `MPI_Buffer_detach` need.
//!
//! A [`SendBuffer`] copies each outgoing message into attached memory and gives back a [`Message`].
//! The transport keeps that until the send completes, and then drops it.

mod buffer;
mod builder;
mod drain;
mod holes;
#[cfg(all(test, loom))]
mod loom_tests;
mod message;
mod queue;
mod reentry;
mod send;
mod state;
mod storage;

pub use buffer::SendBuffer;
pub use builder::SendBufferBuilder;
pub use drain::Flush;
pub use message::Message;
pub use state::SendBufferStats;
pub use storage::{OVERHEAD, Storage};
