//! Tells which of a handle's settings are not applied.
#![allow(unsafe_code)]

use std::ffi::c_void;

use crate::args::invalid;
use crate::cache::pinpool_cache;
use crate::error::{call, pinpool_error, pinpool_status};
use crate::handle::find;
use crate::pool::pinpool_pool;
use crate::registry::pinpool_registry;
use crate::source::pinpool_source;

/// PINPOOL_OK if a source, a pool, a registry or a cache applies every setting that it was given.
/// If not, this is PINPOOL_UNSUPPORTED, and names them and says why. A PINPOOL_* variable for another
/// kind of handle does not count.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinpool_check_settings(
    handle: *mut c_void,
    error: *mut pinpool_error,
) -> pinpool_status {
    call(error, || {
        if let Some(it) = find::<pinpool_source>(handle.cast()) {
            it.unmet.check()
        } else if let Some(it) = find::<pinpool_pool>(handle.cast()) {
            it.unmet.check()
        } else if let Some(it) = find::<pinpool_registry>(handle.cast()) {
            it.unmet().check()
        } else if let Some(it) = find::<pinpool_cache>(handle.cast()) {
            it.unmet.check()
        } else {
            Err(invalid("the handle is NULL, destroyed, or of a type that takes no settings"))
        }
    })
}
