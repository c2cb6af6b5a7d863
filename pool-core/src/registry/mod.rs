//! Named sources and registrars, chosen for each allocation by hints: what `MPI_Alloc_mem` and
//! `MPI_Free_mem` need.

mod builder;
mod cache;
mod entries;
mod events;
mod handle;
mod hints;
mod index;
mod source;

pub use builder::RegistryBuilder;
pub use handle::{Registry, RegistryStats};
pub use hints::Hints;
