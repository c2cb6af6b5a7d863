//! Lets loom see that a `SeqCst` write comes before a later `SeqCst` read of another word.
//!
//! Real machines order those, but loom does only across a fence. Each side of such a pair passes its
//! ordering through here, and the model gets the fence only if both are `SeqCst`, so that weakening
//! either fails a test.

use crate::sync::atomic::Ordering;

#[cfg(loom)]
loom::thread_local! {
    /// Whether this thread's last marked write was `SeqCst`, and has had no fence yet.
    static HAS_WRITTEN: core::cell::Cell<bool> = core::cell::Cell::new(false);
}

#[inline(always)]
pub(super) fn write(order: Ordering) -> Ordering {
    #[cfg(loom)]
    HAS_WRITTEN.with(|flag| flag.set(order == Ordering::SeqCst));
    order
}

#[inline(always)]
pub(super) fn read(order: Ordering) -> Ordering {
    #[cfg(loom)]
    if order == Ordering::SeqCst && HAS_WRITTEN.with(|flag| flag.take()) {
        loom::sync::atomic::fence(order);
    }
    order
}
