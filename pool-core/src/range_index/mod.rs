//! The range index: from any address to the records whose ranges hold it, with no lock for readers.
//!
//! A range belongs to the level whose granule is the smallest power of two that is at least its
//! length, so it touches one or two granules. Each is an entry in one open-addressed hash table.
//! A look-up probes once per level in use, however many ranges there are and however sparse.
//! Where the ranges are of several levels, a sorted list is searched first.
//!
//! Nothing is reclaimed under a reader, so readers announce nothing. Entries never move, outgrown
//! tables stay until the index is dropped, and the owner recycles its records without freeing them.
//! So a reader may meet a record that has been removed or reused: it must secure the record in the
//! owner's own way, and then check [`Node::holds`] again.

#[cfg(all(test, loom))]
mod loom_tests;
#[cfg(any(fuzzing, all(test, not(loom))))]
pub(crate) mod model;
mod node;
mod sorted;
mod table;

use core::hint::select_unpredictable;

pub(crate) use node::Node;
use sorted::Sorted;
pub(crate) use table::Record;
use table::{Slots, Spare, Tables, Word};

use crate::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use crate::sync::atomic::{AtomicUsize, fence};
use crate::{Error, SideTables};

/// The most slots that [`RangeIndex::guess`] looks at.
const GUESSES: usize = 16;
/// From this many levels on, searching the sorted list costs less than probing them all.
const MIXED_LEVELS: u32 = 3;
/// The most granules or slots that [`RangeIndex::may_touch`] looks at before it gives up.
const TOUCH_EFFORT: usize = 2048;

/// The positions of the bits that are set, lowest first.
#[inline]
fn bits(mut word: usize) -> impl Iterator<Item = u32> {
    core::iter::from_fn(move || {
        let lowest = (word != 0).then(|| word.trailing_zeros());
        word &= word.wrapping_sub(1);
        lowest
    })
}

/// The readers' side. `R` points to a record. Ranges may overlap.
pub(crate) struct RangeIndex<R> {
    tables: Tables<R>,
    /// One bit for each level in use.
    levels: AtomicUsize,
    /// The level of most of the ranges, which a look-up tries first, or else `usize::BITS`.
    usual: AtomicUsize,
    /// Goes up by two with each insertion, and is odd during [`RangeIndex::replacing`].
    insertions: AtomicUsize,
    /// Stands in for the node of an empty slot.
    empty: Node,
    sorted: Sorted<R>,
}

/// The writer's side of one index, which the owner keeps under its lock.
///
/// `entries` is the number of full slots, and at most 5/8 of all. `per_level` adds up to `ranges`.
pub(crate) struct IndexWriter {
    ranges: usize,
    entries: usize,
    per_level: [u32; usize::BITS as usize],
    /// Whether an insertion has ever left the ranges so mixed that it keeps a sorted list.
    is_mixed: bool,
}

/// A table that an index needs.
#[derive(Clone, Copy)]
pub(crate) struct Need {
    capacity: usize,
    is_for_sorted: bool,
}

/// Such a table, which is in no index yet, so that it can be allocated with no lock held.
pub(crate) struct Supply(Spare, Need);

impl Need {
    pub(crate) fn allocate(self, tables: SideTables) -> Result<Supply, Error> {
        Ok(Supply(Spare::new(tables, self.capacity)?, self))
    }
}

impl<R: Record> RangeIndex<R> {
    pub(crate) fn new(tables: SideTables) -> (Self, IndexWriter) {
        let [levels, usual, insertions] = [0; 3].map(AtomicUsize::new);
        let (tables, sorted) = (Tables::new(tables), Sorted::new(tables));
        let index = Self { tables, levels, usual, insertions, empty: Node::new(), sorted };
        (index, IndexWriter { ranges: 0, entries: 0, per_level: [0; _], is_mixed: false })
    }

    /// Offers `accept` the records that hold `addr`, until it takes one. It finds every range that
    /// was in the index throughout the call, and never waits. A record may be offered more than once.
    #[inline(always)]
    pub(crate) fn find<T>(&self, addr: usize, mut accept: impl FnMut(R) -> Option<T>) -> Option<T> {
        let likely = self.guess(addr).filter(|&record| holds(Word::of(record), addr));
        likely.and_then(&mut accept).or_else(|| self.search(addr, accept))
    }

    /// Walks the chains of all levels in step, and without a branch on what it finds there: which
    /// level holds an address cannot be predicted, and a wrong guess costs more than a probe.
    #[inline(never)]
    fn search<T>(&self, addr: usize, mut accept: impl FnMut(R) -> Option<T>) -> Option<T> {
        let (slots, mut open) = (self.tables.slots()?, self.levels.load(Relaxed));
        let mut step = 0;
        while open != 0 && step < slots.all().len() {
            let look = |level: u32| slots.at(slots.home(level, addr >> level).0 + step).load();
            let (mut rest, mut holding) = (open, 0);
            while rest != 0 {
                let (word, bit) = (look(rest.trailing_zeros()), rest & rest.wrapping_neg());
                holding |= select_unpredictable(word.node_or(&self.empty).holds(addr), bit, 0);
                open ^= select_unpredictable(word.is_last(), bit, 0);
                rest ^= bit;
            }
            for level in bits(holding) {
                let word = look(level);
                if holds(word, addr)
                    && let Some(found) = word.record().and_then(&mut accept)
                {
                    return Some(found);
                }
            }
            step += 1;
        }
        None
    }

    /// The record most likely to hold `addr`, which the caller must check. Where there is no choice
    /// the record is not read, so that the caller's next steps need not wait for memory.
    #[inline(always)]
    pub(crate) fn guess(&self, addr: usize) -> Option<R> {
        let (slots, level) = (self.tables.slots()?, self.usual.load(Relaxed) as u32);
        let Some(granule) = addr.checked_shr(level) else {
            core::hint::cold_path();
            return self.sorted.guess(addr);
        };
        let (home, mut slot) = slots.home(level, granule);
        for step in 1..GUESSES + 1 {
            let word = slot.load();
            if word.is_last() {
                return word.record();
            }
            core::hint::cold_path();
            if holds(word, addr) {
                return word.record();
            }
            slot = slots.at(home + step);
        }
        None
    }

    /// Whether a range that `counts` may overlap `start..end`, which is not empty. It never waits,
    /// and says no only if it is sure, even while the writer puts one range in the place of another.
    pub(crate) fn may_touch(&self, start: usize, end: usize, counts: impl Fn(R) -> bool) -> bool {
        let insertions = self.insertions.load(Acquire);
        let touches = |slots| may_touch(slots, self.levels.load(Relaxed), start..end, &counts);
        if self.tables.slots().is_some_and(touches) {
            return true;
        }
        // Pairs with `insert`: whoever missed a range that was replaced sees the count move.
        fence(Acquire);
        self.insertions.load(Relaxed) != insertions || !insertions.is_multiple_of(2)
    }

    /// Runs a writer that may remove ranges before it inserts the one that takes their place.
    pub(crate) fn replacing<T>(&self, write: impl FnOnce() -> T) -> T {
        self.count(1);
        let result = write();
        self.count(1);
        result
    }

    fn count(&self, by: usize) {
        self.insertions.store(self.insertions.load(Relaxed).wrapping_add(by), Release);
        fence(Release);
    }

    fn capacity(&self) -> usize {
        self.tables.slots().map_or(0, |slots| slots.all().len())
    }

    /// The next table that it needs before `ranges` more insertions. A removal never adds to that.
    #[inline]
    pub(crate) fn shortfall(&self, writer: &IndexWriter, ranges: usize) -> Option<Need> {
        let needed = ranges.saturating_mul(2).saturating_add(writer.entries);
        if needed > self.capacity() / 8 * 5 {
            let capacity = (needed / 5 + 1).saturating_mul(8);
            return Some(Need { capacity, is_for_sorted: false });
        }
        let capacity =
            writer.is_mixed.then(|| Sorted::<R>::capacity_for(writer.ranges + ranges))?;
        (capacity > self.sorted.capacity()).then_some(Need { capacity, is_for_sorted: true })
    }

    /// Every record, once.
    fn records(&self) -> impl Iterator<Item = Word<'_, R>> {
        self.tables.slots().into_iter().flat_map(|slots| {
            let is_first = move |slot: &&table::Slot<R>| {
                let word = slot.load();
                word.node().is_some_and(|node| {
                    let mut chain = slots.probe(node.level(), *node.granules().start());
                    chain.find(|it| it.load().is(word)).is_some_and(|it| core::ptr::eq(it, *slot))
                })
            };
            slots.all().iter().filter(is_first).filter_map(|it| it.load().record().map(Word::of))
        })
    }

    /// Moves into a new table, or returns it if the index has meanwhile grown as large. Never allocates.
    #[cold]
    pub(crate) fn grow(&self, writer: &mut IndexWriter, supply: Supply) -> Option<Supply> {
        let Supply(spare, need) = supply;
        let capacity = if need.is_for_sorted { self.sorted.capacity() } else { self.capacity() };
        if spare.capacity() <= capacity {
            return Some(Supply(spare, need));
        }
        if need.is_for_sorted {
            self.sorted.grow(spare, self.records());
            self.choose_usual_level(writer);
            return None;
        }
        self.tables.replace(spare, |new| {
            for word in self.tables.slots().iter().flat_map(|old| old.all()).map(|slot| slot.load())
            {
                // A record of two granules is met twice.
                if !contains(new, word) {
                    enter(new, word);
                }
            }
        });
        None
    }

    /// Makes sure that the next `ranges` insertions neither allocate nor fail.
    pub(crate) fn reserve(&self, writer: &mut IndexWriter, ranges: usize) -> Result<(), Error> {
        while let Some(need) = self.shortfall(writer, ranges) {
            self.grow(writer, need.allocate(self.tables.allocator())?);
        }
        Ok(())
    }

    /// Adds a record that is in no index. It allocates unless room was reserved.
    pub(crate) fn insert(&self, writer: &mut IndexWriter, record: R) -> Result<(), Error> {
        // An insertion since room was reserved may have called for a sorted list, which can wait.
        if self
            .shortfall(writer, 1)
            .is_some_and(|it| !it.is_for_sorted || self.sorted.capacity() > 0)
        {
            self.reserve(writer, 1)?;
        }
        self.insert_reserved(writer, record);
        Ok(())
    }

    /// The same where there is no shortfall. Never allocates.
    pub(crate) fn insert_reserved(&self, writer: &mut IndexWriter, record: R) {
        let word = Word::of(record);
        let Some((slots, node)) = self.tables.slots().zip(word.node()) else { return };
        enter(slots, word);
        let level = node.level() as usize;
        writer.entries += node.granules().count();
        writer.per_level[level] += 1;
        if writer.per_level[level] == 1 {
            self.levels.store(self.levels.load(Relaxed) | 1 << level, Relaxed);
        }
        writer.ranges += 1;
        self.sorted.insert(word, || self.records());
        self.choose_usual_level(writer);
        if writer.per_level[level] as usize != writer.ranges && !writer.is_mixed {
            writer.is_mixed = self.levels.load(Relaxed).count_ones() >= MIXED_LEVELS
                && self.level_with(writer, 7).is_none();
        }
        self.count(2);
    }

    /// Takes out a record that is in the index. Never allocates.
    pub(crate) fn remove(&self, writer: &mut IndexWriter, record: R) {
        let word = Word::of(record);
        let Some((slots, node)) = self.tables.slots().zip(word.node()) else { return };
        // If the two chains cross, each may take the other's entry: the counts still add up.
        for granule in node.granules() {
            let was_there =
                slots.probe(node.level(), granule).any(|slot| slot.clear_or_unpass(word));
            debug_assert!(was_there);
        }
        let level = node.level() as usize;
        writer.entries -= node.granules().count();
        writer.per_level[level] -= 1;
        if writer.per_level[level] == 0 {
            self.levels.store(self.levels.load(Relaxed) & !(1 << level), Relaxed);
        }
        writer.ranges -= 1;
        self.sorted.remove(word);
        self.choose_usual_level(writer);
    }

    /// The level that has more than this many eighths of the ranges.
    fn level_with(&self, writer: &IndexWriter, eighths: usize) -> Option<u32> {
        let has =
            |&level: &u32| writer.per_level[level as usize] as usize > writer.ranges * eighths / 8;
        bits(self.levels.load(Relaxed)).find(has)
    }

    fn choose_usual_level(&self, writer: &IndexWriter) {
        let eighths = if self.sorted.capacity() > 0 { 7 } else { 4 };
        let usual = self.level_with(writer, eighths).unwrap_or(usize::BITS) as usize;
        if usual != self.usual.load(Relaxed) {
            self.usual.store(usual, Relaxed);
        }
    }

    /// The bytes that it takes from the side tables.
    pub(crate) fn bytes(&self) -> usize {
        self.tables.bytes() + self.sorted.bytes()
    }

    /// Panics if an invariant is broken, and returns the number of ranges.
    #[cfg(any(test, fuzzing, loom, all(feature = "testing", debug_assertions)))]
    pub(crate) fn check(&self, writer: &IndexWriter) -> usize {
        let mut entries = 0;
        if let Some(slots) = self.tables.slots() {
            for word in slots.all().iter().map(|slot| slot.load()) {
                assert!(contains(slots, word), "an entry is beyond the end of its chain");
                entries += usize::from(word.node().is_some());
            }
        }
        assert!(entries == writer.entries && entries <= self.capacity() / 8 * 5);
        let in_use = (0..).zip(writer.per_level).map(|(level, n)| usize::from(n > 0) << level);
        assert_eq!(self.levels.load(Relaxed), in_use.sum());
        assert_eq!(writer.per_level.iter().sum::<u32>() as usize, writer.ranges);
        assert!(self.sorted.check().is_none_or(|sorted| sorted == writer.ranges));
        writer.ranges
    }
}

#[inline]
fn holds<R: Record>(word: Word<'_, R>, addr: usize) -> bool {
    word.node().is_some_and(|node| node.holds(addr))
}

/// Whether `test` accepts a slot in the chain of a granule.
fn any_in_chain<R: Record>(
    slots: Slots<'_, R>,
    level: u32,
    granule: usize,
    test: impl Fn(Word<'_, R>) -> bool,
) -> bool {
    for word in slots.probe(level, granule).map(|slot| slot.load()) {
        if test(word) {
            return true;
        }
        if word.is_last() {
            break;
        }
    }
    false
}

/// Whether the record of `word`, if it has one, is in the chain of its first granule.
fn contains<R: Record>(slots: Slots<'_, R>, word: Word<'_, R>) -> bool {
    word.node().is_none_or(|node| {
        any_in_chain(slots, node.level(), *node.granules().start(), |other| other.is(word))
    })
}

fn enter<R: Record>(slots: Slots<'_, R>, word: Word<'_, R>) {
    let Some(node) = word.node() else { return };
    for granule in node.granules() {
        let had_room = slots.probe(node.level(), granule).any(|slot| slot.fill_or_pass(word));
        debug_assert!(had_room);
    }
}

fn may_touch<R: Record>(
    slots: Slots<'_, R>,
    levels: usize,
    core::ops::Range { start, end }: core::ops::Range<usize>,
    counts: impl Fn(R) -> bool,
) -> bool {
    let touches = |word: Word<'_, R>| {
        let overlaps = |n: &Node| n.holds(start) || n.start().wrapping_sub(start) < end - start;
        word.node().is_some_and(overlaps) && word.record().is_some_and(&counts)
    };
    let granules = || bits(levels).map(|level| (level, start >> level..((end - 1) >> level) + 1));
    let probes = granules().fold(0_usize, |sum, (_, range)| sum.saturating_add(range.len()));
    if probes.min(slots.all().len()) > TOUCH_EFFORT {
        return true;
    }
    if probes > slots.all().len() {
        return slots.all().iter().any(|slot| touches(slot.load()));
    }
    granules().any(|(level, mut range)| range.any(|at| any_in_chain(slots, level, at, touches)))
}
