//! Unlocks pages of which some may have been unmapped, as a cached range's often are.
#![allow(unsafe_code)]

use std::io;
use std::ops::Range;

use crate::os;

/// Up to this many pages, a call for each is cheaper than reading the list of mappings.
const FEW_PAGES: usize = 128;

/// Unlocks whatever is still mapped of `pages`. It does not allocate.
pub(super) fn unlock(pages: Range<usize>) {
    // `munlock` stops at the first hole.
    if munlock(pages.clone()) {
        return;
    }
    let page = os::page_size();
    if pages.len() / page <= FEW_PAGES || unlock_mappings(&pages).is_err() {
        pages.step_by(page).for_each(|at| _ = munlock(at..at + page));
    }
}

fn munlock(pages: Range<usize>) -> bool {
    // SAFETY: it changes no byte. The sanitizers replace libc's wrapper with one that does nothing.
    pages.is_empty() || unsafe { libc::syscall(libc::SYS_munlock, pages.start, pages.len()) } == 0
}

fn unlock_mappings(pages: &Range<usize>) -> io::Result<()> {
    os::maps::Mappings::open()?.each_from(pages.start, |mapping| {
        munlock(mapping.start.max(pages.start)..mapping.end.min(pages.end));
        mapping.end < pages.end
    })
}
