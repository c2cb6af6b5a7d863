//! An ordered set of records, as a treap whose links lie in the records.

use core::cell::Cell;

/// One order of one kind of record.
pub(crate) trait Order {
    /// A pointer to a record.
    type Item: Copy + PartialEq;
    /// Unique, and constant while the item is in the set.
    type Key: Ord + Copy;

    fn key(item: Self::Item) -> Self::Key;
    /// A number that no other item has, such as its address.
    fn id(item: Self::Item) -> usize;
    fn links(item: &Self::Item) -> &[Cell<Option<Self::Item>>; 2];
}

/// Where a link is stored: on one side of an item, or at the root.
type Place<O> = Option<(<O as Order>::Item, usize)>;

/// It never allocates, and each operation takes expected logarithmic time.
pub(crate) struct Ordered<O: Order> {
    root: Option<O::Item>,
}

fn priority<O: Order>(item: O::Item) -> u64 {
    // Loom replays runs, so there the shape must not depend on addresses.
    const ODD: u64 = if cfg!(loom) { 0 } else { 0x9e37_79b9_7f4a_7c15 };
    let mixed = (O::id(item) as u64).wrapping_mul(ODD);
    (mixed ^ mixed >> 32).wrapping_mul(ODD)
}

impl<O: Order> Ordered<O> {
    pub(crate) fn new() -> Self {
        Self { root: None }
    }

    fn get(&self, place: Place<O>) -> Option<O::Item> {
        place.map_or(self.root, |(item, side)| O::links(&item)[side].get())
    }

    fn set(&mut self, place: Place<O>, to: Option<O::Item>) {
        match place {
            Some((item, side)) => O::links(&item)[side].set(to),
            None => self.root = to,
        }
    }

    /// Follows `key` down from the root, past every item that `passes`.
    fn descend(&self, key: O::Key, passes: impl Fn(O::Item) -> bool) -> Place<O> {
        let mut place = None;
        while let Some(above) = self.get(place).filter(|&item| passes(item)) {
            place = Some((above, usize::from(key > O::key(above))));
        }
        place
    }

    pub(crate) fn insert(&mut self, item: O::Item) {
        let key = O::key(item);
        let place = self.descend(key, |other| priority::<O>(other) > priority::<O>(item));
        // What hung here is split into the item's two subtrees.
        let mut rest = self.get(place);
        self.set(place, Some(item));
        let mut ends = [Some((item, 0)), Some((item, 1))];
        while let Some(other) = rest {
            let side = usize::from(O::key(other) > key);
            self.set(ends[side], rest);
            ends[side] = Some((other, 1 - side));
            rest = self.get(ends[side]);
        }
        ends.into_iter().for_each(|end| self.set(end, None));
    }

    /// Does nothing if the item is not in the set.
    pub(crate) fn remove(&mut self, item: O::Item) {
        let mut place = self.descend(O::key(item), |other| other != item);
        if self.get(place).is_none() {
            return;
        }
        let mut halves = O::links(&item).each_ref().map(Cell::take);
        while let [Some(low), Some(high)] = halves {
            let side = usize::from(priority::<O>(high) > priority::<O>(low));
            self.set(place, halves[side]);
            place = Some(([low, high][side], 1 - side));
            halves[side] = self.get(place);
        }
        self.set(place, halves[0].or(halves[1]));
    }

    /// The first item whose key is at least `key`.
    pub(crate) fn ceiling(&self, key: O::Key) -> Option<O::Item> {
        let (mut next, mut best) = (self.root, None);
        while let Some(item) = next {
            let is_below = O::key(item) < key;
            if !is_below {
                best = Some(item);
            }
            next = O::links(&item)[usize::from(is_below)].get();
        }
        best
    }
}
