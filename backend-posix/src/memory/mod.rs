//! The mmap source: huge pages, NUMA placement and prefaulting.

mod huge;
mod mapping;
mod mmap;
mod nodes;
mod numa;
mod populate;
#[cfg(feature = "hwloc")]
mod topology;

pub use huge::{HugePageSize, HugePages};
pub use mmap::Mmap;
pub use nodes::Nodes;
pub use numa::Numa;
pub(crate) use populate::populate;
