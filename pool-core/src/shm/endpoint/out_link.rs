//! All that an endpoint has under way to one peer: its ring, its queue and its loans.

use alloc::boxed::Box;
use alloc::collections::VecDeque;
use alloc::sync::Arc;
use alloc::vec::Vec;

use super::free_lists::FreeLists;
use super::out_ring::{OutRing, Sent};
use super::payload::{Completions, Lent, Payload, Pending};
use crate::shm::errors::Damage;
use crate::shm::ring::Writer;
use crate::{Error, Fence};

/// The parts of an endpoint that all its links use.
pub(super) struct Common {
    pub(super) free: FreeLists,
    pub(super) completions: Completions,
    pub(super) retry: Retry,
}

/// Whether a wait should end because a send that was refused may now succeed.
#[derive(Default)]
pub(super) struct Retry {
    was_refused: bool,
    is_due: bool,
}

impl Retry {
    pub(super) fn note_refusal(&mut self) {
        self.was_refused = true;
    }

    #[inline]
    pub(super) fn note_room(&mut self) {
        self.is_due = self.was_refused;
    }

    #[inline]
    pub(super) fn take(&mut self) -> bool {
        self.was_refused &= !self.is_due;
        core::mem::take(&mut self.is_due)
    }
}

pub(super) struct OutLink {
    ring: OutRing,
    /// The longest message that the peer takes.
    max_message: usize,
    pending: VecDeque<Pending>,
    /// The bytes that were copied into `pending`.
    pending_bytes: usize,
    /// By loan slot.
    loans: Vec<Option<Box<dyn Lent>>>,
    loan_count: usize,
    /// The credit when a send was last held up, until it changes.
    blocked_at: Option<u32>,
    /// A blocking send is under way, and the queue must wait for it.
    is_streaming: bool,
    /// Whether the peer has been asked to ring our bell.
    is_flag_raised: bool,
}

impl OutLink {
    pub(super) fn new(writer: Writer, max_message: usize, inline_limit: usize) -> Self {
        Self {
            ring: OutRing::new(writer, inline_limit.min(max_message)),
            max_message,
            pending: VecDeque::new(),
            pending_bytes: 0,
            loans: Vec::new(),
            loan_count: 0,
            blocked_at: None,
            is_streaming: false,
            is_flag_raised: false,
        }
    }

    #[inline(always)]
    pub(super) fn ring(&mut self) -> &mut OutRing {
        &mut self.ring
    }

    #[inline]
    pub(super) fn writer(&self) -> &Writer {
        self.ring.writer()
    }

    #[inline]
    pub(super) fn max_message(&self) -> usize {
        self.max_message
    }

    #[inline]
    pub(super) fn pending_count(&self) -> usize {
        self.pending.len()
    }

    #[inline]
    pub(super) fn pending_bytes(&self) -> usize {
        self.pending_bytes
    }

    #[inline]
    pub(super) fn loan_count(&self) -> usize {
        self.loan_count
    }

    /// Whether a new message would be next in line.
    #[inline]
    pub(super) fn is_clear(&self) -> bool {
        self.pending.is_empty() && !self.is_streaming
    }

    /// Whether a queued send is next in line.
    #[inline]
    pub(super) fn can_drain(&self) -> bool {
        !self.pending.is_empty() && !self.is_streaming
    }

    /// Whether it waits for the peer to hand something back.
    #[inline]
    pub(super) fn is_waiting(&self) -> bool {
        !self.pending.is_empty() || self.loan_count != 0 || self.blocked_at.is_some()
    }

    /// Starts to wait for more credit.
    pub(super) fn block(&mut self) {
        self.blocked_at = Some(self.writer().credit());
    }

    pub(super) fn set_streaming(&mut self, is_streaming: bool) {
        (self.is_streaming, self.blocked_at) =
            (is_streaming, self.blocked_at.filter(|_| is_streaming));
    }

    #[inline]
    pub(super) fn set_wake_flag(&mut self, raised: bool) {
        if core::mem::replace(&mut self.is_flag_raised, raised) || raised {
            self.writer().set_wake_flag(raised);
        }
    }

    #[inline]
    pub(super) fn enqueue(&mut self, pending: Pending) {
        self.pending_bytes += pending.copied();
        self.pending.push_back(pending);
    }

    /// Sends the head of the queue, which is left there unless all of it goes.
    pub(super) fn push_pending(
        &mut self,
        common: &mut Common,
        is_exhausted: bool,
    ) -> Result<Sent, Damage> {
        let (ring, free, mut loan_slot) = (&mut self.ring, &mut common.free, 0);
        let Some(head) = self.pending.front_mut() else { return Ok(Sent::All) };
        let tag = head.tag;
        if let Some(sent) = head.send_bytes(|unsent| ring.push(tag, unsent, free, is_exhausted)) {
            if sent != Ok(Sent::All) {
                return sent;
            }
        } else if !ring.make_room(Writer::REFERENCE_LEN, free)? {
            return Ok(Sent::Blocked);
        } else if let Payload::Loan(bytes, _) = head.payload {
            if ring.writer().needs_loan_table() {
                return Ok(Sent::NeedsLoanTable);
            }
            let Some(slot) = ring.writer_mut().lend(tag, bytes) else { return Ok(Sent::Blocked) };
            loan_slot = slot;
        }
        let Some(head) = self.pending.pop_front() else { return Ok(Sent::All) };
        self.pending_bytes -= head.copied();
        common.retry.note_room();
        match head.payload {
            Payload::Owned(owned) => common.completions.push(owned, Ok(())),
            Payload::Loan(_, lent) => {
                if self.loans.len() <= loan_slot {
                    self.loans.resize_with(loan_slot + 1, || None);
                }
                self.loans[loan_slot] = Some(lent);
                self.loan_count += 1;
            }
            Payload::Copied(_) | Payload::Buffered(_) => {}
        }
        Ok(Sent::All)
    }

    /// Takes in the loans that have come back, and the credit if it is waiting for that.
    #[inline]
    pub(super) fn collect(&mut self, common: &mut Common) -> Result<(), Damage> {
        let mut outcome = self.ring.writer_mut().collect(|slot| {
            if let Some(lent) = self.loans[slot].take() {
                self.loan_count -= 1;
                common.completions.push(lent, Ok(()));
            }
        });
        if let Some(credit) = self.blocked_at {
            outcome = outcome.and(self.ring.free_credited(&mut common.free));
            if self.writer().credit() != credit {
                self.blocked_at = None;
                common.retry.note_room();
            }
        }
        outcome
    }

    /// [`collect`](Self::collect) for a link that has failed, which waits only for its loans.
    pub(super) fn collect_loans(&mut self, common: &mut Common) {
        self.blocked_at = None;
        let _ = self.collect(common);
    }

    /// Whether a send that was held up can go on, or would find damage.
    #[inline]
    pub(super) fn can_go_on(&mut self) -> bool {
        let Some(credit) = self.blocked_at else { return self.can_drain() };
        self.ring.writer_mut().refresh().is_err() || self.writer().credit() != credit
    }

    /// Empties the queue. The receiver drops a message that it has only part of.
    pub(super) fn take_pending(&mut self) -> VecDeque<Pending> {
        (self.pending_bytes, self.blocked_at) = (0, None);
        core::mem::take(&mut self.pending)
    }

    /// Fails the loans and frees the fragments, since the peer is done with the ring.
    pub(super) fn end(mut self, common: &mut Common, why: &Error) {
        self.collect_loans(common);
        for lent in self.loans.into_iter().flatten() {
            common.completions.push(lent, Err(why.clone()));
        }
        self.ring.free_all(&mut common.free);
    }

    /// Fails the loans while the peer may still use them. `fence` is given each slot and address.
    pub(super) fn orphan_loans(
        mut self,
        common: &mut Common,
        why: &Error,
        fence: impl Fn(Arc<Writer>, usize, usize) -> Box<dyn Fence>,
    ) {
        self.collect_loans(common);
        let writer = Arc::new(self.ring.into_writer());
        for (slot, lent) in self.loans.into_iter().enumerate() {
            let Some(lent) = lent else { continue };
            let fence = fence(writer.clone(), slot, lent.address());
            common.completions.push(lent.orphan(fence), Err(why.clone()));
        }
    }
}

impl Common {
    /// Fails sends that were queued. Dropping a buffered message may call a pool's backends, which
    /// may panic, so that comes last here, and this comes last in its callers.
    pub(super) fn fail(&mut self, sends: impl IntoIterator<Item = Pending>, why: &Error) {
        let mut buffered = Vec::new();
        for pending in sends {
            match pending.payload {
                Payload::Owned(owned) => self.completions.push(owned, Err(why.clone())),
                Payload::Loan(_, lent) => self.completions.push(lent, Err(why.clone())),
                Payload::Buffered(message) => buffered.push(message),
                Payload::Copied(_) => {}
            }
        }
        drop(buffered);
    }
}
