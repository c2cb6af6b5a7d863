//! How large a new mapping should be, and which part of it to use. This is arithmetic alone.

use crate::heap::{self, GRANULE, MAX_LEN};
use crate::pool::config::Config;
use crate::pool::records::{Mapping, Role};
use crate::registrar::Limits;
use crate::{Error, ErrorKind, MemoryKind, Segment};

const SMALLEST_SEGMENT: usize = 64 << 10;
const FIRST_SEGMENT: usize = 2 << 20;
const LARGEST_SEGMENT: usize = 64 << 20;
/// The most that is mapped for large blocks which no one has asked for yet.
pub(in crate::pool) const LARGEST_STEP: usize = 1 << 30;
/// Other processes cannot take an idle segment back, so from this size it goes with its block.
const SHARED_HUGE_SIZE: usize = 16 << 20;

/// The contiguous room that a request needs.
#[derive(Clone, Copy)]
pub(in crate::pool) struct Need {
    /// What serves it well, such as a whole slab.
    pub(in crate::pool) len: usize,
    /// What serves it at all.
    pub(in crate::pool) least: usize,
    /// How far apart more of the same would lie.
    pub(in crate::pool) stride: usize,
    pub(in crate::pool) align: usize,
    /// `len` is all that is wanted, and the limit must not cut it short for the sake of a page.
    pub(in crate::pool) is_exact: bool,
}

/// What the source and the registrar say of themselves.
pub(in crate::pool) struct Terms {
    pub(in crate::pool) source: &'static str,
    pub(in crate::pool) page_size: usize,
    pub(in crate::pool) can_release: bool,
    /// The most that the source could ever give.
    pub(in crate::pool) capacity: usize,
    pub(in crate::pool) source_allowances: crate::Allowances,
    pub(in crate::pool) registrar: &'static str,
    pub(in crate::pool) limits: Limits,
}

impl Terms {
    /// Fails if the source or the registrar can never hold `bytes`.
    pub(in crate::pool) fn admit(&self, bytes: usize, kind: ErrorKind) -> Result<(), Error> {
        let (backend, limit, cure) = if bytes > self.limits.max_bytes {
            (self.registrar, self.limits.max_bytes, "raise `ulimit -l`, or the device's own limit")
        } else if bytes > self.capacity {
            (self.source, self.capacity, "ask for less")
        } else {
            return Ok(());
        };
        let error = Error::new(kind, "the request can never fit").with_backend(backend);
        Err(error.with_request(bytes).with_limit("the most that it holds", limit).with_cure(cure))
    }
}

/// What to ask the source for.
#[derive(Clone, Copy)]
pub(in crate::pool) struct Plan {
    pub(in crate::pool) len: usize,
    pub(in crate::pool) least: usize,
    pub(in crate::pool) align: usize,
    pub(in crate::pool) is_prefill: bool,
    role: Role,
    need: Need,
    /// Lengths are multiples of this.
    page: usize,
    /// Segments' addresses and lengths are multiples of this.
    unit: usize,
    /// The longest segment.
    largest: usize,
    /// Blocks below this size should not be the first to use a large mapping.
    pub(in crate::pool) smallest_block: usize,
}

/// The size of a common segment. It starts small where little may be pinned, and grows with the
/// pool to keep keys few.
fn common_size(held: usize, allowance: usize) -> usize {
    let first = (allowance / 32).clamp(SMALLEST_SEGMENT, FIRST_SEGMENT);
    let most = (held / 64).max(LARGEST_SEGMENT).min(allowance / 8).max(first);
    1 << (held / 4).clamp(first, most).ilog2()
}

/// The fewest bytes that are a multiple of both `stride` and `page`, a power of two.
fn common_multiple(stride: usize, page: usize) -> usize {
    stride.saturating_mul(page >> stride.trailing_zeros().min(page.ilog2()))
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
        let (align, role) = (need.align.max(unit), Role::Common);
        let mut plan = Self {
            len: least,
            least,
            align,
            role,
            need,
            page,
            unit,
            largest,
            smallest_block: 0,
            is_prefill: false,
        };
        if plan.within(config.limit).is_none() {
            config.admit(least)?;
        }
        // A first segment is then a quarter of the pool's share, and the largest all of it.
        let allowance = limits.max_bytes.min(config.share.saturating_mul(8));
        let common = config.segment_size.unwrap_or(common_size(held, allowance)).min(largest);
        let is_limited = config.limit.min(limits.max_bytes) < usize::MAX;
        let wanted = match need.len {
            len if len <= largest => len,
            // The rest goes in another mapping, so this one should end with a block and a page.
            _ => match common_multiple(need.stride, page) {
                step if step <= largest => largest / step * step,
                _ => largest,
            },
        };
        let len = if config.huge_size.is_some_and(|huge| wanted >= huge) && terms.can_release {
            plan.role = Role::Own;
            wanted
        } else if wanted > common / 2 {
            plan.role = Role::Large;
            let is_kept_apart = is_limited && wanted > common && !config.is_custom;
            plan.smallest_block = if is_kept_apart { (common / 2).min(wanted / 16) } else { 0 };
            let step = (held / 4).min(LARGEST_STEP).min(largest);
            if need.is_exact { wanted } else { plan.whole_blocks(step.max(wanted), is_limited) }
        } else if config.segment_size.is_none() && common % need.stride > common / 32 {
            plan.whole_blocks(common, is_limited)
        } else {
            common
        };
        // What the registrar would refuse need not be mapped first.
        let room = limits.max_bytes.saturating_sub(held) / page * page;
        plan.len = len.checked_next_multiple_of(page).unwrap_or(least).min(room).max(least);
        Ok(plan)
    }

    /// About `len` bytes of whole blocks. With `may_add`, there are enough of them that the rest of
    /// the last page is a sixteenth at most.
    fn whole_blocks(&self, len: usize, may_add: bool) -> usize {
        let stride = self.need.stride;
        let wastes = |len: usize| {
            let mapped = len.checked_next_multiple_of(self.page);
            mapped.is_some_and(|mapped| mapped % stride > mapped / 16)
        };
        let mut len = (len / stride * stride).max(self.need.len.min(self.largest));
        while may_add && wastes(len) && self.largest - len >= stride {
            len += stride;
        }
        len
    }

    /// A plan for just what was wanted, to serve blocks of any size.
    #[cfg(all(feature = "std", not(loom)))]
    pub(in crate::pool) fn for_prefill(self) -> Self {
        let len = self.need.len.next_multiple_of(self.page);
        Self { len, role: Role::Common, smallest_block: 0, is_prefill: true, ..self }
    }

    /// The bytes that an `Own` mapping gives the heap, so that no other block can join it.
    pub(super) fn own_len(&self) -> usize {
        heap::round(self.need.len)
    }

    /// A plan for about half as much, if that could still serve.
    pub(in crate::pool) fn halved(self) -> Option<Self> {
        let blocks = self.len / 2 / self.need.stride * self.need.stride;
        let len = blocks.next_multiple_of(self.page).max(self.least);
        (len < self.len).then_some(Self { len, ..self })
    }

    /// A plan that counts at most `room` bytes against the limit, if that could still serve.
    pub(super) fn within(self, room: usize) -> Option<Self> {
        let len = self.len.min(room / self.page * self.page);
        let exact = self.need.len.checked_next_multiple_of(self.unit).unwrap_or(usize::MAX);
        // The source rounds it up, and the rest of that page is neither registered nor used.
        if self.need.is_exact && self.page <= SMALLEST_SEGMENT && len < exact.min(self.len) {
            let len = exact.min(self.len);
            if len <= room {
                return Some(Self { len, least: self.least.min(len), ..self });
            }
        }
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
    pub(in crate::pool) fn role_of(self, window: &Segment, config: &Config) -> Role {
        let is_shared_and_huge = config.huge_size.is_none()
            && window.kind() == MemoryKind::Shared
            && self.need.least >= SHARED_HUGE_SIZE;
        match self.role {
            _ if window.len().saturating_sub(self.len) >= self.page.max(window.page_size()) => {
                Role::Common
            }
            Role::Large if is_shared_and_huge && window.len() < 2 * self.need.least => Role::Own,
            role => role,
        }
    }

    /// A window, cut into ranges that the registrar can take.
    pub(in crate::pool) fn cut(self, window: Segment) -> impl Iterator<Item = Segment> {
        let piece = move |at| window.slice(at, self.largest.min(window.len() - at));
        (0..window.len()).step_by(self.largest).filter_map(piece)
    }
}
