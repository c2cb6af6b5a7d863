//! An array of packets that are all of one reserve.
#![allow(unsafe_code)]

use core::fmt;
use core::mem::MaybeUninit;
use core::ops::Deref;

use super::handle::Packet;
use super::home::{Home, HomeRef};
use super::word::Word;
use crate::{Error, ErrorKind, Host, Memory, Refused};

/// Up to `N` packets of one reserve, from [`PacketReserve::burst`](super::PacketReserve::burst). It
/// dereferences to a slice.
///
/// A packet's reserve is checked as it enters, so giving the burst back is one check and a copy.
/// Dropping it gives its packets back under the reserve's lock.
pub struct Burst<K = (), M: Memory = Host, const N: usize = 32> {
    home: HomeRef<K, M>,
    len: usize,
    /// The first `len` are packets of `home`, which the burst owns.
    words: [MaybeUninit<Word>; N],
}

// SAFETY: it owns packets and a handle to their home, which are `Send`.
unsafe impl<K: Send + Sync, M: Memory, const N: usize> Send for Burst<K, M, N> {}
// SAFETY: `&self` gives only `&Packet`.
unsafe impl<K: Send + Sync, M: Memory, const N: usize> Sync for Burst<K, M, N> {}

#[cold]
pub(super) fn foreign() -> Error {
    Error::new(ErrorKind::UnknownPointer, "the packet or the burst is of another reserve")
}

impl<K, M: Memory, const N: usize> Burst<K, M, N> {
    pub(super) fn new(home: HomeRef<K, M>) -> Self {
        Self { home, len: 0, words: [MaybeUninit::uninit(); N] }
    }

    #[inline(always)]
    pub(super) fn is_of(&self, home: &HomeRef<K, M>) -> bool {
        self.home.ptr() == home.ptr()
    }

    /// Lets `fill` add up to `most` packets, and returns how many it says that it did.
    ///
    /// # Safety
    ///
    /// `fill` writes that many packets of this burst's home to the front of its argument.
    #[inline(always)]
    pub(super) unsafe fn fill(
        &mut self,
        most: usize,
        fill: impl FnOnce(&mut [MaybeUninit<Word>]) -> usize,
    ) -> usize {
        // An empty burst is the usual case, and where `most` is a constant, so is the copy's length.
        let count = match self.len {
            0 => fill(&mut self.words[..most.min(N)]),
            len => fill(&mut self.words[len..][..most.min(N - len)]),
        };
        self.len += count;
        count
    }

    /// Gives all its packets up to the caller.
    #[inline(always)]
    pub(super) fn take_all(&mut self) -> &[Word] {
        // SAFETY: the first `len` words are initialised, and that is at most `N`.
        unsafe { self.words.get_unchecked(..core::mem::take(&mut self.len)).assume_init_ref() }
    }

    /// Adds a packet at the end. One of another reserve is handed back, as is one too many.
    #[inline]
    #[allow(clippy::result_large_err, reason = "the caller must get the packet back")]
    pub fn push(&mut self, packet: Packet<K, M>) -> Result<(), Refused<Packet<K, M>>> {
        let error = match self.words.get_mut(self.len) {
            _ if !packet.is_of(&self.home) => foreign(),
            None => {
                Error::new(ErrorKind::TooLarge, "the burst is full").with_count_limit("its size", N)
            }
            Some(slot) => {
                slot.write(packet.into_word());
                self.len += 1;
                return Ok(());
            }
        };
        Err(Refused { error, value: packet })
    }

    /// Removes the last packet.
    #[inline]
    pub fn pop(&mut self) -> Option<Packet<K, M>> {
        self.len = self.len.checked_sub(1)?;
        // SAFETY: the word was one of the first `len`, and no longer is.
        Some(unsafe { Packet::from_word(self.words[self.len].assume_init()) })
    }

    /// Removes every packet, first to last. Those that are not asked for are dropped.
    #[inline]
    pub fn drain(&mut self) -> impl ExactSizeIterator<Item = Packet<K, M>> {
        struct Drain<'a, K, M: Memory, const N: usize>(&'a mut Burst<K, M, N>);
        impl<K, M: Memory, const N: usize> Iterator for Drain<'_, K, M, N> {
            type Item = Packet<K, M>;

            #[inline]
            fn next(&mut self) -> Option<Self::Item> {
                self.0.pop()
            }

            fn size_hint(&self) -> (usize, Option<usize>) {
                (self.0.len, Some(self.0.len))
            }
        }
        impl<K, M: Memory, const N: usize> ExactSizeIterator for Drain<'_, K, M, N> {}
        impl<K, M: Memory, const N: usize> Drop for Drain<'_, K, M, N> {
            fn drop(&mut self) {
                self.0.clear();
            }
        }
        self.words[..self.len].reverse();
        Drain(self)
    }

    /// Lets `edit` change each packet in turn, and drops those for which it says `false`. If it puts
    /// another reserve's packet in the place of one, that is dropped too.
    #[inline]
    pub fn retain_mut(&mut self, mut edit: impl FnMut(&mut Packet<K, M>) -> bool) {
        let (words, len) = (self.words, self.take_all().len());
        // SAFETY: the burst has given these packets up, and each is made once.
        let mut rest =
            words[..len].iter().map(|word| unsafe { Packet::from_word(word.assume_init()) });
        let rest = core::cell::RefCell::new(&mut rest);
        let edit_all = || {
            while let Some(mut packet) = { rest.borrow_mut().next() } {
                if edit(&mut packet) {
                    let _ = self.push(packet);
                }
            }
        };
        crate::unwind::guarded(edit_all, || rest.borrow_mut().for_each(drop));
    }

    /// Gives every packet back, under the reserve's lock.
    pub fn clear(&mut self) {
        let home = self.home.ptr();
        if self.len > 0 {
            // SAFETY: the burst owned these packets of its home, and has given them up.
            unsafe { Home::put(home, self.take_all(), 0) }
        }
    }
}

impl<K, M: Memory, const N: usize> Deref for Burst<K, M, N> {
    type Target = [Packet<K, M>];

    #[inline]
    fn deref(&self) -> &Self::Target {
        // SAFETY: the first `len` words are packets, and a packet is laid out as its word.
        unsafe { core::slice::from_raw_parts(self.words.as_ptr().cast(), self.len) }
    }
}

impl<K, M: Memory, const N: usize> Drop for Burst<K, M, N> {
    fn drop(&mut self) {
        self.clear();
    }
}

impl<K, M: Memory, const N: usize> fmt::Debug for Burst<K, M, N> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.iter()).finish()
    }
}
