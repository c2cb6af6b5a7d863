//! Puts the fake where the backend looks for a driver, and calls the driver behind its back.

use std::ffi::{CStr, c_char, c_void};
use std::fs;
use std::io::Write;
use std::process::Command;
use std::ptr::{self, NonNull};
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use libloading::Library;
use pinpool_core::Segment;
use pinpool_core::cache::Span;
use pinpool_cuda::Context;

/// Calls a function of the driver or of the fake, by name, with the argument types given.
macro_rules! driver {
    ($name:ident($($value:expr => $type:ty),*)) => { driver!($name($($value => $type),*) -> i32) };
    ($name:ident($($value:expr => $type:ty),*) -> $result:ty) => {
        $crate::rig::symbol::<extern "C" fn($($type),*) -> $result>(stringify!($name))($($value),*)
    };
}
pub(crate) use driver;

/// Calls the driver in the rig's context, and asserts that it succeeds.
macro_rules! must {
    ($rig:expr, $name:ident $arguments:tt) => {
        assert_eq!($rig.gpu.enter(|| $crate::rig::driver!($name $arguments)), Ok(0), stringify!($name))
    };
}
pub(crate) use must;

/// Prints what the driver was seen to do, for the report of `tests/gpu-kit`.
macro_rules! answer {
    ($($words:tt)*) => { println!("answer: {}", format_args!($($words)*)) };
}
pub(crate) use answer;

pub const MIB: usize = 1 << 20;

pub fn on_gpu() -> bool {
    unsafe { DRIVER.get::<extern "C" fn()>(b"fake_live") }.is_err()
}

/// The loader answers a later request for `libcuda.so.1` with the library that has that soname.
pub static DRIVER: LazyLock<Library> = LazyLock::new(|| {
    if std::env::var_os("CUDA_TEST_INSTALLED_DRIVER").is_some() {
        return unsafe { Library::new("libcuda.so.1") }.unwrap();
    }
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let path = folder.path().join("fake.so");
    let mut cc = Command::new("cc");
    cc.args(["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o"]).arg(&path);
    cc.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cuda_backend/fake/driver.c"));
    assert!(cc.status().unwrap().success());
    unsafe { Library::new(path) }.unwrap()
});

pub fn symbol<F: Copy>(name: &str) -> F {
    *unsafe { DRIVER.get(name.as_bytes()) }.unwrap()
}

/// One test's turn with the driver. At its end nothing is left there, and no context is current.
pub struct Rig {
    pub gpu: Context,
    _turn: MutexGuard<'static, ()>,
}

impl Rig {
    pub fn new() -> Self {
        static TURN: Mutex<()> = Mutex::new(());
        let turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        LazyLock::force(&DRIVER);
        Self { gpu: Context::primary(0).unwrap(), _turn: turn }
    }

    /// For a test that steers the driver, which a real one does not allow.
    pub fn fake() -> Option<Self> {
        if on_gpu() {
            let _ = writeln!(std::io::stderr(), "skipped: it needs the fake driver");
        }
        (!on_gpu()).then(Self::new)
    }

    pub fn upload(&self, to: u64, from: &[u8]) -> i32 {
        let copy =
            || driver!(cuMemcpyHtoD_v2(to => u64, from.as_ptr() => *const u8, from.len() => usize));
        self.gpu.enter(copy).unwrap()
    }

    pub fn download(&self, from: u64, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        let copy =
            || driver!(cuMemcpyDtoH_v2(bytes.as_mut_ptr() => *mut u8, from => u64, len => usize));
        assert_eq!(self.gpu.enter(copy).unwrap(), 0);
        bytes
    }

    /// The last byte that the program's own copy from `from` brings to the GPU, or the copy's error.
    pub fn copied(&self, from: *const u8, len: usize) -> Result<u8, i32> {
        let device = self.allocate(len);
        let copy = || driver!(cuMemcpyHtoD_v2(device => u64, from => *const u8, len => usize));
        let result = match self.gpu.enter(copy).unwrap() {
            0 => Ok(self.download(device + len as u64 - 1, 1)[0]),
            code => Err(code),
        };
        self.free(device);
        result
    }

    pub fn allocate(&self, len: usize) -> u64 {
        let mut device = 0;
        must!(self, cuMemAlloc_v2(&mut device => *mut u64, len => usize));
        device
    }

    pub fn free(&self, device: u64) {
        must!(self, cuMemFree_v2(device => u64));
    }

    /// A stream that does not wait for the default one.
    pub fn stream(&self) -> *mut c_void {
        let mut stream = ptr::null_mut();
        must!(self, cuStreamCreate(&mut stream => *mut *mut c_void, 1 => u32));
        stream
    }

    pub fn has_dma_buf(&self) -> bool {
        pinpool_cuda::devices().unwrap()[0].dma_buf
    }

    pub fn is_pinned(&self, ptr: *const u8) -> bool {
        self.gpu.allocation(ptr).unwrap().is_some()
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            assert!(current().is_null());
            assert!(on_gpu() || live() == 1, "{} things were left in the driver", live() - 1);
        }
    }
}

pub fn current() -> *mut c_void {
    let mut context = ptr::null_mut();
    assert_eq!(driver!(cuCtxGetCurrent(&mut context => *mut *mut c_void)), 0);
    context
}

/// The dma-bufs that this process has open.
pub fn dma_bufs() -> usize {
    let targets = fs::read_dir("/proc/self/fd").unwrap().flat_map(|fd| fs::read_link(fd?.path()));
    targets.filter(|target| target.to_string_lossy().contains("dmabuf")).count()
}

pub fn span<'a>(addr: u64, len: usize) -> Span<'a> {
    unsafe { Span::from_raw(ptr::with_exposed_provenance(addr as usize), len) }
}

pub fn live() -> i32 {
    driver!(fake_live())
}

pub fn fail(function: &CStr, nth: i32, code: u32) {
    driver!(fake_fail(function.as_ptr() => *const c_char, nth => i32, code => u32) -> ());
}

pub fn page() -> usize {
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// Anonymous memory, counted in pages.
pub struct Pages(Segment);

impl Pages {
    pub fn new(count: usize) -> Self {
        let (rights, kind) =
            (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANON);
        let start = unsafe { libc::mmap(ptr::null_mut(), count * page(), rights, kind, -1, 0) };
        assert_ne!(start, libc::MAP_FAILED);
        Self(Segment::new(NonNull::new(start.cast()).unwrap(), count * page()))
    }

    pub fn range(&self, pages: std::ops::Range<usize>) -> Segment {
        self.0.slice(pages.start * page(), pages.len() * page()).unwrap()
    }

    pub fn at(&self, page: usize) -> *mut u8 {
        self.range(page..page).as_ptr()
    }

    pub fn fill(&self, byte: u8) {
        unsafe { self.0.as_ptr().write_bytes(byte, self.0.len()) };
    }

    /// Puts new pages at the same addresses.
    pub fn replace(&self) {
        let (rights, kind) =
            (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANON);
        let start = self.0.as_ptr().cast();
        assert_eq!(
            unsafe { libc::mmap(start, self.0.len(), rights, kind | libc::MAP_FIXED, -1, 0) },
            start
        );
    }

    pub fn forbid_writes(&self) {
        assert_eq!(
            unsafe { libc::mprotect(self.0.as_ptr().cast(), self.0.len(), libc::PROT_READ) },
            0
        );
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        unsafe { libc::munmap(self.0.as_ptr().cast(), self.0.len()) };
    }
}
