//! The records of a reserve's packets, which last until its handles and its packets are all gone.
#![allow(unsafe_code)]

use core::cell::Cell;
use core::ptr::NonNull;

use super::free_lists::FreeLists;
use super::word::Word;
use crate::sync::atomic::{AtomicU32, Ordering::Relaxed};
use crate::tables::TableVec;
use crate::{Buffer, Error, Memory, SideTables};

/// What a handle points to. Its cells belong to whoever owns the packet.
#[repr(C, align(64))]
pub(super) struct Record<K, M: Memory> {
    /// Its length is what the hook initialised, which stays initialised.
    pub(super) buffer: Buffer<K, M>,
    pub(super) home: NonNull<Home<K, M>>,
    pub(super) headroom: u32,
    pub(super) start: Cell<u32>,
    pub(super) len: Cell<u32>,
    /// It has [`IS_ID`] or [`IS_RAW`] at most, below a count of the packet's trips as an id.
    pub(super) ticket: AtomicU32,
}

/// The packet is held as an id.
pub(super) const IS_ID: u32 = 1;
/// The packet is held by a C program.
pub(super) const IS_RAW: u32 = 2;

impl<K, M: Memory> Record<K, M> {
    #[inline(always)]
    pub(super) fn is_raw(&self) -> bool {
        self.ticket.load(Relaxed) & IS_RAW != 0
    }

    /// Only the packet's owner calls this.
    #[inline(always)]
    pub(super) fn set_raw(&self, is_raw: bool) {
        let others = self.ticket.load(Relaxed) & !IS_RAW;
        self.ticket.store(others | if is_raw { IS_RAW } else { 0 }, Relaxed);
    }
}

pub(super) struct Home<K, M: Memory> {
    records: TableVec<Record<K, M>>,
    pub(super) lists: FreeLists,
}

impl<K, M: Memory> Home<K, M> {
    #[inline(always)]
    pub(super) fn records(&self) -> &[Record<K, M>] {
        &self.records
    }

    /// The record that starts at `word`, if it is one of these.
    #[inline(always)]
    pub(super) fn record_at(&self, word: Word) -> Option<&Record<K, M>> {
        let offset = word.addr().wrapping_sub(self.records.as_ptr().addr());
        let size = size_of::<Record<K, M>>();
        self.records().get(offset / size).filter(|_| offset.is_multiple_of(size))
    }

    /// Takes packets back, changes the count of handles, and frees the home if nothing is left.
    ///
    /// # Safety
    ///
    /// The caller owns `words`, which are of this home, and any handle that it counts out. It has
    /// at least one or the other.
    pub(super) unsafe fn put(this: NonNull<Self>, words: &[Word], handles: isize) {
        // SAFETY: what the caller has keeps the home, until the lists say that it was the last.
        unsafe {
            if (*this.as_ptr()).lists.put(words, handles) {
                this.as_ref().records.tables().remove(this);
            }
        }
    }
}

/// A counted handle to a home.
pub(super) struct HomeRef<K, M: Memory>(NonNull<Home<K, M>>);

// SAFETY: a home's lists have a lock, its buffers are `Send` and `Sync`, and each record's cells
// belong to one owner.
unsafe impl<K: Send + Sync, M: Memory> Send for HomeRef<K, M> {}
// SAFETY: `&self` reaches no cell of a record.
unsafe impl<K: Send + Sync, M: Memory> Sync for HomeRef<K, M> {}

impl<K, M: Memory> HomeRef<K, M> {
    /// A home with `count` free packets, whose blocks `next` gives. Each is longer than `headroom`,
    /// and shorter than 4 GiB.
    pub(super) fn new(
        tables: SideTables,
        (count, headroom): (usize, u32),
        mut next: impl FnMut() -> Result<Buffer<K, M>, Error>,
    ) -> Result<Self, Error> {
        let (mut records, lists) = (TableVec::new(tables), FreeLists::new(tables, count)?);
        records.reserve_exact(count)?;
        for _ in 0..count {
            let (buffer, home, (start, len, ticket)) =
                (next()?, NonNull::dangling(), Default::default());
            records.push(Record { buffer, home, headroom, start, len, ticket })?;
        }
        let home = tables.place(Home { records, lists })?;
        // SAFETY: the home is new, so nothing else points into it.
        unsafe { &mut (*home.as_ptr()).records }.iter_mut().for_each(|record| record.home = home);
        let this = Self(home);
        for record in this.records().iter().rev() {
            let _ = this.lists.put(&[core::ptr::from_ref(record).cast_mut().cast()], 0);
        }
        Ok(this)
    }

    #[inline(always)]
    pub(super) fn ptr(&self) -> NonNull<Home<K, M>> {
        self.0
    }

    pub(super) fn tables(&self) -> SideTables {
        self.records.tables()
    }
}

impl<K, M: Memory> core::ops::Deref for HomeRef<K, M> {
    type Target = Home<K, M>;

    #[inline(always)]
    fn deref(&self) -> &Home<K, M> {
        // SAFETY: this handle keeps the home.
        unsafe { self.0.as_ref() }
    }
}

impl<K, M: Memory> Clone for HomeRef<K, M> {
    fn clone(&self) -> Self {
        let _ = self.lists.put(&[], 1);
        Self(self.0)
    }
}

impl<K, M: Memory> Drop for HomeRef<K, M> {
    fn drop(&mut self) {
        // SAFETY: this is the handle that is counted out.
        unsafe { Home::put(self.0, &[], -1) }
    }
}
