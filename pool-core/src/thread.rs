//! What the core knows of the calling thread. Without thread-local storage it knows nothing.

#[cfg(all(feature = "std", not(loom)))]
use core::cell::Cell;

#[cfg(all(feature = "std", not(loom)))]
std::thread_local! {
    /// It has no destructor, so it can be read while the thread ends.
    static IN_GLOBAL_ALLOC: Cell<bool> = const { Cell::new(false) };
}

/// A number that no other running thread has.
pub(crate) fn id() -> Option<usize> {
    #[cfg(all(feature = "std", not(loom)))]
    return Some(IN_GLOBAL_ALLOC.with(|cell| cell.as_ptr().addr()));
    #[cfg(not(all(feature = "std", not(loom))))]
    None
}

/// Whether the thread is inside a `GlobalPool`, or a backend of one. What it allocates there goes
/// to the system allocator, and it must not log: the allocation may be the logger's own, made
/// under its lock. This is for pinpool's backends.
#[doc(hidden)]
#[inline]
pub fn in_global_alloc() -> bool {
    #[cfg(all(feature = "global-allocator", not(loom)))]
    return IN_GLOBAL_ALLOC.get();
    #[cfg(not(all(feature = "global-allocator", not(loom))))]
    false
}

/// Sets what [`in_global_alloc`] says, and returns what it said.
#[inline(always)]
pub(crate) fn set_in_global_alloc(is_inside: bool) -> bool {
    #[cfg(all(feature = "global-allocator", not(loom)))]
    return IN_GLOBAL_ALLOC.replace(is_inside);
    #[cfg(not(all(feature = "global-allocator", not(loom))))]
    is_inside
}
