//! Which sizes and alignments a pool takes.

use crate::heap::{GRANULE, MAX_LEN};
use crate::{Error, ErrorKind};

/// The alignment of a block for which none is asked.
pub(in crate::pool) const DEFAULT_ALIGN: usize = GRANULE;

/// Without `count_ones`, which is slow on the baseline x86-64.
#[inline(always)]
pub(in crate::pool) fn is_power_of_two(value: usize) -> bool {
    let below = value.wrapping_sub(1);
    value ^ below > below
}

#[inline(always)]
pub(in crate::pool) fn is_valid(size: usize, align: usize) -> bool {
    size.wrapping_sub(1) < MAX_LEN && is_power_of_two(align) && align <= MAX_LEN
}

pub(in crate::pool) fn check_request(size: usize, align: usize) -> Result<(), Error> {
    if is_valid(size, align) { Ok(()) } else { Err(bad_request(size, align)) }
}

#[cold]
fn bad_request(size: usize, align: usize) -> Error {
    if size == 0 {
        Error::invalid("the size is zero")
    } else if !align.is_power_of_two() {
        Error::invalid("the alignment is not a power of two")
    } else {
        let why =
            if size > MAX_LEN { "the size is too large" } else { "the alignment is too large" };
        Error::new(ErrorKind::TooLarge, why)
            .with_request(size.max(align))
            .with_limit("the largest block", MAX_LEN)
    }
}
