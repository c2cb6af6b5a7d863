//! When an endpoint reads the clock, stops polling idle rings, probes, and trims its fragments.

use core::time::Duration;

const SWEEP_INTERVAL: Duration = Duration::from_millis(2);
const TRIM_INTERVAL: Duration = Duration::from_millis(500);
const MOST_CALLS_PER_CLOCK: u32 = 128;

pub(super) struct Timers {
    /// The calls left before the clock is read.
    countdown: u32,
    /// It grows while the clock stands still, so a caller who comes rarely reads it every time.
    calls_per_clock: u32,
    now: Duration,
    next_sweep: Duration,
    next_probe: Duration,
    next_trim: Duration,
    probe_interval: Duration,
}

impl Timers {
    pub(super) fn new(now: Duration, probe_interval: Duration) -> Self {
        Self {
            countdown: 0,
            calls_per_clock: 1,
            now,
            next_sweep: now,
            next_probe: now + probe_interval,
            next_trim: now + TRIM_INTERVAL,
            probe_interval,
        }
    }

    #[inline(always)]
    pub(super) fn needs_clock(&self) -> bool {
        self.countdown == 0
    }

    /// Counts a call that did not need the clock, or has read it.
    #[inline(always)]
    pub(super) fn count_call(&mut self) {
        self.countdown -= 1;
    }

    /// Has the next call read the clock.
    #[inline]
    pub(super) fn expire(&mut self) {
        self.countdown = 0;
    }

    #[inline]
    pub(super) fn set_time(&mut self, now: Duration) {
        let is_same = core::mem::replace(&mut self.now, now) == now;
        self.calls_per_clock =
            if is_same { MOST_CALLS_PER_CLOCK.min(2 * self.calls_per_clock) } else { 1 };
        self.countdown = self.calls_per_clock;
    }

    /// Whether a sweep is due. If so it counts as done.
    #[inline]
    pub(super) fn take_sweep(&mut self) -> bool {
        take(&mut self.next_sweep, self.now, SWEEP_INTERVAL)
    }

    /// Whether a probe is due. If so it counts as done.
    #[inline]
    pub(super) fn take_probe(&mut self) -> bool {
        take(&mut self.next_probe, self.now, self.probe_interval)
    }

    /// Whether a trim is due. If so it counts as done.
    pub(super) fn take_trim(&mut self) -> bool {
        take(&mut self.next_trim, self.now, TRIM_INTERVAL)
    }

    pub(super) fn until_probe(&self) -> Duration {
        self.next_probe - self.now
    }
}

#[inline]
fn take(next: &mut Duration, now: Duration, interval: Duration) -> bool {
    let is_due = now >= *next;
    if is_due {
        *next = now + interval;
    }
    is_due
}
