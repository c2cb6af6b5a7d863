//! The index's memory: slots that hold records, and the tables that it has outgrown.
//!
//! Every pointer that is read as a record came from [`Record::into_node`], and every table lives until the
//! [`Tables`] that took it is dropped.
#![allow(unsafe_code)]

use core::alloc::Layout;
use core::hint::select_unpredictable;
use core::marker::PhantomData;
use core::mem::ManuallyDrop;
use core::ptr::{self, NonNull};

use super::node::Node;
use crate::sync::atomic::AtomicPtr;
use crate::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use crate::tables::exhausted;
use crate::{Error, SideTables};

/// A pointer to a record that starts with its [`Node`].
///
/// # Safety
///
/// The node stays valid for as long as an index that it was put in has readers, even after its
/// removal. Any thread that shares the index may be given a copy of the pointer.
pub(crate) unsafe trait Record: Copy {
    fn into_node(self) -> NonNull<Node>;

    /// # Safety
    ///
    /// `node` came from `into_node`.
    unsafe fn from_node(node: NonNull<Node>) -> Self;
}

// SAFETY: the borrow outlasts an index whose type names it, and a node is `Sync`.
unsafe impl Record for &Node {
    fn into_node(self) -> NonNull<Node> {
        self.into()
    }

    unsafe fn from_node(node: NonNull<Node>) -> Self {
        // SAFETY: it was made from a reference of this lifetime.
        unsafe { node.as_ref() }
    }
}

/// The low bits of a slot count the entries that probed past it, so that a search knows when to
/// stop and a removal leaves no tombstone. A full count sticks until the table grows.
const MOST_PASSED: usize = align_of::<Node>() - 1;

/// The value of a slot: a record or none, and the count of entries that probed past it.
#[derive(Clone, Copy)]
pub(super) struct Word<'a, R>(*mut Node, PhantomData<(&'a Node, R)>);

impl<'a, R: Record> Word<'a, R> {
    pub(super) const NONE: Self = Self(ptr::null_mut(), PhantomData);

    pub(super) fn of(record: R) -> Self {
        Self(record.into_node().as_ptr(), PhantomData)
    }

    #[inline]
    fn ptr(self) -> *mut Node {
        self.0.map_addr(|addr| addr & !MOST_PASSED)
    }

    #[inline]
    pub(super) fn record(self) -> Option<R> {
        // SAFETY: a word's pointer is null, or came from `into_node`.
        NonNull::new(self.ptr()).map(|node| unsafe { R::from_node(node) })
    }

    #[inline]
    pub(super) fn node(self) -> Option<&'a Node> {
        // SAFETY: a record's node outlives the index's readers.
        unsafe { self.ptr().as_ref() }
    }

    /// The node, or `empty` if there is none, chosen without a branch.
    #[inline]
    pub(super) fn node_or(self, empty: &'a Node) -> &'a Node {
        let node = self.ptr().cast_const();
        // SAFETY: it is `empty` or a record's node, which outlives the index's readers.
        unsafe { &*select_unpredictable(node.is_null(), ptr::from_ref(empty), node) }
    }

    /// Whether no entry lies beyond this slot in its probe sequence.
    #[inline]
    pub(super) fn is_last(self) -> bool {
        self.passed() == 0
    }

    pub(super) fn is(self, other: Self) -> bool {
        self.ptr() == other.ptr()
    }

    #[inline]
    fn passed(self) -> usize {
        self.0.addr() & MOST_PASSED
    }

    fn with_passed(self, passed: usize) -> *mut Node {
        self.ptr().map_addr(|addr| addr | passed.min(MOST_PASSED))
    }
}

#[repr(transparent)]
pub(super) struct Slot<R>(AtomicPtr<Node>, PhantomData<fn(R) -> R>);

impl<R: Record> Slot<R> {
    #[inline]
    pub(super) fn load(&self) -> Word<'_, R> {
        Word(self.0.load(Acquire), PhantomData)
    }

    /// Release: a reader that finds the record sees it initialised.
    pub(super) fn store(&self, word: Word<'_, R>) {
        self.0.store(word.0, Release);
    }

    /// Takes `new` if the slot is empty, or else counts it as having passed.
    pub(super) fn fill_or_pass(&self, new: Word<'_, R>) -> bool {
        let old = Word::<R>(self.0.load(Relaxed), PhantomData);
        let is_empty = old.ptr().is_null();
        let word = if is_empty {
            new.with_passed(old.passed())
        } else {
            old.with_passed(old.passed() + 1)
        };
        // Release: a reader that finds the record sees it initialised.
        self.0.store(word, Release);
        is_empty
    }

    /// Undoes [`fill_or_pass`](Self::fill_or_pass), and says whether the slot held `gone`.
    pub(super) fn clear_or_unpass(&self, gone: Word<'_, R>) -> bool {
        let old = Word::<R>(self.0.load(Relaxed), PhantomData);
        if old.is(gone) {
            self.0.store(ptr::without_provenance_mut(old.passed()), Release);
        } else if old.passed() != MOST_PASSED {
            self.0.store(old.with_passed(old.passed().saturating_sub(1)), Release);
        }
        old.is(gone)
    }
}

/// The start of a table, which its slots follow.
#[repr(C)]
struct Header {
    mask: usize,
    shift: u32,
    outgrown: *mut Header,
    tables: SideTables,
}

fn layout(capacity: usize) -> Option<Layout> {
    Some(Layout::new::<Header>().extend(Layout::array::<Slot<()>>(capacity).ok()?).ok()?.0)
}

/// The slots of one table. Their number is a power of two, and at least 2.
#[derive(Clone, Copy)]
pub(super) struct Slots<'a, R> {
    slots: &'a [Slot<R>],
    shift: u32,
}

impl<'a, R: Record> Slots<'a, R> {
    /// # Safety
    ///
    /// `table` is null, or was made by [`Spare::new`] and lives for `'a`.
    #[inline]
    unsafe fn of(table: *mut Header) -> Option<Self> {
        // SAFETY: `Spare::new` laid `mask + 1` slots out behind the header.
        unsafe {
            let header = table.as_ref()?;
            let slots = core::slice::from_raw_parts(table.add(1).cast(), header.mask + 1);
            Some(Self { slots, shift: header.shift })
        }
    }

    #[inline]
    pub(super) fn all(self) -> &'a [Slot<R>] {
        self.slots
    }

    /// The index of the first slot where a granule's entries may be, and that slot.
    #[inline]
    pub(super) fn home(self, level: u32, granule: usize) -> (usize, &'a Slot<R>) {
        const GOLDEN: usize = (0x9e37_79b9_7f4a_7c15_u64 >> (64 - usize::BITS)) as usize;
        // Neighbouring granules spread evenly, and each level starts somewhere else.
        let key = granule.wrapping_add((level as usize) << (usize::BITS - 9));
        let index = key.wrapping_mul(GOLDEN) >> self.shift;
        // SAFETY: the shift leaves as many bits as an index of this table has.
        (index, unsafe { self.slots.get_unchecked(index) })
    }

    /// The index wraps around.
    #[inline]
    pub(super) fn at(self, index: usize) -> &'a Slot<R> {
        // SAFETY: the length is a power of two, so the mask keeps the index inside.
        unsafe { self.slots.get_unchecked(index & (self.slots.len() - 1)) }
    }

    /// The slots where a granule's entries may be, in order.
    #[inline]
    pub(super) fn probe(self, level: u32, granule: usize) -> impl Iterator<Item = &'a Slot<R>> {
        let (home, _) = self.home(level, granule);
        (0..self.slots.len()).map(move |step| self.at(home + step))
    }
}

/// An empty table that is in no index yet.
pub(super) struct Spare(NonNull<Header>);

impl Spare {
    /// A table of at least `capacity` slots.
    pub(super) fn new(tables: SideTables, capacity: usize) -> Result<Self, Error> {
        let capacity = capacity.max(2).checked_next_power_of_two();
        let (capacity, layout) =
            capacity.zip(capacity.and_then(layout)).ok_or_else(|| exhausted(usize::MAX))?;
        let table = tables.allocate(layout)?.cast::<Header>();
        let (mask, shift) = (capacity - 1, usize::BITS - capacity.ilog2());
        // SAFETY: the memory is fresh, and laid out as a header and `capacity` slots.
        unsafe {
            table.write(Header { mask, shift, outgrown: ptr::null_mut(), tables });
            let slots = table.add(1).cast::<AtomicPtr<Node>>();
            (0..capacity).for_each(|index| slots.add(index).write(AtomicPtr::default()));
        }
        Ok(Self(table))
    }

    pub(super) fn capacity(&self) -> usize {
        // SAFETY: it owns the table.
        unsafe { self.0.as_ref() }.mask + 1
    }
}

impl Drop for Spare {
    fn drop(&mut self) {
        if let Some(layout) = layout(self.capacity()) {
            // SAFETY: it owns the table, which `new` allocated with this layout.
            unsafe { self.0.as_ref().tables.deallocate(self.0.cast(), layout) }
        }
    }
}

/// The table in use, and behind it those outgrown, which readers may still be in.
pub(super) struct Tables<R> {
    newest: AtomicPtr<Header>,
    tables: SideTables,
    records: PhantomData<fn(R) -> R>,
}

impl<R> Tables<R> {
    pub(super) fn new(tables: SideTables) -> Self {
        Self { newest: AtomicPtr::default(), tables, records: PhantomData }
    }

    pub(super) fn allocator(&self) -> SideTables {
        self.tables
    }

    pub(super) fn bytes(&self) -> usize {
        // SAFETY: tables live as long as `self`, and a header is constant once it is published.
        let follow = |table: *mut Header| unsafe { table.as_ref() };
        core::iter::successors(follow(self.newest.load(Acquire)), |table| follow(table.outgrown))
            .map(|table| size_of::<Header>() + (table.mask + 1) * size_of::<Slot<R>>())
            .sum()
    }
}

impl<R: Record> Tables<R> {
    #[inline]
    pub(super) fn slots(&self) -> Option<Slots<'_, R>> {
        // SAFETY: tables live as long as `self`.
        unsafe { Slots::of(self.newest.load(Acquire)) }
    }

    /// Lets `fill` copy the entries into `spare`, and then sends readers there.
    pub(super) fn replace(&self, spare: Spare, fill: impl FnOnce(Slots<'_, R>)) {
        let table = ManuallyDrop::new(spare).0.as_ptr();
        // SAFETY: `Spare::new` made it, and no reader can reach it yet.
        unsafe {
            (*table).outgrown = self.newest.load(Relaxed);
            Slots::of(table).map(fill);
        }
        self.newest.store(table, Release);
    }
}

impl<R> Drop for Tables<R> {
    fn drop(&mut self) {
        let mut next = self.newest.load(Relaxed);
        while let Some(table) = NonNull::new(next) {
            // SAFETY: each table in the chain is live until the next line frees it.
            next = unsafe { table.as_ref() }.outgrown;
            drop(Spare(table));
        }
    }
}

/// A slot that holds a number.
#[repr(transparent)]
pub(super) struct Key(AtomicPtr<Node>);

impl Key {
    #[inline(always)]
    pub(super) fn get(&self) -> usize {
        self.0.load(Relaxed).addr()
    }

    pub(super) fn set(&self, key: usize) {
        self.0.store(ptr::without_provenance_mut(key), Relaxed);
    }
}

/// The two halves of a table, which are equally long.
#[derive(Clone, Copy)]
pub(super) struct KeyedSlots<'a, R> {
    pub(super) keys: &'a [Key],
    pub(super) slots: &'a [Slot<R>],
}

impl<'a, R: Record> KeyedSlots<'a, R> {
    #[inline(always)]
    fn of(table: Slots<'a, R>) -> Self {
        let (start, half) = (table.slots.as_ptr(), table.slots.len() / 2);
        // SAFETY: both halves lie in the table. Both types wrap an `AtomicPtr`, and `KeyedTables` gives
        // the first half out only as keys.
        unsafe {
            let keys = core::slice::from_raw_parts(start.cast(), half);
            Self { keys, slots: core::slice::from_raw_parts(start.add(half), half) }
        }
    }
}

/// [`Tables`] whose first half holds numbers.
pub(super) struct KeyedTables<R>(Tables<R>);

impl<R: Record> KeyedTables<R> {
    pub(super) fn new(tables: SideTables) -> Self {
        Self(Tables::new(tables))
    }

    pub(super) fn bytes(&self) -> usize {
        self.0.bytes()
    }

    #[inline(always)]
    pub(super) fn slots(&self) -> Option<KeyedSlots<'_, R>> {
        self.0.slots().map(KeyedSlots::of)
    }

    pub(super) fn replace(&self, spare: Spare, fill: impl FnOnce(KeyedSlots<'_, R>)) {
        self.0.replace(spare, |new| fill(KeyedSlots::of(new)));
    }
}
