//! The table of block records: 32 bytes each, named by index.

use core::ops::{Index, IndexMut};

use crate::tables::TableVec;
use crate::{Error, ErrorKind, SideTables};

/// No node. Its record exists, is never free, and soaks up writes that would need a branch.
pub(super) const NIL: u32 = 0;

/// Indices are below this, which leaves a bit of each link for `basic`.
pub(crate) const MAX_NODES: usize = 1 << 31;

/// A block, which ends where `next` starts. A segment ends in a node of no length.
#[derive(Clone, Copy, Default)]
pub(super) struct Node {
    pub(super) addr: usize,
    /// Belongs to `basic` while the block is not live, and to the address index while it is.
    pub(super) tag: u64,
    /// Neighbours in memory.
    pub(super) prev: u32,
    pub(super) next: u32,
    /// Neighbours in a free list, or children in the address index.
    pub(super) links: [u32; 2],
}

pub(super) struct Nodes {
    table: TableVec<Node>,
    /// Unused records, chained through `next`.
    unused: u32,
    spare: u32,
}

impl Nodes {
    pub(super) fn new(tables: SideTables) -> Result<Self, Error> {
        Ok(Self {
            table: TableVec::from_fn(tables, 1, |_| Node::default())?,
            unused: NIL,
            spare: 0,
        })
    }

    /// No operation takes more than two records.
    #[inline]
    pub(super) fn has_two(&self) -> bool {
        self.spare >= 2
    }

    /// Grows by a small share, because the slack counts against the bytes per block.
    #[cold]
    pub(super) fn grow(&mut self) -> Result<(), Error> {
        const STEP: usize = 16;
        let len = self.table.len();
        if len > MAX_NODES - STEP {
            return Err(Error::new(ErrorKind::Exhausted, "the sub-allocator is out of records")
                .with_count_limit("the number of blocks", MAX_NODES));
        }
        if self.table.capacity() - len < STEP {
            // Each growth copies the table, so a long one grows by more.
            self.table.reserve_exact(STEP + if len < 1 << 18 { len / 32 } else { len / 4 })?;
        }
        for index in len..len + STEP {
            self.table.push(Node::default())?;
            self.recycle(index as u32);
        }
        Ok(())
    }

    #[inline]
    pub(super) fn take(&mut self, node: Node) -> u32 {
        let index = self.unused;
        debug_assert_ne!(index, NIL, "records are reserved first");
        self.unused = core::mem::replace(&mut self[index], node).next;
        self.spare -= 1;
        index
    }

    #[inline]
    pub(super) fn recycle(&mut self, index: u32) {
        self[index].next = self.unused;
        self.unused = index;
        self.spare += 1;
    }

    #[inline]
    pub(super) fn len_of(&self, index: u32) -> usize {
        self[self[index].next].addr.wrapping_sub(self[index].addr)
    }

    pub(super) fn bytes(&self) -> usize {
        self.table.bytes()
    }

    #[cfg(any(fuzzing, all(test, not(loom))))]
    pub(super) fn in_use(&self) -> usize {
        self.table.len() - 1 - self.spare as usize
    }
}

impl Index<u32> for Nodes {
    type Output = Node;

    #[inline]
    fn index(&self, index: u32) -> &Node {
        &self.table[index as usize]
    }
}

impl IndexMut<u32> for Nodes {
    #[inline]
    fn index_mut(&mut self, index: u32) -> &mut Node {
        &mut self.table[index as usize]
    }
}
