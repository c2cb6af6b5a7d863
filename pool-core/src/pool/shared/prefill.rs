//! Grows a pool by segments that no request is waiting for.

use super::neighbours::asks_for;
use super::neighbours::is_shortage;
use super::pool::Shared;
use crate::Error;
use crate::heap::MAX_LEN;
use crate::pool::records::DEFAULT_ALIGN;
use crate::pool::segments::{LARGEST_STEP, Need, Plan};

impl Shared {
    /// Keeps what the pool has from decaying. Returns those bytes, how many a thread should add at
    /// a time to reach `bytes`, and how many of `threads` to use.
    pub(in crate::pool) fn begin_prefill(
        &self,
        bytes: usize,
        threads: usize,
    ) -> Result<(usize, usize, usize), Error> {
        let terms = self.terms();
        let state = self.lock();
        state.status.phase().require_running()?;
        state.segments.mappings().for_each(|mapping| mapping.is_prefilled.set(true));
        let ready = state.segments.bytes();
        drop(state);
        let threads = if terms.limits.any_thread { threads } else { 1 };
        // No block spans two segments, so each thread gets few and long ones.
        let share = bytes.saturating_sub(ready).div_ceil(threads).clamp(2 << 20, LARGEST_STEP);
        let page = terms.page_size.max(terms.limits.align).max(DEFAULT_ALIGN);
        let step = self.config.segment_size.unwrap_or(share).min(MAX_LEN).next_multiple_of(page);
        let step = step.min(terms.limits.max_len / page * page).max(page);
        Ok((ready, step, threads.min(bytes.saturating_sub(ready).div_ceil(step))))
    }

    /// Adds a segment of `len` bytes, or what the limit leaves. Returns the bytes then in service.
    pub(in crate::pool) fn prefill(&self, len: usize) -> Result<usize, Error> {
        let need = Need { len, least: 1, stride: len, align: DEFAULT_ALIGN, is_exact: true };
        let (terms, mut asks) = (self.terms(), asks_for(len));
        let plan = Plan::new(need, &self.config, &terms, 0)?.for_prefill();
        loop {
            match self.grow(plan, |state| state.status.phase().require_running().map(Some)) {
                Err(error) if asks.next().is_some() && self.ask_neighbours(&error, len) => continue,
                // Allocations have grown the pool to its limit meanwhile, so it is as full as can be.
                Err(error) if is_shortage(&error) && error.backend().is_none() => {}
                Err(error) => return Err(error),
                Ok(_) => {
                    self.join_neighbours(&terms);
                    self.wake_waiters();
                }
            }
            return Ok(self.lock().segments.bytes());
        }
    }
}
