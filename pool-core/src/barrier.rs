//! An asymmetric memory barrier: free on the side that runs often, and a system call on the other.
//!
//! Of two threads that each store, make their barrier and load, one sees the other's store.
#![cfg_attr(all(feature = "std", target_os = "linux", not(loom)), allow(unsafe_code))]

use core::sync::atomic::Ordering::SeqCst;

/// The frequent side, which only keeps the compiler from reordering.
#[inline(always)]
pub(crate) fn light() {
    #[cfg(not(loom))]
    core::sync::atomic::compiler_fence(SeqCst);
    #[cfg(loom)]
    loom::sync::atomic::fence(SeqCst);
}

/// The rare side, which interrupts the cores that are running this process. It is `false` if the
/// platform has no such thing.
pub(crate) fn heavy() -> bool {
    #[cfg(loom)]
    loom::sync::atomic::fence(SeqCst);
    cfg!(loom)
        || membarrier(EXPEDITE) == 0
        || membarrier(REGISTER) == 0 && membarrier(EXPEDITE) == 0
}

pub(crate) fn has_heavy() -> bool {
    cfg!(loom) || membarrier(QUERY).max(0) & i64::from(EXPEDITE) != 0
}

// The commands of Linux's `membarrier`. A process registers once, which can take milliseconds.
const QUERY: i32 = 0;
const EXPEDITE: i32 = 1 << 3;
const REGISTER: i32 = 1 << 4;

#[allow(clippy::useless_conversion, reason = "a C long has 32 bits on some targets")]
fn membarrier(_command: i32) -> i64 {
    #[cfg(all(feature = "std", target_os = "linux", not(loom)))]
    // SAFETY: the call takes no pointer, and changes no memory.
    return unsafe { libc::syscall(libc::SYS_membarrier, _command, 0, 0) }.into();
    #[cfg(not(all(feature = "std", target_os = "linux", not(loom))))]
    -1
}
