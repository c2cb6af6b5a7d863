//! A source over memory that the caller already has.
#![allow(unsafe_code)]

use core::marker::PhantomData;
use core::mem::MaybeUninit;
use core::ptr::NonNull;
use core::sync::atomic::{AtomicBool, Ordering};

use super::Source;
use crate::{Error, ErrorKind, Host, Memory, Segment};

/// Gives the whole of one buffer as a single segment. It never writes to the buffer.
#[derive(Debug)]
pub struct BufferSource<M = Host> {
    segment: Segment,
    taken: AtomicBool,
    memory: PhantomData<M>,
}

impl BufferSource {
    /// A source over `buffer`, which may have any size and alignment.
    pub fn new(buffer: &'static mut [MaybeUninit<u8>]) -> Self {
        let len = buffer.len();
        // SAFETY: the buffer is borrowed exclusively and for good.
        unsafe { Self::from_segment(Segment::new(NonNull::from(buffer).cast(), len)) }
    }
}

impl<M: Memory> BufferSource<M> {
    /// A source over borrowed memory.
    ///
    /// # Safety
    ///
    /// The memory meets the contract of [`Source`] until the source is dropped. A pool drops its
    /// source once its handles and its buffers are all gone.
    pub const unsafe fn from_segment(segment: Segment) -> Self {
        Self { segment, taken: AtomicBool::new(false), memory: PhantomData }
    }
}

// SAFETY: the constructors take the memory over, and `taken` gives it to one holder at a time.
unsafe impl<M: Memory> Source for BufferSource<M> {
    type Memory = M;

    fn name(&self) -> &'static str {
        "buffer"
    }

    fn most_bytes(&self) -> usize {
        self.segment.len()
    }

    fn acquire(&self, len: usize, align: usize) -> Result<Segment, Error> {
        let fits = align.is_power_of_two() && super::fit(&self.segment, len, align).is_some();
        if len > 0 && fits && !self.taken.swap(true, Ordering::Acquire) {
            return Ok(self.segment);
        }
        Err(Error::new(ErrorKind::Exhausted, "no room in the caller's buffer")
            .with_backend(self.name())
            .with_request(len)
            .with_limit("the buffer", self.segment.len())
            .with_cure("free some blocks, or pass a larger buffer"))
    }

    unsafe fn release(&self, _: &Segment) -> Result<(), Error> {
        self.taken.store(false, Ordering::Release);
        Ok(())
    }
}
