//! The ordering of a `SeqCst` write before a later `SeqCst` read of another word.

/// Stands between the two. Real machines order them unaided, and loom only across a fence.
#[inline(always)]
pub(super) fn write_then_read() {
    #[cfg(loom)]
    loom::sync::atomic::fence(core::sync::atomic::Ordering::SeqCst);
}
