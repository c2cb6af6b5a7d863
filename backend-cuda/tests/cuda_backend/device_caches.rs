//! A registration cache over device memory: plain allocations, and virtual-memory ranges.

use std::ffi::c_void;
use std::sync::{Arc, Mutex};
use std::{fs, ptr};

use pinpool_core::cache::Cache;
use pinpool_core::testing::{MockKey, MockRegistrar};
use pinpool_core::{Access, DmaBuf, Error, ErrorKind, Pool, Registrar, Segment};
use pinpool_cuda::{BorrowedSource, Context, DeviceSource};

use crate::rig::{MIB, Rig, answer, dma_bufs, driver, must, page, span};

const CHUNK: usize = 2 * MIB;

fn cache_of<R: Registrar>(rig: &Rig, registrar: R) -> Cache<R::Key> {
    let gpu = rig.gpu.clone();
    let builder = Cache::builder(registrar);
    unsafe { builder.device_memory(move |ptr| gpu.device_allocation(ptr)) }.build().unwrap()
}

fn key(cache: &Cache<MockKey>, addr: u64, len: usize) -> Result<MockKey, ErrorKind> {
    let guard = cache.acquire(span(addr, len), Access::default());
    guard.map(|guard| *guard.keys()).map_err(|error| error.kind())
}

/// Eight chunks of address space, as PyTorch reserves for an expandable segment.
struct Reservation<'a>(&'a Rig, u64);

impl<'a> Reservation<'a> {
    fn new(rig: &'a Rig, mapped: usize) -> Self {
        let mut start = 0;
        must!(rig, cuMemAddressReserve(&mut start => *mut u64, 8 * CHUNK => usize, 0 => usize, 0 => u64, 0 => u64));
        let reservation = Self(rig, start);
        (0..mapped).for_each(|chunk| reservation.map(chunk));
        reservation
    }

    fn at(&self, chunk: usize) -> u64 {
        self.1 + (chunk * CHUNK) as u64
    }

    fn map(&self, chunk: usize) {
        // A `CUmemAllocationProp` of pinned memory on GPU 0 that a NIC may use if it can, and a
        // `CUmemAccessDesc` that lets GPU 0 read and write it.
        let mut has_rdma = 0;
        must!(self.0, cuDeviceGetAttribute(&mut has_rdma => *mut u32, 110 => u32, 0 => i32));
        let (what, rights, mut handle) = ([1, 1, 0, u64::from(has_rdma) << 8], [1_u32, 0, 3], 0);
        let (rig, at) = (self.0, self.at(chunk));
        must!(rig, cuMemCreate(&mut handle => *mut u64, CHUNK => usize, what.as_ptr() => *const u64, 0 => u64));
        must!(rig, cuMemMap(at => u64, CHUNK => usize, 0 => usize, handle => u64, 0 => u64));
        must!(rig, cuMemSetAccess(at => u64, CHUNK => usize, rights.as_ptr() => *const u32, 1 => usize));
        must!(rig, cuMemRelease(handle => u64));
    }

    fn unmap(&self, chunk: usize) {
        must!(self.0, cuMemUnmap(self.at(chunk) => u64, CHUNK => usize));
    }
}

impl Drop for Reservation<'_> {
    fn drop(&mut self) {
        let is_mapped =
            |chunk: &usize| self.0.is_pinned(ptr::without_provenance(self.at(*chunk) as usize));
        (0..8).filter(is_mapped).for_each(|chunk| self.unmap(chunk));
        must!(self.0, cuMemAddressFree(self.1 => u64, 8 * CHUNK => usize));
    }
}

fn attribute(mut which: u32, addr: u64) -> u64 {
    let mut value = 0_u64;
    let mut at = (&raw mut value).cast::<c_void>();
    let code = driver!(cuPointerGetAttributes(1 => u32, &mut which => *mut u32, &mut at => *mut *mut c_void, addr => u64));
    assert_eq!(code, 0);
    value
}

/// Notes each dma-buf that it is offered, and refuses them if it is `.2`.
#[derive(Clone)]
struct Nic(MockRegistrar, Arc<Mutex<Vec<DmaBuf>>>, bool);

impl Registrar for Nic {
    type Key = MockKey;

    fn name(&self) -> &'static str {
        "nic"
    }

    unsafe fn register(&self, segment: &Segment, access: Access) -> Result<MockKey, Error> {
        if let Some(buf) = segment.dma_buf() {
            let file = fs::read_link(format!("/proc/self/fd/{}", buf.fd)).unwrap();
            assert!(file.to_string_lossy().contains("dmabuf"), "{file:?}");
            self.1.lock().unwrap().push(buf);
            if self.2 {
                return Err(Error::new(ErrorKind::Unsupported, "no dma-buf"));
            }
        }
        unsafe { self.0.register(segment, access) }
    }

    unsafe fn deregister(&self, segment: &Segment, key: &MockKey) -> Result<(), Error> {
        unsafe { self.0.deregister(segment, key) }
    }
}

#[test]
fn device_memory_that_was_freed_never_hits() {
    let (rig, nic) = (Rig::new(), MockRegistrar::new("nic"));
    let cache = cache_of(&rig, nic.clone());
    let keys = [(); 2].map(|()| {
        let device = rig.allocate(MIB);
        let keys = [(); 2].map(|()| key(&cache, device + (1 << 19), 100).unwrap());
        assert_eq!(keys[0], keys[1]);
        rig.free(device);
        keys[0]
    });
    assert_ne!(keys[0].id, keys[1].id);
    cache.flush().unwrap();
    assert_eq!(nic.live(), 0);
}

#[test]
fn a_chunk_that_was_mapped_again_never_hits() {
    let (rig, nic) = (Rig::new(), MockRegistrar::new("nic"));
    let (cache, range) = (cache_of(&rig, nic.clone()), Reservation::new(&rig, 3));
    answer!(
        "the range attribute of a 2 MiB chunk in 16 MiB: {} MiB",
        attribute(12, range.at(1)) >> 20
    );
    for chunk in [1, 2, 0, 2, 1, 1] {
        let whole = key(&cache, range.at(0) + 8, 3 * CHUNK - 8).unwrap();
        assert_eq!(key(&cache, range.at(0) + 8, 3 * CHUNK - 8), Ok(whole));
        assert_eq!(key(&cache, range.at(chunk) + 64, 64), Ok(whole));
        range.unmap(chunk);
        range.map(chunk);
        assert_eq!(key(&cache, range.at((chunk + 1) % 3) + 64, 64), Ok(whole));
        assert!(cache.lookup(span(range.at(chunk) + 64, 64), Access::default()).is_none());
        assert_ne!(key(&cache, range.at(0) + 8, 3 * CHUNK - 8).unwrap().id, whole.id);
        assert_eq!(nic.live(), 1);
    }
    assert_eq!(key(&cache, range.at(2), CHUNK + 1), Err(ErrorKind::InvalidArgument));
    range.unmap(1);
    assert_eq!(key(&cache, range.at(0) + 8, 3 * CHUNK - 8), Err(ErrorKind::InvalidArgument));
    cache.flush().unwrap();
    assert_eq!(nic.live(), 0);
}

#[test]
fn so_it_is_for_a_cache_that_asks_in_another_gpu_s_context() {
    let rig = Rig::new();
    let Ok(other) = Context::primary(1) else { return println!("skipped: there is only one GPU") };
    let (builder, range) = (Cache::builder(MockRegistrar::new("nic")), Reservation::new(&rig, 2));
    let cache = unsafe { builder.device_memory(move |ptr| other.device_allocation(ptr)) };
    let cache = cache.build().unwrap();
    let whole = key(&cache, range.at(0), 2 * CHUNK).unwrap();
    assert_eq!(key(&cache, range.at(0), 2 * CHUNK), Ok(whole));
    range.unmap(1);
    range.map(1);
    assert_ne!(key(&cache, range.at(0), 2 * CHUNK).unwrap().id, whole.id);
}

#[test]
fn memory_of_a_stream_s_pool_that_was_freed_never_hits() {
    let rig = Rig::new();
    let (cache, stream) = (cache_of(&rig, MockRegistrar::new("nic")), rig.stream());
    let keys = [(); 2].map(|()| {
        let mut device = 0;
        must!(rig, cuMemAllocAsync(&mut device => *mut u64, 8 * MIB => usize, stream => *mut c_void));
        must!(rig, cuCtxSynchronize());
        let keys = [(); 2].map(|()| key(&cache, device, 8 * MIB).unwrap());
        answer!("cuMemAllocAsync memory is cached: {}", keys[0] == keys[1]);
        must!(rig, cuMemFreeAsync(device => u64, stream => *mut c_void));
        must!(rig, cuCtxSynchronize());
        keys[1]
    });
    assert_ne!(keys[0].id, keys[1].id);
    must!(rig, cuStreamDestroy_v2(stream => *mut c_void));
}

#[test]
fn misses_give_up_the_registrations_of_freed_memory() {
    let (rig, nic) = (Rig::new(), MockRegistrar::new("nic"));
    let cache = cache_of(&rig, nic.clone());
    for device in [(); 50].map(|()| rig.allocate(CHUNK)) {
        key(&cache, device, CHUNK).unwrap();
        rig.free(device);
        assert!(nic.live() <= 2);
    }
}

#[test]
fn a_pool_can_borrow_chunks_that_are_all_mapped() {
    let rig = Rig::new();
    let range = Reservation::new(&rig, 3);
    let borrow = |len| unsafe { BorrowedSource::new(&rig.gpu, range.at(0), len) };
    assert_eq!(borrow(4 * CHUNK).unwrap_err().kind(), ErrorKind::InvalidArgument);
    let pool = Pool::builder(borrow(3 * CHUNK).unwrap()).build().unwrap();
    let buffer = pool.alloc(2 * CHUNK).unwrap();
    assert_eq!(rig.upload(buffer.as_ptr() as u64, &vec![7; 2 * CHUNK]), 0);
    assert_eq!(rig.download(buffer.as_ptr() as u64 + 2 * CHUNK as u64 - 1, 1), [7]);
}

#[test]
fn a_miss_makes_copies_synchronous() {
    let rig = Rig::new();
    let (cache, device) = (cache_of(&rig, MockRegistrar::new("nic")), rig.allocate(CHUNK));
    let is_context_synchronous = || {
        let mut flags = 0;
        must!(rig, cuCtxGetFlags(&mut flags => *mut u32));
        flags & 0x80 != 0
    };
    must!(rig, cuCtxSetFlags(0 => u32));
    assert_eq!(attribute(6, device), 0);
    key(&cache, device, 100).unwrap();
    assert_eq!((attribute(6, device), is_context_synchronous()), (1, false));
    rig.free(device);

    let range = Reservation::new(&rig, 1);
    key(&cache, range.at(0), 100).unwrap();
    assert!(is_context_synchronous());
}

#[test]
fn a_miss_offers_a_dma_buf_and_keeps_no_descriptor() {
    let rig = Rig::new();
    let (device, range) = (rig.allocate(CHUNK), Reservation::new(&rig, 2));
    answer!("this GPU exports dma-bufs: {}", rig.has_dma_buf());
    for refuses in [false, true] {
        let nic = Nic(MockRegistrar::new("nic"), Arc::default(), refuses);
        let cache = cache_of(&rig, nic.clone());
        let inside = device.next_multiple_of(page() as u64) + 40;
        for (addr, len) in [(inside, 5000), (range.at(0) + 8, CHUNK + 8), (inside, 100)] {
            key(&cache, addr, len).unwrap();
        }
        let offsets: Vec<_> = nic.1.lock().unwrap().iter().map(|buf| buf.offset).collect();
        assert_eq!(offsets, if rig.has_dma_buf() { &[40, 8][..] } else { &[] });
        assert_eq!((nic.0.live(), dma_bufs()), (2, 0));
    }
    rig.free(device);
    if let Ok(source) = DeviceSource::new(&rig.gpu).with_dma_buf() {
        let buffer = Pool::builder(source).build().unwrap().alloc(CHUNK).unwrap();
        assert!(buffer.segment().dma_buf().is_some() && dma_bufs() == 1);
    }
    assert_eq!(dma_bufs(), 0);
}
