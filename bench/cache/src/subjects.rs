//! The caches under test, behind one interface. Each key is the address of its region.

use std::ffi::{CStr, c_char, c_void};
use std::ptr::with_exposed_provenance;
use std::sync::atomic::{AtomicUsize, Ordering::AcqRel};

use pinpool::cache::{Cache, Span};
use pinpool::registrar::FnRegistrar;
use pinpool::{Access, Pool, Registrar, Segment};

pub trait Subject: Sync {
    /// Acquires and releases `len` bytes at each address, and adds up the keys.
    fn use_each(&self, addresses: &[usize], len: usize) -> u64;
}

fn sum(addresses: &[usize], key: impl Fn(usize) -> u64) -> u64 {
    addresses.iter().fold(0, |sum, &addr| sum.wrapping_add(key(addr)))
}

pub fn registrar() -> impl Registrar<Key = u64> {
    FnRegistrar::new("bench", |segment: &Segment, _| Ok(segment.addr() as u64), |_, _| Ok(()))
}

#[inline(always)]
fn span(addr: usize, len: usize) -> Span<'static> {
    // SAFETY: the benchmark never unmaps its regions.
    unsafe { Span::from_raw(with_exposed_provenance(addr), len) }
}

#[inline(always)]
fn acquire(cache: &Cache<u64>, addr: usize, len: usize) -> pinpool::cache::Guard<'_, u64> {
    cache.acquire(span(addr, len), Access::default()).unwrap()
}

impl Subject for Cache<u64> {
    #[inline(never)]
    fn use_each(&self, addresses: &[usize], len: usize) -> u64 {
        sum(addresses, |addr| *acquire(self, addr, len).keys())
    }
}

/// Keeps each guard until 64 more have been taken, as a sender with work in flight does.
pub struct Windowed(pub Cache<u64>);

impl Subject for Windowed {
    fn use_each(&self, addresses: &[usize], len: usize) -> u64 {
        let mut window = [const { None }; 64];
        addresses.iter().enumerate().fold(0, |sum, (index, &addr)| {
            sum.wrapping_add(*window[index % 64].insert(acquire(&self.0, addr, len)).keys())
        })
    }
}

/// Acquires 32 ranges at a time.
pub struct Batched(pub Cache<u64>);

impl Subject for Batched {
    #[inline(never)]
    fn use_each(&self, addresses: &[usize], len: usize) -> u64 {
        addresses.chunks(32).fold(0, |sum, batch| {
            let ranges = batch.iter().map(|&addr| span(addr, len));
            let guards = self.0.acquire_batch(ranges, Access::default()).unwrap();
            guards.iter().fold(sum, |sum, guard| sum.wrapping_add(*guard.keys()))
        })
    }
}

impl Subject for Pool<u64> {
    #[inline(never)]
    fn use_each(&self, addresses: &[usize], len: usize) -> u64 {
        sum(addresses, |addr| {
            let ptr = with_exposed_provenance::<std::mem::MaybeUninit<u8>>(addr);
            // SAFETY: the range lies in a buffer that the benchmark holds, and never writes.
            *self.keys_of(unsafe { std::slice::from_raw_parts(ptr, len) }).unwrap()
        })
    }
}

/// For a bare address, which must hold its segment.
pub struct Pinned(pub Pool<u64>);

impl Subject for Pinned {
    #[inline(never)]
    fn use_each(&self, addresses: &[usize], _: usize) -> u64 {
        sum(addresses, |addr| *self.0.lookup(with_exposed_provenance(addr)).unwrap().keys())
    }
}

/// Finds the region by arithmetic, and counts its holder in and out.
pub struct Floor {
    base: usize,
    regions: Vec<(AtomicUsize, u64, [u64; 6])>,
}

impl Floor {
    pub fn new(starts: &[usize]) -> Self {
        let regions = starts.iter().map(|&start| (AtomicUsize::new(0), start as u64, [0; 6]));
        Self { base: starts[0], regions: regions.collect() }
    }
}

impl Subject for Floor {
    fn use_each(&self, addresses: &[usize], _: usize) -> u64 {
        sum(addresses, |addr| {
            let (holders, key, _) = &self.regions[(addr - self.base) / crate::STRIDE];
            holders.fetch_add(1, AcqRel);
            holders.fetch_sub(1, AcqRel);
            *key
        })
    }
}

type Use = unsafe extern "C" fn(*mut c_void, *const usize, usize, usize) -> u64;

unsafe extern "C" {
    safe fn ucx_create(threads: bool) -> *mut c_void;
    fn ucx_use(cache: *mut c_void, addresses: *const usize, count: usize, len: usize) -> u64;
    safe fn ucx_minor_version() -> u32;
    safe fn openmpi_create(threads: bool) -> *mut c_void;
    fn openmpi_use(cache: *mut c_void, addresses: *const usize, count: usize, len: usize) -> u64;
    safe fn openmpi_version() -> *const c_char;
}

/// A cache written in C, whose loop is in C too.
pub struct Peer(*mut c_void, Use);

// SAFETY: one that threads share is created for threads.
unsafe impl Sync for Peer {}

impl Peer {
    pub fn ucx(threads: bool) -> Self {
        Self::new(ucx_create(threads), ucx_use)
    }

    pub fn openmpi(threads: bool) -> Self {
        Self::new(openmpi_create(threads), openmpi_use)
    }

    fn new(cache: *mut c_void, use_each: Use) -> Self {
        assert!(!cache.is_null(), "a peer's cache did not start");
        Self(cache, use_each)
    }

    pub fn versions() -> [(&'static str, String); 2] {
        // SAFETY: it is a string literal.
        let openmpi = unsafe { CStr::from_ptr(openmpi_version()) }.to_string_lossy();
        [("ucx", format!("1.{}", ucx_minor_version())), ("openmpi", openmpi.into())]
    }
}

impl Subject for Peer {
    #[inline]
    fn use_each(&self, addresses: &[usize], len: usize) -> u64 {
        // SAFETY: the cache is live, and the loop reads only the addresses.
        unsafe { (self.1)(self.0, addresses.as_ptr(), addresses.len(), len) }
    }
}
