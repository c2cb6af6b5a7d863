//! The memory that a cache's bins keep their blocks' entries in.
#![allow(unsafe_code)]

use core::cell::{Cell, UnsafeCell};
use core::mem::MaybeUninit;

use crate::pool::records::Entry;
use crate::tables::{TableBox, TableVec};
use crate::{Error, SideTables};

pub(super) const MAX_PER_BIN: usize = 256;

/// Every bin's slots follow one that is `None`, which is how a pop sees that the bin is empty.
pub(super) type Slot = Option<Entry>;

// With no room for a tag, `Some` can only be the entry itself.
const _: () = assert!(size_of::<Slot>() == size_of::<Entry>());

/// The slots of one reserve's bin. A cache gets them when it first needs them, and keeps them.
pub(in crate::pool) struct ReserveSlots {
    pub(super) slots: UnsafeCell<[MaybeUninit<Slot>; MAX_PER_BIN + 1]>,
    pub(super) next: Cell<Option<TableBox<ReserveSlots>>>,
}

impl ReserveSlots {
    pub(in crate::pool) fn new(tables: SideTables) -> Result<TableBox<Self>, Error> {
        let mut slots = [MaybeUninit::uninit(); _];
        slots[0].write(None);
        TableBox::new(tables, Self { slots: UnsafeCell::new(slots), next: Cell::new(None) })
    }
}

/// Room for the bins of the size classes, and for one more guard.
pub(in crate::pool) struct FullSlots(pub(super) TableVec<MaybeUninit<Slot>>);

pub(super) fn slots_for(
    tables: SideTables,
    capacities: impl Iterator<Item = usize>,
) -> Result<TableVec<MaybeUninit<Slot>>, Error> {
    let mut slots = TableVec::new(tables);
    slots.reserve_exact(capacities.filter(|&it| it > 0).map(|it| it + 1).sum::<usize>() + 1)?;
    Ok(slots)
}

/// Makes an empty bin at `guard`, and moves that past it. Bins with no slots share one guard.
///
/// # Safety
///
/// `guard` began at [`slots_for`] capacities of which this is the next, and those of 0 come last.
pub(super) unsafe fn next_bin(guard: &mut *mut Slot, capacity: usize) -> (*mut Slot, *mut Slot) {
    // SAFETY: the bins and their guards add up to what was reserved.
    unsafe { guard.write(None) };
    let (top, end) = (guard.wrapping_add(1), guard.wrapping_add(capacity + 1));
    *guard = if capacity > 0 { end } else { *guard };
    (top, end)
}
