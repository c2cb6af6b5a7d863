//! The settings of an endpoint's protocol.

use core::time::Duration;

use crate::Error;
use crate::shm::errors::invalid;
use crate::shm::ring::Writer;

/// Each is described by the method of that name in the backend's builder.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Settings {
    pub ring_size: usize,
    pub inline_limit: usize,
    pub eager_limit: usize,
    pub max_fragment: usize,
    pub max_message: usize,
    pub initial_fragments: usize,
    pub fragment_step: usize,
    pub max_fragments: usize,
    pub return_after: usize,
    pub max_pending: usize,
    pub max_pending_bytes: usize,
    pub max_set_aside: Option<usize>,
    pub probe_interval: Duration,
    pub fitted: Fitted,
}

/// Which settings are only upper bounds, to be lowered where the region is small for its endpoints.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Fitted {
    pub ring_size: bool,
    pub initial_fragments: bool,
    pub max_fragments: bool,
}

const SMALLEST_RING: usize = 4 << 10;
/// However short the messages are, two peers can send each other this much before either receives.
const LEAST_SET_ASIDE: usize = 16 << 20;

impl Default for Settings {
    fn default() -> Self {
        Self {
            ring_size: 32 << 10,
            inline_limit: 512,
            eager_limit: 8 << 10,
            max_fragment: 64 << 10,
            max_message: 1 << 30,
            initial_fragments: 8,
            fragment_step: 8,
            max_fragments: 128,
            return_after: 4 << 10,
            max_pending: 1024,
            max_pending_bytes: 16 << 20,
            max_set_aside: None,
            probe_interval: Duration::from_millis(100),
            fitted: Fitted { ring_size: true, initial_fragments: true, max_fragments: true },
        }
    }
}

impl Settings {
    pub(super) fn check(&self) -> Result<(), Error> {
        let interval = Duration::from_millis(1)..=Duration::from_secs(3600);
        let rings = SMALLEST_RING..=256 << 20;
        let (eager, counts) = (self.eager_limit, self.initial_fragments);
        let rules = [
            (rings.contains(&self.ring_size), "ring_size is not 4 KiB to 256 MiB"),
            (eager > 0, "eager_limit is 0"),
            (eager <= self.max_fragment, "eager_limit is above max_fragment"),
            (self.max_fragment <= 1 << 30, "max_fragment is above 1 GiB"),
            (u32::try_from(self.max_message).is_ok(), "max_message is not below 4 GiB"),
            (self.fragment_step > 0, "fragment_step is 0"),
            (counts <= self.max_fragments, "initial_fragments is above max_fragments"),
            (interval.contains(&self.probe_interval), "probe_interval is not 1 ms to an hour"),
        ];
        rules
            .into_iter()
            .try_for_each(|(holds, why)| if holds { Ok(()) } else { Err(invalid(why)) })
    }

    /// The inline limit, lowered to what the other settings allow.
    pub fn longest_inline(&self) -> usize {
        self.inline_limit.min(self.eager_limit).min(Writer::max_inline(self.ring_size))
    }

    /// The most bytes of messages that a blocking call sets aside.
    pub fn most_set_aside(&self) -> usize {
        self.max_set_aside.unwrap_or(self.max_message.max(LEAST_SET_ASIDE))
    }

    /// The least size of a new ring, and the size to prefer. At that size, rings between all the
    /// open `endpoints` would take an eighth of a heap of `capacity` bytes.
    pub(super) fn ring_sizes(&self, capacity: usize, endpoints: usize) -> (usize, usize) {
        let mut least = if self.fitted.ring_size { SMALLEST_RING } else { self.ring_size };
        while Writer::max_inline(least) < self.longest_inline() {
            least *= 2;
        }
        let fitting = 1 << (capacity / 8 / endpoints.max(1).pow(2)).max(1).ilog2();
        (least, self.ring_size.min(fitting).max(least))
    }
}
