//! Contexts, and making one current for the length of a call.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::ffi::c_void;
use std::fmt;
use std::panic::AssertUnwindSafe;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Weak};
use std::{mem, ptr};

use pinpool_core::{Error, ErrorKind};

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
    are_copies_synchronous: AtomicBool,
    owner: Option<AssertUnwindSafe<Box<dyn Send + Sync>>>,
}

// SAFETY: a context may be current on any number of threads.
unsafe impl Send for Inner {}
// SAFETY: the driver allows calls in one context from several threads at once.
unsafe impl Sync for Inner {}

impl Drop for Inner {
    fn drop(&mut self) {
        if self.driver.is_inherited() {
            // Its drop would call the driver.
            mem::forget(self.owner.take());
        } else if self.is_retained {
            // SAFETY: `primary` retained it.
            self.driver
                .api
                .relaxed(|api| unsafe { (api.cuDevicePrimaryCtxRelease_v2)(self.device) });
        }
    }
}

thread_local!(static ASKING: Cell<Weak<Inner>> = const { Cell::new(Weak::new()) });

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
        let code =
            driver.api.relaxed(|api| unsafe { (api.cuDevicePrimaryCtxRetain)(&mut raw, device) });
        driver.api.check("cannot retain the primary context", code)?;
        let (are_copies_synchronous, owner) = Default::default();
        Ok(Self(Arc::new(Inner {
            driver,
            raw,
            device,
            is_retained: true,
            are_copies_synchronous,
            owner,
        })))
    }

    /// Borrows the caller's `CUcontext`, from any binding. A null one is an error.
    ///
    /// # Safety
    ///
    /// The context is not destroyed until every clone of the result, and everything made from it,
    /// is gone.
    pub unsafe fn from_raw(context: *mut c_void) -> Result<Self, Error> {
        // SAFETY: the caller keeps the context for as long as an owner would.
        unsafe { Self::from_raw_with_owner(context, ()) }
    }

    /// [`from_raw`](Self::from_raw), and keeps `owner` until the last registration, segment and event
    /// is gone. So the order of your drops does not matter. A forked child never drops it.
    ///
    /// # Safety
    ///
    /// The context is not destroyed while `owner` lives.
    pub unsafe fn from_raw_with_owner(
        context: *mut c_void,
        owner: impl Send + Sync + 'static,
    ) -> Result<Self, Error> {
        if context.is_null() {
            return Err(error(ErrorKind::InvalidArgument, "the context is null"));
        }
        let (driver, mut device) = (Driver::get()?, 0);
        let _pushed = Pushed::new(driver, context)?;
        driver
            .api
            // SAFETY: `device` is writable.
            .check("cannot find the GPU", unsafe { (driver.api.cuCtxGetDevice)(&mut device) })?;
        Ok(Self(Arc::new(Inner {
            driver,
            raw: context,
            device,
            is_retained: false,
            are_copies_synchronous: AtomicBool::new(false),
            owner: Some(AssertUnwindSafe(Box::new(owner))),
        })))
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

    /// Makes every synchronous copy in this context wait for its bytes to land. A driver before 12.1
    /// cannot.
    pub(crate) fn synchronize_all_copies(&self) {
        if !self.0.are_copies_synchronous.load(Acquire) {
            let mut flags = 0;
            // SAFETY: `flags` is writable.
            let _ = self.call("", |api| unsafe {
                match (api.cuCtxGetFlags)(&mut flags) {
                    CUDA_SUCCESS if flags & CU_CTX_SYNC_MEMOPS == 0 => {
                        (api.cuCtxSetFlags)(flags | CU_CTX_SYNC_MEMOPS)
                    }
                    code => code,
                }
            });
            self.0.are_copies_synchronous.store(true, Release);
        }
    }

    /// Makes one call of the driver in this context, which leaves any capture of a graph alone.
    pub(crate) fn call(
        &self,
        what: &'static str,
        call: impl FnOnce(&Api) -> CUresult,
    ) -> Result<(), Error> {
        let api = &self.0.driver.api;
        api.check(what, self.enter(|| api.relaxed(call))?)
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

    /// Notes that a cache on this thread is asking in this context.
    pub(crate) fn note_asking(&self) {
        let _ = ASKING.try_with(|asking| asking.set(Arc::downgrade(&self.0)));
    }

    /// The context that was noted last, for the miss that follows.
    pub(crate) fn asking() -> Option<Self> {
        ASKING.try_with(Cell::take).ok()?.upgrade().map(Self)
    }

    pub(crate) fn device(&self) -> CUdevice {
        self.0.device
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
