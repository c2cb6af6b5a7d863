//! Finding a record and bytes for a new object: what is free, then what is idle, then by eviction.

use core::ops::Range;

use super::classes::Shape;
use super::evict::Search;
use super::life::{give_up, recover, take_claim};
use super::record::{Phase, Record};
use super::slabs::Busy;
use super::table::Table;
use super::tenancy::{retry, tidy};
use crate::shm::errors::error;
use crate::shm::header::placements;
use crate::shm::seats::PeerId;
use crate::shm::step::step;
use crate::sync::atomic::AtomicUsize;
use crate::sync::atomic::Ordering::Relaxed;
use crate::{Error, ErrorKind};

/// What creating an object needs of the system, when it meets a rival or finds no room.
pub trait System {
    /// Asks whether the tenants of `seats` live, and frees the seats that are known to be gone.
    fn look_for_dead(&self, seats: Range<usize>);
    /// Takes back all that the dead owned, at the cost of a system call for each seat.
    fn reclaim_all(&self);
    /// Asks pools and endpoints for their idle chunks, further afield each time. It says no once
    /// there is no one left to ask.
    fn ask_for_idle(&self, _nth: u32) -> bool {
        false
    }
    /// Lets others finish what they are in the middle of. It says no once it has waited enough.
    fn pause(&self, _nth: u32) -> bool {
        false
    }
    /// The NUMA node to take chunks from first.
    fn home_node(&self) -> u32 {
        0
    }
}

/// While the region stays full, one eviction in this many first looks everywhere for idle room.
const THOROUGH_EVERY: u32 = 64;
/// It also asks whether this many seats' tenants live, taking them in turn.
const PROBES: usize = 16;
/// How often others may take the room that one call has made, before it gives up.
const ROUNDS: u32 = 1000;
/// The clock ticks about this often while the region's contents are replaced once.
const TICKS: usize = 4096;

/// One call's request.
pub(super) struct Request<'a, S> {
    pub(super) table: &'a Table,
    pub(super) me: PeerId,
    pub(super) system: &'a S,
    /// Where to count evictions, if they are allowed.
    pub(super) evictions: Option<&'a AtomicUsize>,
}

impl<S: System> Request<'_, S> {
    /// A free record, claimed and marked as in use.
    #[inline]
    pub(super) fn record(&self) -> Result<Record, Error> {
        let (table, me) = (self.table, self.me);
        let hinted = table.records.get(table.notes(me.seat()).record.load(Relaxed) as usize);
        if let Some(record) = hinted.filter(|&record| take_record(table, me, record)) {
            return Ok(record);
        }
        self.search_for_record()
    }

    fn search_for_record(&self) -> Result<Record, Error> {
        let (table, me) = (self.table, self.me);
        let found = self.insist(
            false,
            |is_thorough| find_record(table, me, is_thorough),
            |search| search.for_record(),
        );
        if found.is_some_and(|(_, has_evicted)| has_evicted) {
            // It took the record that it freed, so the next call need not look for that.
            table.lacking_records().store(1, Relaxed);
        }
        found.map(|(record, _)| record).ok_or_else(|| {
            error(ErrorKind::Exhausted, "the region's table of objects is full")
                .with_count_limit("`max_objects`", table.capacity())
                .with_cure(
                    "remove some, allow eviction, or create the region with a larger `max_objects`",
                )
        })
    }

    /// Gives the record a place for `len` bytes, which are no more than the table's largest.
    #[inline]
    pub(super) fn bytes(&self, record: Record, len: usize) -> Result<(), Error> {
        let (table @ Table { view, slabs, .. }, me) = (self.table, self.me);
        let least = Shape::least(len, view.header().chunk_size);
        // The clock is a line that all share, and one object in place of another ages no others.
        if !put_in_spare(table, me, record, least) {
            if slabs.put_in_class(view, me, record, least) != Ok(true) {
                self.make_room(record, len, least)?;
            }
            self.advance_clock(least.stride);
        }
        Ok(())
    }

    fn make_room(&self, record: Record, len: usize, least: Shape) -> Result<(), Error> {
        let (table @ Table { view, slabs, .. }, me) = (self.table, self.me);
        let (system, among, chunk_size) = (self.system, table.chunks(), view.header().chunk_size);
        let thrifty = least.thrifty(chunk_size, (among.len() / 16).max(least.chunks));
        let attempt = |is_thorough: bool| {
            let in_class = slabs.put_in_class(view, me, record, least);
            if in_class == Ok(true) || put_in_spare(table, me, record, least) {
                return Ok(Some(()));
            }
            let mut was_busy = in_class.is_err();
            for shape in [thrifty, least] {
                let is_hopeless = !is_thorough && slabs.is_lacking(shape.chunks);
                let part = if is_hopeless {
                    slabs.near_cursor(shape.chunks, &among)
                } else {
                    among.clone()
                };
                match put_in_new(table, me, system, record, shape, part) {
                    Ok(true) => return Ok(Some(())),
                    Ok(false) => slabs.set_lacking(shape.chunks),
                    Err(Busy) => was_busy = true,
                }
                if shape == least {
                    break;
                }
            }
            if was_busy { Err(Busy) } else { Ok(None) }
        };
        let evict = |search: Search<'_>| match search.for_bytes(thrifty, among.clone()) {
            Ok(None) if thrifty != least => Search::new(table, me).for_bytes(least, among.clone()),
            outcome => outcome,
        };
        let cure = match self.evictions {
            Some(_) => "let go of some objects, or create a larger region",
            None => "remove some objects, allow eviction, or create a larger region",
        };
        let found = self.insist(true, attempt, evict);
        if found.is_some_and(|(_, has_evicted)| has_evicted) {
            // What is left of the chunks that it freed is near the cursor.
            slabs.set_lacking(least.chunks);
        }
        found.map(drop).ok_or_else(|| {
            error(ErrorKind::Exhausted, "the region has no room for the object")
                .with_request(len)
                .with_limit("its capacity", view.heap().len())
                .with_usage(view.heap().len() - view.free_chunks_count() * chunk_size)
                .with_cure(cure)
        })
    }

    /// Repeats `attempt` after each way of making room, and says whether that took eviction.
    fn insist<T>(
        &self,
        needs_chunks: bool,
        attempt: impl Fn(bool) -> Result<Option<T>, Busy>,
        evict: impl Fn(Search<'_>) -> Result<Option<usize>, Busy>,
    ) -> Option<(T, bool)> {
        let (table, me) = (self.table, self.me);
        let searches = table.notes(me.seat()).searches.load(Relaxed);
        // It is at a loss while it has nothing to evict.
        let (mut is_at_a_loss, mut is_probe_due) =
            (self.evictions.is_none(), searches % THOROUGH_EVERY == 0);
        let mut is_thorough = is_at_a_loss || is_probe_due;
        let (mut pauses, mut requests, mut has_evicted) = (0, 0, false);
        for _ in 0..ROUNDS {
            let mut outcome = attempt(is_thorough);
            if !matches!(outcome, Ok(Some(_))) {
                if is_at_a_loss {
                    self.system.reclaim_all();
                } else if core::mem::take(&mut is_probe_due) {
                    let seats = table.view.header().seats;
                    let first =
                        (searches / THOROUGH_EVERY) as usize % seats.div_ceil(PROBES) * PROBES;
                    self.system.look_for_dead(first..seats.min(first + PROBES));
                }
                if tidy(table, me) || is_thorough {
                    outcome = attempt(is_thorough);
                }
            }
            let was_busy = match outcome {
                Ok(Some(found)) => return Some((found, has_evicted)),
                other => other.is_err(),
            };
            let evicted = self.evictions.map(|total| {
                evict(Search::new(table, me))
                    .inspect(|count| _ = total.fetch_add(count.unwrap_or(0), Relaxed))
            });
            match evicted.unwrap_or(Ok(None)) {
                Ok(Some(count)) => {
                    (is_thorough, is_at_a_loss) = (count == 0, false);
                    has_evicted |= count > 0;
                }
                _ if !is_at_a_loss => (is_thorough, is_at_a_loss) = (true, true),
                // A reader that came too late for what was evicted may be holding up its end.
                evicted
                    if (was_busy || has_evicted || evicted.is_err())
                        && self.system.pause(pauses) =>
                {
                    pauses += 1
                }
                _ if needs_chunks && self.system.ask_for_idle(requests) => requests += 1,
                _ => return None,
            }
        }
        None
    }

    fn advance_clock(&self, stride: usize) {
        let table = self.table;
        let grains = table.view.heap().len() / 64;
        let weight = (stride / 64).max(grains / table.capacity());
        let credit = table.notes(self.me.seat()).credit;
        let total = (credit.load(Relaxed) as usize).saturating_add(weight);
        let is_due = total >= grains / TICKS;
        credit.store(if is_due { 0 } else { total as u32 }, Relaxed);
        if is_due {
            table.clock().fetch_add(1, Relaxed);
            retry(table, self.me);
        }
    }
}

#[inline]
fn put_in_spare(table: &Table, me: PeerId, record: Record, wanted: Shape) -> bool {
    let Table { view, slabs, .. } = table;
    let start = (table.notes(me.seat()).spare.load(Relaxed) as usize).checked_sub(1);
    start.is_some_and(|start| {
        slabs.descriptor(start).is_some_and(|at| at.seems_empty() && at.seems_to_serve(wanted))
            && slabs.put_at(view, me, start, record, wanted) == Ok(true)
    })
}

#[inline]
fn take_record(table: &Table, me: PeerId, record: Record) -> bool {
    if record.state().phase() != Phase::Free || !take_claim(table, me, record) {
        return false;
    }
    if record.state().phase() != Phase::Free {
        give_up(table, me, record);
        return false;
    }
    step("create: record claimed");
    table.records.mark(record, true);
    step("create: record marked");
    true
}

fn find_record(table: &Table, me: PeerId, is_thorough: bool) -> Result<Option<Record>, Busy> {
    let (hint, lacking) = (table.notes(me.seat()).record, table.lacking_records());
    if !is_thorough && lacking.load(Relaxed) != 0 {
        return Ok(None);
    }
    let (start, mut outcome) = (hint.load(Relaxed) as usize, Ok(None));
    for record in table.records.unused(start) {
        if take_record(table, me, record) {
            hint.store(record.index(), Relaxed);
            return Ok(Some(record));
        }
        recover(table, me, record);
        outcome = Err(Busy);
    }
    lacking.store(outcome.is_ok().into(), Relaxed);
    outcome
}

/// Makes a slab for the record, on this thread's node if it can.
fn put_in_new(
    table: &Table,
    me: PeerId,
    system: &impl System,
    record: Record,
    shape: Shape,
    among: Range<usize>,
) -> Result<bool, Busy> {
    let put = |among| table.slabs.put_in_new(&table.view, me, record, shape, among);
    let (mut node, runs) = (None, placements(table.view.bytes()));
    let near = runs.filter(|run| run.node == *node.get_or_insert_with(|| system.home_node()));
    let near = near.map(|run| among.start.max(run.start as usize)..among.end.min(run.end as usize));
    if near.filter(|part| !part.is_empty()).any(|part| put(part) == Ok(true)) {
        return Ok(true);
    }
    put(among)
}
