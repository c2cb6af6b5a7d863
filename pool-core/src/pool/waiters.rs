//! The allocations that wait for memory, in one queue for the pool and one for each reserve.

use core::cell::Cell;
use core::task::Waker;

use super::records::{Arena, Link, Linked, Links, Rec};
use crate::ordered::{Order, Ordered};
use crate::{Error, SideTables};

#[derive(Default)]
pub(super) struct Waiter {
    /// Its queue, and its turn there.
    place: Cell<(usize, u64)>,
    /// Gone once it has been woken, until it is polled again.
    waker: Cell<Option<Waker>>,
    in_order: [Link<Waiter>; 2],
    links: Links<Waiter>,
}

impl Linked for Waiter {
    fn links(&self) -> &Links<Self> {
        &self.links
    }
}

struct ByPlace;

impl Order for ByPlace {
    type Item = Rec<Waiter>;
    type Key = (usize, u64);

    fn key(waiter: Self::Item) -> Self::Key {
        waiter.place.get()
    }

    fn id(waiter: Self::Item) -> usize {
        waiter.ptr().addr().get()
    }

    fn links(waiter: &Self::Item) -> &[Link<Waiter>; 2] {
        &waiter.in_order
    }
}

/// A waker is foreign code, so each is handed out, to be woken or dropped with no lock held.
///
/// Invariant: `order` has `count` waiters, each with a turn below `turns`.
pub(super) struct Waiters {
    order: Ordered<ByPlace>,
    count: usize,
    turns: u64,
    records: Arena<Waiter>,
}

impl Waiters {
    pub(super) fn new(tables: SideTables) -> Self {
        Self { order: Ordered::new(), count: 0, turns: 0, records: Arena::new(tables) }
    }

    pub(super) fn len(&self) -> usize {
        self.count
    }

    pub(super) fn join(&mut self, queue: usize) -> Result<Rec<Waiter>, Error> {
        let waiter = self.records.take(|_, _| Waiter::default())?;
        waiter.place.set((queue, self.turns));
        self.order.insert(waiter);
        self.turns += 1;
        self.count += 1;
        Ok(waiter)
    }

    pub(super) fn first(&self, queue: usize) -> Option<Rec<Waiter>> {
        self.order.ceiling((queue, 0)).filter(|first| first.place.get().0 == queue)
    }

    /// Says whether the waiter is first in its queue, and returns its old waker.
    pub(super) fn arm(&mut self, waiter: Rec<Waiter>, waker: Waker) -> (bool, Option<Waker>) {
        (self.first(waiter.place.get().0) == Some(waiter), waiter.waker.replace(Some(waker)))
    }

    /// Returns its own waker, and that of the waiter whose turn it makes it.
    pub(super) fn leave(&mut self, waiter: Rec<Waiter>) -> [Option<Waker>; 2] {
        let queue = waiter.place.get().0;
        let was_first = self.first(queue) == Some(waiter);
        self.order.remove(waiter);
        self.records.recycle(waiter);
        self.count -= 1;
        let next = self.first(queue).filter(|_| was_first);
        [waiter.waker.take(), next.and_then(|next| next.waker.take())]
    }

    /// The waker of a first waiter in a queue from `from` on, and the queue after that one.
    pub(super) fn next_to_wake(&mut self, mut from: usize) -> Option<(Waker, usize)> {
        loop {
            let first = self.order.ceiling((from, 0))?;
            from = first.place.get().0 + 1;
            if let Some(waker) = first.waker.take() {
                return Some((waker, from));
            }
        }
    }

    /// The bytes that it takes from the side tables.
    pub(super) fn bytes(&self) -> usize {
        self.records.bytes()
    }

    pub(super) fn check(&self) {
        let after = |it: &Rec<Waiter>| self.order.ceiling((it.place.get().0, it.place.get().1 + 1));
        let all = core::iter::successors(self.order.ceiling((0, 0)), after);
        assert_eq!(all.filter(|it| it.place.get().1 < self.turns).count(), self.count);
    }
}
