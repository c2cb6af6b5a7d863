//! The source of anonymous memory: map, place, then fault in.
#![allow(unsafe_code)]

use std::io;

use pinpool_core::{Error, ErrorKind, Fallbacks, Host, Segment, Source};

use super::huge::{self, GIB_1, MIB_2};
use super::mapping::{self, Mapping};
use super::{HugePageSize, HugePages, Numa, populate};
use crate::os;

/// Not yet in `libc` for every target.
const MADV_COLLAPSE: libc::c_int = 25;

/// A source of private, zero-filled memory, with one mapping for each segment.
///
/// Each call makes system calls and may block. Only prefaulting on several threads allocates.
///
/// ```
/// use pinpool_core::{Fallbacks, Source};
/// use pinpool_posix::{HugePageSize, HugePages, Mmap, Numa};
///
/// let source = Mmap::new()
///     .huge_pages(HugePages::Prefer(HugePageSize::Size2MiB))
///     .numa(Numa::Bind(0.into()))
///     .numa_best_effort(true);
/// let segment = source.acquire(3 << 20, 4096)?;
/// assert_eq!(segment.len(), 4 << 20);
/// if segment.fallbacks().contains(Fallbacks::SMALL_PAGES) {
///     println!("no huge pages are free");
/// }
/// // SAFETY: nothing uses the segment.
/// unsafe { source.release(&segment) }?;
/// # Ok::<(), pinpool_core::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mmap {
    huge_pages: HugePages,
    numa: Numa,
    best_effort: bool,
    prefault: bool,
    threads: usize,
}

impl Default for Mmap {
    fn default() -> Self {
        Self::new()
    }
}

impl Mmap {
    /// Leaves page size and placement to the system, and faults pages in on first touch.
    pub const fn new() -> Self {
        Self {
            huge_pages: HugePages::Default,
            numa: Numa::Default,
            best_effort: false,
            prefault: false,
            threads: 1,
        }
    }

    /// Faults every page in before a segment is used. Reserved and required huge pages always are,
    /// so that a shortage is an error and not a SIGBUS.
    #[must_use]
    pub const fn prefault(self, prefault: bool) -> Self {
        Self { prefault, ..self }
    }

    /// Lets up to this many threads, the caller's included, share the faulting of one segment, at
    /// 16 MiB or more each. They end before the call returns. The default is 1.
    #[must_use]
    pub const fn prefault_threads(self, threads: usize) -> Self {
        Self { threads, ..self }
    }

    /// Chooses the size of the pages.
    #[must_use]
    pub const fn huge_pages(self, huge_pages: HugePages) -> Self {
        Self { huge_pages, ..self }
    }

    /// Places each segment before its first touch. If that fails, so does the request.
    #[must_use]
    pub const fn numa(self, numa: Numa) -> Self {
        Self { numa, ..self }
    }

    /// Where placement fails, gives the segment anyway, marked [`Fallbacks::UNBOUND`].
    #[must_use]
    pub const fn numa_best_effort(self, best_effort: bool) -> Self {
        Self { best_effort, ..self }
    }

    /// Reserved pages of `page` bytes.
    fn map_reserved(&self, len: usize, align: usize, page: usize) -> Result<Segment, Error> {
        let len = rounded(len, align, page)?;
        let error = |cause| huge::reserved_error(page, len, &cause);
        let mapping = Mapping::huge(len, align, page).map_err(error)?;
        let fallbacks = self.place(&mapping)?;
        populate(mapping.ptr, len, page, self.threads).map_err(error)?;
        Ok(mapping.into_segment(page).with_fallbacks(fallbacks))
    }

    /// As `map_reserved`, but best effort gives up the nodes where only others have the pages.
    fn require_reserved(&self, len: usize, align: usize, page: usize) -> Result<Segment, Error> {
        match self.map_reserved(len, align, page) {
            Err(_) if self.best_effort && matches!(self.numa, Numa::Bind(_)) => {
                let segment = self.clone().numa(Numa::Default).map_reserved(len, align, page)?;
                Ok(segment.with_fallbacks(Fallbacks::UNBOUND))
            }
            outcome => outcome,
        }
    }

    fn prefer_reserved(&self, len: usize, align: usize, largest: usize) -> Result<Segment, Error> {
        let len = rounded(len, align, MIB_2)?;
        let fits_well = |page: usize| page <= largest && len.wrapping_neg() % page <= len / 8;
        for page in [GIB_1, MIB_2].into_iter().filter(|&page| fits_well(page)) {
            match self.map_reserved(len, align, page) {
                Ok(segment) => return Ok(segment),
                Err(error) => event!(info, "trying smaller pages: {error}"),
            }
        }
        let segment = self.prefer_transparent(len, align)?;
        Ok(segment.with_fallbacks(segment.fallbacks() | Fallbacks::SMALL_PAGES))
    }

    fn require_transparent(&self, len: usize, align: usize) -> Result<Segment, Error> {
        let error = |cause| huge::transparent_error(len, &cause);
        let page = huge::transparent_size()
            .ok_or_else(|| error(io::Error::from_raw_os_error(libc::EINVAL)))?;
        let mapping = map_ordinary(len, align.max(page), page)?;
        mapping.advise(libc::MADV_HUGEPAGE).map_err(error)?;
        let fallbacks = self.place(&mapping)?;
        self.fault_in(&mapping)?;
        // This succeeds only if every page is huge afterwards.
        mapping.advise(MADV_COLLAPSE).map_err(error)?;
        Ok(mapping.into_segment(page).with_fallbacks(fallbacks))
    }

    fn prefer_transparent(&self, len: usize, align: usize) -> Result<Segment, Error> {
        let len = rounded(len, align, MIB_2)?;
        let page = huge::transparent_size().filter(|&n| n <= len && huge::transparent_enabled());
        let mapping = map_ordinary(len, align.max(page.unwrap_or(1)), MIB_2)?;
        let mut is_huge = page.is_some() && mapping.advise(libc::MADV_HUGEPAGE).is_ok();
        let mut fallbacks = self.place(&mapping)?;
        if self.prefault {
            self.fault_in(&mapping)?;
            // A kernel before 6.1 cannot tell what the faults got.
            let cannot_tell = |cause: io::Error| cause.raw_os_error() == Some(libc::EINVAL);
            is_huge = is_huge && mapping.advise(MADV_COLLAPSE).err().is_none_or(cannot_tell);
        }
        fallbacks.set(Fallbacks::SMALL_PAGES, !is_huge);
        Ok(mapping.into_segment(os::page_size()).with_fallbacks(fallbacks))
    }

    fn map_small(&self, len: usize, align: usize) -> Result<Segment, Error> {
        let mapping = map_ordinary(len, align, os::page_size())?;
        if self.huge_pages == HugePages::Off {
            // It fails where the kernel has no transparent huge pages to turn off.
            let _ = mapping.advise(libc::MADV_NOHUGEPAGE);
        }
        let fallbacks = self.place(&mapping)?;
        if self.prefault {
            self.fault_in(&mapping)?;
        }
        Ok(mapping.into_segment(os::page_size()).with_fallbacks(fallbacks))
    }

    fn place(&self, mapping: &Mapping) -> Result<Fallbacks, Error> {
        let numa = if self.threads > 1 { self.numa.for_other_threads() } else { self.numa };
        match numa.apply(mapping.ptr, mapping.len) {
            Ok(()) => Ok(Fallbacks::empty()),
            Err(error) if self.best_effort => {
                event!(warn, "leaving a segment unbound: {error}");
                Ok(Fallbacks::UNBOUND)
            }
            Err(error) => Err(error),
        }
    }

    fn fault_in(&self, mapping: &Mapping) -> Result<(), Error> {
        populate(mapping.ptr, mapping.len, os::page_size(), self.threads).map_err(|cause| {
            os::error("mmap", "cannot prefault memory", &cause).with_request(mapping.len)
        })
    }
}

/// `len` in whole pages, if it fits in the address space with padding for `align`.
fn rounded(len: usize, align: usize, page: usize) -> Result<usize, Error> {
    let fits = |len: &usize| len.checked_add(align).is_some_and(|n| n <= isize::MAX as usize);
    len.checked_next_multiple_of(page).filter(fits).ok_or_else(|| {
        Error::new(ErrorKind::TooLarge, "the size and alignment exceed the address space")
            .with_backend("mmap")
            .with_request(len)
    })
}

fn map_ordinary(len: usize, align: usize, granule: usize) -> Result<Mapping, Error> {
    let len = rounded(len, align, granule)?;
    Mapping::ordinary(len, align).map_err(|cause| {
        let error = os::error("mmap", "cannot map memory", &cause).with_request(len);
        if error.kind() != ErrorKind::Exhausted {
            return error;
        }
        error.with_cure("check free memory, `ulimit -v` and vm.max_map_count")
    })
}

// SAFETY: each segment is a private mapping of its own, readable and writable until its release.
unsafe impl Source for Mmap {
    type Memory = Host;

    fn name(&self) -> &'static str {
        "mmap"
    }

    fn page_size(&self) -> usize {
        match self.huge_pages {
            HugePages::Default | HugePages::Off => os::page_size(),
            HugePages::Prefer(_) | HugePages::Require(HugePageSize::Size2MiB) => MIB_2,
            HugePages::Require(HugePageSize::Size1GiB) => GIB_1,
            HugePages::Require(HugePageSize::Transparent) => {
                huge::transparent_size().unwrap_or(MIB_2)
            }
        }
    }

    fn most_bytes(&self) -> usize {
        let reserved = match self.huge_pages {
            HugePages::Require(HugePageSize::Size2MiB) => huge::reserved_bytes(MIB_2),
            HugePages::Require(HugePageSize::Size1GiB) => huge::reserved_bytes(GIB_1),
            _ => None,
        };
        reserved.unwrap_or(usize::MAX).min(os::kernel::most_memory())
    }

    fn acquire(&self, len: usize, align: usize) -> Result<Segment, Error> {
        use HugePageSize::{Size1GiB, Size2MiB, Transparent};
        let invalid = |what| Error::new(ErrorKind::InvalidArgument, what).with_backend("mmap");
        if len == 0 {
            return Err(invalid("the size is zero"));
        }
        if !align.is_power_of_two() {
            return Err(invalid("the alignment is not a power of two"));
        }
        self.numa.check()?;
        match self.huge_pages {
            HugePages::Default | HugePages::Off => self.map_small(len, align),
            HugePages::Prefer(Transparent) => self.prefer_transparent(len, align),
            HugePages::Prefer(Size2MiB) => self.prefer_reserved(len, align, MIB_2),
            HugePages::Prefer(Size1GiB) => self.prefer_reserved(len, align, GIB_1),
            HugePages::Require(Transparent) => self.require_transparent(len, align),
            HugePages::Require(Size2MiB) => self.require_reserved(len, align, MIB_2),
            HugePages::Require(Size1GiB) => self.require_reserved(len, align, GIB_1),
        }
    }

    unsafe fn release(&self, segment: &Segment) -> Result<(), Error> {
        // SAFETY: the segment is a whole mapping from `acquire`, and `release` requires it to be
        // unused. A forked child unmaps only its own copy.
        unsafe { mapping::unmap(segment.as_ptr(), segment.len()) }
            .map_err(|cause| os::error("mmap", "cannot unmap a segment", &cause))
    }
}
