//! Reserving space for a message, and packing it.

use super::buffer::SendBuffer;
use super::message::Message;
use crate::Error;

impl<K: Send + Sync> SendBuffer<K> {
    /// Copies `bytes` into a new message. It costs and fails as [`reserve`](Self::reserve) does.
    #[inline]
    pub fn pack(&self, bytes: &[u8], progress: impl FnMut()) -> Result<Message<K>, Error> {
        self.pack_vectored(&[bytes], progress)
    }

    /// Copies `parts`, end to end, into a new message.
    #[inline]
    pub fn pack_vectored(
        &self,
        parts: &[&[u8]],
        progress: impl FnMut(),
    ) -> Result<Message<K>, Error> {
        let len = parts.iter().fold(0usize, |sum, part| sum.saturating_add(part.len()));
        let mut message = self.reserve(len, progress)?;
        parts.iter().try_for_each(|part| message.extend_from_slice(part))?;
        Ok(message)
    }

    /// Reserves `len` bytes and lets `pack` fill them, or fewer, outside any lock. If it fails or
    /// panics, the space goes back.
    pub fn pack_with<E: From<Error>>(
        &self,
        len: usize,
        progress: impl FnMut(),
        pack: impl FnOnce(&mut Message<K>) -> Result<(), E>,
    ) -> Result<Message<K>, E> {
        self.reserve(len, progress)?.pack_with(pack)
    }

    /// Reserves `len` bytes for the caller to pack. An empty message needs no room.
    ///
    /// Where there is no room it calls `progress`, again for as long as that releases messages,
    /// and then fails with [`Exhausted`](crate::ErrorKind::Exhausted). A message that could never fit is
    /// [`TooLarge`](crate::ErrorKind::TooLarge) at once.
    ///
    /// In a circular queue this is O(1) under a lock, or amortised O(log pending messages) once
    /// the MPI model would refuse, and never allocates or calls the OS. Otherwise it costs a
    /// [`Pool::alloc`].
    ///
    /// [`Pool::alloc`]: crate::Pool::alloc
    #[inline]
    pub fn reserve(&self, len: usize, mut progress: impl FnMut()) -> Result<Message<K>, Error> {
        // A hole ends the model's guarantee, so the first try does without.
        match Message::place(self, len, false)? {
            Some(message) => Ok(message),
            None => self.retry(len, &mut progress),
        }
    }

    /// Fails as [`reserve`](Self::reserve) would with no message pending. A transport that sends
    /// at once when it can calls this first, so that misuse fails however busy the transport is.
    pub fn admit(&self, len: usize) -> Result<(), Error> {
        self.state().admit(len)
    }

    fn retry(&self, len: usize, progress: &mut dyn FnMut()) -> Result<Message<K>, Error> {
        loop {
            let released = self.state().released();
            progress();
            let freed = self.state().released() != released;
            if let Some(message) = Message::place(self, len, !freed)? {
                return Ok(message);
            }
            if !freed {
                return Err(self.state().full(len));
            }
        }
    }
}
