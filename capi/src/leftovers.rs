//! The files of regions whose processes have all died.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString, OsStr, c_char, c_int, c_void};
use std::os::unix::ffi::OsStrExt;

use pinpool::Error;
use pinpool::shm::Leftover;

use crate::args::{self, null};
use crate::error::{call, of_callback, pinpool_error, pinpool_status};

/// Is told of one leftover, with its size in bytes. `path` lasts until it returns.
pub type pinpool_leftover_fn =
    Option<unsafe extern "C" fn(context: *mut c_void, path: *const c_char, size: u64) -> c_int>;

unsafe fn as_path<'a>(path: *const c_char) -> Result<&'a OsStr, Error> {
    args::address(path.cast(), "path")?;
    Ok(OsStr::from_bytes(CStr::from_ptr(path).to_bytes()))
}

/// Calls `each`, in order of path, for the regions directly in `folder` that no process has open and
/// that were not meant to persist. A NULL folder stands for the named regions. It stops, and fails,
/// at the first call that returns other than 0. `each` may remove the leftover.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinpool_leftover_list(
    folder: *const c_char,
    each: pinpool_leftover_fn,
    context: *mut c_void,
    error: *mut pinpool_error,
) -> pinpool_status {
    call(error, || {
        let each = each.ok_or_else(|| null("each"))?;
        let found =
            if folder.is_null() { Leftover::list() } else { Leftover::list_in(as_path(folder)?) };
        found?.iter().try_for_each(|leftover| {
            let path = CString::new(leftover.path().as_os_str().as_bytes());
            let path = path.expect("a file's path has no zero byte");
            of_callback(each(context, path.as_ptr(), leftover.size()), "the callback failed")
        })
    })
}

/// Removes the file at `path` if it is a leftover. A region in use is PINPOOL_BUSY. Anything else, a
/// persistent region too, is PINPOOL_NOT_FOUND.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinpool_leftover_remove(
    path: *const c_char,
    error: *mut pinpool_error,
) -> pinpool_status {
    call(error, || Leftover::at(as_path(path)?)?.remove())
}
