//! The registration cache, with each way to learn that memory went away.

use std::cell::Cell;
use std::ptr::NonNull;
use std::rc::Rc;
use std::sync::LazyLock;
use std::sync::atomic::AtomicUsize;

use pinpool::cache::{self, Cache, Guard, Monitor, Notifier, Policy};
use pinpool::posix::monitor::Userfaultfd;
use pinpool::registrar::RegistrarList;
use pinpool::{Access, Error, ErrorKind, MemoryKind, Registrar, Segment};
use pinpool_sweep::fault::{self, Reentry, Site, callback, inside, step};
use pinpool_sweep::ledger::{self, Use};

use crate::backends::Wrapper::{Forwarding, Replacing};
use crate::backends::{Keys, Nic, TABLES};
use crate::support::{KIB, Shelf, checkpoint, discard, sweeps};

const ACCESS: Access = Access::LOCAL_WRITE;

static MEMORY: LazyLock<Vec<u8>> = LazyLock::new(|| vec![1; 2048 * KIB]);

/// 64 KiB, from `start` KiB on.
fn part(start: usize) -> &'static [u8] {
    &MEMORY[start * KIB..][..64 * KIB]
}

fn nic() -> Nic {
    Nic { is_for_a_cache: true }
}

/// A guard that a device is using, which keeps its cache alive.
struct Held<K: 'static> {
    used: Use,
    guard: Guard<'static, K>,
    cache: Rc<Cache<K>>,
}

impl<K: Keys> Held<K> {
    #[track_caller]
    fn new(cache: &Rc<Cache<K>>, memory: &'static [u8]) -> Result<Self, Error> {
        let guard = unsafe { &*Rc::as_ptr(cache) }.acquire(memory, ACCESS)?;
        let used = Use::shared(ledger::range(guard.as_ptr(), guard.len()), guard.keys().ids());
        Ok(Self { used, guard, cache: cache.clone() })
    }
}

fn scenario<K: Keys>(build: impl Fn() -> Result<Cache<K>, Error>) -> Option<()> {
    let (cache, guards) = (Rc::new(step(build)?), Shelf::new());
    let (weak, kept) = (Rc::downgrade(&cache), guards.clone());
    let is_at_a_checkpoint = Rc::new(Cell::new(false));
    let is_quiet = is_at_a_checkpoint.clone();
    fault::on_call_back(move |reentry| {
        let Some(cache) = weak.upgrade() else { return };
        if reentry == Reentry::GiveBack {
            kept.clear();
            cache.invalidate(MEMORY.as_ptr(), MEMORY.len());
            inside(cache.trim());
            return;
        }
        for start in [0, 32, 256, 1024] {
            let held = Held::new(&cache, part(start));
            if !held.as_ref().is_err_and(|error| error.kind() == ErrorKind::Exhausted) {
                // A guard that is kept would rightly make the checkpoint fail.
                kept.put(inside(held).filter(|_| start == 32 && !is_quiet.get()));
            }
        }
        drop(cache.lookup(part(0), ACCESS));
        cache.stats();
    });

    // Two that merge under a guard, and then enough to evict.
    guards.put(step(|| Held::new(&cache, part(0))));
    for start in [32, 256, 384, 512, 640, 768] {
        discard(step(|| Held::new(&cache, part(start))));
    }
    if let Some(Held { used, guard, cache }) = step(|| Held::new(&cache, part(768))) {
        cache.invalidate(part(768).as_ptr(), 1);
        drop(used);
        fault::attempt(|| guard.release());
    }
    let ranges = || [part(896), part(1152)].into_iter().inspect(|_| callback("iterator"));
    discard(step(|| cache.acquire_batch(ranges(), ACCESS)));
    step(|| match cache.persist(part(1280), ACCESS) {
        Err(error) if error.kind() == ErrorKind::Unsupported => Ok(()),
        outcome => outcome,
    });
    step(|| cache.flush());

    is_at_a_checkpoint.set(true);
    guards.clear();
    checkpoint(&mut &*cache);
    discard(step(|| Held::new(&cache, part(0))));
    step(|| cache.trim());
    let stats = fault::paused(|| {
        _ = (cache.unpersist(MEMORY.as_ptr(), MEMORY.len()), cache.trim());
        cache.stats()
    });
    ledger::audit_cache(stats.pinned_bytes, stats.withheld_bytes);

    fault::ending();
    for start in [0, 256] {
        discard(step(|| Held::new(&cache, part(start))));
    }
    None
}

fn explicit<R: Registrar>(registrar: R) -> cache::CacheBuilder<R> {
    unsafe { cache::explicit(registrar) }.max_regions(6)
}

fn list() -> RegistrarList {
    let list = RegistrarList::new();
    _ = (list.push("first", nic()), list.push("second", nic()));
    list
}

/// Takes each 256 KiB of the first half of the memory for an allocation of a device.
fn device_allocation(ptr: *const u8) -> Result<Option<Segment>, Error> {
    let number = (ptr.addr() - MEMORY.as_ptr().addr()) / (256 * KIB);
    let whole = Segment::new(NonNull::from(&MEMORY[number * 256 * KIB]), 256 * KIB);
    let whole = whole.with_kind(MemoryKind::Device).with_allocation_id(number as u64 + 1);
    fault::call(Site::Fallible("device_memory"), || Ok((number < 4).then_some(whole)))
}

/// A monitor of memory that never goes away.
struct Watcher(Notifier);

static WATCHER: Watcher = Watcher(Notifier::new());

unsafe impl Monitor for Watcher {
    fn notifier(&self) -> &Notifier {
        &self.0
    }

    fn page_size(&self) -> usize {
        Userfaultfd::private().page_size()
    }

    fn process_word(&self) -> Option<&AtomicUsize> {
        None
    }

    fn start(&self) -> Result<(), Error> {
        fault::call(Site::Fallible("Monitor::start"), || Ok(()))
    }

    unsafe fn stop(&self) {
        callback("Monitor::stop");
    }

    unsafe fn watch(&self, _: usize, _: usize) -> Result<bool, Error> {
        fault::call(Site::Fallible("watch"), || Ok(true))
    }

    unsafe fn catch_up(&self) -> bool {
        fault::call(Site::Fallible("catch_up"), || Ok(())).is_ok()
    }
}

sweeps! {
    a_cache: scenario(|| explicit(nic()).side_tables(TABLES).build());
    a_cache_over_a_tuple: scenario(|| explicit((nic(), nic())).build());
    a_cache_over_a_list: scenario(|| explicit(list()).build());
    a_wrapper_that_forwards_errors: scenario(|| explicit(Forwarding((nic(), nic()))).build());
    a_wrapper_that_replaces_errors: scenario(|| explicit(Replacing((nic(), nic()))).build());
    a_cache_that_deregisters_on_release:
        scenario(|| explicit(nic()).policy(Policy::DeregisterOnRelease).build());
    a_cache_of_device_memory:
        scenario(|| unsafe { explicit(nic()).device_memory(device_allocation) }.build());
    a_monitored_cache: scenario(|| Cache::builder(nic()).monitor(&WATCHER).max_regions(6).build());
}
