//! A region at a checkpoint.
#![allow(unsafe_code)]

use std::os::unix::ffi::OsStrExt;

use pinpool_core::Error;
use pinpool_core::lifecycle::{Event, Layer, Lifecycle};
use pinpool_core::shm::protocol::Platform;

use super::handle::Region;

/// An event on one clone is an event on all.
///
/// - *Checkpoint* writes the file to its disk and reports its path. The seat is kept, so to its
///   peers the process is alive, and the checkpointer must save file locks.
/// - *Continue* carries on in the same seat.
/// - *Restart* gives the region up without writing to it, and leaves its file for the caller to
///   remove. Peers that are still there see a death.
/// - *Terminate* leaves as a drop does.
///
/// After the last two, what still points into the region reads as zeroes, and claims fail.
impl<M> Lifecycle for Region<M> {
    fn layer(&self) -> Layer {
        Layer::Region
    }

    fn check(&self, event: Event) -> Result<(), Error> {
        self.attachment().membership()?.phase().after(event).map(drop)
    }

    unsafe fn apply(&mut self, event: Event, files: &mut dyn FnMut(&[u8])) -> Result<(), Error> {
        let membership = self.attachment().membership()?;
        let (phase, is_given_up) = (membership.phase().after(event)?, membership.locks().is_err());
        drop(membership);
        match event {
            Event::Checkpoint => {
                if let Some(path) = self.path().filter(|_| !is_given_up) {
                    self.sync()?;
                    files(path.as_os_str().as_bytes());
                }
            }
            Event::Restart => self.attachment().abandon()?,
            Event::Terminate => {
                self.attachment().leave();
                self.attachment().abandon()?;
            }
            _ => {}
        }
        self.attachment().membership()?.set_phase(phase);
        Ok(())
    }
}
