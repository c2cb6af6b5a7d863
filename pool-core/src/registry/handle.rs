//! The registry, and the pool that it keeps for each choice of entries.
#![allow(unsafe_code)]

use alloc::sync::Arc;
use alloc::vec::Vec;
use core::fmt;
use core::ptr::{self, NonNull};

use hashbrown::HashMap;

use super::builder::RegistryBuilder;
use super::entries::{Choice, Entries};
use super::hints::Hints;
use super::index::Index;
use super::source::{Slot, Tracked};
use crate::lifecycle::Phase;
use crate::registrar::{KeyList, Named};
use crate::source::{AnySource, Untyped};
use crate::sync::Mutex;
use crate::sync::atomic::AtomicPtr;
use crate::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use crate::{Device, Error, ErrorKind, Fence, Pool, Registrar, SegmentRef, Source};

/// Allocates raw blocks from sources and registrars that are entered by name.
///
/// | Hints | Memory from | Registered with | If one fails |
/// |---|---|---|---|
/// | Names | The source named, or the default | Every registrar named | An error, with all undone |
/// | None | The default source | Every default registrar | It is [skipped](KeyList::skipped) |
///
/// The default source is the global allocator until another is set. Allocations whose hints come
/// to the same thing share a [`Pool`], so small ones do not each pay for a registration.
///
/// A clone is another handle to the same registry. Blocks that are live when the last handle goes
/// stay valid and registered for good: [terminate](crate::lifecycle) it to release them.
///
/// ```
/// use pinpool_core::registrar::FnRegistrar;
/// use pinpool_core::registry::{Hints, Registry};
///
/// let registry = Registry::new();
/// registry.add_registrar("nic", FnRegistrar::new("nic", |_, _| Ok(7_u32), |_, _| Ok(())))?;
///
/// let block = registry.alloc(4096, Hints::new().names(&["nic"]))?.as_ptr();
/// assert_eq!(registry.lookup(block)?.keys().get::<u32>("nic"), Some(&7));
/// // SAFETY: nothing uses the block any more.
/// unsafe { registry.free(block) }?;
/// # Ok::<(), pinpool_core::Error>(())
/// ```
#[derive(Clone)]
pub struct Registry(Arc<Shared>);

struct Shared {
    options: RegistryBuilder,
    index: Arc<Index<Slot>>,
    /// The pool for no hints, once there is one. It changes only under the lock.
    usual: AtomicPtr<Slot>,
    state: Mutex<State>,
}

struct State {
    phase: Phase,
    entries: Entries,
    pools: HashMap<Choice, Arc<Slot>>,
}

/// A registry's counts, added up over its pools.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize), serde(default))]
#[non_exhaustive]
pub struct RegistryStats {
    /// The pools that hold memory.
    pub pools: usize,
    /// Their segments.
    pub segments: usize,
    /// Blocks allocated and not yet freed, and those that wait for a fence.
    pub live_blocks: usize,
    /// The sizes asked for, over the live blocks.
    pub requested_bytes: usize,
    /// What the pools have from their sources.
    pub held_bytes: usize,
    /// Held, but out of use because deregistering or releasing it failed.
    pub withheld_bytes: usize,
    /// Every preference that a source has failed to meet.
    pub fallbacks: crate::Fallbacks,
}

impl RegistryBuilder {
    /// A registry with no entries yet.
    pub fn build(self) -> Registry {
        let state = State { phase: Phase::Running, entries: Entries::new(), pools: HashMap::new() };
        let (index, usual) = (Arc::new(Index::new()), AtomicPtr::new(ptr::null_mut()));
        Registry(Arc::new(Shared { options: self, index, usual, state: Mutex::new(state) }))
    }
}

impl Registry {
    /// A registry with no entries, which gives plain memory.
    pub fn new() -> Self {
        Self::builder().build()
    }

    /// Starts a registry with options.
    pub fn builder() -> RegistryBuilder {
        RegistryBuilder::default()
    }

    /// Enters a source of any type of memory. Sources and registrars share one set of names, and a
    /// name that is empty or taken is an error. Entries can be added at any time, and never leave.
    pub fn add_source(&self, name: &str, source: impl Source) -> Result<(), Error> {
        let source = Arc::new(Untyped(source)) as Arc<AnySource>;
        self.0.state.lock().entries.add_source(name, &source)
    }

    /// Makes the source called `name` serve the later allocations that name none.
    pub fn set_default_source(&self, name: &str) -> Result<(), Error> {
        let mut state = self.0.state.lock();
        state.entries.set_default_source(name)?;
        self.0.usual.store(ptr::null_mut(), Relaxed);
        Ok(())
    }

    /// Enters a registrar for the allocations that name it. A registry takes up to 128.
    pub fn add_registrar(&self, name: &str, registrar: impl Registrar) -> Result<(), Error> {
        let member = Named::new(name, registrar)?;
        self.0.state.lock().entries.add_registrar(name, &member, false)
    }

    /// Enters a registrar that also opts in to the allocations that name nothing. Those made
    /// earlier gain its key at their next `try_keys()`.
    pub fn add_default_registrar(
        &self,
        name: &str,
        registrar: impl Registrar,
    ) -> Result<(), Error> {
        let member = Named::new(name, registrar)?;
        self.0.state.lock().entries.add_registrar(name, &member, true)
    }

    /// A block of `size` uninitialised bytes, of whatever type of memory its source gives. A size
    /// of zero, which MPI allows, gets one byte.
    ///
    /// With no hint but an alignment, it costs what [`Pool::alloc`] does. Other hints add a lock
    /// and a hash look-up for each name. It calls sources and registrars only when a pool grows.
    pub fn alloc(&self, size: usize, hints: Hints<'_>) -> Result<NonNull<u8>, Error> {
        let usual = NonNull::new(self.0.usual.load(Acquire)).filter(|_| hints.is_usual());
        let pool = self.pool(usual.map_or_else(|| self.choose(&hints), Ok)?);
        let size = size.max(1);
        let buffer = match hints.align {
            Some(align) => pool.alloc_aligned(size, align)?,
            None => pool.alloc(size)?,
        };
        if !hints.lazy {
            // A default registrar may be newer than the segment.
            buffer.try_keys()?;
        }
        Ok(buffer.into_raw())
    }

    /// Frees the block at `ptr`. An address that is unknown, interior or freed already is an
    /// error, and changes nothing. It costs one look-up more than [`Pool::free_raw`].
    ///
    /// # Safety
    ///
    /// If a block starts at `ptr`, the caller owns it, and nothing uses it afterwards.
    pub unsafe fn free(&self, ptr: *mut u8) -> Result<(), Error> {
        // SAFETY: the caller owns the block at `ptr`, if there is one.
        let freed =
            self.0.index.find(ptr.addr(), |slot| match unsafe { self.pool(slot).free_raw(ptr) } {
                Err(error) if error.kind() == ErrorKind::UnknownPointer => None,
                outcome => Some(outcome),
            });
        freed.unwrap_or_else(|| Err(unknown_pointer()))
    }

    /// The segment that holds `ptr`, which may be anywhere in a block, and so its keys. After the
    /// lazy hint, `try_keys()` on the result is what registers. A hit takes no lock.
    pub fn lookup(&self, ptr: *const u8) -> Result<SegmentRef<'_, KeyList, Device>, Error> {
        self.locate(ptr).map(|(_, segment)| segment)
    }

    /// The size that was asked for the block at `ptr`.
    #[doc(hidden)]
    pub fn capacity(&self, ptr: *mut u8) -> Result<usize, Error> {
        self.locate(ptr)?.0.raw_capacity(ptr)
    }

    /// As [`Pool::fence`]: keeps the block that holds `ptr` from reuse until `fence` completes.
    pub fn fence(&self, ptr: *const u8, fence: impl Fence) -> Result<(), Error> {
        self.locate(ptr)?.0.fence(ptr, fence)
    }

    /// [`Pool::poll`] for every pool. Returns how many fences completed.
    pub fn poll(&self) -> usize {
        self.pools().iter().map(Pool::poll).sum()
    }

    /// [`Pool::trim`] for every pool, even after one has failed. Returns the bytes released.
    pub fn trim(&self) -> Result<usize, Error> {
        let outcomes: Vec<_> = self.pools().iter().map(Pool::trim).collect();
        outcomes.into_iter().sum()
    }

    /// The counts, which are exact when no other thread is at work. It takes each pool's lock.
    pub fn stats(&self) -> RegistryStats {
        let mut total = RegistryStats::default();
        for pool in self.pools().iter().map(Pool::stats) {
            total.pools += usize::from(pool.held_bytes > 0);
            total.segments += pool.segments;
            total.live_blocks += pool.live_blocks;
            total.requested_bytes += pool.requested_bytes;
            total.held_bytes += pool.held_bytes;
            total.withheld_bytes += pool.withheld_bytes;
            total.fallbacks |= pool.fallbacks;
        }
        total
    }

    pub(super) fn phase(&self) -> Phase {
        self.0.state.lock().phase
    }

    pub(super) fn set_phase(&self, phase: Phase) {
        self.0.state.lock().phase = phase;
    }

    pub(super) fn pools(&self) -> Vec<Slot> {
        self.0.state.lock().pools.values().map(|pool| Slot::clone(pool)).collect()
    }

    fn pool(&self, slot: NonNull<Slot>) -> &Slot {
        // SAFETY: only the table's pools acquire segments or become usual, and none leaves it.
        unsafe { slot.as_ref() }
    }

    #[inline]
    pub(super) fn find(&self, ptr: *const u8) -> Option<(&Slot, SegmentRef<'_, KeyList, Device>)> {
        self.0.index.find(ptr.addr(), |slot| Some((self.pool(slot), self.pool(slot).lookup(ptr)?)))
    }

    #[inline]
    fn locate(&self, ptr: *const u8) -> Result<(&Slot, SegmentRef<'_, KeyList, Device>), Error> {
        self.find(ptr)
            .ok_or_else(|| self.phase().require_running().err().unwrap_or_else(unknown_pointer))
    }

    /// Finds the pool for `hints`, or makes it.
    fn choose(&self, hints: &Hints<'_>) -> Result<NonNull<Slot>, Error> {
        loop {
            let state = self.0.state.lock();
            state.phase.require_running()?;
            let choice = state.entries.choose(hints, self.0.options.access)?;
            if let Some(pool) = state.pools.get(&choice) {
                let slot = NonNull::from(&**pool);
                if hints.is_usual() {
                    // Release: whoever loads the pointer sees the pool whole.
                    self.0.usual.store(slot.as_ptr(), Release);
                }
                return Ok(slot);
            }
            let (source, registrars) = state.entries.parts(choice);
            drop(state);

            // The source needs the pool's address before the pool exists.
            let pool = Arc::<Slot>::new_uninit();
            // SAFETY: an `Arc` is never null.
            let slot =
                unsafe { NonNull::new_unchecked(Arc::as_ptr(&pool).cast::<Slot>().cast_mut()) };
            let index = self.0.index.clone();
            let builder = Pool::builder(Tracked { source, index, slot }).register(registrars);
            let built = self.0.options.apply(builder).access(choice.access).build()?;
            // SAFETY: no one else has the `Arc`, and the write initialises it.
            let pool = unsafe {
                slot.write(built);
                pool.assume_init()
            };
            // If another thread was first, ours goes, unused, after the lock.
            self.0.state.lock().pools.entry(choice).or_insert_with(|| pool.clone());
        }
    }
}

#[cold]
fn unknown_pointer() -> Error {
    Error::new(ErrorKind::UnknownPointer, "the pointer is not from this registry")
}

impl Default for Registry {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for Registry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Registry").field(&self.stats()).finish()
    }
}
