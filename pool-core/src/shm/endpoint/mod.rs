//! An endpoint: one seat's way to send and receive, on any [`Platform`](super::platform::Platform).
//!
//! Sending goes down through `sender`, `outgoing`, `peers`, `out_link` and `out_ring`, and
//! receiving through `incoming` and `in_link`. `progress` drives both, under `api`.
#![allow(clippy::result_large_err, reason = "a refused send gives back what it was given")]

mod api;
mod fragments;
mod free_lists;
mod in_link;
mod incoming;
mod lent;
#[cfg(all(test, loom))]
mod loom_tests;
mod message;
mod out_link;
mod out_ring;
mod outgoing;
mod payload;
mod peers;
mod probes;
mod progress;
mod reports;
mod sender;
mod settings;
mod status;
mod supply;
mod timers;

pub use api::{Counts, Endpoint};
pub use fragments::Fragment;
pub use in_link::Interest;
pub use message::{Loan, Message};
pub use sender::Sender;
pub use settings::{Fitted, Settings};
