//! Objects, which are written once and then read by any process of their region.

mod handle;
mod object;
mod system;

pub use handle::{ObjectStats, Objects};
pub use object::{Object, UnsealedObject};
