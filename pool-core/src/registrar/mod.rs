//! What makes a range usable by a device, and how several such things combine.

mod callbacks;
#[cfg(feature = "alloc")]
mod list;
#[cfg(feature = "alloc")]
mod replaceable;
mod tuple;

pub use callbacks::FnRegistrar;
#[cfg(feature = "alloc")]
pub use {list::*, replaceable::*};

use crate::{Error, Segment};
pub(crate) use private::Progress;

bitflags::bitflags! {
    /// What a device may do with a range. It may always read it on this process's behalf.
    ///
    /// A remote key opens the whole of its registration, so keep one pool per trust domain.
    #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
    #[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
    pub struct Access: u32 {
        /// The device may write on this process's behalf.
        const LOCAL_WRITE = 1;
        /// A peer may write.
        const REMOTE_WRITE = 2;
        /// A peer may read.
        const REMOTE_READ = 4;
        /// A peer may run atomic operations.
        const REMOTE_ATOMIC = 8;
    }
}

impl Access {
    /// Whether any right goes to a peer.
    pub const fn is_remote(self) -> bool {
        self.intersects(Self::REMOTE_WRITE.union(Self::REMOTE_READ).union(Self::REMOTE_ATOMIC))
    }
}

/// Local reads and writes, and nothing remote.
impl Default for Access {
    fn default() -> Self {
        Self::LOCAL_WRITE
    }
}

/// What a registrar can take. Start from the default, which has no limits, and set fields.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Limits {
    /// The largest single registration, in bytes.
    pub max_len: usize,
    /// The power of two that a range's address and length must be multiples of.
    pub align: usize,
    /// Whether live registrations may overlap.
    pub overlap: bool,
    /// Whether any thread may call it. If not, it answers the others with
    /// [`WrongThread`](crate::ErrorKind::WrongThread).
    pub any_thread: bool,
    /// How many bytes it expects to be able to hold at once. This guides default budgets.
    pub max_bytes: usize,
    /// How many registrations it expects to be able to hold at once.
    pub max_count: usize,
    /// The default of [`Registrar::pins_by_address`]. It travels with the limits so that it gets
    /// through a wrapper that forwards only those.
    #[doc(hidden)]
    pub by_address: bool,
}

impl Default for Limits {
    fn default() -> Self {
        let max = usize::MAX;
        Self {
            max_len: max,
            align: 1,
            overlap: true,
            any_thread: true,
            max_bytes: max,
            max_count: max,
            by_address: false,
        }
    }
}

impl Limits {
    /// The limits of both at once.
    pub(crate) fn and(self, other: Self) -> Self {
        Self {
            max_len: self.max_len.min(other.max_len),
            align: self.align.max(other.align),
            overlap: self.overlap && other.overlap,
            any_thread: self.any_thread && other.any_thread,
            max_bytes: self.max_bytes.min(other.max_bytes),
            max_count: self.max_count.min(other.max_count),
            by_address: self.by_address || other.by_address,
        }
    }

    /// All that `registrar` declares about itself.
    pub(crate) fn of(registrar: &(impl Registrar + ?Sized)) -> Self {
        Self { by_address: registrar.pins_by_address(), ..registrar.limits() }
    }
}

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
        progress.step(|| {
            // SAFETY: the caller's promise, and `step` skips a member that is done.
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

/// Types that keep the hidden methods of [`Registrar`] out of other crates' reach.
pub(crate) mod private {
    use crate::Error;

    #[derive(Clone, Copy, Debug)]
    pub struct Token;

    /// How far the deregistration of one key has come, counted in members.
    #[derive(Clone, Copy, Debug, Default)]
    pub struct Progress {
        done: u16,
        seen: u16,
    }

    impl Progress {
        /// Readies it for an attempt.
        pub(crate) fn rewind(&mut self) -> &mut Self {
            self.seen = 0;
            self
        }

        /// Whether any member has been deregistered.
        pub(crate) fn has_begun(&self) -> bool {
            self.done > 0
        }

        /// Runs the next member's `undo`, unless an earlier attempt did.
        pub(crate) fn step(
            &mut self,
            undo: impl FnOnce() -> Result<(), Error>,
        ) -> Result<(), Error> {
            if self.seen == self.done {
                undo()?;
                self.done += 1;
            }
            self.seen += 1;
            Ok(())
        }
    }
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

    unsafe fn register(&self, segment: &Segment, access: Access) -> Result<R::Key, Error> {
        // SAFETY: the caller's promise.
        unsafe { (**self).register(segment, access) }
    }

    unsafe fn deregister(&self, segment: &Segment, key: &R::Key) -> Result<(), Error> {
        // SAFETY: the caller's promise.
        unsafe { (**self).deregister(segment, key) }
    }

    unsafe fn deregister_rest(
        &self,
        segment: &Segment,
        key: &R::Key,
        progress: &mut Progress,
    ) -> Result<(), Error> {
        // SAFETY: the caller's promise.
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
        // SAFETY: the caller's promise.
        unsafe { (**self).catch_up(segment, access, key, token) }
    }

    unsafe fn fall_back(
        &self,
        segment: &Segment,
        old: &R::Key,
        new: &R::Key,
        token: private::Token,
    ) -> Result<(), Error> {
        // SAFETY: the caller's promise.
        unsafe { (**self).fall_back(segment, old, new, token) }
    }
}
