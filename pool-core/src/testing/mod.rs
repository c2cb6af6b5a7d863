//! Fault injection and a conformance suite, for testing backends and the code that uses them.
//!
//! Every mock is a handle: keep a clone, give the other away, and steer or inspect it later.
//!
//! ```
//! use pinpool_core::testing::{MockRegistrar, MockSource};
//! use pinpool_core::{Access, Registrar, Source};
//!
//! let (source, nic) = (MockSource::new(), MockRegistrar::new("nic"));
//! let segment = source.acquire(4096, 64)?;
//! nic.registers().fail_nth(1);
//! assert!(unsafe { nic.register(&segment, Access::default()) }.is_err());
//! let key = unsafe { nic.register(&segment, Access::default()) }?;
//! assert!(nic.is_live(&key) && key.covers(segment.as_ptr(), 4096));
//! # Ok::<(), pinpool_core::Error>(())
//! ```

pub mod conformance;
mod fault;
mod registrar;
mod source;
mod tables;
mod traits;

pub use fault::{Fault, Faulty};
pub use registrar::{MockCall, MockKey, MockRegistrar};
pub use source::MockSource;
pub use tables::MockTables;

use std::io::Write;
use std::sync::{Mutex, MutexGuard, PoisonError};

/// Says why the calling test cannot run here. The test then returns.
///
/// # Panics
///
/// If the environment variable `CI` is set and not empty, since there a skip is a failure.
#[track_caller]
pub fn skip(reason: impl core::fmt::Display) {
    let in_ci = std::env::var_os("CI").is_some_and(|value| !value.is_empty());
    assert!(!in_ci, "a test may not be skipped in CI: {reason}");
    let thread = std::thread::current();
    // `eprintln!` would be swallowed by the test harness.
    let _ = writeln!(std::io::stderr(), "skipped {}: {reason}", thread.name().unwrap_or("a test"));
}

/// A mock stays usable after it has panicked at a misuse.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
