//! A registration cache over CUDA's host pins, and over its device memory.

use std::{ptr, slice};

use pinpool_core::cache::{Cache, Policy, Span};
use pinpool_core::testing::MockRegistrar;
use pinpool_core::{Access, ErrorKind, Registrar};
use pinpool_cuda::CudaHost;

use crate::rig::{Pages, Rig, page};
use crate::sources::{allocate, free};

fn cache_of<R: Registrar>(rig: &Rig, registrar: R) -> Cache<R::Key> {
    let gpu = rig.gpu.clone();
    let find = move |ptr| gpu.device_allocation(ptr);
    // A pin by address is kept only if it is persistent.
    let policy = if registrar.pins_by_address() { Policy::Persistent } else { Policy::default() };
    let builder = unsafe { Cache::builder(registrar).explicit().device_memory(find) };
    builder.policy(policy).build().unwrap()
}

#[test]
fn host_memory_is_pinned_once_and_a_dead_pin_is_not_lent_to_another_cache() {
    let (rig, pages) = (Rig::new(), Pages::new(2));
    let [first, second] = [(); 2].map(|()| cache_of(&rig, CudaHost::new(&rig.gpu)));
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
fn device_memory_that_was_freed_never_hits() {
    let (rig, nic) = (Rig::new(), MockRegistrar::new("nic"));
    let cache = cache_of(&rig, nic.clone());
    let keys = [(); 2].map(|()| {
        let device = allocate(&rig, 1 << 20);
        let middle = ptr::without_provenance(device as usize + (1 << 19));
        let key = || {
            *cache
                .acquire(unsafe { Span::from_raw(middle, 100) }, Access::default())
                .unwrap()
                .keys()
        };
        let first = key();
        assert_eq!(key(), first);
        free(&rig, device);
        first
    });
    assert_ne!(keys[0].id, keys[1].id);
    cache.flush().unwrap();
    assert_eq!(nic.live(), 0);
}
