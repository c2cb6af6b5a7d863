//! The memory of entries, and of the keys that lie behind them.
//!
//! Two invariants make it sound. *Lifetime:* entries are recycled, their chunks are freed only with
//! the cache, and no [`EntryRef`] leaves its cache. *Ownership:* an entry's cells are written under
//! the cache's lock, or by the one thread that the table has given it to for a registrar call, and
//! are read without the lock only while the entry is held.
#![allow(unsafe_code)]

use core::alloc::Layout;
use core::cell::Cell;
use core::ops::Deref;
use core::ptr::NonNull;

use super::origin::Origin;
use super::state::{State, Status};
use crate::range_index::{Node, Record};
use crate::registrar::erased::{AnyRegistrar, Erased, KeyPtr, KeyType};
use crate::registrar::{Limits, Progress};
use crate::segment::{Exporter, Occasion};
use crate::sync::atomic::AtomicUsize;
use crate::tables::{RawBox, TableBox, exhausted};
use crate::{Error, ErrorKind, Registrar, Segment, SideTables};

pub(crate) type Link = Cell<Option<EntryRef>>;

/// What lies behind an entry.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Key {
    None,
    Registered,
    Deregistered,
}

/// What hits read, and what fits beside it and a key of 16 bytes in one cache line.
#[repr(C)]
pub(crate) struct Entry {
    node: Node,
    pub state: State,
    /// The cache's clock at its last recorded use.
    pub stamp: AtomicUsize,
    annex: NonNull<Annex>,
    pub status: Cell<Status>,
    pub persistent: Cell<bool>,
    key: Cell<Key>,
}

/// The rest of an entry, kept apart so that many entries fit in the processor's caches.
pub(crate) struct Annex {
    pub(super) by_address: [Link; 2],
    /// An entry that is not live has no age, and uses the first link for a list.
    pub(super) by_age: [Link; 2],
    /// Its place in the order of eviction, which `stamp` may have overtaken.
    pub queued: Cell<u64>,
    origin: Cell<Origin>,
    progress: Cell<Progress>,
}

impl Deref for Entry {
    type Target = Annex;

    fn deref(&self) -> &Annex {
        // SAFETY: the annex lies in the entry's own chunk.
        unsafe { self.annex.as_ref() }
    }
}

/// A pointer to an entry, which reaches the key behind it too.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct EntryRef(NonNull<Entry>);

// SAFETY: by the ownership invariant, no two threads race on an entry's cells.
unsafe impl Send for EntryRef {}
// SAFETY: it is `Copy`, so sharing it is the same as sending it.
unsafe impl Sync for EntryRef {}

// SAFETY: an entry starts with its node, and by the lifetime invariant outlives the index.
unsafe impl Record for EntryRef {
    #[inline]
    fn into_node(self) -> NonNull<Node> {
        self.0.cast()
    }

    #[inline]
    unsafe fn from_node(node: NonNull<Node>) -> Self {
        Self(node.cast())
    }
}

impl Deref for EntryRef {
    type Target = Entry;

    #[inline]
    fn deref(&self) -> &Entry {
        // SAFETY: by the lifetime invariant, the entry outlives every use of this pointer.
        unsafe { self.0.as_ref() }
    }
}

impl EntryRef {
    /// Unique among the entries of all caches, and a multiple of 16.
    #[inline]
    pub(crate) fn id(self) -> usize {
        self.0.addr().get()
    }

    /// Where its key is, if keys have this alignment.
    #[inline]
    pub(crate) fn key_ptr(self, align: usize) -> KeyPtr {
        // SAFETY: `Keys::record` leaves room for a key at this offset in the entry's chunk.
        unsafe { self.0.byte_add(size_of::<Entry>().next_multiple_of(align)) }.cast()
    }

    /// Gives a free entry its range.
    pub(crate) fn describe(self, segment: &Segment) {
        self.node.set(segment.as_ptr().expose_provenance(), segment.len());
        self.origin.set(Origin::of(segment));
    }

    /// Its tag is unique among live registrations, which tells a registrar their owners apart.
    pub(crate) fn segment(self) -> Segment {
        self.origin.get().segment(self.start(), self.len()).with_tag(self.id())
    }

    #[inline]
    pub(crate) fn allocation_id(self) -> Option<u64> {
        self.origin.get().allocation_id()
    }

    pub(super) fn level(self) -> u32 {
        self.node.level()
    }

    #[inline]
    pub(crate) fn start(self) -> usize {
        self.node.start()
    }

    #[inline]
    pub(crate) fn len(self) -> usize {
        self.node.len()
    }

    #[inline]
    pub(crate) fn end(self) -> usize {
        self.start().wrapping_add(self.len())
    }

    /// Whether the `len` bytes at `addr` lie inside. An empty or wrapping range never does.
    #[inline]
    pub(crate) fn covers(self, addr: usize, len: usize) -> bool {
        let (offset, size) = (addr.wrapping_sub(self.start()), self.len());
        offset.checked_add(len.wrapping_sub(1)).is_some_and(|last| last < size)
    }
}

/// One allocation: records, which are an entry and a key, then their annexes, then a link.
pub(crate) struct Chunk {
    memory: RawBox,
    count: usize,
    stride: usize,
}

impl Chunk {
    /// `count` free entries with room for the keys of `keys`.
    pub(crate) fn new(tables: SideTables, keys: &Keys, count: usize) -> Result<Self, Error> {
        let (stride, align) = (keys.record.size(), keys.record.align().max(64));
        let size = Self::size(stride, count);
        let layout = Layout::from_size_align(size, align).map_err(|_| exhausted(size))?;
        let chunk = Self { memory: RawBox::new(tables, layout)?, count, stride };
        for (index, entry) in chunk.entries().enumerate() {
            // SAFETY: both lie in the fresh chunk, and a record is aligned as strictly as an annex.
            unsafe {
                let annex = chunk.memory.ptr().add(count * stride).cast::<Annex>().add(index);
                let (by_address, by_age, queued, progress) = Default::default();
                annex.write(Annex {
                    by_address,
                    by_age,
                    queued,
                    origin: Origin::NONE.into(),
                    progress,
                });
                let (state, stamp, persistent) = Default::default();
                let (node, status, key) = (Node::new(), Status::Free.into(), Key::None.into());
                entry.0.write(Entry { node, state, stamp, annex, status, persistent, key });
            }
        }
        // SAFETY: the link lies in the fresh chunk, aligned as an annex is.
        unsafe { chunk.link().write(None) };
        Ok(chunk)
    }

    fn size(stride: usize, count: usize) -> usize {
        (stride + size_of::<Annex>())
            .saturating_mul(count)
            .saturating_add(size_of::<Option<Self>>())
    }

    pub(super) fn bytes(&self) -> usize {
        Self::size(self.stride, self.count)
    }

    pub(super) fn entries(&self) -> impl DoubleEndedIterator<Item = EntryRef> {
        // SAFETY: the chunk starts with `count` records.
        (0..self.count)
            .map(|at| EntryRef(unsafe { self.memory.ptr().add(at * self.stride) }.cast()))
    }

    fn link(&self) -> NonNull<Option<Self>> {
        // SAFETY: the link is the last thing in the chunk.
        unsafe { self.memory.ptr().add(self.bytes() - size_of::<Option<Self>>()) }.cast()
    }

    /// Room for another chunk, which leaks unless it is taken out before this one is dropped.
    pub(super) fn older(&mut self) -> &mut Option<Self> {
        // SAFETY: `new` initialised the link, and only this method reaches it.
        unsafe { self.link().as_mut() }
    }
}

/// The cache's registrar, which keeps each key behind its entry. A key is made, deregistered and
/// dropped once, in that order, whatever the caller asks for.
pub(crate) struct Keys {
    registrar: TableBox<dyn AnyRegistrar>,
    key_type: KeyType,
    /// An entry and a key.
    record: Layout,
}

impl Keys {
    pub(crate) fn new(registrar: impl Registrar, tables: SideTables) -> Result<Self, Error> {
        let registrar = Erased(registrar).boxed(tables)?;
        let key_type = registrar.key_type();
        let record = Layout::new::<Entry>().extend(key_type.layout);
        let record = record.map_err(|_| exhausted(usize::MAX))?.0.pad_to_align();
        Ok(Self { registrar, key_type, record })
    }

    pub(crate) fn name(&self) -> &'static str {
        self.registrar.name()
    }

    pub(crate) fn limits(&self) -> Limits {
        self.registrar.limits()
    }

    pub(crate) fn pins_by_address(&self) -> bool {
        self.registrar.pins_by_address()
    }

    fn key(&self, entry: EntryRef) -> KeyPtr {
        entry.key_ptr(self.key_type.layout.align())
    }

    /// Registers through a dma-buf if `exporter` makes one. A device that cannot take that may still
    /// reach the memory by its address, through a peer-memory driver.
    pub(crate) fn register(
        &self,
        entry: EntryRef,
        exporter: Option<Exporter>,
        occasion: Occasion,
    ) -> Result<(), Error> {
        let (segment, mut exported) = (entry.segment().on(occasion), None);
        if let Some(export) = exporter {
            export(&segment, &mut |buf| {
                exported = Some(self.register_as(entry, &segment.with_dma_buf(buf)));
            });
        }
        match exported {
            Some(Err(error)) if !error.registration_left() => {
                let is_short = error.kind() == ErrorKind::Exhausted;
                let tells_more = |plain: &Error| plain.registration_left() || !is_short;
                let plain = self.register_as(entry, &segment);
                plain.map_err(|plain| if tells_more(&plain) { plain } else { error })
            }
            Some(result) => result,
            None => self.register_as(entry, &segment),
        }
    }

    fn register_as(&self, entry: EntryRef, segment: &Segment) -> Result<(), Error> {
        assert!(entry.key.get() == Key::None);
        // SAFETY: the cache's builder takes the promise about remote access, and local access does
        // nothing until unsafe code posts work. There is no key yet, so no one is reading one.
        unsafe { self.registrar.register(segment, entry.state.access(), None, self.key(entry)) }?;
        entry.progress.take();
        entry.key.set(Key::Registered);
        Ok(())
    }

    /// Holders may go on reading the key.
    pub(crate) fn deregister(&self, entry: EntryRef) -> Result<(), Error> {
        if entry.key.get() == Key::Registered {
            // SAFETY: the key is registered, and by the ownership invariant its progress is this
            // thread's. That is updated in place, so that it is right after a panic too.
            unsafe {
                let progress = (*entry.progress.as_ptr()).allow_retry_after_panic().rewind();
                self.registrar.deregister(&entry.segment(), self.key(entry), progress)?;
            }
            entry.key.set(Key::Deregistered);
        }
        Ok(())
    }

    /// Drops the key of an entry that no guard can read any more, if it has one.
    pub(crate) fn drop_key(&self, entry: EntryRef) {
        if entry.key.replace(Key::None) != Key::None {
            // SAFETY: `register` wrote a key of this type, and the entry now says that it has none.
            unsafe { (self.key_type.drop)(self.key(entry)) }
        }
    }

    /// Whether a held entry's key lacks a registrar that has since joined a run-time list.
    pub(crate) fn is_behind(&self, entry: EntryRef) -> bool {
        // SAFETY: `register` wrote the key, and it is not dropped while the entry is held.
        entry.key.get() == Key::Registered && unsafe { self.registrar.is_behind(self.key(entry)) }
    }
}
