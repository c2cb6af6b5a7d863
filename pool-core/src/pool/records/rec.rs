//! Pointers to records in the side tables, and intrusive lists of them.
//!
//! Records refer to one another in cycles, so they are shared, and their fields are cells. The
//! pool's safe code rests on two invariants:
//!
//! 1. A record outlives every [`Rec`] to it. Those of an [`Arena`] are recycled, and freed only with
//!    the pool's own record, which each handle, live block and thread's cache keeps.
//! 2. Unless a field says otherwise, it is read and written only under the pool's lock.
#![allow(unsafe_code)]

use core::alloc::Layout;
use core::cell::Cell;
use core::ops::Deref;
use core::ptr::NonNull;

use crate::tables::TableVec;
use crate::{Error, SideTables};

/// A pointer to a live record.
#[repr(transparent)]
pub(in crate::pool) struct Rec<T>(NonNull<T>);

impl<T> Rec<T> {
    /// A record that lives until [`free`](Self::free). `make` may store the pointer that it is
    /// given, and must not follow it.
    pub(in crate::pool) fn new(
        tables: SideTables,
        make: impl FnOnce(Self) -> T,
    ) -> Result<Self, Error> {
        let ptr = tables.allocate(Layout::new::<T>())?.cast::<T>();
        // SAFETY: the memory is fresh, and has the layout of a `T`.
        unsafe { ptr.write(make(Self(ptr))) };
        Ok(Self(ptr))
    }

    /// # Safety
    ///
    /// `ptr` points to a `T` that outlives every use of the result.
    #[inline]
    pub(in crate::pool) unsafe fn from_ptr(ptr: NonNull<T>) -> Self {
        Self(ptr)
    }

    #[inline]
    pub(in crate::pool) fn ptr(self) -> NonNull<T> {
        self.0
    }

    /// # Safety
    ///
    /// It came from `new` on these tables, and no copy is used again.
    pub(in crate::pool) unsafe fn free(self, tables: SideTables) {
        // SAFETY: `new` placed the record in these tables, and nothing points to it any more.
        unsafe { tables.remove(self.0) }
    }
}

impl<T> Clone for Rec<T> {
    #[inline]
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Rec<T> {}

impl<T> PartialEq for Rec<T> {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        self.0 == other.0
    }
}

impl<T> Deref for Rec<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: a record outlives every `Rec` to it, and is never borrowed exclusively.
        unsafe { self.0.as_ref() }
    }
}

pub(in crate::pool) type Link<T> = Cell<Option<Rec<T>>>;

/// A record's place in the one list that it may be in.
pub(in crate::pool) struct Links<T> {
    prev: Link<T>,
    next: Link<T>,
}

impl<T> Default for Links<T> {
    fn default() -> Self {
        Self { prev: Cell::new(None), next: Cell::new(None) }
    }
}

impl<T> Links<T> {
    /// The member that was pushed next after this one, of those that are still in the list.
    pub(in crate::pool) fn before(&self) -> Option<Rec<T>> {
        self.prev.get()
    }
}

/// A record that can be in two lists at once has a set of links for each, told apart by `SET`.
pub(in crate::pool) trait Linked<const SET: usize = 0>: Sized {
    fn links(&self) -> &Links<Self>;
}

/// A doubly linked list, which never allocates.
pub(in crate::pool) struct List<T, const SET: usize = 0>(Link<T>);

impl<T, const SET: usize> Default for List<T, SET> {
    fn default() -> Self {
        Self(Cell::new(None))
    }
}

impl<T: Linked<SET>, const SET: usize> List<T, SET> {
    #[inline]
    pub(in crate::pool) fn first(&self) -> Option<Rec<T>> {
        self.0.get()
    }

    pub(in crate::pool) fn push(&self, record: Rec<T>) {
        let next = self.0.replace(Some(record));
        record.links().prev.set(None);
        record.links().next.set(next);
        if let Some(next) = next {
            next.links().prev.set(Some(record));
        }
    }

    /// `record` is in this list.
    pub(in crate::pool) fn remove(&self, record: Rec<T>) {
        let (prev, next) = (record.links().prev.get(), record.links().next.get());
        match prev {
            Some(prev) => prev.links().next.set(next),
            None => self.0.set(next),
        }
        if let Some(next) = next {
            next.links().prev.set(prev);
        }
    }

    pub(in crate::pool) fn pop(&self) -> Option<Rec<T>> {
        self.first().inspect(|&first| self.remove(first))
    }

    /// Moves the members to a new list.
    pub(in crate::pool) fn take(&self) -> Self {
        Self(Cell::new(self.0.take()))
    }

    /// The member just yielded may be removed, or freed.
    pub(in crate::pool) fn iter(&self) -> impl Iterator<Item = Rec<T>> + use<T, SET> {
        // `successors` reads a member's link before it yields that member.
        core::iter::successors(self.first(), |record| record.links().next.get())
    }
}

/// Owns records of one kind. A reader that holds no lock may look at the atomic fields of a stale
/// one, since none is freed before the arena is.
pub(in crate::pool) struct Arena<T> {
    all: TableVec<Rec<T>>,
    unused: List<T>,
}

impl<T: Linked> Arena<T> {
    pub(in crate::pool) fn new(tables: SideTables) -> Self {
        Self { all: TableVec::new(tables), unused: List::default() }
    }

    /// An unused record. If there is none, `make` is given a new one's address and index.
    pub(in crate::pool) fn take(
        &mut self,
        make: impl FnOnce(Rec<T>, usize) -> T,
    ) -> Result<Rec<T>, Error> {
        if let Some(record) = self.unused.pop() {
            return Ok(record);
        }
        self.all.reserve(1)?;
        let record = Rec::new(self.all.tables(), |record| make(record, self.all.len()))?;
        self.all.push(record).map(|()| record)
    }

    /// `record` is in no list.
    pub(in crate::pool) fn recycle(&mut self, record: Rec<T>) {
        self.unused.push(record);
    }

    /// Every record, in use or not, by its index.
    #[inline]
    pub(in crate::pool) fn all(&self) -> &[Rec<T>] {
        &self.all
    }

    /// The bytes that it takes from the side tables.
    pub(in crate::pool) fn bytes(&self) -> usize {
        self.all.bytes() + self.all.len() * size_of::<T>()
    }
}

impl<T> Drop for Arena<T> {
    fn drop(&mut self) {
        // SAFETY: `take` made each in these tables, and an arena goes only with the pool's record.
        self.all.iter().for_each(|record| unsafe { record.free(self.all.tables()) });
    }
}

/// How many pools can have a place of their own among a thread's recent caches.
pub(in crate::pool) const PLACES: usize = 32;

/// The address of a pool's record, which only the `shared` layer follows, plus the pool's place.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::pool) struct PoolId(NonNull<u8>);

impl PoolId {
    /// # Safety
    ///
    /// `pool` is a pool's record.
    pub(in crate::pool) unsafe fn new<T>(pool: Rec<T>, place: usize) -> Self {
        const { assert!(align_of::<T>() >= PLACES) };
        Self(pool.0.cast().map_addr(|addr| addr | (place % PLACES)))
    }

    #[inline(always)]
    pub(in crate::pool) fn ptr(self) -> NonNull<u8> {
        // SAFETY: `new` added the place to the record's address.
        unsafe { self.0.sub(self.place()) }
    }

    #[inline(always)]
    pub(in crate::pool) fn place(self) -> usize {
        self.tag() % PLACES
    }

    /// The cache tag of the pool's open caches and unfenced records. No other pool has it while one
    /// of those exists.
    #[inline(always)]
    pub(in crate::pool) fn tag(self) -> usize {
        self.0.addr().get()
    }
}
