//! The global allocator, which counts its blocks and watches for the free of one of them.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicIsize, AtomicUsize, Ordering::Relaxed};

use pinpool_sweep::ledger;

struct Counting;

#[global_allocator]
static HEAP: Counting = Counting;
static BLOCKS: AtomicIsize = AtomicIsize::new(0);
static WATCHED: AtomicUsize = AtomicUsize::new(0);

/// The blocks that are allocated. They hold the records of the parts that need `alloc`.
pub fn blocks() -> isize {
    BLOCKS.load(Relaxed)
}

/// Memory that must be neither registered nor in use when it is freed.
pub fn watched(len: usize) -> Vec<u8> {
    let memory = vec![0; len];
    WATCHED.store(memory.as_ptr().addr(), Relaxed);
    memory
}

unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        BLOCKS.fetch_add(1, Relaxed);
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, ptr: *mut u8, layout: Layout) {
        if WATCHED.compare_exchange(ptr.addr(), 0, Relaxed, Relaxed).is_ok() {
            ledger::assert_unused(&ledger::range(ptr, layout.size()));
        }
        BLOCKS.fetch_sub(1, Relaxed);
        unsafe { System.dealloc(ptr, layout) }
    }
}
