//! A growable array in the side tables.
#![allow(unsafe_code)]

use core::alloc::Layout;
use core::marker::PhantomData;
use core::ops::{Deref, DerefMut};
use core::ptr::NonNull;

use super::{SideTables, exhausted};
use crate::Error;

/// A vector whose growth is fallible, and needs no `alloc` crate.
pub(crate) struct TableVec<T> {
    ptr: NonNull<T>,
    len: usize,
    capacity: usize,
    tables: SideTables,
    owns: PhantomData<T>,
}

// SAFETY: it owns its items, and the tables are `Sync`.
unsafe impl<T: Send> Send for TableVec<T> {}
// SAFETY: `&self` gives only `&T`.
unsafe impl<T: Sync> Sync for TableVec<T> {}

impl<T> TableVec<T> {
    pub(crate) const fn new(tables: SideTables) -> Self {
        const { assert!(size_of::<T>() > 0) };
        Self { ptr: NonNull::dangling(), len: 0, capacity: 0, tables, owns: PhantomData }
    }

    /// Exactly `len` items, each made from its index.
    pub(crate) fn from_fn(
        tables: SideTables,
        len: usize,
        mut item: impl FnMut(usize) -> T,
    ) -> Result<Self, Error> {
        let mut vec = Self::new(tables);
        vec.reserve_exact(len)?;
        (0..len).try_for_each(|index| vec.push(item(index)))?;
        Ok(vec)
    }

    pub(crate) fn capacity(&self) -> usize {
        self.capacity
    }

    /// The bytes that it takes from the tables.
    pub(crate) fn bytes(&self) -> usize {
        self.capacity * size_of::<T>()
    }

    /// Makes room for `more` items, doubling if it must grow.
    #[inline]
    pub(crate) fn reserve(&mut self, more: usize) -> Result<(), Error> {
        if self.capacity - self.len >= more {
            return Ok(());
        }
        self.reserve_exact(more.max(self.len).max(4))
    }

    pub(crate) fn reserve_exact(&mut self, more: usize) -> Result<(), Error> {
        let capacity = self.len.saturating_add(more);
        if capacity <= self.capacity {
            return Ok(());
        }
        let layout = Layout::array::<T>(capacity).map_err(|_| exhausted(usize::MAX))?;
        let ptr = if self.capacity == 0 {
            self.tables.allocate(layout)?
        } else {
            // SAFETY: the block is live with the old layout, and the new size is a valid one.
            let ptr = unsafe {
                self.tables.0.realloc(self.ptr.as_ptr().cast(), self.layout(), layout.size())
            };
            NonNull::new(ptr).ok_or_else(|| exhausted(layout.size()))?
        };
        (self.ptr, self.capacity) = (ptr.cast(), capacity);
        Ok(())
    }

    /// Allocates only if no room was reserved.
    #[inline]
    pub(crate) fn push(&mut self, item: T) -> Result<(), Error> {
        self.reserve(1)?;
        // SAFETY: there is room.
        unsafe { self.ptr.add(self.len).write(item) };
        self.len += 1;
        Ok(())
    }

    /// Appends `item` if there is room, and says whether there was. Never allocates.
    #[inline(always)]
    pub(crate) fn push_within_capacity(&mut self, item: T) -> bool {
        if self.len == self.capacity {
            return false;
        }
        // SAFETY: there is room.
        unsafe { self.ptr.add(self.len).write(item) };
        self.len += 1;
        true
    }

    #[inline]
    pub(crate) fn pop(&mut self) -> Option<T> {
        self.len = self.len.checked_sub(1)?;
        // SAFETY: the item was initialised, and is now outside the length.
        Some(unsafe { self.ptr.add(self.len).read() })
    }

    /// The start of the storage, which stays put until the vector grows.
    pub(crate) fn storage(&mut self) -> NonNull<T> {
        self.ptr
    }

    pub(crate) fn tables(&self) -> SideTables {
        self.tables
    }

    fn layout(&self) -> Layout {
        // SAFETY: `reserve_exact` checked this layout.
        unsafe { Layout::from_size_align_unchecked(self.bytes(), align_of::<T>()) }
    }
}

impl<T: Copy> TableVec<T> {
    /// Appends as many of `items` as there is room for. Never allocates.
    #[inline]
    pub(crate) fn extend_within_capacity(&mut self, items: impl Iterator<Item = T>) {
        // SAFETY: the spare capacity is this vector's own, and any bytes are a `MaybeUninit`.
        let spare: &mut [core::mem::MaybeUninit<T>] = unsafe {
            core::slice::from_raw_parts_mut(
                self.ptr.add(self.len).cast().as_ptr(),
                self.capacity - self.len,
            )
        };
        self.len += spare.iter_mut().zip(items).map(|(slot, item)| _ = slot.write(item)).count();
    }

    #[inline]
    pub(crate) fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
    }
}

impl<T> Deref for TableVec<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        // SAFETY: the first `len` items are initialised.
        unsafe { core::slice::from_raw_parts(self.ptr.as_ptr(), self.len) }
    }
}

impl<T> DerefMut for TableVec<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: the first `len` items are initialised.
        unsafe { core::slice::from_raw_parts_mut(self.ptr.as_ptr(), self.len) }
    }
}

impl<T> Drop for TableVec<T> {
    fn drop(&mut self) {
        // SAFETY: the items and the block are ours, and are not used again.
        unsafe {
            core::ptr::drop_in_place::<[T]>(&mut **self);
            self.tables.deallocate(self.ptr.cast(), self.layout());
        }
    }
}
