//! Adds fences to a pool, and polls them with no lock held.

use super::backend_call::BackendCall;
use super::pool::Shared;
use super::state::State;
use crate::pool::fences::{FenceRecord, Poll};
use crate::pool::records::{Block, Rec};
use crate::pool::segments::unknown_pointer;
use crate::tables::TableBox;
use crate::{Error, Fence, Refused};

/// Fences that one thread is polling. They go back to the pool even if one of them panics.
struct Polled<'a> {
    pool: &'a Shared,
    which: Poll,
    first: Rec<FenceRecord>,
}

impl Polled<'_> {
    fn iter(&self) -> impl Iterator<Item = Rec<FenceRecord>> + use<> {
        core::iter::successors(Some(self.first), |record| record.next_polled.get())
    }
}

impl Drop for Polled<'_> {
    fn drop(&mut self) {
        let mut state = self.pool.lock();
        self.iter().for_each(|record| state.answer(record, self.pool.config.is_host));
        state.fences.end_poll(self.which);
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
                let record = state.add_fence(&mut fence)?;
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
            let record = state.add_fence(&mut fence)?;
            state.fences.attach(record, (addr, header, slab), &mut state.segments);
            Ok(())
        })
    }

    /// Lifts the chosen fences that `is_over` says are over, and returns how many.
    pub(super) fn lift_fences(&self, which: Poll, is_over: fn(&mut dyn Fence) -> bool) -> usize {
        let mut state = self.lock();
        let Some(first) = state.fences.begin_poll(which) else { return 0 };
        let call = BackendCall::begin(self, &mut state);
        drop(state);
        let polled = Polled { pool: self, which, first };
        let ask = |&record: &Rec<FenceRecord>| {
            Asked(record, record.fence.take()).1.take_if(|fence| is_over(&mut **fence)).is_some()
        };
        let completed = polled.iter().filter(ask).count();
        drop((polled, call));
        if completed > 0 {
            self.wake_waiters();
        }
        completed
    }

    pub(super) fn poll_fences(&self) -> usize {
        self.lift_fences(Poll::All, |fence| fence.is_complete())
    }

    /// Polls a bounded share of the fences, and returns how many completed. If none has, it waits
    /// for the threads that are polling the others. To grow without what they bring back would add
    /// a segment each time that completed fences had filled the pool.
    pub(super) fn poll_before_growing(&self) -> usize {
        let polls = [Poll::Oldest(16), Poll::Share(128)].into_iter();
        let mut counts = polls.map(|which| self.lift_fences(which, |fence| fence.is_complete()));
        counts.find(|&completed| completed > 0).unwrap_or_else(|| {
            let under_way = self.lock().fences.poll_under_way();
            let is_same = |state: &State| state.fences.poll_under_way() == under_way;
            under_way.and_then(|_| BackendCall::wait_while(self, 1, is_same));
            0
        })
    }

    pub(super) fn wait_for_fences(&self) {
        self.lift_fences(Poll::All, |fence| {
            fence.is_complete() || {
                fence.wait();
                fence.is_complete()
            }
        });
    }
}
