//! One thread's way to take and give bursts with no lock.
#![allow(unsafe_code)]

use core::fmt;
use core::mem::MaybeUninit;

use super::burst::{Burst, foreign};
use super::free_lists::Bin;
use super::handle::{Packet, not_held};
use super::home::HomeRef;
use crate::tables::TableBox;
use crate::{Error, ErrorKind, Host, Memory};

/// Up to 512 free packets that one thread owns, from
/// [`PacketReserve::cache`](super::PacketReserve::cache).
///
/// A burst that it can serve is a copy of its handles, with no lock or atomic operation. Any other
/// takes the reserve's lock. If the reserve is then short, the other caches' packets are taken
/// back, even those of a blocked thread, which is a system call.
///
/// Where the platform has no barrier for that, a cache holds at most a sixteenth of the reserve,
/// and gives it up at its next call.
pub struct PacketCache<K = (), M: Memory = Host> {
    bin: TableBox<Bin>,
    home: HomeRef<K, M>,
}

// SAFETY: the bin is this handle's alone, apart from what the reserve's lock guards.
unsafe impl<K: Send + Sync, M: Memory> Send for PacketCache<K, M> {}
// SAFETY: the bin changes only through `&mut self`.
unsafe impl<K: Send + Sync, M: Memory> Sync for PacketCache<K, M> {}

impl<K, M: Memory> PacketCache<K, M> {
    pub(super) fn new(home: HomeRef<K, M>) -> Result<Self, Error> {
        let bin = TableBox::new(home.tables(), Bin::new(home.lists.total()))?;
        Ok(Self { bin, home })
    }

    /// Adds up to `count` empty packets to `burst`, as far as it has room, and returns how many.
    /// It gives fewer only if every other packet is in use.
    ///
    /// A count above the whole reserve is an error, and so is another reserve's burst.
    #[inline(always)]
    pub fn take<const N: usize>(
        &mut self,
        burst: &mut Burst<K, M, N>,
        count: usize,
    ) -> Result<usize, Error> {
        let (bin, lists) = (&*self.bin, &self.home.lists);
        if !burst.is_of(&self.home) {
            return Err(foreign());
        }
        self.admit(count)?;
        // SAFETY: this is the bin's owner, and both calls give packets of the burst's home.
        Ok(unsafe {
            burst.fill(count, |out| if bin.pop(out) { out.len() } else { lists.take(bin, out) })
        })
    }

    /// Takes back every packet of `burst`. Another reserve's burst is an error, and stays as it is.
    #[inline(always)]
    pub fn give<const N: usize>(&mut self, burst: &mut Burst<K, M, N>) -> Result<(), Error> {
        if !burst.is_of(&self.home) {
            return Err(foreign());
        }
        let words = burst.take_all();
        // SAFETY: this is the bin's owner.
        unsafe {
            // A full burst is the usual case, and its length is a constant.
            let pushed = match words.first_chunk::<N>() {
                Some(all) => self.bin.push(all),
                None => self.bin.push(words),
            };
            if let Err(rest) = pushed {
                self.home.lists.give(&self.bin, rest);
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn admit(&self, count: usize) -> Result<(), Error> {
        let total = self.home.lists.total();
        if count > total {
            let error = Error::new(ErrorKind::TooLarge, "the burst is larger than its reserve");
            return Err(error.with_count_limit("the number of packets", total));
        }
        Ok(())
    }

    /// [`take`](Self::take) for the C ABI, whose packets are as [`Packet::into_raw`] makes them.
    #[doc(hidden)]
    #[inline]
    pub fn take_raw(&mut self, out: &mut [MaybeUninit<*mut u8>]) -> Result<usize, Error> {
        self.admit(out.len())?;
        let (bin, lists) = (&*self.bin, &self.home.lists);
        // SAFETY: this is the bin's owner, and both calls write that many packets, which it owns.
        unsafe {
            let count = if bin.pop(out) { out.len() } else { lists.take(bin, out) };
            for &word in out[..count].assume_init_ref() {
                Packet::<K, M>::from_word(word).into_raw();
            }
            Ok(count)
        }
    }

    /// [`give`](Self::give) for the C ABI. It takes all or none, and checks each.
    ///
    /// # Safety
    ///
    /// No other thread is using any of these packets.
    #[doc(hidden)]
    #[inline]
    pub unsafe fn give_raw(&mut self, raws: &[*mut u8]) -> Result<(), Error> {
        for (index, &raw) in raws.iter().enumerate() {
            let error = match self.home.record_at(raw) {
                Some(record) if record.is_raw() => {
                    record.set_raw(false);
                    continue;
                }
                Some(_) => not_held(),
                None => foreign(),
            };
            let done = raws[..index].iter().filter_map(|&raw| self.home.record_at(raw));
            done.for_each(|record| record.set_raw(true));
            return Err(error.with_detail(format_args!("the packet at index {index}")));
        }
        // SAFETY: this is the bin's owner, and each word was checked to be a packet of its home.
        unsafe { self.bin.push(raws).unwrap_or_else(|rest| self.home.lists.give(&self.bin, rest)) };
        Ok(())
    }
}

impl<K, M: Memory> Drop for PacketCache<K, M> {
    fn drop(&mut self) {
        // SAFETY: this is the bin's owner, which has kept it boxed and has a handle still.
        unsafe { self.home.lists.remove(&self.bin) }
    }
}

impl<K, M: Memory> fmt::Debug for PacketCache<K, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PacketCache").finish_non_exhaustive()
    }
}
