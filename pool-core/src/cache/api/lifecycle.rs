//! The calls that have a cache to themselves: checkpoint events, and its drop.
#![allow(unsafe_code)]

use core::mem::ManuallyDrop;

use super::handle::Cache;
use crate::Error;
use crate::cache::monitor::Exclusive;
use crate::lifecycle::{Event, Layer, Lifecycle};

impl<K> Drop for Cache<K> {
    fn drop(&mut self) {
        if self.shared.is_forked() || !self.shared.leave_neighbours() {
            return;
        }
        // SAFETY: every guard and every call borrows the cache, no neighbour is in it, and its fields
        // are not used again.
        unsafe {
            let _first_panic = self.shared.end(&Exclusive::new());
            drop((ManuallyDrop::take(&mut self.shared), ManuallyDrop::take(&mut self.pools)));
        }
    }
}

macro_rules! lifecycle {
    ($(#[$doc:meta])* $cache:ty) => {
        $(#[$doc])*
        impl<K> Lifecycle for $cache {
            fn layer(&self) -> Layer {
                Layer::Cache
            }

            fn check(&self, event: Event) -> Result<(), Error> {
                self.shared.check(event).map(drop)
            }

            unsafe fn apply(&mut self, event: Event, _: &mut dyn FnMut(&[u8])) -> Result<(), Error> {
                // SAFETY: `apply`'s contract keeps other threads and devices out during the call.
                self.shared.apply(event, &unsafe { Exclusive::new() })
            }
        }
    };
}

lifecycle! {
    /// A checkpoint is refused while a guard is held. It deregisters everything, persistent ranges
    /// too, and leaves the monitor, which ends with its last user. Afterwards the generation is one
    /// higher, and ranges are registered again as they are acquired. If a deregistration fails, the
    /// cache goes on running, and the event can be tried again.
    Cache<K>
}

lifecycle! {
    /// The same, for a cache that is shared.
    &Cache<K>
}
