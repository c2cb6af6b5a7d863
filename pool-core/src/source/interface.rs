//! The trait that kinds of memory implement.
#![allow(unsafe_code)]

use core::any::TypeId;

use super::sharing::Sharing;
use crate::{Allowances, Device, Error, Memory, Segment};

/// Gives and takes back segments. It is never called under a pool's lock, and may block.
///
/// # Safety
///
/// A segment must be for the caller's use alone, and stay valid until it is released or the source
/// is dropped. Unless `Memory` is [`Device`](crate::Device), the CPU must be able to read and
/// write it.
pub unsafe trait Source: Send + Sync + 'static {
    /// What a program may do with the bytes.
    type Memory: Memory;

    /// A short name, for errors.
    fn name(&self) -> &'static str;

    /// The power of two to which this source rounds lengths.
    fn page_size(&self) -> usize {
        1
    }

    /// The most that it could ever have out at once, so that a hopeless request fails early.
    #[doc(hidden)]
    fn most_bytes(&self) -> usize {
        usize::MAX
    }

    /// Whether it gives device memory. A wrapper that erases `Memory` forwards this.
    #[doc(hidden)]
    fn is_device(&self) -> bool {
        TypeId::of::<Self::Memory>() == TypeId::of::<Device>()
    }

    /// What it shares with other pools' sources, which make way for each other.
    #[doc(hidden)]
    fn allowances(&self) -> Allowances {
        Allowances::default()
    }

    /// Its users in other processes, if it has any.
    #[doc(hidden)]
    fn sharing(&self) -> Option<&dyn Sharing> {
        None
    }

    /// Gives a segment that holds `len` bytes at a multiple of `align`, a power of two. It may be
    /// larger, and may start earlier. A shortage is [`Exhausted`](crate::ErrorKind::Exhausted).
    fn acquire(&self, len: usize, align: usize) -> Result<Segment, Error>;

    /// Whether [`release`](Self::release) exists. If not, a pool keeps its segments to the end.
    fn can_release(&self) -> bool {
        true
    }

    /// Takes a segment back. After an error the segment is still the caller's, who may try again.
    ///
    /// # Safety
    ///
    /// `segment` is exactly what `acquire` returned, and nothing uses it any more.
    unsafe fn release(&self, segment: &Segment) -> Result<(), Error>;
}

// SAFETY: every call is forwarded.
#[cfg(feature = "alloc")]
unsafe impl<S: Source + ?Sized> Source for alloc::sync::Arc<S> {
    type Memory = S::Memory;

    fn name(&self) -> &'static str {
        (**self).name()
    }

    fn page_size(&self) -> usize {
        (**self).page_size()
    }

    fn most_bytes(&self) -> usize {
        (**self).most_bytes()
    }

    fn is_device(&self) -> bool {
        (**self).is_device()
    }

    fn allowances(&self) -> Allowances {
        (**self).allowances().and(Allowances::of(&**self))
    }

    fn sharing(&self) -> Option<&dyn Sharing> {
        (**self).sharing()
    }

    fn acquire(&self, len: usize, align: usize) -> Result<Segment, Error> {
        (**self).acquire(len, align)
    }

    fn can_release(&self) -> bool {
        (**self).can_release()
    }

    unsafe fn release(&self, segment: &Segment) -> Result<(), Error> {
        // SAFETY: the segment came from the shared source, and nothing uses it.
        unsafe { (**self).release(segment) }
    }
}

/// A source with its type of memory erased.
pub(crate) type AnySource = dyn Source<Memory = Device>;

/// Makes an [`AnySource`] of a source, with its name in every error.
pub(crate) struct Untyped<S>(pub(crate) S);

// SAFETY: every call is forwarded, and `Device` promises the least.
unsafe impl<S: Source> Source for Untyped<S> {
    type Memory = Device;

    fn name(&self) -> &'static str {
        self.0.name()
    }

    fn page_size(&self) -> usize {
        self.0.page_size()
    }

    fn most_bytes(&self) -> usize {
        self.0.most_bytes()
    }

    fn is_device(&self) -> bool {
        self.0.is_device()
    }

    fn allowances(&self) -> Allowances {
        self.0.allowances()
    }

    fn sharing(&self) -> Option<&dyn Sharing> {
        self.0.sharing()
    }

    fn acquire(&self, len: usize, align: usize) -> Result<Segment, Error> {
        self.0.acquire(len, align).map_err(|error| error.with_backend(self.name()))
    }

    fn can_release(&self) -> bool {
        self.0.can_release()
    }

    unsafe fn release(&self, segment: &Segment) -> Result<(), Error> {
        // SAFETY: the segment came from the wrapped source, and nothing uses it.
        unsafe { self.0.release(segment) }.map_err(|error| error.with_backend(self.name()))
    }
}

/// The offset in `segment` of `len` bytes at a multiple of `align`, if it holds them.
pub(crate) fn fit(segment: &Segment, len: usize, align: usize) -> Option<usize> {
    let offset = segment.addr().wrapping_neg() & (align - 1);
    (offset.checked_add(len)? <= segment.len()).then_some(offset)
}
