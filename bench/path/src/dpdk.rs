//! DPDK's mempool, whose loops are in `dpdk.c`.

use std::ffi::{CStr, c_char, c_uint, c_void};
use std::sync::Once;

use crate::packets::{BURST, COUNT, SIZE, time_bursts};
use crate::pipeline::{Ring, on_two_cores};

type Slot = [usize; BURST];

unsafe extern "C" {
    safe fn dpdk_version() -> *const c_char;
    fn dpdk_start(cpu: c_uint);
    fn dpdk_pool(size: c_uint, count: c_uint) -> *mut c_void;
    fn rte_mempool_free(pool: *mut c_void);
    fn dpdk_pairs(pool: *mut c_void, ops: u64);
    fn dpdk_bursts(pool: *mut c_void, bursts: u64);
    fn dpdk_produce(pool: *mut c_void, ring: *const Ring<Slot>, bursts: usize);
    fn dpdk_consume(pool: *mut c_void, ring: *const Ring<Slot>, bursts: usize);
}

pub fn version() -> &'static str {
    // SAFETY: DPDK returns a static string.
    unsafe { CStr::from_ptr(dpdk_version()) }.to_str().unwrap().trim_start_matches("DPDK ")
}

struct Mempool(*mut c_void);

// SAFETY: only the pipeline shares one, and each of its two threads has a cache of its own.
unsafe impl Sync for Mempool {}

impl Mempool {
    fn new() -> Self {
        static START: Once = Once::new();
        // SAFETY: DPDK is started once, and before the pool is made.
        unsafe {
            START.call_once(|| dpdk_start(harness::core_id(0) as c_uint));
            Self(dpdk_pool(SIZE as c_uint, COUNT as c_uint))
        }
    }

    fn raw(&self) -> *mut c_void {
        self.0
    }
}

impl Drop for Mempool {
    fn drop(&mut self) {
        // SAFETY: the pool is live, and every round has ended.
        unsafe { rte_mempool_free(self.0) }
    }
}

pub fn pair() -> impl FnMut(u64) -> f64 {
    let pool = Mempool::new();
    // SAFETY: the closure owns the pool.
    move |ops| harness::time(ops, || unsafe { dpdk_pairs(pool.raw(), ops) })
}

pub fn burst() -> impl FnMut(u64) -> f64 {
    let pool = Mempool::new();
    // SAFETY: the closure owns the pool.
    move |ops| time_bursts(ops, |bursts| unsafe { dpdk_bursts(pool.raw(), bursts) })
}

pub fn pipeline() -> impl FnMut(u64) -> f64 {
    let pool = Mempool::new();
    move |ops| {
        let ring = &*Ring::new(|| [0; BURST]);
        // SAFETY: the pool and the ring outlive both threads, and C lays the ring out as Rust does.
        on_two_cores(
            ops,
            |bursts| unsafe { dpdk_produce(pool.raw(), ring, bursts) },
            |bursts| unsafe { dpdk_consume(pool.raw(), ring, bursts) },
        )
    }
}
