//! The range that a record is indexed by.

use core::ops::RangeInclusive;

use crate::sync::atomic::AtomicUsize;
use crate::sync::atomic::Ordering::Relaxed;

/// A range, kept in its record. It is atomic because a reader may meet a record that is being reused.
#[repr(C, align(16))]
pub(crate) struct Node {
    start: AtomicUsize,
    len: AtomicUsize,
}

impl Node {
    pub(crate) fn new() -> Self {
        Self { start: AtomicUsize::new(0), len: AtomicUsize::new(0) }
    }

    /// Only while the node is in no index. The range is not empty and does not wrap.
    pub(crate) fn set(&self, start: usize, len: usize) {
        self.start.store(start, Relaxed);
        self.len.store(len, Relaxed);
    }

    #[inline]
    pub(crate) fn start(&self) -> usize {
        self.start.load(Relaxed)
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.len.load(Relaxed)
    }

    #[inline]
    pub(crate) fn holds(&self, addr: usize) -> bool {
        addr.wrapping_sub(self.start()) < self.len()
    }

    /// The log of the smallest power of two that is at least the length.
    pub(crate) fn level(&self) -> u32 {
        (usize::BITS - (self.len() - 1).leading_zeros()).min(usize::BITS - 1)
    }

    /// The one or two aligned units of its level that it touches.
    pub(super) fn granules(&self) -> RangeInclusive<usize> {
        self.start() >> self.level()..=(self.start() + (self.len() - 1)) >> self.level()
    }
}
