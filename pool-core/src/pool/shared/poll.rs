//! Adds fences to a pool, and polls them with no lock held.

use super::backend_call::BackendCall;
use super::pool::Shared;
use crate::pool::fences::FenceRecord;
use crate::pool::records::{Block, List, Rec};
use crate::pool::segments::unknown_pointer;
use crate::tables::TableBox;
use crate::{Error, Fence, Refused};

/// Fences that one thread is polling. They go back to the pool even if one of them panics.
struct Polled<'a> {
    pool: &'a Shared,
    pending: List<FenceRecord>,
    complete: List<FenceRecord>,
}

impl Drop for Polled<'_> {
    fn drop(&mut self) {
        let mut state = self.pool.lock();
        state.fences.end_poll(&self.pending, self.complete.iter().count());
        while let Some(record) = self.complete.pop() {
            state.lift(record, self.pool.config.is_host);
        }
    }
}

/// A fence that is out of its record for a call, and goes back unless it has completed.
struct Asked(Rec<FenceRecord>, Option<TableBox<dyn Fence>>);

impl Drop for Asked {
    fn drop(&mut self) {
        self.0.fence.set(self.1.take());
    }
}

impl Shared {
    fn boxed(&self, fence: impl Fence) -> Result<Option<TableBox<dyn Fence>>, Error> {
        Ok(Some(TableBox::new(self.tables, fence)?.unsize::<dyn Fence>(|it| it)))
    }

    /// Frees `block` once `fence` completes. On success the pool may be gone.
    #[allow(clippy::result_large_err, reason = "the caller must get the block back")]
    pub(in crate::pool) fn retire(block: Block, fence: impl Fence) -> Result<(), Refused<Block>> {
        let (pool, mut block) = (Self::of(block.pool()), Some(block));
        let call = pool.boxed(fence).and_then(|mut fence| {
            pool.with_tables(|state| {
                state.status.phase().require_running()?;
                let record = state.fences.add(&mut fence)?;
                block.take().into_iter().for_each(|block| state.fences.park(record, block));
                // The block may be freed at any time now, so this keeps the pool instead.
                Ok(BackendCall::begin(&pool, state))
            })
        });
        let call =
            call.map_err(|error| Refused { error, value: block.expect("it was not parked") })?;
        let mut state = pool.lock();
        call.end(&mut state);
        Self::unlock_after_free(pool, state);
        Ok(())
    }

    pub(in crate::pool) fn attach_fence(
        &self,
        addr: usize,
        fence: impl Fence,
    ) -> Result<(), Error> {
        let mut fence = self.boxed(fence)?;
        self.with_tables(|state| {
            state.status.phase().require_running()?;
            let segment = state.segments.at(addr).ok_or_else(unknown_pointer)?;
            let slab = state.buckets.slabs().at(addr);
            let header = slab.map_or(segment.header_rec(), |slab| slab.header_rec());
            let record = state.fences.add(&mut fence)?;
            state.fences.attach(record, (addr, header, slab), &mut state.segments);
            Ok(())
        })
    }

    /// Lifts the fences that `is_over` says are over, and returns how many.
    pub(super) fn lift_fences(&self, mut is_over: impl FnMut(&mut dyn Fence) -> bool) -> usize {
        let mut state = self.lock();
        let Some(pending) = state.fences.begin_poll() else { return 0 };
        let _call = BackendCall::begin(self, &mut state);
        drop(state);
        let polled = Polled { pool: self, pending, complete: List::default() };
        for record in polled.pending.iter() {
            let mut asked = Asked(record, record.fence.take());
            if let Some(_over) = asked.1.take_if(|fence| is_over(&mut **fence)) {
                polled.pending.remove(record);
                polled.complete.push(record);
            }
        }
        polled.complete.iter().count()
    }

    pub(super) fn poll_fences(&self) -> usize {
        self.lift_fences(|fence| fence.is_complete())
    }

    /// Polls, and waits for the threads that are polling the other fences. To grow without what
    /// they bring back would add a segment each time that completed fences had filled the pool.
    pub(super) fn poll_before_growing(&self) {
        self.poll_fences();
        let under_way = self.lock().fences.poll_under_way();
        if under_way.is_some() {
            BackendCall::wait_while(self, |state| state.fences.poll_under_way() == under_way);
        }
    }

    pub(super) fn wait_for_fences(&self) {
        self.lift_fences(|fence| {
            fence.is_complete() || {
                fence.wait();
                fence.is_complete()
            }
        });
    }

    /// The pool's upkeep. Returns how many fences completed.
    pub(in crate::pool) fn poll(&self) -> usize {
        let completed = self.poll_fences();
        self.release_due();
        self.trim_excess();
        completed
    }
}
