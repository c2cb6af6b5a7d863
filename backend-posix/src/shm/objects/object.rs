//! An object that a program holds: sealed, to read, or unsealed, to fill.
#![allow(unsafe_code)]

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use pinpool_core::cache::Span;
use pinpool_core::shm::ObjectId;
use pinpool_core::shm::protocol::{ForkGuard, Found, Platform, SharedBytes, Store, inherited};
use pinpool_core::{Error, Host, Shared};

use crate::shm::endpoint::{deref_if_trusted, reading_methods, spans, writing_methods};
use crate::shm::region::Attachment;

/// A hold on a sealed object, or the right to write an unsealed one. Dropping it gives that up.
struct Inner {
    found: Found,
    is_sealed: bool,
    attachment: Arc<Attachment>,
}

impl Inner {
    #[inline]
    fn bytes(&self) -> SharedBytes {
        self.found.bytes
    }

    /// A forked child has none, since the holds are its parent's.
    #[inline]
    fn store(&self) -> Option<&Store> {
        self.attachment.objects().get().filter(|_| self.attachment.fork_guard().is_current())
    }
}

impl Drop for Inner {
    #[inline]
    fn drop(&mut self) {
        match self.store() {
            Some(store) if self.is_sealed => store.release(self.found.id),
            Some(store) => store.abandon(self.found.id),
            None => {}
        }
    }
}

/// A hold on a sealed object, whose bytes stay as they are for as long as it is kept.
///
/// That is so even if the object is removed, or its writer dies. It may go to another thread, and a
/// clone is one more hold. Dropping the last hold of a removed object frees it, with no system call.
pub struct Object<M = Shared> {
    inner: Inner,
    memory: PhantomData<fn() -> M>,
}

impl<M> Object<M> {
    reading_methods!();

    #[inline]
    pub(super) fn new(found: Found, attachment: Arc<Attachment>) -> Self {
        Self { inner: Inner { found, is_sealed: true, attachment }, memory: PhantomData }
    }

    /// Its id, by which any process of the region can [get](super::Objects::get) it.
    #[inline]
    pub fn id(&self) -> ObjectId {
        self.inner.found.id
    }

    /// A copy of its name, if it has one.
    pub fn name(&self) -> Option<Vec<u8>> {
        self.inner.attachment.objects().get()?.table().name_of(self.id())
    }
}

deref_if_trusted!(Object<Host>);

impl<M> Clone for Object<M> {
    #[inline]
    fn clone(&self) -> Self {
        self.inner.store().inspect(|store| store.hold_again(self.id()));
        Self::new(self.inner.found, self.inner.attachment.clone())
    }
}

spans!(Object);

impl<M> fmt::Debug for Object<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Object").field("id", &self.id()).field("len", &self.len()).finish()
    }
}

/// A new object, which only its writer can reach until it is [sealed](Self::seal).
///
/// Its bytes are whatever was last there. If it is dropped, or its process dies, its space and its
/// name are free again.
#[must_use = "an object that is not sealed ends when it is dropped"]
pub struct UnsealedObject<M = Shared> {
    inner: Inner,
    memory: PhantomData<fn() -> M>,
}

impl<M> UnsealedObject<M> {
    reading_methods!();
    writing_methods!();

    #[inline]
    pub(super) fn new(found: Found, attachment: Arc<Attachment>) -> Self {
        Self { inner: Inner { found, is_sealed: false, attachment }, memory: PhantomData }
    }

    /// The id that it will have.
    #[inline]
    pub fn id(&self) -> ObjectId {
        self.inner.found.id
    }

    /// Makes it visible to every process, wakes those who wait for its name, and holds it. From now
    /// on it belongs to the region. A device that is filling it must have finished.
    ///
    /// It takes constant time, except that a persistent region on a disk reads the bytes once for a
    /// checksum. It fails only in a forked child of the writer.
    #[inline]
    pub fn seal(mut self) -> Result<Object<M>, Error> {
        self.inner.store().ok_or_else(inherited)?.seal(self.id());
        self.inner.is_sealed = true;
        Ok(Object { inner: self.inner, memory: PhantomData })
    }
}

deref_if_trusted!(mut UnsealedObject<Host>);

spans!(UnsealedObject);

impl<M> fmt::Debug for UnsealedObject<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("UnsealedObject").field("id", &self.id()).field("len", &self.len()).finish()
    }
}
