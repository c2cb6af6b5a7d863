//! The options of a cache, and the promises that some of them need.
#![allow(unsafe_code)]

use core::fmt;

use super::guard::Typed;
use super::handle::Cache;
use crate::cache::ages::Clock;
use crate::cache::device::FindAllocation;
use crate::cache::entry::{Hazards, Keys};
use crate::cache::heap::GlobalHeap;
use crate::cache::monitor::{ForkGuard, InvalidationMode, Monitor, Watcher};
use crate::cache::notifier::{Notifier, Subscription};
use crate::cache::options::{Options, Policy};
use crate::cache::read_side::ReadSide;
use crate::cache::shared::{Backends, SharedCache};
use crate::range_index::RangeIndex;
use crate::tables::TableBox;
use crate::{Error, Registrar, Segment, SideTables};

/// Builds a [`Cache`]. Of [`monitor`](Self::monitor), [`notified_by`](Self::notified_by) and
/// [`explicit`](Self::explicit), the last call counts.
#[must_use]
pub struct CacheBuilder<R, D = fn(*const u8) -> Result<Option<Segment>, Error>> {
    registrar: R,
    find_allocation: Option<D>,
    mode: InvalidationMode,
    heap: Option<GlobalHeap>,
    options: Options,
    process_word: Option<&'static core::sync::atomic::AtomicUsize>,
    tables: Option<SideTables>,
}

impl<K> Cache<K> {
    /// Starts a cache over `registrar`. Until the builder is told how it learns that memory went
    /// away, the cache registers on each use. On Linux, start from `pinpool::cache::monitored`.
    pub fn builder<R: Registrar<Key = K>>(registrar: R) -> CacheBuilder<R> {
        let options = Options {
            policy: Policy::default(),
            max_bytes: None,
            max_regions: None,
            merge_limit: None,
            page_size: 4096,
            allows_remote: false,
            memory_stays: false,
        };
        let (find_allocation, process_word, tables) = (None, None, None);
        CacheBuilder {
            registrar,
            find_allocation,
            mode: InvalidationMode::Never,
            heap: None,
            options,
            process_word,
            tables,
        }
    }
}

impl<R, D> CacheBuilder<R, D> {
    /// Keeps the memory that `monitor` can watch, and registers the rest for each use. If the
    /// monitor does not start, nothing is kept, and [`Cache::monitor_error`] says why.
    pub fn monitor(self, monitor: &'static dyn Monitor) -> Self {
        Self { mode: InvalidationMode::Monitor(monitor), ..self }
    }

    /// Also keeps the memory of vectors, strings, boxes and `Arc`s, of whose frees the global
    /// allocator tells it. A hit on that makes no system call. It needs no monitor, and has no
    /// effect if the registrar cannot overlap. See [`Span`](crate::cache::Span) for the types.
    ///
    /// On Linux with `std`, the cache notices a fork by itself. Elsewhere it needs a monitor or a
    /// [`process_word`](Self::process_word), which on a system with no `fork` can be any word.
    pub fn heap(self, heap: GlobalHeap) -> Self {
        Self { heap: Some(heap), ..self }
    }

    /// Keeps any memory, and relies on calls of [`Cache::invalidate`].
    ///
    /// # Safety
    ///
    /// Before memory that was ever acquired is freed, unmapped, moved, mapped over or discarded,
    /// it is invalidated, and it is not acquired again in between. The
    /// [`page_size`](Self::page_size) is at most the machine's. Unless a
    /// [`process_word`](Self::process_word) is set, no forked child uses or drops the cache.
    pub unsafe fn explicit(self) -> Self {
        Self { mode: InvalidationMode::Caller(None), ..self }
    }

    /// [`explicit`](Self::explicit) for memory that outlives the cache. It keeps pins by address too.
    ///
    /// # Safety
    ///
    /// As `explicit`.
    #[doc(hidden)]
    pub unsafe fn for_lasting_memory(mut self) -> Self {
        self.options.memory_stays = true;
        Self { mode: InvalidationMode::Caller(None), ..self }
    }

    /// Like [`explicit`](Self::explicit), and also takes what is told to `notifier`.
    ///
    /// # Safety
    ///
    /// As `explicit`. With a [`NotifyingAllocator`](crate::cache::NotifyingAllocator), that is met for
    /// the blocks which it hands out, and is still owed for all other memory: stacks, mappings,
    /// and what C code allocates.
    pub unsafe fn notified_by(self, notifier: &'static Notifier) -> Self {
        Self { mode: InvalidationMode::Caller(Some(notifier)), ..self }
    }

    /// For models, whose ranges have no memory behind them to go away.
    #[cfg(all(test, loom))]
    pub(crate) fn without_memory(self, notifier: Option<&'static Notifier>) -> Self {
        Self { mode: InvalidationMode::Caller(notifier), ..self }
    }

    /// Allows remote rights. Such a registration covers exactly the range asked for, rounded to the
    /// registrar's alignment, and is never grown by merging.
    ///
    /// # Safety
    ///
    /// A remote key works until it is deregistered, which may be long after its guard and the
    /// borrow have ended. Peers use it only while the program expects them to.
    pub unsafe fn remote_access(mut self) -> Self {
        self.options.allows_remote = true;
        self
    }

    /// Teaches the cache about device memory. `find` returns the whole allocation that holds an
    /// address now, or `None` for host memory and for memory that has been freed. It is called on
    /// every acquire, and an entry is hit only if its allocation id is still the same.
    ///
    /// # Safety
    ///
    /// No two allocations at one address ever have the same id.
    pub unsafe fn device_memory<F>(self, find: F) -> CacheBuilder<R, F>
    where
        F: Fn(*const u8) -> Result<Option<Segment>, Error> + Send + Sync + 'static,
    {
        let Self { registrar, mode, heap, options, process_word, tables, .. } = self;
        CacheBuilder {
            registrar,
            find_allocation: Some(find),
            mode,
            heap,
            options,
            process_word,
            tables,
        }
    }

    /// Sets the policy. The default is to leave pinned.
    pub fn policy(mut self, policy: Policy) -> Self {
        self.options.policy = policy;
        self
    }

    /// Sets the budget on registered bytes. The default is the registrar's
    /// [`max_bytes`](crate::registrar::Limits::max_bytes), which follows the memlock limit.
    pub fn max_bytes(mut self, bytes: usize) -> Self {
        self.options.max_bytes = Some(bytes);
        self
    }

    /// Sets the budget on registrations, up to [`MAX_REGIONS`](crate::cache::MAX_REGIONS). The default is
    /// the registrar's [`max_count`](crate::registrar::Limits::max_count).
    pub fn max_regions(mut self, count: usize) -> Self {
        self.options.max_regions = Some(count);
        self
    }

    /// Sets the largest registration that merging overlaps may make; 0 turns that off. The default
    /// is 1 MiB, or a quarter of the byte budget if that is less. For windows that slide over an
    /// array it is four times the window, up to half the budget.
    pub fn merge_limit(mut self, bytes: usize) -> Self {
        self.options.merge_limit = Some(bytes);
        self
    }

    /// Sets the unit to which local registrations of host memory are padded: at most the size of a
    /// page, or 1 for no padding. The default is 4 KiB. A monitor's page size takes its place.
    pub fn page_size(mut self, bytes: usize) -> Self {
        self.options.page_size = bytes;
        self
    }

    /// Names a word that keeps its value in this process and has another in a forked child. There
    /// the cache then refuses every call, and its drop does nothing. A monitor brings its own.
    pub fn process_word(self, word: &'static core::sync::atomic::AtomicUsize) -> Self {
        Self { process_word: Some(word), ..self }
    }

    /// Sets where the cache's records live.
    pub fn side_tables(self, tables: SideTables) -> Self {
        Self { tables: Some(tables), ..self }
    }
}

impl<R, D> CacheBuilder<R, D>
where
    R: Registrar,
    D: Fn(*const u8) -> Result<Option<Segment>, Error> + Send + Sync + 'static,
{
    /// Makes the cache. This allocates about 16 KiB, and starts the monitor if there is one.
    pub fn build(self) -> Result<Cache<R::Key>, Error> {
        let Self { registrar, find_allocation, mode, heap, mut options, mut process_word, tables } =
            self;
        let tables = SideTables::or_default(tables)?;
        let notifier = match mode {
            InvalidationMode::Monitor(monitor) => {
                options.page_size = monitor.page_size();
                process_word = monitor.process_word().or(process_word);
                Some(monitor.notifier())
            }
            InvalidationMode::Caller(notifier) => notifier,
            InvalidationMode::Never => None,
        };
        if heap.is_some() && matches!(mode, InvalidationMode::Never) {
            process_word = Some(crate::cache::heap::process_word(process_word)?);
        }
        let keys = Keys::new(registrar, tables)?;
        let find_allocation =
            find_allocation.map(|find| TableBox::new(tables, find)).transpose()?;
        let find_allocation = find_allocation.map(|find| find.unsize::<FindAllocation>(|it| it));
        let backends = Backends { watcher: Watcher::new(mode), keys, find_allocation, tables };
        let ((index, writer), subscription) =
            (RangeIndex::new(tables), Subscription::new(notifier, tables)?);
        let heap = heap.map(|heap| Subscription::new(Some(heap.notifier()), tables)).transpose()?;
        let read = ReadSide {
            heap,
            subscription,
            index,
            clock: Clock::default(),
            hazards: Hazards::new(),
        };
        let shared =
            SharedCache::new((read, writer), backends, options, ForkGuard::new(process_word))?;
        let shared = TableBox::new(tables, shared)?;
        let ReadSide { heap, subscription, index, .. } = shared.read();
        // SAFETY: the index is in its final place, and these three are dropped in this order.
        unsafe {
            heap.iter().for_each(|heap| heap.attach(index, Some(subscription)));
            subscription.attach(index, None);
        }
        // SAFETY: its keys are those of `R`.
        let cache = Cache::new(unsafe { Typed::new(shared) });
        cache.shared.start_monitor();
        Ok(cache)
    }
}

impl<R, D> fmt::Debug for CacheBuilder<R, D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CacheBuilder").field("options", &self.options).finish_non_exhaustive()
    }
}
