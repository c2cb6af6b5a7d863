//! Submits requests, and owns all that each refers to until its last completion.
#![allow(unsafe_code)]

use std::any::Any;
use std::cell::RefCell;
use std::collections::VecDeque;
use std::future::poll_fn;
use std::io;
use std::marker::PhantomData;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use io_uring::types::{Fd, SubmitArgs, Timespec};
use io_uring::{EnterFlags, IoUring, cqueue, opcode, squeue};
use slab::Slab;

use super::bell::Bell;
use crate::os::Process;

/// The user data of the two kinds of request that have no slot, and refer to no memory.
const BELL: u64 = u64::MAX;
const CANCEL: u64 = u64::MAX - 1;

/// In place of a descriptor, for a request that `cancel` should never meet.
pub(super) const NO_FILE: RawFd = -1;

/// What a request owns.
pub(super) trait Operation: Any {
    /// Takes in a completion, and says whether the request should go on. It must not call foreign
    /// code, drop a buffer, or move anything that the kernel may still use.
    fn complete(&mut self, _result: i32, _flags: u32) -> bool {
        true
    }
}

struct Slot {
    operation: Box<dyn Operation>,
    fd: RawFd,
    /// That of the last completion, once it has come.
    result: Option<i32>,
    waker: Option<Waker>,
    has_ticket: bool,
    /// The user has cancelled it, whether or not that came in time.
    is_cancelled: bool,
}

/// Invariant: a slot with no result stays in `slots`, or is leaked, and `in_flight` counts those.
/// Its key is its request's user data. Entries reach the kernel in order, so a cancellation cannot
/// meet a later request with the same key.
#[derive(Default)]
struct State {
    slots: Slab<Slot>,
    in_flight: usize,
    /// What the submission queue has yet to take.
    backlog: VecDeque<squeue::Entry>,
    is_bell_armed: bool,
    /// Slots whose wakers are due, or that no one waits for any more.
    completed: VecDeque<usize>,
}

/// No waker or destructor runs while `state` is borrowed.
pub(super) struct Queue {
    /// Only this value uses its two queues. Those who share it only register.
    ring: Arc<IoUring>,
    bell: Arc<Bell>,
    owner: Process,
    state: RefCell<State>,
}

/// How a request ended.
pub(super) struct Finished<O> {
    pub(super) operation: O,
    pub(super) result: io::Result<usize>,
    pub(super) is_cancelled: bool,
}

/// The claim on a request's outcome. Dropping it cancels the request.
pub(super) struct Ticket<'q, O> {
    queue: &'q Queue,
    key: usize,
    operation: PhantomData<O>,
}

fn cancellation(key: u64) -> squeue::Entry {
    opcode::AsyncCancel::new(key).build().user_data(CANCEL)
}

impl Queue {
    pub(super) fn new(ring: IoUring, bell: Arc<Bell>) -> Self {
        Self { ring: Arc::new(ring), bell, owner: Process::current(), state: RefCell::default() }
    }

    /// The ring, to register with.
    pub(super) fn ring(&self) -> &Arc<IoUring> {
        &self.ring
    }

    pub(super) fn owner(&self) -> Process {
        self.owner
    }

    pub(super) fn in_flight(&self) -> usize {
        self.state.borrow().in_flight
    }

    /// Queues the request that `prepare` makes from `operation`, which does not move afterwards.
    /// It also gives the request's file, for `cancel`.
    ///
    /// # Safety
    ///
    /// The request refers only to memory and descriptors that `operation` keeps valid and to itself.
    pub(super) unsafe fn start<O: Operation>(
        &self,
        operation: O,
        prepare: impl FnOnce(&mut O) -> (squeue::Entry, RawFd),
    ) -> Ticket<'_, O> {
        let operation = Box::new(operation);
        let mut slot = Slot {
            operation,
            fd: NO_FILE,
            result: None,
            waker: None,
            has_ticket: true,
            is_cancelled: false,
        };
        let (entry, fd) = prepare(slot.operation());
        let mut state = self.state.borrow_mut();
        let key = state.slots.insert(Slot { fd, ..slot });
        state.in_flight += 1;
        state.backlog.push_back(entry.user_data(key as u64));
        Ticket { queue: self, key, operation: PhantomData }
    }

    pub(super) fn cancel(&self, fd: RawFd) {
        let State { slots, backlog, .. } = &mut *self.state.borrow_mut();
        for (key, slot) in slots.iter_mut().filter(|(_, slot)| slot.fd == fd) {
            slot.is_cancelled = true;
            backlog.extend(slot.result.is_none().then(|| cancellation(key as u64)));
        }
    }

    /// Submits what is queued, waits for a completion or the bell, and wakes whoever has one. The
    /// caller is the process that made the ring.
    pub(super) fn turn(&self, timeout: Option<Duration>) -> io::Result<()> {
        let mut state = self.state.borrow_mut();
        if !std::mem::replace(&mut state.is_bell_armed, true) {
            let poll = opcode::PollAdd::new(Fd(self.bell.fd()), libc::POLLIN as u32);
            state.backlog.push_back(poll.build().user_data(BELL));
        }
        let may_sleep = self.bell.begin_sleep();
        let outcome =
            self.enter(&mut state, if may_sleep { timeout } else { Some(Duration::ZERO) });
        drop(state);
        // So that the wakers below make no system call.
        self.bell.reset();
        while let Some((waker, unwanted)) = self.next_completed() {
            drop(unwanted);
            waker.into_iter().for_each(Waker::wake);
        }
        self.bell.reset();
        outcome
    }

    fn next_completed(&self) -> Option<(Option<Waker>, Option<Slot>)> {
        let mut state = self.state.borrow_mut();
        let key = state.completed.pop_front()?;
        Some(match state.slots.get_mut(key) {
            Some(slot) if slot.has_ticket => (slot.waker.take(), None),
            Some(slot) if slot.result.is_some() => (None, state.slots.try_remove(key)),
            _ => (None, None),
        })
    }

    /// Hands the backlog to the kernel, and records the completions. It sleeps only if there are none.
    fn enter(&self, state: &mut State, timeout: Option<Duration>) -> io::Result<()> {
        let mut has_reaped = !state.completed.is_empty();
        loop {
            // SAFETY: only this value uses the queue, and `state` is borrowed by one call at a time.
            let mut submissions = unsafe { self.ring.submission_shared() };
            while let Some(entry) = state.backlog.front()
                // SAFETY: the entry's slot keeps what it refers to until its last completion.
                && unsafe { submissions.push(entry) }.is_ok()
            {
                state.backlog.pop_front();
            }
            let queued = submissions.len() as u32;
            drop(submissions);
            let may_sleep = state.backlog.is_empty() && !has_reaped;
            // The kernel adds the time to its clock, and the sum must not overflow.
            let timeout = timeout.map(|timeout| timeout.min(Duration::from_secs(1 << 31)));
            let submitter = self.ring.submitter();
            let entered = match if may_sleep { timeout } else { Some(Duration::ZERO) } {
                None => submitter.submit_and_wait(1),
                // SAFETY: it passes no argument, and submits only the entries pushed above.
                Some(Duration::ZERO) => unsafe {
                    submitter.enter::<()>(queued, 0, EnterFlags::GETEVENTS.bits(), None)
                },
                Some(timeout) => {
                    let timeout = Timespec::from(timeout);
                    submitter.submit_with_args(1, &SubmitArgs::new().timespec(&timeout))
                }
            };
            has_reaped |= self.reap(state);
            match entered.as_ref().map_err(io::Error::raw_os_error) {
                Ok(_) if !state.backlog.is_empty() => {}
                Ok(_) | Err(Some(libc::ETIME | libc::EINTR | libc::EBUSY | libc::EAGAIN)) => {
                    return Ok(());
                }
                Err(_) => return entered.map(drop),
            }
        }
    }

    fn reap(&self, state: &mut State) -> bool {
        // SAFETY: only this value uses the queue, and `state` is borrowed by one call at a time.
        let completions = unsafe { self.ring.completion_shared() };
        let has_any = !completions.is_empty();
        for completion in completions {
            let (key, result, flags) =
                (completion.user_data(), completion.result(), completion.flags());
            if key == BELL {
                self.bell.drain();
                state.is_bell_armed = false;
            } else if key != CANCEL {
                let slot = &mut state.slots[key as usize];
                let goes_on = slot.operation.complete(result, flags);
                if !cqueue::more(flags) {
                    slot.result = Some(result);
                    state.in_flight -= 1;
                } else if !goes_on {
                    state.backlog.push_back(cancellation(key));
                }
                state.completed.push_back(key as usize);
            }
        }
        has_any
    }

    /// Cancels every request and waits for them all. If the kernel fails that, what they own leaks.
    pub(super) fn end(&mut self) {
        // A child shares the queues, and the kernel writes only to the parent's memory.
        if !self.owner.is_current() {
            return;
        }
        let mut state = self.state.borrow_mut();
        let mut cancelled_at = None;
        while state.in_flight > 0 || state.is_bell_armed {
            // A cancellation misses a request that a kernel worker is just passing on.
            let pause = Duration::from_millis(100);
            if cancelled_at.is_none_or(|at: Instant| at.elapsed() >= pause) {
                let State { slots, backlog, .. } = &mut *state;
                let pending = slots.iter().filter(|(_, slot)| slot.result.is_none());
                backlog.extend(pending.map(|(key, _)| key as u64).chain([BELL]).map(cancellation));
                cancelled_at = Some(Instant::now());
            }
            state.completed.clear();
            if self.enter(&mut state, Some(pause)).is_err() {
                std::mem::forget(std::mem::take(&mut *state));
            }
        }
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        self.end();
    }
}

impl Slot {
    fn operation<O: Operation>(&mut self) -> &mut O {
        (&mut *self.operation as &mut dyn Any).downcast_mut().expect("a ticket has its slot's type")
    }
}

impl<O: Operation> Ticket<'_, O> {
    /// Ready with what `take` finds in the operation, or with `None` once the request has ended.
    /// `take` must keep to the rules of [`Operation::complete`].
    pub(super) fn poll<T>(
        &self,
        context: &Context<'_>,
        take: impl FnOnce(&mut O) -> Option<T>,
    ) -> Poll<Option<T>> {
        let mut state = self.queue.state.borrow_mut();
        let slot = &mut state.slots[self.key];
        let taken = take(slot.operation());
        if taken.is_some() || slot.result.is_some() {
            return Poll::Ready(taken);
        }
        if !slot.waker.as_ref().is_some_and(|old| old.will_wake(context.waker())) {
            drop(state);
            let waker = context.waker().clone();
            let _old = { self.queue.state.borrow_mut().slots[self.key].waker.replace(waker) };
        }
        Poll::Pending
    }

    /// Whether the user has cancelled the requests on its file.
    pub(super) fn is_cancelled(&self) -> bool {
        self.queue.state.borrow().slots[self.key].is_cancelled
    }

    /// Cancels the request, but not on the user's behalf. `note` may mark the operation for that.
    pub(super) fn stop(&self, note: impl FnOnce(&mut O)) {
        let mut state = self.queue.state.borrow_mut();
        note(state.slots[self.key].operation());
        state.backlog.push_back(cancellation(self.key as u64));
    }

    /// Waits for the last completion, and gives the operation back.
    pub(super) async fn finish(self) -> Finished<O> {
        poll_fn(|context| self.poll(context, |_| None::<()>)).await;
        let slot = self.queue.state.borrow_mut().slots.remove(self.key);
        std::mem::forget(self);
        let result = slot.result.expect("the request has ended");
        let operation: Box<dyn Any> = slot.operation;
        Finished {
            operation: *operation.downcast().expect("a ticket has its slot's type"),
            result: usize::try_from(result).map_err(|_| io::Error::from_raw_os_error(-result)),
            is_cancelled: slot.is_cancelled,
        }
    }
}

impl<O> Drop for Ticket<'_, O> {
    fn drop(&mut self) {
        let mut state = self.queue.state.borrow_mut();
        let slot = &mut state.slots[self.key];
        slot.has_ticket = false;
        let waker = slot.waker.take();
        let ended = slot.result.map(|_| state.slots.remove(self.key));
        if ended.is_none() {
            state.backlog.push_back(cancellation(self.key as u64));
        }
        drop(state);
        drop((waker, ended));
    }
}
