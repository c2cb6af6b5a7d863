//! Choosing what to evict, and evicting it.
//!
//! What a new object needs is a place, so the choice is among places: a slot in a slab of its
//! class, or a window of chunks in which a new slab would fit. Of a sample spread evenly over the
//! heap, the place goes whose most recent use is the oldest. Nothing goes unless that makes room.

use alloc::vec::Vec;
use core::ops::Range;

use super::classes::Shape;
use super::life::{give_up, take_claim};
use super::record::{Phase, Record, State};
use super::runs::{self, Use};
use super::slabs::Busy;
use super::table::Table;
use crate::shm::seats::PeerId;
use crate::shm::step::step;
use crate::sync::atomic::Ordering::Relaxed;

const SAMPLES: usize = if cfg!(loom) { 1 } else { 32 };
/// The objects of one slab that are compared for one sample.
const PER_SLAB: usize = 4;
/// Once it has a choice, a search stops after looking at this many objects and chunks.
const EFFORT: usize = 1 << 14;

enum Victim {
    Object(Record, State),
    Window(Range<usize>),
}

/// One search for something to evict.
pub(super) struct Search<'a> {
    table: &'a Table,
    me: PeerId,
    random: usize,
    effort: usize,
    /// With the time since its last use.
    best: Option<(u32, Victim)>,
    /// Whether something was passed over only because another process was at work on it.
    was_busy: bool,
}

impl<'a> Search<'a> {
    pub(super) fn new(table: &'a Table, me: PeerId) -> Self {
        let count = table.notes(me.seat()).searches.fetch_add(1, Relaxed) ^ me.to_bits() << 16;
        let random = twox_hash::XxHash3_64::oneshot(&count.to_le_bytes()) as usize >> 1;
        Self { table, me, random, effort: 0, best: None, was_busy: false }
    }

    /// Evicts an object for the sake of its record, and counts it.
    pub(super) fn for_record(mut self) -> Result<Option<usize>, Busy> {
        let records = &self.table.records;
        for index in self.sample(records.capacity()) {
            records.get(index).into_iter().for_each(|record| self.consider(record));
        }
        let mut rest = records.in_use(self.random % records.capacity());
        while self.best.is_none()
            && let Some(record) = rest.next()
        {
            self.consider(record);
        }
        self.finish()
    }

    /// Evicts what makes room for an object in a slab of this shape, and counts it.
    pub(super) fn for_bytes(
        mut self,
        shape: Shape,
        among: Range<usize>,
    ) -> Result<Option<usize>, Busy> {
        let view = &self.table.view;
        let Some(last) = among.end.checked_sub(shape.chunks) else { return Ok(None) };
        let mut seen = None;
        for chunk in self.sample(among.len()) {
            let start = runs::start_of(view, among.start + chunk);
            if seen.replace(start) != Some(start) && !self.consider_slots(start, shape, PER_SLAB) {
                let free = (start.saturating_sub(shape.chunks).max(among.start)..start).rev();
                let free = free.take_while(|&chunk| runs::use_of(view, chunk) == Use::Free).count();
                let start = (start - free.min(shape.chunks - 1)).min(last);
                let _ = self.consider_window(start..start + shape.chunks);
            }
            if self.best.is_some() && self.effort > EFFORT {
                break;
            }
        }
        if self.best.is_none() {
            runs::starts(view)
                .any(|at| self.consider_slots(at, shape, usize::MAX) && self.best.is_some());
        }
        let mut start = among.start;
        while self.best.is_none() && start <= last {
            start = self.consider_window(start..start + shape.chunks).err().unwrap_or(usize::MAX);
        }
        self.finish()
    }

    /// Numbers below `count`, evenly spread from a random one.
    fn sample(&self, count: usize) -> impl Iterator<Item = usize> + use<> {
        let (random, samples, count) =
            (self.random as u64, SAMPLES.min(count) as u64, count as u64);
        (0..samples).map(move |nth| ((random + nth * count / samples) % count) as usize)
    }

    fn age(&self, record: Record) -> u32 {
        // The clock is read last, so that it is not behind. The difference survives its wrapping.
        let last_use = record.last_use();
        self.table.clock().load(Relaxed).wrapping_sub(last_use)
    }

    fn beats_best(&self, age: u32) -> bool {
        self.best.as_ref().is_none_or(|(best, _)| age > *best)
    }

    fn can_go(&mut self, record: Record) -> bool {
        let (state, is_claimed) = (record.state(), record.claim().holder().is_some());
        if state.is_unsealed() || self.table.holds.is_held(&self.table.view, record.index()) {
            return false;
        }
        let can_go = state.is_sealed() && !is_claimed;
        self.was_busy |= !can_go && state.phase() != Phase::Retired;
        can_go
    }

    fn consider(&mut self, record: Record) {
        let (state, age) = (record.state(), self.age(record));
        if self.beats_best(age) && self.can_go(record) {
            self.best = Some((age, Victim::Object(record, state)));
        }
    }

    /// Considers some objects of the slab at `start`, and says whether it is of the class.
    fn consider_slots(&mut self, start: usize, shape: Shape, most: usize) -> bool {
        let Table { view, slabs, records, .. } = self.table;
        if !slabs.peek(view, start).is_some_and(|it| it.shape().serves(shape) && !it.is_empty()) {
            return false;
        }
        match slabs.claim(view, self.me, start) {
            Ok(Some(slab)) => {
                let occupants = slab.occupants(self.random >> 8).take(most);
                occupants.filter_map(|index| records.get(index)).for_each(|it| self.consider(it));
            }
            _ => self.was_busy = true,
        }
        true
    }

    /// Considers evicting all that touches the window. If that cannot be, or is no better, it says
    /// from which chunk on a window might be.
    fn consider_window(&mut self, window: Range<usize>) -> Result<(), usize> {
        let Table { view, slabs, records, .. } = self.table;
        let (mut chunk, mut age) = (runs::start_of(view, window.start), u32::MAX);
        self.effort += window.len();
        while chunk < window.end {
            let next = match runs::use_of(view, chunk) {
                Use::Free => chunk + 1,
                Use::Other => return Err(chunk.max(window.start) + 1),
                Use::First | Use::Next => {
                    let next = runs::end_of(view, chunk).max(window.start + 1);
                    let Ok(Some(slab)) = slabs.claim(view, self.me, chunk) else {
                        self.was_busy = true;
                        return Err(next);
                    };
                    for record in slab.occupants(0).filter_map(|index| records.get(index)) {
                        (age, self.effort) = (age.min(self.age(record)), self.effort + 1);
                        if !self.beats_best(age) || !self.can_go(record) {
                            return Err(next);
                        }
                    }
                    if slab.is_empty() {
                        slabs.free(view, &slab);
                    }
                    next
                }
            };
            chunk = next;
        }
        if self.beats_best(age) {
            self.best = Some((age, Victim::Window(window)));
        }
        Ok(())
    }

    /// Evicts the choice. `Some(0)` means that things have changed, and the caller should look again.
    fn finish(self) -> Result<Option<usize>, Busy> {
        let (table @ Table { view, slabs, records, .. }, me) = (self.table, self.me);
        let window = match self.best {
            None if self.was_busy => return Err(Busy),
            None => return Ok(None),
            Some((_, Victim::Object(record, state))) => {
                return Ok(Some(evict(table, me, record, state).into()));
            }
            Some((_, Victim::Window(window))) => window,
        };
        let mut victims = Vec::new();
        slabs.look_from(window.start);
        let chunks = runs::start_of(view, window.start)..window.end;
        for start in chunks.filter(|&chunk| runs::use_of(view, chunk) == Use::First) {
            if let Some(slab) = slabs.claim(view, me, start)? {
                let occupants = slab.occupants(0).filter_map(|index| records.get(index));
                victims.extend(occupants.map(|record| (record, record.state())));
            }
        }
        // One that a rival has evicted meanwhile is out of the way too.
        let victims = victims.into_iter().filter(|(record, state)| record.is_still(*state));
        Ok(Some(victims.take_while(|&(record, state)| evict(table, me, record, state)).count()))
    }
}

/// Removes the object of which `seen` was a state unless it has a holder, and says whether it did.
fn evict(table: &Table, me: PeerId, record: Record, seen: State) -> bool {
    // Without the claim, a second evicter's mark could hide that a holder has undone the first's.
    if !take_claim(table, me, record) {
        return false;
    }
    let sealed = record.state();
    let mut is_evicted =
        sealed.is_of(seen) && sealed.is_sealed() && record.change(sealed, Phase::Evicting);
    if is_evicted {
        step("evict: marked");
        let is_held = table.holds.is_held(&table.view, record.index());
        let verdict = if is_held { Phase::Sealed } else { Phase::Removed };
        is_evicted = record.change(sealed.with(Phase::Evicting), verdict) && !is_held;
        step("evict: decided");
    }
    give_up(table, me, record);
    is_evicted
}
