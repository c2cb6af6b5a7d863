//! Holds freed blocks back until their fences complete.

use core::cell::Cell;

use super::records::{Arena, Block, Link, Linked, Links, List, Rec, RecordHeader, Slab};
use super::segments::Segments;
use super::stats::PoolStats;
use crate::ordered::{Order, Ordered};
use crate::tables::TableBox;
use crate::{Error, Fence, SideTables};

/// What a fence holds up.
pub(super) enum Waiting {
    /// Whichever block holds the record's address, which has not been freed yet.
    Attached(Rec<RecordHeader>, Option<Rec<Slab>>),
    /// A block that has been freed.
    Parked(Block),
}

#[derive(Default)]
pub(super) struct FenceRecord {
    /// These two belong to the thread that has taken the record to poll it.
    links: Links<FenceRecord>,
    pub(super) fence: Cell<Option<TableBox<dyn Fence>>>,
    waiting: Cell<Option<Waiting>>,
    addr: Cell<usize>,
    by_address: [Link<FenceRecord>; 2],
}

impl Linked for FenceRecord {
    fn links(&self) -> &Links<Self> {
        &self.links
    }
}

struct ByAddress;

impl Order for ByAddress {
    type Item = Rec<FenceRecord>;
    type Key = (usize, usize);

    fn key(record: Self::Item) -> Self::Key {
        (record.addr.get(), Self::id(record))
    }

    fn id(record: Self::Item) -> usize {
        record.ptr().addr().get()
    }

    fn links(record: &Self::Item) -> &[Link<FenceRecord>; 2] {
        &record.by_address
    }
}

/// Invariants: each of the `count` fences is in `pending`, or with a thread that is polling. One
/// that is attached is in `attached`, and counts in its record's header and as a user of its
/// segment. The other `parked` ones own a block each.
#[repr(C)]
pub(super) struct Fences {
    count: usize,
    /// With this many fences, the next allocation that takes the lock polls them.
    poll_at: usize,
    parked: usize,
    pending: List<FenceRecord>,
    attached: Ordered<ByAddress>,
    /// The threads that have taken fences to poll, and how often that has fallen to none.
    pollers: usize,
    lulls: usize,
    records: Arena<FenceRecord>,
}

/// How many fences are worth a poll, where the last left `pending`. Doubling keeps the cost for each
/// fence constant. Waiting until the pool is full would scatter the live blocks over all of it, so
/// that large ones found no room.
fn poll_at(pending: usize) -> usize {
    2 * pending + 64
}

impl Fences {
    pub(super) fn new(tables: SideTables) -> Self {
        let (count, parked, pending, pollers, lulls) = Default::default();
        let (attached, records) = (Ordered::new(), Arena::new(tables));
        Self { count, poll_at: poll_at(0), parked, pending, attached, pollers, lulls, records }
    }

    pub(super) fn len(&self) -> usize {
        self.count
    }

    pub(super) fn parked(&self) -> usize {
        self.parked
    }

    #[inline]
    pub(super) fn is_poll_due(&self) -> bool {
        self.count >= self.poll_at
    }

    /// Takes `fence` over, unless this fails. The caller then parks a block on it, or attaches it.
    pub(super) fn add(
        &mut self,
        fence: &mut Option<TableBox<dyn Fence>>,
    ) -> Result<Rec<FenceRecord>, Error> {
        let record = self.records.take(|_, _| FenceRecord::default())?;
        record.fence.set(fence.take());
        self.pending.push(record);
        self.count += 1;
        Ok(record)
    }

    pub(super) fn park(&mut self, record: Rec<FenceRecord>, block: Block) {
        record.waiting.set(Some(Waiting::Parked(block)));
        self.parked += 1;
    }

    /// `header` is that of `slab` if `addr` lies in one, and else of its segment.
    pub(super) fn attach(
        &mut self,
        record: Rec<FenceRecord>,
        (addr, header, slab): (usize, Rec<RecordHeader>, Option<Rec<Slab>>),
        segments: &mut Segments,
    ) {
        record.addr.set(addr);
        record.waiting.set(Some(Waiting::Attached(header, slab)));
        self.attached.insert(record);
        header.count_fences(1);
        segments.add_user(header.segment.get());
    }

    fn detach(&mut self, record: Rec<FenceRecord>, segments: &mut Segments) -> Option<Waiting> {
        let waiting = record.waiting.take();
        match &waiting {
            Some(Waiting::Attached(header, _)) => {
                self.attached.remove(record);
                header.count_fences(-1);
                segments.remove_user(header.segment.get());
            }
            _ => self.parked -= 1,
        }
        waiting
    }

    /// A fence that is attached to some byte of `block`.
    pub(super) fn on(&self, block: &Block) -> Option<Rec<FenceRecord>> {
        let start = block.ptr().addr().get();
        let next = block.header().has_fences().then(|| self.attached.ceiling((start, 0)))?;
        next.filter(|record| record.addr.get() - start < block.size())
    }

    /// Parks a freed block on a fence that is attached to it, or else hands it back.
    #[cold]
    pub(super) fn intercept(&mut self, block: Block, segments: &mut Segments) -> Option<Block> {
        let Some(record) = self.on(&block) else { return Some(block) };
        self.detach(record, segments);
        self.park(record, block);
        None
    }

    /// Takes the fences that no other thread is polling. [`end_poll`](Self::end_poll) must follow.
    pub(super) fn begin_poll(&mut self) -> Option<List<FenceRecord>> {
        self.pending.first()?;
        self.pollers += 1;
        Some(self.pending.take())
    }

    /// Ends a fence that has completed and been dropped, and returns what it held up.
    pub(super) fn lift(&mut self, record: Rec<FenceRecord>, to: &mut Segments) -> Option<Waiting> {
        self.count -= 1;
        self.records.recycle(record);
        self.detach(record, to)
    }

    /// Takes back the fences that have not completed.
    pub(super) fn end_poll(&mut self, pending: &List<FenceRecord>, completed: usize) {
        while let Some(record) = pending.pop() {
            self.pending.push(record);
        }
        self.poll_at = poll_at(self.count - completed);
        self.pollers -= 1;
        self.lulls = self.lulls.wrapping_add(usize::from(self.pollers == 0));
    }

    /// While some thread is polling, a number that changes once none is.
    pub(super) fn poll_under_way(&self) -> Option<usize> {
        (self.pollers > 0).then_some(self.lulls)
    }

    pub(super) fn report(&self, stats: &mut PoolStats) {
        stats.fences = self.count;
        stats.side_table_bytes += self.records.bytes();
    }

    pub(super) fn check(&self) {
        let after =
            |it: &Rec<FenceRecord>| self.attached.ceiling((it.addr.get(), ByAddress::id(*it) + 1));
        let attached = core::iter::successors(self.attached.ceiling((0, 0)), after);
        assert_eq!(attached.count() + self.parked, self.count);
        assert!(self.pollers > 0 || self.pending.iter().count() == self.count);
    }
}
