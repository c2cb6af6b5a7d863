//! Mappings at addresses that tests control, processes of their own, and a device that moves data.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{AsRawFd, FromRawFd};
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{LazyLock, Mutex};
use std::time::{Duration, Instant};
use std::{ptr, thread};

use io_uring::{opcode, types};
use pinpool::cache::{self, Cache, Guard, Span};
use pinpool::posix::IoUring;
use pinpool::testing::{MockKey, MockRegistrar, skip};
use pinpool::{Access, Registrar};

pub const LOCAL: Access = Access::LOCAL_WRITE;
pub const RW: i32 = libc::PROT_READ | libc::PROT_WRITE;
pub const ANON: i32 = libc::MAP_PRIVATE | libc::MAP_ANON;

pub fn page() -> usize {
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// 8 MiB of free addresses, which nothing else takes while they are unmapped: they lie at the
/// bottom of a large gap, and the kernel fills gaps from the top.
pub fn vacant() -> *mut u8 {
    const GAP: usize = if usize::BITS == 64 { 64 << 30 } else { 1 << 30 };
    static NEXT: LazyLock<AtomicUsize> = LazyLock::new(|| unsafe {
        let gap = libc::mmap(ptr::null_mut(), GAP, libc::PROT_NONE, ANON, -1, 0);
        assert_eq!(libc::munmap(gap, GAP), 0);
        AtomicUsize::new(gap.expose_provenance().next_multiple_of(4 << 20))
    });
    ptr::with_exposed_provenance_mut(NEXT.fetch_add(8 << 20, Relaxed))
}

pub fn try_map(at: *mut u8, len: usize, flags: i32, fd: i32) -> bool {
    unsafe { libc::mmap(at.cast(), len, RW, flags, fd, 0) == at.cast() }
}

pub fn map(at: *mut u8, len: usize) -> *mut u8 {
    assert!(try_map(at, len, ANON | libc::MAP_FIXED_NOREPLACE, -1));
    at
}

/// Goes around libc, as a program that no hook can see would.
pub fn unmap(at: *mut u8, len: usize) {
    assert_eq!(unsafe { libc::syscall(libc::SYS_munmap, at, len) }, 0);
}

pub fn memfd(len: usize) -> File {
    let file = unsafe { File::from_raw_fd(libc::memfd_create(c"cache".as_ptr(), 0)) };
    file.set_len(len as u64).unwrap();
    file
}

pub fn hold<K>(cache: &Cache<K>, at: *const u8, len: usize) -> Guard<'_, K> {
    cache.acquire(unsafe { Span::from_raw(at, len) }, LOCAL).unwrap()
}

pub fn touch(cache: &Cache<MockKey>, at: *const u8, len: usize) -> MockKey {
    *hold(cache, at, len).keys()
}

pub fn monitored<R: Registrar>(registrar: R) -> Option<Cache<R::Key>> {
    let cache = cache::monitored(registrar).build().unwrap();
    cache.monitor_error().map(skip).is_none().then_some(cache)
}

pub fn monitored_mock() -> Option<(MockRegistrar, Cache<MockKey>)> {
    let nic = MockRegistrar::new("nic");
    Some((nic.clone(), monitored(nic)?))
}

/// Runs the calling test again in a process of its own, under a watchdog, where it runs `body`.
pub fn alone(environment: &[(&str, &str)], body: impl FnOnce()) {
    const MARK: &str = "CACHE_TEST_IS_ALONE";
    if std::env::var_os(MARK).is_some() {
        return body();
    }
    let mut child = Command::new(std::env::current_exe().unwrap())
        .args(["--exact", thread::current().name().unwrap(), "--include-ignored", "--nocapture"])
        .envs(environment.iter().copied().chain([(MARK, "1")]))
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let deadline = Instant::now() + Duration::from_secs(300);
    while child.try_wait().unwrap().is_none() {
        if Instant::now() > deadline {
            child.kill().unwrap();
        }
        thread::sleep(Duration::from_millis(5));
    }
    let output = child.wait_with_output().unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && report.contains(" 1 passed"), "{}: {report}", output.status);
}

/// [`monitored_mock`] for a test that counts on hits, which other tests' events in flight could turn
/// into misses. It runs the test [`alone`], and is `None` outside that process.
pub fn monitored_mock_alone() -> Option<(MockRegistrar, Cache<MockKey>)> {
    let mut made = None;
    alone(&[], || made = monitored_mock());
    made
}

/// Starts `body` in a forked child, which exits with 0 unless it panics.
pub fn fork(body: impl FnOnce()) -> libc::pid_t {
    let child = unsafe { libc::fork() };
    if child == 0 {
        let failed = std::panic::catch_unwind(std::panic::AssertUnwindSafe(body)).is_err();
        unsafe { libc::_exit(failed.into()) }
    }
    assert!(child > 0);
    child
}

pub fn wait(child: libc::pid_t) -> i32 {
    let mut status = 0;
    assert_eq!(unsafe { libc::waitpid(child, &mut status, 0) }, child);
    status
}

/// What devices read from. No two offsets give the same bytes.
pub static PATTERN: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut bytes = vec![0; 1 << 20];
    fastrand::Rng::with_seed(1).fill(&mut bytes);
    bytes
});

/// Writes to memory through its key, and so to the pages that were pinned.
pub trait Device<K>: Sync {
    /// Fills the guard's range from `PATTERN[offset..]`.
    fn fill(&self, guard: &Guard<'_, K>, offset: usize);

    /// Whether every byte that the device writes through the cache arrives at `at`.
    fn reaches(&self, cache: &Cache<K>, at: *mut u8, len: usize) -> bool {
        let offset = fastrand::usize(..PATTERN.len() - len);
        let guard = hold(cache, at, len);
        self.fill(&guard, offset);
        unsafe { std::slice::from_raw_parts(at, len) == &PATTERN[offset..][..len] }
    }
}

pub struct Ring {
    ring: Mutex<io_uring::IoUring>,
    file: File,
}

impl Ring {
    pub fn open() -> Option<(Self, IoUring)> {
        let ring =
            io_uring::IoUring::new(8).map_err(|e| skip(format_args!("io_uring: {e}"))).ok()?;
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(&PATTERN).unwrap();
        let registrar = IoUring::new(&ring).unwrap();
        Some((Self { ring: Mutex::new(ring), file }, registrar))
    }
}

impl Ring {
    fn transfer(&self, entry: io_uring::squeue::Entry, len: usize) {
        let mut ring = self.ring.lock().unwrap();
        unsafe { ring.submission().push(&entry) }.unwrap();
        ring.submit_and_wait(1).unwrap();
        assert_eq!(ring.completion().next().unwrap().result(), len as i32);
    }

    /// Whether the device reads through the cache what the program wrote at `at`. Unlike a write, a
    /// read through a stale key harms nothing.
    pub fn reads(&self, cache: &Cache<u16>, at: *mut u8, len: usize) -> bool {
        let sent = &PATTERN[fastrand::usize(..PATTERN.len() - len)..][..len];
        unsafe { at.copy_from(sent.as_ptr(), len) };
        let (guard, mut file) = (hold(cache, at, len), memfd(0));
        let write =
            opcode::WriteFixed::new(types::Fd(file.as_raw_fd()), at, len as u32, *guard.keys());
        self.transfer(write.offset(0).build(), len);
        let mut seen = vec![0; len];
        file.read_exact(&mut seen).unwrap();
        seen == sent
    }
}

impl Device<u16> for Ring {
    fn fill(&self, guard: &Guard<'_, u16>, offset: usize) {
        let (file, len) = (types::Fd(self.file.as_raw_fd()), guard.len() as u32);
        let read = opcode::ReadFixed::new(file, guard.as_mut_ptr(), len, *guard.keys());
        self.transfer(read.offset(offset as u64).build(), guard.len());
    }
}
