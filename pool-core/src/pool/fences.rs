//! Holds freed blocks back until their fences complete.

use core::cell::{Cell, UnsafeCell};

use super::block::{Block, Span};
use super::errand::Errand;
use super::inner::{Inner, State};
use super::record::{Link, Linked, Links, List, Rec};
use crate::sync::atomic::Ordering::Relaxed;
use crate::tables::TableBox;
use crate::{Error, Fence};

#[derive(Clone, Copy)]
enum Waiting {
    /// On whichever block holds this address, which has not been freed yet.
    Attached { addr: usize, span: Rec<Span>, is_slab: bool },
    /// With a block that has been freed.
    Parked(Block),
}

pub(super) struct FenceRecord {
    /// These two belong to the thread that has taken the record out of the pool's list to poll it.
    links: Links<FenceRecord>,
    fence: UnsafeCell<TableBox<dyn Fence>>,
    waiting: Cell<Option<Waiting>>,
    /// The next fence attached to the same span.
    next: Link<FenceRecord>,
}

impl Linked for FenceRecord {
    fn links(&self) -> &Links<Self> {
        &self.links
    }
}

impl Span {
    fn attached(&self) -> impl Iterator<Item = Rec<FenceRecord>> + use<> {
        core::iter::successors(self.fences.get(), |record| record.next.get())
    }

    fn detach(&self, record: Rec<FenceRecord>) {
        match self.attached().find(|other| other.next.get() == Some(record)) {
            Some(before) => before.next.set(record.next.get()),
            None => self.fences.set(record.next.get()),
        }
        if self.fences.get().is_none() {
            self.gate.store(self.pool.key(), Relaxed);
        }
    }
}

impl State {
    fn fence_on(block: &Block) -> Option<Rec<FenceRecord>> {
        block.span.attached().find(|record| match record.waiting.get() {
            Some(Waiting::Attached { addr, .. }) => {
                addr.wrapping_sub(block.ptr.addr().get()) < block.size()
            }
            _ => false,
        })
    }

    pub(super) fn is_fenced(&self, block: &Block) -> bool {
        Self::fence_on(block).is_some()
    }

    /// Hands a freed block to a fence that is attached to it, if there is one.
    #[cold]
    pub(super) fn park(&mut self, block: Block) -> bool {
        let Some(record) = Self::fence_on(&block) else { return false };
        block.span.detach(record);
        self.remove_user(block.segment());
        record.waiting.set(Some(Waiting::Parked(block)));
        true
    }

    pub(super) fn parked_blocks(&self) -> usize {
        let is_parked =
            |record: &Rec<FenceRecord>| matches!(record.waiting.get(), Some(Waiting::Parked(_)));
        self.fences.iter().filter(is_parked).count()
    }

    fn lift(&mut self, record: Rec<FenceRecord>) {
        self.fence_count -= 1;
        match record.waiting.take() {
            // If the block has another fence, this parks it again.
            Some(Waiting::Parked(block)) => {
                super::poison::mark(
                    self.pool.config.is_host,
                    block.ptr.as_ptr(),
                    block.size(),
                    false,
                );
                self.put(block, None);
            }
            Some(Waiting::Attached { span, is_slab, .. }) => {
                span.detach(record);
                let segment = span.segment.get();
                if is_slab {
                    // SAFETY: the span starts a slab.
                    self.settle(unsafe { span.cast() });
                }
                segment.into_iter().for_each(|segment| self.remove_user(segment));
            }
            None => {}
        }
    }
}

/// How many fences are worth a poll, where the last left `pending`. Doubling keeps the cost for each
/// fence constant. Waiting until the pool is full would scatter the live blocks over all of it, so
/// that large ones found no room.
pub(super) fn poll_at(pending: usize) -> usize {
    2 * pending + 64
}

/// Fences that one thread is polling. They go back to the pool even if one of them panics.
struct Polled<'a> {
    pool: &'a Inner,
    pending: List<FenceRecord>,
    complete: List<FenceRecord>,
}

impl<'a> Polled<'a> {
    fn take(pool: &'a Inner) -> Self {
        let mut state = pool.state.lock();
        state.pollers += 1;
        Self { pool, pending: state.fences.take(), complete: List::default() }
    }
}

impl Drop for Polled<'_> {
    fn drop(&mut self) {
        let mut state = self.pool.state.lock();
        while let Some(record) = self.pending.pop() {
            state.fences.push(record);
        }
        self.complete.iter().for_each(|record| state.lift(record));
        state.poll_at = poll_at(state.fence_count);
        state.pollers -= 1;
        state.poll_lulls = state.poll_lulls.wrapping_add(usize::from(state.pollers == 0));
        drop(state);
        // SAFETY: they were lifted, so only this list holds them.
        self.complete.iter().for_each(|record| unsafe { record.free(self.pool.tables) });
    }
}

/// On success the block is no longer the caller's, and the pool may be gone.
pub(super) fn retire(block: Block, fence: impl Fence) -> Result<(), Error> {
    let pool = block.span.pool;
    pool.add_fence(fence, |state, _| {
        // Once it is parked the block may be freed at any time, so this keeps the pool instead.
        state.errands += 1;
        Ok(Waiting::Parked(block))
    })?;
    let mut state = pool.state.lock();
    state.errands -= 1;
    super::free::finish(state);
    Ok(())
}

impl Inner {
    /// Records `fence`, with what `waiting` says under the lock.
    fn add_fence(
        &self,
        fence: impl Fence,
        waiting: impl FnOnce(&mut State, Rec<FenceRecord>) -> Result<Waiting, Error>,
    ) -> Result<(), Error> {
        // SAFETY: the closure only coerces.
        let fence = unsafe { TableBox::new(self.tables, fence)?.erase::<dyn Fence>(|ptr| ptr) };
        let (links, fence) = (Links::default(), UnsafeCell::new(fence));
        let record = FenceRecord { links, fence, waiting: Cell::new(None), next: Cell::new(None) };
        let record = Rec::new(self.tables, record)?;
        let mut state = self.state.lock();
        let added = state.phase.require_running().and_then(|()| waiting(&mut state, record)).map(
            |waiting| {
                record.waiting.set(Some(waiting));
                state.fences.push(record);
                state.fence_count += 1;
            },
        );
        drop(state);
        // SAFETY: nothing holds a record that was not added.
        added.inspect_err(|_| unsafe { record.free(self.tables) })
    }

    pub(super) fn attach_fence(&self, addr: usize, fence: impl Fence) -> Result<(), Error> {
        self.add_fence(fence, |state, record| {
            let segment = state.segment_at(addr).ok_or_else(super::raw::unknown_pointer)?;
            let slab = self.slabs.find(addr, Some);
            // SAFETY: both kinds of record start with a span, and live as long as the pool's.
            let span = unsafe { slab.map_or(segment.cast::<Span>(), |slab| slab.cast()) };
            record.next.set(span.fences.replace(Some(record)));
            // The caller orders this before the block's free, so that sees the gate closed.
            span.gate.store(0, Relaxed);
            state.add_user(segment);
            Ok(Waiting::Attached { addr, span, is_slab: slab.is_some() })
        })
    }

    /// Lifts the fences that `is_over` says are over, and returns how many. It runs with no lock.
    pub(super) fn lift_fences(&self, mut is_over: impl FnMut(&mut dyn Fence) -> bool) -> usize {
        if self.state.lock().fences.first().is_none() {
            return 0;
        }
        let _errand = Errand::new(self);
        let polled = Polled::take(self);
        for record in polled.pending.iter() {
            // SAFETY: the record is in this thread's list, so no other calls the fence.
            if is_over(unsafe { &mut **record.fence.get() }) {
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
        let lulls = self.state.lock().poll_lulls;
        Errand::wait_while(self, |state| state.pollers > 0 && state.poll_lulls == lulls);
    }

    pub(super) fn wait_for_fences(&self) {
        self.lift_fences(|fence| {
            fence.is_complete() || {
                fence.wait();
                fence.is_complete()
            }
        });
    }
}
