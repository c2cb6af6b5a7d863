//! What an endpoint reports of itself.

use std::time::Duration;

/// The settings that the protocol does not use.
#[derive(Clone, Copy, Debug)]
pub(super) struct Options {
    pub(super) spin: Duration,
    pub(super) is_interruptible: bool,
    pub(super) latency: Duration,
    pub(super) priority: i32,
}

/// What an endpoint can do, for a runtime that chooses among transports.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct EndpointInfo {
    /// The longest message that travels in the ring itself.
    pub inline_limit: usize,
    /// The longest that travels in one eager fragment.
    pub eager_limit: usize,
    /// The longest that travels in one fragment of any kind, and the size of a pipeline's pieces.
    pub max_fragment: usize,
    /// The longest that this endpoint takes, unless it is handed over.
    pub max_message: usize,
    /// The most buffers that can be on loan to one peer.
    pub max_loans: usize,
    /// The nominal time that a small message takes. It is a setting, not a measurement.
    pub latency: Duration,
    /// The rank among transports, higher being better. It is a setting.
    pub priority: i32,
}

/// What an endpoint holds now.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct EndpointStats {
    /// Its rings to peers.
    pub rings_out: usize,
    /// Peers' rings to it.
    pub rings_in: usize,
    /// Those of them that it polls. The others ring its bell.
    pub rings_polled: usize,
    /// The fragments that it has claimed, of both sizes.
    pub fragments: usize,
    /// The sends in its queues.
    pub pending: usize,
    /// Its buffers that peers have on loan.
    pub loans_out: usize,
    /// The private memory that holds messages [set aside](super::EndpointBuilder::max_set_aside).
    #[cfg_attr(feature = "serde", serde(default))]
    pub set_aside_bytes: usize,
}
