//! A pool as a part that takes checkpoint events.
#![allow(unsafe_code)]

use super::Pool;
use crate::lifecycle::{Event, Layer, Lifecycle};
use crate::{Error, Mode};

/// A checkpoint deregisters every segment, and the pool then refuses to allocate; buffers keep
/// their addresses and contents, and may be freed. Continue and restart register again, with new
/// generations. Terminate deregisters everything and frees raw blocks; the memory of a [`Buffer`]
/// that is still alive goes back when that is dropped.
///
/// [`Buffer`]: crate::Buffer
impl<K, M: Mode> Lifecycle for Pool<K, M> {
    fn layer(&self) -> Layer {
        Layer::Pool
    }

    fn check(&self, event: Event) -> Result<(), Error> {
        self.shared.check_event(event)
    }

    unsafe fn apply(&mut self, event: Event, _: &mut dyn FnMut(&[u8])) -> Result<(), Error> {
        self.shared.apply_event(event)
    }
}
