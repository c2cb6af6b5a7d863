//! `basic`: a two-level segregated fit that coalesces, in constant time.
//!
//! Free blocks are binned by length, 32 bins to each doubling, with a bitmap over the bins. Small
//! blocks first wait in a short list of their exact length, still marked as used, which spares
//! most requests both the merge and the split.

use super::block::{GRANULE, MAX_LEN, PADDED, Placed};
use super::nodes::{MAX_NODES, NIL, Node, Nodes};

const BINS_PER_ROW: usize = 32;
const ROWS: usize = 32;
const QUICK_MAX: usize = 4096;
/// The most that one quick list holds.
const QUICK_BYTES: u32 = 16 << 10;
/// How many blocks a search looks at, unless it is thorough.
const SEARCH_LIMIT: usize = 64;

/// The tag of a free block: this bit, its segment above `LEN_BITS`, and its length in granules.
const FREE: u64 = 1 << 63;
const LEN_BITS: u32 = 36;

/// The first block of a bin has no block before it, and has this and its bin in that link instead.
const FIRST: u32 = MAX_NODES as u32;
/// A bin for lengths that no block has. It takes the writes that `unlink` would have to skip.
const SINK: usize = ROWS * BINS_PER_ROW - 1;
const _: () = assert!(bin_of(MAX_LEN) < SINK);

#[inline]
fn free_len(tag: u64) -> usize {
    (tag & ((1 << LEN_BITS) - 1)) as usize * GRANULE
}

#[inline]
fn segment_of(tag: u64) -> u32 {
    ((tag & !FREE) >> LEN_BITS) as u32
}

/// The bin whose lengths include `len`.
#[inline]
const fn bin_of(len: usize) -> usize {
    let granules = len / GRANULE;
    let shift = (granules | BINS_PER_ROW).ilog2() - BINS_PER_ROW.ilog2();
    shift as usize * BINS_PER_ROW + (granules >> shift)
}

/// Freed blocks of one length. A member's `links` are the next member and its own segment.
#[derive(Clone, Copy)]
struct Quick {
    head: u32,
    bytes: u32,
}

const EMPTY: Quick = Quick { head: NIL, bytes: 0 };

pub(super) struct Basic {
    /// A bit for each row with a block, and in `rows` for each bin with one.
    occupied: u32,
    rows: [u32; ROWS],
    heads: [u32; ROWS * BINS_PER_ROW],
    /// By length, from one granule up.
    quick: [Quick; QUICK_MAX / GRANULE],
    /// False only if every quick list is empty.
    any_quick: bool,
    pub(super) is_thorough: bool,
}

impl Basic {
    pub(super) fn new() -> Self {
        Self {
            occupied: 0,
            rows: [0; _],
            heads: [NIL; _],
            quick: [EMPTY; _],
            any_quick: false,
            is_thorough: false,
        }
    }

    pub(super) fn add_segment(
        &mut self,
        nodes: &mut Nodes,
        start: usize,
        len: usize,
        id: u32,
    ) -> u32 {
        let end = nodes.take(Node { addr: start + len, ..Node::default() });
        let block = nodes.take(Node { addr: start, next: end, ..Node::default() });
        nodes[end].prev = block;
        self.link(nodes, block, len, id);
        end
    }

    pub(super) fn remove_segment(&mut self, nodes: &mut Nodes, end: u32) {
        self.flush(nodes);
        let block = nodes[end].prev;
        assert!(nodes[block].tag & FREE != 0 && nodes[block].prev == NIL, "the segment is in use");
        self.unlink(nodes, block);
        nodes.recycle(block);
        nodes.recycle(end);
    }

    #[inline(always)]
    pub(super) fn alloc_quick(
        &mut self,
        nodes: &Nodes,
        len: usize,
        align: usize,
    ) -> Option<Placed> {
        let list = self.quick.get_mut(len / GRANULE - 1).filter(|list| list.head != NIL)?;
        let (handle, Node { addr, links: [next, segment], .. }) = (list.head, nodes[list.head]);
        (align <= GRANULE || addr & (align - 1) == 0).then(|| {
            *list = Quick { head: next, bytes: list.bytes - len as u32 };
            Placed { addr, handle, segment }
        })
    }

    #[inline(always)]
    pub(super) fn alloc(&mut self, nodes: &mut Nodes, len: usize, align: usize) -> Option<Placed> {
        let (handle, segment) = self.fit(nodes, len, align);
        (handle != NIL).then(|| Placed { addr: nodes[handle & !PADDED].addr, handle, segment })
    }

    /// Cuts a block out of a free one, and returns it with its segment, or `NIL`.
    #[inline(never)]
    fn fit(&mut self, nodes: &mut Nodes, len: usize, align: usize) -> (u32, u32) {
        let block = match self.find(nodes, len, align) {
            NIL => self.search(nodes, len, align).unwrap_or(NIL),
            block => block,
        };
        if block == NIL { (NIL, 0) } else { self.carve(nodes, block, len, align) }
    }

    #[inline(always)]
    pub(super) fn free(&mut self, nodes: &mut Nodes, block: u32, len: usize, segment: u32) {
        match self.quick.get_mut(len / GRANULE - 1) {
            Some(list) if list.bytes + len as u32 <= QUICK_BYTES => {
                nodes[block].links = [list.head, segment];
                *list = Quick { head: block, bytes: list.bytes + len as u32 };
                self.any_quick = true;
            }
            _ => self.merge(nodes, block, len, segment),
        }
    }

    pub(super) fn resize(
        &mut self,
        nodes: &mut Nodes,
        block: u32,
        len: usize,
        segment: u32,
    ) -> bool {
        let (mut room, next) = (nodes.len_of(block), nodes[block].next);
        let spare = if nodes[next].tag & FREE == 0 { 0 } else { free_len(nodes[next].tag) };
        if len > room + spare {
            return false;
        }
        if spare > 0 {
            room += self.unlink(nodes, next);
            absorb_next(nodes, block);
        }
        if room > len {
            let rest = split(nodes, block, len);
            self.link(nodes, rest, room - len, segment);
        }
        true
    }

    /// The longest hole in the highest bin, as far as a search looks.
    pub(super) fn largest_hole(&self, nodes: &Nodes) -> Option<usize> {
        let row = self.occupied.checked_ilog2()? as usize;
        let head = self.heads[row * BINS_PER_ROW + self.rows[row].ilog2() as usize];
        let next = |&block: &u32| Some(nodes[block].links[1]).filter(|&next| next != NIL);
        let holes = core::iter::successors(Some(head), next).take(SEARCH_LIMIT);
        holes.map(|block| free_len(nodes[block].tag)).max()
    }

    /// The head of the request's own bin if that fits, or else of the first bin where all do.
    #[inline(always)]
    fn find(&self, nodes: &Nodes, len: usize, align: usize) -> u32 {
        let mut bin = bin_of(len);
        let own = self.heads[bin % self.heads.len()];
        if align > GRANULE {
            core::hint::cold_path();
            bin = bin_of(len.saturating_add(align - GRANULE));
        }
        let above = self.first_from(bin + 1).map_or(NIL, |bin| self.heads[bin]);
        core::hint::select_unpredictable(fits(&nodes[own], len, align), own, above)
    }

    /// Before giving up: merges the quick lists, then looks where only some blocks fit.
    #[cold]
    fn search(&mut self, nodes: &mut Nodes, len: usize, align: usize) -> Option<u32> {
        self.flush(nodes);
        let (mut block, mut bin) = (self.find(nodes, len, align), bin_of(len));
        for _ in 0..if self.is_thorough { usize::MAX } else { SEARCH_LIMIT } {
            if block == NIL {
                bin = self.first_from(bin)?;
                (block, bin) = (self.heads[bin], bin + 1);
            }
            if fits(&nodes[block], len, align) {
                return Some(block);
            }
            block = nodes[block].links[1];
        }
        None
    }

    #[inline(always)]
    fn first_from(&self, bin: usize) -> Option<usize> {
        let row = bin / BINS_PER_ROW;
        let here = self.rows.get(row)? & (u32::MAX << (bin % BINS_PER_ROW));
        let rows = self.occupied & (u32::MAX << row << 1) | u32::from(here != 0) << row;
        if rows == 0 {
            return None;
        }
        let row = rows.trailing_zeros() as usize;
        let bins = core::hint::select_unpredictable(here != 0, here, self.rows[row]);
        Some(row * BINS_PER_ROW + bins.trailing_zeros() as usize % BINS_PER_ROW)
    }

    /// Cuts the request out of a free block that it fits in.
    #[inline(always)]
    fn carve(&mut self, nodes: &mut Nodes, mut block: u32, len: usize, align: usize) -> (u32, u32) {
        let segment = segment_of(nodes[block].tag);
        let mut room = self.unlink(nodes, block);
        let padding = nodes[block].addr.wrapping_neg() & (align - 1);
        if padding > 0 {
            let front = block;
            block = split(nodes, front, padding);
            self.link(nodes, front, padding, segment);
            room -= padding;
        }
        nodes[block].tag = 0;
        // A run of one-granule blocks must be able to fill its hole.
        if room - len <= GRANULE && (len > GRANULE || room == len) {
            return (block | if room > len { PADDED } else { 0 }, segment);
        }
        let rest = split(nodes, block, len);
        self.link(nodes, rest, room - len, segment);
        (block, segment)
    }

    /// Frees a block, and joins it with its free neighbours.
    #[inline(never)]
    pub(super) fn merge(
        &mut self,
        nodes: &mut Nodes,
        mut block: u32,
        mut len: usize,
        segment: u32,
    ) {
        let Node { prev, next, .. } = nodes[block];
        if nodes[next].tag & FREE != 0 {
            len += self.unlink(nodes, next);
            absorb_next(nodes, block);
        }
        if nodes[prev].tag & FREE != 0 {
            len += self.unlink(nodes, prev);
            absorb_next(nodes, prev);
            block = prev;
        }
        self.link(nodes, block, len, segment);
    }

    fn flush(&mut self, nodes: &mut Nodes) {
        if !core::mem::take(&mut self.any_quick) {
            return;
        }
        for index in 0..self.quick.len() {
            let mut block = core::mem::replace(&mut self.quick[index], EMPTY).head;
            while block != NIL {
                let [next, segment] = nodes[block].links;
                self.merge(nodes, block, (index + 1) * GRANULE, segment);
                block = next;
            }
        }
    }

    #[inline(always)]
    fn link(&mut self, nodes: &mut Nodes, block: u32, len: usize, segment: u32) {
        let bin = bin_of(len) % self.heads.len();
        let head = core::mem::replace(&mut self.heads[bin], block);
        let node = &mut nodes[block];
        node.tag = FREE | u64::from(segment) << LEN_BITS | (len / GRANULE) as u64;
        node.links = [FIRST | bin as u32, head];
        nodes[head].links[0] = block;
        self.rows[bin / BINS_PER_ROW] |= 1 << (bin % BINS_PER_ROW);
        self.occupied |= 1 << (bin / BINS_PER_ROW);
    }

    /// Returns the block's length. Which way its conditions go is random, so it has no branches.
    #[inline(always)]
    fn unlink(&mut self, nodes: &mut Nodes, block: u32) -> usize {
        let Node { tag, links: [before, after], .. } = nodes[block];
        let (link, is_first) = (before as usize % self.heads.len(), before & FIRST != 0);
        let bin = core::hint::select_unpredictable(is_first, link, SINK);
        nodes[after].links[0] = before;
        nodes[core::hint::select_unpredictable(is_first, NIL, before)].links[1] = after;
        self.heads[bin] = after;
        let row = &mut self.rows[bin / BINS_PER_ROW];
        *row &= !(u32::from(after == NIL) << (bin % BINS_PER_ROW));
        self.occupied &= !(u32::from(*row == 0) << (bin / BINS_PER_ROW));
        free_len(tag)
    }

    /// Checks the lists against the bitmaps, and returns the bytes that are not live.
    #[cfg(any(fuzzing, all(test, not(loom))))]
    pub(super) fn check(&self, nodes: &Nodes) -> usize {
        let mut bytes = 0;
        for (bin, &head) in self.heads[..SINK].iter().enumerate() {
            let row = self.rows[bin / BINS_PER_ROW];
            assert_eq!(row >> (bin % BINS_PER_ROW) & 1 == 1, head != NIL);
            assert_eq!(self.occupied >> (bin / BINS_PER_ROW) & 1 == 1, row != 0);
            let (mut before, mut block) = (FIRST | bin as u32, head);
            while block != NIL {
                let node = nodes[block];
                assert_eq!((node.links[0], bin_of(free_len(node.tag))), (before, bin));
                assert_eq!(
                    (free_len(node.tag), nodes[node.next].prev),
                    (nodes.len_of(block), block)
                );
                assert_eq!((nodes[node.prev].tag | nodes[node.next].tag) & FREE, 0, "not merged");
                bytes += free_len(node.tag);
                (before, block) = (block, node.links[1]);
            }
        }
        for (index, list) in self.quick.iter().enumerate() {
            let (mut block, mut listed) = (list.head, 0);
            while block != NIL {
                assert!(self.any_quick && nodes.len_of(block) == (index + 1) * GRANULE);
                listed += nodes.len_of(block);
                block = nodes[block].links[0];
            }
            assert!(listed == list.bytes as usize && list.bytes <= QUICK_BYTES);
            bytes += listed;
        }
        bytes
    }
}

/// `NIL` has no length, so nothing fits in it.
#[inline]
fn fits(free: &Node, len: usize, align: usize) -> bool {
    len.saturating_add(free.addr.wrapping_neg() & (align - 1)) <= free_len(free.tag)
}

/// Ends `block` after `len` bytes, and returns a new block for the rest.
#[inline(always)]
fn split(nodes: &mut Nodes, block: u32, len: usize) -> u32 {
    let Node { addr, next, .. } = nodes[block];
    let rest = nodes.take(Node { addr: addr + len, prev: block, next, ..Node::default() });
    nodes[block].next = rest;
    nodes[next].prev = rest;
    rest
}

#[inline]
fn absorb_next(nodes: &mut Nodes, block: u32) {
    let gone = nodes[block].next;
    let next = nodes[gone].next;
    nodes[block].next = next;
    nodes[next].prev = block;
    nodes.recycle(gone);
}
