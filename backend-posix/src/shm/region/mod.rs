//! Regions: their files, mappings and locks, which make up the endpoint's platform on Linux.

mod answers;
mod area;
mod attachment;
mod builder;
mod events;
mod files;
mod handle;
mod inspection;
mod leftovers;
mod locks;
mod mapping;
mod restore;
mod storage;
mod windows;

pub use area::Area;
pub(super) use attachment::Attachment;
pub use builder::RegionBuilder;
pub use handle::{Region, RegionStats};
#[doc(hidden)]
pub use inspection::Inspection;
pub use leftovers::Leftover;
pub use windows::{Windows, WindowsBuilder};
