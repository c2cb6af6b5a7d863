//! The memory that a caller attaches: who owns it, its registration, and the headers in it.
#![allow(unsafe_code)]

use core::marker::PhantomData;
use core::mem::MaybeUninit;
use core::ptr::{self, NonNull};

use crate::allowance::Membership;
use crate::registrar::Progress;
use crate::registrar::erased::{AnyKey, AnyRegistrar, Erased};
use crate::tables::TableBox;
use crate::{Access, Error, ErrorKind, Registrar, Segment, SideTables};

/// The bytes of an attached buffer that a message takes beyond its length: `MPI_BSEND_OVERHEAD`.
/// It is the same on every machine, and at every alignment of the buffer.
pub const OVERHEAD: usize = 96;

/// Every message starts on a cache line.
pub(super) const ALIGN: usize = 64;

/// Memory for a [`SendBuffer`](super::SendBuffer), of any size and alignment. It is made from a
/// `Vec`, a `Box` or a `'static` slice. Dropping it frees what it owns.
#[derive(Debug)]
pub struct Storage {
    ptr: *mut u8,
    len: usize,
    /// A device may be using the memory, so it is not freed.
    is_registered: bool,
    /// Has no elements, since messages may leave any byte uninitialised.
    #[cfg(feature = "alloc")]
    owner: alloc::vec::Vec<u8>,
}

// SAFETY: each constructor takes the only right to the memory.
unsafe impl Send for Storage {}
// SAFETY: a shared reference gives only the address.
unsafe impl Sync for Storage {}

impl Storage {
    /// Allocates `len` bytes from the global allocator, and does not touch them.
    #[cfg(feature = "alloc")]
    pub fn new(len: usize) -> Result<Self, Error> {
        let mut owner = alloc::vec::Vec::new();
        owner.try_reserve_exact(len).map_err(|_| {
            Error::new(ErrorKind::Exhausted, "cannot allocate a send buffer").with_request(len)
        })?;
        Ok(Self { ptr: owner.as_mut_ptr(), len, is_registered: false, owner })
    }

    /// Borrows the `len` bytes at `ptr`. Attaching a null pointer is an error.
    ///
    /// # Safety
    ///
    /// The bytes can be read and written, and nothing else uses them while they are attached.
    /// That ends with a detach, or when the send buffer and all its messages have been dropped.
    pub const unsafe fn from_raw(ptr: *mut u8, len: usize) -> Self {
        Self {
            ptr,
            len,
            is_registered: false,
            #[cfg(feature = "alloc")]
            owner: alloc::vec::Vec::new(),
        }
    }

    /// What an automatic buffer gives back.
    pub(super) const fn none() -> Self {
        // SAFETY: there are no bytes.
        unsafe { Self::from_raw(ptr::null_mut(), 0) }
    }

    /// The first byte, or null after an automatic buffer.
    pub const fn as_ptr(&self) -> *mut u8 {
        self.ptr
    }

    /// The length in bytes.
    pub const fn len(&self) -> usize {
        self.len
    }

    /// Whether the length is zero, as it is after an automatic buffer.
    pub const fn is_empty(&self) -> bool {
        self.len == 0
    }
}

impl Drop for Storage {
    fn drop(&mut self) {
        #[cfg(feature = "alloc")]
        if self.is_registered {
            core::mem::forget(core::mem::take(&mut self.owner));
        }
    }
}

impl From<&'static mut [MaybeUninit<u8>]> for Storage {
    fn from(bytes: &'static mut [MaybeUninit<u8>]) -> Self {
        // SAFETY: the borrow is exclusive, and never ends.
        unsafe { Self::from_raw(bytes.as_mut_ptr().cast(), bytes.len()) }
    }
}

impl From<&'static mut [u8]> for Storage {
    fn from(bytes: &'static mut [u8]) -> Self {
        // SAFETY: the borrow is exclusive, and never ends.
        unsafe { Self::from_raw(bytes.as_mut_ptr(), bytes.len()) }
    }
}

/// Takes the vector's length, not its capacity.
#[cfg(feature = "alloc")]
impl From<alloc::vec::Vec<u8>> for Storage {
    fn from(mut bytes: alloc::vec::Vec<u8>) -> Self {
        let len = bytes.len();
        bytes.clear();
        Self { ptr: bytes.as_mut_ptr(), len, is_registered: false, owner: bytes }
    }
}

#[cfg(feature = "alloc")]
impl From<alloc::boxed::Box<[u8]>> for Storage {
    fn from(bytes: alloc::boxed::Box<[u8]>) -> Self {
        bytes.into_vec().into()
    }
}

/// A registrar whose keys are `K`s, and the rights that it registers with.
pub(super) struct Registering<K> {
    registrar: TableBox<dyn AnyRegistrar>,
    access: Access,
    tables: SideTables,
    key: PhantomData<fn() -> K>,
}

impl<K> Registering<K> {
    pub(super) fn new<R: Registrar<Key = K>>(
        registrar: R,
        access: Access,
        tables: SideTables,
    ) -> Result<Self, Error> {
        Ok(Self { registrar: Erased(registrar).boxed(tables)?, access, tables, key: PhantomData })
    }

    /// `storage`, widened to the registrar's alignment.
    fn segment(&self, storage: &Storage) -> Result<Segment, Error> {
        let limits = self.registrar.limits();
        if !limits.align.is_power_of_two() {
            return Err(Error::invalid("the registrar's alignment is not a power of two"));
        }
        let front = storage.ptr.addr() % limits.align;
        let len = (front + storage.len).checked_next_multiple_of(limits.align);
        let start = NonNull::new(storage.ptr.wrapping_sub(front));
        let (Some(start), Some(len)) = (start, len.filter(|&len| len <= limits.max_len)) else {
            return Err(Error::new(ErrorKind::TooLarge, "cannot register the send buffer")
                .with_request(storage.len)
                .with_limit("the largest registration", limits.max_len)
                .with_cure("attach less, or use an automatic buffer"));
        };
        if len != storage.len && self.access.is_remote() {
            return Err(Error::invalid("a remote key would open the buffer's neighbours")
                .with_limit("the alignment", limits.align)
                .with_cure("align the buffer's address and length"));
        }
        Ok(Segment::new(start, len))
    }
}

/// Attached storage and its registration. Every call on it is given the same [`Registering`].
pub(super) struct Registered<K> {
    storage: Storage,
    /// Absent while checkpointed.
    live: Option<(AnyKey, Segment, Progress)>,
    /// An attempt to register panicked or could not be rolled back, and left no key to undo it with.
    has_lost_key: bool,
    key: PhantomData<K>,
}

impl<K> Registered<K> {
    pub(super) fn new(storage: Storage) -> Self {
        Self { storage, live: None, has_lost_key: false, key: PhantomData }
    }

    pub(super) fn key(&self) -> Option<&K> {
        // SAFETY: `register` took the key from a registrar whose keys are `K`s.
        self.live.as_ref().map(|(key, ..)| unsafe { key.ptr().cast().as_ref() })
    }

    /// Whether it has a key, and no member of the registrar has been asked to undo it.
    pub(super) fn is_usable(&self) -> bool {
        self.live.as_ref().is_some_and(|(.., progress)| !progress.has_begun())
    }

    pub(super) fn register(&mut self, with: &Registering<K>) -> Result<(), Error> {
        let Registering { registrar, access, tables, .. } = with;
        let segment = with.segment(&self.storage).map_err(|e| e.with_backend(registrar.name()))?;
        // Both are set first, in case the registrar panics.
        let had_lost_key = core::mem::replace(&mut self.has_lost_key, true);
        self.storage.is_registered = true;
        // SAFETY: `is_registered` keeps the storage until this is undone, and no peer may write.
        let register =
            || unsafe { AnyKey::register(&**registrar, *tables, &segment, *access, None) };
        let has_made_room = |error: &Error| {
            error.kind() == ErrorKind::Exhausted
                && !error.registration_left()
                && error.backend() != Some(crate::tables::NAME)
                && Membership::default().ask(registrar.limits().allowances, segment.len())
        };
        let mut key = register();
        while key.as_ref().is_err_and(has_made_room) {
            key = register();
        }
        self.has_lost_key = had_lost_key || key.as_ref().is_err_and(Error::registration_left);
        self.storage.is_registered = self.has_lost_key || key.is_ok();
        self.live = Some((key?, segment, Progress::default()));
        Ok(())
    }

    /// Succeeds only if no device can use the storage any more. After an error it can be repeated.
    pub(super) fn deregister(&mut self, with: &Registering<K>) -> Result<(), Error> {
        if let Some((key, segment, progress)) = &mut self.live {
            // SAFETY: this registrar made the key for the segment, and the key's own progress
            // skips the members that are done.
            unsafe { with.registrar.deregister(segment, key.ptr(), progress.rewind()) }?;
            self.storage.is_registered = self.has_lost_key;
            self.live = None;
        }
        if self.has_lost_key {
            let why = "an earlier attempt to register the send buffer was not undone";
            return Err(Error::new(ErrorKind::Busy, why).with_registration_left());
        }
        Ok(())
    }

    pub(super) fn into_storage(self) -> Storage {
        self.storage
    }
}

/// Lies just before a message's first byte. Entries are known by the offsets at which they start.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Header {
    /// The live neighbours, by address.
    pub(super) before: usize,
    pub(super) after: usize,
    pub(super) end: usize,
}

const _: () = assert!(size_of::<Header>() + ALIGN - 1 <= OVERHEAD);

#[cfg(test)]
std::thread_local! {
    /// Counts the visits to entries and to holes.
    pub(super) static STEPS: core::cell::Cell<usize> = const { core::cell::Cell::new(0) };
}

/// The headers in attached storage. An offset at which no entry could start has none.
pub(super) struct Headers {
    base: NonNull<u8>,
    len: usize,
    /// Entries start below this.
    limit: usize,
}

// SAFETY: the caller of `new` gave it the only use of the headers.
unsafe impl Send for Headers {}

impl Headers {
    /// # Safety
    ///
    /// The `len` bytes at `base` outlive it. Its owner reads only the headers that it has inserted,
    /// and inserts none into the bytes of a live message.
    pub(super) unsafe fn new(base: NonNull<u8>, len: usize) -> Self {
        Self { base, len, limit: (len + 1).saturating_sub(OVERHEAD) }
    }

    /// The length of the storage.
    #[inline]
    pub(super) fn len(&self) -> usize {
        self.len
    }

    /// Writes the header of `entry`, and returns the address of its message.
    #[inline]
    pub(super) fn insert(&mut self, entry: usize, header: Header) -> NonNull<u8> {
        let ptr = self.ptr(entry).expect("an entry lies inside the storage");
        // SAFETY: `ptr` is aligned and inside the storage, and no live message covers it.
        unsafe {
            ptr.write(header);
            ptr.add(1).cast()
        }
    }

    #[inline]
    pub(super) fn get(&self, entry: usize) -> Option<&Header> {
        // SAFETY: the owner inserted this header, and no message covers it.
        self.ptr(entry).map(|ptr| unsafe { ptr.as_ref() })
    }

    #[inline]
    pub(super) fn get_mut(&mut self, entry: usize) -> Option<&mut Header> {
        // SAFETY: the owner inserted this header, and `&mut self` excludes other references to it.
        self.ptr(entry).map(|mut ptr| unsafe { ptr.as_mut() })
    }

    /// The place of the header of `entry`, which is less than [`ALIGN`] bytes into it.
    #[inline]
    pub(super) fn ptr(&self, entry: usize) -> Option<NonNull<Header>> {
        #[cfg(test)]
        STEPS.with(|steps| steps.set(steps.get() + 1));
        (entry < self.limit).then(|| {
            let padding = (self.base.addr().get() + entry + size_of::<Header>()).wrapping_neg();
            // SAFETY: `OVERHEAD` bytes follow an entry below the limit, and hold any padding.
            unsafe { self.base.add(entry + padding % ALIGN).cast() }
        })
    }
}
