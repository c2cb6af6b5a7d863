//! A domain that is kept allocated by its owner, as another binding's is.

use std::sync::Arc;
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::Relaxed;

use pinpool::ibverbs::{Domain, Verbs, sys};
use pinpool::posix::Mmap;
use pinpool::{Access, Registrar, Source};

use crate::{domain, in_child, pool, random};

const ALIVE: i32 = -1;

/// Frees its domain, and leaves the result, which is an error if a region is still in it.
struct Owner {
    pd: *mut sys::ibv_pd,
    result: Arc<AtomicI32>,
    _context: Domain,
}

unsafe impl Send for Owner {}
unsafe impl Sync for Owner {}

impl Drop for Owner {
    fn drop(&mut self) {
        self.result.store(unsafe { sys::ibv_dealloc_pd(self.pd) }, Relaxed);
    }
}

fn owned_domain() -> (Domain, Arc<AtomicI32>) {
    let (context, result) = (domain(), Arc::new(AtomicI32::new(ALIVE)));
    let pd = unsafe { sys::ibv_alloc_pd(context.raw_context().cast()) };
    let owner = Owner { pd, result: result.clone(), _context: context };
    (unsafe { Domain::from_raw_with_owner(pd.cast(), owner) }.unwrap(), result)
}

#[test]
fn a_refused_domain_gives_up_its_owner() {
    let owner = Arc::new(());
    unsafe { Domain::from_raw_with_owner(std::ptr::null_mut(), owner.clone()) }.unwrap_err();
    assert_eq!(Arc::strong_count(&owner), 1);
}

#[test]
#[ignore = "needs the guest"]
fn guest_the_owner_goes_after_the_last_buffer_and_never_in_a_child() {
    let (domain, result) = owned_domain();
    let mut buffer = Some(random(&pool(&domain, Access::default()), 1000));
    drop(domain);
    assert_eq!(result.load(Relaxed), ALIVE);
    in_child(|| {
        drop(buffer.take());
        assert_eq!(result.load(Relaxed), ALIVE);
    });
    drop(buffer);
    assert_eq!(result.load(Relaxed), 0);

    let (unused, result) = owned_domain();
    let mut unused = Some(unused);
    in_child(|| drop(unused.take()));
    drop(unused);
    assert_eq!(result.load(Relaxed), 0);
}

#[test]
#[ignore = "needs the guest"]
fn guest_a_region_that_outlives_its_registrar_keeps_the_owner() {
    in_child(|| {
        let ((domain, result), source) = (owned_domain(), Mmap::new());
        let segment = source.acquire(4096, 1).unwrap();
        unsafe { Verbs::new(&domain).register(&segment, Access::default()) }.unwrap();
        drop(domain);
        assert_eq!(result.load(Relaxed), ALIVE);
    });
}
