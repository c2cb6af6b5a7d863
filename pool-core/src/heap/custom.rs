//! Sub-allocators that users plug in.
#![allow(unsafe_code)]

use super::Placed;
use super::nodes::{Node, Nodes};
use crate::Error;

/// Divides a pool's segments into blocks, in place of `bucket` and `basic`.
///
/// It is given addresses, and must keep its records elsewhere, since the memory may be a device's.
/// Every address, length and alignment is a multiple of 16.
///
/// # Safety
///
/// A block is aligned as asked, lies inside one segment, and overlaps no live block. Segments may
/// touch, but a block must never span two. It runs under the pool's lock, so it must not use that
/// pool, or drop its buffers.
pub unsafe trait SubAllocator: Send + 'static {
    /// Takes a segment on.
    fn add_segment(&mut self, start: usize, len: usize) -> Result<(), Error>;

    /// Forgets a segment, which has no live block.
    fn remove_segment(&mut self, start: usize, len: usize);

    /// Finds `len` bytes. It returns their address and a token of its own choice, which comes back
    /// with the block, or `None` to have the pool add a segment.
    fn alloc(&mut self, len: usize, align: usize) -> Option<(usize, u64)>;

    /// Takes a block back. It should not allocate.
    fn free(&mut self, addr: usize, len: usize, token: u64);

    /// Changes a block's length to `new_len` where it lies, and says whether it did.
    fn resize(&mut self, addr: usize, len: usize, token: u64, new_len: usize) -> bool {
        let _ = (addr, len, token, new_len);
        false
    }
}

/// Records a range as two nodes, so that the address index treats it like one of `basic`'s.
pub(super) fn record(nodes: &mut Nodes, addr: usize, len: usize, token: u64) -> u32 {
    let end = nodes.take(Node { addr: addr + len, tag: token, ..Node::default() });
    nodes.take(Node { addr, next: end, ..Node::default() })
}

/// Drops a record, and returns its address, length and token.
pub(super) fn forget(nodes: &mut Nodes, handle: u32) -> (usize, usize, u64) {
    let Node { addr, next: end, .. } = nodes[handle];
    let found = (addr, nodes.len_of(handle), nodes[end].tag);
    nodes.recycle(handle);
    nodes.recycle(end);
    found
}

#[inline(never)]
pub(super) fn alloc(
    custom: &mut dyn SubAllocator,
    nodes: &mut Nodes,
    len: usize,
    align: usize,
) -> Option<Placed> {
    let (addr, token) = custom.alloc(len, align)?;
    Some(Placed { addr, handle: record(nodes, addr, len, token), segment: u32::MAX })
}

#[inline(never)]
pub(super) fn free(custom: &mut dyn SubAllocator, nodes: &mut Nodes, handle: u32) {
    let (addr, len, token) = forget(nodes, handle);
    custom.free(addr, len, token);
}

pub(super) fn resize(
    custom: &mut dyn SubAllocator,
    nodes: &mut Nodes,
    handle: u32,
    len: usize,
) -> bool {
    let Node { addr, next: end, .. } = nodes[handle];
    let resized = custom.resize(addr, nodes.len_of(handle), nodes[end].tag, len);
    if resized {
        nodes[end].addr = addr + len;
    }
    resized
}
