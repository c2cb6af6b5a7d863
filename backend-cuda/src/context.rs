//! Contexts, and making one current for the length of a call.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::fmt;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use pinpool_core::{Error, ErrorKind, MemoryKind, Segment};

use crate::driver::{Driver, error};
use crate::sys::*;

/// A CUDA context. Clones share it, and each source, registrar and event keeps it alive.
///
/// In a forked child it refuses new work, and releases nothing.
#[derive(Clone)]
pub struct Context(Arc<Inner>);

struct Inner {
    driver: &'static Driver,
    raw: CUcontext,
    device: CUdevice,
    is_retained: bool,
}

// SAFETY: a context may be current on any number of threads.
unsafe impl Send for Inner {}
// SAFETY: the driver allows calls in one context from several threads at once.
unsafe impl Sync for Inner {}

impl Drop for Inner {
    fn drop(&mut self) {
        if self.is_retained && !self.driver.is_inherited() {
            // SAFETY: `primary` retained it.
            unsafe { (self.driver.api.cuDevicePrimaryCtxRelease_v2)(self.device) };
        }
    }
}

/// Puts the thread's previous context back, on a panic too.
struct Pushed(&'static Api);

impl Pushed {
    fn new(driver: &'static Driver, raw: CUcontext) -> Result<Self, Error> {
        if driver.is_inherited() {
            let what = "the context belongs to the parent of this process";
            return Err(error(ErrorKind::WrongThread, what));
        }
        driver
            .api
            // SAFETY: every caller holds the context live.
            .check("cannot enter the context", unsafe { (driver.api.cuCtxPushCurrent_v2)(raw) })?;
        Ok(Self(&driver.api))
    }
}

impl Drop for Pushed {
    fn drop(&mut self) {
        // SAFETY: `new` pushed on this thread.
        unsafe { (self.0.cuCtxPopCurrent_v2)(&mut ptr::null_mut()) };
    }
}

impl Context {
    /// The primary context of GPU number `ordinal`, which is the one that CUDA's runtime API uses.
    /// This loads the driver if need be, and can take seconds.
    pub fn primary(ordinal: u32) -> Result<Self, Error> {
        let driver = Driver::get()?;
        let (device, mut raw) = (driver.device(ordinal)?, ptr::null_mut());
        // SAFETY: `raw` is writable.
        let code = unsafe { (driver.api.cuDevicePrimaryCtxRetain)(&mut raw, device) };
        driver.api.check("cannot retain the primary context", code)?;
        Ok(Self(Arc::new(Inner { driver, raw, device, is_retained: true })))
    }

    /// Borrows the caller's `CUcontext`, from any binding. A null one is an error.
    ///
    /// # Safety
    ///
    /// The context is not destroyed until every clone of the result, and everything made from it,
    /// is gone.
    pub unsafe fn from_raw(context: *mut c_void) -> Result<Self, Error> {
        if context.is_null() {
            return Err(error(ErrorKind::InvalidArgument, "the context is null"));
        }
        let (driver, mut device) = (Driver::get()?, 0);
        let _pushed = Pushed::new(driver, context)?;
        driver
            .api
            // SAFETY: `device` is writable.
            .check("cannot find the GPU", unsafe { (driver.api.cuCtxGetDevice)(&mut device) })?;
        Ok(Self(Arc::new(Inner { driver, raw: context, device, is_retained: false })))
    }

    /// The `CUcontext`.
    pub fn as_raw(&self) -> *mut c_void {
        self.0.raw
    }

    /// Runs `work` with this context current on the calling thread, and then puts the previous one
    /// back. It costs two calls of the driver.
    pub fn enter<T>(&self, work: impl FnOnce() -> T) -> Result<T, Error> {
        let _pushed = Pushed::new(self.0.driver, self.0.raw)?;
        Ok(work())
    }

    /// The whole CUDA allocation that holds `ptr`, with its kind and its buffer id, or `None` for
    /// memory that CUDA does not know. Pinned host memory is [`MemoryKind::DriverHost`], whoever
    /// pinned it. Managed memory is an error, as its pages move. This calls the driver.
    pub fn allocation(&self, ptr: *const u8) -> Result<Option<Segment>, Error> {
        let (mut kind, mut managed, mut id, mut start, mut len) =
            (0_u32, 0_u32, 0_u64, 0_usize, 0_usize);
        let mut which = [
            CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
            CU_POINTER_ATTRIBUTE_IS_MANAGED,
            CU_POINTER_ATTRIBUTE_BUFFER_ID,
            CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
            CU_POINTER_ATTRIBUTE_RANGE_SIZE,
        ];
        let mut values: [*mut c_void; 5] = [
            (&raw mut kind).cast(),
            (&raw mut managed).cast(),
            (&raw mut id).cast(),
            (&raw mut start).cast(),
            (&raw mut len).cast(),
        ];
        // SAFETY: each value is as large as its attribute.
        self.call("cannot look up a pointer", |api| unsafe {
            (api.cuPointerGetAttributes)(5, which.as_mut_ptr(), values.as_mut_ptr(), ptr.addr())
        })?;
        let kind = match kind {
            _ if managed != 0 => {
                return Err(error(ErrorKind::Unsupported, "managed memory cannot be registered"));
            }
            CU_MEMORYTYPE_DEVICE => MemoryKind::Device,
            CU_MEMORYTYPE_HOST => MemoryKind::DriverHost,
            _ => return Ok(None),
        };
        let start = NonNull::new(ptr.cast_mut().with_addr(start));
        Ok(start.map(|start| Segment::new(start, len).with_kind(kind).with_allocation_id(id)))
    }

    /// [`allocation`](Self::allocation) for device memory alone, as a cache needs it:
    /// `.device_memory(move |ptr| context.device_allocation(ptr))`. Host memory is left to the
    /// cache's own way of watching, since CUDA gives a buffer id to what the cache itself pins.
    pub fn device_allocation(&self, ptr: *const u8) -> Result<Option<Segment>, Error> {
        Ok(self.allocation(ptr)?.filter(|whole| whole.kind() == MemoryKind::Device))
    }

    /// Makes one call of the driver in this context.
    pub(crate) fn call(
        &self,
        what: &'static str,
        call: impl FnOnce(&Api) -> CUresult,
    ) -> Result<(), Error> {
        let api = &self.0.driver.api;
        api.check(what, self.enter(|| call(api))?)
    }

    /// [`call`](Self::call) for giving something back, which is done already in a forked child, or
    /// once the driver has shut down at exit.
    pub(crate) fn release(
        &self,
        what: &'static str,
        call: impl FnOnce(&Api) -> CUresult,
    ) -> Result<(), Error> {
        match self.call(what, call) {
            Err(error) if error.code() == Some(CUDA_ERROR_DEINITIALIZED as i32) => Ok(()),
            Err(_) if self.driver().is_inherited() => Ok(()),
            other => other,
        }
    }

    pub(crate) fn driver(&self) -> &'static Driver {
        self.0.driver
    }

    /// An error that says `lack` unless the GPU has the attribute `feature`.
    pub(crate) fn require(
        &self,
        feature: CUdevice_attribute,
        lack: &'static str,
    ) -> Result<(), Error> {
        match self.enter(|| self.0.driver.attribute(self.0.device, feature))? {
            Some(1..) => Ok(()),
            _ => Err(error(ErrorKind::Unsupported, lack)),
        }
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Context").field(&self.0.raw).finish()
    }
}
