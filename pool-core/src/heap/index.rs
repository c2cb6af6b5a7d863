//! Finds a live block from its address, for blocks that are held as raw pointers.
//!
//! It is a digital search tree on a one-to-one hash of the address, so it is at most 64 deep and
//! needs no balancing. It lives in fields that a live block's node has no other use for.

use super::nodes::NIL;
use super::{GRANULE, Heap, PADDED};

/// What a buffer knew about its block when it became a raw pointer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct RawInfo {
    pub(crate) size: usize,
    pub(crate) len: usize,
    pub(crate) align_log: u8,
}

impl RawInfo {
    #[inline]
    pub(crate) fn align(&self) -> usize {
        1 << self.align_log
    }
}

/// Where a link is stored: in a parent's `links`, or at the root if the parent is `NIL`.
type Link = (u32, usize);

impl Heap {
    /// Enters a live block. Never allocates.
    pub(crate) fn track_raw(&mut self, handle: u32, info: RawInfo) {
        let handle = handle & !PADDED;
        let slack = (self.nodes.len_of(handle) - info.size) as u64;
        let node = &mut self.nodes[handle];
        node.tag = (info.len as u64) << 16 | u64::from(info.align_log) << 8 | slack;
        node.links = [NIL; 2];
        let addr = node.addr;
        *self.link(self.descend(addr).0) = handle;
    }

    /// Removes the block that was entered at `addr`.
    pub(crate) fn untrack_raw(&mut self, addr: usize) -> Option<(u32, RawInfo)> {
        let (place, handle) = self.descend(addr);
        if handle == NIL {
            return None;
        }
        // Any leaf below shares the path down to here, so it can take this place.
        let (mut link, mut leaf) = (place, handle);
        while let Some(side) = self.nodes[leaf].links.iter().position(|&child| child != NIL) {
            (link, leaf) = ((leaf, side), self.nodes[leaf].links[side]);
        }
        *self.link(link) = NIL;
        if leaf != handle {
            self.nodes[leaf].links = self.nodes[handle].links;
            *self.link(place) = leaf;
        }
        let tag = self.nodes[handle].tag;
        let slack = usize::from(tag as u8);
        let size = self.nodes.len_of(handle) - slack;
        let handle = if slack < GRANULE { handle } else { handle | PADDED };
        Some((handle, RawInfo { size, len: (tag >> 16) as usize, align_log: (tag >> 8) as u8 }))
    }

    /// The address of some block in the index.
    pub(crate) fn any_raw(&self) -> Option<usize> {
        (self.root != NIL).then(|| self.nodes[self.root].addr)
    }

    /// The link that holds `addr`, or would, and what it holds.
    fn descend(&self, addr: usize) -> (Link, u32) {
        let mut path = (addr as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let (mut link, mut node) = ((NIL, 0), self.root);
        while node != NIL && self.nodes[node].addr != addr {
            link = (node, (path >> 63) as usize);
            node = self.nodes[node].links[link.1];
            path <<= 1;
        }
        (link, node)
    }

    fn link(&mut self, (parent, side): Link) -> &mut u32 {
        if parent == NIL { &mut self.root } else { &mut self.nodes[parent].links[side] }
    }
}
