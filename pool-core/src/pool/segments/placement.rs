//! Keeps blocks out of idle mappings where, under a limit, they would strand pinned memory.

use crate::heap::round;
use crate::pool::config::Config;
use crate::pool::records::{Mapping, Role};

/// Watches a run of blocks of one size, each the first user of a mapping.
pub(super) struct Placement {
    /// The limit that such blocks should be able to fill, if the pool can replace its mappings.
    ceiling: Option<usize>,
    stride: usize,
    /// The ends of the run's mappings, which are too short for a block.
    stranded: usize,
}

impl Placement {
    pub(super) fn new(config: &Config) -> Self {
        Self { ceiling: config.fill_ceiling, stride: 0, stranded: 0 }
    }

    /// Whether a block of `size` bytes may be the first user of `mapping`. The first of a run may use
    /// any mapping for large blocks, so that sizes which alternate stay warm.
    pub(super) fn admits(&mut self, mapping: &Mapping, size: usize) -> bool {
        let is_first = self.begin_run(size) && mapping.role.get() != Role::Common;
        let admits = size >= mapping.smallest_block.get() && (is_first || !self.is_misfit(mapping));
        if admits {
            self.note_use(mapping, size);
        }
        admits
    }

    /// Says whether a block of `size` bytes begins a new run.
    fn begin_run(&mut self, size: usize) -> bool {
        let is_new = core::mem::replace(&mut self.stride, round(size)) != self.stride;
        self.stranded = if is_new { 0 } else { self.stranded };
        is_new
    }

    pub(super) fn note_use(&mut self, mapping: &Mapping, size: usize) {
        if self.ceiling.is_some() {
            self.begin_run(size);
            self.stranded = self.stranded.saturating_add(mapping.held.get() % self.stride);
        }
    }

    /// A mapping has become idle, so the pool is no longer only filling up.
    #[inline]
    pub(super) fn end_run(&mut self) {
        self.stride = 0;
    }

    /// Whether the run would lose too many blocks to the end of this mapping, which should be
    /// replaced by one that fits.
    pub(super) fn is_misfit(&self, mapping: &Mapping) -> bool {
        let Some(ceiling) = self.ceiling.filter(|_| self.stride > 0) else { return false };
        let (held, blocks) = (mapping.held.get(), |bytes: usize| bytes / self.stride);
        let lost = blocks(ceiling)
            - blocks(ceiling.saturating_sub(self.stranded).saturating_sub(held % self.stride));
        let is_wasteful = held > self.stride && held % self.stride > held / 16;
        is_wasteful && lost > blocks(ceiling) / 32 && !mapping.is_prefilled.get()
    }
}
