//! Compares a GPU's transfer rates from pageable memory and from pool buffers, checking the bytes.
//!
//! `cuda_copy [MIB [GPU]]` copies MIB (64) mebibytes each way, on GPU number GPU (0).

use std::error::Error;
use std::process::ExitCode;
use std::time::Instant;

use libloading::Library;
use pinpool::Pool;
use pinpool::cuda::{self, Context, CudaHost, DeviceSource, HostSource};
use pinpool::posix::Mmap;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const ROUNDS: usize = 10;

/// pinpool provides the memory, and leaves copies to whichever CUDA binding a program uses.
struct Copies {
    upload: unsafe extern "C" fn(*mut u8, *const u8, usize) -> u32,
    download: unsafe extern "C" fn(*mut u8, *const u8, usize) -> u32,
    synchronize: unsafe extern "C" fn() -> u32,
    _driver: Library,
}

impl Copies {
    fn load() -> Result<Self> {
        // SAFETY: these are the driver's signatures, with device pointers passed as pointers.
        unsafe {
            let driver = Library::new("libcuda.so.1")?;
            Ok(Self {
                upload: *driver.get(b"cuMemcpyHtoD_v2")?,
                download: *driver.get(b"cuMemcpyDtoH_v2")?,
                synchronize: *driver.get(b"cuCtxSynchronize")?,
                _driver: driver,
            })
        }
    }

    /// The best rate of `copy`, in GB/s.
    fn rate(&self, len: usize, copy: impl Fn() -> u32) -> Result<f64> {
        let mut best = 0.0_f64;
        for _ in 0..ROUNDS {
            let start = Instant::now();
            // SAFETY: it takes no arguments.
            match (copy(), unsafe { (self.synchronize)() }) {
                (0, 0) => best = best.max(len as f64 / start.elapsed().as_secs_f64() / 1e9),
                (code, later) => return Err(format!("the copy failed: {}", code.max(later)).into()),
            }
        }
        Ok(best)
    }

    /// # Safety
    ///
    /// `device` is as long as `host`.
    unsafe fn report(&self, name: &str, host: &mut [u8], device: *mut u8) -> Result<()> {
        let (len, pattern) = (host.len(), |index: usize| ((index + name.len()) % 251) as u8);
        host.iter_mut().enumerate().for_each(|(index, byte)| *byte = pattern(index));
        // SAFETY: `device` holds `len` bytes, and each copy is waited for.
        let up = self.rate(len, || unsafe { (self.upload)(device, host.as_ptr(), len) })?;
        host.fill(0);
        let to = host.as_mut_ptr();
        // SAFETY: both hold `len` bytes, and `host` is not read until the copies are over.
        let down = self.rate(len, || unsafe { (self.download)(to, device, len) })?;
        if host.iter().enumerate().any(|(index, &byte)| byte != pattern(index)) {
            return Err(format!("{name}: other bytes came back").into());
        }
        println!("{name:<22} {up:>7.1} GB/s to the GPU {down:>7.1} GB/s back");
        Ok(())
    }
}

fn run() -> Result<()> {
    let number = |index, default| {
        let given = std::env::args().nth(index).map_or(Ok(default), |text| text.parse::<u32>());
        given.map_err(|_| "usage: cuda_copy [MIB [GPU]]")
    };
    let (len, gpu) = ((number(1, 64)?.max(1) as usize).saturating_mul(1 << 20), number(2, 0)?);
    let context = Context::primary(gpu)?;
    println!("{} MiB on {}", len >> 20, cuda::devices()?[gpu as usize].name);

    let mut device = Pool::builder(DeviceSource::new(&context)).build()?.alloc(len)?;
    let registered = Pool::builder(Mmap::new()).register(CudaHost::new(&context)).build()?;
    let allocated = Pool::builder(HostSource::new(&context)).build()?;
    let (copies, device) = (Copies::load()?, device.as_mut_ptr());
    // SAFETY: every buffer has `len` bytes.
    context.enter(|| unsafe {
        copies.report("pageable", &mut vec![0; len], device)?;
        copies.report("pool, registered", &mut registered.alloc_zeroed(len, 4096)?, device)?;
        copies.report("pool, CUDA-allocated", &mut allocated.alloc_zeroed(len, 4096)?, device)
    })?
}

fn main() -> ExitCode {
    run()
        .inspect_err(|error| eprintln!("cuda_copy: {error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
