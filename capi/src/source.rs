//! Sources: where a pool's segments come from.
#![allow(unsafe_code)]

use std::ffi::{c_char, c_int, c_void};
use std::ptr::{NonNull, null_mut};
use std::sync::Arc;

use pinpool::posix::Mmap;
use pinpool::settings::{Scope, Settings};
use pinpool::source::{BufferSource, Sharing};
use pinpool::{Allowances, Error, ErrorKind, Host, Memory, MemoryKind, Segment, Source, cuda};

use crate::args::{self, Context, growable, invalid, null};
use crate::error::{call, of_callback, pinpool_error, pinpool_status};
use crate::fallbacks::{Given, Unmet};
use crate::handle::{create, kind};
use crate::options::{
    self, PINPOOL_DEVICE_MEMORY, PINPOOL_DMA_BUF, PINPOOL_ENVIRONMENT, pinpool_flags,
};

/// Gives and takes back segments. Any number of pools may share one.
#[derive(Clone)]
pub struct pinpool_source {
    pub(crate) source: Arc<dyn Source<Memory = Host>>,
    pub(crate) is_device: bool,
    /// What it does about pages and placement. Any but an mmap source counts as doing nothing.
    mmap: Arc<Mmap>,
    pub(crate) unmet: Arc<Unmet>,
}
kind!(pinpool_source, Source);

impl pinpool_source {
    pub(crate) fn new(source: impl Source, is_device: bool) -> Self {
        let (source, mmap, unmet) = (Untyped { source, is_device }, Arc::default(), Arc::default());
        Self { source: Arc::new(source), is_device, mmap, unmet }
    }

    pub(crate) fn mmap(settings: &Settings, unmet: Unmet) -> Self {
        let mmap = settings.mmap(Mmap::new());
        Self { mmap: mmap.clone().into(), unmet: unmet.into(), ..Self::new(mmap, false) }
    }

    /// Adds what a pool with `settings` does not get over this source.
    pub(crate) fn note_unmet(&self, settings: &Settings, unmet: &mut Unmet) {
        let why = "the source that was given lacks it: give it to pinpool_source_mmap";
        unmet.add(settings.unmet_by(&self.mmap), why);
        let needless = settings.needing_release().filter(|_| !self.source.can_release());
        unmet.add(needless, "the source takes nothing back");
        let lost =
            self.unmet.pairs().filter(|(name, value)| settings.get(name).as_ref() != Some(value));
        unmet.add(lost, "it was given to the source, and is for another kind of handle");
    }
}

/// C has one type of pointer, so all memory passes for the host's.
struct Untyped<S> {
    source: S,
    is_device: bool,
}

// SAFETY: every call is forwarded. This crate makes no reference into a block, and `is_device`
// keeps it from copying one that the CPU cannot reach.
unsafe impl<M: Memory, S: Source<Memory = M>> Source for Untyped<S> {
    type Memory = Host;

    fn name(&self) -> &'static str {
        self.source.name()
    }

    fn page_size(&self) -> usize {
        self.source.page_size()
    }

    fn is_device(&self) -> bool {
        self.is_device
    }

    fn most_bytes(&self) -> usize {
        self.source.most_bytes()
    }

    fn allowances(&self) -> Allowances {
        self.source.allowances()
    }

    fn sharing(&self) -> Option<&dyn Sharing> {
        self.source.sharing()
    }

    fn acquire(&self, len: usize, align: usize) -> Result<Segment, Error> {
        self.source.acquire(len, align)
    }

    fn can_release(&self) -> bool {
        self.source.can_release()
    }

    unsafe fn release(&self, segment: &Segment) -> Result<(), Error> {
        self.source.release(segment)
    }
}

/// A source of the caller's own.
#[repr(C)]
pub struct pinpool_source_callbacks {
    /// The sizeof this struct.
    pub struct_size: usize,
    /// The first argument of each callback.
    pub context: *mut c_void,
    /// Sets `*address` to a segment that holds `*size` bytes at a multiple of `align`. It may be
    /// larger and start earlier: then it raises `*size` to match.
    pub acquire: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            size: *mut usize,
            align: usize,
            address: *mut *mut c_void,
        ) -> c_int,
    >,
    /// Takes a segment back. If NULL, pools keep their segments to the end.
    pub release: Option<
        unsafe extern "C" fn(context: *mut c_void, address: *mut c_void, size: usize) -> c_int,
    >,
    /// If not NULL, it is called last, once nothing uses the source.
    pub destroy: Option<unsafe extern "C" fn(context: *mut c_void)>,
    /// The power of two to which pools round their requests, or 0.
    pub page_size: usize,
}
growable!(pinpool_source_callbacks);

struct Callbacks {
    context: Context,
    acquire: unsafe extern "C" fn(*mut c_void, *mut usize, usize, *mut *mut c_void) -> c_int,
    release: Option<unsafe extern "C" fn(*mut c_void, *mut c_void, usize) -> c_int>,
    page_size: usize,
    kind: MemoryKind,
}

// SAFETY: the caller's callbacks give memory that is the pool's alone.
unsafe impl Source for Callbacks {
    type Memory = Host;

    fn name(&self) -> &'static str {
        "source callback"
    }

    fn page_size(&self) -> usize {
        self.page_size
    }

    fn acquire(&self, len: usize, align: usize) -> Result<Segment, Error> {
        let (mut size, mut address) = (len, null_mut());
        // SAFETY: the callback takes this context, and the pointers are valid.
        let result = unsafe { (self.acquire)(self.context.ptr, &mut size, align, &mut address) };
        of_callback(result, "cannot acquire a segment").map_err(|error| error.with_request(len))?;
        let ptr = NonNull::new(address.cast()).ok_or_else(|| {
            Error::new(ErrorKind::Exhausted, "it gave a NULL segment").with_request(len)
        })?;
        Ok(Segment::new(ptr, size).with_kind(self.kind).with_page_size(self.page_size))
    }

    fn can_release(&self) -> bool {
        self.release.is_some()
    }

    unsafe fn release(&self, segment: &Segment) -> Result<(), Error> {
        let release =
            self.release.map(|it| it(self.context.ptr, segment.as_ptr().cast(), segment.len()));
        of_callback(release.unwrap_or(0), "cannot release a segment")
    }
}

fn memory_kind(is_device: bool) -> MemoryKind {
    if is_device { MemoryKind::Device } else { MemoryKind::Host }
}

/// A source of private mappings. `settings`, which may be NULL, chooses huge pages, NUMA placement
/// and prefaulting. Flags: PINPOOL_ENVIRONMENT.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinpool_source_mmap(
    settings: *const c_char,
    flags: pinpool_flags,
    source: *mut *mut pinpool_source,
    error: *mut pinpool_error,
) -> pinpool_status {
    create(source, error, || {
        let [environment] = options::flags(flags, [PINPOOL_ENVIRONMENT])?;
        let settings = Given::read(settings, environment)?;
        Ok(pinpool_source::mmap(&settings.all, settings.outside(&[Scope::Source])))
    })
}

/// A source over the caller's memory, of any size and alignment, for one pool at a time. Only
/// pinpool_pool_prefill and the calls that zero or resize a block write to the memory. Flags: PINPOOL_DEVICE_MEMORY.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinpool_source_buffer(
    address: *mut c_void,
    size: usize,
    flags: pinpool_flags,
    source: *mut *mut pinpool_source,
    error: *mut pinpool_error,
) -> pinpool_status {
    create(source, error, || {
        let [is_device] = options::flags(flags, [PINPOOL_DEVICE_MEMORY])?;
        let ptr = NonNull::new(address.cast()).ok_or_else(|| null("address"))?;
        address
            .addr()
            .checked_add(size)
            .ok_or_else(|| invalid("the buffer passes the end of memory"))?;
        let segment = Segment::new(ptr, size).with_kind(memory_kind(is_device));
        Ok(pinpool_source::new(BufferSource::<Host>::from_segment(segment), is_device))
    })
}

/// Sets `*bytes` to the size of a buffer that holds `count` blocks of `size` bytes at `align`,
/// wherever it lies. A registrar that needs alignment takes up to twice its own on top.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinpool_buffer_size(
    count: usize,
    size: usize,
    align: usize,
    bytes: *mut usize,
    error: *mut pinpool_error,
) -> pinpool_status {
    call(error, || {
        let bytes = args::output(bytes, 0, "bytes")?;
        *bytes = BufferSource::size_for(count, size, args::alignment(align)).ok_or_else(|| {
            invalid("the size is zero, the alignment is no power of two, or the total overflows")
        })?;
        Ok(())
    })
}

/// A source that allocates in the caller's CUcontext, which must outlive it. It gives pinned host
/// memory, or the GPU's own. Flags: PINPOOL_DEVICE_MEMORY, and with it PINPOOL_DMA_BUF.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinpool_source_cuda(
    context: *mut c_void,
    flags: pinpool_flags,
    source: *mut *mut pinpool_source,
    error: *mut pinpool_error,
) -> pinpool_status {
    create(source, error, || {
        let [is_device, dma_buf] = options::flags(flags, [PINPOOL_DEVICE_MEMORY, PINPOOL_DMA_BUF])?;
        if dma_buf && !is_device {
            return Err(invalid("only device memory can be exported as a dma-buf"));
        }
        let context = cuda::Context::from_raw(context)?;
        if !is_device {
            return Ok(pinpool_source::new(cuda::HostSource::new(&context), false));
        }
        let device = cuda::DeviceSource::new(&context);
        Ok(pinpool_source::new(if dma_buf { device.with_dma_buf()? } else { device }, true))
    })
}

/// A source made of callbacks, which are copied. Flags: PINPOOL_DEVICE_MEMORY.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinpool_source_create(
    callbacks: *const pinpool_source_callbacks,
    flags: pinpool_flags,
    source: *mut *mut pinpool_source,
    error: *mut pinpool_error,
) -> pinpool_status {
    create(source, error, || {
        let [is_device] = options::flags(flags, [PINPOOL_DEVICE_MEMORY])?;
        let given = args::read(callbacks)?;
        let acquire = given.acquire.ok_or_else(|| null("acquire"))?;
        let page_size = given.page_size.max(1);
        if !page_size.is_power_of_two() {
            return Err(invalid("page_size is not a power of two"));
        }
        let context = Context { ptr: given.context, destroy: given.destroy };
        let callbacks = Callbacks {
            context,
            acquire,
            release: given.release,
            page_size,
            kind: memory_kind(is_device),
        };
        Ok(pinpool_source::new(callbacks, is_device))
    })
}
