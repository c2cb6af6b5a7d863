//! Checkpoint and restart: the four events, and the order in which parts take them.

mod group;
mod part;

pub use group::Group;
pub use part::{Event, Layer, Lifecycle, Phase};
