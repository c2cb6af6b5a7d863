//! Making a stored table whole after its machine has restarted.
//!
//! A power cut leaves each page of the file as it was at some moment since the last sync. So the
//! records alone are believed, all else is rebuilt from them, and each object is compared with its
//! checksum when it is next held.

use twox_hash::XxHash3_64;

use super::record::{Phase, Record, State};
use super::runs::{self, Use};
use super::table::Table;
use crate::shm::chunks::KEPT;
use crate::shm::step::step;
use crate::sync::atomic::Ordering::{Acquire, Relaxed, Release};

/// Covers the object's id, name and bytes. Its low bit is 0.
pub(super) fn checksum(table: &Table, record: Record, state: State) -> u32 {
    let mut sum = record.id(state).to_bits() ^ record.key(&mut None).map_or(0, |key| key.hash());
    let mut block = [0; 8192];
    for mut rest in record.contents(&table.view).into_iter().flat_map(<[_; 2]>::from) {
        loop {
            let block = &mut block[..rest.len().min(8192)];
            rest.read(block);
            (sum, rest) = (XxHash3_64::oneshot_with_seed(sum, block), rest.rest(block.len()));
            if rest.is_empty() {
                break;
            }
        }
    }
    sum as u32 & !1
}

impl Table {
    /// The run of the machine in which it was made or last restored, if it has checksums.
    pub fn last_boot(&self) -> Option<u32> {
        Some(self.boot().load(Acquire)).filter(|&boot| boot != 0)
    }

    /// Rebuilds it, in time proportional to its size. No other process may have the region open.
    /// If this is cut short, it can be done again.
    pub fn restore(&self, boot: u32) {
        let Self { view, records, slabs, .. } = self;
        self.holds.reset();
        self.names.reset();
        self.deferred.clear();
        records.drop_claims();
        slabs.reset();
        (0..view.header().seats).for_each(|seat| self.notes(seat).spare.store(0, Relaxed));
        // The directory may have reached the disk when the owners of an area's chunks had not.
        let _ = view
            .each_area(|_, _, chunks| chunks.for_each(|at| view.owner(at).store(KEPT, Relaxed)));
        self.restore_slabs();
        step("restore: emptied");
        for record in records.all() {
            let state = record.state();
            let is_kept = state.is_sealed() && self.put_back(record);
            if is_kept {
                record.change(state, Phase::Sealed);
                record.cast_doubt();
            }
            records.mark(record, is_kept || state.phase() != Phase::Free && !record.end());
        }
        step("restore: refilled");
        for slab in runs::starts(view).filter_map(|start| slabs.peek(view, start)) {
            slabs.repair(&slab);
            if slab.is_empty() {
                slabs.free(view, &slab);
            }
        }
        self.lacking_records().store(0, Relaxed);
        self.boot().store(boot, Release);
    }

    /// Empties each slab whose descriptor and chunks agree, and frees all other chunks of objects.
    fn restore_slabs(&self) {
        let (view, mut whole_until) = (&self.view, 0);
        for at in (0..view.chunks()).filter_map(|chunk| self.slabs.descriptor(chunk)) {
            let chunk = at.start();
            if at.claim().holder().is_some() {
                at.claim().release();
            }
            let slab =
                at.slab(view).filter(|it| chunk + it.shape().chunks <= runs::end_of(view, chunk));
            if let Some(slab) = slab {
                slab.reset();
                whole_until = chunk + slab.shape().chunks;
                continue;
            }
            at.forget();
            if chunk >= whole_until && matches!(runs::use_of(view, chunk), Use::First | Use::Next) {
                runs::free(view, chunk..chunk + 1);
            }
        }
    }

    /// Gives a sealed record its slot and its name again, unless another has either.
    fn put_back(&self, record: Record) -> bool {
        let (Some(place), Some((bytes, tail))) = (record.place(), record.contents(&self.view))
        else {
            return false;
        };
        let mut buffer = None;
        let (key, Some(slab)) = (record.key(&mut buffer), self.slabs.peek(&self.view, place.slab))
        else {
            return false;
        };
        let has_key = |key| {
            self.names.search(key, |index| self.records.get(index).filter(|it| it.has_key(key)))
        };
        if key.as_ref().and_then(has_key).is_some()
            || !slab.put_back(record, place.offset, bytes.len() + tail.len())
        {
            return false;
        }
        let is_named = key.is_none_or(|key| self.names.insert(&key, record.index()));
        if !is_named {
            slab.take_out(record, place.offset);
        }
        is_named
    }
}
