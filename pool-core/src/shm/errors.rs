//! The errors of shared memory.

use crate::{Error, ErrorKind};

/// Shared bytes that break the protocol, and how. It is small, for the hot paths.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Damage(pub &'static str);

impl From<Damage> for Error {
    #[cold]
    fn from(damage: Damage) -> Self {
        error(ErrorKind::Corrupt, damage.0)
    }
}

/// An error that names this backend.
#[cold]
pub fn error(kind: ErrorKind, what: &'static str) -> Error {
    Error::new(kind, what).with_backend("shm")
}

/// The [`error`] for a bad argument.
#[cold]
pub fn invalid(what: &'static str) -> Error {
    error(ErrorKind::InvalidArgument, what)
}

/// The error for a forked child that uses its parent's seat.
#[cold]
pub fn inherited() -> Error {
    error(ErrorKind::WrongThread, "the seat belongs to the parent of this process")
        .with_cure("take another with `Region::reopen`")
}
