//! How large a new mapping should be, and which part of it to use. This is arithmetic alone.

use crate::heap::{self, GRANULE, MAX_LEN};
use crate::pool::config::Config;
use crate::pool::records::{Mapping, Role};
use crate::registrar::Limits;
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

/// What the source and the registrar say of themselves.
pub(in crate::pool) struct Terms {
    pub(in crate::pool) source: &'static str,
    pub(in crate::pool) page_size: usize,
    pub(in crate::pool) can_release: bool,
    pub(in crate::pool) registrar: &'static str,
    pub(in crate::pool) limits: Limits,
}

/// What to ask the source for.
#[derive(Clone, Copy)]
pub(in crate::pool) struct Plan {
    pub(in crate::pool) len: usize,
    pub(in crate::pool) least: usize,
    pub(in crate::pool) align: usize,
    role: Role,
    /// The bytes that an `Own` mapping gives the heap, so that no other block can join it.
    pub(super) block: usize,
    /// Lengths are multiples of this.
    page: usize,
    /// Segments' addresses and lengths are multiples of this.
    unit: usize,
    /// The longest segment.
    largest: usize,
}

impl Plan {
    /// A plan for a pool that holds `held` bytes.
    pub(in crate::pool) fn new(
        need: Need,
        config: &Config,
        terms: &Terms,
        held: usize,
    ) -> Result<Self, Error> {
        let Terms { page_size, limits, .. } = *terms;
        if !page_size.is_power_of_two() || !limits.align.is_power_of_two() {
            let name = if page_size.is_power_of_two() { terms.registrar } else { terms.source };
            let why = "its page size or alignment is not a power of two";
            return Err(Error::invalid(why).with_backend(name));
        }
        let unit = limits.align.max(GRANULE);
        let page = page_size.max(unit);
        let largest = limits.max_len.min(MAX_LEN) / unit * unit;
        let least = need.least.checked_next_multiple_of(page).filter(|_| need.least <= largest);
        let least = least.ok_or_else(|| {
            Error::new(ErrorKind::TooLarge, "a block must lie inside one registration")
                .with_backend(terms.registrar)
                .with_request(need.least)
                .with_limit("the largest registration", largest)
        })?;
        if least > config.limit {
            return Err(Error::new(ErrorKind::TooLarge, "the request can never fit in the pool")
                .with_request(least)
                .with_limit("the pool's limit", config.limit)
                .with_cure("raise the limit"));
        }
        // A common segment grows to a quarter of the pool, to keep keys few.
        let grown = 1 << (held / 4).clamp(FIRST_SEGMENT, LARGEST_SEGMENT).ilog2();
        let common = config.segment_size.unwrap_or(grown).min(largest);
        let (role, len) = match need.len.min(largest) {
            len if len >= config.huge_size && terms.can_release => (Role::Own, len),
            len if len > common / 2 => (Role::Fitted, len),
            _ => (Role::Common, common),
        };
        let len = len.checked_next_multiple_of(page).unwrap_or(least);
        let (align, block) = (need.align.max(unit), heap::round(need.len));
        Ok(Self { len, least, align, role, block, page, unit, largest })
    }

    /// A plan for about half as much, if that could still serve.
    pub(in crate::pool) fn halved(self) -> Option<Self> {
        let len = (self.len / 2 / self.page * self.page).max(self.least);
        (len < self.len).then_some(Self { len, ..self })
    }

    /// A plan for at most `room` bytes, if that could still serve.
    pub(super) fn within(self, room: usize) -> Option<Self> {
        let len = self.len.min(room / self.page * self.page);
        (len >= self.least).then_some(Self { len, ..self })
    }

    /// The part of a mapping that the pool uses, if that serves the plan. It starts as early as it
    /// can while the request still fits in the first segment.
    pub(in crate::pool) fn window(self, mapping: &Mapping) -> Option<Segment> {
        let (whole, held) = (mapping.whole.get(), mapping.held.get());
        whole.addr().checked_add(whole.len())?;
        let least = self.least.min(self.largest);
        let aligned = crate::source::fit(&whole, least, self.align)?;
        let early = whole.addr().wrapping_neg() & (self.unit - 1);
        let is_padding = self.role != Role::Common
            && whole.len() - aligned < self.len.saturating_add(self.align);
        let fits_early = aligned - early + least <= held.min(self.largest);
        let start = if fits_early && !is_padding { early } else { aligned };
        let len = (whole.len() - start).min(held) / self.unit * self.unit;
        whole.slice(start, len).filter(|_| len >= least)
    }

    /// What a source gives beyond the plan serves other blocks too.
    pub(in crate::pool) fn role_of(self, window: &Segment) -> Role {
        let extra = window.len().saturating_sub(self.len);
        if extra >= self.page.max(window.page_size()) { Role::Common } else { self.role }
    }

    /// A window, cut into ranges that the registrar can take.
    pub(in crate::pool) fn cut(self, window: Segment) -> impl Iterator<Item = Segment> {
        let piece = move |at| window.slice(at, self.largest.min(window.len() - at));
        (0..window.len()).step_by(self.largest).filter_map(piece)
    }
}
