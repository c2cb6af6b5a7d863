//! Where free packets wait: a central stack under a lock, and a stack for each cache.
//!
//! Caches are taken back as a pool's are. The owner moves its top, makes a light barrier, and checks
//! that it is open. A taker closes it, makes a heavy barrier, and takes what lies below the top.
//! An owner that finds it closed goes to the lock, so no taker has to visit that cache again.
#![allow(unsafe_code)]

use core::cell::{Cell, UnsafeCell};
use core::mem::MaybeUninit;
use core::ptr::NonNull;

use super::word::{Word, copy_unshaped, unshaped};
use crate::sync::Mutex;
use crate::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use crate::sync::atomic::{AtomicBool, AtomicUsize};
use crate::tables::TableVec;
use crate::{Error, SideTables, barrier};

const SLOTS: usize = if cfg!(loom) { 4 } else { 512 };

/// More empty bins than this are closed too, so that a refusal need not visit every cache.
const MAX_EMPTY_BINS: usize = 64;

/// One cache's stack. Only its owner writes the top and the slots.
#[repr(C, align(64))]
pub(super) struct Bin {
    top: AtomicUsize,
    capacity: usize,
    is_open: AtomicBool,
    /// These three belong to the lock. This is how many at the bottom another thread has taken.
    stolen: Cell<usize>,
    next: Cell<Option<NonNull<Bin>>>,
    previous: Cell<Option<NonNull<Bin>>>,
    slots: UnsafeCell<[MaybeUninit<Word>; SLOTS]>,
}

impl Bin {
    /// Where the heavy barrier is missing, the capacity is all that bounds what a cache strands.
    pub(super) fn new(packets: usize) -> Self {
        let capacity = SLOTS.min(packets / if barrier::has_heavy() { 2 } else { 16 });
        let (top, stolen, next, previous) = Default::default();
        let slots = UnsafeCell::new([MaybeUninit::uninit(); _]);
        Self { top, capacity, is_open: AtomicBool::new(false), stolen, next, previous, slots }
    }

    #[inline(always)]
    fn slot(&self, index: usize) -> *mut Word {
        self.slots.get().cast::<Word>().wrapping_add(index)
    }

    /// The words between two places at or below a top, which the caller has made its own.
    #[inline(always)]
    fn words(&self, from: usize, to: usize) -> &[Word] {
        // SAFETY: the slots below a top hold words, and only `push` writes one, above every top seen.
        unsafe { core::slice::from_raw_parts(self.slot(from), to - from) }
    }

    /// Fills all of `out` or none of it, and says which.
    ///
    /// # Safety
    ///
    /// The caller is the bin's owner.
    #[inline(always)]
    pub(super) unsafe fn pop(&self, out: &mut [MaybeUninit<Word>]) -> bool {
        let top = self.top.load(Relaxed);
        let Some(rest) = top.checked_sub(out.len()) else { return false };
        // Release: a taker that reads this top reads the slots below it.
        self.top.store(rest, Release);
        barrier::light();
        if !self.is_open.load(Relaxed) {
            self.top.store(top, Release);
            return false;
        }
        copy_unshaped(self.words(rest, top), out);
        true
    }

    /// Takes all of `words` or none. An error has those that it left, and the caller must then call
    /// [`FreeLists::give`], even with none.
    ///
    /// # Safety
    ///
    /// The caller is the bin's owner.
    #[inline(always)]
    pub(super) unsafe fn push<'a>(&self, words: &'a [Word]) -> Result<(), &'a [Word]> {
        // SAFETY: the caller is the bin's owner.
        if !unsafe { self.append(words) } {
            return Err(words);
        }
        barrier::light();
        if self.is_open.load(Relaxed) { Ok(()) } else { Err(&[]) }
    }

    /// For the bin's owner: takes all of `words` or none, and says which.
    #[inline(always)]
    unsafe fn append(&self, words: &[Word]) -> bool {
        let top = self.top.load(Relaxed);
        if words.len() > self.capacity - top {
            return false;
        }
        // SAFETY: these slots lie within the capacity, and above the top, where no taker reads.
        let slots = unsafe { core::slice::from_raw_parts_mut(self.slot(top).cast(), words.len()) };
        copy_unshaped(words, slots);
        self.top.store(top + words.len(), Release);
        true
    }

    fn len(&self) -> usize {
        self.top.load(Acquire).saturating_sub(self.stolen.get())
    }
}

/// Invariants: `free` has room for all `total` packets. A listed bin is alive, and its owner counts
/// as a handle. Every open bin is listed, and an unlisted one has no links. None is open while
/// `takers` is above zero, nor with anything stolen.
struct Central {
    free: TableVec<Word>,
    bins: Option<NonNull<Bin>>,
    takers: usize,
    handles: usize,
}

// SAFETY: words are only stored, and a listed bin is shared as its fields say.
unsafe impl Send for Central {}

impl Central {
    fn bins<'a>(&self) -> impl Iterator<Item = &'a Bin> + use<'a> {
        // SAFETY: a listed bin is alive, and the result is used only under the lock.
        let follow = |bin: Option<NonNull<Bin>>| bin.map(|bin| unsafe { bin.as_ref() });
        core::iter::successors(follow(self.bins), move |bin| follow(bin.next.get()))
    }

    fn unlist(&mut self, bin: &Bin) {
        let (previous, next) = (bin.previous.take(), bin.next.take());
        // SAFETY: a bin's neighbours are listed, and so alive.
        let [before, after] = [previous, next].map(|it| it.map(|it| unsafe { it.as_ref() }));
        after.inspect(|after| after.previous.set(previous));
        match before {
            Some(before) => before.next.set(next),
            None if self.bins == Some(bin.into()) => self.bins = next,
            None => {}
        }
    }

    fn open(&mut self, bin: &Bin) {
        if bin.previous.get().is_none() && self.bins != Some(bin.into()) {
            self.bins().next().inspect(|first| first.previous.set(Some(bin.into())));
            bin.next.set(self.bins.replace(bin.into()));
        }
        bin.is_open.store(true, Relaxed);
    }

    fn put(&mut self, words: &[Word]) {
        self.free.extend_within_capacity(words.iter().copied().map(unshaped));
    }

    /// Moves as many as there are to `out`, and returns how many.
    fn take(&mut self, out: &mut [MaybeUninit<Word>]) -> usize {
        let (rest, count) =
            (self.free.len().saturating_sub(out.len()), self.free.len().min(out.len()));
        out[..count].write_copy_of_slice(&self.free[rest..]);
        self.free.truncate(rest);
        count
    }

    /// For a bin's owner: leaves it `keep` words at most, and opens it if it may be.
    fn spill(&mut self, bin: &Bin, keep: usize) {
        let (top, stolen) = (bin.top.load(Relaxed), bin.stolen.take());
        let keep = if stolen == 0 && self.takers == 0 { keep.min(top) } else { 0 };
        self.put(bin.words(keep + stolen, top));
        bin.top.store(keep, Relaxed);
        if self.takers == 0 {
            self.open(bin);
        }
    }
}

pub(super) struct FreeLists {
    central: Mutex<Central>,
    total: usize,
}

impl FreeLists {
    /// Lists with one handle, and room for `total` packets, which the caller then gives them.
    pub(super) fn new(tables: SideTables, total: usize) -> Result<Self, Error> {
        let mut free = TableVec::new(tables);
        free.reserve_exact(total)?;
        Ok(Self { central: Mutex::new(Central { free, bins: None, takers: 0, handles: 1 }), total })
    }

    #[inline]
    pub(super) fn total(&self) -> usize {
        self.total
    }

    pub(super) fn available(&self) -> usize {
        let central = self.central.lock();
        self.total.min(central.free.len() + central.bins().map(Bin::len).sum::<usize>())
    }

    /// Takes `words` back, changes the count of handles, and says whether nothing at all is left.
    #[must_use]
    pub(super) fn put(&self, words: &[Word], handles: isize) -> bool {
        let mut central = self.central.lock();
        central.put(words);
        // Forgotten handles must not wrap the count. Lists that have had this many never end.
        if central.handles < usize::MAX {
            central.handles = central.handles.wrapping_add_signed(handles);
        }
        central.handles == 0 && central.free.len() == self.total
    }

    /// # Safety
    ///
    /// Here and in the next two methods, the caller owns `bin` and uses it with no other lists. It
    /// keeps the bin in place, and a handle, until its last call, which is to this one.
    pub(super) unsafe fn remove(&self, bin: &Bin) {
        let mut central = self.central.lock();
        central.spill(bin, 0);
        central.unlist(bin);
    }

    /// Takes `words` that the bin had no room for, and leaves it half empty.
    #[inline(never)]
    pub(super) unsafe fn give(&self, bin: &Bin, words: &[Word]) {
        let mut central = self.central.lock();
        central.spill(bin, (bin.capacity / 2).saturating_sub(words.len()));
        // SAFETY: the caller is the bin's owner.
        if !(bin.is_open.load(Relaxed) && unsafe { bin.append(words) }) {
            central.put(words);
        }
    }

    /// Fills as much of `out` as there are free packets for, anywhere, and returns how much.
    #[inline(never)]
    pub(super) unsafe fn take(&self, bin: &Bin, out: &mut [MaybeUninit<Word>]) -> usize {
        let mut central = self.central.lock();
        central.spill(bin, 0);
        let is_worth_it = |(seen, other): (usize, &Bin)| other.len() > 0 || seen == MAX_EMPTY_BINS;
        if central.free.len() < out.len() && central.bins().enumerate().any(is_worth_it) {
            central.takers += 1;
            central.bins().for_each(|other| other.is_open.store(false, Relaxed));
            drop(central);
            let may_steal = barrier::heavy();
            central = self.central.lock();
            central.takers -= 1;
            while let Some(other) = central.bins().next().filter(|_| may_steal) {
                // Its owner may be in the middle of a pop, which it will undo.
                let (stolen, count) = (other.stolen.get(), other.len());
                central.put(other.words(stolen, stolen + count));
                other.stolen.set(stolen + count);
                central.unlist(other);
            }
        }
        let count = central.take(out);
        // When few are left, a cache that took many would only have them taken back.
        let rest = central.free.len() - (bin.capacity / 2).min(central.free.len() / 2);
        // SAFETY: the caller is the bin's owner.
        if bin.is_open.load(Relaxed) && unsafe { bin.append(&central.free[rest..]) } {
            central.free.truncate(rest);
        }
        count
    }
}
