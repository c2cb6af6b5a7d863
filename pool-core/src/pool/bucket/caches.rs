//! The list of a pool's thread caches, and whether they are open.

use super::bins::{Closed, LocalBins, Owner};
use super::classes::geometry_of;
use super::counts::Tally;
use super::slots::ReserveSlots;
use crate::pool::records::{List, Rec};
use crate::tables::TableBox;

/// Invariants: a cache has the pool's tag only while `closers` is zero and that is `tag`. The spare
/// is listed. A ration is what the caches have not been granted of it.
pub(in crate::pool) struct Caches {
    list: List<LocalBins>,
    /// What the pool's phase and life make the tag.
    tag: usize,
    /// Threads that are short of memory, and so want every free to reach the shared levels.
    closers: usize,
    /// Where caches cannot be taken back: the bytes of slabs that they may yet keep between them.
    ration: Option<usize>,
    /// A cache for a thread that only frees, and so may not allocate one itself.
    spare: Option<Rec<LocalBins>>,
    wants_spare: bool,
    /// The same, for a reserve's bin.
    spare_slots: Option<TableBox<ReserveSlots>>,
    wants_slots: bool,
}

impl Caches {
    pub(in crate::pool) fn new(tag: usize, ration: Option<usize>) -> Self {
        Self {
            list: List::default(),
            tag,
            closers: 0,
            ration,
            spare: None,
            wants_spare: false,
            spare_slots: None,
            wants_slots: false,
        }
    }

    fn current_tag(&self) -> usize {
        if self.closers > 0 && !Closed::is(self.tag) { Closed::Wanted as usize } else { self.tag }
    }

    pub(in crate::pool) fn add(&mut self, cache: Rec<LocalBins>, owner: Owner) {
        cache.owner.set(owner);
        self.list.push(cache);
        if self.are_rationed() {
            cache.classes().for_each(|class| _ = cache.set_capacity(class, 0));
        }
        self.reopen(&cache);
    }

    pub(in crate::pool) fn remove(&mut self, cache: Rec<LocalBins>) {
        self.list.remove(cache);
    }

    pub(in crate::pool) fn iter(&self) -> impl Iterator<Item = Rec<LocalBins>> + use<> {
        self.list.iter()
    }

    /// For an event or the end of the pool. A cache opens only when it has been emptied.
    pub(in crate::pool) fn set_tag(&mut self, tag: usize) {
        self.tag = tag;
        if Closed::is(tag) {
            self.iter().for_each(|cache| cache.close(tag));
        }
    }

    /// Closes every cache until [`stop_closing`](Self::stop_closing), and then until its owner
    /// notices. An operation that began before may still finish.
    pub(in crate::pool) fn close(&mut self) {
        self.closers += 1;
        if self.closers == 1 {
            self.iter().for_each(|cache| cache.close(self.current_tag()));
        }
    }

    pub(in crate::pool) fn stop_closing(&mut self) {
        self.closers -= 1;
    }

    pub(in crate::pool) fn are_wanted(&self) -> bool {
        self.closers > 0
    }

    /// Opens a cache that its owner has just emptied, if nothing keeps it closed.
    pub(in crate::pool) fn reopen(&mut self, cache: &LocalBins) {
        if let Some(ration) = &mut self.ration {
            for class in cache.size_classes() {
                *ration += cache.set_capacity(class, 0) * geometry_of(class).len();
            }
        }
        cache.reserve_classes().for_each(|class| _ = cache.set_capacity(class, 0));
        cache.set_emptied(self.current_tag());
    }

    pub(in crate::pool) fn are_rationed(&self) -> bool {
        self.ration.is_some()
    }

    /// Gives a bin with no room a quarter of what is left of the ration. Each block is charged for
    /// the whole slab that it could keep.
    pub(in crate::pool) fn grant(&mut self, cache: &LocalBins, class: usize, most: usize) {
        if let Some(ration) =
            self.ration.as_mut().filter(|_| most > 0 && cache.capacity(class) == 0)
        {
            let blocks = most.min(*ration / 4 / geometry_of(class).len());
            cache.set_capacity(class, blocks);
            *ration -= blocks * geometry_of(class).len();
        }
    }

    /// Lets the empty bin of a reserve hold up to `capacity` blocks. If it has no slots and there
    /// are no spare ones, the reserve's next allocation is asked to make some.
    pub(in crate::pool) fn make_room(&mut self, cache: &LocalBins, class: usize, capacity: usize) {
        if capacity < 2 {
            return;
        }
        if cache.slots_of(class) == 0 {
            self.wants_slots = self.spare_slots.is_none();
            self.spare_slots.take().into_iter().for_each(|slots| cache.add_slots(class, slots));
        }
        cache.set_capacity(class, capacity.min(cache.slots_of(class)));
    }

    pub(in crate::pool) fn take_wish_for_slots(&mut self) -> bool {
        core::mem::take(&mut self.wants_slots)
    }

    /// Returns those that it replaces, to be dropped with no lock held.
    pub(in crate::pool) fn set_spare_slots(
        &mut self,
        slots: TableBox<ReserveSlots>,
    ) -> Option<TableBox<ReserveSlots>> {
        self.spare_slots.replace(slots)
    }

    pub(in crate::pool) fn have_room_for(&self, class: usize) -> bool {
        self.iter().any(|cache| cache.capacity(class) > 0)
    }

    pub(in crate::pool) fn blocks_of(&self, class: usize) -> usize {
        self.iter().map(|cache| cache.blocks_of(class)).sum()
    }

    /// The bytes of their blocks, where `size_of` gives those of one block of a class.
    pub(in crate::pool) fn block_bytes(&self, size_of: impl Fn(usize) -> usize) -> usize {
        let bytes = |cache: Rec<LocalBins>| {
            cache.classes().map(|it| cache.blocks_of(it) * size_of(it)).sum::<usize>()
        };
        self.iter().filter(|cache| cache.may_have_blocks()).map(bytes).sum()
    }

    /// Gives the spare to `owner`. If there is none, the next allocation is asked to make one.
    pub(in crate::pool) fn take_spare(&mut self, owner: Owner) -> Option<Rec<LocalBins>> {
        self.wants_spare = self.spare.is_none();
        self.spare.take().inspect(|cache| cache.owner.set(owner))
    }

    /// Says whether the caller should make a spare.
    pub(in crate::pool) fn take_wish_for_spare(&mut self) -> bool {
        core::mem::take(&mut self.wants_spare) && self.spare.is_none()
    }

    /// Returns the spare that it replaces, which is then the caller's.
    pub(in crate::pool) fn set_spare(&mut self, cache: Rec<LocalBins>) -> Option<Rec<LocalBins>> {
        self.spare.replace(cache)
    }

    /// Their counts alone, which takes a few loads for each.
    pub(in crate::pool) fn counts(&self) -> Tally {
        self.iter().map(|cache| cache.counts()).fold(Tally::default(), Tally::and)
    }

    /// Their counts and their contents.
    pub(in crate::pool) fn tally(&self) -> Tally {
        Tally { blocks: self.block_bytes(|_| 1), ..self.counts() }
    }

    /// The bytes that they take from the side tables.
    pub(in crate::pool) fn bytes(&self) -> usize {
        self.iter().map(|cache| cache.bytes()).sum()
    }

    pub(in crate::pool) fn check(&self) {
        assert!(self.iter().all(|it| Closed::is(it.tag()) || it.tag() == self.current_tag()));
        assert!(self.spare.is_none_or(|spare| self.iter().any(|cache| cache == spare)));
    }
}
