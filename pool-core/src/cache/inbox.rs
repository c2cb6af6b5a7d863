//! Where invalidations wait for the cache's next call. Posting one never allocates or waits.

use core::fmt;
use core::ptr::{self, NonNull};

use super::entry::Tree;
use super::seats::{LANES, lane_index};
use crate::sync::Backoff;
use crate::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use crate::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use crate::{Error, SideTables};

const GROUPS: usize = if cfg!(loom) { 1 } else { 16 };
const PER_GROUP: usize = if cfg!(any(loom, target_os = "none")) { 2 } else { 32 };
const DOORS: usize = LANES.div_ceil(4);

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

/// Counts the threads of some lanes that are looking at the tree.
#[derive(Default)]
#[repr(align(64))]
struct Door(AtomicUsize);

#[repr(C)]
pub(super) struct Inbox {
    /// Not zero from when a range is posted until the entries under it are closed.
    news: AtomicUsize,
    /// Everything cached lies between these.
    low: AtomicUsize,
    high: AtomicUsize,
    tree: AtomicPtr<Tree>,
    next: *mut Inbox,
    is_taken: AtomicBool,
    doors: [Door; DOORS],
    cursor: AtomicUsize,
    slots: [[Slot; PER_GROUP]; GROUPS],
}

impl Inbox {
    pub(super) fn create(tables: SideTables) -> Result<NonNull<Self>, Error> {
        tables.place(Self {
            news: AtomicUsize::new(0),
            low: AtomicUsize::new(usize::MAX),
            high: AtomicUsize::new(0),
            tree: AtomicPtr::default(),
            next: ptr::null_mut(),
            is_taken: AtomicBool::new(true),
            doors: Default::default(),
            cursor: AtomicUsize::new(0),
            slots: Default::default(),
        })
    }

    /// # Safety
    ///
    /// The tree and its nodes stay where they are until [`detach`](Self::detach) has returned.
    pub(super) unsafe fn attach(&self, tree: &Tree) {
        self.tree.store(ptr::from_ref(tree).cast_mut(), Release);
    }

    /// Waits until no one is looking at the tree, and lets a notifier give the inbox out again.
    pub(super) fn detach(&self) {
        self.low.store(usize::MAX, Relaxed);
        self.high.store(0, Relaxed);
        self.tree.store(ptr::null_mut(), SeqCst);
        super::store_then_load();
        let mut backoff = Backoff::default();
        for door in &self.doors {
            while door.0.load(SeqCst) != 0 {
                backoff.wait();
            }
        }
        self.is_taken.store(false, Release);
    }

    /// Called under the ledger's lock, before a range enters the tree.
    pub(super) fn widen(&self, start: usize, end: usize) {
        if start < self.low.load(Relaxed) {
            self.low.store(start, Relaxed);
        }
        if end > self.high.load(Relaxed) {
            self.high.store(end, Relaxed);
        }
    }

    /// Acquire: after `false`, every entry that a finished `post` touched is seen to be closed.
    #[inline]
    pub(super) fn has_news(&self) -> bool {
        self.news.load(Acquire) != 0
    }

    #[inline]
    pub(super) fn post(&self, start: usize, len: usize) {
        let end = start.saturating_add(len).min(self.high.load(Relaxed));
        let start = start.max(self.low.load(Relaxed));
        if start < end && self.may_touch(start, end) {
            self.enqueue(start, end);
        }
    }

    #[allow(clippy::modulo_one, reason = "there is one door under loom, and with no OS")]
    fn may_touch(&self, start: usize, end: usize) -> bool {
        let door = &self.doors[lane_index() % DOORS].0;
        door.fetch_add(1, SeqCst);
        super::store_then_load();
        // SAFETY: either `detach` sees us in the door and waits, or we see no tree.
        let tree = unsafe { self.tree.load(SeqCst).as_ref() };
        let touches = tree.is_some_and(|tree| tree.may_touch(start, end));
        door.fetch_sub(1, Release);
        touches
    }

    fn enqueue(&self, start: usize, end: usize) {
        let index = self.cursor.fetch_add(1, Relaxed) % (GROUPS * PER_GROUP);
        let slot = &self.slots[index / PER_GROUP][index % PER_GROUP];
        let news = if slot.end.compare_exchange(EMPTY, CLAIMED, Acquire, Relaxed).is_ok() {
            slot.start.store(start, Relaxed);
            slot.end.store(end, Release);
            1 << (index / PER_GROUP)
        } else {
            OVERFLOWED
        };
        self.news.fetch_or(news, Release);
    }

    /// Makes the next call come to the ledger. Called under its lock.
    pub(super) fn ring(&self) {
        self.news.fetch_or(BEING_READ, Relaxed);
    }

    /// Gives `close` each range that was posted, and says whether some were lost, for which it has
    /// been given everything. Called under the ledger's lock.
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
        if news & OVERFLOWED != 0 {
            close(0, usize::MAX);
        }
        self.news.fetch_and(!BEING_READ, Release);
        news & OVERFLOWED != 0
    }
}

/// Tells any number of caches that memory is going away. Keep one in a `static`, call it from
/// your hooks, and name it in [`CacheBuilder::notified_by`](super::CacheBuilder::notified_by).
///
/// It keeps a queue of about 9 KiB for each cache, which passes to a later cache and is never
/// freed.
#[derive(Default)]
pub struct Notifier {
    /// Inboxes join the list for good, so walking it takes no lock and writes nothing.
    first: core::sync::atomic::AtomicPtr<Inbox>,
}

impl Notifier {
    /// A notifier that no cache listens to yet.
    pub const fn new() -> Self {
        Self { first: core::sync::atomic::AtomicPtr::new(ptr::null_mut()) }
    }

    /// [`Cache::invalidate`](super::Cache::invalidate) for every cache that listens. It never
    /// allocates, blocks or calls the OS. With no cache it is one load.
    #[inline]
    pub fn invalidate(&self, ptr: *const u8, len: usize) {
        self.inboxes().for_each(|inbox| inbox.post(ptr.addr(), len));
    }

    #[inline]
    fn inboxes(&self) -> impl Iterator<Item = &Inbox> {
        // SAFETY: listed inboxes are never freed, and their links never change.
        let follow = |inbox: *mut Inbox| unsafe { inbox.as_ref() };
        core::iter::successors(follow(self.first.load(Acquire)), move |inbox| follow(inbox.next))
    }

    /// An inbox that is the caller's until it is detached.
    pub(super) fn subscribe(&self, tables: SideTables) -> Result<NonNull<Inbox>, Error> {
        if let Some(spare) = self.inboxes().find(|inbox| !inbox.is_taken.swap(true, Acquire)) {
            spare.read(|_, _| ());
            return Ok(spare.into());
        }
        let inbox = Inbox::create(tables)?;
        self.first.update(AcqRel, Acquire, |first| {
            // SAFETY: no one else can reach it yet.
            unsafe { (*inbox.as_ptr()).next = first };
            inbox.as_ptr()
        });
        Ok(inbox)
    }
}

impl fmt::Debug for Notifier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Notifier").finish_non_exhaustive()
    }
}
