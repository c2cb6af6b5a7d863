//! Where each table of a region lies. One process computes this once, from a checked header.

use super::bell::{Bell, Signals};
use super::errors::{error, invalid};
use super::header::{HEADER_LEN, Header};
use super::shared_bytes::{Blocks, SharedBytes, Word};
use crate::{Error, ErrorKind};

/// A seat's record holds its bell, then these words, then the bell's bitmap of callers.
pub(super) const MAX_MESSAGE: usize = 128;
pub(super) const CLOSED_BITS: usize = 132;
/// These are 0 for a tenant of the first release. See `roster`, `shortage` and `link`.
pub(super) const ORDERLY_SINCE: usize = 136;
pub(super) const HAS_OPENED: usize = 140;
pub(super) const PROCESS: usize = 144;
pub(super) const ANSWERED: usize = 148;
pub(super) const OFFERED: usize = 152;
pub(super) const CALLERS: usize = 256;

/// One process's view of a region.
#[derive(Clone, Copy, Debug)]
pub struct View {
    header: Header,
    bytes: SharedBytes,
    /// A word for each seat: its incarnation and state.
    states: SharedBytes,
    records: SharedBytes,
    record_len: usize,
    /// Two words for each receiver and sender: for whom the sender made a ring, and where.
    offers: SharedBytes,
    /// A word for each chunk: its owner.
    owners: Blocks<4>,
    heap: SharedBytes,
    signals: Signals,
}

impl View {
    /// Lays the tables out over `bytes`, which hold `header.size` bytes or more.
    pub fn new(bytes: SharedBytes, header: Header, signals: Signals) -> Result<Self, Error> {
        header.check()?;
        let (seats, chunk) = (header.seats as u64, header.chunk_size as u64);
        let record_len = CALLERS as u64 + seats.div_ceil(1024) * 128;
        let most_chunks = header.size / chunk;
        if most_chunks > u64::from(u32::MAX >> 1) {
            return Err(error(ErrorKind::TooLarge, "the region has too many chunks")
                .with_cure("raise the chunk size"));
        }
        let mut end = HEADER_LEN as u64;
        let [states, records, offers, owners] =
            [4 * seats, record_len * seats, 8 * seats * seats, 4 * most_chunks].map(|len| {
                let start = end;
                end = (start + len).next_multiple_of(128);
                (start, len)
            });
        let heap = end.next_multiple_of(chunk);
        let bytes = bytes.get(0, header.size).filter(|_| heap + chunk <= header.size);
        let Some(bytes) = bytes else {
            return Err(invalid("the region is too small for its tables and one chunk")
                .with_request(header.size.try_into().unwrap_or(usize::MAX))
                .with_limit("the least", (heap + chunk).try_into().unwrap_or(usize::MAX))
                .with_cure("make it larger, or give it fewer seats"));
        };
        let part = |(start, len): (u64, u64)| bytes.part(start as usize, len as usize);
        Ok(Self {
            header,
            bytes,
            states: part(states),
            records: part(records),
            record_len: record_len as usize,
            offers: part(offers),
            owners: Blocks::new(part(owners)),
            heap: part((heap, (header.size - heap) / chunk * chunk)),
            signals,
        })
    }

    /// The settings that the region was created with.
    #[inline]
    pub fn header(&self) -> &Header {
        &self.header
    }

    /// The whole region.
    #[inline]
    pub fn bytes(&self) -> SharedBytes {
        self.bytes
    }

    /// All the chunks.
    #[inline]
    pub fn heap(&self) -> SharedBytes {
        self.heap
    }

    /// The number of chunks.
    pub fn chunks(&self) -> usize {
        self.heap.len() / self.header.chunk_size
    }

    /// How to wake a process.
    pub fn signals(&self) -> Signals {
        self.signals
    }

    /// The bell of `seat`.
    pub fn bell(&self, seat: usize) -> Bell {
        let record = self.record(seat);
        let callers = record.part(CALLERS, 4 * self.header.seats.div_ceil(32));
        Bell::new(record.word(0), callers, self.signals)
    }

    #[inline]
    pub(super) fn state(&self, seat: usize) -> Word {
        self.states.word(4 * seat)
    }

    pub(super) fn record(&self, seat: usize) -> SharedBytes {
        self.records.part(seat * self.record_len, self.record_len)
    }

    /// The addressee and the first chunk of the ring from `sender` to `receiver`.
    pub(super) fn offer(&self, sender: usize, receiver: usize) -> (Word, Word) {
        let at = 8 * (receiver * self.header.seats + sender);
        (self.offers.word(at), self.offers.word(at + 4))
    }

    #[inline]
    pub(super) fn owner(&self, chunk: usize) -> Word {
        self.owners.word(chunk)
    }

    /// The heap from a chunk on, for a chunk number read from shared memory.
    pub(super) fn at_chunk(&self, chunk: u32) -> Option<SharedBytes> {
        let chunk = chunk as usize;
        (chunk < self.chunks()).then(|| self.heap.rest(chunk * self.header.chunk_size))
    }

    /// The chunks that `bytes`, a part of the heap, touches.
    pub(super) fn chunks_of(&self, bytes: SharedBytes) -> core::ops::Range<usize> {
        let (start, size) = (bytes.addr() - self.heap.addr(), self.header.chunk_size);
        start / size..(start + bytes.len()).div_ceil(size)
    }
}
