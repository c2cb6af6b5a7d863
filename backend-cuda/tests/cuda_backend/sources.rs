//! The three sources, dma-buf export and buffer ids.

use std::ptr;

use pinpool_core::testing::conformance;
use pinpool_core::{ErrorKind, MemoryKind, Pool, Source};
use pinpool_cuda::{BorrowedSource, Context, CudaHost, DeviceSource, HostSource};

use crate::rig::{Rig, dma_bufs, driver, fail, live, page};

#[test]
fn every_source_conforms() {
    let rig = Rig::new();
    conformance::source(|| HostSource::new(&rig.gpu));
    conformance::source(|| DeviceSource::new(&rig.gpu));
    let base = rig.allocate(8 << 20);
    // It has one segment to give, which is all that the checks under a registrar ask for.
    let borrow = || unsafe { BorrowedSource::new(&rig.gpu, base, 8 << 20) }.unwrap();
    conformance::registrar(borrow, || CudaHost::new(&rig.gpu));
    rig.free(base);
}

#[test]
fn bytes_move_between_cuda_s_host_memory_and_a_device_pool() {
    let rig = Rig::new();
    let host =
        Pool::builder(HostSource::new(&rig.gpu)).register(CudaHost::new(&rig.gpu)).build().unwrap();
    let device = Pool::builder(DeviceSource::new(&rig.gpu)).build().unwrap();
    for (len, align) in [(1, 1), (5000, 4096), (3 << 20, 1 << 20)] {
        let (mut near, far) = (host.alloc(len).unwrap(), device.alloc_aligned(len, align).unwrap());
        assert_eq!(
            (near.segment().kind(), far.segment().kind()),
            (MemoryKind::DriverHost, MemoryKind::Device)
        );
        assert!(far.as_ptr().addr().is_multiple_of(align));
        near.extend_from_slice(&(0..len).map(|index| (index % 251) as u8).collect::<Vec<_>>())
            .unwrap();
        assert_eq!(rig.upload(far.as_ptr() as u64, &near), 0);
        assert!(rig.download(far.as_ptr() as u64, len) == *near);
        assert!(rig.download(near.keys().device_ptr(near.as_ptr()).unwrap(), len) == *near);
    }
}

#[test]
fn a_shortage_is_exhaustion_and_nonsense_is_refused() {
    let rig = Rig::new();
    let source = DeviceSource::new(&rig.gpu);
    let kind = |len, align| source.acquire(len, align).unwrap_err().kind();
    assert_eq!(kind(1 << 42, 1), ErrorKind::Exhausted);
    assert_eq!(kind(usize::MAX, 1), ErrorKind::TooLarge);
    assert_eq!([kind(0, 1), kind(1, 3)], [ErrorKind::InvalidArgument; 2]);
}

#[test]
fn the_caller_s_device_memory_is_divided_and_never_freed() {
    let rig = Rig::new();
    let (len, base) = (4 << 20, rig.allocate(4 << 20));
    let borrow = |ptr, len| unsafe { BorrowedSource::new(&rig.gpu, ptr, len) };
    let on_stack = 0_u8;
    for (ptr, len) in [(base, 0), (base + 1, len), (0, 1), (&raw const on_stack as u64, 1)] {
        assert_eq!(borrow(ptr, len).unwrap_err().kind(), ErrorKind::InvalidArgument);
    }
    let pool = Pool::builder(borrow(base, len).unwrap()).build().unwrap();
    let buffer = pool.alloc(1000).unwrap();
    assert!((base..base + len as u64).contains(&(buffer.as_ptr() as u64)));
    assert_eq!(rig.upload(buffer.as_ptr() as u64, &[7; 1000]), 0);
    assert_eq!(pool.alloc(len).unwrap_err().kind(), ErrorKind::Exhausted);
    drop((buffer, pool));
    rig.free(base);
}

#[test]
fn a_reused_address_has_a_new_buffer_id() {
    let rig = Rig::new();
    let look =
        |device: u64| rig.gpu.allocation(ptr::without_provenance(device as usize + 100)).unwrap();
    let ids = [(); 2].map(|()| {
        let base = rig.allocate(1 << 20);
        let whole = look(base).unwrap();
        assert_eq!(
            (whole.addr() as u64, whole.len(), whole.kind()),
            (base, 1 << 20, MemoryKind::Device)
        );
        rig.free(base);
        assert_eq!(look(base), None);
        whole.allocation_id().unwrap()
    });
    assert_ne!(ids[0], ids[1]);

    let mut managed = 0;
    let allocate = || driver!(cuMemAllocManaged(&mut managed => *mut u64, 4096 => usize, 1 => u32));
    assert_eq!(rig.gpu.enter(allocate), Ok(0));
    let refusal = rig.gpu.allocation(ptr::without_provenance(managed as usize)).unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::Unsupported);
    rig.free(managed);
}

#[test]
fn each_segment_has_a_dma_buf_for_as_long_as_it_lives() {
    let Some(rig) = Rig::fake() else { return };
    let source = DeviceSource::new(&rig.gpu).with_dma_buf().unwrap();
    let segment = source.acquire(100, 1).unwrap();
    assert_eq!((segment.dma_buf().unwrap().offset, dma_bufs()), (0, 1));
    fail(c"cuMemFree_v2", 1, 999);
    assert!(unsafe { source.release(&segment) }.is_err() && dma_bufs() == 1);
    unsafe { source.release(&segment) }.unwrap();
    assert_eq!(dma_bufs(), 0);

    let base = rig.allocate(3 * page());
    let borrow =
        |ptr| unsafe { BorrowedSource::new(&rig.gpu, ptr, page()) }.unwrap().with_dma_buf();
    assert_eq!(borrow(base + 1).unwrap_err().kind(), ErrorKind::InvalidArgument);
    let borrowed = borrow(base.next_multiple_of(page() as u64)).unwrap();
    assert!(borrowed.acquire(1, 1).unwrap().dma_buf().is_some() && dma_bufs() == 1);
    drop(borrowed);
    assert_eq!(dma_bufs(), 0);
    rig.free(base);

    let lacking = DeviceSource::new(&Context::primary(1).unwrap()).with_dma_buf();
    assert_eq!(lacking.unwrap_err().kind(), ErrorKind::Unsupported);
}

#[test]
fn a_failure_at_any_step_leaves_no_allocation() {
    let Some(rig) = Rig::fake() else { return };
    let (source, before) = (DeviceSource::new(&rig.gpu).with_dma_buf().unwrap(), live());
    for (function, nth) in [
        (c"cuCtxPushCurrent_v2", 1),
        (c"cuMemAlloc_v2", 1),
        (c"cuMemAlloc_v2", 2),
        (c"cuPointerGetAttributes", 1),
        (c"cuMemGetHandleForAddressRange", 1),
    ] {
        fail(function, nth, 999);
        assert_eq!(source.acquire(1, 1).unwrap_err().code(), Some(999));
        assert_eq!((live(), dma_bufs()), (before, 0));
    }
}
