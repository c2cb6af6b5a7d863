//! The slow path of allocation: the shared levels, then growth, then everything within reach.

use super::backend_call::BackendCall;
use super::pool::Shared;
use super::state::State;
use crate::heap::MAX_LEN;
use crate::pool::bucket::{LocalBins, geometry_of};
use crate::pool::records::{Block, HEAP, Role, check_request};
use crate::pool::segments::{Need, Plan};
use crate::{Error, ErrorKind};

/// Tries to serve a request. It is told when memory is scarce, and should then settle for less.
type Take<'a, T> = dyn FnMut(&mut State, bool) -> Result<Option<T>, Error> + 'a;

impl Shared {
    /// `cache` is the calling thread's, and could not serve the request.
    #[inline(never)]
    pub(in crate::pool) fn alloc_slow(
        &self,
        cache: Option<&LocalBins>,
        size: usize,
        align: usize,
    ) -> Result<Block, Error> {
        let class = self.class_for(size, align);
        if let Some(block) = self.lock().take_plain(class, size, align, cache) {
            return Ok(block);
        }
        self.alloc_slowest(cache, class, size, align)
    }

    #[inline(never)]
    fn alloc_slowest(
        &self,
        cache: Option<&LocalBins>,
        class: usize,
        size: usize,
        align: usize,
    ) -> Result<Block, Error> {
        check_request(size, align)?;
        let mut is_poll_due = false;
        let routine = self.with_tables(|state| {
            is_poll_due = state.fences.is_poll_due();
            if state.is_routine() { state.take(class, size, align, cache) } else { Ok(None) }
        })?;
        if let Some(block) = routine {
            return Ok(block);
        }
        if is_poll_due {
            self.poll_fences();
        }
        let need = if class == HEAP {
            Need { len: size, least: size, align }
        } else {
            let slab = geometry_of(class);
            Need { len: slab.len(), least: size, align: slab.align }
        };
        let mut take = |state: &mut State, is_scarce| match state.take(class, size, align, cache)? {
            // With no room for a slab, there may still be some for one block.
            None if is_scarce && class != HEAP => state.take(HEAP, size, align, None),
            taken => Ok(taken),
        };
        let block = self.obtain(cache, need, &mut take)?;
        Ok(Self::holding(block, || {
            self.make_spare_cache();
            self.trim_excess();
        }))
    }

    /// Runs `work`, and frees `block` if that panics.
    fn holding(block: Block, work: impl FnOnce()) -> Block {
        let block = core::cell::Cell::new(Some(block));
        let free =
            || block.take().into_iter().for_each(|it| Self::of(it.pool()).lock().put(it, None));
        crate::unwind::guarded(work, free);
        block.into_inner().expect("only a panic takes it")
    }

    /// Runs `take` until it finds something, making more room each time.
    pub(super) fn obtain<T>(
        &self,
        cache: Option<&LocalBins>,
        mut need: Need,
        take: &mut Take<'_, T>,
    ) -> Result<T, Error> {
        let at_once = self.with_tables(|state| {
            state.status.phase().require_running()?;
            take(state, false)
        });
        if let Some(found) = at_once? {
            return Ok(found);
        }
        self.poll_before_growing();
        let mut held = 0;
        let after_poll = self.with_tables(|state| {
            held = state.held.bytes();
            // Stacked blocks are pinned memory that other sizes cannot use, so bound their share.
            if state.buckets.stacked_bytes() > held / 8 {
                state.reclaim(None, None);
            }
            take(state, false)
        });
        if let Some(found) = after_poll? {
            return Ok(found);
        }
        // What was cut for one block and is idle has proved too small.
        held -= self.release_where(|_, it| it.role.get() != Role::Common).unwrap_or(0).min(held);

        let mut shortage = None;
        for _ in 0..8 {
            let plan = Plan::new(need, &self.config, &self.backend().terms(), held)?;
            match self.grow_somehow(cache, plan, take) {
                Ok(Some(found)) => return Ok(found),
                // A custom sub-allocator may need more than the block's own bytes.
                Ok(None) => {
                    let len = need.len.saturating_mul(2).min(MAX_LEN);
                    need = Need { len, least: len, ..need };
                }
                Err(error) if is_shortage(&error) || error.kind() == ErrorKind::Busy => {
                    let has_waited = BackendCall::wait_while(self, |it| it.status.calls() > 0);
                    if let Some(found) = self.take_after_reclaim(cache, take)? {
                        return Ok(found);
                    }
                    shortage = Some(error);
                    if !has_waited {
                        break;
                    }
                }
                Err(error) => return Err(error),
            }
        }
        Err(shortage.unwrap_or_else(|| {
            Error::new(ErrorKind::Exhausted, "it gives no sound block, even from a new segment")
                .with_backend(self.config.sub_allocator)
        }))
    }

    /// Grows by `plan`. In a shortage it takes back what is cached or idle, and then asks for less.
    fn grow_somehow<T>(
        &self,
        cache: Option<&LocalBins>,
        plan: Plan,
        take: &mut Take<'_, T>,
    ) -> Result<Option<T>, Error> {
        let mut attempt = self.grow(plan, |state| take(state, true));
        if !attempt.as_ref().is_err_and(is_shortage) {
            return attempt;
        }
        if let found @ Some(_) = self.take_after_reclaim(cache, take)? {
            return Ok(found);
        }
        let mut next = if self.release_all_idle() == Ok(0) { plan.halved() } else { Some(plan) };
        while let Some(plan) = next.filter(|_| attempt.as_ref().is_err_and(is_shortage)) {
            attempt = self.grow(plan, |state| take(state, true));
            next = plan.halved();
        }
        attempt
    }

    fn take_after_reclaim<T>(
        &self,
        cache: Option<&LocalBins>,
        take: &mut Take<'_, T>,
    ) -> Result<Option<T>, Error> {
        self.reclaim(cache);
        self.with_tables(|state| take(state, true))
    }
}

fn is_shortage(error: &Error) -> bool {
    error.kind() == ErrorKind::Exhausted && !error.registration_left()
}
