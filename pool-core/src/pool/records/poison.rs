//! Tells AddressSanitizer which bytes of a pool are in use. Without it, these do nothing.
#![cfg_attr(asan, allow(unsafe_code))]

#[cfg(asan)]
unsafe extern "C" {
    fn __asan_poison_memory_region(addr: *const u8, len: usize);
    fn __asan_unpoison_memory_region(addr: *const u8, len: usize);
}

/// Marks a range as usable or not. Only private host memory is tracked, as `is_host` says.
#[inline(always)]
#[cfg_attr(not(asan), allow(unused_variables))]
pub(in crate::pool) fn mark(is_host: bool, ptr: *const u8, len: usize, usable: bool) {
    #[cfg(asan)]
    if is_host {
        let mark = if usable { __asan_unpoison_memory_region } else { __asan_poison_memory_region };
        // SAFETY: the range is host memory of the pool's, and only its shadow changes.
        unsafe { mark(ptr, len) }
    }
}
