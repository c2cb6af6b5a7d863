//! The verbs backend on the guest's Soft-RoCE device.
#![cfg(all(feature = "ibverbs", feature = "io-uring"))]
#![allow(clippy::undocumented_unsafe_blocks)]

#[cfg(feature = "testing")]
mod libraries;
mod owners;
mod refusals;
mod transfers;
mod windows;

use std::panic::{AssertUnwindSafe, catch_unwind};

use pinpool::ibverbs::{self, Domain, Verbs, VerbsKey};
use pinpool::posix::Mmap;
use pinpool::{Access, Buffer, ErrorKind, Pool};

fn domain() -> Domain {
    Domain::open("rxe0").unwrap()
}

fn pool(domain: &Domain, access: Access) -> Pool<VerbsKey> {
    Pool::builder(Mmap::new()).register(Verbs::new(domain)).access(access).build().unwrap()
}

fn random<K>(pool: &Pool<K>, len: usize) -> Buffer<K> {
    let mut buffer = pool.alloc_zeroed(len, 1).unwrap();
    fastrand::fill(&mut buffer);
    buffer
}

fn in_child(work: impl FnOnce()) {
    let mut status = -1;
    match unsafe { libc::fork() } {
        0 => unsafe { libc::_exit(catch_unwind(AssertUnwindSafe(work)).is_err().into()) },
        child => unsafe { libc::waitpid(child, &mut status, 0) },
    };
    assert_eq!(status, 0, "the child failed: see why with --nocapture");
}

#[test]
fn an_absent_device_and_a_null_domain_are_errors() {
    assert_eq!(Domain::open("no such device").unwrap_err().kind(), ErrorKind::NotFound);
    assert_eq!(Domain::open_first().is_ok(), !ibverbs::devices().unwrap().is_empty());
    let null = unsafe { Domain::from_raw(std::ptr::null_mut()) };
    assert_eq!(null.unwrap_err().kind(), ErrorKind::InvalidArgument);
}

#[test]
#[ignore = "needs the guest"]
fn guest_lists_its_device_and_the_registrar_conforms() {
    let domain = domain();
    assert_eq!(ibverbs::devices().unwrap(), [domain.device().clone()]);
    let guid = std::fs::read_to_string("/sys/class/infiniband/rxe0/node_guid").unwrap();
    assert_eq!(format!("{:016x}", domain.device().guid), guid.trim().replace(':', ""));
    pinpool::testing::conformance::registrar(Mmap::new, || Verbs::new(&domain));
}
