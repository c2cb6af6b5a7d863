//! An endpoint at a checkpoint.
#![allow(unsafe_code)]

use pinpool_core::Error;
use pinpool_core::lifecycle::{Event, Layer, Lifecycle};

use super::handle::Endpoint;
use crate::shm::region::Attachment;

/// - *Checkpoint* fails with [`Busy`](pinpool_core::ErrorKind::Busy) while a send is pending or a buffer is on
///   loan in either direction. The endpoint then neither sends nor receives, and peers see it as
///   stopped.
/// - *Continue* carries on, and loses nothing.
/// - *Restart* gives up the region as [`Region`](crate::shm::Region)'s does, with the messages still in it. Sends fail
///   until [`rejoin`](Endpoint::rejoin).
/// - *Terminate* closes it as a drop does.
impl<M> Lifecycle for Endpoint<M> {
    fn layer(&self) -> Layer {
        Layer::Transport
    }

    fn check(&self, event: Event) -> Result<(), Error> {
        self.inner().check(event).map(drop)
    }

    unsafe fn apply(&mut self, event: Event, _: &mut dyn FnMut(&[u8])) -> Result<(), Error> {
        self.check(event)?;
        self.pause_watcher();
        self.inner_mut().apply(event, Attachment::abandon)
    }
}
