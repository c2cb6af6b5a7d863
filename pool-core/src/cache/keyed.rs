//! The only part that knows the type of the keys: it keeps each one behind its entry.

use core::alloc::Layout;
use core::mem::{MaybeUninit, offset_of};
use core::ptr::NonNull;

use super::entry::{Entry, EntryRef};
use crate::registrar::Limits;
use crate::registrar::private::Token;
use crate::{Access, Error, Registrar};

#[repr(C)]
struct Record<K> {
    entry: Entry,
    key: MaybeUninit<K>,
}

/// # Safety
///
/// The entry belongs to a cache whose keys are `K`.
#[inline]
pub(super) unsafe fn key_of<K>(entry: EntryRef) -> NonNull<K> {
    // SAFETY: the entry is the first field of a record.
    unsafe { entry.0.byte_add(offset_of!(Record<K>, key)) }.cast()
}

/// A registrar with its key type erased. For each `unsafe` method, the entry was laid out by
/// `record`, and has a key unless the method is `register`.
pub(super) trait Keyed: Send + Sync {
    fn record(&self) -> Layout;
    fn name(&self) -> &'static str;
    fn limits(&self) -> Limits;
    unsafe fn register(&self, entry: EntryRef, access: Access) -> Result<(), Error>;
    unsafe fn deregister(&self, entry: EntryRef) -> Result<(), Error>;
    unsafe fn drop_key(&self, entry: EntryRef);
    unsafe fn is_behind(&self, entry: EntryRef) -> bool;
}

impl<R: Registrar> Keyed for R {
    fn record(&self) -> Layout {
        Layout::new::<Record<R::Key>>()
    }

    fn name(&self) -> &'static str {
        Registrar::name(self)
    }

    fn limits(&self) -> Limits {
        Registrar::limits(self)
    }

    unsafe fn register(&self, entry: EntryRef, access: Access) -> Result<(), Error> {
        // SAFETY: the cache's builder takes the promise about remote access, and local access
        // does nothing until unsafe code posts work. No one else reads the key yet.
        unsafe { key_of(entry).write(Registrar::register(self, &entry.segment(), access)?) };
        Ok(())
    }

    unsafe fn deregister(&self, entry: EntryRef) -> Result<(), Error> {
        // SAFETY: the key is live. The progress is its own, and this thread's alone; it is updated
        // in place, so that it is right after a panic too.
        unsafe {
            let progress = (*entry.progress.as_ptr()).allow_retry_after_panic().rewind();
            self.deregister_rest(&entry.segment(), key_of(entry).as_ref(), progress)
        }
    }

    unsafe fn drop_key(&self, entry: EntryRef) {
        // SAFETY: the caller's promise.
        unsafe { key_of::<R::Key>(entry).drop_in_place() }
    }

    unsafe fn is_behind(&self, entry: EntryRef) -> bool {
        // SAFETY: the caller's promise.
        Registrar::is_behind(self, unsafe { key_of(entry).as_ref() }, Token)
    }
}
