//! How a registry takes checkpoint, continue, restart and terminate.
#![allow(unsafe_code)]

use alloc::vec::Vec;

use super::handle::Registry;
use super::source::Slot;
use crate::lifecycle::{Event, Group, Layer, Lifecycle, Phase};
use crate::{Error, ErrorKind};

impl Registry {
    /// The pools that have yet to take `event`. Only a failure that could not be undone leaves some
    /// out of step with the rest.
    fn due(&self, event: Event) -> Vec<Slot> {
        let mut pools = self.pools();
        pools.retain(|pool| !pool.check(event).is_err_and(|e| e.kind() == ErrorKind::WrongState));
        pools
    }
}

/// All of its pools take an event, or none does. While it is checkpointed, blocks can be freed but
/// not allocated or looked up. If a checkpoint fails and so does undoing it, the registry counts as
/// checkpointed, so that it can be continued. Terminate frees every block. To restart on a newly
/// opened device, enter its registrar as a [`Replaceable`](crate::registrar::Replaceable).
impl Lifecycle for Registry {
    fn layer(&self) -> Layer {
        Layer::Pool
    }

    fn check(&self, event: Event) -> Result<(), Error> {
        self.phase().after(event)?;
        self.due(event).iter().try_for_each(|pool| pool.check(event))
    }

    unsafe fn apply(&mut self, event: Event, files: &mut dyn FnMut(&[u8])) -> Result<(), Error> {
        let phase = self.phase().after(event)?;
        let mut pools = self.due(event);
        let parts = pools.iter_mut().map(|pool| pool as &mut dyn Lifecycle);
        // SAFETY: no device or other thread is using the registry, and so none of its pools.
        let outcome = unsafe {
            match phase {
                // A pool that fails to terminate is over all the same, and holds up no other.
                Phase::Terminated => {
                    parts.map(|pool| pool.apply(event, files)).fold(Ok(()), Result::and)
                }
                _ => Group::from_slice(&mut parts.collect::<Vec<_>>()).apply(event, files),
            }
        };
        let is_stuck = || phase == Phase::Checkpointed && !self.due(Event::Continue).is_empty();
        if outcome.is_ok() || phase == Phase::Terminated || is_stuck() {
            self.set_phase(phase);
        }
        outcome
    }
}
