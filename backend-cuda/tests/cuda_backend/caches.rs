//! A registration cache over CUDA's host pins.

use std::{ptr, slice};

use pinpool_core::cache::{Cache, Policy};
use pinpool_core::testing::MockRegistrar;
use pinpool_core::{Access, ErrorKind, Registrar};
use pinpool_cuda::{CudaHost, CudaKey};

use crate::rig::{MIB, Pages, Rig, answer, driver, must, page, span};

fn cache_of(rig: &Rig, policy: Policy) -> Cache<CudaKey> {
    let (gpu, host) = (rig.gpu.clone(), CudaHost::new(&rig.gpu));
    let find = move |ptr| gpu.device_allocation(ptr);
    unsafe { Cache::builder(host).explicit().device_memory(find) }.policy(policy).build().unwrap()
}

#[test]
fn host_memory_is_pinned_once_and_a_dead_pin_is_not_lent_to_another_cache() {
    let (rig, pages) = (Rig::new(), Pages::new(2));
    let [first, second] = [(); 2].map(|()| cache_of(&rig, Policy::Persistent));
    let bytes = unsafe { slice::from_raw_parts(pages.at(0).add(8), page()) };
    for _ in 0..3 {
        let guard = first.acquire(bytes, Access::default()).unwrap();
        assert_eq!(rig.download(guard.keys().device_ptr(bytes.as_ptr()).unwrap(), page()), bytes);
    }
    assert_eq!((first.stats().misses, first.stats().hits), (1, 2));

    first.invalidate(bytes.as_ptr(), bytes.len());
    assert_eq!(second.acquire(bytes, Access::default()).unwrap_err().kind(), ErrorKind::Busy);
    first.flush().unwrap();
    assert!(second.acquire(bytes, Access::default()).is_ok());
}

#[test]
fn the_program_s_own_copies_never_meet_a_pin_that_a_cache_left() {
    let (rig, pages) = (Rig::new(), Pages::new(512));
    let (start, half) = (pages.at(0), 256 * page());
    pages.fill(1);
    must!(rig, cuMemHostRegister_v2(start => *mut u8, half => usize, 3 => u32));
    answer!("a copy that runs out of a pin: {:?}", rig.copied(pages.at(1), half));
    pages.replace();
    pages.fill(2);
    answer!(
        "a copy from new pages under an old pin brings (1 is old, 2 is new): {:?}",
        rig.copied(start, half)
    );
    must!(rig, cuMemHostUnregister(start => *mut u8));

    let cache = cache_of(&rig, Policy::default());
    drop(cache.acquire(span(start as u64, half), Access::default()).unwrap());
    assert_eq!(rig.copied(pages.at(1), half), Ok(2));
    cache.invalidate(start, half);
    pages.replace();
    pages.fill(3);
    assert_eq!(rig.copied(start, half), Ok(3));
}

#[test]
fn memory_that_cuda_allocated_gets_a_key_and_no_pin() {
    let rig = Rig::new();
    let cache = cache_of(&rig, Policy::default());
    let blocks = [100, 100, 5000, 3 * MIB].map(|len| {
        let mut host = ptr::null_mut::<u8>();
        must!(rig, cuMemHostAlloc(&mut host => *mut *mut u8, len => usize, 3 => u32));
        (host, len)
    });
    let pin = || driver!(cuMemHostRegister_v2(blocks[3].0 => *mut u8, MIB => usize, 3 => u32));
    answer!("pinning what cuMemHostAlloc gave: code {}", rig.gpu.enter(pin).unwrap());
    for ((host, len), byte) in blocks.into_iter().zip(1..) {
        unsafe { host.write_bytes(byte, len) };
        for (at, len) in [(host, len), (host.wrapping_add(len / 2), len / 2)] {
            let guard = cache.acquire(span(at as u64, len), Access::default()).unwrap();
            assert!(rig.download(guard.keys().device_ptr(at).unwrap(), len) == vec![byte; len]);
        }
        assert!(rig.is_pinned(host));
    }
    for (host, _) in blocks {
        must!(rig, cuMemFreeHost(host => *mut u8));
    }
}

#[test]
fn memory_that_the_program_pinned_gets_a_key_and_stays_pinned() {
    let (rig, pages) = (Rig::new(), Pages::new(4));
    let (cache, start) = (cache_of(&rig, Policy::default()), pages.at(0).wrapping_add(64));
    pages.fill(9);
    must!(rig, cuMemHostRegister_v2(start => *mut u8, 2 * page() => usize, 3 => u32));
    let acquire = |len| cache.acquire(span(start as u64, len), Access::default());
    let device = acquire(2 * page()).unwrap().keys().device_ptr(start).unwrap();
    assert_eq!(rig.download(device, 2 * page()), vec![9; 2 * page()]);
    let lasting = cache.persist(span(start as u64, 100), Access::default());
    let beside = cache.acquire(span(pages.at(0) as u64, 8), Access::default());
    for error in [acquire(2 * page() + 1).unwrap_err(), beside.unwrap_err(), lasting.unwrap_err()] {
        assert_eq!(error.kind(), ErrorKind::AlreadyExists);
    }
    must!(rig, cuMemHostUnregister(start => *mut u8));
}

#[test]
fn no_block_of_a_long_range_crosses_two_pins() {
    let (rig, pages, stride) = (Rig::new(), Pages::new(42), 3 * page() / 2);
    let host = CudaHost::new(&rig.gpu);
    assert!((511 << 30..512 << 30).contains(&host.limits().max_len));
    let small = MockRegistrar::new("small").with_limits(|limits| limits.max_len = 16 * page());
    let cache = Cache::builder((host, small)).build().unwrap();
    pages.fill(4);
    let whole = span(pages.at(0) as u64, 42 * page());
    let pieces = cache.acquire_strided(whole, stride, Access::default()).unwrap();
    assert_eq!(pieces.iter().map(|piece| piece.len() / page()).collect::<Vec<_>>(), [15, 15, 12]);
    for block in 0..28 {
        assert_eq!(rig.copied(pages.at(0).wrapping_add(block * stride), stride), Ok(4));
    }
    answer!("a copy across two pins: {:?}", rig.copied(pages.at(14), 2 * page()));
}
