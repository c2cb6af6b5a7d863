//! A ring of provided buffers, and the reserve's buffers that the kernel has through it.
#![allow(unsafe_code)]

use std::cell::{Cell, RefCell};
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU16, Ordering::Release};
use std::task::Waker;

use io_uring::IoUring;
use io_uring::types::BufRingEntry;
use pinpool_core::{Buffer, Error, Readable, Reserve, Segment, Source};
use slab::Slab;

use crate::Mmap;
use crate::os::Process;

/// A feed of any key type, as its ring sees it.
pub(super) trait Refill {
    /// Gives the kernel what the reserve can spare, without waiting.
    fn refill(&self);
}

/// Invariant: each entry that the kernel has not consumed describes the buffer in `lent` whose key
/// is the entry's id. That stays there until a completion names it. `lent` has at most `count`
/// buffers, and there are at least as many entries, so no such entry is overwritten.
///
/// Each request that selects from the feed owns it, so it outlives them.
pub(super) struct Feed<K, M: Readable> {
    ring: Arc<IoUring>,
    owner: Process,
    id: Option<u16>,
    entries: Segment,
    tail: Cell<u16>,
    count: usize,
    lent: RefCell<Slab<Buffer<K, M>>>,
    reserve: Arc<Reserve<K, M>>,
    /// The reserve has refused since the feed was last full.
    was_short: Cell<bool>,
    /// The receivers that wait for it to have a buffer.
    waiting: RefCell<Slab<Waker>>,
}

impl<K, M: Readable> Feed<K, M> {
    /// An empty feed for `count` buffers, which is from 1 to 32,768.
    pub(super) fn new(
        ring: Arc<IoUring>,
        reserve: Arc<Reserve<K, M>>,
        count: usize,
    ) -> Result<Self, Error> {
        let entries =
            Mmap::new().acquire(count.next_power_of_two() * size_of::<BufRingEntry>(), 1)?;
        let (tail, lent, was_short, waiting) = Default::default();
        let owner = Process::current();
        Ok(Self { ring, owner, id: None, entries, tail, count, lent, reserve, was_short, waiting })
    }

    /// Registers it under the first id that is free, and returns that.
    pub(super) fn register(&mut self) -> io::Result<u16> {
        let (address, entries) =
            (self.entries.addr() as u64, self.count.next_power_of_two() as u16);
        for id in 0..=u16::MAX {
            // SAFETY: the entries are zeroed, and stay mapped until no request can select from them.
            match unsafe {
                self.ring.submitter().register_buf_ring_with_flags(address, entries, id, 0)
            } {
                Err(cause) if cause.raw_os_error() == Some(libc::EEXIST) => {}
                outcome => return outcome.map(|()| *self.id.insert(id)),
            }
        }
        Err(io::Error::from_raw_os_error(libc::ENOSPC))
    }

    pub(super) fn reserve(&self) -> &Reserve<K, M> {
        &self.reserve
    }

    pub(super) fn count(&self) -> usize {
        self.count
    }

    /// How many buffers the kernel has, or has used in completions that are not yet seen.
    pub(super) fn len(&self) -> usize {
        self.lent.borrow().len()
    }

    /// Gives the kernel an empty buffer, unless the feed is full.
    pub(super) fn push(&self, mut buffer: Buffer<K, M>) {
        if self.len() == self.count {
            return;
        }
        let (address, len) = (buffer.as_mut_ptr().expose_provenance(), buffer.capacity());
        let id = self.lent.borrow_mut().insert(buffer);
        let (entries, tail) = (self.entries.as_ptr().cast::<BufRingEntry>(), self.tail.get());
        self.tail.set(tail.wrapping_add(1));
        // SAFETY: the index is inside the mapping, and the kernel has consumed that entry. The tail
        // lies in a field of the first entry that no setter writes, and the kernel only reads it.
        unsafe {
            let entry = &mut *entries.add(usize::from(tail) % self.count.next_power_of_two());
            entry.set_addr(address as u64);
            entry.set_len(len.min(1 << 30) as u32);
            entry.set_bid(id as u16);
            AtomicU16::from_ptr(BufRingEntry::tail(entries).cast_mut())
                .store(self.tail.get(), Release);
        }
        if self.len() == 1 {
            let wakers: Vec<_> = self.waiting.borrow().iter().map(|(_, it)| it.clone()).collect();
            wakers.into_iter().for_each(Waker::wake);
        }
    }

    /// The buffer that a completion names.
    ///
    /// # Safety
    ///
    /// The kernel has consumed the entry with this id, and has written `len` bytes through it.
    pub(super) unsafe fn take(&self, id: u16, len: usize) -> Buffer<K, M> {
        let mut buffer = self.lent.borrow_mut().remove(id.into());
        // SAFETY: the kernel has initialised these bytes.
        unsafe { buffer.set_len(len.min(buffer.capacity())) };
        buffer
    }

    /// Replaces a receiver's waker, whose key is in `place`. It is woken when an empty feed gets a
    /// buffer.
    pub(super) fn set_waker(&self, place: &mut Option<usize>, waker: Option<Waker>) {
        let _old = place.take().map(|key| self.waiting.borrow_mut().remove(key));
        *place = waker.map(|waker| self.waiting.borrow_mut().insert(waker));
    }
}

impl<K, M: Readable> Refill for Feed<K, M> {
    fn refill(&self) {
        let missing = self.count - self.len();
        // A refusal takes back every thread's cache, which costs far more than counting.
        let is_careful = missing > 0 && self.was_short.get();
        let wanted = if is_careful { missing.min(self.reserve.available()) } else { missing };
        (0..wanted).map_while(|_| self.reserve.alloc().ok()).for_each(|buffer| self.push(buffer));
        self.was_short.set(self.len() < self.count);
    }
}

impl<K, M: Readable> Drop for Feed<K, M> {
    fn drop(&mut self) {
        // If this fails the id stays taken, so no later request selects from these entries.
        if let Some(id) = self.id.filter(|_| self.owner.is_current()) {
            let _ = self.ring.submitter().unregister_buf_ring(id);
        }
        // SAFETY: the mapping is this feed's, and no request is left that reads it.
        let _ = unsafe { Mmap::new().release(&self.entries) };
    }
}
