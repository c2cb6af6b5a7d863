//! Where a pool's segments come from.

mod buffer;
mod callbacks;
mod interface;
mod sharing;

pub use buffer::BufferSource;
pub use callbacks::FnSource;
pub use interface::Source;
pub(crate) use interface::{AnySource, Untyped, fit};
#[doc(hidden)]
pub use sharing::Sharing;
