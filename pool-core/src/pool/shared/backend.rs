//! The calls of a pool's source and registrar, with their types erased so that only keys are generic.
//!
//! The methods here are safe because the records say what is held and what is registered. Each is
//! given a mapping or a segment that the calling thread alone is changing.
#![allow(unsafe_code)]

use crate::pool::records::{KeySet, Mapping, SegmentRecord};
use crate::pool::segments::Terms;
use crate::registrar::Progress;
use crate::registrar::erased::{AnyRegistrar, Erased};
use crate::source::{AnySource, Untyped};
use crate::tables::TableBox;
use crate::{Access, Error, Registrar, Segment, SideTables, Source};

pub(in crate::pool) struct Backend {
    registrar: TableBox<dyn AnyRegistrar>,
    source: TableBox<AnySource>,
}

impl Backend {
    pub(in crate::pool) fn new(
        tables: SideTables,
        source: impl Source,
        registrar: impl Registrar,
    ) -> Result<Self, Error> {
        let source = TableBox::new(tables, Untyped(source))?.unsize::<AnySource>(|it| it);
        Ok(Self { registrar: Erased(registrar).boxed(tables)?, source })
    }

    /// Those of the source and of the registrar.
    pub(in crate::pool) fn names(&self) -> (&'static str, &'static str) {
        (self.source.name(), self.registrar.name())
    }

    pub(super) fn terms(&self) -> Terms {
        let ((source, registrar), page_size) = (self.names(), self.source.page_size());
        let can_release = self.can_release();
        let limits = self.registrar.limits().for_memory(self.source.is_device());
        Terms {
            source,
            page_size,
            can_release,
            capacity: self.source.most_bytes(),
            source_allowances: self.source.allowances(),
            registrar,
            limits,
        }
    }

    pub(super) fn sharing(&self) -> Option<&dyn crate::source::Sharing> {
        self.source.sharing()
    }

    pub(super) fn can_release(&self) -> bool {
        self.source.can_release()
    }

    pub(super) fn acquire(&self, len: usize, align: usize) -> Result<Segment, Error> {
        self.source.acquire(len, align)
    }

    /// Touches each page of `part`, which is host memory of a mapping that no block has yet.
    pub(super) fn fault_in(&self, mapping: &Mapping, part: Segment) {
        assert!(mapping.segments.first().is_none());
        // The C ABI types all memory as the host's.
        if self.source.is_device() {
            return;
        }
        for offset in (0..part.len()).step_by(part.page_size().max(4096)) {
            // SAFETY: the source gave the byte to the pool, which has given it to no one.
            unsafe { part.as_ptr().add(offset).write_volatile(0) };
        }
    }

    /// `mapping` is out of service.
    pub(super) fn release(&self, mapping: &Mapping) -> Result<(), Error> {
        assert!(mapping.segments.first().is_none() && !mapping.is_tainted.get());
        // SAFETY: the source gave this range, and no block or registration is left in it.
        unsafe { self.source.release(&mapping.whole.get()) }
    }

    /// Registers `segment`, or if it is registered, only with the members that its keys lack.
    pub(super) fn register(
        &self,
        tables: SideTables,
        segment: &SegmentRecord,
        access: Access,
    ) -> Result<KeySet, Error> {
        let old = segment.progress.get().and(segment.keys.newest());
        // SAFETY: the range is the pool's until it is deregistered, and `old` is its live key. On
        // success the registrar has written a key of its own type.
        unsafe {
            let write = |new| self.registrar.register(&segment.range(), access, old, new);
            KeySet::new(tables, self.registrar.key_type(), write)
        }
    }

    /// Whether the keys of a segment in service lack a member of a run-time list.
    #[inline]
    pub(super) fn is_behind(&self, segment: &SegmentRecord) -> bool {
        // SAFETY: this registrar wrote every key of the pool.
        segment.keys.newest().is_some_and(|key| unsafe { self.registrar.is_behind(key) })
    }

    /// Undoes what `newer`, which was never published, adds to the segment's keys.
    pub(super) fn fall_back(&self, segment: &SegmentRecord, newer: KeySet) -> Result<(), Error> {
        let Some(old) = segment.keys.newest() else { return Ok(()) };
        // SAFETY: `register` made `newer` from the newest set, and no one has seen it.
        unsafe { self.registrar.fall_back(&segment.range(), old, newer.key()) }
    }

    /// `progress` is the segment's own.
    pub(super) fn deregister(
        &self,
        segment: &SegmentRecord,
        progress: &mut Progress,
    ) -> Result<(), Error> {
        let Some(key) = segment.keys.newest() else { return Ok(()) };
        // SAFETY: the newest set is this range's registration, less what `progress` has done.
        unsafe { self.registrar.deregister(&segment.range(), key, progress.rewind()) }
    }

    /// Drops the registrar, and the source unless some memory could not be given back. Dropping it
    /// then could free memory that a device can still write to.
    pub(super) fn end(self, is_clean: bool) {
        let source = core::mem::ManuallyDrop::new(self.source);
        drop(self.registrar);
        if is_clean {
            drop(core::mem::ManuallyDrop::into_inner(source));
        }
    }
}
