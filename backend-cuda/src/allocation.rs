//! What the driver knows of an address.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::ops::Range;
use std::ptr::NonNull;

use pinpool_core::{Error, ErrorKind, MemoryKind, Segment};

use crate::driver::error;
use crate::home::Home;
use crate::sys::*;
use crate::{Context, chunks, direct};

impl Context {
    /// The whole CUDA allocation that holds `ptr`, with its kind and its buffer id, or `None` for
    /// memory that CUDA does not know. Pinned host memory is [`MemoryKind::DriverHost`], whoever
    /// pinned it. Managed memory is an error, as its pages move. This calls the driver.
    ///
    /// In a virtual-memory range, such as one of PyTorch's expandable segments, it is the one chunk
    /// that is mapped at `ptr`, with an id of pinpool's own.
    pub fn allocation(&self, ptr: *const u8) -> Result<Option<Segment>, Error> {
        Ok(self.look_up(ptr)?.map(|(found, _)| found))
    }

    /// [`allocation`](Self::allocation) for device memory alone, as a cache needs it:
    /// `.device_memory(move |ptr| context.device_allocation(ptr))`. Host memory is left to the
    /// cache's own way of watching, since CUDA gives a buffer id to what the cache itself pins.
    ///
    /// On a miss, the cache then sets `SYNC_MEMOPS` on the allocation, and registers it through a
    /// dma-buf where the GPU and the registrar can. A virtual-memory range cannot have that
    /// attribute, so this context gets `CU_CTX_SYNC_MEMOPS` when the first one is seen. That call waits
    /// for a thread that is blocked in a launch. If one may wait for this thread, set the flag at start-up.
    pub fn device_allocation(&self, ptr: *const u8) -> Result<Option<Segment>, Error> {
        let found = self.look_up(ptr)?.filter(|(found, _)| found.kind() == MemoryKind::Device);
        Ok(found.map(|(found, is_virtual)| {
            if is_virtual {
                self.synchronize_all_copies();
                self.note_asking();
            }
            found.with_exporter(direct::lend_dma_buf)
        }))
    }

    /// The allocation at `ptr`, and whether it is in a virtual-memory range.
    fn look_up(&self, ptr: *const u8) -> Result<Option<(Segment, bool)>, Error> {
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
        let describe = |start, len| {
            Some(Segment::new(NonNull::new(ptr.cast_mut().with_addr(start))?, len).with_kind(kind))
        };
        let home = Home::of(self.driver(), ptr.addr());
        let is_virtual = home.is_some_and(Home::is_virtual);
        // The attributes give the whole reservation, but the id of the chunk at `ptr`. Only a context
        // of the memory's own GPU tells the chunk's bounds.
        let chunk =
            self.mapped_range(ptr.addr()).or_else(|| home?.context(None)?.mapped_range(ptr.addr()));
        Ok(match chunk {
            Some(chunk)
                if start <= chunk.start && chunk.end <= start + len && chunk.len() < len =>
            {
                let id = chunks::id(chunk.clone(), id);
                describe(chunk.start, chunk.len()).map(|chunk| (chunk.with_chunk_id(id), true))
            }
            // With no id, it is never cached.
            None if is_virtual => describe(start, len).map(|whole| (whole, true)),
            _ => describe(start, len).map(|whole| (whole.with_allocation_id(id), is_virtual)),
        })
    }

    fn mapped_range(&self, addr: usize) -> Option<Range<usize>> {
        let (api, mut start, mut len) = (&self.driver().api, 0, 0);
        // SAFETY: both results are writable.
        let code =
            self.enter(|| unsafe { (api.cuMemGetAddressRange_v2)(&mut start, &mut len, addr) });
        (code == Ok(CUDA_SUCCESS)).then_some(start..start + len)
    }
}
