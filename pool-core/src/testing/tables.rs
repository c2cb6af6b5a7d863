//! Side tables that are counted and can run out.
#![allow(unsafe_code)]

use core::alloc::{GlobalAlloc, Layout};
use core::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::alloc::System;

use super::Fault;
use crate::SideTables;

/// An allocator for [`SideTables`] that counts, and fails on request.
///
/// ```
/// use pinpool_core::testing::MockTables;
///
/// static TABLES: MockTables = MockTables::new();
/// let for_a_builder = TABLES.side_tables();
/// TABLES.allocations().fail_nth(3);
/// assert_eq!(TABLES.live_bytes(), 0);
/// ```
#[derive(Debug, Default)]
pub struct MockTables {
    allocations: Fault,
    live: AtomicUsize,
    bytes: AtomicUsize,
}

impl MockTables {
    /// An allocator to keep in a `static`.
    pub const fn new() -> Self {
        Self { allocations: Fault::new(), live: AtomicUsize::new(0), bytes: AtomicUsize::new(0) }
    }

    /// What to pass to a builder.
    pub const fn side_tables(&'static self) -> SideTables {
        SideTables::new(self)
    }

    /// The calls that allocate or grow a record.
    pub fn allocations(&self) -> &Fault {
        &self.allocations
    }

    /// The number of allocations not yet freed.
    pub fn live(&self) -> usize {
        self.live.load(Relaxed)
    }

    /// Their bytes.
    pub fn live_bytes(&self) -> usize {
        self.bytes.load(Relaxed)
    }
}

// SAFETY: its blocks are the system allocator's.
unsafe impl GlobalAlloc for MockTables {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        if self.allocations.check("mock tables").is_err() {
            return core::ptr::null_mut();
        }
        // SAFETY: `alloc` is never given a size of zero.
        let ptr = unsafe { System.alloc(layout) };
        if !ptr.is_null() {
            self.live.fetch_add(1, Relaxed);
            self.bytes.fetch_add(layout.size(), Relaxed);
        }
        ptr
    }

    unsafe fn dealloc(&self, ptr: *mut u8, layout: Layout) {
        self.live.fetch_sub(1, Relaxed);
        self.bytes.fetch_sub(layout.size(), Relaxed);
        // SAFETY: `alloc` got the block from `System`, with this layout.
        unsafe { System.dealloc(ptr, layout) }
    }
}
