//! A user's implementation of each of pinpool's traits, every call of which a fault can strike.

use std::alloc::{GlobalAlloc, Layout, System};
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use pinpool::registrar::{KeyList, Limits};
use pinpool::{Access, Error, ErrorKind, Fence, Lock, Registrar, Segment, SideTables};
use pinpool::{Source, SubAllocator};
use pinpool_core::testing::MockSource;
use pinpool_sweep::fault::{self, Site, callback};
use pinpool_sweep::ledger::{self, Use};

fn range(segment: &Segment) -> Range<usize> {
    ledger::range(segment.as_ptr(), segment.len())
}

/// A source, and the addresses of its segments.
pub struct Swept<S>(S, Mutex<BTreeSet<usize>>);

pub fn swept<S>(source: S) -> Swept<S> {
    Swept(source, Mutex::default())
}

/// Its segments are heap blocks, so AddressSanitizer sees a use after their release.
pub fn memory() -> Swept<MockSource> {
    swept(MockSource::new())
}

unsafe impl<S: Source> Source for Swept<S> {
    type Memory = S::Memory;

    fn name(&self) -> &'static str {
        callback("Source::name");
        "memory"
    }

    fn page_size(&self) -> usize {
        callback("page_size");
        self.0.page_size()
    }

    fn can_release(&self) -> bool {
        callback("can_release");
        true
    }

    fn acquire(&self, len: usize, align: usize) -> Result<Segment, Error> {
        let segment = fault::call(Site::Acquire, || self.0.acquire(len, align))?;
        self.1.lock().unwrap().insert(segment.addr());
        ledger::acquired(range(&segment));
        Ok(segment)
    }

    unsafe fn release(&self, segment: &Segment) -> Result<(), Error> {
        ledger::release(range(segment), || {
            self.1.lock().unwrap().remove(&segment.addr());
            unsafe { self.0.release(segment) }
        })
    }
}

impl<S> Drop for Swept<S> {
    fn drop(&mut self) {
        self.1.get_mut().unwrap().iter().copied().for_each(ledger::source_dropped);
        callback("Source::drop");
    }
}

/// Boxed, so that AddressSanitizer sees a key that is read after its drop, or dropped twice.
pub struct Key(Box<u64>);

impl Drop for Key {
    fn drop(&mut self) {
        assert_ne!(std::mem::take(&mut *self.0), 0, "a key is dropped twice");
        callback("Key::drop");
    }
}

/// Keys of any shape.
pub trait Keys: Send + Sync + 'static {
    fn ids(&self) -> Vec<u64>;
}

impl Keys for Key {
    fn ids(&self) -> Vec<u64> {
        vec![*self.0]
    }
}

impl<A: Keys, B: Keys> Keys for (A, B) {
    fn ids(&self) -> Vec<u64> {
        [self.0.ids(), self.1.ids()].concat()
    }
}

impl Keys for KeyList {
    fn ids(&self) -> Vec<u64> {
        let pairs = self.names().filter_map(|name| self.get::<(Key, Key)>(name).map(Keys::ids));
        let single = self.names().filter_map(|name| self.get::<Key>(name).map(Keys::ids));
        single.chain(pairs).flatten().collect()
    }
}

/// A registrar.
#[derive(Default)]
pub struct Nic {
    /// A cache calls a registrar again after its panic, and tells it so. No other part may.
    pub is_for_a_cache: bool,
}

pub fn nic() -> Nic {
    Nic::default()
}

impl Registrar for Nic {
    type Key = Key;

    fn name(&self) -> &'static str {
        callback("Registrar::name");
        "nic"
    }

    fn limits(&self) -> Limits {
        callback("limits");
        Limits::default()
    }

    fn pins_by_address(&self) -> bool {
        false
    }

    unsafe fn register(&self, segment: &Segment, _: Access) -> Result<Key, Error> {
        ledger::register(range(segment)).map(|id| Key(id.into()))
    }

    unsafe fn deregister(&self, segment: &Segment, key: &Key) -> Result<(), Error> {
        if self.is_for_a_cache {
            segment.check_retry()?;
        }
        ledger::deregister(range(segment), *key.0)
    }
}

impl Drop for Nic {
    fn drop(&mut self) {
        callback("Registrar::drop");
    }
}

/// A registrar that knows only the public methods of the one that it wraps, as one that logs would.
pub enum Wrapper<R> {
    Forwarding(R),
    /// Gives errors of its own, which do not say how far a deregistration came.
    Replacing(R),
}

impl<R> Wrapper<R> {
    fn around<T>(&self, call: impl FnOnce(&R) -> Result<T, Error>) -> Result<T, Error> {
        let (Self::Forwarding(inner) | Self::Replacing(inner)) = self;
        let outcome = call(inner);
        callback("wrapper");
        outcome.map_err(|error| {
            let own = Error::new(ErrorKind::Backend, "the wrapper's own error");
            match self {
                Self::Forwarding(_) => error,
                // A `register` that fails and leaves something behind has to say so.
                Self::Replacing(_) if error.registration_left() => own.with_registration_left(),
                Self::Replacing(_) => own,
            }
        })
    }
}

impl<R: Registrar> Registrar for Wrapper<R> {
    type Key = R::Key;

    fn name(&self) -> &'static str {
        "wrapper"
    }

    unsafe fn register(&self, segment: &Segment, access: Access) -> Result<R::Key, Error> {
        self.around(|inner| unsafe { inner.register(segment, access) })
    }

    unsafe fn deregister(&self, segment: &Segment, key: &R::Key) -> Result<(), Error> {
        let outcome = self.around(|inner| unsafe { inner.deregister(segment, key) });
        if outcome.is_err() && matches!(self, Self::Replacing(_)) {
            ledger::hide_progress();
        }
        outcome
    }
}

/// A transfer that uses a block until it is asked for the second time.
pub struct Transfer {
    block: Option<Use>,
    was_asked: bool,
    is_attached: Arc<AtomicBool>,
}

impl Transfer {
    /// Gives a pool the fence, through `attach`.
    pub fn start(block: &Use, attach: impl FnOnce(Self) -> Result<(), Error>) -> Result<(), Error> {
        let is_attached = Arc::<AtomicBool>::default();
        attach(Self {
            block: Some(block.clone()),
            was_asked: false,
            is_attached: is_attached.clone(),
        })
        .map(|()| is_attached.store(true, SeqCst))
    }
}

impl Fence for Transfer {
    fn is_complete(&mut self) -> bool {
        assert!(self.block.is_some(), "a fence is asked after it has completed");
        let ask = || Ok(std::mem::replace(&mut self.was_asked, true));
        let is_over = fault::call(Site::Fallible("fence"), ask).unwrap_or(false);
        self.block.take_if(|_| is_over).is_some()
    }

    fn wait(&mut self) {
        callback("Fence::wait");
        self.was_asked = true;
    }
}

impl Drop for Transfer {
    fn drop(&mut self) {
        // A pool that drops a fence before it has completed must not reuse the block.
        let block = self.block.take();
        if self.is_attached.load(SeqCst) {
            std::mem::forget(block);
        } else {
            drop(block);
        }
        callback("Fence::drop");
    }
}

struct Tables;

pub const TABLES: SideTables = SideTables::new(&Tables);

unsafe impl GlobalAlloc for Tables {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let alloc = || {
            ledger::count_table_blocks(1);
            Ok(unsafe { System.alloc(layout) })
        };
        fault::call(Site::TableAlloc, alloc).unwrap_or_default()
    }

    unsafe fn dealloc(&self, ptr: *mut u8, layout: Layout) {
        ledger::count_table_blocks(-1);
        fault::call(Site::TableFree, || Ok(())).unwrap();
        unsafe { System.dealloc(ptr, layout) }
    }
}

fn under_lock(name: &'static str, can_fail: bool) -> Result<(), Error> {
    fault::call(Site::UnderLock(name, can_fail), || Ok(()))
}

/// A sub-allocator that takes the first gap. Both maps go from a start to an end.
#[derive(Default)]
pub struct FirstFit {
    segments: BTreeMap<usize, usize>,
    blocks: BTreeMap<usize, usize>,
}

unsafe impl SubAllocator for FirstFit {
    fn add_segment(&mut self, start: usize, len: usize) -> Result<(), Error> {
        under_lock("add_segment", true)?;
        assert!(self.segments.insert(start, start + len).is_none(), "a segment is added twice");
        Ok(())
    }

    fn remove_segment(&mut self, start: usize, len: usize) {
        assert!(self.segments.remove(&start).is_some(), "a segment is removed twice");
        assert_eq!(self.blocks.range(start..start + len).count(), 0, "a segment has blocks");
        under_lock("remove_segment", false).unwrap();
    }

    fn alloc(&mut self, len: usize, align: usize) -> Option<(usize, u64)> {
        under_lock("SubAllocator::alloc", true).ok()?;
        let addr = self.segments.iter().find_map(|(&start, &end)| {
            let starts = [start].into_iter().chain(self.blocks.range(start..end).map(|it| *it.1));
            let is_free = |&at: &usize| {
                at + len <= end && self.blocks.range(..at + len).all(|block| *block.1 <= at)
            };
            starts.map(|at| at.next_multiple_of(align)).find(is_free)
        })?;
        self.blocks.insert(addr, addr + len);
        Some((addr, 0))
    }

    fn free(&mut self, addr: usize, len: usize, _: u64) {
        assert_eq!(self.blocks.remove(&addr), Some(addr + len), "a block is freed twice");
        under_lock("SubAllocator::free", false).unwrap();
    }

    fn resize(&mut self, _: usize, _: usize, _: u64, _: usize) -> bool {
        under_lock("resize", false).is_err()
    }
}

/// A lock for scenarios with one thread, in which waiting would be a deadlock. No fault strikes
/// it: it cannot fail, may not call back, and aborts the process if it panics.
#[derive(Default)]
pub struct Flag(AtomicBool);

unsafe impl Lock for Flag {
    fn lock(&self) {
        assert!(!self.0.swap(true, SeqCst), "the lock is taken twice");
    }

    unsafe fn unlock(&self) {
        assert!(self.0.swap(false, SeqCst), "the lock is not held");
    }
}
