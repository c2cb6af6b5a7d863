//! A source that keeps accounts, and behaves as oddly as a real one may.
#![allow(unsafe_code)]

use core::alloc::{GlobalAlloc, Layout};
use core::marker::PhantomData;
use core::ptr::{self, NonNull};
use core::sync::atomic::{AtomicUsize, Ordering};
use std::alloc::System;
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::vec::Vec;

use super::{Fault, lock};
use crate::{Device, Error, ErrorKind, Host, Memory, MemoryKind, Segment, Source};

const NAME: &str = "mock source";
/// The heap that adjacent segments are cut from. It costs only the pages that get touched.
const ARENA: usize = 128 << 20;

/// A source for tests, with 4 KiB pages at first. It panics at a double or foreign release, and
/// frees what is left when its last clone is dropped.
#[derive(Debug)]
pub struct MockSource<M = Host> {
    shared: Arc<Shared>,
    memory: PhantomData<fn() -> M>,
}

#[derive(Debug)]
struct Shared {
    acquires: Fault,
    releases: Fault,
    state: Mutex<State>,
}

#[derive(Debug)]
struct State {
    kind: MemoryKind,
    page_size: usize,
    extra: usize,
    capacity: usize,
    fill: Option<u8>,
    can_release: bool,
    adjacent: bool,
    /// The range that segments are cut from, if each is not a heap block of its own.
    window: Option<Segment>,
    /// By address. The tag of a heap block is its alignment; in the window it is 0.
    live: BTreeMap<usize, Segment>,
    bytes: usize,
}

impl<M> Clone for MockSource<M> {
    fn clone(&self) -> Self {
        Self { shared: self.shared.clone(), memory: PhantomData }
    }
}

impl Default for MockSource {
    fn default() -> Self {
        Self::new()
    }
}

impl MockSource {
    /// Gives real memory, from the system's heap.
    pub fn new() -> Self {
        Self::of(MemoryKind::Host, None)
    }

    /// Fills each new segment with `byte`, so that it is not zero by luck.
    #[must_use]
    pub fn with_fill(self, byte: u8) -> Self {
        self.set(|state| state.fill = Some(byte))
    }
}

impl MockSource<Device> {
    /// Gives addresses with nothing behind them, up to 1 TiB (3.5 GiB on a 32-bit machine).
    pub fn device() -> Self {
        static SOURCES: AtomicUsize = AtomicUsize::new(0);
        let turn = SOURCES.fetch_add(1, Ordering::Relaxed) as u64 % 48;
        let (base, len): (u64, u64) =
            if usize::BITS < 64 { (1 << 28, 14 << 28) } else { ((32 + turn) << 40, 1 << 40) };
        let base = NonNull::new(ptr::without_provenance_mut(base as usize));
        Self::of(MemoryKind::Device, base.map(|base| Segment::new(base, len as usize)))
    }
}

impl<M> MockSource<M> {
    fn of(kind: MemoryKind, window: Option<Segment>) -> Self {
        let state = Mutex::new(State {
            kind,
            page_size: 4096,
            extra: 0,
            capacity: usize::MAX,
            fill: None,
            can_release: true,
            adjacent: false,
            window,
            live: BTreeMap::new(),
            bytes: 0,
        });
        let shared = Arc::new(Shared { acquires: Fault::new(), releases: Fault::new(), state });
        Self { shared, memory: PhantomData }
    }

    fn set(self, change: impl FnOnce(&mut State)) -> Self {
        change(&mut lock(&self.shared.state));
        self
    }

    /// Rounds lengths and addresses to `bytes`, a power of two.
    #[must_use]
    pub fn with_page_size(self, bytes: usize) -> Self {
        assert!(bytes.is_power_of_two(), "a page size is a power of two");
        self.set(|state| state.page_size = bytes)
    }

    /// Gives `bytes` more than was asked for.
    #[must_use]
    pub fn with_extra(self, bytes: usize) -> Self {
        self.set(|state| state.extra = bytes)
    }

    /// Is [`Exhausted`](ErrorKind::Exhausted) rather than have more than `bytes` live.
    #[must_use]
    pub fn with_capacity(self, bytes: usize) -> Self {
        self.set(|state| state.capacity = bytes)
    }

    /// Has no release, and panics if one is tried.
    #[must_use]
    pub fn without_release(self) -> Self {
        self.set(|state| state.can_release = false)
    }

    /// Leaves no gap between segments. Real memory is then limited to 128 MiB.
    #[must_use]
    pub fn with_adjacent_segments(self) -> Self {
        self.set(|state| {
            state.adjacent = true;
            state.window = state.window.or_else(|| heap_block(ARENA, 4096));
        })
    }

    /// The calls of [`Source::acquire`].
    pub fn acquires(&self) -> &Fault {
        &self.shared.acquires
    }

    /// The calls of [`Source::release`].
    pub fn releases(&self) -> &Fault {
        &self.shared.releases
    }

    /// The number of segments not yet released.
    pub fn live(&self) -> usize {
        lock(&self.shared.state).live.len()
    }

    /// Their bytes.
    pub fn live_bytes(&self) -> usize {
        lock(&self.shared.state).bytes
    }

    /// The segments not yet released, by address.
    pub fn segments(&self) -> Vec<Segment> {
        lock(&self.shared.state).live.values().copied().collect()
    }
}

fn heap_block(len: usize, align: usize) -> Option<Segment> {
    let layout = Layout::from_size_align(len, align).ok()?;
    // SAFETY: no caller passes a length of zero.
    Some(Segment::new(NonNull::new(unsafe { System.alloc(layout) })?, len).with_tag(align))
}

/// # Safety
///
/// If it is a heap block, nothing uses it any more.
unsafe fn free_heap_block(segment: &Segment) {
    if let Ok(layout) = Layout::from_size_align(segment.len(), segment.tag()) {
        // SAFETY: only `heap_block` sets a tag, to the alignment.
        unsafe { System.dealloc(segment.as_ptr(), layout) }
    }
}

impl State {
    fn place(&self, len: usize, align: usize) -> Option<Segment> {
        let len = len.checked_add(self.extra)?.checked_next_multiple_of(self.page_size)?;
        let align = align.max(self.page_size);
        if len > self.capacity.saturating_sub(self.bytes) {
            return None;
        }
        let Some(window) = self.window else { return heap_block(len, align) };
        let gap = if self.adjacent { 0 } else { self.page_size };
        let mut start = window.addr().checked_next_multiple_of(align)?;
        for taken in self.live.values() {
            if start.checked_add(len)?.checked_add(gap)? <= taken.addr() {
                break;
            }
            start = start.max((taken.addr() + taken.len() + gap).checked_next_multiple_of(align)?);
        }
        Some(window.slice(start - window.addr(), len)?.with_tag(0))
    }
}

impl Drop for State {
    fn drop(&mut self) {
        for segment in self.live.values().chain(&self.window) {
            // SAFETY: segments are valid only until their source is dropped.
            unsafe { free_heap_block(segment) };
        }
    }
}

// SAFETY: live segments never overlap, and only the `Device` source makes addresses up.
unsafe impl<M: Memory> Source for MockSource<M> {
    type Memory = M;

    fn name(&self) -> &'static str {
        NAME
    }

    fn page_size(&self) -> usize {
        lock(&self.shared.state).page_size
    }

    fn acquire(&self, len: usize, align: usize) -> Result<Segment, Error> {
        self.acquires().check(NAME)?;
        if len == 0 || !align.is_power_of_two() {
            return Err(Error::invalid("no length, or a bad alignment").with_backend(NAME));
        }
        let mut state = lock(&self.shared.state);
        let Some(segment) = state.place(len, align) else {
            let error = Error::new(ErrorKind::Exhausted, "out of memory").with_backend(NAME);
            return Err(error.with_request(len).with_usage(state.bytes));
        };
        let segment = segment.with_kind(state.kind).with_page_size(state.page_size);
        if let Some(byte) = state.fill {
            // SAFETY: only real memory has a fill, and no one else has this segment.
            unsafe { segment.as_ptr().write_bytes(byte, segment.len()) };
        }
        state.bytes += segment.len();
        state.live.insert(segment.addr(), segment);
        Ok(segment)
    }

    fn can_release(&self) -> bool {
        lock(&self.shared.state).can_release
    }

    unsafe fn release(&self, segment: &Segment) -> Result<(), Error> {
        let mut state = lock(&self.shared.state);
        assert!(state.can_release, "released to a source that has no release");
        assert_eq!(state.live.get(&segment.addr()), Some(segment), "a double or foreign release");
        self.releases().check(NAME)?;
        state.live.remove(&segment.addr());
        state.bytes -= segment.len();
        // SAFETY: it was live until now, and the caller no longer uses it.
        unsafe { free_heap_block(segment) };
        Ok(())
    }
}
