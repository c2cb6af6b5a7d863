//! A box in the side tables.
#![allow(unsafe_code)]

use core::alloc::Layout;
use core::marker::PhantomData;
use core::mem::ManuallyDrop;
use core::ops::{Deref, DerefMut};
use core::ptr::NonNull;

use super::SideTables;
use crate::Error;

/// An owned value in the side tables. Allocation is fallible, and needs no `alloc` crate.
pub(crate) struct TableBox<T: ?Sized> {
    ptr: NonNull<T>,
    tables: SideTables,
    owns: PhantomData<T>,
}

// SAFETY: it owns its value, and the tables are `Sync`.
unsafe impl<T: ?Sized + Send> Send for TableBox<T> {}
// SAFETY: `&self` gives only `&T`.
unsafe impl<T: ?Sized + Sync> Sync for TableBox<T> {}

impl<T> TableBox<T> {
    pub(crate) fn new(tables: SideTables, value: T) -> Result<Self, Error> {
        Ok(Self { ptr: tables.place(value)?, tables, owns: PhantomData })
    }

    /// Makes it a box of a trait object: `boxed.unsize::<dyn Trait>(|it| it)`.
    pub(crate) fn unsize<U: ?Sized>(mut self, coerce: fn(&mut T) -> &mut U) -> TableBox<U> {
        let (addr, tables) = (self.ptr.addr(), self.tables);
        let value = coerce(&mut self);
        let (layout, ptr) = (Layout::for_value(value), NonNull::from(value));
        assert!(ptr.addr() == addr && layout == Layout::new::<T>(), "not the same value");
        core::mem::forget(self);
        TableBox { ptr, tables, owns: PhantomData }
    }
}

impl<T: ?Sized> Deref for TableBox<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: the box owns a live value.
        unsafe { self.ptr.as_ref() }
    }
}

impl<T: ?Sized> DerefMut for TableBox<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: the box owns a live value.
        unsafe { self.ptr.as_mut() }
    }
}

impl<T: ?Sized> Drop for TableBox<T> {
    fn drop(&mut self) {
        // SAFETY: `new` placed it.
        unsafe { self.tables.remove(self.ptr) }
    }
}

/// Uninitialised memory in the side tables, which goes back when this is dropped.
pub(crate) struct RawBox {
    ptr: NonNull<u8>,
    layout: Layout,
    tables: SideTables,
}

// SAFETY: it never reads or writes its memory, and the tables are `Sync`.
unsafe impl Send for RawBox {}
// SAFETY: `&self` gives only an address.
unsafe impl Sync for RawBox {}

impl RawBox {
    pub(crate) fn new(tables: SideTables, layout: Layout) -> Result<Self, Error> {
        Ok(Self { ptr: tables.allocate(layout)?, layout, tables })
    }

    #[inline]
    pub(crate) fn ptr(&self) -> NonNull<u8> {
        self.ptr
    }

    pub(super) fn layout(&self) -> Layout {
        self.layout
    }

    pub(super) fn into_raw(self) -> NonNull<u8> {
        ManuallyDrop::new(self).ptr
    }

    /// # Safety
    ///
    /// `tables` gave `ptr` with `layout`, and it has no other owner.
    pub(super) unsafe fn from_raw(tables: SideTables, ptr: NonNull<u8>, layout: Layout) -> Self {
        Self { ptr, layout, tables }
    }
}

impl Drop for RawBox {
    fn drop(&mut self) {
        // SAFETY: these tables gave the memory with this layout, and this is its only owner.
        unsafe { self.tables.deallocate(self.ptr, self.layout) }
    }
}
