//! The count of all that a pool holds against its limit, and the mappings that are out of service.

use super::plan::Plan;
use crate::pool::records::{Arena, List, Mapping, Rec};
use crate::pool::stats::PoolStats;
use crate::{Error, ErrorKind, Fallbacks, Segment, SideTables};

/// Invariants: `held + promised` is at most the limit. `held` is the sum over the mappings that
/// are in service, in the two lists here, or with a thread that is calling a backend.
pub(in crate::pool) struct Held {
    limit: usize,
    held: usize,
    /// Bytes that the source is being asked for.
    promised: usize,
    peak: usize,
    registered: usize,
    /// Also the generation of the newest keys.
    registrations: u64,
    deregistrations: u64,
    fallbacks: Fallbacks,
    records: Arena<Mapping>,
    /// Mappings that could not be deregistered or released, to be tried again.
    withheld: List<Mapping>,
    /// Mappings with no registration, from a source that takes nothing back.
    unregistered: List<Mapping>,
}

impl Held {
    pub(in crate::pool) fn new(tables: SideTables, limit: usize) -> Self {
        Self {
            limit,
            held: 0,
            promised: 0,
            peak: 0,
            registered: 0,
            registrations: 0,
            deregistrations: 0,
            fallbacks: Fallbacks::empty(),
            records: Arena::new(tables),
            withheld: List::default(),
            unregistered: List::default(),
        }
    }

    pub(in crate::pool) fn bytes(&self) -> usize {
        self.held
    }

    /// A mapping that is held already, and would serve `plan` if it were registered.
    pub(in crate::pool) fn take_unregistered(&mut self, plan: Plan) -> Option<Rec<Mapping>> {
        let spare = self.unregistered.iter().find(|spare| plan.window(spare).is_some());
        spare.inspect(|&spare| self.unregistered.remove(spare))
    }

    /// Sets aside as much of `plan` as the limit allows, and a record, so that nothing can fail
    /// while the new memory has no owner.
    pub(in crate::pool) fn promise(&mut self, plan: Plan) -> Result<(Plan, Rec<Mapping>), Error> {
        let used = self.held + self.promised;
        let plan = plan.within(self.limit - used).ok_or_else(|| {
            Error::new(ErrorKind::Exhausted, "the pool is at its limit")
                .with_request(plan.least)
                .with_limit("the pool's limit", self.limit)
                .with_usage(used)
                .with_cure("free buffers, or raise the limit")
        })?;
        let mapping = self.records.take(|_, _| Mapping::new())?;
        self.promised += plan.len;
        Ok((plan, mapping))
    }

    /// Whether the limit would have room for `plan` if `bytes` were released.
    pub(in crate::pool) fn has_room(&self, plan: Plan, bytes: usize) -> bool {
        plan.within(self.limit - (self.held + self.promised - bytes)).is_some()
    }

    /// Ends a promise, with what the source gave if it gave anything.
    pub(in crate::pool) fn fulfil(&mut self, plan: Plan, into: Rec<Mapping>, got: Option<Segment>) {
        self.promised -= plan.len;
        let Some(whole) = got else { return self.records.recycle(into) };
        into.whole.set(whole);
        // What a source gives beyond the limit is neither registered nor used.
        into.held.set(whole.len().min(self.limit - self.held - self.promised));
        self.held += into.held.get();
    }

    /// A new mapping has been put to use.
    pub(in crate::pool) fn count_growth(&mut self, whole: &Segment) {
        self.peak = self.peak.max(self.held);
        self.fallbacks |= whole.fallbacks();
    }

    /// Counts a key set that pins `bytes` more, and returns its generation.
    pub(in crate::pool) fn count_registration(&mut self, bytes: usize) -> u64 {
        self.registered += bytes;
        self.registrations += 1;
        self.registrations
    }

    pub(in crate::pool) fn count_deregistration(&mut self, bytes: usize) {
        self.registered -= bytes;
        self.deregistrations += 1;
    }

    pub(in crate::pool) fn withhold(&mut self, mapping: Rec<Mapping>) {
        self.withheld.push(mapping);
    }

    pub(in crate::pool) fn take_withheld(&mut self) -> List<Mapping> {
        self.withheld.take()
    }

    pub(in crate::pool) fn keep_unregistered(&mut self, mapping: Rec<Mapping>) {
        self.unregistered.push(mapping);
    }

    /// The source has taken a mapping back. Returns its bytes.
    pub(in crate::pool) fn forget(&mut self, mapping: Rec<Mapping>) -> usize {
        self.held -= mapping.held.get();
        self.records.recycle(mapping);
        mapping.held.get()
    }

    pub(in crate::pool) fn out_of_service(&self) -> impl Iterator<Item = Rec<Mapping>> + use<> {
        self.withheld.iter().chain(self.unregistered.iter())
    }

    pub(in crate::pool) fn report(&self, stats: &mut PoolStats) {
        stats.held_bytes = self.held;
        stats.peak_bytes = self.peak.max(self.held);
        stats.registered_bytes = self.registered;
        stats.withheld_bytes = self.withheld.iter().map(|mapping| mapping.held.get()).sum();
        stats.registrations = self.registrations;
        stats.deregistrations = self.deregistrations;
        stats.fallbacks = self.fallbacks;
        stats.side_table_bytes += self.records.bytes();
    }

    /// `others` is the bytes in service, and with `is_quiet` no thread is calling a backend.
    pub(in crate::pool) fn check(&self, others: usize, is_quiet: bool) {
        assert!(self.held + self.promised <= self.limit && self.registered <= self.held);
        let listed = others + self.out_of_service().map(|it| it.held.get()).sum::<usize>();
        assert!(listed <= self.held && (!is_quiet || (listed, self.promised) == (self.held, 0)));
        assert!(self.unregistered.iter().all(|mapping| mapping.segments.first().is_none()));
    }
}
