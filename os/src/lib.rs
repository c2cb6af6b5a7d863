//! What pinpool's backends share of Linux. It is internal, and may change in any release.
//!
//! Nothing here reads `/proc/self`, which is empty once the main thread has exited.
#![doc(hidden)]
#![deny(unsafe_code)]

mod errno;
pub mod kernel;
#[cfg(feature = "library")]
pub mod library;
pub mod maps;
pub mod memlock;
pub mod process;

pub use errno::{check, errno, error, from_errno, last_error};
pub use kernel::{page_size, read_number, read_setting};
pub use process::{PerProcess, Process};
