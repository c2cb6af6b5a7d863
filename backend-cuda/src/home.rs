//! Finds a context in which the driver answers for some memory, which may be another GPU's.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::ptr;

use crate::Context;
use crate::driver::Driver;
use crate::sys::*;

#[derive(Clone, Copy)]
pub(crate) struct Home {
    driver: &'static Driver,
    raw: CUcontext,
    ordinal: u32,
}

impl Home {
    /// The memory at `addr` must stay while the result is used.
    pub(crate) fn of(driver: &'static Driver, addr: usize) -> Option<Self> {
        let (mut raw, mut ordinal) = (ptr::null_mut::<c_void>(), 0_u32);
        let mut which = [CU_POINTER_ATTRIBUTE_CONTEXT, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL];
        let mut values: [*mut c_void; 2] = [(&raw mut raw).cast(), (&raw mut ordinal).cast()];
        // SAFETY: each value is as large as its attribute.
        let code = unsafe {
            (driver.api.cuPointerGetAttributes)(2, which.as_mut_ptr(), values.as_mut_ptr(), addr)
        };
        (code == CUDA_SUCCESS).then_some(Self { driver, raw, ordinal })
    }

    /// Memory from `cuMemMap` or a stream's pool belongs to a GPU, and to no context.
    pub(crate) fn is_virtual(self) -> bool {
        self.raw.is_null()
    }

    /// The memory's own context. If it has none, `asking` if that is of its GPU, or else the GPU's
    /// primary one, unless that would have to be started.
    pub(crate) fn context(self, asking: Option<Context>) -> Option<Context> {
        if !self.is_virtual() {
            // SAFETY: a context's memory ends with it, and this memory stays.
            return unsafe { Context::from_raw(self.raw) }.ok();
        }
        let device = self.driver.device(self.ordinal).ok()?;
        let (mut flags, mut is_active) = (0, 0);
        // SAFETY: both results are writable.
        unsafe { (self.driver.api.cuDevicePrimaryCtxGetState)(device, &mut flags, &mut is_active) };
        asking
            .filter(|it| it.device() == device)
            .or_else(|| (is_active != 0).then(|| Context::primary(self.ordinal).ok())?)
    }
}
