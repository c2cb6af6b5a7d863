//! Readies device memory for other devices: synchronous copies, and a dma-buf.
#![allow(unsafe_code)]

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::ptr;

use pinpool_core::{DmaBuf, Error, Segment};
use pinpool_os::page_size;

use crate::Context;
use crate::driver::Driver;
use crate::home::Home;
use crate::sys::*;

/// Makes a synchronous copy to the allocation at `addr` return only once a NIC can see its bytes.
pub(crate) fn synchronize_copies(context: &Context, addr: usize) {
    // SAFETY: the attribute is a boolean.
    let set = context.call("", |api| unsafe {
        let on = ptr::from_ref(&1_u32).cast();
        (api.cuPointerSetAttribute)(on, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, addr)
    });
    // Memory that `cuMemMap` made refuses the attribute.
    if set.is_err() {
        context.synchronize_all_copies();
    }
}

pub(crate) fn require_dma_buf(context: &Context) -> Result<(), Error> {
    context
        .require(CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED, "this GPU cannot export a dma-buf")
        .map_err(|error| {
            error.with_cure("use NVIDIA's open kernel modules, or a peer-memory driver")
        })
}

/// A new dma-buf of whole host pages.
pub(crate) fn export(context: &Context, addr: usize, len: usize) -> Result<OwnedFd, Error> {
    let (mut fd, kind) = (-1, CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD);
    // SAFETY: this type of handle is an `int`.
    context.call("cannot export a dma-buf", |api| unsafe {
        (api.cuMemGetHandleForAddressRange)((&raw mut fd).cast(), addr, len, kind, 0)
    })?;
    // SAFETY: the descriptor is new.
    Ok(unsafe { OwnedFd::from_raw_fd(fd) })
}

/// What a cache calls on a miss. The device that registers the dma-buf holds it from then on, so a
/// cached range costs no descriptor.
pub(crate) fn lend_dma_buf(range: &Segment, register: &mut dyn FnMut(DmaBuf)) {
    let home = Driver::get().ok().and_then(|driver| Home::of(driver, range.addr()));
    let Some(context) = home.and_then(|home| home.context(Context::asking())) else { return };
    synchronize_copies(&context, range.addr());
    let offset = range.addr() % page_size();
    let len = (offset + range.len()).next_multiple_of(page_size());
    if let Ok(fd) = export(&context, range.addr() - offset, len) {
        register(DmaBuf { fd: fd.as_raw_fd(), offset: offset as u64 });
    }
}
