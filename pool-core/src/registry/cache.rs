//! How a registration cache finds a registry's memory.

use super::handle::Registry;
use crate::cache::{AnyPool, Cache};
use crate::registrar::KeyList;
use crate::{Error, SegmentRef};

impl AnyPool<KeyList> for Registry {
    fn lookup(&self, ptr: *const u8) -> Option<SegmentRef<'_, KeyList>> {
        self.find(ptr).map(|(_, segment)| segment.erase_memory())
    }
}

impl Cache<KeyList> {
    /// As [`add_pool`](Self::add_pool), for all that `registry` has allocated or will. A block's
    /// keys are those of the registrars that its hints chose.
    pub fn add_registry(&mut self, registry: &Registry) -> Result<(), Error> {
        self.add_any_pool(registry.clone())
    }
}
