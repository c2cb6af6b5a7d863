//! What a C endpoint keeps beside the Rust one.
#![allow(unsafe_code)]

use std::cell::{RefCell, RefMut};
use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};

use pinpool::lifecycle::{Event, Layer, Lifecycle};
use pinpool::shm::{Endpoint, Loan, PeerId};
use pinpool::{Error, ErrorKind};

use crate::handle::kind;

/// One seat's way to exchange messages with the others. It is for one thread at a time.
pub struct pinpool_endpoint(pub(super) Box<RefCell<State>>);
kind!(pinpool_endpoint, Endpoint, |it| it.enter().map(drop));

pub(crate) struct State {
    pub(super) endpoint: Endpoint,
    /// The last message, if it was handed over.
    pub(super) loan: Option<Loan>,
    pub(super) departures: Arc<Departures>,
}

/// Peers that are gone and not yet reported, with no error for one that left.
#[derive(Default)]
pub(super) struct Departures {
    /// Spares each receive the lock.
    any: AtomicBool,
    queue: Mutex<VecDeque<(PeerId, Option<Error>)>>,
}

impl Departures {
    pub(super) fn change<T>(
        &self,
        change: impl FnOnce(&mut VecDeque<(PeerId, Option<Error>)>) -> T,
    ) -> T {
        let mut queue = self.queue.lock().unwrap_or_else(PoisonError::into_inner);
        let result = change(&mut queue);
        self.any.store(!queue.is_empty(), Relaxed);
        result
    }
}

impl pinpool_endpoint {
    #[inline]
    pub(crate) fn enter(&self) -> Result<RefMut<'_, State>, Error> {
        self.0
            .try_borrow_mut()
            .map_err(|_| Error::new(ErrorKind::Busy, "a call on this endpoint has not returned"))
    }
}

impl State {
    /// For calls that make progress, and so end the last message.
    #[inline]
    pub(super) fn advance(&mut self) -> &mut Endpoint {
        self.loan = None;
        &mut self.endpoint
    }

    #[inline]
    pub(super) fn has_departure(&self) -> bool {
        self.departures.any.load(Relaxed)
    }
}

/// An endpoint that is taking an event.
pub(crate) struct Part<'a>(RefMut<'a, State>);

impl<'a> Part<'a> {
    pub(crate) fn new(endpoint: &'a pinpool_endpoint) -> Result<Self, Error> {
        let mut state = endpoint.enter()?;
        state.advance();
        Ok(Self(state))
    }
}

impl Lifecycle for Part<'_> {
    fn layer(&self) -> Layer {
        self.0.endpoint.layer()
    }

    fn check(&self, event: Event) -> Result<(), Error> {
        self.0.endpoint.check(event)
    }

    unsafe fn apply(&mut self, event: Event, files: &mut dyn FnMut(&[u8])) -> Result<(), Error> {
        self.0.endpoint.apply(event, files)
    }
}
