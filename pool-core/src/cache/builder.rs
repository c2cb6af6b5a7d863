//! The options of a cache, and the promises that some of them need.

use core::fmt;

use super::engine::{Engine, FindAllocation, Home, OwnInbox, Way};
use super::inbox::Inbox;
use super::keyed::Keyed;
use super::ledger::{Front, Ledger};
use super::plan::{Options, Rules};
use super::store::Store;
use super::{Cache, Monitor, Notifier};
use crate::range_index::RangeIndex;
use crate::sync::Mutex;
use crate::sync::atomic::{AtomicBool, AtomicUsize};
use crate::tables::TableBox;
use crate::{Error, Registrar, Segment, SideTables};

/// What becomes of a registration when its last guard is dropped.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "serde", serde(rename_all = "kebab-case"))]
#[non_exhaustive]
pub enum Policy {
    /// It stays until it is invalidated or evicted.
    #[default]
    LeavePinned,
    /// It is deregistered. Guards that are held at the same time still share it.
    DeregisterOnRelease,
    /// It stays until it is invalidated, or until [`Cache::unpersist`]. It is never evicted.
    Persistent,
}

/// Builds a [`Cache`]. Of [`monitor`](Self::monitor), [`notified_by`](Self::notified_by) and
/// [`explicit`](Self::explicit), the last call counts.
#[must_use]
pub struct CacheBuilder<R, D = fn(*const u8) -> Result<Option<Segment>, Error>> {
    registrar: R,
    find_allocation: Option<D>,
    way: Way,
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
        };
        let (find_allocation, process_word, tables) = (None, None, None);
        CacheBuilder { registrar, find_allocation, way: Way::Never, options, process_word, tables }
    }
}

impl<R, D> CacheBuilder<R, D> {
    /// Keeps the memory that `monitor` can watch, and registers the rest for each use. If the
    /// monitor does not start, nothing is kept, and [`Cache::monitor_error`] says why.
    pub fn monitor(self, monitor: &'static dyn Monitor) -> Self {
        Self { way: Way::Monitor(monitor), ..self }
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
        Self { way: Way::Caller(None), ..self }
    }

    /// Like [`explicit`](Self::explicit), and also takes what is told to `notifier`.
    ///
    /// # Safety
    ///
    /// As `explicit`. With a [`NotifyingAllocator`](super::NotifyingAllocator), that is met for
    /// the blocks which it hands out, and is still owed for all other memory: stacks, mappings,
    /// and what C code allocates.
    pub unsafe fn notified_by(self, notifier: &'static Notifier) -> Self {
        Self { way: Way::Caller(Some(notifier)), ..self }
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
        let Self { registrar, way, options, process_word, tables, .. } = self;
        CacheBuilder { registrar, find_allocation: Some(find), way, options, process_word, tables }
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

    /// Sets the budget on registrations, up to [`MAX_REGIONS`](super::MAX_REGIONS). The default is
    /// the registrar's [`max_count`](crate::registrar::Limits::max_count).
    pub fn max_regions(mut self, count: usize) -> Self {
        self.options.max_regions = Some(count);
        self
    }

    /// Sets the largest registration that merging overlaps may make; 0 turns that off. The default
    /// is 1 MiB, or a quarter of the byte budget if that is less.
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
        let Self { registrar, find_allocation, way, mut options, mut process_word, tables } = self;
        let tables = SideTables::or_default(tables)?;
        let notifier = match way {
            Way::Monitor(monitor) => {
                options.page_size = monitor.page_size();
                process_word = monitor.process_word().or(process_word);
                Some(monitor.notifier())
            }
            Way::Caller(notifier) => notifier,
            Way::Never => None,
        };
        // SAFETY: the closure returns its argument.
        let registrar = unsafe { TableBox::new(tables, registrar)?.erase::<dyn Keyed>(|ptr| ptr) };
        let find_allocation =
            find_allocation.map(|find| TableBox::new(tables, find)).transpose()?;
        // SAFETY: as above.
        let find_allocation = find_allocation.map(|f| unsafe { f.erase::<FindAllocation>(|p| p) });
        let rules = Rules::new(&options, registrar.limits())?;
        let (tree, writer) = RangeIndex::new(tables);
        let ledger = Mutex::new(Ledger::new(rules, writer, Store::new(registrar.record(), tables)));
        let inbox = notifier.map_or_else(|| Inbox::create(tables), |n| n.subscribe(tables))?;
        let engine = Engine {
            home: Home::new(process_word),
            is_direct: find_allocation.is_none() && matches!(way, Way::Caller(_)),
            is_running: AtomicBool::new(true),
            is_monitored: AtomicBool::new(false),
            way,
            shortest_piece: AtomicUsize::new(rules.shortest_piece()),
            // SAFETY: the engine owns the inbox, or a notifier keeps it for good.
            front: unsafe { Front::new(tree, inbox) },
            generation: AtomicUsize::new(0),
            options,
            registrar,
            find_allocation,
            tables,
            ledger,
            _inbox: notifier.is_none().then(|| OwnInbox(inbox, tables)),
        };
        let engine = TableBox::new(tables, engine).inspect_err(|_| {
            if notifier.is_some() {
                // SAFETY: a notifier keeps its inboxes for good.
                unsafe { inbox.as_ref() }.detach();
            }
        })?;
        // SAFETY: the engine is in its final place, and the cache detaches it before dropping it.
        unsafe { engine.front.inbox().attach(&engine.front.tree) };
        engine.start_monitor();
        // SAFETY: the records were laid out for this registrar's keys.
        Ok(unsafe { Cache::new(engine) })
    }
}

impl<R, D> fmt::Debug for CacheBuilder<R, D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CacheBuilder").field("options", &self.options).finish_non_exhaustive()
    }
}
