//! A class's central stack of free blocks.
//!
//! Neighbouring blocks are kept as one run. Blocks that flow from one thread to another mostly come
//! back in order, so a whole batch then crosses between cores in one cache line.

use crate::pool::records::{Entry, Rec, Slab};
use crate::tables::TableVec;
use crate::{Error, SideTables};

/// `count` blocks of one slab, from `first` upwards.
#[derive(Clone, Copy)]
struct Run {
    first: core::ptr::NonNull<u8>,
    slab: Rec<Slab>,
    count: usize,
}

impl Run {
    #[inline(always)]
    fn of(Entry { ptr, slab }: Entry) -> Self {
        Self { first: ptr, slab, count: 1 }
    }

    #[inline(always)]
    fn entry(&self, index: usize, stride: usize) -> Entry {
        Entry {
            ptr: self.first.map_addr(|addr| addr.saturating_add(index * stride)),
            slab: self.slab,
        }
    }

    /// Takes `entry` in if it touches either end.
    #[inline(always)]
    fn absorb(&mut self, entry: Entry, stride: usize) -> bool {
        let offset = entry.ptr.addr().get().wrapping_sub(self.first.addr().get());
        let is_below = offset == stride.wrapping_neg();
        let touches = (is_below | (offset == self.count * stride)) & (entry.slab == self.slab);
        if touches {
            self.first = if is_below { entry.ptr } else { self.first };
            self.count += 1;
        }
        touches
    }
}

/// It holds no more blocks than it has room for runs, so a push never allocates.
pub(super) struct Stack {
    runs: TableVec<Run>,
    len: usize,
    stride: usize,
}

impl Stack {
    pub(super) fn new(tables: SideTables, stride: usize) -> Self {
        Self { runs: TableVec::new(tables), len: 0, stride }
    }

    /// For an empty stack.
    pub(super) fn reserve(&mut self, blocks: usize) -> Result<(), Error> {
        self.runs.reserve_exact(blocks)
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    pub(super) fn block_bytes(&self) -> usize {
        self.len * self.stride
    }

    pub(super) fn table_bytes(&self) -> usize {
        self.runs.bytes()
    }

    /// Says whether there was room.
    #[inline(always)]
    pub(super) fn push(&mut self, entry: Entry) -> bool {
        let is_pushed =
            self.len < self.runs.capacity() && self.runs.push_within_capacity(Run::of(entry));
        self.len += usize::from(is_pushed);
        is_pushed
    }

    /// Pushes as many of `entries` as there is room for, and returns how many.
    pub(super) fn extend(&mut self, entries: &[Entry]) -> usize {
        let entries = &entries[..entries.len().min(self.runs.capacity() - self.len)];
        let Some((&first, rest)) = entries.split_first() else { return 0 };
        let mut run = Run::of(first);
        for &entry in rest {
            if !run.absorb(entry, self.stride) {
                self.runs.push_within_capacity(core::mem::replace(&mut run, Run::of(entry)));
            }
        }
        self.runs.push_within_capacity(run);
        self.len += entries.len();
        entries.len()
    }

    #[inline(always)]
    pub(super) fn pop(&mut self) -> Option<Entry> {
        let run = self.runs.last_mut()?;
        let entry = run.entry(0, self.stride);
        if run.count == 1 {
            self.runs.pop();
        } else {
            (run.first, run.count) = (run.entry(1, self.stride).ptr, run.count - 1);
        }
        self.len -= 1;
        Some(entry)
    }

    /// Fills `slots` from the back, which a cache pops first, with at most [`len`](Self::len) blocks.
    pub(super) fn pop_into(&mut self, mut slots: &mut [core::mem::MaybeUninit<Entry>]) {
        self.len -= slots.len();
        while let (Some(run), 1..) = (self.runs.last_mut(), slots.len()) {
            let (count, taken) = (run.count.min(slots.len()), *run);
            let (rest, back) = slots.split_at_mut(slots.len() - count);
            for (index, slot) in back.iter_mut().rev().enumerate() {
                slot.write(taken.entry(index, self.stride));
            }
            if count == run.count {
                self.runs.pop();
            } else {
                (run.first, run.count) = (run.entry(count, self.stride).ptr, run.count - count);
            }
            slots = rest;
        }
    }
}
