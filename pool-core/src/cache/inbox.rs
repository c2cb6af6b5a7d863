//! Where invalidations wait for the cache's next call. Posting one never allocates or waits.

use crate::sync::atomic::AtomicUsize;
use crate::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

const GROUPS: usize = if cfg!(loom) { 1 } else { 16 };
const PER_GROUP: usize = if cfg!(any(loom, target_os = "none")) { 2 } else { 32 };

// The low bits of `news` say which groups of slots have something in them.
const OVERFLOWED: usize = 1 << GROUPS;
const BEING_READ: usize = 2 << GROUPS;

// What a slot's `end` is when it holds no range. A real one is larger: address 0 is never cached.
const EMPTY: usize = 0;
const CLAIMED: usize = 1;

#[derive(Default)]
struct Slot {
    start: AtomicUsize,
    end: AtomicUsize,
}

#[derive(Default)]
#[repr(C)]
pub(super) struct Inbox {
    /// Not zero from when a range is posted until the entries under it are closed.
    news: AtomicUsize,
    cursor: AtomicUsize,
    /// The ranges that found no slot lie in the span whose [middle] this is, or there are none.
    lost: AtomicUsize,
    slots: [[Slot; PER_GROUP]; GROUPS],
}

/// The middle of the smallest aligned power of two that holds both addresses. One word thus names a
/// range, since its lowest set bit is half the length.
fn middle(first: usize, last: usize) -> usize {
    let half = 1 << ((first ^ last) | 1).ilog2();
    (first | half) & !(half - 1)
}

/// The first and the last address of the span with this [middle].
fn span_around(middle: usize) -> (usize, usize) {
    let half = 1 << middle.trailing_zeros();
    (middle - half, middle + (half - 1))
}

impl Inbox {
    /// Acquire: after `false`, every entry that a finished `post` touched is seen to be closed.
    #[inline]
    pub(super) fn has_news(&self) -> bool {
        self.news.load(Acquire) != 0
    }

    pub(super) fn post(&self, start: usize, end: usize) {
        let index = self.cursor.fetch_add(1, Relaxed) % (GROUPS * PER_GROUP);
        let slot = &self.slots[index / PER_GROUP][index % PER_GROUP];
        let news = if slot.end.compare_exchange(EMPTY, CLAIMED, Acquire, Relaxed).is_ok() {
            slot.start.store(start, Relaxed);
            slot.end.store(end, Release);
            1 << (index / PER_GROUP)
        } else {
            let _ = self.lost.fetch_update(Relaxed, Relaxed, |lost| {
                let (first, last) = if lost == 0 { (start, start) } else { span_around(lost) };
                Some(middle(first.min(start), last.max(end - 1)))
            });
            OVERFLOWED
        };
        self.news.fetch_or(news, Release);
    }

    /// Makes the next call take the cache's lock. Called under that lock.
    pub(super) fn request_tidy(&self) {
        self.news.fetch_or(BEING_READ, Relaxed);
    }

    /// Gives `close` each range that was posted, and says whether some were lost, for which it has
    /// been given a range that covers them. Called under the cache's lock.
    pub(super) fn read(&self, mut close: impl FnMut(usize, usize)) -> bool {
        if !self.has_news() {
            return false;
        }
        let news = self.news.swap(BEING_READ, AcqRel);
        let groups = self.slots.iter().enumerate().filter(|(group, _)| news & 1 << group != 0);
        for slot in groups.flat_map(|(_, slots)| slots) {
            let end = slot.end.load(Acquire);
            if end > CLAIMED {
                close(slot.start.load(Relaxed), end);
                slot.end.store(EMPTY, Release);
            }
        }
        if news & OVERFLOWED != 0
            && let lost @ 1.. = self.lost.swap(0, Relaxed)
        {
            let (first, last) = span_around(lost);
            close(first, last.saturating_add(1));
        }
        self.news.fetch_and(!BEING_READ, Release);
        news & OVERFLOWED != 0
    }
}
