//! The slow path of allocation: the shared levels, then growth, then everything that is only cached.

use super::backend_call::BackendCall;
use super::neighbours::{asks_for, is_shortage};
use super::pool::Shared;
use super::state::State;
use crate::heap::{self, MAX_LEN};
use crate::pool::bucket::{LocalBins, MAX_CLASS_SIZE, geometry_of};
use crate::pool::records::{Block, HEAP, check_request};
use crate::pool::segments::{Need, Plan};
use crate::{Error, ErrorKind};

/// Tries to serve a request. If the segments say that memory is scarce, it should settle for less.
type Take<'a, T> = dyn FnMut(&mut State) -> Result<Option<T>, Error> + 'a;

/// How many times a request may lose the room that it has made to other threads.
const MOST_ROUNDS: usize = 16;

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
        // Large blocks may be all that a program asks for, and few. So each does the upkeep.
        if size <= MAX_CLASS_SIZE
            && let Some(block) = self.lock().take_plain(class, size, align, cache)
        {
            return Ok(block);
        }
        self.alloc_with_room(cache, size, align, size)
    }

    /// A block of `size` bytes. If the pool must grow for it, it tries to leave it `room` in all.
    #[inline(never)]
    pub(super) fn alloc_with_room(
        &self,
        cache: Option<&LocalBins>,
        size: usize,
        align: usize,
        room: usize,
    ) -> Result<Block, Error> {
        check_request(size, align)?;
        let class = self.class_for(size, align);
        let room = if self.config.huge_size.is_some_and(|huge| room >= huge) { size } else { room };
        let need = if class == HEAP {
            let stride = heap::round(size).next_multiple_of(align);
            Need { len: room, least: size, stride, align, is_exact: false }
        } else {
            let slab = geometry_of(class);
            Need {
                len: slab.len(),
                least: size,
                stride: slab.len(),
                align: slab.align,
                is_exact: false,
            }
        };
        if self.config.fill_ceiling.is_some() && self.config.has_classes && need.len > 64 << 10 {
            self.clear_for_large_block(cache);
        }
        let mut wants_upkeep = size > MAX_CLASS_SIZE;
        let block = self.obtain(cache, need, &mut |state| {
            wants_upkeep |= !state.is_routine();
            state.take(class, size, align, cache)
        })?;
        if !wants_upkeep {
            return Ok(block);
        }
        let block = core::cell::Cell::new(Some(block));
        let free = || block.take().into_iter().for_each(|block| self.lock().put(block, None));
        crate::unwind::guarded(|| self.upkeep(cache), free);
        Ok(block.into_inner().expect("only a panic takes it"))
    }

    /// Runs `take` until it finds something, making more room each time.
    pub(super) fn obtain<T>(
        &self,
        cache: Option<&LocalBins>,
        mut need: Need,
        take: &mut Take<'_, T>,
    ) -> Result<T, Error> {
        let mut is_poll_due = false;
        let at_once = self.with_tables(|state| {
            state.status.phase().require_running()?;
            is_poll_due = state.fences.is_poll_due();
            if is_poll_due { Ok(None) } else { take(state) }
        });
        if let Some(found) = at_once? {
            return Ok(found);
        }
        if is_poll_due {
            self.poll_fences();
            if let Some(found) = self.with_tables(&mut *take)? {
                return Ok(found);
            }
        }
        let mut held = 0;
        loop {
            let completed = self.poll_before_growing();
            let after_poll = self.with_tables(|state| {
                held = state.held.bytes();
                // Stacked blocks are pinned memory that other sizes cannot use, so bound their share.
                if state.buckets.stacked_bytes() > held / 8 {
                    state.unstack();
                }
                take(state)
            });
            match after_poll? {
                Some(found) => return Ok(found),
                None if completed == 0 => break,
                None => {}
            }
        }
        let outgrown = self.release_where(|segments, it| segments.is_outgrown(it, need.len));
        held -= outgrown.unwrap_or(0).min(held);

        let terms = self.terms();
        for _ in 0..8 {
            let plan = Plan::new(need, &self.config, &terms, held)?;
            let found = match self.grow(plan, |state| state.scarcely(take)) {
                Err(error) if is_shortage(&error) || error.kind() == ErrorKind::Busy => {
                    self.in_shortage(cache, plan, error, take)
                }
                found => found,
            };
            if let Some(found) = found? {
                self.join_neighbours(&terms);
                return Ok(found);
            }
            // A custom sub-allocator may need more than the block's own bytes.
            let len = need.len.saturating_mul(2).min(MAX_LEN);
            need = Need { len, least: len, stride: len, ..need };
        }
        Err(Error::new(ErrorKind::Exhausted, "it gives no sound block, even from a new segment")
            .with_backend(self.config.sub_allocator))
    }

    /// Takes back all that is only cached or idle, here and in the pool's neighbours, and asks for
    /// less. The caches stay closed meanwhile, so that they cannot take the room again.
    #[cold]
    fn in_shortage<T>(
        &self,
        cache: Option<&LocalBins>,
        plan: Plan,
        mut error: Error,
        take: &mut Take<'_, T>,
    ) -> Result<Option<T>, Error> {
        let mut take = |state: &mut State| state.scarcely(take);
        let (closed, mut asks) = (self.close_caches(), asks_for(plan.len));
        let mut may_ask_processes = true;
        for round in 0..MOST_ROUNDS {
            self.poll_fences();
            closed.take_back(cache);
            let mut was_busy = false;
            let found = self.with_tables(|state| {
                state.status.phase().require_running()?;
                was_busy = state.status.calls() > 0;
                take(state)
            });
            if let found @ Some(_) = found? {
                return Ok(found);
            }
            let mut is_worth_repeating = self.release_all_idle() != Ok(0) || round > 0;
            let mut plan = plan;
            while is_shortage(&error) {
                if !core::mem::take(&mut is_worth_repeating)
                    && !asks.next().is_some_and(|_| self.ask_neighbours(&error, plan.len))
                {
                    let Some(smaller) = plan.halved() else { break };
                    plan = smaller;
                }
                error = match self.grow(plan, &mut take) {
                    Err(error) if is_shortage(&error) || error.kind() == ErrorKind::Busy => error,
                    found => return found,
                };
            }
            // Another thread may be adding a mapping or releasing one, or have just done so.
            let count = self.lock().segments.len();
            let is_busy = |state: &State| state.status.calls() > 0 && state.segments.len() == count;
            let waited = BackendCall::wait_while(self, 10, is_busy);
            let mut has_room = false;
            let found = self.with_tables(|state| {
                has_room = error.backend().is_none() && state.could_fit(plan);
                take(state)
            });
            if let found @ Some(_) = found? {
                return Ok(found);
            }
            let may_find_room = waited.unwrap_or(was_busy || has_room)
                || core::mem::take(&mut may_ask_processes) && self.ask_other_processes(&error);
            if !may_find_room || error.kind() == ErrorKind::Busy {
                break;
            }
        }
        Err(self.explain(error))
    }

    /// Adds where the pool's bytes are, if not all of them are live. That allocates, which is known
    /// to be safe here only if the side tables are the global allocator.
    fn explain(&self, error: Error) -> Error {
        let stats = self.stats();
        let may_allocate = self.config.uses_global_tables || crate::thread::in_global_alloc();
        if may_allocate && stats.live_bytes < stats.held_bytes && error.has_no_detail() {
            return error.with_detail(stats.whereabouts());
        }
        error
    }
}
