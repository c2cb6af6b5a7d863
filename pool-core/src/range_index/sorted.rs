//! The ranges in order of their starts: a search whose cost does not depend on their sizes.
//!
//! It is a tree of two layers in one table. A reader takes no branch on what it reads, and one that
//! races the writer may get any record that was ever here. So its answer is only a guess.

use core::hint::select_unpredictable;

use super::table::{Key, KeyedSlots, KeyedTables, Record, Slot, Spare, Word};
use crate::SideTables;

/// The most ranges in a leaf.
const LEAF: usize = if cfg!(loom) { 4 } else { 64 };
/// The key of a place that is not in use. No range starts there.
const UNUSED: usize = usize::MAX;

/// The last item whose key is at most `addr`, or else the first. The keys are in order.
///
/// Each step picks a quarter, since three loads take no longer than one.
#[inline(always)]
fn last_at_most<T>(items: &[T; LEAF], addr: usize, key: impl Fn(&T) -> &Key) -> &T {
    #[inline(always)]
    fn quarter<T, const N: usize>(items: &[T], is_below: impl Fn(&T) -> bool) -> &[T; N] {
        let all = items.as_chunks::<N>().0;
        let pick =
            |at: usize, upper, lower| select_unpredictable(is_below(&all[at][0]), upper, lower);
        pick(2, pick(3, &all[3], &all[2]), pick(1, &all[1], &all[0]))
    }
    let is_below = |item: &T| key(item).get() <= addr;
    #[cfg(not(loom))]
    let items = quarter::<T, 4>(quarter::<T, 16>(items, is_below), is_below);
    &quarter::<T, 1>(items, is_below)[0]
}

/// A leaf's first key, and where the leaf is in the table.
type Branch = [Key; 2];
const FIRST: usize = 0;
const OFFSET: usize = 1;

/// A table's parts. The branches take up the front of its keys, and the leaves the rest.
///
/// The branches of the leaves in use come first, in order, and then those of the free leaves. A leaf
/// in use is not empty, and has its ranges at its front, in order.
#[derive(Clone, Copy)]
struct Tree<'a, R> {
    /// A power of two, and at least `LEAF`.
    branches: &'a [Branch],
    all: KeyedSlots<'a, R>,
}

#[derive(Clone, Copy)]
struct Leaf<'a, R> {
    keys: &'a [Key; LEAF],
    slots: &'a [Slot<R>; LEAF],
}

impl<'a, R: Record> Leaf<'a, R> {
    fn len(self) -> usize {
        self.keys.partition_point(|key| key.get() != UNUSED)
    }

    #[inline(always)]
    fn place_for(self, addr: usize) -> usize {
        self.keys.element_offset(last_at_most(self.keys, addr, |key| key)).unwrap_or(0)
    }

    fn get(self, at: usize) -> (usize, Word<'a, R>) {
        (self.keys[at].get(), self.slots[at].load())
    }

    fn set(self, at: usize, (key, word): (usize, Word<'_, R>)) {
        self.slots[at].store(word);
        self.keys[at].set(key);
    }

    fn clear(self, at: usize) {
        self.set(at, (UNUSED, Word::NONE));
    }
}

impl<'a, R: Record> Tree<'a, R> {
    #[inline(always)]
    fn of(all: KeyedSlots<'a, R>) -> Option<Self> {
        let branches = all.keys.as_chunks().0.get(..(all.keys.len() / LEAF).max(LEAF))?;
        Some(Self { branches, all })
    }

    fn most_leaves(self) -> usize {
        (self.all.keys.len() - 2 * self.branches.len()) / LEAF
    }

    fn leaves(self) -> usize {
        self.branches.partition_point(|branch| branch[FIRST].get() != UNUSED)
    }

    /// The branch to the last leaf that starts at or before `addr`, or else the first.
    #[inline(always)]
    fn branch(self, addr: usize) -> Option<&'a Branch> {
        let mut rest = self.branches;
        while rest.len() > LEAF {
            let (lower, upper) = rest.split_at(rest.len() / 2);
            rest =
                &select_unpredictable(upper[0][FIRST].get() <= addr, upper, lower)[..lower.len()];
        }
        let rest: &[Branch; LEAF] = rest.first_chunk()?;
        // A list of one leaf is common, and needs no search.
        if self.branches.get(1)?[FIRST].get() == UNUSED {
            return rest.first();
        }
        Some(last_at_most(rest, addr, |branch| &branch[FIRST]))
    }

    fn index_for(self, addr: usize) -> Option<usize> {
        self.branches.element_offset(self.branch(addr)?)
    }

    #[inline(always)]
    fn follow(self, branch: &Branch) -> Option<Leaf<'a, R>> {
        let offset = branch[OFFSET].get();
        let keys = self.all.keys.get(offset..)?.first_chunk()?;
        Some(Leaf { keys, slots: self.all.slots.get(offset..)?.first_chunk()? })
    }

    fn leaf(self, index: usize) -> Option<Leaf<'a, R>> {
        self.follow(self.branches.get(index)?)
    }

    fn clear(self) {
        self.all.keys.iter().for_each(|key| key.set(UNUSED));
        self.all.slots.iter().for_each(|slot| slot.store(Word::NONE));
        for (index, branch) in self.branches[..self.most_leaves()].iter().enumerate() {
            branch[OFFSET].set(2 * self.branches.len() + index * LEAF);
        }
    }

    /// Moves the leaf at `from` to `to` in the order, and gives it `first`.
    fn move_leaf(self, from: usize, to: usize, first: usize) {
        let set = |at: usize, values: [usize; 2]| {
            self.branches[at].iter().zip(values).for_each(|(key, value)| key.set(value));
        };
        let (offset, mut at) = (self.branches[from][OFFSET].get(), from);
        while at != to {
            let next = if to > at { at + 1 } else { at - 1 };
            set(at, self.branches[next].each_ref().map(Key::get));
            at = next;
        }
        set(to, [first, offset]);
    }

    /// It is `None` if a leaf must be split and none is free.
    fn insert(self, word: Word<'_, R>) -> Option<()> {
        let start = word.node()?.start();
        let mut index = self.index_for(start)?;
        let full = self.leaf(index)?;
        if full.len() == LEAF {
            let free = Some(self.leaves()).filter(|&free| free < self.most_leaves())?;
            let (upper, middle) = (self.leaf(free)?, full.keys[LEAF / 2].get());
            (LEAF / 2..LEAF).for_each(|at| upper.set(at - LEAF / 2, full.get(at)));
            self.move_leaf(free, index + 1, middle);
            (LEAF / 2..LEAF).for_each(|at| full.clear(at));
            index += usize::from(middle <= start);
        }
        let leaf = self.leaf(index)?;
        let place = leaf.keys.partition_point(|key| key.get() <= start);
        (place..leaf.len()).rev().for_each(|at| leaf.set(at + 1, leaf.get(at)));
        leaf.set(place, (start, word));
        self.branches[index][FIRST].set(leaf.keys[0].get());
        Some(())
    }

    fn remove(self, word: Word<'_, R>) -> Option<()> {
        let start = word.node()?.start();
        // Ranges that start alike may fill several leaves.
        let (index, leaf, place) = (0..=self.index_for(start)?)
            .rev()
            .map_while(|index| Some((index, self.leaf(index)?)))
            .find_map(|(index, leaf)| {
                let mut places = (0..=leaf.place_for(start)).rev();
                Some((index, leaf, places.find(|&at| leaf.slots[at].load().is(word))?))
            })?;
        let last = leaf.len() - 1;
        (place..last).for_each(|at| leaf.set(at, leaf.get(at + 1)));
        leaf.clear(last);
        let to = if last == 0 { self.leaves() - 1 } else { index };
        self.move_leaf(index, to, leaf.keys[0].get());
        Some(())
    }
}

/// The sorted list of one index. It is empty until it is given a table.
pub(super) struct Sorted<R>(KeyedTables<R>);

impl<R: Record> Sorted<R> {
    pub(super) fn new(tables: SideTables) -> Self {
        Self(KeyedTables::new(tables))
    }

    #[inline(always)]
    fn tree(&self) -> Option<Tree<'_, R>> {
        self.0.slots().and_then(Tree::of)
    }

    /// The capacity of a [`Spare`] that is sure to take `ranges`, in leaves that are half full.
    pub(super) fn capacity_for(ranges: usize) -> usize {
        (ranges / 7 + 1).saturating_mul(if cfg!(loom) { 64 } else { 32 }).saturating_add(6 * LEAF)
    }

    pub(super) fn capacity(&self) -> usize {
        self.0.slots().map_or(0, |all| 2 * all.keys.len())
    }

    pub(super) fn bytes(&self) -> usize {
        self.0.bytes()
    }

    /// The record that starts last at or before `addr`, or some other. It is not read.
    #[inline(never)]
    pub(super) fn guess(&self, addr: usize) -> Option<R> {
        let tree = self.tree()?;
        let leaf = tree.follow(tree.branch(addr)?)?;
        leaf.slots[leaf.place_for(addr)].load().record()
    }

    /// Moves into `spare`, with the records of `all`.
    pub(super) fn grow<'a>(&self, spare: Spare, all: impl Iterator<Item = Word<'a, R>>)
    where
        R: 'a,
    {
        self.0.replace(spare, |new| _ = Tree::of(new).map(|tree| fill(tree, all)));
    }

    /// Adds a record, if there is a table. `all` gives every record, this one too. Leaves are never
    /// merged, so they are filled anew when none is free.
    #[inline]
    pub(super) fn insert<'a, I>(&self, word: Word<'_, R>, all: impl FnOnce() -> I)
    where
        I: Iterator<Item = Word<'a, R>>,
        R: 'a,
    {
        if let Some(tree) = self.tree().filter(|tree| tree.insert(word).is_none()) {
            fill(tree, all());
        }
    }

    #[inline]
    pub(super) fn remove(&self, word: Word<'_, R>) {
        self.tree().and_then(|tree| tree.remove(word));
    }

    /// Panics if an invariant is broken, and returns the number of ranges if there is a table.
    #[cfg(any(test, fuzzing, loom, all(feature = "testing", debug_assertions)))]
    pub(super) fn check(&self) -> Option<usize> {
        let (tree, mut ranges, mut previous) = (self.tree()?, 0, 0);
        for index in 0..tree.most_leaves() {
            let leaf = tree.leaf(index)?;
            assert_eq!(tree.branches[index][FIRST].get(), leaf.keys[0].get());
            for (key, word) in (0..LEAF).map(|at| leaf.get(at)) {
                assert_eq!(word.node().map_or(UNUSED, super::node::Node::start), key);
                if key != UNUSED {
                    assert!(previous <= key && index < tree.leaves());
                    (ranges, previous) = (ranges + 1, key);
                }
            }
        }
        Some(ranges)
    }
}

#[cold]
fn fill<'a, R: Record + 'a>(tree: Tree<'_, R>, all: impl Iterator<Item = Word<'a, R>>) {
    tree.clear();
    all.for_each(|word| _ = tree.insert(word));
}
