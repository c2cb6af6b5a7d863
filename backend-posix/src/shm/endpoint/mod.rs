//! Endpoints on Linux: the core's protocol in public types, with waiting and the progress thread.
#![allow(clippy::result_large_err, reason = "a refused send gives back what it was given")]

mod builder;
mod events;
mod handle;
mod info;
mod message;
mod sender;
mod thread;
mod wait;
mod watcher;

pub use builder::EndpointBuilder;
pub use handle::Endpoint;
pub use info::{EndpointInfo, EndpointStats};
pub use message::{Fragment, Loan, Message};
pub(super) use message::{deref_if_trusted, reading_methods, spans, writing_methods};
pub use sender::Sender;
pub use thread::{EndpointGuard, ProgressThread};
