//! Claiming chunks: one compare-and-swap each, which records the owner.

use core::fmt;
use core::ops::Range;

use super::header::placements;
use super::seats::PeerId;
use super::shared_bytes::SharedBytes;
use super::step::step;
use super::view::View;
use crate::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use crate::tables::TableVec;
use crate::{Error, SideTables};

const FREE: u32 = 0;
/// The owner of a named area's chunks. Its incarnation is 0, so it is no peer.
pub(super) const KEPT: u32 = 1;

/// The chunks of one seat.
pub struct Claims {
    me: PeerId,
    /// A private bit for each chunk, so that no damage to the shared table makes this process
    /// take the same chunk twice.
    mine: TableVec<u32>,
    /// Where [`claim_next`](Self::claim_next) starts to look.
    next: usize,
}

impl Claims {
    /// Makes the private table. The seat comes later, so that failing here leaves none taken.
    pub fn new(
        view: &View,
        tables: SideTables,
        join: impl FnOnce() -> Result<PeerId, Error>,
    ) -> Result<Self, Error> {
        let mine = TableVec::from_fn(tables, view.chunks().div_ceil(32), |_| 0)?;
        Ok(Self { me: join()?, mine, next: 0 })
    }

    /// The owner.
    pub fn id(&self) -> PeerId {
        self.me
    }

    /// The number of chunks held.
    pub fn count(&self) -> usize {
        self.mine.iter().map(|bits| bits.count_ones() as usize).sum()
    }

    /// Claims the first run of chunks that holds `len` bytes, not 0, at a multiple of `align`,
    /// looking first among those bound to `node`.
    pub fn claim(
        &mut self,
        view: &View,
        len: usize,
        align: usize,
        node: u32,
    ) -> Option<SharedBytes> {
        self.claim_from(view, 0, (len, align), node)
    }

    /// [`claim`](Self::claim) that goes on where it last ended, so that a burst of small claims
    /// reads the table once.
    pub fn claim_next(&mut self, view: &View, len: usize, node: u32) -> Option<SharedBytes> {
        let start = core::mem::take(&mut self.next);
        let found = self.claim_from(view, start, (len, 1), node);
        let found = found.or_else(|| (start > 0).then(|| self.claim(view, len, 1, node))?)?;
        self.next = view.chunks_of(found).end;
        Some(found)
    }

    /// Has the next claim look from the start again, which keeps small claims close together.
    pub fn rewind(&mut self) {
        self.next = 0;
    }

    fn claim_from(
        &mut self,
        view: &View,
        start: usize,
        (len, align): (usize, usize),
        node: u32,
    ) -> Option<SharedBytes> {
        let near = placements(view.bytes()).filter(|run| run.node == node);
        let near =
            near.map(|run| start.max(run.start as usize)..view.chunks().min(run.end as usize));
        near.chain(core::iter::once(start..view.chunks())).find_map(|among| {
            // A rival's half-made claim may be undone, so a search that met one is repeated.
            for _ in 0..4 {
                let mut contended = false;
                let found = self.search(view, among.clone(), len, align, &mut contended);
                if found.is_some() || !contended {
                    return found;
                }
            }
            None
        })
    }

    fn search(
        &mut self,
        view: &View,
        mut among: Range<usize>,
        len: usize,
        align: usize,
        contended: &mut bool,
    ) -> Option<SharedBytes> {
        let (heap, size) = (view.heap(), view.header().chunk_size);
        while among.start < among.end {
            let address = (heap.addr() + among.start * size).checked_next_multiple_of(align)?;
            let run = view.chunks_of(heap.get((address - heap.addr()) as u64, len as u64)?);
            if run.end > among.end {
                break;
            }
            let taken = |&chunk: &usize| self.holds(chunk) || view.owner(chunk).load(Relaxed) != 0;
            if let Some(chunk) = run.clone().rfind(taken) {
                among.start = chunk + 1;
                continue;
            }
            // Acquire: the last owner's accesses come before ours.
            let lost = run.clone().find(|&chunk| {
                step("claim: chunk");
                view.owner(chunk)
                    .compare_exchange(FREE, self.me.to_bits(), Acquire, Relaxed)
                    .is_err()
            });
            if let Some(chunk) = lost {
                self.give_back(view, run.start..chunk);
                (among.start, *contended) = (chunk + 1, true);
                continue;
            }
            run.clone().for_each(|chunk| self.mine[chunk / 32] |= 1 << (chunk % 32));
            return Some(heap.part(run.start * size, run.len() * size));
        }
        None
    }

    /// Frees what [`claim`](Self::claim) gave.
    pub fn release(&mut self, view: &View, bytes: SharedBytes) {
        self.next = self.next.min(view.chunks_of(bytes).start);
        self.give_back(view, view.chunks_of(bytes));
    }

    fn give_back(&mut self, view: &View, run: Range<usize>) {
        for chunk in run {
            self.mine[chunk / 32] &= !(1 << (chunk % 32));
            // It fails only after damage, and then the chunk is someone else's.
            let _ = view.owner(chunk).compare_exchange(self.me.to_bits(), FREE, Release, Relaxed);
            step("release: chunk");
        }
    }

    fn holds(&self, chunk: usize) -> bool {
        self.mine[chunk / 32] >> (chunk % 32) & 1 != 0
    }
}

impl fmt::Debug for Claims {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Claims").field("me", &self.me).field("count", &self.count()).finish()
    }
}

impl View {
    /// The number of chunks that no one owns.
    pub fn free_chunks_count(&self) -> usize {
        (0..self.chunks()).filter(|&chunk| self.owner(chunk).load(Relaxed) == FREE).count()
    }

    /// Whether `count` chunks are free. Claims start at the bottom, so this starts at the top.
    pub fn has_free_chunks(&self, count: usize) -> bool {
        let free = (0..self.chunks()).rev().filter(|&at| self.owner(at).load(Relaxed) == FREE);
        free.take(count).count() == count
    }

    pub(super) fn belongs_to(&self, chunk: usize, seat: usize) -> bool {
        let owner = PeerId::from_bits(self.owner(chunk).load(Relaxed));
        owner.seat() == seat && owner.incarnation() != 0
    }

    /// Frees the chunks of a seat whose claim lock the caller holds, so no one else changes them.
    /// It asks in rising order whether each `is_needed`, and leaves those.
    pub(super) fn free_chunks(&self, seat: usize, mut is_needed: impl FnMut(usize) -> bool) {
        for chunk in (0..self.chunks()).filter(|&at| self.belongs_to(at, seat) && !is_needed(at)) {
            self.owner(chunk).store(FREE, Release);
            step("reclaim: chunk");
        }
    }
}
