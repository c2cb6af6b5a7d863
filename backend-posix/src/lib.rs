//! What pinpool needs from Linux: mappings, placement, pinning, unmap events and shared memory.
#![deny(unsafe_code)]

/// Logs a slow-path event under the `log` feature.
#[allow(unused_macros)]
macro_rules! event {
    ($level:ident, $($arg:tt)+) => {{
        #[cfg(feature = "log")]
        if !pinpool_core::in_global_alloc() {
            log::$level!(target: "pinpool", $($arg)+);
        }
        #[cfg(not(feature = "log"))]
        let _ = || { let _ = format_args!($($arg)+); };
    }};
}

mod memory;
pub mod monitor;
mod os;
mod pin;
mod read;
pub mod shm;
#[cfg(feature = "io-uring")]
pub mod uring;

pub use memory::*;
pub use pin::*;
pub use read::ReadFrom;
