//! Sources as a registry holds them: of any memory type, and telling the index of each segment.
#![allow(unsafe_code)]

use alloc::sync::Arc;
use core::alloc::Layout;
use core::ptr::NonNull;

use super::index::Index;
use crate::registrar::KeyList;
use crate::source::AnySource;
use crate::{Device, Error, ErrorKind, Host, Pool, Segment, Source};

/// The pool of one choice. It keeps its address until the registry ends.
pub(super) type Slot = Pool<KeyList, Device>;

/// Forwards to a source, and keeps the index of a pool's segments. A registry hands out only
/// addresses, so it treats all memory as a device's.
pub(super) struct Tracked {
    pub(super) source: Arc<AnySource>,
    pub(super) index: Arc<Index<Slot>>,
    pub(super) slot: NonNull<Slot>,
}

// SAFETY: the pointer is only stored and compared.
unsafe impl Send for Tracked {}
// SAFETY: the pointer is only stored and compared.
unsafe impl Sync for Tracked {}

// SAFETY: every call is forwarded.
unsafe impl Source for Tracked {
    type Memory = Device;

    fn name(&self) -> &'static str {
        self.source.name()
    }

    fn page_size(&self) -> usize {
        self.source.page_size()
    }

    fn most_bytes(&self) -> usize {
        self.source.most_bytes()
    }

    fn is_device(&self) -> bool {
        self.source.is_device()
    }

    fn allowances(&self) -> crate::Allowances {
        self.source.allowances()
    }

    fn sharing(&self) -> Option<&dyn crate::source::Sharing> {
        self.source.sharing()
    }

    fn acquire(&self, len: usize, align: usize) -> Result<Segment, Error> {
        self.index.enter(self.slot, || self.source.acquire(len, align))
    }

    fn can_release(&self) -> bool {
        self.source.can_release()
    }

    unsafe fn release(&self, segment: &Segment) -> Result<(), Error> {
        // SAFETY: the segment came from the wrapped source, and nothing uses it.
        unsafe { self.source.release(segment) }?;
        self.index.remove(self.slot, segment);
        Ok(())
    }
}

/// Memory from the global allocator. A segment's tag is its alignment.
pub(super) struct Plain;

// SAFETY: each segment is an allocation of its own.
unsafe impl Source for Plain {
    type Memory = Host;

    fn name(&self) -> &'static str {
        "global allocator"
    }

    /// The largest common page, so that no segment shares a page with anything else.
    fn page_size(&self) -> usize {
        if cfg!(any(target_arch = "x86", target_arch = "x86_64")) { 4 << 10 } else { 64 << 10 }
    }

    fn acquire(&self, len: usize, align: usize) -> Result<Segment, Error> {
        let failure =
            |kind| Error::new(kind, "cannot allocate").with_backend(self.name()).with_request(len);
        let len = len.max(1).checked_next_multiple_of(self.page_size());
        let layout =
            len.and_then(|len| Layout::from_size_align(len, align.max(self.page_size())).ok());
        let layout = layout.ok_or_else(|| failure(ErrorKind::TooLarge))?;
        // SAFETY: the size is not zero.
        let ptr = NonNull::new(unsafe { alloc::alloc::alloc(layout) });
        let ptr = ptr.ok_or_else(|| failure(ErrorKind::Exhausted))?;
        Ok(Segment::new(ptr, layout.size()).with_tag(layout.align()))
    }

    unsafe fn release(&self, segment: &Segment) -> Result<(), Error> {
        // SAFETY: `acquire` allocated it with this layout.
        unsafe {
            let layout = Layout::from_size_align_unchecked(segment.len(), segment.tag());
            alloc::alloc::dealloc(segment.as_ptr(), layout);
        }
        Ok(())
    }
}
