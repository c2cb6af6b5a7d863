//! Counts the mappings that watching may cost the process, and decides what may still be watched.
//!
//! A watched mapping never merges with memory that is mapped beside it later, not even once it is
//! unwatched. So each end of a mapping that was ever watched counts as one, until the mapping goes.
//! Changes are charged at their worst as they happen, and a recount finds what they really cost.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::time::Instant;

use crate::os::maps::Mapping;

// Levels of cost, in units of a 32nd of the limit.
const UNITS: usize = 32;
/// From here a new ordinary mapping must first be refused some times, four times as often for each
/// further unit. Refused neighbours merge meanwhile, and are then watched for the price of one.
const SLOW: usize = 20;
const ORDINARY_FULL: usize = 26;
const FAVOURED_FULL: usize = 27;
/// Only holes that the program makes in watched mappings take the cost this far.
const UNWATCH_ORDINARY: usize = 28;
/// What is left above covers the events that have not been counted yet.
const UNWATCH_ALL: usize = 30;

/// Who goes first when the budget is short.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Rank {
    Ordinary,
    /// The heap, a mapping that grows into a reserve, or one with a persistent registration.
    Favoured,
}

/// It allocates only when it is made, so the reader's thread can use it.
pub(super) struct Budget {
    unit: usize,
    /// What was watched, sorted by start. Those since the last recount may overlap, or be gone.
    ranges: VecDeque<Range<usize>>,
    /// Room for the next recount's result.
    spare: VecDeque<Range<usize>>,
    /// The cost that the last recount found.
    counted: usize,
    /// The most that it can have grown since.
    added: usize,
    /// How many of `ranges` have been unmapped since.
    freed: usize,
    /// The cost when mappings were last unwatched, or zero if it has been low since.
    unwatched_at: usize,
    /// Ordinary mappings refused since one was admitted.
    refusals: usize,
    /// When a recount is worth its time even if nothing was seen to change.
    stale_at: Instant,
}

impl Budget {
    /// A budget of `limit` mappings.
    pub(super) fn new(limit: usize) -> Self {
        let unit = (limit / UNITS).max(1);
        let [ranges, spare] = [(); 2].map(|()| VecDeque::with_capacity(UNITS * unit));
        let (counted, added, freed, unwatched_at, refusals) = Default::default();
        let stale_at = Instant::now();
        Self { unit, ranges, spare, counted, added, freed, unwatched_at, refusals, stale_at }
    }

    fn level(&self) -> usize {
        (self.counted + self.added) / self.unit
    }

    /// The end of the counted range that starts at `start`.
    fn end_of(&self, start: usize) -> Option<usize> {
        let index = self.ranges.binary_search_by_key(&start, |range| range.start).ok()?;
        Some(self.ranges[index].end)
    }

    /// Whether `range` may be watched, in which case it is counted.
    pub(super) fn admit(&mut self, range: Range<usize>, rank: Rank) -> bool {
        let (full, unwatched) = match rank {
            Rank::Ordinary => (ORDINARY_FULL, UNWATCH_ORDINARY),
            Rank::Favoured => (FAVOURED_FULL, UNWATCH_ALL),
        };
        if self.end_of(range.start) >= Some(range.end) {
            return self.counted < unwatched * self.unit;
        }
        let level = self.level();
        if level >= full {
            return false;
        }
        if rank == Rank::Ordinary && level >= SLOW {
            self.refusals += 1;
            if self.refusals <= 4 << (2 * (level - SLOW)) {
                return false;
            }
            self.refusals = 0;
        }
        self.add(range);
        true
    }

    /// Counts a range that is watched already: a mapping takes its watch along when it moves.
    pub(super) fn add(&mut self, range: Range<usize>) {
        self.added += 2;
        insert(&mut self.ranges, range);
    }

    /// Counts the two ends that unmapping `hole` may have given to watched mappings.
    pub(super) fn unmapped(&mut self, hole: &Range<usize>) {
        let [first, after] =
            [hole.start, hole.end].map(|at| self.ranges.partition_point(|it| it.start < at));
        self.freed += after.saturating_sub(first);
        // The ranges stay until a recount, since the address may have been watched again by now.
        if after > 0 && self.ranges[after - 1].end > hole.start {
            self.added += 2;
        } else {
            // A mapping has grown in place, which sends no event.
            self.add(hole.start.saturating_sub(1)..hole.end.saturating_add(1));
        }
    }

    /// Whether a recount might spare the next mapping a refusal.
    pub(super) fn is_stale(&self) -> bool {
        self.level() >= SLOW
            && (self.added + self.freed >= self.unit || Instant::now() >= self.stale_at)
    }

    /// Whether events may have taken the cost too far since the last recount.
    pub(super) fn may_be_exceeded(&self) -> bool {
        self.level() >= UNWATCH_ORDINARY && self.added >= self.unit
    }

    /// The highest rank that the caller must now stop watching, if any.
    pub(super) fn take_excess(&mut self) -> Option<Rank> {
        if self.counted < UNWATCH_ORDINARY * self.unit || self.counted <= self.unwatched_at {
            return None;
        }
        self.unwatched_at = self.counted;
        Some(if self.counted < UNWATCH_ALL * self.unit { Rank::Ordinary } else { Rank::Favoured })
    }

    /// Finds the real cost. `list` gives its argument each mapping in order.
    pub(super) fn recount(&mut self, list: impl FnOnce(&mut dyn FnMut(Mapping)) -> io::Result<()>) {
        let (began, mut cost, mut reach) = (Instant::now(), 0, 0);
        let (mut old, new) = (self.ranges.iter().peekable(), &mut self.spare);
        let mut previous: Option<(Mapping, bool)> = None;
        new.clear();
        let listed = list(&mut |mapping| {
            let first = old.peek().map(|range| range.start);
            while let Some(range) = old.next_if(|range| range.start < mapping.end) {
                reach = range.end.max(reach);
            }
            let counts =
                reach > mapping.start && (mapping.is_private_anonymous() || mapping.is_shared);
            let before = previous.replace((mapping, counts));
            if counts {
                let is_shared_end = before.is_some_and(|it| it.1 && it.0.end == mapping.start);
                cost += 2 - usize::from(is_shared_end);
                insert(new, mapping.range());
            } else if let Some((before, false)) = before
                && (first, reach) == (Some(before.end), mapping.start)
                && [before, mapping]
                    .iter()
                    .all(|it| it.is_private_anonymous() && it.protection != 0)
            {
                // A watched mapping kept these two apart, and filling its place will not join them.
                cost += 1;
                insert(new, before.end..mapping.start);
            }
        });
        // Counting then takes a fiftieth of the time at most.
        self.stale_at = Instant::now() + 50 * began.elapsed();
        if listed.is_ok() {
            std::mem::swap(&mut self.ranges, &mut self.spare);
        } else {
            cost = self.counted + self.added;
        }
        (self.counted, self.added, self.freed) = (cost, 0, 0);
        if cost < UNWATCH_ORDINARY * self.unit {
            self.unwatched_at = 0;
        }
    }
}

/// With no room left, this widens a neighbour, which can only make a recount find more.
fn insert(ranges: &mut VecDeque<Range<usize>>, range: Range<usize>) {
    let index = match ranges.binary_search_by_key(&range.start, |it| it.start) {
        Err(index) if ranges.len() < ranges.capacity() => return ranges.insert(index, range),
        Err(index) => index.saturating_sub(1),
        Ok(index) => index,
    };
    ranges[index] = ranges[index].start.min(range.start)..ranges[index].end.max(range.end);
}

#[cfg(test)]
mod tests;
