//! A registrar with its key type erased, for the parts that hold one of any type.
#![allow(unsafe_code)]

use core::alloc::Layout;
use core::any::TypeId;
use core::ptr::NonNull;

use super::interface::private::Token;
use super::{Access, Limits, Progress, Registrar};
use crate::tables::{RawBox, TableBox};
use crate::{Error, Segment, SideTables};

/// Where a key lies, or is to be written: memory with the layout of the registrar's [`KeyType`].
pub(crate) type KeyPtr = NonNull<u8>;

/// What it takes to store a key and to drop it, which may be after its registrar is gone.
#[derive(Clone, Copy)]
pub(crate) struct KeyType {
    pub(crate) layout: Layout,
    #[cfg_attr(not(feature = "alloc"), expect(dead_code, reason = "only key lists check types"))]
    pub(crate) id: TypeId,
    /// The pointer holds a key of this type, which is not used again.
    pub(crate) drop: unsafe fn(KeyPtr),
}

/// [`Registrar`] over untyped keys, with its name in every error.
///
/// Each unsafe method has the contract of the one that it wraps, and every key that it reads was
/// written by this same registrar.
#[allow(clippy::missing_safety_doc)]
pub(crate) trait AnyRegistrar: Send + Sync {
    fn name(&self) -> &'static str;
    fn limits(&self) -> Limits;
    fn pins_by_address(&self) -> bool;
    fn key_type(&self) -> KeyType;
    /// Writes a key to `new`. With `old`, it registers only with the members which that lacks.
    unsafe fn register(
        &self,
        segment: &Segment,
        access: Access,
        old: Option<KeyPtr>,
        new: KeyPtr,
    ) -> Result<(), Error>;
    /// The key's owner rewinds `progress` before each attempt.
    unsafe fn deregister(
        &self,
        segment: &Segment,
        key: KeyPtr,
        progress: &mut Progress,
    ) -> Result<(), Error>;
    unsafe fn is_behind(&self, key: KeyPtr) -> bool;
    unsafe fn fall_back(&self, segment: &Segment, old: KeyPtr, new: KeyPtr) -> Result<(), Error>;
}

/// Makes an [`AnyRegistrar`] of a registrar.
pub(crate) struct Erased<R>(pub(crate) R);

impl<R: Registrar> Erased<R> {
    pub(crate) fn boxed(self, tables: SideTables) -> Result<TableBox<dyn AnyRegistrar>, Error> {
        Ok(TableBox::new(tables, self)?.unsize::<dyn AnyRegistrar>(|it| it))
    }
}

impl<R: Registrar> AnyRegistrar for Erased<R> {
    fn name(&self) -> &'static str {
        self.0.name()
    }

    fn limits(&self) -> Limits {
        Limits::of(&self.0)
    }

    fn pins_by_address(&self) -> bool {
        self.0.pins_by_address()
    }

    fn key_type(&self) -> KeyType {
        // SAFETY: `KeyType::drop` is given only a key of its own type, once.
        let drop = |key: KeyPtr| unsafe { key.cast::<R::Key>().drop_in_place() };
        KeyType { layout: Layout::new::<R::Key>(), id: TypeId::of::<R::Key>(), drop }
    }

    unsafe fn register(
        &self,
        segment: &Segment,
        access: Access,
        old: Option<KeyPtr>,
        new: KeyPtr,
    ) -> Result<(), Error> {
        // SAFETY: the device may use the range, `old` is its live key, and `new` has room for one.
        unsafe {
            let key = match old {
                None => self.0.register(segment, access),
                Some(old) => self.0.catch_up(segment, access, old.cast().as_ref(), Token),
            };
            new.cast().write(key.map_err(|error| error.with_backend(self.0.name()))?);
        }
        Ok(())
    }

    unsafe fn deregister(
        &self,
        segment: &Segment,
        key: KeyPtr,
        progress: &mut Progress,
    ) -> Result<(), Error> {
        // SAFETY: the key is this registrar's for the segment, and `progress` is that key's alone.
        unsafe { self.0.deregister_rest(segment, key.cast().as_ref(), progress) }
    }

    unsafe fn is_behind(&self, key: KeyPtr) -> bool {
        // SAFETY: this registrar wrote the key.
        self.0.is_behind(unsafe { key.cast().as_ref() }, Token)
    }

    unsafe fn fall_back(&self, segment: &Segment, old: KeyPtr, new: KeyPtr) -> Result<(), Error> {
        // SAFETY: this registrar made `new` from `old`, and no one has seen it.
        unsafe { self.0.fall_back(segment, old.cast().as_ref(), new.cast().as_ref(), Token) }
    }
}

/// An owned key of any type, which stays at one address. Dropping it does not deregister it.
pub(crate) struct AnyKey {
    storage: RawBox,
    key_type: KeyType,
}

impl AnyKey {
    /// The storage comes first, so that nothing can fail once the range is registered.
    ///
    /// # Safety
    ///
    /// As [`AnyRegistrar::register`].
    pub(crate) unsafe fn register(
        registrar: &dyn AnyRegistrar,
        tables: SideTables,
        segment: &Segment,
        access: Access,
        old: Option<KeyPtr>,
    ) -> Result<Self, Error> {
        let key_type = registrar.key_type();
        let storage = RawBox::new(tables, key_type.layout)?;
        // SAFETY: the device may use the range, and the storage has a key's layout.
        unsafe { registrar.register(segment, access, old, storage.ptr()) }?;
        Ok(Self { storage, key_type })
    }

    #[inline]
    pub(crate) fn ptr(&self) -> KeyPtr {
        self.storage.ptr()
    }

    #[inline]
    #[cfg(feature = "alloc")]
    pub(crate) fn get<K: 'static>(&self) -> Option<&K> {
        // SAFETY: the storage holds a key of the type with that id.
        (self.key_type.id == TypeId::of::<K>()).then(|| unsafe { self.ptr().cast().as_ref() })
    }
}

impl Drop for AnyKey {
    fn drop(&mut self) {
        // SAFETY: `register` wrote a key of this type, and this is its only owner.
        unsafe { (self.key_type.drop)(self.ptr()) }
    }
}
