//! Borrowed ranges of buffers and of their parts.
#![allow(unsafe_code)]

use core::fmt;
use core::ops::{Bound, Range, RangeBounds};

use super::buffer::Buffer;
use super::part::Part;
use super::registered::Registered;
use crate::{Host, Mode, Readable};

/// The offsets of `range`, if it lies inside `len` bytes.
#[inline]
pub(super) fn within(range: impl RangeBounds<usize>, len: usize) -> Option<Range<usize>> {
    let start = match range.start_bound() {
        Bound::Included(&start) => start,
        Bound::Excluded(&before) => before.checked_add(1)?,
        Bound::Unbounded => 0,
    };
    let end = match range.end_bound() {
        Bound::Included(&last) => last.checked_add(1)?,
        Bound::Excluded(&end) => end,
        Bound::Unbounded => len,
    };
    (start <= end && end <= len).then_some(start..end)
}

macro_rules! sliceable {
    ($type:ident, |$this:ident| $place:expr) => {
        impl<K, M: Mode> $type<K, M> {
            /// A range of the capacity, with the keys, or `None` if it does not lie inside. An open
            /// end stands for the capacity.
            #[inline]
            pub fn slice(&self, range: impl RangeBounds<usize>) -> Option<Slice<'_, K, M>> {
                within(range, self.capacity()).map(|range| self.slice_inside(range))
            }

            /// The range after the initialised bytes, with the keys: what a device receives into.
            #[inline]
            pub fn spare(&self) -> Slice<'_, K, M> {
                self.slice_inside(self.len()..self.capacity())
            }

            #[inline]
            fn slice_inside(&self, range: Range<usize>) -> Slice<'_, K, M> {
                let $this = self;
                let (buffer, offset) = $place;
                let [start, end, filled] =
                    [range.start, range.end, self.len()].map(|at| offset + at);
                Slice { buffer, start, end, filled }
            }
        }
    };
}

sliceable!(Buffer, |buffer| (buffer, 0));
sliceable!(Part, |part| part.place());

/// A borrowed range of a [`Buffer`] or a [`Part`], with its keys.
/// It may cover bytes that are not initialised.
pub struct Slice<'a, K = (), M: Mode = Host> {
    buffer: &'a Buffer<K, M>,
    start: usize,
    end: usize,
    /// The bytes from `start` up to this offset, if there are any, are initialised.
    filled: usize,
}

impl<'a, K, M: Mode> Slice<'a, K, M> {
    /// The first byte.
    #[inline]
    pub fn as_ptr(&self) -> *const u8 {
        self.buffer.as_ptr().wrapping_add(self.start)
    }

    /// How many bytes it covers.
    #[inline]
    pub fn len(&self) -> usize {
        self.end - self.start
    }

    /// Whether it covers none.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The buffer's [keys](Buffer::keys).
    #[inline]
    pub fn keys(&self) -> &'a K {
        self.buffer.keys()
    }
}

impl<'a, K, M: Readable> Slice<'a, K, M> {
    /// The bytes, if all are initialised.
    pub fn bytes(&self) -> Option<&'a [u8]> {
        // SAFETY: they are initialised, and their owner is borrowed for `'a`.
        let bytes = || unsafe { core::slice::from_raw_parts(self.as_ptr(), self.len()) };
        (self.end <= self.filled).then(bytes)
    }
}

impl<K, M: Mode> Registered<K> for Slice<'_, K, M> {
    #[inline]
    fn as_ptr(&self) -> *const u8 {
        Slice::as_ptr(self)
    }

    #[inline]
    fn len(&self) -> usize {
        Slice::len(self)
    }

    #[inline]
    fn keys(&self) -> &K {
        Slice::keys(self)
    }
}

impl<K, M: Mode> Clone for Slice<'_, K, M> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<K, M: Mode> Copy for Slice<'_, K, M> {}

impl<K, M: Mode> fmt::Debug for Slice<'_, K, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Slice").field("ptr", &self.as_ptr()).field("len", &self.len()).finish()
    }
}
