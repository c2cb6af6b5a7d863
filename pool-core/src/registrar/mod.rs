//! What makes a range usable by a device, and how several such things combine.

mod access;
mod callbacks;
pub(crate) mod erased;
mod interface;
#[cfg(feature = "alloc")]
mod key_list;
mod limits;
#[cfg(feature = "alloc")]
mod list;
#[cfg(feature = "alloc")]
mod member;
mod progress;
#[cfg(feature = "alloc")]
mod removed;
#[cfg(feature = "alloc")]
mod replaceable;
mod tuple;

pub use access::Access;
pub use callbacks::FnRegistrar;
pub use interface::Registrar;
#[cfg(feature = "alloc")]
pub(crate) use interface::private;
pub use limits::Limits;
pub(crate) use progress::Progress;
#[cfg(feature = "alloc")]
pub use {key_list::KeyList, list::*, removed::Removed, replaceable::*};
