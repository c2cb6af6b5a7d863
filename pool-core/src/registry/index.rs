//! From an address to the pool whose segment holds it, with no lock for readers.
#![allow(unsafe_code)]

use alloc::vec::Vec;
use core::ptr::{self, NonNull};

use crate::range_index::{self, IndexWriter, Node, RangeIndex};
use crate::sync::Mutex;
use crate::sync::atomic::AtomicPtr;
use crate::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use crate::{Error, Segment, SideTables};

#[repr(C)]
struct Record<T> {
    node: Node,
    /// Not null once the record has been in the tree.
    owner: AtomicPtr<T>,
}

// SAFETY: a record starts with its node, and lives as long as the index, which alone can make one.
unsafe impl<T> range_index::Record for NonNull<Record<T>> {
    fn into_node(self) -> NonNull<Node> {
        self.cast()
    }

    unsafe fn from_node(node: NonNull<Node>) -> Self {
        node.cast()
    }
}

/// Segments, each with a pointer to its owner that is never followed here.
///
/// Records are recycled, so a reader that races a removal may be offered the wrong owner as well as
/// the right one. It is the owner that says whether an address is its own.
pub(super) struct Index<T> {
    tree: RangeIndex<NonNull<Record<T>>>,
    writer: Mutex<Writer<T>>,
}

struct Writer<T> {
    tree: IndexWriter,
    all: Vec<NonNull<Record<T>>>,
    /// It has the capacity for all, so that giving one back never allocates.
    spare: Vec<NonNull<Record<T>>>,
    /// Records that are taken and not yet in the tree, which keeps room for them.
    promised: usize,
}

// SAFETY: records hold only atomics, and belong to the index.
unsafe impl<T> Send for Writer<T> {}

impl<T> Index<T> {
    pub(super) fn new() -> Self {
        let (tree, writer) = RangeIndex::new(SideTables::global());
        let writer = Writer { tree: writer, all: Vec::new(), spare: Vec::new(), promised: 0 };
        Self { tree, writer: Mutex::new(writer) }
    }

    /// Enters the segment that `acquire` gives. Whatever could fail is done before that is called,
    /// since not every segment can be given back.
    pub(super) fn enter(
        &self,
        owner: NonNull<T>,
        acquire: impl FnOnce() -> Result<Segment, Error>,
    ) -> Result<Segment, Error> {
        let record = self.promise()?;
        let acquired = crate::unwind::guarded(acquire, || {
            let writer = &mut *self.writer.lock();
            writer.promised -= 1;
            writer.spare.push(record);
        });
        let writer = &mut *self.writer.lock();
        writer.promised -= 1;
        let is_range = |s: &&Segment| !s.is_empty() && s.addr().checked_add(s.len()).is_some();
        let Some(segment) = acquired.as_ref().ok().filter(is_range) else {
            writer.spare.push(record);
            return acquired;
        };
        // SAFETY: the record is in no tree, and lives as long as the index.
        unsafe {
            record.as_ref().node.set(segment.addr(), segment.len());
            // Release: a reader that met this record in an earlier life may follow the pointer.
            record.as_ref().owner.store(owner.as_ptr(), Release);
            self.tree.insert(&mut writer.tree, record)?;
        }
        acquired
    }

    fn promise(&self) -> Result<NonNull<Record<T>>, Error> {
        let writer = &mut *self.writer.lock();
        self.tree.reserve(&mut writer.tree, writer.promised + 1)?;
        let record = match writer.spare.pop() {
            Some(record) => record,
            None => {
                let room =
                    writer.all.try_reserve(1).and(writer.spare.try_reserve(writer.all.len() + 1));
                room.map_err(|_| crate::tables::exhausted(size_of::<Record<T>>()))?;
                let record = Record { node: Node::new(), owner: AtomicPtr::new(ptr::null_mut()) };
                *writer.all.push_mut(SideTables::global().place(record)?)
            }
        };
        writer.promised += 1;
        Ok(record)
    }

    /// Never allocates.
    pub(super) fn remove(&self, owner: NonNull<T>, segment: &Segment) {
        let writer = &mut *self.writer.lock();
        let found = self.tree.find(segment.addr(), |node| {
            // SAFETY: records live as long as the index.
            let record = unsafe { node.as_ref() };
            let range = (record.node.start(), record.node.len());
            (record.owner.load(Relaxed) == owner.as_ptr()
                && range == (segment.addr(), segment.len()))
                .then_some(node)
        });
        if let Some(node) = found {
            self.tree.remove(&mut writer.tree, node);
            writer.spare.push(node);
        }
    }

    /// Offers `accept` the owners that may have `addr`, until it takes one.
    #[inline]
    pub(super) fn find<R>(
        &self,
        addr: usize,
        mut accept: impl FnMut(NonNull<T>) -> Option<R>,
    ) -> Option<R> {
        self.tree.find(addr, |node| {
            // SAFETY: records live as long as the index.
            let record = unsafe { node.as_ref() };
            accept(NonNull::new(record.owner.load(Acquire))?)
        })
    }
}

impl<T> Drop for Index<T> {
    fn drop(&mut self) {
        for &record in &self.writer.get_mut().all {
            // SAFETY: `promise` placed it, and no reader is left.
            unsafe { SideTables::global().remove(record) }
        }
    }
}

#[cfg(all(test, loom))]
mod loom_tests {
    use loom::cell::UnsafeCell;
    use loom::sync::Arc;

    use super::*;

    fn segment(addr: usize) -> Segment {
        Segment::new(NonNull::new(ptr::without_provenance_mut(addr)).unwrap(), 4096)
    }

    #[test]
    fn a_reader_of_a_recycled_record_sees_a_whole_owner() {
        loom::model(|| {
            let index = Arc::new(Index::<UnsafeCell<u32>>::new());
            let (old, new) = (UnsafeCell::new(1), UnsafeCell::new(0));
            index.enter((&old).into(), || Ok(segment(4096))).unwrap();
            let shared = index.clone();
            let reader = loom::thread::spawn(move || {
                // SAFETY: both owners outlive this thread.
                shared.find(4096, |owner| Some(unsafe { owner.as_ref().with(|value| *value) }))
            });
            index.remove((&old).into(), &segment(4096));
            // SAFETY: no reader has been told of it yet.
            new.with_mut(|value| unsafe { *value = 2 });
            index.enter((&new).into(), || Ok(segment(4096))).unwrap();
            assert_ne!(reader.join().unwrap(), Some(0));
        });
    }
}
