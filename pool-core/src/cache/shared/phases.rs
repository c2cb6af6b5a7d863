//! A cache's start, checkpoints and end.

use super::SharedCache;
use crate::cache::entry::{Overlaps, Status};
use crate::cache::monitor::Exclusive;
use crate::cache::options::Rules;
use crate::lifecycle::{Event, Phase};
use crate::sync::atomic::Ordering::Relaxed;
use crate::{Error, ErrorKind};

/// Lets the end of a cache go on after a backend panics, since no one could try again. The first
/// panic continues when this is dropped. Without `std` a panic cannot be caught, and the rest leaks.
#[derive(Default)]
pub(crate) struct FirstPanic {
    #[cfg(feature = "std")]
    payload: Option<std::boxed::Box<dyn core::any::Any + Send>>,
}

impl FirstPanic {
    /// Calls `step` until it returns. It gets further each time that it panics.
    fn finish(&mut self, mut step: impl FnMut()) {
        #[cfg(feature = "std")]
        while let Err(payload) = std::panic::catch_unwind(core::panic::AssertUnwindSafe(&mut step))
        {
            self.payload.get_or_insert(payload);
        }
        #[cfg(not(feature = "std"))]
        step();
    }
}

impl Drop for FirstPanic {
    fn drop(&mut self) {
        #[cfg(feature = "std")]
        if let Some(payload) = self.payload.take().filter(|_| !std::thread::panicking()) {
            std::panic::resume_unwind(payload);
        }
    }
}

impl SharedCache {
    /// Starts the monitor, or notes why nothing will be kept.
    pub(crate) fn start_monitor(&self) {
        let error = self.backends.watcher.start().err();
        if let Some(error) = &error {
            let what = if self.heap_flag == 0 { "memory" } else { "memory outside the heap" };
            event!(warn, "cache: {what} will be registered on each use: {error}");
        }
        self.locked.lock().monitor_error = error;
    }

    pub(crate) fn guards_held(&self) -> usize {
        let lock = (!self.is_forked()).then(|| self.locked.lock());
        lock.filter(|lock| lock.phase != Phase::Terminated).map_or(0, |lock| {
            let counted = lock.table.walk(Overlaps::all()).map(|entry| entry.state.holders());
            counted.fold(self.read.hazards.uncounted(), usize::saturating_add)
        })
    }

    /// The phase that `event` would lead to.
    pub(crate) fn check(&self, event: Event) -> Result<Phase, Error> {
        self.refuse_if_forked()?;
        let phase = self.locked.lock().phase.after(event)?;
        if event != Event::Checkpoint {
            return Ok(phase);
        }
        if let guards @ 1.. = self.guards_held() {
            return Err(Error::new(ErrorKind::Busy, "a cache guard is still held")
                .with_count_limit("the most guards at a checkpoint", 0)
                .with_usage(guards)
                .with_cure("release every guard first"));
        }
        let lock = self.locked.lock();
        let stuck = lock.table.walk(Overlaps::all()).find(|it| it.status.get() == Status::Stuck);
        stuck.map_or(Ok(phase), |entry| {
            let what = "the cache has a registration that cannot be undone";
            Err(Error::new(ErrorKind::Busy, what).with_request(entry.len()))
        })
    }

    pub(crate) fn apply(&self, event: Event, alone: &Exclusive) -> Result<(), Error> {
        let (phase, _call) = (self.check(event)?, self.enter()?);
        self.leave_neighbours();
        if phase == Phase::Running {
            let rules = Rules::new(&self.options, self.backends.keys.limits())?;
            self.published.shortest_piece.store(rules.shortest_piece(), Relaxed);
            self.locked.lock().rules = rules;
            self.start_monitor();
            self.published.generation.fetch_add(1, Relaxed);
        } else {
            self.withdraw_all();
            self.deregister_all(alone)?;
        }
        self.published.is_running.store(phase == Phase::Running, Relaxed);
        self.locked.lock().phase = phase;
        if phase != Phase::Running {
            self.backends.watcher.stop(alone);
        }
        Ok(())
    }

    fn withdraw_all(&self) {
        let mut lock = self.lock();
        lock.table.retry_failed(&self.read, true);
        lock.table.each_live(Overlaps::all(), |table, entry| table.withdraw(&self.read, entry));
        self.unlock(lock);
    }

    /// Deregisters what has been withdrawn, under guards too, and returns the first failure.
    fn deregister_all(&self, _: &Exclusive) -> Result<(), Error> {
        let mut result = self.run_deregisters(self.lock());
        let (mut lock, mut walk) = (self.lock(), Overlaps::all());
        while let Some(entry) = lock.table.next(&mut walk) {
            if entry.status.get() == Status::Retired {
                lock.table.start_deregister(entry);
                lock = self.deregister(lock, entry, Status::Ended, &mut result);
            }
        }
        // A registrar may have dropped a guard meanwhile.
        result.and(self.run_deregisters(lock))
    }

    /// Ends a cache that has no guard left, short of forgotten ones. It can then be dropped.
    pub(crate) fn end(&self, alone: &Exclusive) -> FirstPanic {
        let (mut panic, mut walk) = (FirstPanic::default(), Overlaps::all());
        self.withdraw_all();
        // Each failure is logged where it happens.
        panic.finish(|| drop(self.deregister_all(alone)));
        #[cfg(any(test, fuzzing, loom, all(feature = "testing", debug_assertions)))]
        self.locked.lock().table.check(&self.read);
        while let Some(entry) = self.next_entry(&mut walk) {
            panic.finish(|| self.backends.keys.drop_key(entry));
        }
        panic.finish(|| self.backends.watcher.stop(alone));
        panic
    }
}
