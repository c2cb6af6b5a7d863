//! Status codes and messages, and the boundary that no panic crosses.
#![allow(unsafe_code)]

use std::any::Any;
use std::ffi::{CStr, c_char, c_int};
use std::panic::{AssertUnwindSafe, catch_unwind};

use pinpool::{Error, ErrorKind};

use crate::wording::InC;

/// PINPOOL_OK, or why a call failed. Later releases may add values.
pub type pinpool_status = i32;

/// Success.
pub const PINPOOL_OK: pinpool_status = 0;
/// An argument, a handle or a setting makes no sense.
pub const PINPOOL_INVALID_ARGUMENT: pinpool_status = 1;
/// The request exceeds a hard limit, so freeing memory would not help.
pub const PINPOOL_TOO_LARGE: pinpool_status = 2;
/// Memory, keys or a budget ran out. Releasing something may help.
pub const PINPOOL_EXHAUSTED: pinpool_status = 3;
/// The device, the kernel or this build lacks the feature.
pub const PINPOOL_UNSUPPORTED: pinpool_status = 4;
/// The system or the options forbid it.
pub const PINPOOL_PERMISSION_DENIED: pinpool_status = 5;
/// No such name, file, device, driver or key.
pub const PINPOOL_NOT_FOUND: pinpool_status = 6;
/// The name is taken, or the thing is attached already.
pub const PINPOOL_ALREADY_EXISTS: pinpool_status = 7;
/// Something that is still in use is in the way.
pub const PINPOOL_BUSY: pinpool_status = 8;
/// It cannot be done now. Make progress and try again.
pub const PINPOOL_WOULD_BLOCK: pinpool_status = 9;
/// The deadline passed.
pub const PINPOOL_TIMED_OUT: pinpool_status = 10;
/// The address belongs to no memory known here.
pub const PINPOOL_UNKNOWN_POINTER: pinpool_status = 11;
/// The pointer is interior, or the block or lease was given back already.
pub const PINPOOL_NOT_ALLOCATED: pinpool_status = 12;
/// The call is out of order.
pub const PINPOOL_WRONG_STATE: pinpool_status = 13;
/// The backend takes calls from another thread, or belongs to the parent of this process.
pub const PINPOOL_WRONG_THREAD: pinpool_status = 14;
/// The peer died or left.
pub const PINPOOL_PEER_GONE: pinpool_status = 15;
/// Shared or stored bytes are damaged.
pub const PINPOOL_CORRUPT: pinpool_status = 16;
/// Shared or stored bytes are foreign, or from a newer release.
pub const PINPOOL_INCOMPATIBLE: pinpool_status = 17;
/// Its creator has not finished making it.
pub const PINPOOL_NOT_READY: pinpool_status = 18;
/// Any other failure of a backend.
pub const PINPOOL_BACKEND: pinpool_status = 19;
/// A bug in pinpool. Stop using the handle.
pub const PINPOOL_INTERNAL: pinpool_status = 20;
/// A signal's handler ran during a wait that was asked to end for that.
pub const PINPOOL_INTERRUPTED: pinpool_status = 21;

/// The details of a failure. A call that succeeds does not write it.
#[repr(C)]
pub struct pinpool_error {
    /// What the call returned.
    pub status: pinpool_status,
    /// The backend's own code, such as an errno value or a CUresult, or 0.
    pub backend_code: i32,
    /// The cause and the cure, in UTF-8. It always ends in a zero byte.
    pub message: [c_char; 504],
}

/// The library's version, such as "0.1.0".
#[unsafe(no_mangle)]
pub extern "C" fn pinpool_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

fn status_of(kind: ErrorKind) -> pinpool_status {
    match kind {
        ErrorKind::InvalidArgument => PINPOOL_INVALID_ARGUMENT,
        ErrorKind::TooLarge => PINPOOL_TOO_LARGE,
        ErrorKind::Exhausted => PINPOOL_EXHAUSTED,
        ErrorKind::Unsupported => PINPOOL_UNSUPPORTED,
        ErrorKind::PermissionDenied => PINPOOL_PERMISSION_DENIED,
        ErrorKind::NotFound => PINPOOL_NOT_FOUND,
        ErrorKind::AlreadyExists => PINPOOL_ALREADY_EXISTS,
        ErrorKind::Busy => PINPOOL_BUSY,
        ErrorKind::WouldBlock => PINPOOL_WOULD_BLOCK,
        ErrorKind::TimedOut => PINPOOL_TIMED_OUT,
        ErrorKind::UnknownPointer => PINPOOL_UNKNOWN_POINTER,
        ErrorKind::NotAllocated => PINPOOL_NOT_ALLOCATED,
        ErrorKind::WrongState => PINPOOL_WRONG_STATE,
        ErrorKind::WrongThread => PINPOOL_WRONG_THREAD,
        ErrorKind::PeerGone => PINPOOL_PEER_GONE,
        ErrorKind::Corrupt => PINPOOL_CORRUPT,
        ErrorKind::Incompatible => PINPOOL_INCOMPATIBLE,
        ErrorKind::NotReady => PINPOOL_NOT_READY,
        ErrorKind::Interrupted => PINPOOL_INTERRUPTED,
        _ => PINPOOL_BACKEND,
    }
}

/// Runs the body of an exported function.
#[inline(always)]
pub(crate) unsafe fn call(
    out: *mut pinpool_error,
    body: impl FnOnce() -> Result<(), Error>,
) -> pinpool_status {
    let run = || body().map_or_else(|error| failed(out, error), |()| PINPOOL_OK);
    catch_unwind(AssertUnwindSafe(run)).unwrap_or_else(|payload| panicked(out, payload))
}

#[cold]
unsafe fn failed(out: *mut pinpool_error, error: Error) -> pinpool_status {
    report(out, status_of(error.kind()), error.code().unwrap_or(0), format_args!("{}", InC(&error)))
}

#[cold]
unsafe fn panicked(out: *mut pinpool_error, payload: Box<dyn Any + Send>) -> pinpool_status {
    let text = payload.downcast_ref::<String>().map(String::as_str);
    let text = text.or(payload.downcast_ref::<&str>().copied()).unwrap_or("a panic");
    report(out, PINPOOL_INTERNAL, 0, format_args!("a bug in pinpool: {text}"))
}

/// It does not allocate, since the failure may be that memory ran out.
unsafe fn report(
    out: *mut pinpool_error,
    status: pinpool_status,
    backend_code: i32,
    text: std::fmt::Arguments,
) -> pinpool_status {
    if !out.is_null() {
        let mut bytes = [0; 504];
        let _ = std::io::Write::write_fmt(&mut &mut bytes[..503], text);
        let whole = bytes.utf8_chunks().next().map_or(0, |chunk| chunk.valid().len());
        bytes[whole..].fill(0);
        out.write(pinpool_error {
            status,
            backend_code,
            message: bytes.map(|byte| byte as c_char),
        });
    }
    status
}

/// A failure that a polling loop meets all the time, and so must cost little.
#[inline]
pub(crate) unsafe fn would_block(out: *mut pinpool_error, why: &CStr) -> pinpool_status {
    if !out.is_null() {
        ((*out).status, (*out).backend_code) = (PINPOOL_WOULD_BLOCK, 0);
        (&raw mut (*out).message).cast::<c_char>().copy_from(why.as_ptr(), why.count_bytes() + 1);
    }
    PINPOOL_WOULD_BLOCK
}

/// The outcome of a caller's callback, which returns 0 or an errno value of either sign.
pub(crate) fn of_callback(result: c_int, what: &'static str) -> Result<(), Error> {
    let errno = result.saturating_abs();
    let kind = match errno {
        0 => return Ok(()),
        libc::ENOMEM | libc::ENOSPC | libc::EAGAIN => ErrorKind::Exhausted,
        libc::EINVAL | libc::EFAULT => ErrorKind::InvalidArgument,
        libc::EPERM | libc::EACCES => ErrorKind::PermissionDenied,
        libc::ENOTSUP | libc::ENOSYS => ErrorKind::Unsupported,
        libc::EBUSY => ErrorKind::Busy,
        _ => ErrorKind::Backend,
    };
    Err(Error::new(kind, what).with_os_code(errno))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn outcome(body: impl FnOnce() -> Result<(), Error>) -> (pinpool_status, String) {
        let mut error = pinpool_error { status: -1, backend_code: 0, message: [1; 504] };
        // SAFETY: the pointer is valid, and a failure ends the message.
        unsafe {
            assert_eq!(call(&mut error, body), error.status);
            (error.status, CStr::from_ptr(error.message.as_ptr()).to_str().unwrap().into())
        }
    }

    #[test]
    fn a_panic_becomes_a_status_and_a_message() {
        let (status, message) = outcome(|| panic!("slot {} is lost", std::hint::black_box(7)));
        assert_eq!((status, &*message), (PINPOOL_INTERNAL, "a bug in pinpool: slot 7 is lost"));
    }

    #[test]
    fn a_long_message_is_cut_between_characters() {
        for what in ["a", "ab"] {
            let long = Error::new(ErrorKind::Busy, what).with_detail("é".repeat(400));
            let (status, message) = outcome(|| Err(long));
            assert!(status == PINPOOL_BUSY && message.len() >= 502 && message.ends_with('é'));
        }
    }
}
