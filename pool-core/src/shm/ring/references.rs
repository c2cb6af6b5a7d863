//! Which chunks the receiver of a departed sender's ring may still touch.

use core::ops::Range;

use super::loans::{self, NO_TABLE, TABLE_AT, TABLE_LEN, UNKNOWN};
use super::{CELL, DRAINED, EXTRA, FRAGMENT, KIND, LOAN_TABLE, MAX_LOANS, PAYLOAD, cells};
use crate::shm::shared_bytes::SharedBytes;
use crate::shm::view::View;
use crate::sync::atomic::Ordering::{Acquire, Relaxed};

/// Whether the receiver will read no more records.
pub(in crate::shm) fn is_drained(ring: SharedBytes) -> bool {
    // Acquire: its reads of the fragments are over.
    ring.word(DRAINED).load(Acquire) != 0
}

/// Names the chunks of the ring, its loans and its unread fragments, and perhaps more, which may lie
/// outside the heap. It says whether that is all: the first release keeps no note of its loans.
pub(in crate::shm) fn in_use(
    view: &View,
    ring: SharedBytes,
    mut each: impl FnMut(Range<usize>),
) -> bool {
    let table = match ring.word(LOAN_TABLE).load(Relaxed) {
        UNKNOWN => return false,
        NO_TABLE => None,
        at => match view.at_chunk(at - TABLE_AT).and_then(|it| it.get(0, TABLE_LEN as u64)) {
            None => return false,
            table => table,
        },
    };
    table.into_iter().chain([ring]).for_each(|bytes| each(view.chunks_of(bytes)));
    for (slot, entry) in (0..MAX_LOANS).map_while(|at| Some((at, loans::entry(ring, table, at)?))) {
        let [first, rest] = [0, 4].map(|at| entry.word(at).load(Relaxed) as usize);
        if rest > 1 && (loans::return_bits(ring, slot / 32) as usize >> (slot % 32) ^ rest) & 1 == 0
        {
            each(first..first.saturating_add(rest >> 1));
        }
    }
    if !is_drained(ring) {
        fragments(view, cells(ring)).for_each(|bytes| each(view.chunks_of(bytes)));
    }
    true
}

/// Only the receiver knows where the unread records start. So every cell that looks like the record
/// of a fragment counts as one.
fn fragments(view: &View, cells: SharedBytes) -> impl Iterator<Item = SharedBytes> {
    (0..cells.len()).step_by(CELL).filter_map(move |at| {
        let (cell, header) = (cells.part(at, CELL), cells.word(at).load(Relaxed));
        let is_fragment = header & KIND & !1 == FRAGMENT && header >> 16 == 8;
        is_fragment.then(|| {
            view.heap().get(cell.load_wide(PAYLOAD), cell.word(EXTRA).load(Relaxed).into())
        })?
    })
}
