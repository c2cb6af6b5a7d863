//! What a send buffer's lock guards: its stage, and which messages are pending.

use core::ptr::NonNull;

use super::queue::{Entry, Queue};
use super::storage::OVERHEAD;
use crate::lifecycle::{Event, Phase};
use crate::tables::TableVec;
use crate::{Error, ErrorKind, SideTables};

/// A send buffer's counts at one moment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct SendBufferStats {
    /// The size of the attached buffer, which is 0 if there is none or it is automatic.
    pub attached_bytes: usize,
    /// The messages not yet dropped.
    pub pending: usize,
    /// Their capacities, plus [`OVERHEAD`] for each one in a circular queue.
    pub used_bytes: usize,
    /// The most that `used_bytes` has been.
    pub peak_bytes: usize,
    /// The messages ever given space.
    pub messages: u64,
    /// The sends that failed for lack of room.
    pub refused: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stage {
    Detached,
    Attached,
    /// New sends are refused, and pending ones awaited.
    Detaching,
}

/// No message is pending while the attachment is changing, and none is opened.
pub(super) struct State {
    stage: Stage,
    phase: Phase,
    /// One thread is changing the attachment, outside the lock.
    is_changing: bool,
    is_half_deregistered: bool,
    /// Counts attachments, so that a detach that waited does not take a later one.
    attachments: u64,
    generation: u64,
    /// Absent unless memory is attached, and no sub-allocator divides it.
    queue: Option<Queue>,
    stats: SendBufferStats,
    /// Messages are numbered as they are opened.
    opened: u64,
    /// The messages that had space and gave it back.
    released: u64,
    flushes: TableVec<OpenFlush>,
}

/// A flush that is not complete.
#[derive(Clone, Copy)]
pub(super) struct OpenFlush {
    /// It waits for the messages numbered below this.
    horizon: u64,
    left: usize,
}

/// A message with its address in the queue, if it has one there, or `None` for lack of room.
pub(super) type Opened<T> = Result<Option<(T, Option<NonNull<u8>>)>, Error>;

/// What it takes to [`close`](State::close) a pending message.
pub(super) struct Pending {
    number: u64,
    /// The bytes that it has been charged for.
    capacity: usize,
    entry: Option<Entry>,
}

impl Pending {
    #[inline]
    pub(super) fn capacity(&self) -> usize {
        self.capacity
    }
}

impl State {
    pub(super) fn new(tables: SideTables) -> Result<Self, Error> {
        let mut flushes = TableVec::new(tables);
        flushes.reserve_exact(4)?;
        Ok(Self {
            stage: Stage::Detached,
            phase: Phase::Running,
            is_changing: false,
            is_half_deregistered: false,
            attachments: 0,
            generation: 0,
            queue: None,
            stats: SendBufferStats::default(),
            opened: 0,
            released: 0,
            flushes,
        })
    }

    pub(super) fn stats(&self) -> SendBufferStats {
        self.stats
    }

    pub(super) fn generation(&self) -> u64 {
        self.generation
    }

    pub(super) fn released(&self) -> u64 {
        self.released
    }

    #[inline]
    fn require_attached(&self) -> Result<(), Error> {
        self.phase.require_running()?;
        if self.stage == Stage::Detached {
            return Err(not_attached());
        }
        Ok(())
    }

    /// Whether a message of `len` bytes could be taken, given time.
    #[inline]
    pub(super) fn admit(&self, len: usize) -> Result<(), Error> {
        self.require_attached()?;
        if self.stage == Stage::Detaching || self.is_changing {
            return Err(Error::new(ErrorKind::WrongState, "the send buffer is being detached"));
        }
        if self.is_half_deregistered {
            return Err(Error::new(ErrorKind::WrongState, "deregistering the send buffer failed")
                .with_cure("repeat the checkpoint, or detach"));
        }
        let (size, attached) = (self.size_of(len), self.stats.attached_bytes);
        if size > attached && attached != 0 {
            return Err(Error::new(ErrorKind::TooLarge, "the message and its overhead cannot fit")
                .with_request(size)
                .with_limit("the send buffer", attached)
                .with_cure("attach a larger buffer"));
        }
        Ok(())
    }

    /// The space that a message of `len` bytes takes.
    #[inline]
    fn size_of(&self, len: usize) -> usize {
        len.saturating_add(if len != 0 && self.queue.is_some() { OVERHEAD } else { 0 })
    }

    /// Counts a message as pending, unless the queue has no room for it. If it gets no address and
    /// is not empty, the caller takes its space from a pool, and has it [`charge`](Self::charge)d.
    #[inline]
    pub(super) fn open(&mut self, len: usize, any_hole: bool) -> Opened<Pending> {
        self.admit(len)?;
        // Empty messages need no memory, so forgetting them could otherwise wrap the count.
        if self.stats.pending == usize::MAX {
            return Err(self.too_many());
        }
        let mut placed = None;
        match &mut self.queue {
            // The model gives it an entry, and later ones have to land where the model's do.
            Some(queue) if len == 0 => queue.skip(OVERHEAD),
            Some(queue) => match queue.insert(len + OVERHEAD, any_hole) {
                None => return Ok(None),
                some => placed = some,
            },
            None => {}
        }
        let (number, (entry, ptr)) = (self.opened, placed.unzip());
        self.opened += 1;
        self.stats.pending += 1;
        let mut pending = Pending { number, capacity: 0, entry };
        if ptr.is_some() || len == 0 {
            self.charge(&mut pending, len);
        }
        Ok(Some((pending, ptr)))
    }

    /// Counts the space that an open message got.
    #[inline]
    pub(super) fn charge(&mut self, message: &mut Pending, len: usize) {
        message.capacity = len;
        self.stats.messages += 1;
        self.stats.used_bytes += self.size_of(len);
        self.stats.peak_bytes = self.stats.peak_bytes.max(self.stats.used_bytes);
    }

    /// Takes a message that is about to be closed out of the queue, as if it had never come.
    pub(super) fn undo(&mut self, message: &mut Pending) {
        if let Some(queue) = self.queue.as_mut().filter(|_| message.number + 1 == self.opened) {
            message.entry.take().into_iter().for_each(|entry| queue.remove(entry));
            queue.rewind();
        }
    }

    /// Ends a message, once.
    #[inline]
    pub(super) fn close(&mut self, message: &mut Pending) {
        self.stats.pending -= 1;
        self.stats.used_bytes -= self.size_of(message.capacity);
        self.released += u64::from(message.capacity != 0);
        if let Some(queue) = &mut self.queue {
            if let Some(entry) = message.entry.take() {
                queue.remove(entry);
            }
            if self.stats.pending == 0 {
                queue.restart();
            }
        }
        for index in (0..self.flushes.len()).rev() {
            let flush = &mut self.flushes[index];
            flush.left -= usize::from(message.number < flush.horizon);
            if flush.left == 0 {
                let last = self.flushes.len() - 1;
                self.flushes.swap(index, last);
                self.flushes.pop();
            }
        }
    }

    /// Starts to wait for the messages now pending, and returns the flush's horizon. It allocates
    /// nothing: a full list moves into `spare`, or if that is too small the result is `None`.
    pub(super) fn start_flush(
        &mut self,
        spare: &mut TableVec<OpenFlush>,
    ) -> Result<Option<u64>, Error> {
        self.require_attached()?;
        let flush = OpenFlush { horizon: self.opened, left: self.stats.pending };
        if flush.left != 0
            && self.is_flushed(flush.horizon)
            && !self.flushes.push_within_capacity(flush)
        {
            if spare.capacity() <= self.flushes.len() {
                return Ok(None);
            }
            self.flushes.iter().chain([&flush]).for_each(|it| _ = spare.push_within_capacity(*it));
            core::mem::swap(&mut self.flushes, spare);
        }
        Ok(Some(flush.horizon))
    }

    pub(super) fn is_flushed(&self, horizon: u64) -> bool {
        self.flushes.iter().all(|flush| flush.horizon != horizon)
    }

    pub(super) fn check_attach(&self) -> Result<(), Error> {
        self.phase.require_running()?;
        if self.stage != Stage::Detached || self.is_changing {
            return Err(Error::new(ErrorKind::AlreadyExists, "a send buffer is attached already")
                .with_cure("detach it first"));
        }
        Ok(())
    }

    /// Refuses new sends, and says whether none is pending. `attachment` remembers which one the
    /// caller set out to detach.
    pub(super) fn start_detach(&mut self, attachment: &mut Option<u64>) -> Result<bool, Error> {
        self.require_attached()?;
        if *attachment.get_or_insert(self.attachments) != self.attachments {
            return Err(not_attached());
        }
        // The caller may be the registrar that the change is calling, so it must not wait.
        if self.is_changing {
            return Err(Error::new(ErrorKind::WrongState, "the send buffer is being deregistered"));
        }
        self.stage = Stage::Detaching;
        Ok(self.stats.pending == 0)
    }

    pub(super) fn phase_after(&self, event: Event) -> Result<Phase, Error> {
        let phase = self.phase.after(event)?;
        if self.stats.pending != 0 {
            return Err(self.still_pending(ErrorKind::Busy));
        }
        if self.is_changing {
            return Err(Error::new(ErrorKind::Busy, "a send buffer is being attached or detached"));
        }
        Ok(phase)
    }

    pub(super) fn begin_change(&mut self) {
        assert!(!self.is_changing && self.stats.pending == 0);
        self.is_changing = true;
    }

    /// Records how a change ended. Unless the keys are usable, no message is admitted.
    pub(super) fn end_change(&mut self, outcome: Outcome, are_keys_usable: bool) {
        (self.is_changing, self.is_half_deregistered) = (false, !are_keys_usable);
        match outcome {
            Outcome::Failed => {}
            Outcome::Attached(queue, bytes) => {
                (self.stage, self.queue, self.stats.attached_bytes) =
                    (Stage::Attached, queue, bytes);
                self.attachments += 1;
                self.generation += 1;
            }
            Outcome::Detached(phase) => {
                (self.stage, self.queue, self.stats.attached_bytes) = (Stage::Detached, None, 0);
                self.phase = phase;
            }
            Outcome::Registered => {
                self.phase = Phase::Running;
                self.generation += 1;
            }
            Outcome::Entered(phase) => self.phase = phase,
        }
    }

    pub(super) fn count_refusal(&mut self) {
        self.stats.refused += 1;
    }

    #[cold]
    fn too_many(&mut self) -> Error {
        self.count_refusal();
        Error::new(ErrorKind::Exhausted, "too many messages are pending")
            .with_count_limit("the most", usize::MAX)
            .with_cure("drop each message once it is sent")
    }

    #[cold]
    pub(super) fn full(&mut self, len: usize) -> Error {
        self.count_refusal();
        Error::new(ErrorKind::Exhausted, "the send buffer has no room for the message")
            .with_request(self.size_of(len))
            .with_limit("the send buffer", self.stats.attached_bytes)
            .with_usage(self.stats.used_bytes)
            .with_cure("let sends complete, or attach a larger buffer")
    }

    #[cold]
    pub(super) fn still_pending(&self, kind: ErrorKind) -> Error {
        Error::new(kind, "a buffered send is still pending")
            .with_count_limit("the number of messages allowed", 0)
            .with_usage(self.stats.pending)
            .with_cure("flush the send buffer first")
    }
}

#[cold]
fn not_attached() -> Error {
    Error::new(ErrorKind::WrongState, "no send buffer is attached")
}

/// How a change of the attachment ended.
pub(super) enum Outcome {
    Failed,
    /// With the queue, if there is one, and the bytes.
    Attached(Option<Queue>, usize),
    Detached(Phase),
    /// The attached memory has new keys, after a checkpoint.
    Registered,
    Entered(Phase),
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn forgotten_empty_messages_never_wrap_the_count() {
        let mut state = State::new(SideTables::global()).unwrap();
        state.end_change(Outcome::Attached(None, 0), true);
        state.stats.pending = usize::MAX - 1;
        let (mut last, _) = state.open(0, false).unwrap().unwrap();
        assert_eq!(state.open(0, false).err().unwrap().kind(), ErrorKind::Exhausted);
        assert_eq!((state.stats.pending, state.stats.refused), (usize::MAX, 1));
        state.close(&mut last);
        assert!(state.open(0, false).is_ok() && !state.start_detach(&mut None).unwrap());
    }
}
