//! Registrars that the kernel provides: mlock and io_uring.

#[cfg(feature = "io-uring")]
pub(crate) mod buffer_table;
mod coverage;
#[cfg(feature = "io-uring")]
mod io_uring;
mod mlock;
mod unlock;

#[cfg(feature = "io-uring")]
pub use self::io_uring::{IoUring, IoUringBuilder};
pub use mlock::Mlock;

use std::ops::Range;

use pinpool_core::{Error, ErrorKind, MemoryKind, Segment};

use crate::os::{self, Process};

/// The whole pages that hold `segment`, if a registrar that `owner` made can pin them.
pub(crate) fn pages(
    backend: &'static str,
    owner: Process,
    segment: &Segment,
) -> Result<Range<usize>, Error> {
    let refuse = |kind, what| Error::new(kind, what).with_backend(backend);
    if !owner.is_current() {
        return Err(refuse(ErrorKind::WrongThread, "it belongs to the parent of this process")
            .with_cure("make a new registrar and pool after a fork"));
    }
    if segment.kind() == MemoryKind::Device {
        return Err(refuse(ErrorKind::Unsupported, "cannot pin a device's memory"));
    }
    if segment.is_empty() {
        return Err(refuse(ErrorKind::InvalidArgument, "the range is empty"));
    }
    let page = os::page_size();
    let end = segment.addr().checked_add(segment.len());
    match end.and_then(|end| end.checked_next_multiple_of(page)) {
        Some(end) => Ok(segment.addr() & !(page - 1)..end),
        None => Err(refuse(ErrorKind::InvalidArgument, "the range leaves the address space")),
    }
}
