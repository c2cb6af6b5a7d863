//! A pool's settings.

use core::fmt;
use core::time::Duration;

use super::Pool;
use crate::heap::{GRANULE, MAX_LEN};
use crate::pool::bucket::LocalBins;
use crate::pool::config::Config;
use crate::pool::shared::{Backend, Shared};
use crate::registrar::Limits;
use crate::tables::TableBox;
use crate::{
    Access, Error, ErrorKind, Local, Lock, Mode, Registrar, SideTables, Source, SubAllocator,
};

const IDLE_TIMEOUT: Duration = Duration::from_secs(10);
/// A thread's cache by default, and where its records or its blocks should take little room.
const CACHE_SIZE: usize = 32 << 20;
const SMALL_CACHE_SIZE: usize = 4 << 20;
const BUILT_IN: [&str; 2] = ["bucket", "basic"];

/// The longest name of a sub-allocator.
const NAME_MAX: usize = 32;

/// A name chosen at run time, kept without an allocator, and cut one byte past the longest.
#[derive(Clone, Copy)]
struct Name([u8; NAME_MAX + 1], usize);

impl Name {
    fn new(name: &str) -> Self {
        let (mut bytes, len) = ([0; _], name.len().min(NAME_MAX + 1));
        bytes[..len].copy_from_slice(&name.as_bytes()[..len]);
        Self(bytes, len)
    }

    fn is(&self, other: &str) -> bool {
        self.1 <= NAME_MAX && self.0[..self.1].eq_ignore_ascii_case(other.as_bytes())
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0[..self.1].utf8_chunks().try_for_each(|chunk| f.write_str(chunk.valid()))
    }
}

/// Everything but the source and the registrar.
struct Options {
    access: Access,
    limit: usize,
    segment_size: Option<usize>,
    huge_size: Option<usize>,
    thread_cache_size: Option<usize>,
    idle_limit: Option<usize>,
    idle_timeout: Duration,
    tables: Option<SideTables>,
    chosen: Option<Name>,
    custom: Option<(&'static str, TableBox<dyn SubAllocator>)>,
    lock: Option<TableBox<dyn Lock>>,
    /// The first failure of a setter, which `build` reports.
    error: Option<Error>,
}

/// Builds a [`Pool`]. Start with [`Pool::builder`].
#[must_use]
pub struct PoolBuilder<S, R = ()> {
    source: S,
    registrar: R,
    options: Options,
}

impl Pool {
    /// Starts building a pool over `source`.
    pub fn builder<S: Source>(source: S) -> PoolBuilder<S> {
        PoolBuilder::new(source)
    }
}

impl<S: Source> PoolBuilder<S> {
    fn new(source: S) -> Self {
        let options = Options {
            access: Access::default(),
            limit: usize::MAX,
            segment_size: None,
            huge_size: None,
            thread_cache_size: None,
            idle_limit: None,
            idle_timeout: IDLE_TIMEOUT,
            tables: None,
            chosen: None,
            custom: None,
            lock: None,
            error: None,
        };
        Self { source, registrar: (), options }
    }

    /// Registers every segment with `registrar`. For several, pass a tuple or a run-time list.
    pub fn register<R: Registrar>(self, registrar: R) -> PoolBuilder<S, R> {
        PoolBuilder { source: self.source, registrar, options: self.options }
    }
}

impl<S: Source, R: Registrar> PoolBuilder<S, R> {
    /// The rights to register with. The default gives none to peers.
    pub fn access(mut self, access: Access) -> Self {
        self.options.access = access;
        self
    }

    /// The most bytes that the pool may hold, rounded up to 16. By default there is no limit.
    pub fn limit(mut self, bytes: usize) -> Self {
        self.options.limit = bytes;
        self
    }

    /// How much to ask the source for at a time. By default it is 2 MiB at first, or a 32nd of what
    /// the registrar can pin, and then grows with the pool. A pool that is refused asks for less.
    pub fn segment_size(mut self, bytes: usize) -> Self {
        self.options.segment_size = Some(bytes);
        self
    }

    /// From this size up, a block that fits in no free space gets a segment of its own, which is
    /// released when the block is freed. By default large blocks stay registered for reuse, except
    /// those of 16 MiB or more in a shared region, which other processes could not take back.
    pub fn huge_size(mut self, bytes: usize) -> Self {
        self.options.huge_size = Some(bytes);
        self
    }

    /// The most bytes of free blocks that one thread's cache may hold. The default is 32 MiB
    /// (down to 4 MiB over a small source, without `std`, with side tables of its own, or with an
    /// idle limit), or an eighth of the
    /// pool's or the registrar's limit if that is less. Zero turns the caches off.
    pub fn thread_cache_size(mut self, bytes: usize) -> Self {
        self.options.thread_cache_size = Some(bytes);
        self
    }

    /// Trims idle segments down to `bytes` once they pass that by more than one segment. It happens
    /// in [`Pool::poll`], and in allocations that miss the thread's cache. By default only the
    /// [`idle_timeout`](Self::idle_timeout) trims.
    pub fn idle_limit(mut self, bytes: usize) -> Self {
        self.options.idle_limit = Some(bytes);
        self
    }

    /// Releases a segment that has been idle for this long, down to the idle limit, or else to 16 MiB
    /// of idle ones. The default is ten seconds, and `Duration::MAX` keeps them all. It happens in
    /// [`Pool::poll`], and in allocations that miss the thread's cache. Without `std`, each of those
    /// allocations counts as a millisecond.
    pub fn idle_timeout(mut self, timeout: Duration) -> Self {
        self.options.idle_timeout = timeout;
        self
    }

    /// Where the pool keeps its records. Without the `alloc` feature this is required, and must
    /// come before [`custom_sub_allocator`](Self::custom_sub_allocator) and [`lock`](Self::lock).
    pub fn side_tables(mut self, tables: SideTables) -> Self {
        self.options.tables = Some(tables);
        self
    }

    /// Chooses the sub-allocator, in any letter case.
    ///
    /// - `bucket`, the default: size classes up to 1 MiB with per-thread caches, and `basic` above.
    /// - `basic`: coalescing blocks of any size, under the pool's lock. It wastes the least.
    /// - The name given to [`custom_sub_allocator`](Self::custom_sub_allocator).
    pub fn sub_allocator(mut self, name: &str) -> Self {
        self.options.chosen = Some(Name::new(name));
        self
    }

    /// Offers the caller's own sub-allocator under `name`, of at most 32 bytes. It is used unless
    /// [`sub_allocator`](Self::sub_allocator) names another.
    pub fn custom_sub_allocator(mut self, name: &'static str, custom: impl SubAllocator) -> Self {
        let custom = self.options.boxed(custom).map(|it| it.unsize::<dyn SubAllocator>(|it| it));
        self.options.custom = custom.map(|custom| (name, custom));
        self
    }

    /// The names that [`sub_allocator`](Self::sub_allocator) takes.
    pub fn sub_allocators(&self) -> impl Iterator<Item = &'static str> + use<S, R> {
        BUILT_IN.into_iter().chain(self.options.custom.as_ref().map(|custom| custom.0))
    }

    /// For the settings, which report those that the source cannot meet.
    #[doc(hidden)]
    pub fn source(&self) -> &S {
        &self.source
    }

    /// Replaces the lock that guards the pool's shared levels.
    pub fn lock(mut self, lock: impl Lock) -> Self {
        self.options.lock = self.options.boxed(lock).map(|it| it.unsize::<dyn Lock>(|it| it));
        self
    }

    /// Builds a pool for any number of threads. It holds no memory until the first allocation.
    pub fn build(self) -> Result<Pool<R::Key, S::Memory>, Error> {
        self.finish()
    }

    /// Builds a pool for the calling thread alone. It takes no lock, and has a cache of its own
    /// even without `std`.
    pub fn build_local(self) -> Result<Pool<R::Key, Local<S::Memory>>, Error> {
        self.finish()
    }

    fn finish<M: Mode>(self) -> Result<Pool<R::Key, M>, Error> {
        let Self { source, registrar, mut options } = self;
        options.error.take().map_or(Ok(()), Err)?;
        let tables = SideTables::or_default(options.tables)?;
        let limits = registrar.limits().for_memory(source.is_device());
        let config = options.config::<M>(limits, &source)?;
        let custom = options.custom.filter(|custom| custom.0 == config.sub_allocator);
        let (custom, backend) = (custom.map(|it| it.1), Backend::new(tables, source, registrar)?);
        let pool = Pool::new(Shared::create(config, tables, backend, custom, options.lock)?);
        if M::LOCAL && pool.shared.config.bin_budget > 0 {
            pool.shared.make_local_cache()?;
        }
        Ok(pool)
    }
}

impl Options {
    fn boxed<T>(&mut self, value: T) -> Option<TableBox<T>> {
        let boxed =
            SideTables::or_default(self.tables).and_then(|tables| TableBox::new(tables, value));
        boxed.map_err(|error| self.error.get_or_insert(error)).ok()
    }

    fn config<M: Mode>(&self, limits: Limits, source: &impl Source) -> Result<Config, Error> {
        if self.limit == 0 || self.segment_size == Some(0) || self.huge_size == Some(0) {
            return Err(Error::invalid(
                "the limit, the segment size and the huge size must not be zero",
            ));
        }
        let custom = self.custom.as_ref().map(|custom| custom.0);
        if custom.is_some_and(|name| {
            name.len() > NAME_MAX || BUILT_IN.iter().any(|it| Name::new(name).is(it))
        }) {
            return Err(Error::invalid(
                "a custom sub-allocator needs a name of its own, of at most 32 bytes",
            ));
        }
        let sub_allocator = match self.chosen {
            None => custom.unwrap_or(BUILT_IN[0]),
            Some(chosen) => {
                BUILT_IN.into_iter().chain(custom).find(|name| chosen.is(name)).ok_or_else(
                    || {
                        Error::new(ErrorKind::NotFound, "no such sub-allocator")
                            .with_detail(chosen)
                            .with_cure("choose bucket, basic, or the name of a custom one")
                    },
                )?
            }
        };
        let has_classes = sub_allocator == BUILT_IN[0];
        let limit = self.limit.checked_next_multiple_of(GRANULE).unwrap_or(usize::MAX);
        let allowance = limit.min(limits.max_bytes);
        let is_roomy = cfg!(feature = "std") && self.tables.is_none() && self.idle_limit.is_none();
        let usual = if is_roomy { source.most_bytes() / 64 } else { 0 };
        let usual = usual.clamp(SMALL_CACHE_SIZE, CACHE_SIZE);
        let thread_cache_size = self.thread_cache_size.unwrap_or(usual.min(allowance / 8));
        let may_strand = has_classes && !M::LOCAL && allowance < usize::MAX;
        let is_rationed =
            may_strand && self.thread_cache_size.is_none() && !crate::barrier::has_heavy();
        let is_custom = !BUILT_IN.contains(&sub_allocator);
        let is_free_to_choose = !is_custom && self.segment_size.is_none() && source.can_release();
        Ok(Config {
            access: self.access,
            limit,
            segment_size: self.segment_size,
            huge_size: self.huge_size,
            idle_limit: self.idle_limit,
            idle_timeout: self.idle_timeout,
            ceiling: allowance.min(source.most_bytes()),
            fill_ceiling: (allowance < usize::MAX && is_free_to_choose).then_some(allowance),
            share: source.sharing().map_or(usize::MAX, |it| it.share()),
            largest_block: limits.max_len.min(MAX_LEN),
            cache_ration: is_rationed.then_some(allowance / 8),
            is_custom,
            uses_global_tables: self.tables.is_none(),
            bin_budget: if has_classes { LocalBins::bin_budget(thread_cache_size) } else { 0 },
            has_classes,
            is_local: M::LOCAL,
            is_bare: M::LOCAL && sub_allocator == BUILT_IN[1],
            is_host: M::HOST,
            sub_allocator,
        })
    }
}

impl<S: Source, R: Registrar> fmt::Debug for PoolBuilder<S, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (source, registrar) = (self.source.name(), self.registrar.name());
        f.debug_struct("PoolBuilder")
            .field("source", &source)
            .field("registrar", &registrar)
            .finish_non_exhaustive()
    }
}
