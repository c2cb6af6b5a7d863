//! The sizes that the heap works in, and what it says of a block.

/// Every block's address and length are multiples of this.
pub(crate) const GRANULE: usize = 16;

/// The largest block, and the largest segment that the heap takes.
pub(crate) const MAX_LEN: usize = {
    let (fits, addressable) = ((1_u64 << 40) - (1 << 35), isize::MAX as u64 + 1 - 4096);
    (if fits < addressable { fits } else { addressable }) as usize
};

/// Segments are numbered below this.
pub(crate) const MAX_SEGMENTS: usize = 1 << 24;

#[inline]
pub(crate) const fn round(size: usize) -> usize {
    (size + (GRANULE - 1)) & !(GRANULE - 1)
}

/// In a handle: the block is one granule longer than its size needs, because a hole that small
/// would cost more in records than it could ever give.
pub(super) const PADDED: u32 = super::nodes::MAX_NODES as u32;

/// A block that the heap gave out.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Placed {
    pub(crate) addr: usize,
    pub(crate) handle: u32,
    /// The number that its segment was added with, or `u32::MAX` from a custom sub-allocator.
    pub(crate) segment: u32,
}
