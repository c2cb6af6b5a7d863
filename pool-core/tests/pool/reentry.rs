//! Side tables that call back into the pool which is using them.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::{Cell, RefCell};
use std::rc::Rc;

use pinpool_core::{Mode, SideTables};

use super::*;

thread_local!(static HOOK: Cell<Option<Box<dyn FnMut()>>> = const { Cell::new(None) });

/// Runs this thread's hook in every call, but not from inside the hook.
struct CallsBack;

fn call_back() {
    if let Some(mut hook) = HOOK.take() {
        hook();
        HOOK.set(Some(hook));
    }
}

unsafe impl GlobalAlloc for CallsBack {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        call_back();
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, ptr: *mut u8, layout: Layout) {
        call_back();
        unsafe { System.dealloc(ptr, layout) }
    }
}

fn no_block_is_given_twice<M: Mode>(pool: Pool<(), M>) {
    let (live, calls) = (Rc::new(RefCell::new(Vec::new())), Rc::new(Cell::new(0)));
    let (inner, theirs, counted) = (pool.clone(), live.clone(), calls.clone());
    HOOK.set(Some(Box::new(move || {
        counted.set(counted.get() + 1);
        let freed = theirs.borrow_mut().pop();
        drop(freed);
        let taken = [64, 3000].map(|size| inner.alloc(size));
        theirs.borrow_mut().extend(taken.into_iter().flatten());
        inner.stats();
    })));
    for step in 0..600 {
        let buffer = pool.alloc(64 + step * 37).unwrap();
        pool.fence(buffer.as_ptr(), || true).unwrap();
        live.borrow_mut().push(buffer);
    }
    HOOK.set(None);
    pool.check_invariants();
    let mut ranges: Vec<_> =
        live.borrow().iter().map(|it| (it.as_ptr().addr(), it.capacity())).collect();
    ranges.sort_unstable();
    assert!(calls.get() > 20, "{}", calls.get());
    assert!(ranges.windows(2).all(|it| it[0].0 + it[0].1 <= it[1].0));
    live.take();
    assert_eq!((pool.trim().is_ok(), pool.stats().held_bytes), (true, 0));
}

#[test]
fn side_tables_may_allocate_from_and_free_to_their_own_pool() {
    for name in ["bucket", "basic"] {
        let tables = SideTables::new(&CallsBack);
        let builder =
            || Pool::builder(MockSource::device()).sub_allocator(name).side_tables(tables);
        no_block_is_given_twice(builder().build().unwrap());
        no_block_is_given_twice(builder().build_local().unwrap());
    }
}
