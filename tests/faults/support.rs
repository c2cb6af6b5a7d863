//! What the scenarios share: things that a callback may take or give back, and checkpoints.

use std::cell::RefCell;
use std::rc::Rc;

use pinpool::lifecycle::{Event, Lifecycle};
use pinpool::{Buffer, Error, ErrorKind, Mode};
use pinpool_sweep::fault::{attempt, step};
use pinpool_sweep::ledger::{self, Use};

use crate::backends::Keys;

pub const KIB: usize = 1 << 10;

/// Declares tests, each of which sweeps a scenario.
macro_rules! sweeps {
    ($($name:ident: $scenario:expr;)+) => {
        mod sweep {
            use super::*;
            $(#[test]
            fn $name() {
                pinpool_sweep::sweep(true, || $scenario);
            })+
        }
    };
}
pub(crate) use sweeps;

/// Things that a scenario and its callbacks both reach. Nothing is dropped while it is borrowed.
pub struct Shelf<T>(Rc<RefCell<Vec<T>>>);

impl<T> Shelf<T> {
    pub fn new() -> Self {
        Self(Rc::default())
    }

    pub fn put(&self, things: impl IntoIterator<Item = T>) {
        things.into_iter().for_each(|thing| self.0.borrow_mut().push(thing));
    }

    pub fn take(&self) -> Option<T> {
        self.0.borrow_mut().pop()
    }

    /// Drops everything, and goes on after a panic.
    pub fn clear(&self) {
        std::iter::from_fn(|| self.take()).for_each(discard);
    }
}

impl<T: Clone> Shelf<T> {
    /// A clone of the first thing, if there is one still.
    pub fn first(&self) -> Option<T> {
        self.0.borrow().first().cloned()
    }
}

impl<T> Clone for Shelf<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

/// Drops `thing`, which may panic.
pub fn discard<T>(thing: T) {
    attempt(|| drop(thing));
}

/// A buffer that a device is using, until just before it is freed.
pub struct Block<K, M: Mode> {
    pub used: Use,
    pub buffer: Buffer<K, M>,
}

impl<K: Keys, M: Mode> Block<K, M> {
    #[track_caller]
    pub fn new(mut buffer: Buffer<K, M>) -> Result<Self, Error> {
        let keys = buffer.try_keys()?.ids();
        let used = Use::block(ledger::range(buffer.as_ptr(), buffer.capacity()), keys);
        // AddressSanitizer checks that it is there.
        unsafe { buffer.as_mut_ptr().write_volatile(1) };
        Ok(Self { used, buffer })
    }
}

/// Gives `part` an event. One that failed may have left the part in the new phase all the same.
#[track_caller]
pub fn notify(part: &mut impl Lifecycle, event: Event) -> Option<()> {
    let mut attempts = 0;
    let give = || {
        attempts += 1;
        match unsafe { part.apply(event, &mut |_| {}) } {
            Err(error) if attempts > 1 && error.kind() == ErrorKind::WrongState => Ok(()),
            outcome => outcome,
        }
    };
    ledger::with_idle_device(|| step(give))
}

/// A checkpoint, and then a continue.
#[track_caller]
pub fn checkpoint(part: &mut impl Lifecycle) {
    notify(part, Event::Checkpoint);
    notify(part, Event::Continue);
}
