//! Waiting for pending messages: flush and detach.

use super::buffer::SendBuffer;
use super::reentry::Inside;
use super::storage::Storage;
use crate::sync::Backoff;
use crate::tables::TableVec;
use crate::{Error, ErrorKind};

/// A flush under way, as from `MPI_Buffer_iflush`.
#[derive(Debug)]
#[must_use]
pub struct Flush<K: Send + Sync + 'static = ()> {
    buffer: SendBuffer<K>,
    horizon: u64,
}

impl<K: Send + Sync> Flush<K> {
    /// Whether every message that was pending at its start has been dropped. It does not block.
    pub fn is_complete(&self) -> bool {
        self.buffer.state().is_flushed(self.horizon)
    }
}

impl<K: Send + Sync> SendBuffer<K> {
    /// Waits for the messages that are pending now, and not for later ones. Between calls of
    /// `progress` it spins at first, and under `std` goes on to sleep.
    ///
    /// A packing callback, or a backend of the attached pool, would wait for the very message that
    /// it was called for. Under `std` it gets [`Busy`](ErrorKind::Busy), here and from a detach.
    pub fn flush(&self, progress: impl FnMut()) -> Result<(), Error> {
        self.require_outside()?;
        let flush = self.start_flush()?;
        self.wait(progress, || flush.is_complete().then_some(()));
        Ok(())
    }

    /// Starts a flush, and does not block. Beyond four at once, each may allocate a small record.
    pub fn start_flush(&self) -> Result<Flush<K>, Error> {
        // It grows and is freed outside the lock, since the side tables may use this buffer.
        let mut spare = TableVec::new(self.tables());
        loop {
            let horizon = self.state().start_flush(&mut spare)?;
            match horizon {
                Some(horizon) => return Ok(Flush { buffer: self.clone(), horizon }),
                None => spare.reserve_exact((2 * spare.capacity()).max(8))?,
            }
        }
    }

    /// Refuses new sends, waits as [`flush`](Self::flush) does for every pending one, deregisters,
    /// and returns what was attached. For an automatic buffer that is empty.
    ///
    /// Of concurrent calls one gets the storage, and the others [`WrongState`](ErrorKind::WrongState).
    /// If deregistering fails, the memory stays attached, and the call can be repeated.
    pub fn detach(&self, progress: impl FnMut()) -> Result<Storage, Error> {
        self.require_outside()?;
        let mut attachment = None;
        self.wait(progress, || self.detach_step(&mut attachment).transpose())
    }

    /// [`detach`](Self::detach), but [`WouldBlock`](ErrorKind::WouldBlock) while messages are
    /// pending. New sends are refused from the first call on.
    pub fn try_detach(&self) -> Result<Storage, Error> {
        let storage = self.detach_step(&mut None)?;
        storage.ok_or_else(|| self.state().still_pending(ErrorKind::WouldBlock))
    }

    fn require_outside(&self) -> Result<(), Error> {
        if Inside::is_inside(self.address()) {
            return Err(Error::new(ErrorKind::Busy, "the call would wait for its own caller")
                .with_cure("flush or detach once the message has been packed or dropped"));
        }
        Ok(())
    }

    fn wait<T>(&self, mut progress: impl FnMut(), mut attempt: impl FnMut() -> Option<T>) -> T {
        let (mut backoff, mut seen) = (Backoff::default(), None);
        loop {
            if let Some(result) = attempt() {
                return result;
            }
            progress();
            let released = Some(self.state().released());
            if core::mem::replace(&mut seen, released) == released {
                backoff.wait();
            } else {
                backoff = Backoff::default();
            }
        }
    }
}
