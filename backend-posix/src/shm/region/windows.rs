//! Keys for any bytes of a region, from registrations that are made on demand and cached.
#![allow(unsafe_code)]

use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use pinpool_core::cache::{Cache, CacheStats, Guard, Guards, Span};
use pinpool_core::lifecycle::{Event, Layer, Lifecycle};
use pinpool_core::shm::protocol::{Platform, error, invalid};
use pinpool_core::{Access, Error, ErrorKind, Registrar};

use super::area::Area;
use super::attachment::Attachment;
use super::handle::Region;
use crate::{monitor, os};

/// Larger windows would keep their first user waiting for many milliseconds.
const USUAL_WINDOW: usize = 16 << 20;

/// A region as this process's devices see it, whoever wrote the bytes.
///
/// It gives the keys of a loan, an area, an object or any part of one. The region is cut into
/// windows of one size. Each is registered when it is first needed, and stays so until its room is
/// wanted, so the region may be far larger than what can be pinned. Any number of threads may share it.
///
/// ```
/// use pinpool_core::cache::Span;
/// use pinpool_posix::shm::Region;
///
/// # let nic = pinpool_core::testing::MockRegistrar::new("nic");
/// let region = Region::builder(16 << 20).build()?;
/// let windows = region.windows(nic).build()?;
///
/// let area = region.area("weights", 100_000)?;
/// let all = windows.acquire(&area)?;
/// assert!(all.keys().covers(area.as_ptr(), area.len()));
/// let tail = windows.acquire(Span::from(&area).slice(99_000..).unwrap())?;
/// assert_eq!((tail.len(), windows.stats().regions), (1000, 1));
/// # Ok::<(), pinpool_core::Error>(())
/// ```
///
/// It keeps the region mapped. Dropping it deregisters everything.
pub struct Windows<K> {
    /// Dropped before the mapping can be.
    cache: Cache<K>,
    window_size: usize,
    /// With more guards than this, windows that are held could take over half of the budget.
    most_guards: Option<usize>,
    /// How many more misses take the last count of guards to be too high.
    crowded_misses: AtomicUsize,
    access: Access,
    attachment: Arc<Attachment>,
}

/// The settings of new [`Windows`].
#[must_use]
pub struct WindowsBuilder<R> {
    registrar: R,
    window_size: Option<usize>,
    max_bytes: Option<usize>,
    access: Access,
    attachment: Arc<Attachment>,
}

impl<M> Region<M> {
    /// Starts to register the region with `registrar`. For several devices, pass a tuple or a list.
    ///
    /// The keys are for what comes from this `Region` and its clones. A [reopened](Self::reopen) one
    /// lies at another address.
    pub fn windows<R: Registrar>(&self, registrar: R) -> WindowsBuilder<R> {
        let (access, attachment) = (Access::default(), self.attachment().clone());
        WindowsBuilder { registrar, window_size: None, max_bytes: None, access, attachment }
    }
}

impl<R: Registrar> WindowsBuilder<R> {
    /// The size of a window: a power of two, of a page or more. The default is 16 MiB, or more if the
    /// registrar has too few keys for the region, and at most a 64th of the budget.
    pub fn window_size(self, bytes: usize) -> Self {
        Self { window_size: Some(bytes), ..self }
    }

    /// The budget on registered bytes. The default is the registrar's, which follows `ulimit -l`.
    pub fn max_bytes(self, bytes: usize) -> Self {
        Self { max_bytes: Some(bytes), ..self }
    }

    /// The rights to register with. The default gives none to remote peers. A remote key opens its
    /// whole window for as long as that stays registered, with whatever lies there: other processes'
    /// buffers, rings, or the table of objects. So its holder must be trusted as a peer is.
    pub fn access(self, access: Access) -> Self {
        Self { access, ..self }
    }

    /// Makes them. Nothing is registered yet.
    pub fn build(self) -> Result<Windows<R::Key>, Error> {
        let Self { registrar, window_size, max_bytes, access, attachment } = self;
        let (limits, size) = (registrar.limits(), attachment.view().bytes().len());
        let budget = max_bytes.unwrap_or(limits.max_bytes);
        let window_size = window_size.unwrap_or_else(|| {
            let wanted = USUAL_WINDOW.max((size / limits.max_count.max(1)).saturating_mul(4));
            let fitting = wanted.min(budget / 64).min(limits.max_len);
            1 << fitting.max(attachment.mapping().page_size()).ilog2()
        });
        if !window_size.is_power_of_two() || window_size < os::page_size() {
            return Err(invalid("the window size is not a power of two, of a page or more")
                .with_request(window_size));
        }
        let mut builder = Cache::builder(registrar).merge_limit(0).page_size(os::page_size());
        if let Some(bytes) = max_bytes {
            builder = builder.max_bytes(bytes);
        }
        // SAFETY: only the region's mapping is acquired, which outlives the cache and is not acquired
        // once it has been detached. The word keeps forked children out. A remote peer can do no more
        // to the bytes than the region's own processes, which are distrusted or vouched for alike.
        let builder = unsafe { builder.for_lasting_memory().remote_access() };
        let cache = builder.process_word(monitor::process_word()).build()?;
        let most_guards = (budget / 2 < size).then_some(budget / 2 / window_size);
        Ok(Windows {
            cache,
            window_size,
            most_guards,
            crowded_misses: 0.into(),
            access,
            attachment,
        })
    }
}

impl<K> Windows<K> {
    /// One registration that covers `memory`, which stays in place while the guard lives.
    ///
    /// In a registered window this takes no lock and makes no system call. Otherwise it registers
    /// the windows that the range touches, as one, and may evict idle ones first. Where there is no
    /// room for whole windows, it registers the range alone.
    ///
    /// Memory outside the region is [`UnknownPointer`](ErrorKind::UnknownPointer), and the other errors
    /// are those of [`Cache::acquire`]. For a range above the budget, acquire a
    /// [slice](Span::slice) at a time.
    #[inline]
    pub fn acquire<'a>(&'a self, memory: impl Into<Span<'a>>) -> Result<Guard<'a, K>, Error> {
        let span = memory.into();
        let offsets = self.offsets(span)?;
        if let Some(guard) = self.cache.lookup(span, self.access) {
            return Ok(guard);
        }
        let _held_meanwhile = self.register_around(offsets);
        self.cache.acquire(span, self.access)
    }

    /// Like [`acquire`](Self::acquire), but with a guard for each window that the range touches, in
    /// order. That registers no byte twice, and suits a registrar whose registrations cannot overlap
    /// or be that long. It allocates the list.
    pub fn acquire_pieces<'a>(
        &'a self,
        memory: impl Into<Span<'a>>,
    ) -> Result<Guards<'a, K>, Error> {
        let (span, size) = (memory.into(), self.window_size);
        let Range { start, end } = self.offsets(span)?;
        let windows = (start / size * size..end).step_by(size);
        let pieces = windows.map(|at| at.max(start)..at.saturating_add(size).min(end));
        let part = |piece: Range<usize>| span.slice(piece.start - start..piece.end - start);
        let _held_meanwhile: Vec<_> = (pieces.clone())
            .map_while(|piece| {
                let hit = self.cache.lookup(part(piece.clone())?, self.access);
                hit.or_else(|| self.register_around(piece))
            })
            .collect();
        self.cache.acquire_batch(pieces.filter_map(part), self.access)
    }

    /// The size of a window. Their edges are at its multiples, counted from [`Region::base`].
    pub fn window_size(&self) -> usize {
        self.window_size
    }

    /// Deregisters every window that no guard holds.
    pub fn trim(&self) -> Result<(), Error> {
        self.cache.trim()
    }

    /// The counters of the cache that keeps the windows. It takes the lock.
    pub fn stats(&self) -> CacheStats {
        self.cache.stats()
    }

    /// Where in the region a range of its heap lies.
    #[inline]
    fn offsets(&self, span: Span<'_>) -> Result<Range<usize>, Error> {
        let (view, (address, len)) = (self.attachment.view(), span.extent());
        let inside = view.heap().get(address.wrapping_sub(view.heap().addr()) as u64, len as u64);
        if len == 0 || inside.is_none() || self.attachment.mapping().is_detached() {
            return Err(self.refusal(len));
        }
        let start = address - view.bytes().addr();
        Ok(start..start + len)
    }

    #[cold]
    fn refusal(&self, len: usize) -> Error {
        if self.attachment.mapping().is_detached() {
            error(ErrorKind::WrongState, "the region has been given up").with_cure("join a new one")
        } else if len == 0 {
            invalid("an empty range has no keys")
        } else {
            error(ErrorKind::UnknownPointer, "the memory is not in this mapping of the region")
                .with_cure("make the windows from a clone of the `Region` that it came from")
        }
    }

    /// Whether so many guards are held that what is left of the budget should go to exact ranges.
    fn is_crowded(&self) -> bool {
        let Some(most) = self.most_guards else { return false };
        if self.crowded_misses.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)).is_ok() {
            return true;
        }
        // Counting visits every registration, so a high count serves for a share of as many misses.
        let held = self.cache.guards_held();
        self.crowded_misses.store(if held >= most { held / 16 } else { 0 }, Relaxed);
        held >= most
    }

    /// Holds the windows around a range, if there is room. The range alone is tried next, which says
    /// what else may be wrong.
    #[cold]
    fn register_around(&self, offsets: Range<usize>) -> Option<Guard<'_, K>> {
        if self.is_crowded() {
            return None;
        }
        let (view, size) = (self.attachment.view(), self.window_size);
        let region = view.bytes();
        // No remote key opens what lies before the heap: the header, the seats and the owners.
        let lowest = if self.access.is_remote() { view.heap().addr() - region.addr() } else { 0 };
        let start = (offsets.start / size * size).max(lowest);
        let end = offsets.end.checked_next_multiple_of(size)?.min(region.len());
        let windows = region.part(start, end - start);
        // SAFETY: `self` keeps the range mapped.
        let span = unsafe { Span::from_raw(windows.as_ptr().as_ptr(), windows.len()) };
        self.cache.acquire(span, self.access).ok()
    }
}

/// As for a [`Cache`]. After a restart its region has been given up, so make new windows.
impl<K> Lifecycle for Windows<K> {
    fn layer(&self) -> Layer {
        self.cache.layer()
    }

    fn check(&self, event: Event) -> Result<(), Error> {
        self.cache.check(event)
    }

    unsafe fn apply(&mut self, event: Event, files: &mut dyn FnMut(&[u8])) -> Result<(), Error> {
        // SAFETY: the caller keeps other threads and the devices out of these windows, and so out of
        // their cache.
        unsafe { self.cache.apply(event, files) }
    }
}

impl<K> fmt::Debug for Windows<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (f.debug_struct("Windows").field("window_size", &self.window_size))
            .field("cache", &self.cache)
            .finish_non_exhaustive()
    }
}

impl<R: Registrar> fmt::Debug for WindowsBuilder<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (f.debug_struct("WindowsBuilder").field("registrar", &self.registrar.name()))
            .field("window_size", &self.window_size)
            .finish_non_exhaustive()
    }
}

impl<'a> From<&'a Area> for Span<'a> {
    #[inline]
    fn from(area: &'a Area) -> Self {
        // SAFETY: the borrowed area keeps its bytes mapped.
        unsafe { Span::from_raw(area.as_ptr(), area.len()) }
    }
}

impl<'a> From<&'a mut Area> for Span<'a> {
    #[inline]
    fn from(area: &'a mut Area) -> Self {
        Self::from(&*area)
    }
}
