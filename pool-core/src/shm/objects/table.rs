//! The table of objects: an area that the first process to need it makes, and where its parts lie.

use super::holds::Holds;
use super::names::Names;
use super::record::{MAX_OBJECTS, RECORD_LEN};
use super::records::{Bits, Records};
use super::slabs::Slabs;
use crate::shm::areas::NewArea;
use crate::shm::errors::{Damage, error, invalid};
use crate::shm::header::OBJECT_CAPACITY;
use crate::shm::shared_bytes::{Block, Blocks, SharedBytes, Word};
use crate::shm::view::View;
use crate::sync::atomic::Ordering::Relaxed;
use crate::{Error, ErrorKind};

const VERSION: u32 = 1;

/// The words of the table's head. Those that change often have cache lines of their own.
const CAPACITY: usize = 4;
const BOOT: usize = 8;
const SEATS_USED: usize = 12;
const CLOCK: usize = 64;
const CURSOR: usize = 128;
const LACKING_CHUNKS: usize = 132;
const LACKING_RECORDS: usize = 192;
const SWEEPS: usize = 256;
const RETRIES: usize = 264;
const SEAL_BELLS: usize = 512;
const HEAD_LEN: usize = 1024;
const NOTES_LEN: usize = 64;

/// The default table takes a sixteenth of a small region and a 256th of a huge one. Between the
/// two it has room for this many.
const AMPLE: u64 = 1 << 21;

/// One process's view of a region's table of objects.
#[derive(Clone, Copy, Debug)]
pub struct Table {
    pub(super) view: View,
    pub(super) records: Records,
    pub(super) names: Names,
    pub(super) holds: Holds,
    pub(super) slabs: Slabs,
    /// The removed objects whose slabs were busy when their turn came.
    pub(super) deferred: Bits,
    head: Block<HEAD_LEN>,
    notes: Blocks<NOTES_LEN>,
    chunks: usize,
    largest: usize,
}

/// Work that is due while two counters differ. Asking adds to one, and finishing catches up.
#[derive(Clone, Copy, Debug)]
pub(super) struct Chore {
    pub(super) asked: Word,
    pub(super) done: Word,
}

/// What one seat remembers between calls. They are hints, which any value leaves safe.
#[derive(Clone, Copy, Debug)]
pub(super) struct Notes {
    /// The first chunk plus one of the slab that it last emptied, and keeps for its next object.
    pub(super) spare: Word,
    /// The record that it last took or freed.
    pub(super) record: Word,
    /// How much it has created since it last moved the clock.
    pub(super) credit: Word,
    /// How often it has looked for something to evict.
    pub(super) searches: Word,
}

/// The lengths of the table's parts, in their order.
fn lens(view: &View, capacity: u64) -> [u64; 10] {
    let (seats, [descriptors, classes]) = (view.header().seats as u64, Slabs::lens(view));
    [
        HEAD_LEN as u64,
        4 * seats,
        NOTES_LEN as u64 * seats,
        Holds::row_len(capacity) * seats,
        Bits::len_for(capacity),
        Bits::len_for(capacity),
        Names::len_for(capacity),
        capacity * RECORD_LEN as u64,
        descriptors,
        classes,
    ]
}

fn total_len(view: &View, capacity: u64) -> u64 {
    lens(view, capacity).iter().map(|len| len.next_multiple_of(128)).sum()
}

impl Table {
    /// The name of its area. It is not UTF-8, so no program can ask for it.
    pub const NAME: &'static [u8] = b"\xffobjects";

    /// The region's table, if one has been made.
    pub fn find(view: &View) -> Result<Option<Self>, Error> {
        view.find_area(Self::NAME)?.map(|area| Self::new(view, area.place())).transpose()
    }

    fn new(view: &View, bytes: SharedBytes) -> Result<Self, Error> {
        let damaged = Damage("the table of objects does not fit in its area");
        let head = Blocks::<HEAD_LEN>::new(bytes).get(0).ok_or(damaged)?;
        let (version, capacity) = (head.word(0).load(Relaxed), head.word(CAPACITY).load(Relaxed));
        if version != VERSION {
            return Err(error(ErrorKind::Incompatible, "the table of objects has another version")
                .with_detail(version)
                .with_count_limit("the newest known here", VERSION as usize)
                .with_cure("upgrade pinpool"));
        }
        if !(1..=MAX_OBJECTS).contains(&(capacity as usize))
            || total_len(view, capacity.into()) > bytes.len() as u64
        {
            return Err(damaged.into());
        }
        let mut end = 0;
        let [_, tenants, notes, rows, in_use, deferred, names, records, descriptors, classes] =
            lens(view, capacity.into()).map(|len| {
                let part = bytes.part(end, len as usize);
                end += part.len().next_multiple_of(128);
                part
            });
        let (cursor, lacking) = (head.word(CURSOR), head.word(LACKING_CHUNKS));
        let (own, seats) = (view.chunks_of(bytes), view.header().seats);
        let rings = seats * seats * (32_usize << 10).div_ceil(view.header().chunk_size);
        let chunks = view.chunks() - rings.min(view.chunks() / 64);
        Ok(Self {
            view: *view,
            records: Records::new(records, in_use),
            names: Names::new(names, capacity),
            holds: Holds::new(head.word(SEATS_USED), tenants, rows),
            slabs: Slabs::new(view, [descriptors, classes], cursor, lacking),
            deferred: Bits::new(deferred),
            head,
            notes: Blocks::new(notes),
            chunks,
            largest: own.start.min(chunks).max(chunks.saturating_sub(own.end))
                * view.header().chunk_size,
        })
    }

    /// Records in a new region's header how many objects its table is to have room for.
    pub fn plan(view: &View, capacity: usize) -> Result<(), Error> {
        if !(1..=MAX_OBJECTS).contains(&capacity) {
            return Err(invalid("the number of objects is out of range")
                .with_count_limit("the most", MAX_OBJECTS));
        }
        Self::checked_len(view, capacity as u64)?;
        view.bytes().word(OBJECT_CAPACITY).store(capacity as u32, Relaxed);
        Ok(())
    }

    fn checked_len(view: &View, capacity: u64) -> Result<usize, Error> {
        let (len, room) = (total_len(view, capacity), view.heap().len() - view.header().chunk_size);
        if len + 128 > room as u64 {
            return Err(invalid("the region is too small for its table of objects")
                .with_request(len.try_into().unwrap_or(usize::MAX))
                .with_limit("the room for it", room)
                .with_cure("make the region larger, or lower `max_objects` or `seats`"));
        }
        Ok(len as usize)
    }

    /// The area to add for the table. Unless `boot` is 0, its objects get checksums.
    pub fn area(view: &View, boot: u32) -> Result<NewArea<'static>, Error> {
        let (heap, each) = (view.heap().len() as u64, 137 + view.header().seats as u64 / 4);
        let fitting = (heap / 16 / each).min(AMPLE).max(heap / 256 / each).max(16);
        let planned = view.bytes().word(OBJECT_CAPACITY).load(Relaxed);
        let capacity = if planned == 0 { fitting } else { planned.into() }.min(MAX_OBJECTS as u64);
        let area = NewArea::new(Self::NAME, Self::checked_len(view, capacity)?);
        Ok(area.starting_with([VERSION, capacity as u32, boot]))
    }

    /// How many objects it has room for.
    pub fn capacity(&self) -> usize {
        self.records.capacity()
    }

    /// The chunks that objects may have. The last few are left for endpoints, which evict nothing.
    pub(super) fn chunks(&self) -> core::ops::Range<usize> {
        0..self.chunks.min(self.view.chunks() - self.view.reserved_chunks())
    }

    /// The most bytes that can lie together beside it.
    #[inline]
    pub(super) fn largest(&self) -> usize {
        self.largest
    }

    /// Stands for the run of the machine in which the table was last known to be whole, or is 0.
    #[inline]
    pub(super) fn boot(&self) -> Word {
        self.head.word(BOOT)
    }

    /// It advances as objects are created, and dates each one's last use.
    #[inline]
    pub(super) fn clock(&self) -> Word {
        self.head.word(CLOCK)
    }

    /// 1 if a search has found no free record, and none has been freed since.
    #[inline]
    pub(super) fn lacking_records(&self) -> Word {
        self.head.word(LACKING_RECORDS)
    }

    /// Going through every record and slab for what the dead have left.
    pub(super) fn sweeps(&self) -> Chore {
        Chore { asked: self.head.word(SWEEPS), done: self.head.word(SWEEPS + 4) }
    }

    /// Going through the deferred objects.
    pub(super) fn retries(&self) -> Chore {
        Chore { asked: self.head.word(RETRIES), done: self.head.word(RETRIES + 4) }
    }

    /// The word on which those sleep who wait for a name with this hash. Bit 0 says that some do.
    #[inline]
    pub(super) fn seal_bell(&self, hash: u64) -> Word {
        self.head.word(SEAL_BELLS + hash as usize % 128 * 4)
    }

    #[inline]
    pub(super) fn notes(&self, seat: usize) -> Notes {
        let notes = self.notes.get(seat).expect("the region has that seat");
        Notes {
            spare: notes.word(0),
            record: notes.word(4),
            credit: notes.word(8),
            searches: notes.word(12),
        }
    }
}
