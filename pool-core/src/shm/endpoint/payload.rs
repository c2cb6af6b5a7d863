//! What a send keeps hold of until it is over.

use alloc::boxed::Box;
use alloc::collections::VecDeque;
use alloc::vec::Vec;
use core::ops::Deref;

use crate::shm::errors::error;
use crate::shm::shared_bytes::SharedBytes;
use crate::{Error, ErrorKind, Fence};

/// Empties `vec` and gives it room for `len` bytes, a number that a peer may have chosen.
pub(super) fn make_room(vec: &mut Vec<u8>, len: usize) -> Result<(), Error> {
    vec.clear();
    if vec.capacity() < len {
        *vec = Vec::new();
    }
    vec.try_reserve_exact(len).map_err(|_| {
        error(ErrorKind::Exhausted, "there is no private memory for a message").with_request(len)
    })
}

/// The part of a message that is still to be sent.
#[derive(Clone, Copy, Debug)]
pub(super) struct Unsent<'a> {
    current: &'a [u8],
    later: &'a [&'a [u8]],
    len: usize,
    /// Whether the receiver has been told that pieces follow.
    has_begun: bool,
}

impl<'a> Unsent<'a> {
    #[inline]
    pub(super) fn of(bytes: &'a [u8]) -> Self {
        Self { current: bytes, later: &[], len: bytes.len(), has_begun: false }
    }

    #[inline]
    pub(super) fn of_parts(parts: &'a [&'a [u8]]) -> Self {
        let len = parts.iter().fold(0usize, |sum, part| sum.saturating_add(part.len()));
        Self { current: &[], later: parts, len, has_begun: false }
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub(super) fn has_begun(&self) -> bool {
        self.has_begun
    }

    #[inline]
    pub(super) fn begin(&mut self) {
        self.has_begun = true;
    }

    /// Fills `to`, which is no longer than what is left.
    #[inline]
    pub(super) fn copy_next(&mut self, mut to: SharedBytes) {
        self.len -= to.len();
        loop {
            let (now, rest) = self.current.split_at(self.current.len().min(to.len()));
            to.write(now);
            (self.current, to) = (rest, to.rest(now.len()));
            match self.later.split_first() {
                Some((next, later)) if !to.is_empty() => (self.current, self.later) = (next, later),
                _ => return,
            }
        }
    }

    /// Copies what is left into a send that can be queued.
    pub(super) fn to_pending(self, tag: u8) -> Result<Pending, Error> {
        let mut copy = Vec::new();
        make_room(&mut copy, self.len)?;
        copy.extend_from_slice(self.current);
        self.later.iter().for_each(|part| copy.extend_from_slice(part));
        Ok(Pending { has_begun: self.has_begun, ..Pending::new(tag, Payload::Copied(copy)) })
    }
}

/// A caller's callback, with what it gets back.
pub(super) trait Completion: Send {
    fn complete(self: Box<Self>, outcome: Result<(), Error>);
}

/// Bytes that a pending send owns.
pub(super) trait Owned: Completion {
    fn bytes(&self) -> &[u8];
}

pub(super) struct Bytes<T, F>(pub(super) T, pub(super) F);

impl<T: Send, F: FnOnce(T, Result<(), Error>) + Send> Completion for Bytes<T, F> {
    fn complete(self: Box<Self>, outcome: Result<(), Error>) {
        (self.1)(self.0, outcome);
    }
}

impl<T: AsRef<[u8]> + Send, F: FnOnce(T, Result<(), Error>) + Send> Owned for Bytes<T, F> {
    fn bytes(&self) -> &[u8] {
        self.0.as_ref()
    }
}

/// A buffer that has been handed over.
pub(super) trait Lent: Completion {
    fn address(&self) -> usize;

    /// The completion that leaves the buffer to its pool, to free once `fence` is complete.
    fn orphan(self: Box<Self>, fence: Box<dyn Fence>) -> Box<dyn Completion>;
}

/// The completions that are due. They run only where a panic leaves the endpoint whole.
#[derive(Default)]
pub(super) struct Completions(VecDeque<(Box<dyn Completion>, Result<(), Error>)>);

impl Completions {
    #[inline]
    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    #[inline]
    pub(super) fn push(&mut self, completion: Box<dyn Completion>, outcome: Result<(), Error>) {
        self.0.push_back((completion, outcome));
    }

    /// Runs them, and counts them.
    #[inline]
    pub(super) fn run(&mut self) -> usize {
        let each = core::iter::from_fn(|| self.0.pop_front());
        each.map(|(completion, outcome)| completion.complete(outcome)).count()
    }
}

pub(super) enum Payload {
    Copied(Vec<u8>),
    Owned(Box<dyn Owned>),
    /// A message in a send buffer, which has no callback.
    Buffered(Box<dyn Deref<Target = [u8]> + Send>),
    Loan(SharedBytes, Box<dyn Lent>),
}

/// A send in a peer's queue.
pub(super) struct Pending {
    pub(super) tag: u8,
    pub(super) payload: Payload,
    /// For bytes: how many have gone, and whether they are going in pieces.
    sent: usize,
    has_begun: bool,
}

impl Pending {
    #[inline]
    pub(super) fn new(tag: u8, payload: Payload) -> Self {
        Self { tag, payload, sent: 0, has_begun: false }
    }

    /// A send of a copy of shared bytes.
    pub(super) fn copy_of(tag: u8, bytes: SharedBytes) -> Result<Self, Error> {
        let mut copy = Vec::new();
        make_room(&mut copy, bytes.len())?;
        bytes.append_to(&mut copy);
        Ok(Self::new(tag, Payload::Copied(copy)))
    }

    /// Lets `send` take from what is left of a message of bytes. Other payloads give `None`.
    #[inline]
    pub(super) fn send_bytes<T>(&mut self, send: impl FnOnce(&mut Unsent<'_>) -> T) -> Option<T> {
        let bytes: &[u8] = match &self.payload {
            Payload::Copied(bytes) => bytes,
            Payload::Owned(owned) => owned.bytes(),
            Payload::Buffered(message) => message,
            Payload::Loan(..) => return None,
        };
        let rest = bytes.get(self.sent..).unwrap_or(&[]);
        let mut unsent = Unsent { has_begun: self.has_begun, ..Unsent::of(rest) };
        let result = send(&mut unsent);
        (self.sent, self.has_begun) = (self.sent + rest.len() - unsent.len, unsent.has_begun);
        Some(result)
    }

    /// What it counts against the limit on pending bytes.
    #[inline]
    pub(super) fn copied(&self) -> usize {
        if let Payload::Copied(bytes) = &self.payload { bytes.len() } else { 0 }
    }
}
