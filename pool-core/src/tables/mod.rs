//! Where records live: always apart from the memory that they describe.

mod boxed;
mod counted;
mod side_tables;
mod staged;
mod vec;

pub(crate) use boxed::{RawBox, TableBox};
pub(crate) use counted::Counted;
pub use side_tables::SideTables;
pub(crate) use side_tables::{NAME, exhausted};
pub(crate) use staged::Staged;
pub(crate) use vec::TableVec;
