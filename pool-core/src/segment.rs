//! A description of an address range, as sources give it and registrars take it.
#![allow(unsafe_code)]

use core::ptr::NonNull;

use crate::resume::Resume;

/// Where a segment's bytes live.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub enum MemoryKind {
    /// Ordinary memory of this process.
    Host,
    /// Host memory that other processes map too.
    Shared,
    /// Host memory that a device's driver allocated, and has pinned already.
    DriverHost,
    /// A device's own memory.
    Device,
}

/// A dma-buf that holds a segment. The segment's source owns the descriptor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DmaBuf {
    /// The file descriptor.
    pub fd: i32,
    /// Where the segment starts in the dma-buf.
    pub offset: u64,
}

bitflags::bitflags! {
    /// Preferences that a source could not meet.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    #[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
    pub struct Fallbacks: u32 {
        /// Huge pages were preferred, and ordinary ones were used.
        const SMALL_PAGES = 1;
        /// NUMA placement was best effort, and did not happen.
        const UNBOUND = 2;
    }
}

/// Calls its second argument with a dma-buf of the segment, if one can be made, and then closes that.
#[doc(hidden)]
pub type Exporter = fn(&Segment, &mut dyn FnMut(DmaBuf));

/// How other devices can reach a segment.
#[derive(Clone, Copy, Debug, Eq)]
enum Export {
    None,
    Open(DmaBuf),
    OnDemand(Exporter),
}

impl PartialEq for Export {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Open(a), Self::Open(b)) => a == b,
            (a, b) => !matches!(a, Self::Open(_)) && !matches!(b, Self::Open(_)),
        }
    }
}

/// What a cache adds for the one call of `register`. It is no part of a segment's value.
#[derive(Clone, Copy, Debug, Eq)]
pub(crate) struct Occasion {
    /// The bytes at each end that were not asked for, or 0 if they are too many to say.
    pub padding: (u16, u16),
    pub is_brief: bool,
}

impl PartialEq for Occasion {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

/// What a segment's id is of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum IdOf {
    Nothing,
    Allocation,
    Chunks,
}

/// An address range and what backs it. This is plain data: it owns nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Segment {
    ptr: NonNull<u8>,
    len: usize,
    tag: usize,
    export: Export,
    id: u64,
    id_of: IdOf,
    occasion: Occasion,
    fallbacks: Fallbacks,
    kind: MemoryKind,
    page_shift: u8,
    resume: Resume,
}

// SAFETY: a segment only describes memory, and never dereferences its pointer.
unsafe impl Send for Segment {}
// SAFETY: it has no interior mutability, and never dereferences its pointer.
unsafe impl Sync for Segment {}

impl Segment {
    /// Describes `len` bytes of host memory, with a page size of 1, which stands for unknown.
    pub const fn new(ptr: NonNull<u8>, len: usize) -> Self {
        Self {
            ptr,
            len,
            tag: 0,
            export: Export::None,
            id: 0,
            id_of: IdOf::Nothing,
            occasion: Occasion { padding: (0, 0), is_brief: false },
            fallbacks: Fallbacks::empty(),
            kind: MemoryKind::Host,
            page_shift: 0,
            resume: Resume::START,
        }
    }

    /// Sets the kind of memory.
    #[must_use]
    pub const fn with_kind(self, kind: MemoryKind) -> Self {
        Self { kind, ..self }
    }

    /// Sets the size of the backing pages, rounded down to a power of two.
    #[must_use]
    pub const fn with_page_size(self, bytes: usize) -> Self {
        Self { page_shift: (bytes | 1).ilog2() as u8, ..self }
    }

    /// Sets the dma-buf through which other devices can reach the memory.
    #[must_use]
    pub const fn with_dma_buf(self, dma_buf: DmaBuf) -> Self {
        Self { export: Export::Open(dma_buf), ..self }
    }

    /// Says how a cache can get a dma-buf of any part, for the time that it takes to register it.
    #[doc(hidden)]
    #[must_use]
    pub const fn with_exporter(self, exporter: Exporter) -> Self {
        Self { export: Export::OnDemand(exporter), ..self }
    }

    /// Sets an id that no other allocation at this address ever has.
    #[must_use]
    pub const fn with_allocation_id(self, id: u64) -> Self {
        self.with_id(id, IdOf::Allocation)
    }

    /// Marks one chunk of a reservation, which is mapped and unmapped by itself. `id` is greater than
    /// that of every chunk that was reported before this one was mapped.
    #[doc(hidden)]
    #[must_use]
    pub const fn with_chunk_id(self, id: u64) -> Self {
        self.with_id(id, IdOf::Chunks)
    }

    /// Grows a chunk over those that `find` reports behind it, until it reaches `end` or a gap.
    #[doc(hidden)]
    pub fn join_chunks<E>(
        mut self,
        end: usize,
        find: impl Fn(*const u8) -> Result<Option<Self>, E>,
    ) -> Result<Self, E> {
        while self.is_chunks() && self.addr() + self.len < end {
            let at = self.as_ptr().wrapping_add(self.len);
            let follows = |next: &Self| {
                next.is_chunks() && next.addr() == at.addr() && next.kind == self.kind
            };
            let Some(next) = find(at)?.filter(follows).filter(|next| next.len > 0) else { break };
            (self.len, self.id) = (self.len + next.len, self.id.max(next.id));
        }
        Ok(self)
    }

    /// Reports preferences that were not met.
    #[must_use]
    pub const fn with_fallbacks(self, fallbacks: Fallbacks) -> Self {
        Self { fallbacks, ..self }
    }

    /// Sets a word for the source's own use, which comes back to it on release.
    #[must_use]
    pub const fn with_tag(self, tag: usize) -> Self {
        Self { tag, ..self }
    }

    /// The `len` bytes at `offset`, or `None` if they do not lie inside.
    pub fn slice(&self, offset: usize, len: usize) -> Option<Self> {
        if offset.checked_add(len)? > self.len {
            return None;
        }
        let ptr = NonNull::new(self.as_ptr().wrapping_add(offset))?;
        let export = match self.export {
            Export::Open(buf) => Export::Open(DmaBuf { offset: buf.offset + offset as u64, ..buf }),
            other => other,
        };
        Some(Self { ptr, len, export, ..*self })
    }

    /// The first byte.
    #[inline]
    pub const fn as_ptr(&self) -> *mut u8 {
        self.ptr.as_ptr()
    }

    /// The address of the first byte.
    #[inline]
    pub fn addr(&self) -> usize {
        self.ptr.addr().get()
    }

    /// The length in bytes.
    #[inline]
    pub const fn len(&self) -> usize {
        self.len
    }

    /// Whether the length is zero.
    pub const fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The kind of memory.
    pub const fn kind(&self) -> MemoryKind {
        self.kind
    }

    /// The size of the backing pages.
    pub const fn page_size(&self) -> usize {
        1 << self.page_shift
    }

    /// The dma-buf that holds the memory, if it was exported.
    pub const fn dma_buf(&self) -> Option<DmaBuf> {
        if let Export::Open(dma_buf) = self.export { Some(dma_buf) } else { None }
    }

    /// See [`with_allocation_id`](Self::with_allocation_id).
    pub const fn allocation_id(&self) -> Option<u64> {
        if let IdOf::Nothing = self.id_of { None } else { Some(self.id) }
    }

    /// The preferences that were not met.
    pub const fn fallbacks(&self) -> Fallbacks {
        self.fallbacks
    }

    /// See [`with_tag`](Self::with_tag).
    pub const fn tag(&self) -> usize {
        self.tag
    }

    /// The addresses that were asked for, which a cache may have rounded outwards.
    #[doc(hidden)]
    pub fn wanted(&self) -> core::ops::Range<usize> {
        let (head, tail) = self.occasion.padding;
        self.addr() + usize::from(head)..self.addr() + self.len - usize::from(tail)
    }

    /// Whether a pin by address would last only while a cache's guards are held.
    #[doc(hidden)]
    pub const fn is_brief(&self) -> bool {
        self.occasion.is_brief
    }

    pub(crate) fn on(self, occasion: Occasion) -> Self {
        Self { occasion, ..self }
    }

    pub(crate) fn id(&self) -> (u64, IdOf) {
        (self.id, self.id_of)
    }

    pub(crate) const fn with_id(self, id: u64, id_of: IdOf) -> Self {
        Self { id, id_of, ..self }
    }

    #[inline]
    pub(crate) fn is_chunks(&self) -> bool {
        self.id_of == IdOf::Chunks
    }

    pub(crate) fn exporter(&self) -> Option<Exporter> {
        if let Export::OnDemand(exporter) = self.export { Some(exporter) } else { None }
    }

    pub(crate) fn resume(&self) -> Resume {
        self.resume
    }

    pub(crate) fn with_resume(self, resume: Resume) -> Self {
        Self { resume, ..self }
    }
}
