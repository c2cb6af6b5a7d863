//! Sources of CUDA's own memory: pinned host memory, device memory, and the caller's device memory.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::os::fd::{AsRawFd, FromRawFd, IntoRawFd, OwnedFd};
use std::ptr;

use pinpool_core::source::BufferSource;
use pinpool_core::{Device, DmaBuf, Error, ErrorKind, Host, MemoryKind, Segment, Source};
use pinpool_os::page_size;

use crate::Context;
use crate::direct::{self, require_dma_buf};
use crate::driver::error;
use crate::sys::*;

/// The unit in which a GPU maps its memory for other devices. No host page is larger.
const GPU_PAGE: usize = 64 << 10;

/// Gives host memory that the driver allocates and pins, portable and mapped.
///
/// It cannot be placed on a NUMA node, survive a checkpoint or be used in a forked child. For
/// those, register ordinary memory with [`CudaHost`](crate::CudaHost).
#[derive(Clone, Debug)]
pub struct HostSource(Heap);

impl HostSource {
    /// A source that allocates in `context`.
    pub fn new(context: &Context) -> Self {
        Self(Heap { context: context.clone(), kind: MemoryKind::DriverHost, dma_buf: false })
    }
}

/// Gives a GPU's own memory. Its buffers have an address, and cannot be dereferenced.
///
/// The driver waits for running kernels before it frees memory, and so does whatever releases a segment.
#[derive(Clone, Debug)]
pub struct DeviceSource(Heap);

impl DeviceSource {
    /// A source that allocates in `context`.
    pub fn new(context: &Context) -> Self {
        Self(Heap { context: context.clone(), kind: MemoryKind::Device, dma_buf: false })
    }

    /// Exports each segment as a dma-buf, through which verbs registers it. That costs a file
    /// descriptor a segment. It is an error if the GPU or its driver cannot.
    pub fn with_dma_buf(self) -> Result<Self, Error> {
        require_dma_buf(&self.0.context)?;
        Ok(Self(Heap { dma_buf: true, ..self.0 }))
    }
}

macro_rules! heap_source {
    ($source:ty, $memory:ty) => {
        // SAFETY: each segment is a new allocation of that type of memory, in a context kept alive.
        unsafe impl Source for $source {
            type Memory = $memory;

            fn name(&self) -> &'static str {
                "cuda"
            }

            fn page_size(&self) -> usize {
                self.0.page_size()
            }

            fn acquire(&self, len: usize, align: usize) -> Result<Segment, Error> {
                self.0.acquire(len, align).map_err(|error| error.with_request(len))
            }

            unsafe fn release(&self, segment: &Segment) -> Result<(), Error> {
                // SAFETY: the segment is from this heap's `acquire`, and is no longer used.
                unsafe { self.0.release(segment) }
            }
        }
    };
}

heap_source!(HostSource, Host);
heap_source!(DeviceSource, Device);

/// One of the driver's two allocators. A segment's tag is the address that it returned.
#[derive(Clone, Debug)]
struct Heap {
    context: Context,
    kind: MemoryKind,
    dma_buf: bool,
}

impl Heap {
    fn page_size(&self) -> usize {
        if self.kind == MemoryKind::Device { GPU_PAGE } else { page_size() }
    }

    fn acquire(&self, len: usize, align: usize) -> Result<Segment, Error> {
        if len == 0 || !align.is_power_of_two() {
            let what = "the length is zero, or the alignment is not a power of two";
            return Err(error(ErrorKind::InvalidArgument, what));
        }
        let align = align.max(self.page_size());
        let len = len.checked_next_multiple_of(self.page_size());
        let len = len.filter(|len| len.saturating_add(align) <= isize::MAX as usize);
        let len =
            len.ok_or_else(|| error(ErrorKind::TooLarge, "no address space is that large"))?;

        // The driver takes no alignment, though large blocks mostly come well aligned.
        let mut base = self.allocate(len)?;
        if !base.is_multiple_of(align) {
            // SAFETY: it was just allocated.
            unsafe { self.free(base) }?;
            base = self.allocate(len + align)?;
        }
        self.describe(base, base.next_multiple_of(align), len).inspect_err(|_| {
            // SAFETY: no one has seen it. The first failure is the one to report.
            let _ = unsafe { self.free(base) };
        })
    }

    fn describe(&self, base: usize, start: usize, len: usize) -> Result<Segment, Error> {
        let segment = inside(&self.context, self.kind, start, len)?;
        let segment = segment.with_page_size(self.page_size()).with_tag(base);
        if !self.dma_buf {
            return Ok(segment);
        }
        let fd = direct::export(&self.context, start, len)?.into_raw_fd();
        Ok(segment.with_dma_buf(DmaBuf { fd, offset: 0 }))
    }

    fn allocate(&self, len: usize) -> Result<usize, Error> {
        let (mut device, mut host) = (0, ptr::null_mut::<c_void>());
        if self.kind == MemoryKind::Device {
            // SAFETY: `device` is writable.
            self.context.call("cannot allocate device memory", |api| unsafe {
                (api.cuMemAlloc_v2)(&mut device, len)
            })?;
            return Ok(device);
        }
        // SAFETY: `host` is writable.
        self.context.call("cannot allocate pinned host memory", |api| unsafe {
            (api.cuMemHostAlloc)(
                &mut host,
                len,
                CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP,
            )
        })?;
        Ok(host.expose_provenance())
    }

    /// # Safety
    ///
    /// `allocate` returned `base`, and nothing uses the memory.
    unsafe fn free(&self, base: usize) -> Result<(), Error> {
        // SAFETY: `base` is a live allocation of this kind, which nothing uses.
        self.context.release("cannot free memory", |api| unsafe {
            match self.kind {
                MemoryKind::Device => (api.cuMemFree_v2)(base),
                _ => (api.cuMemFreeHost)(ptr::with_exposed_provenance_mut(base)),
            }
        })
    }

    /// # Safety
    ///
    /// As [`Source::release`].
    unsafe fn release(&self, segment: &Segment) -> Result<(), Error> {
        // SAFETY: the tag is what `allocate` returned, and the unused segment owns its descriptor.
        // That goes last, so that a retry finds it open.
        unsafe {
            self.free(segment.tag())?;
            drop(segment.dma_buf().map(|buf| OwnedFd::from_raw_fd(buf.fd)));
        }
        Ok(())
    }
}

/// Describes a range that lies inside one allocation of `kind`, and readies it for other devices.
fn inside(context: &Context, kind: MemoryKind, start: usize, len: usize) -> Result<Segment, Error> {
    let whole = context.allocation(ptr::with_exposed_provenance(start))?;
    let whole = whole.filter(|whole| whole.kind() == kind && len > 0);
    let join =
        |whole: Segment| whole.join_chunks(start.saturating_add(len), |at| context.allocation(at));
    let whole = whole.map(join).transpose()?;
    let segment = whole.and_then(|whole| whole.slice(start.checked_sub(whole.addr())?, len));
    let segment = segment.ok_or_else(|| {
        let what = "the range is empty, or is not inside one allocation of the right kind";
        error(ErrorKind::InvalidArgument, what).with_request(len)
    })?;
    if kind == MemoryKind::Device {
        direct::synchronize_copies(context, start);
    }
    Ok(segment)
}

/// Gives device memory that the caller already has, as one segment, and never frees it.
#[derive(Debug)]
pub struct BorrowedSource {
    context: Context,
    whole: Segment,
    buffer: BufferSource<Device>,
    dma_buf: Option<OwnedFd>,
}

impl BorrowedSource {
    /// A source over the `len` bytes at the `CUdeviceptr` `ptr`. It is an error unless they lie
    /// inside one allocation of device memory, or in chunks that are mapped side by side. This calls the driver.
    ///
    /// # Safety
    ///
    /// The memory stays allocated, and is for this source's use alone, until the source is dropped.
    pub unsafe fn new(context: &Context, ptr: u64, len: usize) -> Result<Self, Error> {
        let whole = inside(context, MemoryKind::Device, ptr.try_into().unwrap_or(0), len)?;
        // SAFETY: the memory stays allocated and is this source's alone, as `new` requires.
        let buffer = unsafe { BufferSource::from_segment(whole) };
        Ok(Self { context: context.clone(), whole, buffer, dma_buf: None })
    }

    /// Exports the memory as a dma-buf, through which verbs registers it. It is an error if the GPU
    /// cannot, or if the address or the length is not a multiple of the host's page size.
    pub fn with_dma_buf(mut self) -> Result<Self, Error> {
        require_dma_buf(&self.context)?;
        if !(self.whole.addr() | self.whole.len()).is_multiple_of(page_size()) {
            return Err(error(ErrorKind::InvalidArgument, "a dma-buf must be whole pages")
                .with_limit("the page size", page_size()));
        }
        if self.dma_buf.is_none() {
            self.dma_buf =
                Some(direct::export(&self.context, self.whole.addr(), self.whole.len())?);
        }
        Ok(self)
    }
}

// SAFETY: the buffer source gives the memory to one holder at a time.
unsafe impl Source for BorrowedSource {
    type Memory = Device;

    fn name(&self) -> &'static str {
        "cuda"
    }

    fn acquire(&self, len: usize, align: usize) -> Result<Segment, Error> {
        let segment = self.buffer.acquire(len, align)?;
        let dma_buf = self.dma_buf.as_ref().map(|fd| DmaBuf { fd: fd.as_raw_fd(), offset: 0 });
        Ok(dma_buf.map_or(segment, |dma_buf| segment.with_dma_buf(dma_buf)))
    }

    unsafe fn release(&self, segment: &Segment) -> Result<(), Error> {
        // SAFETY: the segment is from `buffer`, and is no longer used.
        unsafe { self.buffer.release(segment) }
    }
}
