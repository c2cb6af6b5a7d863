//! Errors that name this backend.

use pinpool_core::{Error, ErrorKind};

pub(crate) const NAME: &str = "verbs";

pub(crate) fn error(kind: ErrorKind, what: &'static str) -> Error {
    Error::new(kind, what).with_backend(NAME)
}

pub(crate) fn from_errno(what: &'static str, code: i32) -> Error {
    pinpool_os::from_errno(NAME, what, code)
}
