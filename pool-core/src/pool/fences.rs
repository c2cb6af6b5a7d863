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
    links: Links<FenceRecord>,
    /// These two belong to the thread that is polling it. The fence is gone once it has completed.
    pub(super) fence: Cell<Option<TableBox<dyn Fence>>>,
    pub(super) next_polled: Link<FenceRecord>,
    is_polled: Cell<bool>,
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

/// Which fences a poll asks.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Poll {
    All,
    /// This many of the oldest, since devices mostly finish in order.
    Oldest(usize),
    /// The next in a round of them all: this many, and a few for each that is new since the last.
    /// So a fence is asked a constant number of times on average, however many are pending.
    Share(usize),
}

/// Invariants: the list has `count` fences, newest first, and ends at `oldest`. One that is attached
/// is in `attached`, and counts in its record's header and as a user of its segment. The other
/// `parked` ones own a block each.
pub(super) struct Fences {
    list: List<FenceRecord>,
    oldest: Option<Rec<FenceRecord>>,
    /// Where the next [`Poll::Share`] starts, and the fences that are new since the last.
    cursor: Option<Rec<FenceRecord>>,
    added: usize,
    count: usize,
    /// With this many fences, the next allocation that takes the lock polls them all.
    poll_at: usize,
    parked: usize,
    parked_bytes: usize,
    attached: Ordered<ByAddress>,
    /// The threads that are polling, and how often that has fallen to none.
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
        let (list, oldest, cursor, added, count, parked, parked_bytes, pollers, lulls) =
            Default::default();
        let (poll_at, attached, records) = (poll_at(0), Ordered::new(), Arena::new(tables));
        Self {
            list,
            oldest,
            cursor,
            added,
            count,
            poll_at,
            parked,
            parked_bytes,
            attached,
            pollers,
            lulls,
            records,
        }
    }

    pub(super) fn len(&self) -> usize {
        self.count
    }

    pub(super) fn parked(&self) -> usize {
        self.parked
    }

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
        self.list.push(record);
        self.oldest.get_or_insert(record);
        self.count += 1;
        self.added = self.count.min(self.added + 1);
        Ok(record)
    }

    pub(super) fn park(&mut self, record: Rec<FenceRecord>, block: Block) {
        self.parked += 1;
        self.parked_bytes += block.footprint();
        record.waiting.set(Some(Waiting::Parked(block)));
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
        record.waiting.take().inspect(|waiting| match waiting {
            Waiting::Attached(header, _) => {
                self.attached.remove(record);
                header.count_fences(-1);
                segments.remove_user(header.segment.get());
            }
            Waiting::Parked(block) => {
                self.parked -= 1;
                self.parked_bytes -= block.footprint();
            }
        })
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

    /// Chains the chosen fences that no other thread is polling, oldest first. If there is any,
    /// [`end_poll`](Self::end_poll) must follow.
    pub(super) fn begin_poll(&mut self, which: Poll) -> Option<Rec<FenceRecord>> {
        let (mut next, most) = match which {
            Poll::All => (self.oldest, self.count),
            Poll::Oldest(most) => (self.oldest, most),
            Poll::Share(least) => (self.cursor, least + 4 * core::mem::take(&mut self.added)),
        };
        let (mut first, mut last) = (None, None::<Rec<FenceRecord>>);
        for _ in 0..most.min(self.count) {
            let record = next.or(self.oldest)?;
            next = record.links.before();
            if !record.is_polled.replace(true) {
                record.next_polled.set(None);
                last.replace(record).inspect(|last| last.next_polled.set(Some(record)));
                first.get_or_insert(record);
            }
        }
        if let Poll::Share(_) = which {
            self.cursor = next;
        }
        first.inspect(|_| self.pollers += 1)
    }

    /// Takes back a polled fence. If it has completed, this ends it, and returns what it held up.
    pub(super) fn answer(
        &mut self,
        record: Rec<FenceRecord>,
        to: &mut Segments,
    ) -> Option<Waiting> {
        record.is_polled.set(false);
        if let pending @ Some(_) = record.fence.take() {
            record.fence.set(pending);
            return None;
        }
        for mark in [&mut self.oldest, &mut self.cursor] {
            if *mark == Some(record) {
                *mark = record.links.before();
            }
        }
        self.list.remove(record);
        self.count -= 1;
        self.records.recycle(record);
        self.detach(record, to)
    }

    pub(super) fn end_poll(&mut self, which: Poll) {
        let next = poll_at(self.count);
        self.poll_at = if which == Poll::All { next } else { next.min(self.poll_at) };
        self.pollers -= 1;
        self.lulls = self.lulls.wrapping_add(usize::from(self.pollers == 0));
    }

    /// While some thread is polling, a number that changes once none is.
    pub(super) fn poll_under_way(&self) -> Option<usize> {
        (self.pollers > 0).then_some(self.lulls)
    }

    pub(super) fn report(&self, stats: &mut PoolStats) {
        stats.fences = self.count;
        stats.fenced_bytes = self.parked_bytes;
        stats.side_table_bytes += self.records.bytes();
    }

    pub(super) fn check(&self) {
        let after =
            |it: &Rec<FenceRecord>| self.attached.ceiling((it.addr.get(), ByAddress::id(*it) + 1));
        let attached = core::iter::successors(self.attached.ceiling((0, 0)), after);
        assert_eq!([attached.count() + self.parked, self.list.iter().count()], [self.count; 2]);
        assert!(self.list.iter().last() == self.oldest);
        assert!(self.pollers > 0 || !self.list.iter().any(|record| record.is_polled.get()));
    }
}
