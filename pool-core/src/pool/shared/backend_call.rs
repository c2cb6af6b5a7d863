//! Counts the threads that are in a source, a registrar or a fence.
//!
//! One that comes back may bring room, so a thread that finds none waits for it before it fails.
//! A registrar that allocates from its own pool must not wait for itself, or grow it without end.

use super::pool::Shared;
use super::state::State;
use crate::sync::atomic::Ordering::Relaxed;
use crate::{Error, ErrorKind, thread};

#[cfg(all(feature = "std", not(loom)))]
std::thread_local! {
    /// The tag of the pool that this thread's innermost call is for, and how deep its calls nest.
    static NESTING: core::cell::Cell<(usize, usize)> = const { core::cell::Cell::new((0, 0)) };
}

/// How deep calls may nest. With no thread-local storage, it bounds all threads' together.
const MOST: usize = 16;

/// While this lives the pool cannot end.
pub(super) struct BackendCall<'a> {
    pool: &'a Shared,
    /// What `NESTING` was before, or what can be told of it without thread-local storage.
    outer: (usize, usize),
    was_in_global_alloc: bool,
    is_counted: bool,
}

impl<'a> BackendCall<'a> {
    pub(super) fn new(pool: &'a Shared) -> Self {
        Self::begin(pool, &mut pool.lock())
    }

    /// For a caller that holds the lock, and gives it up before the result is dropped.
    pub(super) fn begin(pool: &'a Shared, state: &mut State) -> Self {
        let others = state.status.calls();
        state.status.count_calls(1);
        #[cfg(all(feature = "std", not(loom)))]
        let (outer, _) = (NESTING.replace((pool.tag(), NESTING.get().1 + 1)), others);
        #[cfg(not(all(feature = "std", not(loom))))]
        let outer = (if pool.config.is_local && others > 0 { pool.tag() } else { 0 }, others);
        // The global pool cannot grow now, so what its backends allocate must go elsewhere.
        let was_in_global_alloc =
            thread::set_in_global_alloc(thread::in_global_alloc() || pool.is_global.load(Relaxed));
        Self { pool, outer, was_in_global_alloc, is_counted: true }
    }

    /// Ends it, for a caller that holds the lock.
    pub(super) fn end(mut self, state: &mut State) {
        state.status.count_calls(-1);
        self.is_counted = false;
    }

    pub(super) fn to_grow(pool: &'a Shared) -> Result<Self, Error> {
        let call = Self::new(pool);
        if call.outer.0 == pool.tag() || call.outer.1 >= MOST {
            let why = "a pool cannot grow from inside its own source, registrar or fence";
            return Err(Error::new(ErrorKind::Busy, why).with_cure("reserve the memory beforehand"));
        }
        Ok(call)
    }

    /// How many times it may wait for another call. One inside another may be waiting for itself.
    pub(super) fn max_waits(&self) -> u64 {
        match self.outer {
            (_, 0) => u64::MAX,
            (tag, _) if tag == self.pool.tag() => 0,
            _ if cfg!(feature = "std") => 100_000,
            _ => 1 << 28,
        }
    }

    /// Waits while `is_busy`, for about `seconds` at most. If there was anything to wait for, it
    /// says whether that is over. A thread inside a call does not wait, as it may be what is busy.
    pub(super) fn wait_while(
        pool: &Shared,
        seconds: u32,
        is_busy: impl Fn(&State) -> bool,
    ) -> Option<bool> {
        let is_busy = || is_busy(&pool.lock());
        is_busy().then(|| {
            #[cfg(all(feature = "std", not(loom)))]
            let tries = if NESTING.get().1 == 0 { seconds * 10_000 } else { 0 };
            #[cfg(not(all(feature = "std", not(loom))))]
            let tries = if cfg!(loom) { seconds } else { 0 };
            let mut backoff = crate::sync::Backoff::default();
            (0..tries).any(|_| {
                backoff.wait();
                !is_busy()
            })
        })
    }
}

impl Drop for BackendCall<'_> {
    fn drop(&mut self) {
        #[cfg(all(feature = "std", not(loom)))]
        NESTING.set(self.outer);
        thread::set_in_global_alloc(self.was_in_global_alloc);
        if self.is_counted {
            self.pool.lock().status.count_calls(-1);
        }
    }
}
