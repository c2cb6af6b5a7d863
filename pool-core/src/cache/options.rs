//! A cache's options, and what they and the registrar's limits allow for a range.

use super::request::Request;
use crate::registrar::Limits;
use crate::{Error, ErrorKind};

/// The most registrations that one cache holds.
pub const MAX_REGIONS: usize = 1 << 24;

const SMALLEST_PAGE: usize = 4096;
const DEFAULT_MERGE_LIMIT: usize = 1 << 20;
/// By default a union may also be this many times the range that it is made for. Each miss registers
/// its whole union, so this bounds what merging adds to the cost of a miss.
const MERGE_FACTOR: usize = 4;

/// What becomes of a registration when its last guard is dropped.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "serde", serde(rename_all = "kebab-case"))]
#[non_exhaustive]
pub enum Policy {
    /// It stays until it is invalidated or evicted. One that
    /// [pins by address](crate::Registrar::pins_by_address) is deregistered.
    #[default]
    LeavePinned,
    /// It is deregistered. Guards that are held at the same time still share it.
    DeregisterOnRelease,
    /// It stays until it is invalidated, or until [`unpersist`](super::Cache::unpersist). It is never evicted.
    Persistent,
}

/// What the builder was told.
#[derive(Clone, Copy, Debug)]
pub(super) struct Options {
    pub policy: Policy,
    pub max_bytes: Option<usize>,
    pub max_regions: Option<usize>,
    pub merge_limit: Option<usize>,
    pub page_size: usize,
    pub allows_remote: bool,
    /// No memory goes away before the cache does, so a pin by address can be kept like any other.
    pub memory_stays: bool,
}

/// The options, completed from the registrar's limits. Short of a checkpoint, only the byte budget
/// changes.
#[derive(Clone, Copy)]
pub(super) struct Rules {
    pub policy: Policy,
    pub max_bytes: usize,
    /// The budget for device memory, if that does not count toward `max_bytes`.
    max_device_bytes: Option<usize>,
    pub max_regions: usize,
    merge_limit: usize,
    /// The limit on a union of ranges that overlap by much.
    long_merge_limit: usize,
    pub page_size: usize,
    align: usize,
    max_len: usize,
    pub overlap: bool,
}

impl Rules {
    pub(super) fn new(options: &Options, limits: Limits) -> Result<Self, Error> {
        let max_bytes = options.max_bytes.unwrap_or(limits.max_bytes);
        let max_regions = options.max_regions.unwrap_or(limits.max_count.min(MAX_REGIONS));
        if max_regions > MAX_REGIONS {
            return Err(Error::new(ErrorKind::TooLarge, "a cache cannot hold that many regions")
                .with_count_limit("MAX_REGIONS", MAX_REGIONS));
        }
        if options.max_bytes == Some(0) || options.max_regions == Some(0) {
            return Err(Error::invalid("a budget of zero leaves no room for any registration")
                .with_cure("to keep nothing pinned, deregister on release"));
        }
        if !options.page_size.is_power_of_two() {
            return Err(Error::invalid("the page size is not a power of two"));
        }
        if !limits.align.is_power_of_two() || limits.max_len < limits.align {
            return Err(Error::invalid(
                "the registrar's alignment and largest size admit no range",
            ));
        }
        let max_len = limits.max_len.min(isize::MAX as usize) & !(limits.align - 1);
        let merge_limit = options.merge_limit.unwrap_or(DEFAULT_MERGE_LIMIT.min(max_bytes / 4));
        Ok(Self {
            policy: options.policy,
            max_bytes,
            max_device_bytes: limits.max_device_bytes.filter(|_| options.max_bytes.is_none()),
            max_regions,
            merge_limit: merge_limit.min(max_len),
            // A union is registered before what it replaces is deregistered, so both must fit.
            long_merge_limit: options.merge_limit.unwrap_or(max_bytes / 2).min(max_len),
            page_size: options.page_size,
            align: limits.align,
            max_len,
            overlap: limits.overlap,
        })
    }

    /// Takes over the byte budget of `new`, and says whether that is larger.
    pub(super) fn set_budget(&mut self, new: &Self) -> bool {
        self.max_device_bytes = new.max_device_bytes;
        self.merge_limit = new.merge_limit.min(self.max_len);
        self.long_merge_limit = new.long_merge_limit.min(self.max_len);
        core::mem::replace(&mut self.max_bytes, new.max_bytes) < new.max_bytes
    }

    /// The byte budget that `request` draws on.
    pub(super) fn budget(&self, request: &Request) -> usize {
        self.max_device_bytes.filter(|_| request.is_device()).unwrap_or(self.max_bytes)
    }

    /// How much of that budget `bytes` take, when `device_bytes` of them are device memory.
    pub(super) fn charge(&self, request: &Request, bytes: usize, device_bytes: usize) -> usize {
        match self.max_device_bytes {
            None => bytes,
            Some(_) if request.is_device() => device_bytes,
            Some(_) => bytes - device_bytes,
        }
    }

    /// The longest union for a range of `len` bytes and an entry that has `shared` of them. Large
    /// buffers that only meet in a page gain nothing from merging.
    pub(super) fn longest_union(&self, len: usize, shared: usize) -> usize {
        let long = if shared >= len / 8 { len.saturating_mul(MERGE_FACTOR) } else { 0 };
        long.min(self.long_merge_limit).max(self.merge_limit)
    }

    /// The shortest entry that serves as a piece of a longer range: one that cannot be grown.
    pub(super) fn shortest_piece(&self) -> usize {
        if self.overlap { self.max_len } else { 0 }
    }

    /// Whether a registration for `request` reaches no host page beyond those of its range. No one
    /// reports in time what happens to a page that the caller has no claim on.
    pub(super) fn stays_in_pages(&self, request: &Request) -> bool {
        // The bits that say which page of an aligned unit an address is in.
        // No one has vouched for the page size of a cache that only hears from the allocator.
        let page =
            if request.is_heap() { SMALLEST_PAGE } else { self.page_size.max(SMALLEST_PAGE) };
        let within = (self.align - 1) & !(page - 1);
        request.allocation.is_some()
            || request.addr & within == 0 && (request.end() - 1) & within == within
    }

    /// How many of the `len` bytes at `addr` go into their first registration, if that may end only
    /// after a multiple of `stride`.
    pub(super) fn strided_front(
        &self,
        addr: usize,
        len: usize,
        stride: usize,
    ) -> Result<usize, Error> {
        let room = self.max_len - addr % self.align;
        if len <= room {
            return Ok(len);
        }
        if stride > room {
            return Err(Error::new(ErrorKind::TooLarge, "one registration cannot hold a stride")
                .with_request(stride)
                .with_limit("the largest registration", self.max_len));
        }
        // Pieces that cannot overlap must meet on an aligned address, and the offsets of the
        // strides from such addresses repeat after `align` of them.
        let mut fronts = (1..=room / stride).rev().take(self.align).map(|count| count * stride);
        fronts.find(|front| self.overlap || (addr + front).is_multiple_of(self.align)).ok_or_else(
            || {
                Error::invalid("no stride within one registration ends on an aligned address")
                    .with_limit("the registrar's alignment", self.align)
                    .with_cure("align the range and the stride")
            },
        )
    }

    /// The range to register for `request`, before any merging.
    pub(super) fn round(&self, request: &Request) -> Result<(usize, usize), Error> {
        let out_to = |unit: usize| {
            let end = request.end().checked_next_multiple_of(unit)?;
            Some((request.addr & !(unit - 1), end)).filter(|&(start, _)| start != 0)
        };
        // Whole pages are pinned anyway, so the neighbours get a hit for nothing. But a peer must
        // not see them, a device may not own them, and they would be in the way of other ranges.
        let may_pad = self.overlap && !request.access.is_remote() && request.allocation.is_none();
        // Padding beyond a heap block would be invalidated each time that a neighbour is freed.
        let clip = |(start, end): (usize, usize)| match request.block {
            None => Some((start, end)),
            Some(block) => (self.align == 1).then(|| (start.max(block.0), end.min(block.1))),
        };
        let padded = out_to(self.page_size.max(self.align))
            .and_then(clip)
            .filter(|(start, end)| may_pad && end - start <= self.max_len);
        let Some((start, end)) = padded.or_else(|| out_to(self.align)) else {
            return Err(Error::invalid("the aligned range leaves the address space"));
        };
        if end - start > self.max_len && !request.takes_piece() {
            return Err(Error::new(ErrorKind::TooLarge, "one registration cannot hold the range")
                .with_request(request.len)
                .with_limit("the largest registration", self.max_len)
                .with_cure("use `acquire_pieces`"));
        }
        if end - start > self.budget(request) {
            return Err(Error::new(ErrorKind::TooLarge, "the range is above the cache's budget")
                .with_request(end - start)
                .with_limit("max_bytes", self.budget(request))
                .with_cure(
                    "raise the budget, which by default follows `ulimit -l` and the device",
                ));
        }
        Ok((start, end.min(start.saturating_add(self.max_len))))
    }
}
