//! The send buffer's handle, and what is attached to it.
//!
//! The attachment is read without the lock by whoever has a [`Ticket`], and written by the one
//! thread that has a [`Change`]. The state never lets both exist at once.
#![allow(unsafe_code)]

use core::cell::UnsafeCell;
use core::fmt;
use core::ptr::NonNull;

use super::queue::Queue;
use super::state::{Opened, Outcome, Pending, SendBufferStats, State};
use super::storage::{Headers, Registered, Registering, Storage};
use crate::lifecycle::{Event, Layer, Lifecycle, Phase};
use crate::source::BufferSource;
use crate::sync::{Mutex, MutexGuard};
use crate::tables::Counted;
use crate::{Error, ErrorKind, Host, Pool, Segment, SideTables};

/// Holds copies of outgoing messages until their sends complete. Clones share one buffer.
///
/// `progress`, wherever it appears, is the transport's way to complete sends and drop their
/// messages. It runs outside any lock, and may use this buffer.
///
/// ```
/// use pinpool_core::bsend::{OVERHEAD, SendBuffer};
/// use std::collections::VecDeque;
///
/// let buffer = SendBuffer::builder().build()?;
/// buffer.attach(vec![0; 2 * (5 + OVERHEAD)])?;
///
/// let (mut in_flight, mut sent) = (VecDeque::new(), Vec::new());
/// for word in [b"alpha", b"bravo", b"delta"] {
///     let message = buffer.pack(word, || sent.extend(in_flight.pop_front().map(send)))?;
///     in_flight.push_back(message);
/// }
/// let storage = buffer.detach(|| sent.extend(in_flight.pop_front().map(send)))?;
/// assert_eq!(sent, [b"alpha", b"bravo", b"delta"]);
/// assert_eq!(storage.len(), 2 * (5 + OVERHEAD));
///
/// fn send(message: pinpool_core::bsend::Message) -> Vec<u8> {
///     message.to_vec()
/// }
/// # Ok::<(), pinpool_core::Error>(())
/// ```
pub struct SendBuffer<K: Send + Sync + 'static = ()>(Counted<Inner<K>>);

struct Inner<K: Send + Sync + 'static> {
    state: Mutex<State>,
    attachment: UnsafeCell<Option<Attachment<K>>>,
    /// Absent where the keys come from a pool alone.
    registering: Option<Registering<K>>,
    sub_allocator: Option<&'static str>,
    tables: SideTables,
}

// SAFETY: the state keeps the attachment's readers apart from its one writer.
unsafe impl<K: Send + Sync> Sync for Inner<K> {}

#[allow(clippy::large_enum_variant, reason = "a send buffer has only one")]
pub(super) enum Attachment<K: Send + Sync + 'static> {
    Memory {
        /// Divides the storage, in place of the queue. Declared first, to be dropped first.
        divider: Option<Pool>,
        memory: Registered<K>,
    },
    Automatic(Pool<K>),
}

impl<K: Send + Sync> SendBuffer<K> {
    pub(super) fn new(
        registering: Option<Registering<K>>,
        sub_allocator: Option<&'static str>,
        tables: SideTables,
    ) -> Result<Self, Error> {
        let (state, attachment) = (Mutex::new(State::new(tables)?), UnsafeCell::new(None));
        Counted::new(tables, Inner { state, attachment, registering, sub_allocator, tables })
            .map(Self)
    }

    /// Nothing of the caller's runs under this lock.
    #[inline]
    pub(super) fn state(&self) -> MutexGuard<'_, State> {
        self.0.state.lock()
    }

    /// The same for all its clones.
    #[inline]
    pub(super) fn address(&self) -> usize {
        core::ptr::from_ref::<Inner<K>>(&self.0).addr()
    }

    pub(super) fn tables(&self) -> SideTables {
        self.0.tables
    }

    /// Its counts. This takes the lock, briefly.
    pub fn stats(&self) -> SendBufferStats {
        self.state().stats()
    }

    /// A number that rises whenever attached memory is registered, so that its keys are new.
    pub fn generation(&self) -> u64 {
        self.state().generation()
    }

    /// Attaches memory, and registers it if there is a registrar. It is not touched yet.
    ///
    /// A second buffer is [`AlreadyExists`](ErrorKind::AlreadyExists), and an empty one is
    /// [`InvalidArgument`](ErrorKind::InvalidArgument). After an error `storage` is dropped.
    pub fn attach(&self, storage: impl Into<Storage>) -> Result<(), Error> {
        let storage = storage.into();
        let len = storage.len();
        let Some(base) = NonNull::new(storage.as_ptr()).filter(|_| len != 0) else {
            return Err(Error::invalid("there is nothing to attach: the buffer is null or empty"));
        };
        if len > isize::MAX as usize || base.addr().checked_add(len).is_none() {
            return Err(Error::invalid("the buffer runs past the end of memory").with_request(len));
        }
        let mut memory = Registered::new(storage);
        let mut change = self.begin_attach()?;
        let divider = self.0.sub_allocator.map(|name| {
            // SAFETY: the storage outlives every block, since each is a pending message.
            let source = unsafe { BufferSource::<Host>::from_segment(Segment::new(base, len)) };
            // With no thread's cache, the space that one thread releases is there for all.
            let pool = Pool::builder(source).sub_allocator(name).thread_cache_size(0);
            pool.side_tables(self.0.tables).build()
        });
        let divider = divider.transpose()?;
        memory.register(self.0.registering()?)?;
        // SAFETY: a detach drops the queue before it returns the storage. The queue follows only
        // the links that it wrote, and puts entries only in the room between them.
        let queue = divider.is_none().then(|| Queue::new(unsafe { Headers::new(base, len) }));
        *change.attachment() = Some(Attachment::Memory { divider, memory });
        change.outcome = Outcome::Attached(queue, len);
        Ok(())
    }

    /// Takes each message's space, and its keys, from `pool`, as `MPI_BUFFER_AUTOMATIC` does.
    pub fn attach_automatic(&self, pool: Pool<K>) -> Result<(), Error> {
        let mut change = self.begin_attach()?;
        *change.attachment() = Some(Attachment::Automatic(pool));
        change.outcome = Outcome::Attached(None, 0);
        Ok(())
    }

    fn begin_attach(&self) -> Result<Change<'_, K>, Error> {
        let state = self.state();
        state.check_attach()?;
        Ok(Change::begin(&self.0, state))
    }

    /// Refuses new sends, and detaches unless one is pending. `attachment` starts as `None`.
    pub(super) fn detach_step(
        &self,
        attachment: &mut Option<u64>,
    ) -> Result<Option<Storage>, Error> {
        let mut state = self.state();
        if !state.start_detach(attachment)? {
            return Ok(None);
        }
        Change::begin(&self.0, state).detach(Phase::Running).map(Some)
    }

    /// [`State::open`], with a ticket that closes the message when it is dropped.
    #[inline]
    pub(super) fn open(&self, len: usize, any_hole: bool) -> Opened<Ticket<K>> {
        let opened = self.state().open(len, any_hole)?;
        Ok(opened.map(|(pending, ptr)| (Ticket { buffer: self.clone(), pending }, ptr)))
    }
}

/// Every event is refused while a message is pending. Attached memory stays attached across a
/// checkpoint, and is dropped on `Terminate`. An automatic buffer's pool takes events on its own.
impl<K: Send + Sync> Lifecycle for SendBuffer<K> {
    fn layer(&self) -> Layer {
        Layer::Transport
    }

    fn check(&self, event: Event) -> Result<(), Error> {
        self.state().phase_after(event).map(drop)
    }

    unsafe fn apply(&mut self, event: Event, _: &mut dyn FnMut(&[u8])) -> Result<(), Error> {
        let state = self.state();
        let phase = state.phase_after(event)?;
        let mut change = Change::begin(&self.0, state);
        change.outcome = match (phase, change.attachment()) {
            (Phase::Terminated, _) => return change.detach(phase).map(drop),
            (Phase::Checkpointed, Some(Attachment::Memory { memory, .. })) => {
                memory.deregister(self.0.registering()?)?;
                Outcome::Entered(phase)
            }
            (Phase::Running, Some(Attachment::Memory { memory, .. })) => {
                memory.register(self.0.registering()?)?;
                Outcome::Registered
            }
            _ => Outcome::Entered(phase),
        };
        Ok(())
    }
}

impl<K: Send + Sync> Clone for SendBuffer<K> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<K: Send + Sync> fmt::Debug for SendBuffer<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("SendBuffer").field(&self.stats()).finish()
    }
}

impl<K: Send + Sync> Inner<K> {
    fn registering(&self) -> Result<&Registering<K>, Error> {
        self.registering.as_ref().ok_or_else(|| {
            Error::new(ErrorKind::Unsupported, "this send buffer takes its keys from a pool")
                .with_cure("build it with a registrar to attach memory")
        })
    }
}

impl<K: Send + Sync> Drop for Inner<K> {
    fn drop(&mut self) {
        if let (Some(Attachment::Memory { memory, .. }), Some(registering)) =
            (self.attachment.get_mut(), &self.registering)
        {
            // If this fails, the storage is not freed.
            let _ = memory.deregister(registering);
        }
    }
}

/// Keeps one message pending, and so the attachment as it is.
pub(super) struct Ticket<K: Send + Sync + 'static> {
    buffer: SendBuffer<K>,
    pending: Pending,
}

impl<K: Send + Sync> Ticket<K> {
    #[inline]
    pub(super) fn buffer(&self) -> &SendBuffer<K> {
        &self.buffer
    }

    #[inline]
    pub(super) fn attachment(&self) -> Option<&Attachment<K>> {
        // SAFETY: no `Change` begins while a message is pending.
        unsafe { (*self.buffer.0.attachment.get()).as_ref() }
    }

    #[inline]
    pub(super) fn capacity(&self) -> usize {
        self.pending.capacity()
    }

    /// Counts `len` bytes that it has got from a pool.
    pub(super) fn charge(&mut self, len: usize) {
        self.buffer.state().charge(&mut self.pending, len);
    }

    /// [`State::undo`]. The message's bytes are not used again.
    #[cold]
    pub(super) fn undo(&mut self) {
        self.buffer.state().undo(&mut self.pending);
    }
}

impl<K: Send + Sync> Drop for Ticket<K> {
    #[inline]
    fn drop(&mut self) {
        self.buffer.state().close(&mut self.pending);
    }
}

/// The right to write the attachment, while the lock is free. It records its outcome when it is
/// dropped, so also after an error or a panic.
struct Change<'a, K: Send + Sync + 'static> {
    inner: &'a Inner<K>,
    outcome: Outcome,
}

impl<'a, K: Send + Sync> Change<'a, K> {
    fn begin(inner: &'a Inner<K>, mut state: MutexGuard<'_, State>) -> Self {
        state.begin_change();
        Self { inner, outcome: Outcome::Failed }
    }

    fn attachment(&mut self) -> &mut Option<Attachment<K>> {
        // SAFETY: there is no ticket and no other `Change`, and the state gives out neither.
        unsafe { &mut *self.inner.attachment.get() }
    }

    /// Deregisters what is attached, and takes it. After an error it is still there.
    fn detach(mut self, phase: Phase) -> Result<Storage, Error> {
        let inner = self.inner;
        if let Some(Attachment::Memory { memory, .. }) = self.attachment() {
            memory.deregister(inner.registering()?)?;
        }
        let attachment = self.attachment().take();
        self.outcome = Outcome::Detached(phase);
        drop(self);
        Ok(match attachment {
            Some(Attachment::Memory { divider, memory }) => {
                drop(divider);
                memory.into_storage()
            }
            _ => Storage::none(),
        })
    }
}

impl<K: Send + Sync> Drop for Change<'_, K> {
    fn drop(&mut self) {
        let are_keys_usable = match self.attachment() {
            Some(Attachment::Memory { memory, .. }) => memory.is_usable(),
            _ => true,
        };
        let outcome = core::mem::replace(&mut self.outcome, Outcome::Failed);
        self.inner.state.lock().end_change(outcome, are_keys_usable);
    }
}
