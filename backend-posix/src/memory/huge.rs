//! The kinds of huge page, and what the kernel offers of each.
#![allow(unsafe_code)]

use std::io;

use pinpool_core::{Error, ErrorKind};

use crate::os;

pub(super) const MIB_2: usize = 2 << 20;
pub(super) const GIB_1: usize = 1 << 30;

/// Whether segments lie on huge pages, which register faster and need fewer TLB entries.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub enum HugePages {
    /// Whatever the system's setting for transparent huge pages gives.
    #[default]
    Default,
    /// Ordinary pages, whatever the system's setting.
    Off,
    /// These where they can be had, and smaller ones otherwise. Lengths are rounded to 2 MiB.
    ///
    /// 1 GiB pages serve only a segment that they enlarge by at most an eighth, and 2 MiB pages the
    /// rest. A segment on neither reports [`SMALL_PAGES`](pinpool_core::Fallbacks::SMALL_PAGES).
    Prefer(HugePageSize),
    /// These or an error. Lengths are rounded to a whole page.
    Require(HugePageSize),
}

/// A kind of huge page.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub enum HugePageSize {
    /// Transparent huge pages, which need no reservation. Requiring them takes Linux 6.1.
    Transparent,
    /// 2 MiB pages that the administrator has reserved.
    Size2MiB,
    /// 1 GiB pages that the administrator has reserved.
    Size1GiB,
}

/// The size of a transparent huge page, if the kernel has them.
pub(super) fn transparent_size() -> Option<usize> {
    os::read_number("/sys/kernel/mm/transparent_hugepage/hpage_pmd_size")
        .filter(|size| size.is_power_of_two())
}

/// Whether page faults in an advised mapping try for transparent huge pages.
pub(super) fn transparent_enabled() -> bool {
    let mut buffer = [0; 64];
    let mode = os::read_setting("/sys/kernel/mm/transparent_hugepage/enabled", &mut buffer);
    // SAFETY: this request only reads a flag.
    let disabled_here = unsafe { libc::prctl(libc::PR_GET_THP_DISABLE, 0, 0, 0, 0) } == 1;
    mode.is_some_and(|mode| !mode.contains("[never]")) && !disabled_here
}

/// The most bytes that the machine's reserved pages of `page` bytes come to. It is `None` if there
/// are none, since a failed mapping then says more.
pub(super) fn reserved_bytes(page: usize) -> Option<usize> {
    let files = match page {
        GIB_1 => [
            "/sys/kernel/mm/hugepages/hugepages-1048576kB/nr_hugepages",
            "/sys/kernel/mm/hugepages/hugepages-1048576kB/nr_overcommit_hugepages",
        ],
        _ => [
            "/sys/kernel/mm/hugepages/hugepages-2048kB/nr_hugepages",
            "/sys/kernel/mm/hugepages/hugepages-2048kB/nr_overcommit_hugepages",
        ],
    };
    let pages = os::read_number(files[0])?.saturating_add(os::read_number(files[1])?);
    (pages > 0).then(|| pages.saturating_mul(page))
}

/// Says why `len` bytes of reserved pages of `page` bytes could not be mapped or faulted in.
pub(super) fn reserved_error(page: usize, len: usize, cause: &io::Error) -> Error {
    let error = match cause.raw_os_error() {
        Some(libc::EINVAL | libc::ENOSYS) => {
            Error::new(ErrorKind::Unsupported, "this machine has no huge pages of that size")
                .with_limit("the page size", page)
                .with_cure("choose a size under /sys/kernel/mm/hugepages")
        }
        Some(libc::ENOMEM) if page == GIB_1 => {
            Error::new(ErrorKind::Exhausted, "too few 1 GiB huge pages are free")
                .with_cure("raise /sys/kernel/mm/hugepages/hugepages-1048576kB/nr_hugepages")
        }
        Some(libc::ENOMEM) => Error::new(ErrorKind::Exhausted, "too few 2 MiB huge pages are free")
            .with_cure("raise /sys/kernel/mm/hugepages/hugepages-2048kB/nr_hugepages"),
        // The machine has the pages, or mapping would have failed, but we may not use them.
        Some(libc::EFAULT) => Error::new(
            ErrorKind::Exhausted,
            "too few huge pages are free on the chosen NUMA nodes, or in this cgroup",
        )
        .with_cure("raise /sys/devices/system/node/node*/hugepages/*/nr_hugepages"),
        _ => os::error("mmap", "cannot map huge pages", cause),
    };
    error.with_backend("mmap").with_request(len)
}

/// Says why `len` bytes could not be put on transparent huge pages.
pub(super) fn transparent_error(len: usize, cause: &io::Error) -> Error {
    let error = match cause.raw_os_error() {
        Some(libc::EINVAL) => {
            Error::new(ErrorKind::Unsupported, "transparent huge pages cannot be guaranteed")
                .with_cure("enable them on Linux 6.1 or later, or only prefer them")
        }
        _ => Error::new(ErrorKind::Exhausted, "too few transparent huge pages are free")
            .with_cure("free or compact memory, or only prefer them"),
    };
    error.with_backend("mmap").with_request(len).with_os_code(cause.raw_os_error().unwrap_or(0))
}
