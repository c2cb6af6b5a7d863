//! How a pool takes checkpoint, continue, restart and terminate. No other thread is using it.

use super::backend_call::BackendCall;
use super::pool::Shared;
use super::state::State;
use crate::lifecycle::{Event, Phase};
use crate::pool::bucket::Closed;
use crate::pool::fences::Poll;
use crate::pool::records::SegmentRecord;
use crate::{Error, ErrorKind, MemoryKind};

fn has_driver_memory(state: &State) -> bool {
    let mut mappings = state.segments.mappings().chain(state.held.out_of_service());
    mappings.any(|it| matches!(it.whole.get().kind(), MemoryKind::DriverHost | MemoryKind::Device))
}

impl Shared {
    pub(in crate::pool) fn check_event(&self, event: Event) -> Result<(), Error> {
        self.lock().status.phase().after(event)?;
        if event != Event::Checkpoint {
            return Ok(());
        }
        self.poll_fences();
        let can_release = self.backend().can_release();
        let mut state = self.lock();
        let (why, cure) = if state.fences.len() > 0 {
            ("a fence of the pool has not completed", "wait for the device")
        } else if state.segments.iter().any(|segment| segment.pins.any()) {
            ("a cache guard or a look-up still holds a segment of the pool", "drop it")
        } else if has_driver_memory(&state)
            && (state.live_blocks() > 0 || state.buckets.reserves().any() || !can_release)
        {
            (
                "the pool has CUDA-allocated or other driver memory in use, which cannot be saved",
                "free it",
            )
        } else {
            return Ok(());
        };
        Err(Error::new(ErrorKind::Busy, why).with_cure(cure))
    }

    pub(in crate::pool) fn apply_event(&self, event: Event) -> Result<(), Error> {
        self.check_event(event)?;
        event!(info, "a pool takes {event:?}");
        // No neighbour may come in during an event, or while the pool is not running.
        self.membership.leave();
        let call = BackendCall::new(self);
        let result = match event {
            Event::Checkpoint => self.checkpoint(),
            Event::Continue | Event::Restart => self.resume(),
            Event::Terminate => self.terminate(),
        };
        drop(call);
        if self.lock().status.phase() == Phase::Running {
            self.join_neighbours(&self.terms());
        }
        self.wake_waiters();
        result
    }

    /// Empties every cache, and says whether the pool has driver memory.
    fn set_phase(&self, phase: Phase) -> bool {
        let mut state = self.lock();
        state.status.set_phase(phase);
        if phase == Phase::Terminated {
            state.segments.begin_ending();
        }
        state.caches.set_tag(if phase == Phase::Running {
            self.tag()
        } else {
            Closed::Paused as usize
        });
        state.caches.iter().for_each(|cache| _ = state.flush(&cache));
        state.unstack();
        has_driver_memory(&state)
    }

    /// Runs `act` on each segment, and with `goes_on` after a failure too. They are pinned meanwhile,
    /// so that a registrar which calls back cannot take one out of the list.
    fn each_segment(
        &self,
        goes_on: bool,
        act: fn(&Self, &SegmentRecord) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let segments = || self.lock().segments.iter();
        segments().for_each(|segment| _ = segment.pins.add());
        let unpin = || segments().for_each(|segment| segment.pins.remove());
        let walk = || match goes_on {
            true => segments().map(|segment| act(self, &segment)).fold(Ok(()), Result::and),
            false => segments().try_for_each(|segment| act(self, &segment)),
        };
        let result = crate::unwind::guarded(walk, unpin);
        unpin();
        result
    }

    fn checkpoint(&self) -> Result<(), Error> {
        self.release_withheld()?;
        let has_driver_memory = self.set_phase(Phase::Checkpointed);
        let released = self.release_where(|_, _| has_driver_memory);
        released.and_then(|_| self.each_segment(false, Self::deregister)).inspect_err(|_| {
            // If going back fails too, the pool stays checkpointed, and can still be continued.
            if self.each_segment(false, Self::register).is_ok() {
                self.set_phase(Phase::Running);
            }
        })
    }

    fn resume(&self) -> Result<(), Error> {
        self.each_segment(false, Self::register).inspect_err(|_| {
            // What cannot be undone stays registered, and the next attempt keeps it.
            let _ = self.each_segment(false, Self::deregister);
        })?;
        self.set_phase(Phase::Running);
        Ok(())
    }

    fn terminate(&self) -> Result<(), Error> {
        self.set_phase(Phase::Terminated);
        self.lift_fences(Poll::All, |_| true);
        self.lock().free_all_raw();
        let released = self.release_all_idle();
        released.and(self.each_segment(true, Self::deregister))
    }
}
