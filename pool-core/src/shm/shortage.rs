//! A region that is short of room: what is kept back, and asking others for what they hold idle.
//!
//! A claim that fails adds one to a count in the header, and rings the endpoints. A seat that has
//! given back what it can stores the count that it saw. All of it is advice: no one must answer.

use super::bell::Bell;
use super::header::SHORTAGES;
use super::seats::{PeerId, Standing};
use super::view::{ANSWERED, PROCESS, View};
use crate::sync::atomic::Ordering::{Acquire, Relaxed};

impl View {
    /// The chunks that all but endpoints leave free, so that rings can still be opened in a full
    /// region. It is a sixteenth of the heap at most, and nothing while no endpoint is open.
    pub fn reserved_chunks(&self) -> usize {
        let (header, open) = (self.header(), self.roster().open);
        let rings = if open == 0 { 0 } else { open * open + 2 * header.seats };
        (rings * 8192_usize.div_ceil(header.chunk_size)).min(self.chunks() / 16)
    }

    /// A count that changes whenever a claim fails.
    #[inline]
    pub fn shortages(&self) -> u32 {
        self.bytes().word(SHORTAGES).load(Relaxed)
    }

    /// Asks everyone for what they hold idle.
    pub fn report_shortage(&self) {
        self.bytes().word(SHORTAGES).fetch_add(1, Relaxed);
        for (peer, standing) in self.tenants() {
            if standing == Standing::Open && self.keeps_full_record(peer.seat()) {
                self.bell(peer.seat()).ring(Bell::SHORTAGE);
            }
        }
    }

    /// Says that `me` has a pool or an endpoint, and so will answer. `process` is not 0.
    #[cfg(feature = "alloc")]
    pub(super) fn promise_answers(&self, me: PeerId, process: u32) {
        let promised = self.record(me.seat()).word(PROCESS);
        if promised.load(Relaxed) == 0 {
            self.answer_shortages(me, self.shortages());
            promised.store(process, Relaxed);
        }
    }

    #[cfg(feature = "alloc")]
    pub(super) fn answer_shortages(&self, me: PeerId, shortages: u32) {
        // Release: the asker sees the chunks that were freed.
        self.record(me.seat())
            .word(ANSWERED)
            .store(shortages, crate::sync::atomic::Ordering::Release);
    }

    /// Each tenant outside `process` that has promised to answer, with its last answer.
    pub fn answers(&self, process: u32) -> impl Iterator<Item = (PeerId, u32)> {
        self.tenants().filter_map(move |(peer, standing)| {
            let record = self.record(peer.seat());
            let is_other = ![0, process].contains(&record.word(PROCESS).load(Relaxed));
            (standing != Standing::Gone && is_other)
                .then(|| (peer, record.word(ANSWERED).load(Acquire)))
        })
    }
}
