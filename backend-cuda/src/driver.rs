//! Loading the driver, listing its GPUs, and turning its codes into errors.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_int};
use std::ptr;

use pinpool_core::{Error, ErrorKind};
use pinpool_os::library::Library;
use pinpool_os::{PerProcess, Process};

use crate::sys::*;

pub(crate) fn error(kind: ErrorKind, what: &'static str) -> Error {
    Error::new(kind, what).with_backend("cuda")
}

/// The initialised driver of one process. It is never unloaded, as it has threads of its own.
pub(crate) struct Driver {
    pub(crate) api: Api,
    owner: Process,
}

impl Driver {
    /// A failure is not remembered.
    pub(crate) fn get() -> Result<&'static Self, Error> {
        static LOADED: PerProcess<Driver> = PerProcess::new();
        LOADED.get_or_try_init(Self::load)
    }

    fn load() -> Result<Self, Error> {
        // SAFETY: the library of this name is the CUDA driver, which is made to be loaded so.
        let api = unsafe { Library::open("cuda", "libcuda.so.1").map(|it| Api::of(&it)) };
        let api = api.map_err(|error| {
            error.with_cure("install NVIDIA's driver, or put its folder in LD_LIBRARY_PATH")
        })?;
        // SAFETY: the call takes no pointer, and its flags must be zero.
        api.check("cannot start the driver", unsafe { (api.cuInit)(0) })?;
        Ok(Self { api, owner: Process::current() })
    }

    pub(crate) fn is_inherited(&self) -> bool {
        !self.owner.is_current()
    }

    pub(crate) fn device(&self, ordinal: u32) -> Result<CUdevice, Error> {
        let mut device = 0;
        // SAFETY: `device` is writable.
        let code = unsafe { (self.api.cuDeviceGet)(&mut device, ordinal.try_into().unwrap_or(-1)) };
        if code == CUDA_ERROR_INVALID_DEVICE || code == CUDA_ERROR_INVALID_VALUE {
            return Err(error(ErrorKind::NotFound, "no such GPU")
                .with_detail(ordinal)
                .with_count_limit("the number of GPUs", self.count()? as usize)
                .with_code(code as i32));
        }
        self.api.check("cannot find the GPU", code).map(|()| device)
    }

    fn count(&self) -> Result<u32, Error> {
        let mut count = 0;
        self.api
            // SAFETY: `count` is writable.
            .check("cannot count the GPUs", unsafe { (self.api.cuDeviceGetCount)(&mut count) })?;
        Ok(count as u32)
    }

    /// `None` if this driver is too old to know the attribute.
    pub(crate) fn attribute(&self, device: CUdevice, which: CUdevice_attribute) -> Option<c_int> {
        let mut value = 0;
        // SAFETY: `value` is writable.
        let code = unsafe { (self.api.cuDeviceGetAttribute)(&mut value, which, device) };
        (code == CUDA_SUCCESS).then_some(value)
    }
}

impl Api {
    /// Makes `call` in the relaxed capture mode. In the default one, many calls fail while any
    /// thread captures a graph, and spoil its capture too.
    pub(crate) fn relaxed<T>(&self, call: impl FnOnce(&Self) -> T) -> T {
        let mut mode = CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: `mode` is a valid mode, and writable.
        let mut exchange = || unsafe { (self.cuThreadExchangeStreamCaptureMode)(&mut mode) };
        let is_exchanged = exchange() == CUDA_SUCCESS;
        let result = call(self);
        if is_exchanged {
            exchange();
        }
        result
    }

    #[inline]
    pub(crate) fn check(&self, what: &'static str, code: CUresult) -> Result<(), Error> {
        if code == CUDA_SUCCESS { Ok(()) } else { Err(self.explain(what, code)) }
    }

    #[cold]
    fn explain(&self, what: &'static str, code: CUresult) -> Error {
        use ErrorKind::*;
        let (kind, cure) = match code {
            CUDA_ERROR_INVALID_VALUE | CUDA_ERROR_INVALID_CONTEXT => (InvalidArgument, ""),
            CUDA_ERROR_OUT_OF_MEMORY => (Exhausted, "free some buffers, or trim the pool"),
            CUDA_ERROR_NOT_INITIALIZED => {
                (WrongState, "a child cannot use CUDA if its parent did before the fork")
            }
            CUDA_ERROR_STUB_LIBRARY => (
                NotFound,
                "this libcuda is the toolkit's stub: take its folder out of LD_LIBRARY_PATH",
            ),
            CUDA_ERROR_DEVICE_UNAVAILABLE => (
                Busy,
                "another process has the GPU to itself, or its compute mode forbids it: see `nvidia-smi`",
            ),
            CUDA_ERROR_NO_DEVICE => (NotFound, "no GPU is visible: check CUDA_VISIBLE_DEVICES"),
            CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED => {
                (AlreadyExists, "someone else has pinned some of it, and it is theirs to unpin")
            }
            CUDA_ERROR_NOT_PERMITTED => (PermissionDenied, ""),
            CUDA_ERROR_NOT_SUPPORTED => (Unsupported, ""),
            CUDA_ERROR_SYSTEM_DRIVER_MISMATCH => {
                (Incompatible, "make libcuda and the kernel module the same version")
            }
            CUDA_ERROR_SYSTEM_NOT_READY => {
                (WrongState, "start NVIDIA's fabric manager, in the driver's own version")
            }
            CUDA_ERROR_COMPAT_NOT_SUPPORTED_ON_DEVICE => (
                Incompatible,
                "this GPU cannot use the cuda-compat libcuda: remove it, or upgrade the kernel module",
            ),
            _ => (Backend, ""),
        };
        let error = error(kind, what).with_code(code as i32).with_cure(cure);
        let mut name = ptr::null();
        // SAFETY: `name` is writable, and becomes a static string unless it stays null.
        unsafe {
            (self.cuGetErrorName)(code, &mut name);
            if name.is_null() {
                error
            } else {
                error.with_detail(CStr::from_ptr(name).to_string_lossy())
            }
        }
    }
}

/// A GPU.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// Its number, for [`Context::primary`](crate::Context::primary).
    pub ordinal: u32,
    /// Its model.
    pub name: String,
    /// The nearest NUMA node, if the driver knows one.
    pub numa_node: Option<u32>,
    /// Whether it can export its memory as a dma-buf. If not, a NIC needs a peer-memory driver.
    pub dma_buf: bool,
}

/// Lists the GPUs. With no driver or no GPU, the error says which.
///
/// The first call loads and starts the driver, which can take seconds.
///
/// ```
/// match pinpool_cuda::devices() {
///     Ok(gpus) => println!("{} GPUs", gpus.len()),
///     Err(why) => println!("no CUDA here: {why}"),
/// }
/// ```
pub fn devices() -> Result<Vec<DeviceInfo>, Error> {
    let driver = Driver::get()?;
    let describe = |ordinal| {
        let (device, mut name) = (driver.device(ordinal)?, [0_u8; 256]);
        // SAFETY: the driver writes at most 255 bytes.
        let code = unsafe { (driver.api.cuDeviceGetName)(name.as_mut_ptr().cast(), 255, device) };
        driver.api.check("cannot name the GPU", code)?;
        let name = CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into();
        let node = driver.attribute(device, CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID);
        let numa_node = node.and_then(|node| node.try_into().ok());
        let dma_buf = driver.attribute(device, CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED) > Some(0);
        Ok(DeviceInfo { ordinal, name, numa_node, dma_buf })
    };
    (0..driver.count()?).map(describe).collect()
}

/// The newest CUDA version that the driver supports, as 1000 × major + 10 × minor. The first call
/// loads and starts the driver.
pub fn driver_version() -> Result<u32, Error> {
    let (api, mut version) = (&Driver::get()?.api, 0);
    // SAFETY: `version` is writable.
    api.check("cannot read the version", unsafe { (api.cuDriverGetVersion)(&mut version) })?;
    Ok(version as u32)
}
