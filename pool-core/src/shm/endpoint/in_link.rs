//! One peer's ring to an endpoint, and putting its long messages together.

use alloc::collections::VecDeque;
use alloc::sync::Arc;
use alloc::vec::Vec;

use super::message::{Message, RingGuard};
use super::payload::make_room;
use crate::Error;
use crate::shm::errors::Damage;
use crate::shm::platform::Platform;
use crate::shm::ring::{Body, Peek, Reader};
use crate::shm::seats::PeerId;
use crate::shm::shared_bytes::SharedBytes;

/// Which messages a wait is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Interest {
    /// Any.
    All,
    /// Those with a callback.
    Callbacks,
    /// Those, and any that can go to a backlog.
    Backlog,
}

/// What a message in a backlog costs beside its bytes.
const BACKLOG_OVERHEAD: usize = 64;

/// A message that has been taken from its ring.
#[derive(Clone, Copy)]
pub(super) struct Arrival {
    tag: u8,
    bytes: SharedBytes,
    kind: Kind,
}

impl Arrival {
    #[inline(always)]
    pub(super) fn in_place(tag: u8, bytes: SharedBytes) -> Self {
        Self { tag, bytes, kind: Kind::InPlace }
    }

    #[inline(always)]
    pub(super) fn tag(&self) -> u8 {
        self.tag
    }
}

#[derive(Clone, Copy)]
enum Kind {
    InPlace,
    /// It is in [`PrivateMemory::whole`].
    Assembled,
    Loan(u16),
}

/// The memory outside the region that an endpoint's links share, and its bounds.
#[derive(Default)]
pub(super) struct PrivateMemory {
    /// The last long message, whose allocation serves the next.
    whole: Vec<u8>,
    is_whole_fresh: bool,
    max_message: usize,
    /// What the links' backlogs hold. No message is added once that has reached the most.
    backlog_bytes: usize,
    most_backlog_bytes: usize,
    /// The peer that a blocking send waits for.
    awaited: Option<PeerId>,
}

impl PrivateMemory {
    pub(super) fn new(max_message: usize, most_backlog_bytes: usize) -> Self {
        Self { max_message, most_backlog_bytes, ..Self::default() }
    }

    pub(super) fn backlog_bytes(&self) -> usize {
        self.backlog_bytes
    }

    pub(super) fn set_awaited(&mut self, peer: Option<PeerId>) {
        self.awaited = peer;
    }

    /// The last quarter is for the awaited peer, which may be waiting for us in turn.
    #[inline]
    fn has_room_for(&self, peer: PeerId) -> bool {
        let most = self.most_backlog_bytes;
        let kept = if self.awaited.is_none_or(|awaited| awaited == peer) { 0 } else { most / 4 };
        self.backlog_bytes < most - kept
    }

    /// Frees the room for long messages if none has come since the last call.
    pub(super) fn trim(&mut self) {
        if !core::mem::take(&mut self.is_whole_fresh) {
            self.whole = Vec::new();
        }
    }
}

/// One peer's ring to us.
pub(super) struct InLink<P: Platform> {
    reader: Reader,
    peer: PeerId,
    return_after: usize,
    /// Its next message has no callback, and waits for `recv`.
    is_stalled: bool,
    /// The sender has died or left, so the link ends when it is empty.
    is_closing: bool,
    /// The position at the last sweep.
    swept_at: u32,
    /// The pieces so far of a long message, and its length.
    pieces: Option<(Vec<u8>, usize)>,
    /// Messages taken early, so that their sender could go on while we blocked in a send.
    backlog: VecDeque<(Arrival, Vec<u8>)>,
    guard: Arc<RingGuard<P>>,
}

impl<P: Platform> InLink<P> {
    pub(super) fn new(
        reader: Reader,
        peer: PeerId,
        return_after: usize,
        guard: Arc<RingGuard<P>>,
    ) -> Self {
        Self {
            return_after: return_after.clamp(1, (reader.capacity() / 4).max(1)),
            reader,
            peer,
            is_stalled: false,
            is_closing: false,
            swept_at: 0,
            pieces: None,
            backlog: VecDeque::new(),
            guard,
        }
    }

    #[inline(always)]
    pub(super) fn peer(&self) -> PeerId {
        self.peer
    }

    /// The loans from it that the caller holds.
    pub(super) fn loan_count(&self) -> usize {
        Arc::strong_count(&self.guard) - 1
    }

    /// The most records to take in one visit, so that no peer can keep a call from returning.
    #[inline]
    pub(super) fn budget(&self) -> usize {
        self.reader.capacity() / 16
    }

    /// Hands back what is due, and takes the next message if it is a short one.
    #[inline(always)]
    pub(super) fn take_inline(&mut self, wanted: impl FnOnce(u8) -> bool) -> Peek {
        self.reader.return_credit(self.return_after);
        if !self.backlog.is_empty() {
            return Peek::Other;
        }
        let peek = self.reader.take_inline(wanted);
        match peek {
            Peek::Inline(..) => self.is_stalled = false,
            Peek::Empty if self.is_closing => return Peek::Other,
            Peek::Empty => self.reader.return_credit(1),
            Peek::Other => {}
        }
        peek
    }

    #[inline]
    pub(super) fn is_idle(&self) -> bool {
        self.reader.is_empty() && !self.is_closing && self.backlog.is_empty()
    }

    /// Whether it is idle, and has brought nothing since the last sweep.
    pub(super) fn is_quiet(&self) -> bool {
        self.reader.position() == self.swept_at && self.is_idle()
    }

    pub(super) fn mark_swept(&mut self) {
        self.swept_at = self.reader.position();
    }

    /// Has it count as busy at the next sweep.
    pub(super) fn mark_active(&mut self) {
        self.swept_at = self.reader.position().wrapping_sub(1);
    }

    /// Asks the sender to ring our bell, or to stop. Before asking, it hands back all that is due.
    pub(super) fn set_wake_flag(&mut self, raised: bool) {
        if raised {
            self.reader.return_credit(1);
        }
        self.reader.set_wake_flag(raised);
    }

    pub(super) fn start_closing(&mut self) {
        self.is_closing = true;
    }

    pub(super) fn unstall(&mut self) {
        self.is_stalled = false;
    }

    #[inline]
    pub(super) fn has_work(&self, interest: Interest, private: &PrivateMemory) -> bool {
        match interest {
            _ if !self.is_stalled => !self.is_idle(),
            Interest::All => true,
            Interest::Callbacks => false,
            Interest::Backlog => self.can_add_to_backlog(private) && !self.reader.is_empty(),
        }
    }

    #[inline]
    pub(super) fn has_backlog(&self) -> bool {
        !self.backlog.is_empty()
    }

    #[inline]
    pub(super) fn can_add_to_backlog(&self, private: &PrivateMemory) -> bool {
        self.is_stalled && private.has_room_for(self.peer)
    }

    /// Sets aside what [`read`](Self::read) has just given.
    pub(super) fn add_to_backlog(&mut self, next: Option<Arrival>, private: &mut PrivateMemory) {
        self.is_stalled = next.is_some() || self.has_backlog();
        let Some(mut arrival) = next else { return };
        let mut bytes = Vec::new();
        match arrival.kind {
            Kind::Assembled => {
                // It may have been put together in the room of a longer one.
                bytes = core::mem::take(&mut private.whole);
                bytes.shrink_to_fit();
            }
            Kind::InPlace => {
                bytes.reserve_exact(arrival.bytes.len());
                arrival.bytes.append_to(&mut bytes);
                arrival.kind = Kind::Assembled;
            }
            Kind::Loan(_) => {}
        }
        private.backlog_bytes += bytes.len() + BACKLOG_OVERHEAD;
        self.backlog.push_back((arrival, bytes));
        self.reader.return_credit(self.return_after);
    }

    pub(super) fn take_from_backlog(
        &mut self,
        wanted: &dyn Fn(u8) -> bool,
        private: &mut PrivateMemory,
    ) -> Option<Arrival> {
        let next = self.backlog.pop_front_if(|(arrival, _)| wanted(arrival.tag));
        self.is_stalled = next.is_none();
        let (arrival, bytes) = next?;
        private.backlog_bytes -= bytes.len() + BACKLOG_OVERHEAD;
        private.whole = bytes;
        Some(arrival)
    }

    /// Drops the link with its backlog.
    pub(super) fn discard(self, private: &mut PrivateMemory) {
        let costs = self.backlog.iter().map(|(_, bytes)| bytes.len() + BACKLOG_OVERHEAD);
        private.backlog_bytes -= costs.sum::<usize>();
    }

    /// The next message in the ring, unless its tag is not `wanted`. It sets `is_over` if the
    /// sender has gone and all that it sent has been delivered.
    #[inline]
    pub(super) fn read(
        &mut self,
        wanted: &dyn Fn(u8) -> bool,
        private: &mut PrivateMemory,
        is_over: &mut bool,
    ) -> Result<Option<Arrival>, Error> {
        for _ in 0..self.budget() {
            let Some(record) = self.reader.peek()? else {
                self.reader.return_credit(1);
                *is_over = self.is_closing && self.backlog.is_empty();
                break;
            };
            let ends_message = match (record.body, &self.pieces) {
                (Body::Begin(_), _) => false,
                (Body::Piece(bytes), Some((so_far, len))) => so_far.len() + bytes.len() == *len,
                _ => true,
            };
            self.is_stalled = ends_message && !wanted(record.tag);
            if self.is_stalled {
                self.reader.return_credit(1);
                break;
            }
            self.reader.consume(&record);
            let (bytes, kind) = match record.body {
                Body::Whole(bytes) if bytes.len() <= private.max_message => (bytes, Kind::InPlace),
                Body::Loan(bytes, slot) => (bytes, Kind::Loan(slot as u16)),
                Body::Begin(len) if len <= private.max_message => {
                    let mut room = core::mem::take(&mut private.whole);
                    make_room(&mut room, len)?;
                    self.pieces = Some((room, len));
                    continue;
                }
                Body::Whole(_) | Body::Begin(_) => {
                    return Err(Damage("a peer sends more than max_message").into());
                }
                Body::Piece(bytes) => {
                    let fitting =
                        self.pieces.as_mut().filter(|(it, len)| bytes.len() <= len - it.len());
                    let (so_far, _) =
                        fitting.ok_or(Damage("a peer sends a piece of no message"))?;
                    bytes.append_to(so_far);
                    self.reader.return_credit(self.return_after);
                    if !ends_message {
                        continue;
                    }
                    (private.whole, private.is_whole_fresh) = (core::mem::take(so_far), true);
                    (bytes, Kind::Assembled)
                }
            };
            // A sender abandons a long message by starting another.
            self.pieces = None;
            return Ok(Some(Arrival { tag: record.tag, bytes, kind }));
        }
        Ok(None)
    }

    /// Makes a message of what has just been taken.
    #[inline(always)]
    pub(super) fn message<'a>(
        &'a mut self,
        Arrival { tag, bytes, kind }: Arrival,
        private: &'a mut PrivateMemory,
    ) -> Message<'a, P> {
        let shared = || Message::shared(self.peer, tag, bytes);
        match kind {
            Kind::InPlace => shared(),
            Kind::Loan(slot) => shared().lent(&mut self.reader, &self.guard, slot.into()),
            Kind::Assembled => Message::private(self.peer, tag, &mut private.whole),
        }
    }
}

impl<P: Platform> Drop for InLink<P> {
    fn drop(&mut self) {
        self.guard.stop_reading();
    }
}
