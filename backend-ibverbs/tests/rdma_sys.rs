//! A protection domain of rdma-sys goes in, and its region and entry come out.
#![cfg(feature = "rdma-sys")]
#![allow(clippy::undocumented_unsafe_blocks)]

use pinpool_core::Pool;
use pinpool_core::testing::MockSource;
use pinpool_ibverbs::{Domain, Verbs, VerbsExt};
use rdma_sys::*;

#[test]
#[ignore = "needs the guest"]
fn guest_buffers_are_regions_in_a_domain_of_rdma_sys() {
    unsafe {
        let devices = ibv_get_device_list(std::ptr::null_mut());
        let context = ibv_open_device(*devices);
        // With the feature, the crate's own binding is rdma-sys too.
        let pd: *mut pinpool_ibverbs::sys::ibv_pd = ibv_alloc_pd(context);
        let verbs = Verbs::new(&Domain::from_rdma_sys(pd).unwrap());
        let pool = Pool::builder(MockSource::new()).register(verbs).build().unwrap();
        let buffer = pool.alloc_zeroed(1000, 1).unwrap();

        let mr: &ibv_mr = &*buffer.keys().as_rdma_sys();
        assert_eq!((mr.pd, mr.rkey), (pd, buffer.keys().rkey()));
        assert_eq!((mr.addr.addr(), mr.length), (buffer.segment().addr(), buffer.segment().len()));
        let sge: ibv_sge = buffer.sge().unwrap().into();
        assert_eq!((sge.addr, sge.length, sge.lkey), (buffer.as_ptr() as u64, 1000, mr.lkey));

        assert_eq!(ibv_dealloc_pd(pd), libc::EBUSY);
        drop((buffer, pool));
        assert_eq!((ibv_dealloc_pd(pd), ibv_close_device(context)), (0, 0));
        ibv_free_device_list(devices);
    }
}
