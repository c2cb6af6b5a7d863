//! Notices when a backend calls back into the cache that called it.
//!
//! Such a call could wait for the very work that it interrupts, or nest without end. So it may hit,
//! release and invalidate, but is refused whatever would call a backend again.

use crate::sync::Backoff;
use crate::{Error, ErrorKind};

#[cfg(all(feature = "std", not(loom)))]
mod nesting {
    use core::cell::Cell;

    /// How many different caches a thread may be inside at once.
    const DEEPEST: usize = 8;

    std::thread_local! {
        /// How many caches this thread is inside, and their addresses.
        static INSIDE: (Cell<usize>, [Cell<usize>; DEEPEST]) =
            const { (Cell::new(0), [const { Cell::new(0) }; DEEPEST]) };
    }

    /// It takes up a byte, so that each cache's has an address of its own.
    #[derive(Default)]
    pub(super) struct Nesting(#[allow(dead_code)] u8);

    impl Nesting {
        /// The most waits that the call may make, or `None` if it is refused.
        #[inline]
        pub(super) fn enter(&self) -> Option<u64> {
            let id = core::ptr::from_ref(self).addr();
            INSIDE.with(|(depth, caches)| {
                let (outer, free) = caches.split_at(depth.get());
                free.first().filter(|_| outer.iter().all(|cache| cache.get() != id))?.set(id);
                depth.set(outer.len() + 1);
                // Inside another cache's backend, it may be what the thread that it waits for needs.
                Some(if outer.is_empty() { u64::MAX } else { 50_000 })
            })
        }

        #[inline]
        pub(super) fn leave(&self) {
            INSIDE.with(|(depth, _)| depth.set(depth.get().saturating_sub(1)));
        }
    }
}

/// With no thread-local storage, a nested call looks like another thread's. So the calls of all
/// threads together are bounded, and so is each wait of a call that is not alone.
#[cfg(not(all(feature = "std", not(loom))))]
mod nesting {
    use core::sync::atomic::{AtomicUsize, Ordering::Relaxed};

    const MOST_CALLS: usize = 64;

    #[derive(Default)]
    pub(super) struct Nesting(AtomicUsize);

    impl Nesting {
        #[inline]
        pub(super) fn enter(&self) -> Option<u64> {
            let add = |calls| (calls < MOST_CALLS).then_some(calls + 1);
            let others = self.0.fetch_update(Relaxed, Relaxed, add).ok()?;
            Some(if others == 0 { u64::MAX } else { 1 << 26 })
        }

        #[inline]
        pub(super) fn leave(&self) {
            self.0.fetch_sub(1, Relaxed);
        }
    }
}

#[derive(Default)]
pub(super) struct Reentry(nesting::Nesting);

impl Reentry {
    /// Starts an operation that may call a backend.
    #[inline]
    pub(super) fn enter(&self) -> Result<Call<'_>, Error> {
        let max_waits = self.0.enter().ok_or_else(|| {
            Error::new(ErrorKind::Busy, "the cache was called from inside one of its own backends")
                .with_cure("acquire the memory beforehand, or use a second cache")
        })?;
        Ok(Call { reentry: self, max_waits })
    }
}

/// An operation in progress on this thread.
pub(super) struct Call<'a> {
    reentry: &'a Reentry,
    max_waits: u64,
}

impl Call<'_> {
    /// A function that waits a little for another thread, and fails once it has waited too long.
    pub(super) fn waiter(&self) -> impl FnMut() -> Result<(), Error> + use<> {
        let (mut backoff, mut left) = (Backoff::default(), self.max_waits);
        move || {
            left = left.checked_sub(1).ok_or_else(|| {
                Error::new(ErrorKind::Busy, "a nested call waited too long for a registrar")
                    .with_cure("acquire the memory outside the backend")
            })?;
            backoff.wait();
            Ok(())
        }
    }
}

impl Drop for Call<'_> {
    #[inline]
    fn drop(&mut self) {
        self.reentry.0.leave();
    }
}
