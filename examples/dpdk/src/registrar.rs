//! A registrar that gives a pool's segments to DPDK as external memory.

use std::ffi::c_int;

use pinpool::registrar::Limits;
use pinpool::{Access, Error, ErrorKind, Registrar, Segment};

unsafe extern "C" {
    fn glue_start() -> c_int;
    safe fn glue_page_size() -> usize;
    fn glue_register(start: *mut u8, len: usize, iova: &mut u64) -> c_int;
    fn glue_deregister(start: *mut u8, len: usize, iova: u64) -> c_int;
    fn glue_iova_of(address: *const u8) -> u64;
}

/// The device address of a segment's first byte.
pub struct Iova(pub u64);

/// DPDK, once it has started.
#[derive(Clone, Copy)]
pub struct Dpdk(());

impl Dpdk {
    /// Starts DPDK and its port, unless that has been done.
    pub fn start() -> Result<Self, Error> {
        static CODE: std::sync::OnceLock<c_int> = std::sync::OnceLock::new();
        // SAFETY: it runs once, and before any other call to DPDK.
        check("cannot start DPDK", *CODE.get_or_init(|| unsafe { glue_start() })).map(Self)
    }

    /// The device address in DPDK's own tables, if this is external memory.
    pub fn iova_of(self, address: *const u8) -> Option<u64> {
        // SAFETY: DPDK has started, and only compares the address.
        Some(unsafe { glue_iova_of(address) }).filter(|&iova| iova != 0)
    }
}

/// `Exhausted` is the kind that matters: it makes a pool release something and retry.
pub fn check(what: &'static str, code: c_int) -> Result<(), Error> {
    use std::io::ErrorKind::{OutOfMemory, StorageFull};
    let is_full =
        matches!(std::io::Error::from_raw_os_error(-code).kind(), OutOfMemory | StorageFull);
    let kind = if is_full { ErrorKind::Exhausted } else { ErrorKind::Backend };
    if code == 0 { Ok(()) } else { Err(Error::new(kind, what).with_code(code)) }
}

impl Registrar for Dpdk {
    type Key = Iova;

    fn name(&self) -> &'static str {
        "dpdk"
    }

    fn limits(&self) -> Limits {
        let mut limits = Limits::default();
        (limits.align, limits.overlap) = (glue_page_size(), false);
        limits
    }

    unsafe fn register(&self, segment: &Segment, _: Access) -> Result<Iova, Error> {
        let mut iova = 0;
        // SAFETY: DPDK has started, and the caller lets the device use the range.
        let code = unsafe { glue_register(segment.as_ptr(), segment.len(), &mut iova) };
        check("cannot register external memory", code).map(|()| Iova(iova))
    }

    unsafe fn deregister(&self, segment: &Segment, key: &Iova) -> Result<(), Error> {
        // SAFETY: the caller passes a registered range, with its key.
        let code = unsafe { glue_deregister(segment.as_ptr(), segment.len(), key.0) };
        check("cannot deregister external memory", code)
    }
}

#[test]
fn keeps_the_contract_of_a_registrar() {
    pinpool::testing::conformance::registrar(pinpool::posix::Mmap::new, || Dpdk::start().unwrap());
}
