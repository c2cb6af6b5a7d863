//! Telling the program of peers that have left, died or broken the protocol.

use alloc::boxed::Box;
use alloc::collections::VecDeque;

use crate::shm::errors::error;
use crate::shm::seats::{PeerId, Standing};
use crate::shm::view::View;
use crate::{Error, ErrorKind};

const MOST_ERRORS: usize = 4096;

/// A peer to report, with the damage that it did, or `None` if it is merely gone.
pub(super) type Departure = (PeerId, Option<Error>);

/// The error for a peer that has no open endpoint.
#[cold]
pub(super) fn gone(view: &View, peer: PeerId) -> Error {
    let what = match view.standing(peer) {
        _ if peer.seat() >= view.header().seats => "the region has no such seat",
        Standing::Open => "the peer has stopped reading from this endpoint",
        Standing::Joined => "the peer has no endpoint",
        _ => match view.closed_itself(peer) {
            Some(true) => "the peer has left",
            Some(false) => "the peer has died",
            None => "the peer has died, or left too many tenants ago to tell",
        },
    };
    error(ErrorKind::PeerGone, what).with_detail(peer)
}

#[derive(Default)]
pub(super) struct Reports {
    /// Those that had no callback to go to.
    errors: VecDeque<(PeerId, Error)>,
    on_error: Option<Box<dyn FnMut(PeerId, Error) + Send>>,
    on_leave: Option<Box<dyn FnMut(PeerId) + Send>>,
}

impl Reports {
    pub(super) fn on_error(&mut self, callback: Box<dyn FnMut(PeerId, Error) + Send>) {
        self.on_error = Some(callback);
    }

    pub(super) fn on_leave(&mut self, callback: Box<dyn FnMut(PeerId) + Send>) {
        self.on_leave = Some(callback);
    }

    pub(super) fn take_error(&mut self) -> Option<(PeerId, Error)> {
        self.errors.pop_front()
    }

    /// Moves the callbacks, and not the errors, to a new value.
    pub(super) fn take_callbacks(&mut self) -> Self {
        let (on_error, on_leave) = (self.on_error.take(), self.on_leave.take());
        Self { errors: VecDeque::new(), on_error, on_leave }
    }

    /// Says whether a callback ran.
    pub(super) fn report(&mut self, view: &View, me: PeerId, (peer, damage): Departure) -> bool {
        if damage.is_none() && view.closed_itself(peer) == Some(true) {
            return self.on_leave.as_mut().map(|callback| callback(peer)).is_some();
        }
        let error = damage.unwrap_or_else(|| gone(view, peer));
        event!(warn, "{me}: {error}");
        if let Some(callback) = &mut self.on_error {
            callback(peer, error);
            return true;
        }
        if self.errors.len() == MOST_ERRORS {
            self.errors.pop_front();
        }
        self.errors.push_back((peer, error));
        false
    }
}
