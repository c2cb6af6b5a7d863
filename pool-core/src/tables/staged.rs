//! Side tables for use under a lock, which never call the real allocator there.
//!
//! That allocator is foreign code: it may be slow, or come back and want the lock. So an allocation
//! under the lock fails, the lock is given up, the memory is fetched, and the operation runs again.
#![allow(unsafe_code)]

use core::alloc::{GlobalAlloc, Layout};
use core::mem::replace;
use core::ptr::{NonNull, null_mut};

use spin::mutex::SpinMutex;

use super::{RawBox, SideTables, TableBox};
use crate::Error;

enum Stage {
    /// The owner is being built or dropped, and has no lock.
    Direct,
    /// Outside [`Staged::run`], where nothing may allocate.
    Closed,
    /// Inside it. One allocation is ready, and one that is freed waits for the unlock.
    Open { ready: Option<RawBox>, wanted: Option<Layout>, freed: Option<RawBox> },
}

/// The owner's lock guards the stage too, so this one is never waited for.
struct Front(SpinMutex<Stage>, SideTables);

// SAFETY: every block comes from the real tables with the layout asked for, and goes back to them.
unsafe impl GlobalAlloc for Front {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let ptr = match &mut *self.0.lock() {
            Stage::Direct => self.1.allocate(layout).ok(),
            Stage::Closed => None,
            Stage::Open { ready, wanted, .. } => {
                let block = ready.take_if(|ready| ready.layout() == layout);
                *wanted = block.is_none().then_some(layout);
                block.map(RawBox::into_raw)
            }
        };
        ptr.map_or(null_mut(), NonNull::as_ptr)
    }

    unsafe fn dealloc(&self, ptr: *mut u8, layout: Layout) {
        // SAFETY: `alloc` gave the block, so it is the real tables', and it is not used again.
        let block = unsafe { RawBox::from_raw(self.1, NonNull::new_unchecked(ptr), layout) };
        if let Stage::Open { freed: freed @ None, .. } = &mut *self.0.lock() {
            *freed = Some(block);
        }
    }
}

pub(crate) struct Staged(TableBox<Front>);

impl Staged {
    pub(crate) fn new(tables: SideTables) -> Result<Self, Error> {
        TableBox::new(tables, Front(SpinMutex::new(Stage::Direct), tables)).map(Self)
    }

    /// # Safety
    ///
    /// `self` outlives every use of the result.
    pub(crate) unsafe fn tables(&self) -> SideTables {
        // SAFETY: the front stays at one address, for longer than the result is used.
        SideTables::new(unsafe { &*core::ptr::from_ref::<Front>(&self.0) })
    }

    /// The owner is built. From now on its tables grow only inside [`run`](Self::run).
    pub(crate) fn close(&self) {
        *self.0.0.lock() = Stage::Closed;
    }

    /// Runs `work` under `lock` until it no longer fails for want of memory. Each attempt may make
    /// one new allocation, and must keep it even if it then fails.
    pub(crate) fn run<G, T>(
        &self,
        lock: impl Fn() -> G,
        mut work: impl FnMut(&mut G) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let set_stage = |stage| replace(&mut *self.0.0.lock(), stage);
        let mut ready = None;
        loop {
            let mut guard = lock();
            let stale = set_stage(Stage::Open { ready, wanted: None, freed: None });
            let result = work(&mut guard);
            let stage = set_stage(Stage::Closed);
            drop((guard, stale));
            let (Err(_), Stage::Open { wanted: Some(layout), .. }) = (&result, &stage) else {
                return result;
            };
            ready = Some(RawBox::new(self.0.1, *layout)?);
        }
    }
}
