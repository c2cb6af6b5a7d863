//! What a segment says beside its range, in less room than it takes there.

use core::ptr::{self, NonNull};

use crate::segment::IdOf;
use crate::{DmaBuf, MemoryKind, Segment};

#[derive(Clone, Copy)]
pub(super) struct Origin {
    allocation_id: u64,
    dma_offset: u64,
    /// Negative if there is no dma-buf.
    dma_fd: i32,
    id_of: IdOf,
    kind: MemoryKind,
    page_shift: u8,
}

impl Origin {
    pub(super) const NONE: Self = Self {
        allocation_id: 0,
        dma_offset: 0,
        dma_fd: -1,
        id_of: IdOf::Nothing,
        kind: MemoryKind::Host,
        page_shift: 0,
    };

    pub(super) fn of(segment: &Segment) -> Self {
        Self {
            allocation_id: segment.id().0,
            dma_offset: segment.dma_buf().map_or(0, |buf| buf.offset),
            dma_fd: segment.dma_buf().map_or(-1, |buf| buf.fd),
            id_of: segment.id().1,
            kind: segment.kind(),
            page_shift: segment.page_size().ilog2() as u8,
        }
    }

    pub(super) fn allocation_id(self) -> Option<u64> {
        (self.id_of != IdOf::Nothing).then_some(self.allocation_id)
    }

    pub(super) fn segment(self, start: usize, len: usize) -> Segment {
        let ptr = NonNull::new(ptr::with_exposed_provenance_mut(start));
        let segment = Segment::new(ptr.unwrap_or(NonNull::dangling()), len)
            .with_kind(self.kind)
            .with_page_size(1 << self.page_shift)
            .with_id(self.allocation_id, self.id_of);
        match self.dma_fd {
            ..0 => segment,
            fd => segment.with_dma_buf(DmaBuf { fd, offset: self.dma_offset }),
        }
    }
}
