//! One thread's stacks of free blocks, which are the whole of the hot path.
#![allow(unsafe_code)]

use core::cell::{Cell, OnceCell};
use core::mem::MaybeUninit;

use super::classes::{CLASSES, class_of, size_of_class};
use super::counts::{Counts, Tally};
use super::slots::{FullSlots, MAX_PER_BIN, ReserveSlots, Slot, next_bin, slots_for};
use super::stack::Stack;
use crate::pool::records::{Block, Entry, HEAP, Link, Linked, Links, PoolId, RESERVED, Rec};
use crate::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use crate::sync::atomic::{AtomicPtr, AtomicUsize};
use crate::tables::{TableBox, TableVec};
use crate::{Error, SideTables};

/// The most blocks in a bin of a compact cache, whose bins share a few pages instead of taking one each.
const COMPACT_PER_BIN: usize = 4;

/// Cache tags that no pool has, and that differ from a fenced record's 0.
#[derive(Clone, Copy)]
pub(in crate::pool) enum Closed {
    /// The pool is checkpointed or terminated.
    Paused = 1,
    /// The pool's last handle is gone.
    Orphaned = 2,
    /// A thread is short of memory, or has been since the owner last came to the lock.
    Wanted = 3,
}

impl Closed {
    pub(super) fn is(tag: usize) -> bool {
        tag <= Self::Wanted as usize
    }
}

/// Who uses a cache, which tells whose a thread may empty.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::pool) enum Owner {
    /// A `ThreadCache`, or no one yet.
    Handle,
    /// The thread with this [id](crate::thread::id), or the only thread of a pool.
    Thread(usize),
}

/// The free blocks of one class. Only the cache's thread writes here, with plain stores; the
/// top is atomic so that others can count the blocks, and take them.
#[repr(C, align(16))]
struct Bin {
    /// Past the last block.
    top: AtomicPtr<Slot>,
    /// Past the last slot.
    end: Cell<*mut Slot>,
}

/// Invariant: `stolen` is all zero while the cache is open.
#[repr(C, align(64))]
pub(in crate::pool) struct LocalBins {
    /// Classes with no blocks to cache have no capacity, which sends them to the slow path.
    bins: [Bin; HEAP + 1],
    capacities: [Cell<u16>; HEAP + 1],
    /// The pool's tag, or a [`Closed`].
    tag: AtomicUsize,
    counts: Counts,
    pub(in crate::pool) pool: PoolId,
    pub(super) owner: Cell<Owner>,
    /// The next in a chain of the thread's table. Only that thread uses this.
    #[cfg_attr(not(feature = "std"), allow(dead_code))]
    pub(in crate::pool) sibling: Link<LocalBins>,
    #[cfg(all(feature = "std", any(test, not(loom))))]
    #[cfg_attr(loom, allow(dead_code))]
    pub(in crate::pool) hints: super::hints::Hints,
    links: Links<LocalBins>,
    /// How many blocks at the bottom of each bin another thread has taken.
    stolen: [Cell<u16>; HEAP + 1],
    /// It has been empty ever since it was closed.
    is_empty: Cell<bool>,
    /// How many size classes have slots, and past the last reserve's class that has.
    classes: usize,
    reserves_end: Cell<usize>,
    reserve_slots: Cell<Option<TableBox<ReserveSlots>>>,
    budget: usize,
    slots: TableVec<MaybeUninit<Slot>>,
    /// The slots that have replaced those of a compact cache's size classes.
    full_slots: OnceCell<FullSlots>,
    began_compact: bool,
}

impl Linked for LocalBins {
    fn links(&self) -> &Links<Self> {
        &self.links
    }
}

impl LocalBins {
    /// How many blocks of `class` a bin holds, where a bin may hold `budget` bytes.
    pub(in crate::pool) fn bin_capacity(class: usize, budget: usize) -> usize {
        if class < CLASSES { (budget / size_of_class(class)).min(MAX_PER_BIN) } else { 0 }
    }

    /// Whether a cache with this budget may ever hold a block of `class`.
    #[inline]
    #[cfg(all(feature = "std", not(loom)))]
    pub(in crate::pool) fn may_hold(class: usize, budget: usize) -> bool {
        if class < CLASSES {
            size_of_class(class) <= budget
        } else {
            class < RESERVED && budget > 0
        }
    }

    /// A budget for each bin that keeps a whole cache within `bytes`.
    pub(in crate::pool) fn bin_budget(bytes: usize) -> usize {
        let total = |budget| {
            (0..CLASSES)
                .map(|class| Self::bin_capacity(class, budget) * size_of_class(class))
                .fold(0, usize::saturating_add)
        };
        let budgets = core::iter::successors(Some(bytes / 16), |budget| Some(budget / 2));
        budgets.take(usize::BITS as usize).find(|&budget| total(budget) <= bytes).unwrap_or(0)
    }

    /// An empty, closed cache, where a bin may hold `budget` bytes.
    pub(in crate::pool) fn new(
        pool: PoolId,
        tables: SideTables,
        budget: usize,
        is_compact: bool,
    ) -> Result<Rec<Self>, Error> {
        let most = if is_compact { COMPACT_PER_BIN } else { MAX_PER_BIN };
        let capacities: [u16; HEAP + 1] =
            core::array::from_fn(|class| Self::bin_capacity(class, budget).min(most) as u16);
        let mut slots = slots_for(tables, capacities.into_iter().map(usize::from))?;
        let mut guard = slots.storage().cast::<Slot>().as_ptr();
        let bins = capacities.map(|capacity| {
            // SAFETY: the slots are for these capacities, which fall as the classes grow.
            let (top, end) = unsafe { next_bin(&mut guard, capacity.into()) };
            Bin { top: AtomicPtr::new(top), end: Cell::new(end) }
        });
        Rec::new(tables, |_| Self {
            bins,
            capacities: capacities.map(Cell::new),
            stolen: [const { Cell::new(0) }; _],
            is_empty: Cell::new(true),
            classes: capacities.iter().take_while(|&&capacity| capacity > 0).count(),
            tag: AtomicUsize::new(Closed::Paused as usize),
            counts: Counts::default(),
            pool,
            owner: Cell::new(Owner::Handle),
            sibling: Cell::new(None),
            #[cfg(all(feature = "std", any(test, not(loom))))]
            hints: super::hints::Hints::new(),
            links: Links::default(),
            reserves_end: Cell::new(CLASSES),
            reserve_slots: Cell::new(None),
            budget,
            slots,
            full_slots: OnceCell::new(),
            began_compact: is_compact,
        })
    }

    fn is_compact(&self) -> bool {
        self.began_compact && self.full_slots.get().is_none()
    }

    /// For its owner: slots for [`enlarge`](Self::enlarge), if it is compact and much used.
    pub(in crate::pool) fn wanted_slots(&self) -> Option<FullSlots> {
        let capacities = self.size_classes().map(|class| Self::bin_capacity(class, self.budget));
        let is_wanted = self.is_compact() && self.counts().allocations >= 1024;
        is_wanted.then(|| slots_for(self.slots.tables(), capacities).ok().map(FullSlots))?
    }

    /// Moves its empty size classes to `slots`, or hands those back if it has some already. For its
    /// owner, under the pool's lock.
    pub(in crate::pool) fn enlarge(&self, mut slots: FullSlots) -> Result<(), FullSlots> {
        let mut guard = slots.0.storage().cast::<Slot>().as_ptr();
        self.full_slots.set(slots)?;
        for class in self.size_classes() {
            assert!(self.len(class) == 0);
            // SAFETY: `wanted_slots` made them for these capacities, of which none is 0.
            let (top, end) = unsafe { next_bin(&mut guard, self.slots_of(class)) };
            self.bins[class].top.store(top, Relaxed);
            self.bins[class].end.set(end);
            self.capacities[class].set(self.slots_of(class) as u16);
        }
        Ok(())
    }

    /// If the pool `is_shared`, it gives nothing while another thread may be taking the block.
    #[inline(always)]
    pub(in crate::pool) fn pop(&self, size: usize, align: usize, is_shared: bool) -> Option<Block> {
        let class = class_of(size, align);
        Some(Block::in_slab(self.pop_entry(class, size, is_shared)?, class, size, align))
    }

    #[inline(always)]
    pub(in crate::pool) fn pop_entry(
        &self,
        class: usize,
        size: usize,
        is_shared: bool,
    ) -> Option<Entry> {
        let top = self.bins[class & HEAP].top.load(Relaxed);
        // SAFETY: below the top lies a block, or the guard.
        let entry = unsafe { top.sub(1).read() }?;
        self.lower(class, (top, 1), size, is_shared).then_some(entry)
    }

    /// Takes `count` blocks at once, or none.
    #[inline(always)]
    pub(in crate::pool) fn pop_entries(
        &self,
        class: usize,
        count: usize,
        size: usize,
        is_shared: bool,
    ) -> Option<&[Entry]> {
        let (top, len) = (self.bins[class & HEAP].top.load(Relaxed), self.len(class));
        (count <= len && self.lower(class, (top, count), size, is_shared))
            .then(|| self.entries(class, len - count, len))
    }

    /// Lowers a top by `count` blocks that are there, and says whether they are the owner's to give.
    #[inline(always)]
    fn lower(
        &self,
        class: usize,
        (top, count): (*mut Slot, usize),
        size: usize,
        is_shared: bool,
    ) -> bool {
        let bin = &self.bins[class & HEAP];
        bin.top.store(top.wrapping_sub(count), Relaxed);
        if is_shared && self.has_closed() {
            bin.top.store(top, Release);
            return false;
        }
        self.counts.allocated(count, size);
        true
    }

    /// Takes `block` if it is this pool's, has no fence, and has room. If not, it hands it back.
    /// `tag` is its record's cache tag.
    #[inline(always)]
    pub(in crate::pool) fn push(&self, block: Block, tag: usize) -> Result<(), Block> {
        let bin = &self.bins[block.class()];
        let top = bin.top.load(Relaxed);
        if top == bin.end.get() || tag != self.tag() {
            return Err(block);
        }
        // SAFETY: the slot is the bin's, and the bin of `HEAP` has none.
        unsafe { top.write(Some(block.entry_unchecked())) };
        self.counts.freed(block.size());
        // Release, and last: once another thread counts this block as free, it may end the pool.
        bin.top.store(top.wrapping_add(1), Release);
        Ok(())
    }

    /// Called after a top has moved. If it is `false`, whoever closes the cache will see that top.
    #[inline(always)]
    pub(in crate::pool) fn has_closed(&self) -> bool {
        crate::barrier::light();
        let has_closed = !self.is_open();
        if has_closed {
            core::hint::cold_path();
        }
        has_closed
    }

    #[inline(always)]
    pub(in crate::pool) fn tag(&self) -> usize {
        self.tag.load(Relaxed)
    }

    pub(super) fn close(&self, tag: usize) {
        self.tag.store(tag, Relaxed);
    }

    /// Its owner has emptied it, so it may open.
    pub(super) fn set_emptied(&self, tag: usize) {
        self.is_empty.set(Closed::is(tag));
        self.tag.store(tag, Relaxed);
    }

    pub(in crate::pool) fn may_have_blocks(&self) -> bool {
        !self.is_empty.get()
    }

    #[inline]
    pub(in crate::pool) fn is_open(&self) -> bool {
        !Closed::is(self.tag())
    }

    pub(in crate::pool) fn owner(&self) -> Owner {
        self.owner.get()
    }

    /// The classes that it has slots for.
    pub(super) fn classes(&self) -> impl Iterator<Item = usize> + use<> {
        self.size_classes().chain(self.reserve_classes())
    }

    pub(super) fn size_classes(&self) -> core::ops::Range<usize> {
        0..self.classes
    }

    pub(super) fn reserve_classes(&self) -> core::ops::Range<usize> {
        CLASSES..self.reserves_end.get()
    }

    /// How many slots the bin of `class` has.
    pub(super) fn slots_of(&self, class: usize) -> usize {
        match class {
            ..CLASSES if self.is_compact() => {
                Self::bin_capacity(class, self.budget).min(COMPACT_PER_BIN)
            }
            ..CLASSES => Self::bin_capacity(class, self.budget),
            _ if self.bottom(class) == self.bottom(HEAP) => 0,
            _ => MAX_PER_BIN,
        }
    }

    /// Gives the bin of a reserve its slots. For its owner, under the pool's lock.
    pub(super) fn add_slots(&self, class: usize, slots: TableBox<ReserveSlots>) {
        assert!((CLASSES..RESERVED).contains(&class) && self.slots_of(class) == 0);
        let bottom = slots.slots.get().cast::<Slot>().wrapping_add(1);
        slots.next.set(self.reserve_slots.take());
        self.reserve_slots.set(Some(slots));
        self.bins[class].top.store(bottom, Relaxed);
        self.bins[class].end.set(bottom);
        self.reserves_end.set(self.reserves_end.get().max(class + 1));
    }

    #[inline]
    pub(in crate::pool) fn capacity(&self, class: usize) -> usize {
        self.capacities[class & HEAP].get().into()
    }

    /// Lets an empty bin use `capacity` of its slots, and returns how many it could use before.
    pub(super) fn set_capacity(&self, class: usize, capacity: usize) -> usize {
        assert!(self.len(class) == 0 && capacity <= self.slots_of(class));
        self.bins[class].end.set(self.bottom(class).wrapping_add(capacity));
        self.capacities[class].replace(capacity as u16).into()
    }

    #[inline]
    fn bottom(&self, class: usize) -> *mut Slot {
        self.bins[class & HEAP].end.get().wrapping_sub(self.capacity(class))
    }

    /// The slots in use, stolen ones included.
    #[inline]
    pub(super) fn len(&self, class: usize) -> usize {
        let top = self.bins[class & HEAP].top.load(Acquire);
        (top.addr() - self.bottom(class).addr()) / size_of::<Slot>()
    }

    /// Moves up to `most` blocks from the stack of `class`, and returns how many. Under the lock.
    #[inline]
    pub(super) fn refill(&self, class: usize, stack: &mut Stack, most: usize) -> usize {
        let count = most.min(stack.len()).min(self.capacity(class) - self.len(class));
        let top = self.bins[class & HEAP].top.load(Relaxed);
        // SAFETY: the slots are the bin's, and `Some(entry)` is laid out as the entry is.
        stack.pop_into(unsafe { core::slice::from_raw_parts_mut(top.cast(), count) });
        self.bins[class & HEAP].top.store(top.wrapping_add(count), Relaxed);
        count
    }

    /// Adds a free block of `class`, which there is room for. Under the pool's lock.
    #[inline]
    pub(in crate::pool) fn add(&self, class: usize, entry: Entry) {
        let bin = &self.bins[class & HEAP];
        let top = bin.top.load(Relaxed);
        assert!(top != bin.end.get());
        // SAFETY: the slot is the bin's.
        unsafe { top.write(Some(entry)) };
        bin.top.store(top.wrapping_add(1), Relaxed);
    }

    /// Hands `sink` all of a bin's entries but the first `keep`, and those that were stolen. For its
    /// owner, under the pool's lock.
    pub(super) fn drain<T>(
        &self,
        class: usize,
        keep: usize,
        sink: impl FnOnce(&[Entry]) -> T,
    ) -> T {
        let (len, stolen) = (self.len(class), usize::from(self.stolen[class].take()));
        let keep = if stolen > 0 { 0 } else { keep.min(len) };
        self.bins[class].top.store(self.bottom(class).wrapping_add(keep), Relaxed);
        sink(self.entries(class, keep + stolen, len))
    }

    /// Hands `sink` the entries of a bin that are not stolen yet. For any thread, under the pool's
    /// lock, once the cache has been closed and a heavy barrier made.
    pub(super) fn steal<T>(&self, class: usize, sink: impl FnOnce(&[Entry]) -> T) -> T {
        let stolen = usize::from(self.stolen[class].get());
        // The owner may be in the middle of a pop, which it will undo.
        let len = self.len(class).max(stolen);
        self.stolen[class].set(len as u16);
        sink(self.entries(class, stolen, len))
    }

    fn entries(&self, class: usize, from: usize, to: usize) -> &[Entry] {
        // SAFETY: the slots below a top hold blocks. Only a push writes there outside the lock, above
        // any top that a taker has seen, and `Some(entry)` is laid out as the entry is.
        unsafe { core::slice::from_raw_parts(self.bottom(class).add(from).cast(), to - from) }
    }

    pub(in crate::pool) fn counts(&self) -> Tally {
        self.counts.tally()
    }

    /// The blocks of `class` that it holds, and that are not stolen.
    pub(super) fn blocks_of(&self, class: usize) -> usize {
        self.len(class).saturating_sub(self.stolen[class].get().into())
    }

    /// The bytes that it takes from the side tables.
    pub(in crate::pool) fn bytes(&self) -> usize {
        let reserves = self.reserve_classes().filter(|&class| self.slots_of(class) > 0);
        let full = self.full_slots.get().map_or(0, |slots| slots.0.bytes());
        size_of::<Self>() + self.slots.bytes() + full + reserves.count() * size_of::<ReserveSlots>()
    }
}
