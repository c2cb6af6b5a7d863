//! The registrar that pins host memory for GPUs.

mod key;
mod pins;

use std::sync::atomic::Ordering::Relaxed;

pub use key::{CudaKey, Piece};
use pinpool_core::registrar::Limits;
use pinpool_core::{Access, Allowances, Error, ErrorKind, MemoryKind, Registrar, Segment};
use pinpool_os::page_size;
use pins::Pins;

use crate::Context;
use crate::driver::error;
use crate::sys::*;

/// The driver's list of a pin's pages must fit one allocation of the kernel, which fails at 512 GiB.
const LARGEST_PIN: u64 = (512 << 30) - (2 << 20);

/// Pins host memory, so that copies to and from a GPU are fast and asynchronous, and kernels can
/// address it. Its key is a [`CudaKey`].
///
/// The driver pins a page only once. Where registrations made here overlap, they share a counted
/// pin, all of which must stay mapped until its last holder is done. Only segments with the same tag
/// and allocation id share. A cache tags each of its own apart, so nothing inherits its pin of memory
/// that has since been unmapped. Any other overlap is an error, and a range that someone else
/// pinned is never unpinned.
///
/// Memory that CUDA allocated needs no pin, and just gets a key. So does memory that the program has pinned
/// itself, for a cache's guard, during which it must stay pinned. One pin is less than 512 GiB.
///
/// All `CudaHost`s share one lock, and allocate under it. So if the global allocator is a pool
/// registered with one, no other pool or cache in the process may use one.
#[derive(Clone, Debug)]
pub struct CudaHost {
    context: Context,
    flags: u32,
}

/// The options of a [`CudaHost`] registrar.
#[derive(Clone, Debug)]
#[must_use]
pub struct CudaHostBuilder(CudaHost);

#[allow(unsafe_code)]
impl CudaHost {
    /// A registrar whose pins are portable and mapped.
    pub fn new(context: &Context) -> Self {
        let flags = CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP;
        Self { context: context.clone(), flags }
    }

    /// Starts a registrar with options.
    pub fn builder(context: &Context) -> CudaHostBuilder {
        CudaHostBuilder(Self::new(context))
    }

    /// Where kernels of this context find the pinned byte at `ptr`.
    fn mapping(&self, ptr: *mut u8) -> Result<Option<u64>, Error> {
        if self.flags & CU_MEMHOSTREGISTER_DEVICEMAP == 0 {
            return Ok(None);
        }
        let mut device = 0;
        // SAFETY: `device` is writable.
        self.context.call("cannot map host memory for the GPU", |api| unsafe {
            (api.cuMemHostGetDevicePointer_v2)(&mut device, ptr.cast(), 0)
        })?;
        Ok(Some(device as u64))
    }

    /// # Safety
    ///
    /// As [`Registrar::register`].
    unsafe fn pin(&self, segment: &Segment, access: Access) -> Result<CudaKey, Error> {
        if !(segment.addr() | segment.len()).is_multiple_of(page_size()) {
            return Err(error(ErrorKind::InvalidArgument, "the range is not whole pages")
                .with_limit("the page size", page_size()));
        }
        if segment.len() as u64 > LARGEST_PIN {
            return Err(error(ErrorKind::TooLarge, "one pin cannot hold the range")
                .with_limit("the largest pin", LARGEST_PIN as usize)
                .with_cure("pin it in pieces, with a cache's `acquire_strided`"));
        }
        // Only the GPU's rights count here, and it writes on this process's behalf.
        let writable = access.intersects(!Access::REMOTE_READ);
        let flags = self.flags & !if writable { CU_MEMHOSTREGISTER_READ_ONLY } else { 0 };
        let (mut pins, mut pieces) = (Pins::lock(), Vec::<Piece>::new());
        let (mut ptr, end) = (segment.as_ptr(), segment.addr() + segment.len());
        let mut hold_all = || {
            while ptr.addr() < end {
                // SAFETY: `ptr..end` lies in the segment, which a GPU may use.
                let len = unsafe { pins.hold(&self.context, flags, segment, ptr, end) }?;
                pieces.push(Piece { addr: ptr.addr(), len, device_ptr: None });
                let last = pieces.len() - 1;
                pieces[last].device_ptr = self.mapping(ptr)?;
                ptr = ptr.wrapping_add(len);
            }
            Ok::<(), Error>(())
        };
        let Err(error) = hold_all() else { return Ok(CudaKey::pinned(pieces)) };
        let stuck = pieces.iter().filter(|piece| pins.let_go(piece.addr).is_err()).count();
        if stuck > 0 {
            return Err(error.with_registration_left());
        }
        // What CUDA allocated is pinned for life, in whole pages. A pin that someone made can end at any
        // time, so it serves only a range inside it, and only for one use.
        let is_foreign = error.kind() == ErrorKind::AlreadyExists;
        let may_rely = !pins.overlap(segment) && (!is_foreign || segment.is_brief());
        let piece = may_rely.then(|| self.already_pinned(segment, is_foreign)).flatten();
        piece.map(CudaKey::unpinned).ok_or(error)
    }

    /// The segment as a piece, if what is wanted of it lies in one pinned allocation.
    fn already_pinned(&self, segment: &Segment, is_foreign: bool) -> Option<Piece> {
        let (wanted, mut range) =
            (segment.wanted(), segment.addr()..segment.addr() + segment.len());
        let first = segment.as_ptr().with_addr(wanted.start);
        let found = self.context.allocation(first).ok()??;
        let mut end = found.addr() + found.len();
        if is_foreign {
            range = range.start.max(found.addr())..range.end.min(end);
        } else {
            end = end.next_multiple_of(page_size());
        }
        (found.kind() == MemoryKind::DriverHost && wanted.end <= end).then(|| {
            // It is pinned whether or not its owner had it mapped.
            let mapped = self.mapping(first).ok().flatten();
            let device_ptr = mapped.map(|at| at - (wanted.start - range.start) as u64);
            Piece { addr: range.start, len: range.len(), device_ptr }
        })
    }
}

impl CudaHostBuilder {
    fn flag(mut self, flag: u32, on: bool) -> Self {
        self.0.flags = if on { self.0.flags | flag } else { self.0.flags & !flag };
        self
    }

    /// Whether the memory counts as pinned in every context, not just this one. On by default.
    pub fn portable(self, on: bool) -> Self {
        self.flag(CU_MEMHOSTREGISTER_PORTABLE, on)
    }

    /// Whether kernels can address the memory, so that keys have a device pointer. On by default.
    pub fn mapped(self, on: bool) -> Self {
        self.flag(CU_MEMHOSTREGISTER_DEVICEMAP, on)
    }

    /// Whether a range with no right to write may be pinned read-only, as a read-only mapping must
    /// be. Memory that can be written is still pinned for writing. Off by default.
    pub fn read_only(self, on: bool) -> Self {
        self.flag(CU_MEMHOSTREGISTER_READ_ONLY, on)
    }

    /// Fails with [`Unsupported`](ErrorKind::Unsupported) if the GPU lacks what was asked for.
    pub fn build(self) -> Result<CudaHost, Error> {
        if self.0.flags & CU_MEMHOSTREGISTER_READ_ONLY != 0 {
            let feature = CU_DEVICE_ATTRIBUTE_READ_ONLY_HOST_REGISTER_SUPPORTED;
            self.0.context.require(feature, "this GPU cannot pin memory read-only")?;
        }
        Ok(self.0)
    }
}

#[allow(unsafe_code)]
impl Registrar for CudaHost {
    type Key = CudaKey;

    fn name(&self) -> &'static str {
        "cuda"
    }

    /// It declares no overlap, so that each of a pool's or a cache's registrations is one pin.
    fn limits(&self) -> Limits {
        let mut limits = Limits::default();
        (limits.align, limits.overlap, limits.by_address) = (page_size(), false, true);
        limits.max_len = LARGEST_PIN.try_into().unwrap_or(usize::MAX);
        // The driver pins for every context alike, and outside the memlock limit.
        limits.allowances = Allowances::named("cuda");
        limits
    }

    /// The driver finds a pin by its address, also for the program's own copies.
    fn pins_by_address(&self) -> bool {
        true
    }

    unsafe fn register(&self, segment: &Segment, access: Access) -> Result<CudaKey, Error> {
        let (addr, len) = (segment.addr(), segment.len());
        if len == 0 || addr.checked_add(len).is_none() {
            return Err(error(ErrorKind::InvalidArgument, "the range is empty, or wraps around"));
        }
        // This refuses a forked child before it can meet a lock that its parent held.
        self.context.enter(|| ())?;
        let device_ptr = match segment.kind() {
            MemoryKind::Device => Some(addr as u64),
            MemoryKind::DriverHost => self.mapping(segment.as_ptr())?,
            // SAFETY: `register` requires the segment to stay mapped until it is deregistered.
            _ => return unsafe { self.pin(segment, access) }.map_err(|e| e.with_request(len)),
        };
        Ok(CudaKey::unpinned(Piece { addr, len, device_ptr }))
    }

    unsafe fn deregister(&self, segment: &Segment, key: &CudaKey) -> Result<(), Error> {
        segment.check_retry()?;
        if self.context.driver().is_inherited() {
            return Ok(());
        }
        let mut pins = Pins::lock();
        while let Some(last) = key.held.load(Relaxed).checked_sub(1) {
            pins.let_go(key.pieces()[last].addr)?;
            key.held.store(last, Relaxed);
        }
        Ok(())
    }
}
