//! Decides whether to watch the top page of the `brk` heap.
//!
//! The heap grows as one mapping only while its top page is unwatched. Each growth above a watched
//! top page costs a mapping, so that is allowed a few times, and then ever more rarely.

use crate::os;
use crate::os::maps::{Backing, Mappings};

/// While the heap is in fewer mappings than this, its top page is watched on first use.
const FEW_MAPPINGS: usize = 40;

/// The address of the heap's top page.
#[allow(unsafe_code)]
pub(super) fn top_page() -> usize {
    // SAFETY: asking for address zero changes nothing. libc's copy of the break is not used, since
    // it is out of date during the call that moves it.
    let end = unsafe { libc::syscall(libc::SYS_brk, 0_usize) } as usize;
    end.wrapping_sub(1) & !(os::page_size() - 1)
}

#[derive(Default)]
pub(super) struct TopPage {
    addr: usize,
    /// How many more misses on it are registered for the one use.
    refusals_left: usize,
}

impl TopPage {
    /// Counts a miss on the top page at `addr`. Each further mapping doubles the misses that it takes.
    pub(super) fn is_worth_watching(&mut self, addr: usize, mappings: &Mappings) -> bool {
        if self.addr != addr {
            let mut count = 0;
            let _ = mappings.each_from(0, |mapping| {
                count += usize::from(mapping.backing == Backing::Heap);
                mapping.end <= addr
            });
            let doublings = count.saturating_sub(FEW_MAPPINGS).min(20);
            *self = Self { addr, refusals_left: (1 << doublings) - 1 };
        }
        self.refusals_left.checked_sub(1).map(|left| self.refusals_left = left).is_none()
    }
}
