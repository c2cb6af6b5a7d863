//! The trait that devices implement.
#![allow(unsafe_code)]

use super::{Access, Limits, Progress};
use crate::{Error, Segment};

/// Makes ranges usable by a device. It is never called under a lock, and may block or allocate.
///
/// `()` registers nothing. A tuple of up to six registrars is one too: it registers with all of
/// them or with none, and its key is the tuple of theirs.
pub trait Registrar: Send + Sync + 'static {
    /// What the device needs to be told to use a range. A key may be read after it has been
    /// deregistered, so it holds plain values, and dropping it must not touch the device.
    type Key: Send + Sync + 'static;

    /// A short name, for errors.
    fn name(&self) -> &'static str;

    /// What this registrar can take.
    fn limits(&self) -> Limits {
        Limits::default()
    }

    /// Whether a registration belongs to its address, and not to the pages that were there, as with
    /// `mlock` and CUDA. Deregistering after the memory has moved or gone then acts on the wrong
    /// pages, so a cache keeps such a registration only where it can undo it in time.
    fn pins_by_address(&self) -> bool {
        self.limits().by_address
    }

    /// Registers all of `segment`, or changes nothing. Running out of keys or of pinnable memory
    /// is [`Exhausted`](crate::ErrorKind::Exhausted), which makes the caller release and retry.
    ///
    /// # Safety
    ///
    /// Until it is deregistered, a device may use the range as `access` allows.
    unsafe fn register(&self, segment: &Segment, access: Access) -> Result<Self::Key, Error>;

    /// Undoes a registration. After an error it still stands, and the caller may try again.
    /// After a panic a cache may call it again, and every other owner withholds the memory for good.
    ///
    /// A wrapper passes `segment` on, and returns the error that it gets: between them they tell a
    /// tuple inside where to resume. Without that a retry is refused, and the memory is withheld.
    ///
    /// # Safety
    ///
    /// `key` came from `register` on this registrar for this segment, and is not yet deregistered.
    unsafe fn deregister(&self, segment: &Segment, key: &Self::Key) -> Result<(), Error>;

    /// `deregister` for combinations, where a retry must skip the members already done.
    ///
    /// # Safety
    ///
    /// As `deregister`, and `progress` has been used for this key alone.
    #[doc(hidden)]
    unsafe fn deregister_rest(
        &self,
        segment: &Segment,
        key: &Self::Key,
        progress: &mut Progress,
    ) -> Result<(), Error> {
        progress.step_through(segment, |segment| {
            // SAFETY: the key is live in this member, since `progress` skips one that is done.
            unsafe { self.deregister(segment, key) }.map_err(|e| e.with_backend(self.name()))
        })
    }

    /// Whether `key` lacks members, which only a run-time list can make it do.
    #[doc(hidden)]
    fn is_behind(&self, _key: &Self::Key, _: private::Token) -> bool {
        false
    }

    /// Registers with the members that `key` lacks, all or nothing. The result holds the old
    /// registrations too, and is deregistered in place of `key`.
    ///
    /// # Safety
    ///
    /// As `register`. `key` is the segment's live key, and is behind.
    #[doc(hidden)]
    unsafe fn catch_up(
        &self,
        _segment: &Segment,
        _access: Access,
        _key: &Self::Key,
        _: private::Token,
    ) -> Result<Self::Key, Error> {
        Err(Error::new(crate::ErrorKind::Unsupported, "only a run-time list of registrars grows"))
    }

    /// Undoes a `catch_up` from `old` to `new`, and leaves `old` live.
    ///
    /// # Safety
    ///
    /// `catch_up` made `new` from `old`, and no one has seen it.
    #[doc(hidden)]
    unsafe fn fall_back(
        &self,
        _segment: &Segment,
        _old: &Self::Key,
        _new: &Self::Key,
        _: private::Token,
    ) -> Result<(), Error> {
        Ok(())
    }
}

impl Limits {
    /// All that `registrar` declares about itself.
    pub(crate) fn of(registrar: &(impl Registrar + ?Sized)) -> Self {
        let mut limits = registrar.limits();
        limits.by_address = registrar.pins_by_address();
        if limits.allowances.is_empty() && registrar.name() != ().name() {
            limits.allowances = crate::Allowances::named(registrar.name());
        }
        limits
    }
}

/// Keeps the hidden methods of [`Registrar`] out of other crates' reach.
pub(crate) mod private {
    #[derive(Clone, Copy, Debug)]
    pub struct Token;
}

impl Registrar for () {
    type Key = ();

    fn name(&self) -> &'static str {
        "none"
    }

    unsafe fn register(&self, _: &Segment, _: Access) -> Result<(), Error> {
        Ok(())
    }

    unsafe fn deregister(&self, _: &Segment, (): &()) -> Result<(), Error> {
        Ok(())
    }
}

/// Shares one registrar among pools and caches.
#[cfg(feature = "alloc")]
impl<R: Registrar + ?Sized> Registrar for alloc::sync::Arc<R> {
    type Key = R::Key;

    fn name(&self) -> &'static str {
        (**self).name()
    }

    fn limits(&self) -> Limits {
        Limits::of(&**self)
    }

    fn pins_by_address(&self) -> bool {
        (**self).pins_by_address()
    }

    unsafe fn register(&self, segment: &Segment, access: Access) -> Result<R::Key, Error> {
        // SAFETY: the caller lets the device use the range.
        unsafe { (**self).register(segment, access) }
    }

    unsafe fn deregister(&self, segment: &Segment, key: &R::Key) -> Result<(), Error> {
        // SAFETY: the key is live, and the shared registrar made it.
        unsafe { (**self).deregister(segment, key) }
    }

    unsafe fn deregister_rest(
        &self,
        segment: &Segment,
        key: &R::Key,
        progress: &mut Progress,
    ) -> Result<(), Error> {
        // SAFETY: the key is the shared registrar's, and `progress` is that key's alone.
        unsafe { (**self).deregister_rest(segment, key, progress) }
    }

    fn is_behind(&self, key: &R::Key, token: private::Token) -> bool {
        (**self).is_behind(key, token)
    }

    unsafe fn catch_up(
        &self,
        segment: &Segment,
        access: Access,
        key: &R::Key,
        token: private::Token,
    ) -> Result<R::Key, Error> {
        // SAFETY: the device may use the range, and `key` is its live key.
        unsafe { (**self).catch_up(segment, access, key, token) }
    }

    unsafe fn fall_back(
        &self,
        segment: &Segment,
        old: &R::Key,
        new: &R::Key,
        token: private::Token,
    ) -> Result<(), Error> {
        // SAFETY: the shared registrar made `new` from `old`, and no one has seen it.
        unsafe { (**self).fall_back(segment, old, new, token) }
    }
}
