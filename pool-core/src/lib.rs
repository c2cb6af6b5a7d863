//! Every algorithm and protocol of pinpool, with no operating system and no global allocator.
//!
//! Most programs depend on the `pinpool` crate, which re-exports this one beside the backends.
#![no_std]
#![deny(unsafe_code)]

#[cfg(feature = "alloc")]
extern crate alloc;
#[cfg(feature = "std")]
extern crate std;

/// Logs a slow-path event under the `log` feature. A logger may allocate, so never use this under
/// a lock, or on a path that frees or invalidates.
macro_rules! event {
    ($level:ident, $($arg:tt)+) => {{
        #[cfg(feature = "log")]
        if !crate::thread::in_global_alloc() {
            log::$level!(target: "pinpool", $($arg)+);
        }
        #[cfg(not(feature = "log"))]
        let _ = || { let _ = format_args!($($arg)+); };
    }};
}

mod adapters;
mod allowance;
mod barrier;
pub mod bsend;
pub mod cache;
mod error;
mod fence;
mod heap;
pub mod lifecycle;
mod memory;
mod ordered;
pub mod packet;
mod pool;
#[cfg(all(feature = "std", target_os = "linux"))]
#[doc(hidden)]
pub mod process;
mod range_index;
mod refused;
pub mod registrar;
#[cfg(feature = "alloc")]
pub mod registry;
mod resume;
mod segment;
pub mod shm;
pub mod source;
mod sync;
mod tables;
#[cfg(feature = "testing")]
pub mod testing;
mod thread;
mod unwind;

#[allow(unused_imports, reason = "empty unless an adapter's feature is on")]
pub use adapters::*;
#[doc(hidden)]
pub use allowance::Allowances;
pub use error::{Error, ErrorKind};
pub use fence::Fence;
pub use heap::SubAllocator;
#[cfg(fuzzing)]
pub use heap::model::run as fuzz_heap;
pub use memory::{Addressable, Device, Host, Local, Memory, Mode, Readable, Shared};
pub use pool::*;
pub use refused::Refused;
#[doc(inline)]
pub use registrar::{Access, Registrar};
pub use segment::{DmaBuf, Fallbacks, MemoryKind, Segment};
#[doc(inline)]
pub use source::Source;
pub use sync::Lock;
pub use tables::SideTables;
#[doc(hidden)]
pub use thread::in_global_alloc;
