//! A registrar that can be exchanged across a checkpoint.
#![allow(unsafe_code)]

use alloc::sync::Arc;
use core::fmt;

use super::private::Token;
use super::{Access, Limits, Progress, Registrar};
use crate::sync::Mutex;
use crate::{Error, ErrorKind, Segment};

/// A slot that holds a registrar, and can be emptied and filled again. Clones share the slot.
///
/// A checkpointer cannot save an open device. So give pools and caches a clone of this,
/// [`take`](Self::take) the registrar after a checkpoint and close its device, and
/// [`put`](Self::put) a newly opened one before continuing or restarting.
///
/// ```
/// use pinpool_core::lifecycle::Lifecycle;
/// use pinpool_core::registrar::Replaceable;
/// use pinpool_core::testing::{MockRegistrar, MockSource};
///
/// let slot = Replaceable::new(MockRegistrar::new("old"));
/// let mut pool = pinpool_core::Pool::builder(MockSource::new()).register(slot.clone()).build()?;
/// let buffer = pool.alloc(64)?;
///
/// // SAFETY: no device is at work, and there is no other thread.
/// unsafe { pool.checkpoint() }?;
/// drop(slot.take()?);
/// let new = MockRegistrar::new("new");
/// slot.put(new.clone())?;
/// unsafe { pool.restart() }?;
/// assert!(new.is_live(buffer.keys()));
/// # Ok::<(), pinpool_core::Error>(())
/// ```
pub struct Replaceable<R>(Arc<Mutex<Slot<R>>>);

struct Slot<R> {
    /// Counted, so that it is called outside the lock.
    registrar: Option<Arc<R>>,
    /// The registrations made, which only this registrar can undo.
    live: usize,
    /// Those of the last registrar.
    name: &'static str,
    limits: Limits,
}

impl<R: Registrar> Replaceable<R> {
    /// A slot that holds `registrar`. This allocates.
    pub fn new(registrar: R) -> Self {
        let (name, limits) = (registrar.name(), Limits::of(&registrar));
        Self(Arc::new(Mutex::new(Slot {
            registrar: Some(Arc::new(registrar)),
            live: 0,
            name,
            limits,
        })))
    }

    /// Empties the slot. While anything is registered through it, this is [`Busy`](ErrorKind::Busy).
    pub fn take(&self) -> Result<R, Error> {
        let mut slot = self.0.lock();
        let registrar = slot.registrar.take().ok_or_else(|| empty(slot.name))?;
        let alone = if slot.live == 0 { Arc::try_unwrap(registrar) } else { Err(registrar) };
        alone.map_err(|registrar| {
            slot.registrar = Some(registrar);
            Error::new(ErrorKind::Busy, "the registrar is in use")
                .with_backend(slot.name)
                .with_count_limit("the number of registrations allowed", 0)
                .with_usage(slot.live)
                .with_cure("checkpoint every part that uses it first")
        })
    }

    /// Fills the empty slot. A full one is [`AlreadyExists`](ErrorKind::AlreadyExists). This allocates.
    pub fn put(&self, registrar: R) -> Result<(), Error> {
        let (name, limits, registrar) =
            (registrar.name(), Limits::of(&registrar), Arc::new(registrar));
        let mut slot = self.0.lock();
        if slot.registrar.is_some() {
            return Err(Error::new(ErrorKind::AlreadyExists, "the slot holds a registrar")
                .with_backend(slot.name)
                .with_cure("take that one out first"));
        }
        *slot = Slot { registrar: Some(registrar), live: 0, name, limits };
        Ok(())
    }

    fn get(&self) -> Result<Arc<R>, Error> {
        let slot = self.0.lock();
        slot.registrar.clone().ok_or_else(|| empty(slot.name))
    }
}

fn empty(name: &'static str) -> Error {
    Error::new(ErrorKind::NotReady, "the registrar has been taken out of its slot")
        .with_backend(name)
        .with_cure("put a newly opened one in")
}

// Each call holds the registrar's count until `live` is up to date, so `take` cannot come between.
impl<R: Registrar> Registrar for Replaceable<R> {
    type Key = R::Key;

    fn name(&self) -> &'static str {
        self.0.lock().name
    }

    fn limits(&self) -> Limits {
        self.get().map_or_else(|_| self.0.lock().limits, |registrar| Limits::of(&*registrar))
    }

    unsafe fn register(&self, segment: &Segment, access: Access) -> Result<R::Key, Error> {
        let registrar = self.get()?;
        // SAFETY: the caller lets the device use the range.
        unsafe { registrar.register(segment, access) }.inspect(|_| self.0.lock().live += 1)
    }

    unsafe fn deregister(&self, segment: &Segment, key: &R::Key) -> Result<(), Error> {
        // SAFETY: a registrar with a live key stays in the slot, so this one made the key.
        unsafe { self.get()?.deregister(segment, key) }.inspect(|()| self.0.lock().live -= 1)
    }

    unsafe fn deregister_rest(
        &self,
        segment: &Segment,
        key: &R::Key,
        progress: &mut Progress,
    ) -> Result<(), Error> {
        // A retry may come here when this member is done, so the count goes down in a step.
        // SAFETY: a registrar with a live key stays in the slot, so this one made the key.
        unsafe { self.get()?.deregister_rest(segment, key, progress) }?;
        progress.step(|| {
            self.0.lock().live -= 1;
            Ok(())
        })
    }

    fn is_behind(&self, key: &R::Key, token: Token) -> bool {
        self.get().is_ok_and(|registrar| registrar.is_behind(key, token))
    }

    unsafe fn catch_up(
        &self,
        segment: &Segment,
        access: Access,
        key: &R::Key,
        token: Token,
    ) -> Result<R::Key, Error> {
        // SAFETY: a registrar with a live key stays in the slot, so this one made the key.
        unsafe { self.get()?.catch_up(segment, access, key, token) }
    }

    unsafe fn fall_back(
        &self,
        segment: &Segment,
        old: &R::Key,
        new: &R::Key,
        token: Token,
    ) -> Result<(), Error> {
        // SAFETY: a registrar with a live key stays in the slot, so this one made the key.
        unsafe { self.get()?.fall_back(segment, old, new, token) }
    }
}

impl<R> Clone for Replaceable<R> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<R: Registrar> fmt::Debug for Replaceable<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Replaceable").field(&self.name()).finish()
    }
}
