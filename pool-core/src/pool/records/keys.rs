//! A segment's keys, which readers find with one load and no lock.
#![allow(unsafe_code)]

use core::alloc::Layout;
use core::mem::ManuallyDrop;
use core::ptr::{self, NonNull};

use crate::registrar::erased::{KeyPtr, KeyType};
use crate::sync::atomic::AtomicPtr;
use crate::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use crate::tables::{RawBox, exhausted};
use crate::{Error, SideTables};

/// Lies just before the key, and does not change once the set is published.
struct Header {
    generation: u64,
    drop_key: unsafe fn(KeyPtr),
    /// The set that this one replaced, which readers may still be borrowing.
    older: Option<KeySet>,
    storage: RawBox,
}

/// An owned key, and those that it replaced. Dropping it deregisters nothing.
pub(in crate::pool) struct KeySet(KeyPtr);

fn header_of(key: KeyPtr) -> *mut Header {
    key.as_ptr().cast::<Header>().wrapping_sub(1)
}

impl KeySet {
    /// The storage comes first, so that nothing can fail once the range is registered.
    ///
    /// # Safety
    ///
    /// If `write` succeeds, it has written a key of `key_type` to its argument.
    pub(in crate::pool) unsafe fn new(
        tables: SideTables,
        key_type: KeyType,
        write: impl FnOnce(KeyPtr) -> Result<(), Error>,
    ) -> Result<Self, Error> {
        let extended = Layout::new::<Header>().extend(key_type.layout);
        let (layout, offset) = extended.map_err(|_| exhausted(usize::MAX))?;
        let storage = RawBox::new(tables, layout)?;
        // SAFETY: the offset lies inside the storage.
        let key = unsafe { storage.ptr().add(offset) };
        write(key)?;
        let header = Header { generation: 0, drop_key: key_type.drop, older: None, storage };
        // SAFETY: the offset is at least a header's size, and a multiple of its alignment.
        unsafe { header_of(key).write(header) };
        Ok(Self(key))
    }

    pub(in crate::pool) fn key(&self) -> KeyPtr {
        self.0
    }
}

impl Drop for KeySet {
    fn drop(&mut self) {
        // A loop, since each checkpoint makes the chain longer.
        let mut next = Some(self.0);
        while let Some(key) = next {
            // SAFETY: `new` wrote the header, and this is the set's only owner.
            let Header { drop_key, older, storage: _storage, .. } =
                unsafe { header_of(key).read() };
            // SAFETY: the key is of the type that `drop_key` was made for, and no one borrows it.
            unsafe { drop_key(key) };
            next = older.map(|older| ManuallyDrop::new(older).0);
        }
    }
}

/// A segment's newest key set, which it has for as long as it is in service.
#[derive(Default)]
pub(in crate::pool) struct Keys(AtomicPtr<u8>);

impl Keys {
    /// Acquire: pairs with [`publish`](Self::publish), so the key is seen whole.
    #[inline]
    pub(in crate::pool) fn newest(&self) -> Option<KeyPtr> {
        NonNull::new(self.0.load(Acquire))
    }

    /// # Safety
    ///
    /// `K` is the pool's key type, and the segment stays in service for `'a`.
    #[inline]
    pub(in crate::pool) unsafe fn get<'a, K>(&self) -> &'a K {
        // SAFETY: a segment in service has a set, and keeps its old ones.
        unsafe { self.newest().unwrap_unchecked().cast().as_ref() }
    }

    /// For a segment that the caller keeps in service.
    #[inline]
    pub(in crate::pool) fn generation(&self) -> u64 {
        // SAFETY: a published header does not change, and lasts while the segment is in service.
        self.newest().map_or(0, |key| unsafe { (*header_of(key)).generation })
    }

    /// Under the pool's lock.
    pub(in crate::pool) fn publish(&self, set: KeySet, generation: u64) {
        let key = ManuallyDrop::new(set).0;
        // SAFETY: the set was the caller's alone, so no one is reading its header.
        let header = unsafe { &mut *header_of(key) };
        header.generation = generation;
        header.older = NonNull::new(self.0.load(Relaxed)).map(KeySet);
        self.0.store(key.as_ptr(), Release);
    }

    /// For a segment that is out of service, whose keys no block or pin can be borrowing.
    pub(in crate::pool) fn take(&self) -> Option<KeySet> {
        NonNull::new(self.0.swap(ptr::null_mut(), Relaxed)).map(KeySet)
    }
}
