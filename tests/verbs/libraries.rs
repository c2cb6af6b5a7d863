//! Missing and old libraries, and devices unlike Soft-RoCE, played by `fake.c`.

use std::process::Command;
use std::ptr::NonNull;
use std::{env, fs, thread};

use pinpool::cache::{self, Span};
use pinpool::ibverbs::{self, Domain, Verbs};
use pinpool::posix::Mmap;
use pinpool::registry::{Hints, Registry};
use pinpool::testing::MockSource;
use pinpool::{Access, DmaBuf, Error, ErrorKind, MemoryKind, Pool, Registrar, Segment};

use crate::pool;

/// Runs the calling test again in a process that loads the fake of this release of rdma-core, or
/// finds a file that is no library. It is `true` there.
fn with_library(release: Option<u32>) -> bool {
    if env::var_os("VERBS_TEST_FRESH").is_some() {
        return true;
    }
    let folder = tempfile::tempdir().unwrap();
    let library = folder.path().join("libibverbs.so.1");
    fs::write(&library, "").unwrap();
    if let Some(release) = release {
        let mut cc = Command::new("cc");
        cc.args(["-shared", "-fPIC", "-Wall", "-Werror", &format!("-DRELEASE={release}")]);
        cc.args(["tests/verbs/fake.c", "-Wl,--version-script=tests/verbs/fake.map", "-o"]);
        assert!(cc.arg(library).status().unwrap().success());
    }
    let mut child = Command::new(env::current_exe().unwrap());
    child.args(["--ignored", "--exact", thread::current().name().unwrap()]);
    child.env("VERBS_TEST_FRESH", "1").env("LD_LIBRARY_PATH", folder.path());
    let output = child.output().unwrap();
    let said = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && said.contains("1 passed"), "{}: {said}", output.status);
    false
}

fn assert_says(error: Error, kind: ErrorKind, words: &str) {
    assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}");
}

fn assert_every_way_in_says(kind: ErrorKind, words: &str) {
    assert_says(ibverbs::devices().unwrap_err(), kind, words);
    assert_says(Domain::open_first().unwrap_err(), kind, words);
    let mut pd = [0_usize; 2];
    assert_says(unsafe { Domain::from_raw(pd.as_mut_ptr().cast()) }.unwrap_err(), kind, words);
}

/// 64 MiB of a GPU's memory.
fn tensor() -> Segment {
    let start = NonNull::new(std::ptr::without_provenance_mut(1 << 30)).unwrap();
    let segment = Segment::new(start, 64 << 20).with_kind(MemoryKind::Device);
    segment.with_allocation_id(1).with_dma_buf(DmaBuf { fd: 77, offset: 0 })
}

#[test]
#[ignore = "the verbs suite runs it"]
fn a_library_that_does_not_load_is_an_error_with_its_cure() {
    if with_library(None) {
        assert_every_way_in_says(ErrorKind::NotFound, "install rdma-core (libibverbs1");
    }
}

#[test]
#[ignore = "needs rdma-core's header"]
fn an_old_library_is_an_error_with_its_cure() {
    if with_library(Some(27)) {
        assert_every_way_in_says(ErrorKind::Unsupported, "install rdma-core 28 or later");
    }
}

#[test]
#[ignore = "needs rdma-core's header"]
fn a_library_without_dma_buf_refuses_only_that() {
    if !with_library(Some(33)) {
        return;
    }
    let domain = Domain::open_first().unwrap();
    assert!(!domain.capabilities().dma_buf && domain.capabilities().on_demand_paging);
    pool(&domain, Access::default()).alloc(4096).unwrap();
    let error = unsafe { Verbs::new(&domain).register(&tensor(), Access::default()) }.unwrap_err();
    assert_says(error, ErrorKind::Unsupported, "install rdma-core 34 or later");
}

#[test]
#[ignore = "needs rdma-core's header"]
fn rights_that_the_device_refuses_are_named() {
    if !with_library(Some(34)) {
        return;
    }
    let domain = Domain::open_first().unwrap();
    let error = pool(&domain, Access::LOCAL_WRITE | Access::REMOTE_ATOMIC).alloc(1).unwrap_err();
    assert_says(error, ErrorKind::Unsupported, "fake0 refused LOCAL_WRITE | REMOTE_ATOMIC");
    pool(&domain, Access::all() - Access::REMOTE_ATOMIC).alloc(1).unwrap();
}

#[test]
#[ignore = "needs rdma-core's header"]
fn the_memlock_limit_bounds_host_memory_and_not_a_gpus() {
    if !with_library(Some(34)) {
        return;
    }
    let verbs = Verbs::new(&Domain::open_first().unwrap());
    let limit = libc::rlimit { rlim_cur: 8 << 20, rlim_max: 8 << 20 };
    unsafe {
        assert_eq!(libc::setrlimit(libc::RLIMIT_MEMLOCK, &limit), 0);
        assert!(libc::geteuid() != 0 || libc::setuid(65534) == 0);
    }
    let (both, len) = ((verbs.clone(), verbs.clone()), 16 << 20);

    let find = |ptr: *const u8| Ok(Some(tensor()).filter(|it| ptr == it.as_ptr()));
    let cache = unsafe { cache::explicit(both.clone()).device_memory(find) }.build().unwrap();
    let on_the_gpu = unsafe { Span::from_raw(tensor().as_ptr(), len) };
    let guard = cache.acquire(on_the_gpu, Access::default()).unwrap();
    assert_eq!(guard.keys().0.lkey(), 77);
    let host = vec![0_u8; len];
    drop(cache.acquire(&host[..4 << 20], Access::default()).unwrap());
    let error = cache.acquire(&host[..], Access::default()).unwrap_err();
    assert_says(error, ErrorKind::TooLarge, "max_bytes is 8 MiB");

    let gpu = Pool::builder(MockSource::device()).register(both.clone()).build().unwrap();
    gpu.reserve(len).initial(4).build().unwrap();
    let host = Pool::builder(Mmap::new()).register(both).build().unwrap();
    assert!(host.reserve(len).initial(4).build().is_err());

    // A registry erases the type of its sources' memory.
    let registry = Registry::builder().build();
    registry.add_source("gpu", MockSource::device()).unwrap();
    registry.add_registrar("nic", verbs).unwrap();
    let blocks = [(); 2].map(|()| registry.alloc(1, Hints::new().names(&["gpu", "nic"])).unwrap());
    assert!(registry.lookup(blocks[0].as_ptr()).unwrap().segment().len() > (8 << 20) / 32);
}

#[test]
#[cfg(feature = "cli")]
#[ignore = "needs rdma-core's header"]
fn info_tells_of_on_demand_paging_and_dma_buf() {
    if !with_library(Some(33)) {
        return;
    }
    let text = Command::new(env!("CARGO_BIN_EXE_pinpool")).arg("info").output().unwrap().stdout;
    let text = String::from_utf8(text).unwrap().split_whitespace().collect::<Vec<_>>().join(" ");
    let expected = "verbs yes fake0: registered 2 MiB on_demand_paging yes on fake0 \
        dma_buf no not on fake0 cure: to register GPU memory, use Linux 5.12, rdma-core 34";
    assert!(text.contains(expected), "{text}");
}
