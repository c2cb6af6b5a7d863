//! Turns the OS's error codes into pinpool's errors.

use std::io;

use pinpool_core::{Error, ErrorKind};

/// The error for `code`, which it keeps.
pub fn from_errno(backend: &'static str, what: &'static str, code: i32) -> Error {
    use libc::*;
    let kind = match code {
        ENOMEM | ENOSPC | EMFILE | ENFILE | EDQUOT | EAGAIN => ErrorKind::Exhausted,
        EPERM | EACCES => ErrorKind::PermissionDenied,
        ENOSYS | EOPNOTSUPP | EPROTONOSUPPORT => ErrorKind::Unsupported,
        EINVAL | EFAULT | EBADF => ErrorKind::InvalidArgument,
        ENOENT | ENODEV => ErrorKind::NotFound,
        EEXIST => ErrorKind::AlreadyExists,
        EBUSY => ErrorKind::Busy,
        _ => ErrorKind::Backend,
    };
    Error::new(kind, what).with_backend(backend).with_os_code(code)
}

/// [`from_errno`] for the code in `cause`.
pub fn error(backend: &'static str, what: &'static str, cause: &io::Error) -> Error {
    from_errno(backend, what, cause.raw_os_error().unwrap_or(0))
}

/// [`from_errno`] for the calling thread's `errno`.
pub fn last_error(backend: &'static str, what: &'static str) -> Error {
    from_errno(backend, what, errno())
}

/// The calling thread's `errno`.
#[inline]
pub fn errno() -> i32 {
    io::Error::last_os_error().raw_os_error().unwrap_or(0)
}

/// The outcome of a system call that returns a negative number on failure.
pub fn check(result: impl Into<i64>) -> io::Result<()> {
    if result.into() < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}
