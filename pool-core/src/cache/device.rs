//! Asks a driver which device memory a range is, where that may be mapped in chunks.
//!
//! A run of chunks has the id of its newest. Ids of chunks grow, so a chunk whose id is no greater
//! than a registration's was already mapped when that was made.

use crate::{Error, Segment};

pub(super) type FindAllocation = dyn Fn(*const u8) -> Result<Option<Segment>, Error> + Send + Sync;

/// The allocation or the run of chunks that holds the `len` bytes at `ptr`, or `None` for host memory.
pub(super) fn holding(
    find: &FindAllocation,
    ptr: *const u8,
    len: usize,
) -> Result<Option<Segment>, Error> {
    let Some(found) = find(ptr)? else { return Ok(None) };
    let whole = found.join_chunks(ptr.addr() + len, find)?;
    let offset = ptr.addr().checked_sub(whole.addr());
    if offset.and_then(|offset| whole.slice(offset, len)).is_none() {
        return Err(Error::invalid("the range runs out of its device allocation")
            .with_request(len)
            .with_limit("the allocation", whole.len()));
    }
    Ok(Some(whole))
}

/// Whether what the driver has `now` is memory that `registered` was made of.
#[inline]
pub(super) fn is_unchanged(now: &Segment, registered: &Segment) -> bool {
    match (now.is_chunks(), registered.is_chunks()) {
        (true, true) => now.allocation_id() <= registered.allocation_id(),
        (false, false) => now.allocation_id() == registered.allocation_id(),
        _ => false,
    }
}
