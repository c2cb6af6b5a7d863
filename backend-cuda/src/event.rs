//! A CUDA event as a fence, which keeps a buffer from reuse until a stream is done with it.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::ptr;

use pinpool_core::{Error, ErrorKind, Fence};

use crate::Context;
use crate::driver::error;
use crate::sys::*;

/// A point in a stream, as a [`Fence`]: give it to a buffer's `retire`, or a pool's `fence`.
///
/// An event that the driver answers with an error never completes, so its buffer is withheld. In
/// a forked child every event is complete, since the GPU works on the parent's memory.
#[derive(Debug)]
pub struct Event {
    context: Context,
    raw: CUevent,
    is_owned: bool,
}

// SAFETY: the driver takes an event from any thread.
unsafe impl Send for Event {}
// SAFETY: the driver allows several threads to query one event at once.
unsafe impl Sync for Event {}

impl Event {
    /// An event that completes once the work now in `stream` has. It does not wait for the GPU.
    ///
    /// A stream that is being captured does its work only when the graph is launched, so it is refused
    /// with [`WrongState`](ErrorKind::WrongState), and its capture goes on.
    ///
    /// # Safety
    ///
    /// `stream` is a live `CUstream` of `context`, or null for its default stream.
    pub unsafe fn record(context: &Context, stream: *mut c_void) -> Result<Self, Error> {
        let (api, mut status) = (&context.driver().api, CU_STREAM_CAPTURE_STATUS_NONE);
        // SAFETY: the stream is live, and `status` is writable.
        let code = context.enter(|| unsafe { (api.cuStreamIsCapturing)(stream, &mut status) })?;
        if status != CU_STREAM_CAPTURE_STATUS_NONE || code == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT {
            return Err(error(ErrorKind::WrongState, "the stream is being captured in a graph")
                .with_cure("keep the buffer while the graph lives, or record after its launch"));
        }
        let (mut raw, flags) = (ptr::null_mut(), CU_EVENT_DISABLE_TIMING | CU_EVENT_BLOCKING_SYNC);
        // SAFETY: `raw` is writable.
        context.call("cannot create an event", |api| unsafe {
            (api.cuEventCreate)(&mut raw, flags)
        })?;
        let event = Self { context: context.clone(), raw, is_owned: true };
        context
            // SAFETY: the event is new, and this function requires a live stream of `context`.
            .call("cannot record an event", |api| unsafe { (api.cuEventRecord)(raw, stream) })?;
        Ok(event)
    }

    /// Borrows a `CUevent` that the caller has recorded. A null one is an error.
    ///
    /// # Safety
    ///
    /// The event belongs to `context`, and is not destroyed before the result is dropped.
    pub unsafe fn from_raw(context: &Context, event: *mut c_void) -> Result<Self, Error> {
        if event.is_null() {
            return Err(error(ErrorKind::InvalidArgument, "the event is null"));
        }
        Ok(Self { context: context.clone(), raw: event, is_owned: false })
    }

    /// Whether it has completed, or why the driver cannot say. It does not wait for the GPU.
    pub fn query(&self) -> Result<bool, Error> {
        let api = &self.context.driver().api;
        // SAFETY: the event is live.
        match self.context.enter(|| api.relaxed(|api| unsafe { (api.cuEventQuery)(self.raw) }))? {
            CUDA_ERROR_NOT_READY => Ok(false),
            code => api.check("cannot query an event", code).map(|()| true),
        }
    }
}

impl Fence for Event {
    fn is_complete(&mut self) -> bool {
        self.query().unwrap_or_else(|_| self.context.driver().is_inherited())
    }

    fn wait(&mut self) {
        // SAFETY: the event is live. After a failure `is_complete` goes on saying no.
        let _ = self.context.call("", |api| unsafe { (api.cuEventSynchronize)(self.raw) });
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        if self.is_owned {
            // SAFETY: `record` made it, and the driver lets a pending event be destroyed.
            let _ = self.context.release("", |api| unsafe { (api.cuEventDestroy_v2)(self.raw) });
        }
    }
}
