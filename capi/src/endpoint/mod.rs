//! Endpoints: messages between the processes of a region.

mod setup;
mod state;

mod transfer;

mod fragment;

pub use fragment::*;
pub use setup::*;
pub(crate) use state::Part;
pub use state::pinpool_endpoint;
pub use transfer::*;
