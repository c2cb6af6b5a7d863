//! A region's objects: creating, finding and removing them.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;
use std::time::{Duration, Instant};

use pinpool_core::shm::ObjectId;
use pinpool_core::shm::protocol::{
    ForkGuard, Found, ObjectState, Platform, Store, error, inherited,
};
use pinpool_core::{Error, ErrorKind, Shared};

use super::object::{Object, UnsealedObject};
use super::system::{self, Linux};
use crate::shm::region::{Attachment, Region};
use crate::shm::sys::{self, Waking};

/// A writer that is killed between sealing and waking delays those who wait by this much at most.
const LONGEST_SLEEP: Duration = Duration::from_millis(100);

/// The objects of a region: bytes that one process writes once, and any number read with no copy.
///
/// A sealed object belongs to the region. It outlives its writer, and stays until it is removed or
/// evicted. Any process may be killed at any moment: what it held or had not sealed falls away.
///
/// ```
/// use pinpool_posix::shm::Region;
///
/// let region = Region::builder(16 << 20).build()?;
/// let mut block = region.objects()?.create_named("layer 7", 5)?;
/// block.write_at(0, b"hello")?;
/// let id = block.seal()?.id();
///
/// // Another process would open the region by its name or descriptor.
/// let theirs = region.reopen()?.objects()?;
/// let held = theirs.find("layer 7")?;
/// theirs.remove(id)?;
/// assert!(theirs.get(id).is_err());
/// assert_eq!(held.to_vec(), b"hello");
/// # Ok::<(), pinpool_core::Error>(())
/// ```
///
/// Clones are cheap, and threads may share one.
pub struct Objects<M = Shared> {
    attachment: Arc<Attachment>,
    evicts: bool,
    is_interruptible: bool,
    memory: PhantomData<fn() -> M>,
}

/// What objects a region has, at about the time of asking.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct ObjectStats {
    /// The objects that can be had.
    pub sealed: usize,
    /// Those that are being written.
    pub unsealed: usize,
    /// Those that are removed, and wait for their last holder.
    pub removed: usize,
    /// The sum of the lengths of all three kinds.
    pub bytes: usize,
    /// How many there can be of all three kinds.
    pub max_objects: usize,
    /// How many this seat has evicted.
    pub evictions: usize,
}

impl<M> Region<M> {
    /// The region's objects. This takes the seat, and the first call in a region's life also makes
    /// their [table](crate::shm::RegionBuilder::max_objects), so make it before pools fill the region.
    pub fn objects(&self) -> Result<Objects<M>, Error> {
        system::enter(self.attachment())?;
        Ok(Objects {
            attachment: self.attachment().clone(),
            evicts: false,
            is_interruptible: false,
            memory: PhantomData,
        })
    }
}

impl<M> Objects<M> {
    /// Whether creating through this handle evicts when the region or its table is full. It does
    /// not by default. Only sealed objects that no one holds go, roughly the least recently used
    /// first, and only where that makes room.
    #[must_use]
    pub fn evicting(self, evicts: bool) -> Self {
        Self { evicts, ..self }
    }

    /// Whether [`wait_for`](Self::wait_for) through this handle is
    /// [`Interrupted`](ErrorKind::Interrupted) when a signal's handler runs on its thread while it
    /// sleeps. By default it goes on waiting.
    #[must_use]
    pub fn interruptible(self, is_interruptible: bool) -> Self {
        Self { is_interruptible, ..self }
    }

    #[inline]
    fn store(&self) -> Result<&Store, Error> {
        let store = self.attachment.objects().get();
        store.filter(|_| self.attachment.fork_guard().is_current()).ok_or_else(inherited)
    }

    /// Makes an object of `len` bytes with no name. It is aligned to 64 bytes, and to 4 KiB if `len`
    /// is a multiple of that.
    ///
    /// While there is room this makes no system call. In a full region it takes back what the dead
    /// and the idle have, and may wait a moment for others to finish, before it is
    /// [`Exhausted`](ErrorKind::Exhausted).
    #[inline]
    pub fn create(&self, len: usize) -> Result<UnsealedObject<M>, Error> {
        self.create_as(None, len)
    }

    /// [`create`](Self::create) with a name, which is any 1 to 4,096 bytes. If another object has it,
    /// sealed or not, that is [`AlreadyExists`](ErrorKind::AlreadyExists). So of those who race for a
    /// name one wins, and the others can [wait for it](Self::wait_for).
    #[inline]
    pub fn create_named(
        &self,
        name: impl AsRef<[u8]>,
        len: usize,
    ) -> Result<UnsealedObject<M>, Error> {
        self.create_as(Some(name.as_ref()), len)
    }

    fn create_as(&self, name: Option<&[u8]>, len: usize) -> Result<UnsealedObject<M>, Error> {
        // After a restart the region has been given up, and its table reads as empty.
        self.attachment
            .membership()
            .and_then(|it| it.phase().require_running().and(it.locks().map(drop)))?;
        let found = self.store()?.create(name, len, self.evicts, &Linux(&self.attachment))?;
        Ok(UnsealedObject::new(found, self.attachment.clone()))
    }

    /// Holds the object with that id. It is [`NotFound`](ErrorKind::NotFound) before it is sealed, and
    /// after it is removed or evicted. O(1), with no system call.
    #[inline]
    pub fn get(&self, id: ObjectId) -> Result<Object<M>, Error> {
        self.held(self.store()?.get(id)?, "no sealed object has that id")
    }

    /// Holds the sealed object with that name, or is [`NotFound`](ErrorKind::NotFound). O(1), with no
    /// system call.
    #[inline]
    pub fn find(&self, name: impl AsRef<[u8]>) -> Result<Object<M>, Error> {
        self.held(self.store()?.find(name.as_ref())?, "no sealed object has that name")
    }

    #[inline]
    fn held(&self, found: Option<Found>, missing: &'static str) -> Result<Object<M>, Error> {
        let found = found.ok_or_else(|| error(ErrorKind::NotFound, missing))?;
        Ok(Object::new(found, self.attachment.clone()))
    }

    /// [`find`](Self::find) that sleeps until an object of that name is sealed, or else is
    /// [`TimedOut`](ErrorKind::TimedOut). No one need have begun it yet, and if its writer dies
    /// another may take over.
    pub fn wait_for(&self, name: impl AsRef<[u8]>, timeout: Duration) -> Result<Object<M>, Error> {
        let (store, name, start) = (self.store()?, name.as_ref(), Instant::now());
        let mut found = store.find(name)?;
        while found.is_none() {
            let left = timeout.saturating_sub(start.elapsed());
            found = store.listen(name, |bell, value| {
                let found = store.find(name);
                if matches!(found, Ok(None))
                    && !left.is_zero()
                    && sys::sleep(bell, value, left.min(LONGEST_SLEEP)) == Waking::Signal
                    && self.is_interruptible
                {
                    return Err(error(ErrorKind::Interrupted, "a signal interrupted the wait"));
                }
                found
            })??;
            if found.is_none() && left.is_zero() {
                return Err(error(
                    ErrorKind::TimedOut,
                    "no object of that name was sealed in time",
                )
                .with_detail(format_args!("{:?}", String::from_utf8_lossy(name))));
            }
        }
        self.held(found, "")
    }

    /// Removes a sealed object, or is [`NotFound`](ErrorKind::NotFound). At once it can get no new
    /// holder and its name is free. Its space is freed when its last holder lets go or dies.
    #[inline]
    pub fn remove(&self, id: ObjectId) -> Result<(), Error> {
        let is_removed = self.store()?.remove(id);
        is_removed
            .then_some(())
            .ok_or_else(|| error(ErrorKind::NotFound, "no sealed object has that id"))
    }

    /// The ids of the sealed objects, in no useful order. One that comes or goes meanwhile may be
    /// left out.
    pub fn ids(&self) -> impl Iterator<Item = ObjectId> {
        let entries =
            self.attachment.objects().get().into_iter().flat_map(|it| it.table().entries());
        entries.filter(|entry| entry.state == ObjectState::Sealed).map(|entry| entry.id)
    }

    /// Counts the objects, in time proportional to their number.
    pub fn stats(&self) -> ObjectStats {
        let mut stats = ObjectStats::default();
        let Some(store) = self.attachment.objects().get() else { return stats };
        (stats.max_objects, stats.evictions) = (store.table().capacity(), store.evictions());
        for entry in store.table().entries() {
            stats.bytes = stats.bytes.saturating_add(entry.len as usize);
            match entry.state {
                ObjectState::Sealed => stats.sealed += 1,
                ObjectState::Unsealed(_) => stats.unsealed += 1,
                ObjectState::Removed => stats.removed += 1,
            }
        }
        stats
    }
}

impl<M> Clone for Objects<M> {
    fn clone(&self) -> Self {
        Self { attachment: self.attachment.clone(), ..*self }
    }
}

impl<M> fmt::Debug for Objects<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Objects").field("evicts", &self.evicts).finish_non_exhaustive()
    }
}
