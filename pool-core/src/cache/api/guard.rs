//! Guards: what keeps a registration in place while a device uses it.
#![allow(unsafe_code)]

use core::fmt;
use core::marker::PhantomData;
use core::mem::ManuallyDrop;
use core::ops::Deref;

use crate::cache::entry::EntryRef;
use crate::cache::read_side::Hold;
use crate::cache::request::Request;
use crate::cache::shared::SharedCache;
use crate::cache::span::Span;
use crate::tables::{TableBox, TableVec};
use crate::{Access, Error, Registered, Segment, SegmentRef};

/// A cache whose keys are `K`, which alone makes guards.
pub(super) struct Typed<K>(TableBox<SharedCache>, PhantomData<fn(K) -> K>);

impl<K> Typed<K> {
    /// # Safety
    ///
    /// The cache's registrar has keys of type `K`.
    pub(super) unsafe fn new(shared: TableBox<SharedCache>) -> Self {
        Self(shared, PhantomData)
    }

    /// The guard of a quick hit, or else the one of this cache and range that `slow` makes.
    #[inline(always)]
    pub(super) fn quick_hit_or<'a>(
        &'a self,
        (span, access): (Span<'_>, Access),
        slow: impl FnOnce() -> Result<Guard<'a, K>, Error>,
    ) -> Result<Guard<'a, K>, Error> {
        let shared: &SharedCache = self;
        let held = match shared.quick_hit(span, access) {
            Some(hold) => Held::Entry(hold),
            None => {
                core::hint::cold_path();
                // Taken apart, so that the guard of a quick hit can stay in registers.
                slow()?.into_held()
            }
        };
        Ok(Guard { shared, held, ptr: span.ptr, len: span.len })
    }

    /// The guard of a [`batch_hit`](SharedCache::batch_hit).
    #[inline(always)]
    pub(super) fn batch_guard(
        &self,
        span: Span<'_>,
        access: Access,
        is_caught_up: &mut bool,
    ) -> Option<Guard<'_, K>> {
        let held = Held::Entry(self.batch_hit(span, access, is_caught_up)?);
        Some(Guard { shared: self, held, ptr: span.ptr, len: span.len })
    }

    /// A guard of as much of the range as one registration covers, and whether that is new.
    #[inline]
    pub(super) fn acquire_guard(
        &self,
        ptr: *mut u8,
        request: &Request,
    ) -> Result<(Guard<'_, K>, bool), Error> {
        let (hold, is_new) = self.acquire(request)?;
        let len = request.len.min(hold.entry().end() - request.addr);
        Ok((Guard { shared: self, held: Held::Entry(hold), ptr, len }, is_new))
    }

    #[inline]
    pub(super) fn lookup_guard(&self, ptr: *mut u8, request: &Request) -> Option<Guard<'_, K>> {
        Some(Guard {
            shared: self,
            held: Held::Entry(self.lookup(request)?),
            ptr,
            len: request.len,
        })
    }

    pub(super) fn pool_guard<'a>(
        &'a self,
        segment: SegmentRef<'a, K>,
        ptr: *mut u8,
        len: usize,
    ) -> Guard<'a, K> {
        self.read().hazards.add_pool_guard();
        Guard { shared: self, held: Held::Pool(ManuallyDrop::new(segment)), ptr, len }
    }
}

impl<K> Deref for Typed<K> {
    type Target = SharedCache;

    #[inline(always)]
    fn deref(&self) -> &SharedCache {
        &self.0
    }
}

/// The keys of a range, all of which one registration covers. It is neither evicted nor
/// deregistered while the guard lives, so keep the guard until the device has finished.
///
/// Dropping it is one atomic operation. The last guard of a registration that is invalidated,
/// replaced or not to be kept deregisters it, which calls the registrar.
///
/// A key cannot outlive its guard:
///
/// ```compile_fail,E0505
/// # use pinpool_core::{Access, cache::Cache, testing::MockRegistrar};
/// # let cache = Cache::builder(MockRegistrar::new("nic")).build().unwrap();
/// let memory = vec![0_u8; 4096];
/// let guard = cache.acquire(&memory, Access::default()).unwrap();
/// let key = guard.keys();
/// drop(guard);
/// println!("{key:?}");
/// ```
///
/// Nor can a guard outlive the memory:
///
/// ```compile_fail,E0505
/// # use pinpool_core::{Access, cache::Cache, testing::MockRegistrar};
/// # let cache = Cache::builder(MockRegistrar::new("nic")).build().unwrap();
/// let memory = vec![0_u8; 4096];
/// let guard = cache.acquire(&memory, Access::default()).unwrap();
/// drop(memory);
/// println!("{:?}", guard.keys());
/// ```
#[must_use = "the registration may be evicted as soon as the guard is dropped"]
pub struct Guard<'a, K> {
    shared: &'a SharedCache,
    held: Held<'a, K>,
    ptr: *mut u8,
    len: usize,
}

enum Held<'a, K> {
    /// An entry whose key is a `K`.
    Entry(Hold<'a>),
    /// Counted as a pool guard, and dropped by the guard.
    Pool(ManuallyDrop<SegmentRef<'a, K>>),
}

// SAFETY: it gives out `&K`, never dereferences its pointer, and any thread may end a hold.
unsafe impl<K: Send + Sync> Send for Guard<'_, K> {}
// SAFETY: `&Guard` gives out only `&K` and copies of constant values.
unsafe impl<K: Send + Sync> Sync for Guard<'_, K> {}

impl<'a, K> Guard<'a, K> {
    /// Gives the hold to the caller.
    #[inline(always)]
    fn into_held(self) -> Held<'a, K> {
        // SAFETY: the guard is not dropped, so the copy is the hold's only owner.
        unsafe { core::ptr::read(&ManuallyDrop::new(self).held) }
    }

    pub(super) fn entry(&self) -> Option<EntryRef> {
        match self.held {
            Held::Entry(hold) => Some(hold.entry()),
            Held::Pool(_) => None,
        }
    }

    /// Drops the guard, and undoes the registration unless another guard holds it.
    pub(super) fn take_back(self) {
        if let Held::Entry(hold) = self.held {
            ManuallyDrop::new(self).shared.take_back(hold);
        }
    }

    /// The keys. This is a load.
    #[inline(always)]
    pub fn keys(&self) -> &K {
        match &self.held {
            // SAFETY: `Typed` made the hold on an entry whose key is a `K`, and a held one keeps it.
            Held::Entry(hold) => unsafe { hold.entry().key_ptr(align_of::<K>()).cast().as_ref() },
            Held::Pool(segment) => segment.keys(),
        }
    }

    /// The first byte of the range that was asked for, or of this piece of it.
    #[inline]
    pub fn as_ptr(&self) -> *const u8 {
        self.ptr
    }

    /// The same, for writing, which is allowed if the range came from a `&mut` reference.
    #[inline]
    pub fn as_mut_ptr(&self) -> *mut u8 {
        self.ptr
    }

    /// The length of the range or piece.
    #[inline]
    #[allow(clippy::len_without_is_empty, reason = "an empty range is never acquired")]
    pub fn len(&self) -> usize {
        self.len
    }

    /// The whole registration, which may be larger.
    pub fn segment(&self) -> Segment {
        match &self.held {
            Held::Entry(hold) => hold.entry().segment(),
            Held::Pool(segment) => segment.segment(),
        }
    }

    /// The generation of the keys, which goes up with each checkpoint.
    pub fn generation(&self) -> u64 {
        match &self.held {
            Held::Entry(_) => self.shared.generation(),
            Held::Pool(segment) => segment.generation(),
        }
    }

    /// Drops the guard, and reports a deregistration that failed. That range stays pinned and
    /// counted until [`Cache::flush`](crate::cache::Cache::flush) succeeds.
    pub fn release(self) -> Result<(), Error> {
        let Held::Entry(hold) = self.held else { return Ok(()) };
        ManuallyDrop::new(self).shared.release(hold)
    }
}

impl<K> Drop for Guard<'_, K> {
    #[inline(always)]
    fn drop(&mut self) {
        match &mut self.held {
            Held::Entry(hold) => self.shared.release_quietly(*hold),
            Held::Pool(segment) => {
                // SAFETY: the guard is being dropped, so the field is not used again.
                drop_pool_guard(self.shared, unsafe { ManuallyDrop::take(segment) })
            }
        }
    }
}

#[inline(never)]
fn drop_pool_guard<K>(shared: &SharedCache, segment: SegmentRef<'_, K>) {
    drop(segment);
    shared.read().hazards.remove_pool_guard();
}

impl<K> Registered<K> for Guard<'_, K> {
    #[inline]
    fn as_ptr(&self) -> *const u8 {
        self.ptr
    }

    #[inline]
    fn len(&self) -> usize {
        self.len
    }

    #[inline]
    fn keys(&self) -> &K {
        self.keys()
    }
}

impl<K> fmt::Debug for Guard<'_, K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Guard")
            .field("ptr", &self.ptr)
            .field("len", &self.len)
            .finish_non_exhaustive()
    }
}

/// The guards of several ranges or pieces, in the order asked for. It dereferences to a slice.
#[must_use = "the registrations may be evicted as soon as the guards are dropped"]
pub struct Guards<'a, K>(pub(super) TableVec<Guard<'a, K>>);

impl<K> Guards<'_, K> {
    /// Releases every guard, and reports the first failure, as [`Guard::release`] does.
    pub fn release(mut self) -> Result<(), Error> {
        core::iter::from_fn(|| self.0.pop()).map(Guard::release).fold(Ok(()), Result::and)
    }
}

impl<'a, K> Deref for Guards<'a, K> {
    type Target = [Guard<'a, K>];

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl<'g, 'a, K> IntoIterator for &'g Guards<'a, K> {
    type Item = &'g Guard<'a, K>;
    type IntoIter = core::slice::Iter<'g, Guard<'a, K>>;

    fn into_iter(self) -> Self::IntoIter {
        self.iter()
    }
}

impl<K> fmt::Debug for Guards<'_, K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self).finish()
    }
}
