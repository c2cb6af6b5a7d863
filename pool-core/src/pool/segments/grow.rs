//! Adds a mapping to a pool: sizes it, acquires it, registers it and installs it, or undoes it all.

use core::cell::Cell;

use super::release::InHand;
use super::{Mapping, Role, SegmentRecord};
use crate::heap::{self, GRANULE, MAX_LEN, MAX_SEGMENTS};
use crate::pool::errand::Errand;
use crate::pool::inner::{Inner, State};
use crate::pool::poison;
use crate::pool::record::{Links, List, Rec};
use crate::sync::atomic::Ordering::Relaxed;
use crate::{Error, ErrorKind, Segment};

const FIRST_SEGMENT: usize = 2 << 20;
const LARGEST_SEGMENT: usize = 64 << 20;

/// The contiguous room that a request needs.
#[derive(Clone, Copy)]
pub(in crate::pool) struct Need {
    /// What serves it well, such as a whole slab.
    pub(in crate::pool) len: usize,
    /// What serves it at all.
    pub(in crate::pool) least: usize,
    pub(in crate::pool) align: usize,
}

/// What to ask the source for.
#[derive(Clone, Copy)]
pub(in crate::pool) struct Plan {
    len: usize,
    least: usize,
    align: usize,
    role: Role,
    /// The bytes that an `Own` mapping gives the heap, so that no other block can join it.
    block: usize,
    /// Lengths are multiples of this.
    page: usize,
    /// Segments' addresses and lengths are multiples of this.
    unit: usize,
    largest: usize,
}

impl Plan {
    /// A plan for about half as much, if that could still serve.
    pub(in crate::pool) fn halved(self) -> Option<Self> {
        let len = (self.len / 2 / self.page * self.page).max(self.least);
        (len < self.len).then_some(Self { len, ..self })
    }
}

/// Bytes that count against the limit while the source is being asked for them.
struct Promise<'a>(&'a Inner, usize);

impl Drop for Promise<'_> {
    fn drop(&mut self) {
        if self.1 > 0 {
            self.0.state.lock().promised -= self.1;
        }
    }
}

impl Inner {
    /// The size of a common segment: fixed, or a quarter of the pool, to keep keys few.
    fn segment_size(&self, held: usize) -> usize {
        let grown = 1 << (held / 4).clamp(FIRST_SEGMENT, LARGEST_SEGMENT).ilog2();
        self.config.segment_size.unwrap_or(grown)
    }

    pub(in crate::pool) fn plan(&self, need: Need) -> Result<Plan, Error> {
        let backend = self.backend();
        let (limits, page) = (backend.registrar.bounds(), backend.source.granule());
        if !page.is_power_of_two() || !limits.align.is_power_of_two() {
            let name = if page.is_power_of_two() {
                backend.registrar.label()
            } else {
                backend.source.label()
            };
            let why = "its page size or alignment is not a power of two";
            return Err(Error::invalid(why).with_backend(name));
        }
        let unit = limits.align.max(GRANULE);
        let page = page.max(unit);
        let largest = limits.max_len.min(MAX_LEN) / unit * unit;
        let least = need.least.checked_next_multiple_of(page).filter(|_| need.least <= largest);
        let least = least.ok_or_else(|| {
            Error::new(ErrorKind::TooLarge, "a block must lie inside one registration")
                .with_backend(backend.registrar.label())
                .with_request(need.least)
                .with_limit("the largest registration", largest)
        })?;
        if least > self.config.limit {
            return Err(Error::new(ErrorKind::TooLarge, "the request can never fit in the pool")
                .with_request(least)
                .with_limit("the pool's limit", self.config.limit)
                .with_cure("raise the limit"));
        }
        let common = self.segment_size(self.state.lock().held).min(largest);
        let (role, len) = match need.len.min(largest) {
            len if len >= self.config.huge_size && backend.source.takes_back() => (Role::Own, len),
            len if len > common / 2 => (Role::Fitted, len),
            _ => (Role::Common, common),
        };
        let len = len.checked_next_multiple_of(page).unwrap_or(least);
        let (align, block) = (need.align.max(unit), heap::round(need.len));
        Ok(Plan { len, least, align, role, block, page, unit, largest })
    }

    /// Adds a mapping, and runs `take` before any other thread can use its room. If `take` finds
    /// nothing, the mapping goes back.
    pub(in crate::pool) fn grow<T>(
        &self,
        plan: Plan,
        take: impl FnOnce(&mut State) -> Result<Option<T>, Error>,
    ) -> Result<Option<T>, Error> {
        let _errand = Errand::to_grow(self)?;
        let mapping = self.acquire(plan)?;
        let (whole, held) = (mapping.whole, mapping.held);
        let registered = InHand::new(self, mapping).next(|mapping| self.register(mapping, plan));
        let taken = registered.map_or(Ok(()), |(_, result)| result).and_then(|()| {
            let mut state = self.state.lock();
            state.install(mapping, plan)?;
            let taken = take(&mut state);
            if matches!(taken, Ok(Some(_))) || !state.uninstall(mapping) {
                state.peak = state.peak.max(state.held);
                state.fallbacks |= whole.fallbacks();
                return Ok(Ok(taken));
            }
            Ok(Err(taken))
        });
        match taken {
            Ok(Ok(taken)) => {
                event!(debug, "the pool grew by {held} bytes at {:#x}", whole.addr());
                if !whole.fallbacks().is_empty() {
                    event!(warn, "the source fell back: {:?}", whole.fallbacks());
                }
                taken
            }
            Ok(Err(taken)) => self.dispose(mapping).and(taken),
            Err(error) => {
                event!(debug, "the pool could not grow: {error}");
                Err(self
                    .dispose(mapping)
                    .map_or_else(|_| error.clone().with_registration_left(), |_| error.clone()))
            }
        }
    }

    /// Gets a mapping that counts as held, and is in no list.
    fn acquire(&self, mut plan: Plan) -> Result<Rec<Mapping>, Error> {
        let mut state = self.state.lock();
        let fits = |spare: &Rec<Mapping>| window(spare, plan).is_some();
        if let Some(spare) = state.unregistered.iter().find(fits) {
            state.unregistered.remove(spare);
            return Ok(spare);
        }
        let (limit, used) = (self.config.limit, state.held + state.promised);
        plan.len = plan.len.min(limit.saturating_sub(used) / plan.page * plan.page);
        if plan.len < plan.least {
            return Err(Error::new(ErrorKind::Exhausted, "the pool is at its limit")
                .with_request(plan.least)
                .with_limit("the pool's limit", limit)
                .with_usage(used)
                .with_cure("free buffers, or raise the limit"));
        }
        state.promised += plan.len;
        drop(state);
        let mut promise = Promise(self, plan.len);

        // The record comes first, so that nothing can fail while the segment has no owner.
        let layout = core::alloc::Layout::new::<Mapping>();
        let record = self.tables.allocate(layout)?;
        let whole = self.backend().source.get(plan.len, plan.align).inspect_err(|_| {
            // SAFETY: allocated just above.
            unsafe { self.tables.deallocate(record, layout) }
        })?;
        let mut state = self.state.lock();
        state.promised -= core::mem::take(&mut promise.1);
        // What a source gives beyond the limit is neither registered nor used.
        let held = whole.len().min(limit.saturating_sub(state.held + state.promised));
        state.held += held;
        let mapping = Mapping {
            links: Links::default(),
            whole,
            held,
            role: Cell::new(Role::Common),
            born: self.growths.fetch_add(1, Relaxed),
            users: Cell::new(0),
            segments: List::default(),
            is_tainted: Cell::new(false),
        };
        // SAFETY: fresh memory of a mapping's layout, which lives until `dispose` frees it.
        unsafe {
            record.cast().write(mapping);
            Ok(Rec::from_ptr(record.cast()))
        }
    }

    /// Cuts a mapping into segments that the registrar can take, and registers each.
    fn register(&self, mapping: Rec<Mapping>, plan: Plan) -> Result<(), Error> {
        let window = window(&mapping, plan).ok_or_else(|| {
            Error::new(ErrorKind::Backend, "the segment does not hold what was asked for")
                .with_backend(self.backend().source.label())
                .with_request(plan.least)
                .with_limit("the segment", mapping.whole.len())
        })?;
        let is_generous =
            window.len().saturating_sub(plan.len) >= plan.page.max(window.page_size());
        mapping.role.set(if is_generous { Role::Common } else { plan.role });
        for offset in (0..window.len()).step_by(plan.largest) {
            let Some(range) = window.slice(offset, plan.largest.min(window.len() - offset)) else {
                break;
            };
            let segment = self.state.lock().new_record()?;
            segment.range.set(range);
            segment.mapping.set(Some(mapping));
            mapping.segments.push(segment);
            segment.register()?;
        }
        Ok(())
    }
}

/// The part of a mapping that the pool uses, if that serves the plan. It starts as early as it can
/// while the request still fits in the first segment.
fn window(mapping: &Mapping, plan: Plan) -> Option<Segment> {
    let whole = mapping.whole;
    whole.addr().checked_add(whole.len())?;
    let least = plan.least.min(plan.largest);
    let aligned = crate::source::fit(&whole, least, plan.align)?;
    let early = whole.addr().wrapping_neg() & (plan.unit - 1);
    let is_padding =
        plan.role != Role::Common && whole.len() - aligned < plan.len.saturating_add(plan.align);
    let fits_early = aligned - early + least <= mapping.held.min(plan.largest);
    let start = if fits_early && !is_padding { early } else { aligned };
    let len = (whole.len() - start).min(mapping.held) / plan.unit * plan.unit;
    whole.slice(start, len).filter(|_| len >= least)
}

impl State {
    fn new_record(&mut self) -> Result<Rec<SegmentRecord>, Error> {
        if let Some(record) = self.unused_records.pop() {
            return Ok(record);
        }
        if self.records.len() == MAX_SEGMENTS {
            return Err(Error::new(ErrorKind::Exhausted, "the pool has too many segments")
                .with_count_limit("the number of segments", MAX_SEGMENTS)
                .with_cure("raise the segment size"));
        }
        self.records.reserve(1)?;
        let record =
            Rec::new(self.pool.tables, SegmentRecord::new(self.pool, self.records.len() as u32))?;
        record.span.segment.set(Some(record));
        self.records.push(record)?;
        Ok(record)
    }

    /// Puts a registered mapping in service, or changes nothing.
    fn install(&mut self, mapping: Rec<Mapping>, plan: Plan) -> Result<(), Error> {
        let pool = self.pool;
        pool.segments.reserve(&mut self.segment_writer, mapping.segments.iter().count())?;
        for segment in mapping.segments.iter() {
            let range = segment.range();
            let len = if segment.is_own() { plan.block.min(range.len()) } else { range.len() };
            let added = self.heap.add_segment(range.addr(), len, segment.id);
            segment.heap_handle.set(Some(added.inspect_err(|_| self.remove_from_heap(mapping))?));
        }
        for segment in mapping.segments.iter() {
            let range = segment.range();
            poison::mark(pool.config.is_host, range.as_ptr(), range.len(), false);
            segment.set_node();
            pool.segments.insert(&mut self.segment_writer, segment)?;
            segment.enter_service();
            self.segment_count += 1;
        }
        self.mappings.push(mapping);
        self.idle += mapping.held;
        Ok(())
    }
}
