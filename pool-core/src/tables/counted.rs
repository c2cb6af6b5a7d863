//! A value in the side tables with a reference count, for parts that have no `Arc`.
#![allow(unsafe_code)]

use core::ops::Deref;
use core::ptr::NonNull;

use super::SideTables;
use crate::Error;
use crate::sync::atomic::{AtomicUsize, Ordering};

pub(crate) struct Counted<T>(NonNull<Record<T>>);

struct Record<T> {
    count: AtomicUsize,
    tables: SideTables,
    value: T,
}

// SAFETY: handles give only `&T`, and the last one drops `T` on whichever thread has it.
unsafe impl<T: Send + Sync> Send for Counted<T> {}
// SAFETY: `&self` gives only `&T` and more handles.
unsafe impl<T: Send + Sync> Sync for Counted<T> {}

/// A count this high was reached by forgetting clones. It stays high, and the value leaks.
const SATURATED: usize = usize::MAX / 2;

impl<T> Counted<T> {
    pub(crate) fn new(tables: SideTables, value: T) -> Result<Self, Error> {
        tables.place(Record { count: AtomicUsize::new(1), tables, value }).map(Self)
    }

    fn record(&self) -> &Record<T> {
        // SAFETY: this handle's count keeps it alive.
        unsafe { self.0.as_ref() }
    }
}

impl<T> Deref for Counted<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.record().value
    }
}

impl<T> Clone for Counted<T> {
    fn clone(&self) -> Self {
        if self.record().count.fetch_add(1, Ordering::Relaxed) >= SATURATED {
            self.record().count.store(SATURATED + SATURATED / 2, Ordering::Relaxed);
        }
        Self(self.0)
    }
}

impl<T> Drop for Counted<T> {
    fn drop(&mut self) {
        // Acquire too, so that the last one sees what every other did with the value.
        if self.record().count.fetch_sub(1, Ordering::AcqRel) == 1 {
            // SAFETY: `new` placed it, and this was the last handle.
            unsafe { self.record().tables.remove(self.0) }
        }
    }
}
