//! The record of one registration, and the word through which hits secure it.
//!
//! Entries are recycled and never freed before the cache is, so a pointer to one is always safe to
//! follow. Its range and key mean something only while it is held, or under the ledger's lock.

use core::cell::Cell;
use core::ops::Deref;
use core::ptr::{self, NonNull};

use crate::range_index::{Node, Record};
use crate::registrar::Progress;
use crate::sync::atomic::AtomicUsize;
use crate::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, SeqCst};
use crate::{Access, DmaBuf, MemoryKind, Segment};

/// The low bits of the state word are the registration's [`Access`].
const RIGHTS: usize = 0xff;
/// New holders may come.
pub(super) const LIVE: usize = 1 << 8;
/// It stays registered when idle.
pub(super) const KEEP: usize = 1 << 9;
/// It belongs to a device allocation, whose id a hit must check.
pub(super) const DEVICE: usize = 1 << 10;
/// One counted holder. The rest of the word counts them.
pub(super) const HOLDER: usize = 1 << 11;
/// Hits stop counting here, which leaves room for those that the ledger adds.
const MOST_HOLDERS: usize = usize::MAX / 2;

const _: () = assert!(Access::all().bits() as usize <= RIGHTS);

#[inline]
pub(super) fn rights(access: Access) -> usize {
    access.bits() as usize & RIGHTS
}

/// Where an entry is in its life.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Status {
    Free,
    /// The registrar is being called. It is in the tree, so that invalidations get through.
    Registering,
    /// The same, but it will serve one use: it cannot be watched, or was invalidated meanwhile.
    RegisteringOnce,
    Live,
    /// Out of the tree, and waiting for its last holder.
    Retired,
    /// Waiting for, or in, its deregistration.
    Dying,
    /// Its deregistration failed, and can be tried again.
    Failed,
    /// A registration failed half way, and left no key to undo it with.
    Stuck,
    /// Deregistered under its holders, at the end of the cache.
    Ended,
}

pub(super) type Link = Cell<Option<EntryRef>>;

/// What hits read, and what fits beside it and a key of 16 bytes in one cache line. The cells, here
/// and in the annex, belong to the ledger's lock, or to the thread that is calling the registrar.
#[repr(C)]
pub(super) struct Entry {
    pub node: Node,
    pub state: AtomicUsize,
    /// The cache's clock at its last recorded use.
    pub stamp: AtomicUsize,
    annex: NonNull<Annex>,
    pub status: Cell<Status>,
    pub persistent: Cell<bool>,
    kind: Cell<MemoryKind>,
    page_shift: Cell<u8>,
    has_id: Cell<bool>,
}

/// The rest of an entry, kept apart so that many entries fit in the processor's caches.
#[derive(Default)]
pub(super) struct Annex {
    pub by_address: [Link; 2],
    /// An entry that is not live has no age, and uses the first link for a [`List`].
    pub by_age: [Link; 2],
    /// Its place in the order of eviction, which `stamp` may have overtaken.
    pub queued: Cell<u64>,
    allocation_id: Cell<u64>,
    dma_offset: Cell<u64>,
    dma_fd: Cell<i32>,
    pub progress: Cell<Progress>,
}

impl Deref for Entry {
    type Target = Annex;

    fn deref(&self) -> &Annex {
        // SAFETY: the promise made to `new`.
        unsafe { self.annex.as_ref() }
    }
}

impl Entry {
    /// # Safety
    ///
    /// The annex is this entry's alone, and lives as long.
    pub(super) unsafe fn new(annex: NonNull<Annex>) -> Self {
        Self {
            node: Node::new(),
            state: AtomicUsize::new(0),
            stamp: AtomicUsize::new(0),
            annex,
            status: Cell::new(Status::Free),
            persistent: Cell::new(false),
            kind: Cell::new(MemoryKind::Host),
            page_shift: Cell::new(0),
            has_id: Cell::new(false),
        }
    }

    /// Stores `segment` in less room than it takes itself.
    pub(super) fn describe(&self, segment: &Segment) {
        self.node.set(segment.as_ptr().expose_provenance(), segment.len());
        self.kind.set(segment.kind());
        self.page_shift.set(segment.page_size().ilog2() as u8);
        self.has_id.set(segment.allocation_id().is_some());
        self.allocation_id.set(segment.allocation_id().unwrap_or(0));
        self.dma_fd.set(segment.dma_buf().map_or(-1, |buf| buf.fd));
        self.dma_offset.set(segment.dma_buf().map_or(0, |buf| buf.offset));
    }

    /// Its tag is unique among live registrations, which tells a registrar their owners apart.
    pub(super) fn segment(&self) -> Segment {
        let ptr = NonNull::new(ptr::with_exposed_provenance_mut(self.start()));
        let mut segment = Segment::new(ptr.unwrap_or(NonNull::dangling()), self.len())
            .with_tag(ptr::from_ref(self).addr())
            .with_kind(self.kind.get())
            .with_page_size(1 << self.page_shift.get());
        if let Some(id) = self.allocation_id() {
            segment = segment.with_allocation_id(id);
        }
        match self.dma_fd.get() {
            ..0 => segment,
            fd => segment.with_dma_buf(DmaBuf { fd, offset: self.dma_offset.get() }),
        }
    }

    pub(super) fn allocation_id(&self) -> Option<u64> {
        self.has_id.get().then(|| self.allocation_id.get())
    }

    #[inline]
    pub(super) fn start(&self) -> usize {
        self.node.start()
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.node.len()
    }

    #[inline]
    pub(super) fn end(&self) -> usize {
        self.start().wrapping_add(self.len())
    }

    /// Whether the `len` bytes at `addr` lie inside. An empty or wrapping range never does.
    #[inline]
    pub(super) fn covers(&self, addr: usize, len: usize) -> bool {
        let (offset, size) = (addr.wrapping_sub(self.start()), self.len());
        offset.checked_add(len.wrapping_sub(1)).is_some_and(|last| last < size)
    }

    pub(super) fn access(&self) -> Access {
        Access::from_bits_retain((self.state.load(Relaxed) & RIGHTS) as u32)
    }

    pub(super) fn has(&self, flags: usize) -> bool {
        self.state.load(Relaxed) & flags == flags
    }

    /// Acquire: if there are none, what they did with the key is over.
    pub(super) fn holders(&self) -> usize {
        self.state.load(Acquire) / HOLDER
    }

    /// Counts a holder if the state has all of `flags`, which include [`LIVE`].
    #[inline]
    pub(super) fn try_hold(&self, flags: usize) -> bool {
        let add = |state| (state & flags == flags && state < MOST_HOLDERS).then(|| state + HOLDER);
        self.state.fetch_update(Acquire, Relaxed, add).is_ok()
    }

    /// Counts a holder out, and says whether the ledger must now look at the entry.
    #[inline]
    pub(super) fn let_go(&self) -> bool {
        let state = self.state.fetch_sub(HOLDER, AcqRel);
        state / HOLDER == 1 && state & (LIVE | KEEP) != LIVE | KEEP
    }

    /// Turns new holders away.
    pub(super) fn close(&self) {
        self.state.fetch_and(!LIVE, SeqCst);
        super::store_then_load();
    }
}

/// A pointer to an entry, which reaches the key behind it too. It stays inside its cache.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct EntryRef(pub NonNull<Entry>);

// SAFETY: an entry's cells are shared only as its documentation says.
unsafe impl Send for EntryRef {}
// SAFETY: as above.
unsafe impl Sync for EntryRef {}

// SAFETY: an entry starts with its node, and lives as long as its cache.
unsafe impl Record for EntryRef {
    fn into_node(self) -> NonNull<Node> {
        self.0.cast()
    }

    unsafe fn from_node(node: NonNull<Node>) -> Self {
        Self(node.cast())
    }
}

pub(super) type Tree = crate::range_index::RangeIndex<EntryRef>;

impl EntryRef {
    #[inline]
    pub(super) fn get<'a>(self) -> &'a Entry {
        // SAFETY: entries live as long as their cache, which no `EntryRef` outlives.
        unsafe { self.0.as_ref() }
    }

    pub(super) fn id(self) -> usize {
        self.0.addr().get()
    }
}

impl Deref for EntryRef {
    type Target = Entry;

    #[inline]
    fn deref(&self) -> &Entry {
        self.get()
    }
}

/// A stack of entries, none of them live.
#[derive(Default)]
pub(super) struct List(Option<EntryRef>);

impl List {
    pub(super) fn push(&mut self, entry: EntryRef) {
        entry.by_age[0].set(self.0.replace(entry));
    }

    pub(super) fn pop(&mut self) -> Option<EntryRef> {
        let entry = self.0?;
        self.0 = entry.by_age[0].take();
        Some(entry)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_none()
    }
}
