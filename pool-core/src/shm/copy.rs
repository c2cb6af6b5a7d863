//! Copying to and from shared bytes, without the two costs of the C library's `memcpy`.
#![allow(unsafe_code)]

/// Copies `len` bytes between ranges that do not overlap.
///
/// # Safety
///
/// As for [`core::ptr::copy_nonoverlapping`].
#[inline(always)]
pub(super) unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: each arm stays inside the `len` bytes.
    unsafe {
        // A call would cost a short message a tenth of its time.
        match len {
            8..=16 => copy_ends::<8>(from, to, len),
            17..=32 => copy_ends::<16>(from, to, len),
            ..2048 => to.copy_from_nonoverlapping(from, len),
            _ => copy_long(from, to, len),
        }
    }
}

/// Copies `N` to twice `N` bytes.
#[inline(always)]
unsafe fn copy_ends<const N: usize>(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: `N` is at most `len`, so both copies stay inside the two ranges.
    unsafe {
        to.copy_from_nonoverlapping(from, N);
        to.add(len - N).copy_from_nonoverlapping(from.add(len - N), N);
    }
}

/// A long `memcpy` is a `rep movsb`. On AMD's Zen 3 that is ten times slower when the destination
/// is just after the source, modulo 4 KiB, as a large `Vec` is after an aligned fragment.
unsafe fn copy_long(from: *const u8, to: *mut u8, len: usize) {
    #[cfg(all(target_arch = "x86_64", feature = "std"))]
    if (1..64).contains(&(to.addr().wrapping_sub(from.addr()) % 4096))
        && std::is_x86_feature_detected!("avx")
    {
        // SAFETY: both ranges hold `len` bytes, over 64, and the CPU has the feature.
        return unsafe { copy_with_avx(from, to, len) };
    }
    // SAFETY: both ranges hold `len` bytes, and do not overlap.
    unsafe { to.copy_from_nonoverlapping(from, len) }
}

/// Copies 64 bytes or more, with aligned stores between the two ends.
#[cfg(all(target_arch = "x86_64", feature = "std"))]
#[target_feature(enable = "avx")]
unsafe fn copy_with_avx(from: *const u8, to: *mut u8, len: usize) {
    use core::arch::x86_64::{_mm256_loadu_si256 as load, _mm256_storeu_si256 as store};
    // SAFETY: every line lies inside the `len` bytes.
    let line = |at: usize| unsafe {
        let halves = [load(from.add(at).cast()), load(from.add(at + 32).cast())];
        store(to.add(at).cast(), halves[0]);
        store(to.add(at + 32).cast(), halves[1]);
    };
    line(0);
    let mut at = 64 - to.addr() % 64;
    while at < len - 64 {
        line(at);
        at += 64;
    }
    line(len - 64);
}

/// Whether a copy of `len` bytes is faster once its destination has been prefetched. On Zen 5 a
/// `rep movsb` is up to half as slow again, while on Intel's cores it gains as a short copy does.
#[cfg(feature = "alloc")]
#[inline]
pub(super) fn gains_from_prefetch(len: usize) -> bool {
    len <= 2048 || !is_amd()
}

#[cfg(feature = "alloc")]
#[inline]
fn is_amd() -> bool {
    #[cfg(target_arch = "x86_64")]
    {
        use core::sync::atomic::{AtomicU32, Ordering::Relaxed};
        // Asking is a trap in a virtual machine. A `OnceLock` could stay locked in a forked child.
        static VENDOR: AtomicU32 = AtomicU32::new(0);
        if VENDOR.load(Relaxed) == 0 {
            VENDOR.store(core::arch::x86_64::__cpuid(0).ebx, Relaxed);
        }
        VENDOR.load(Relaxed).to_le_bytes() == *b"Auth"
    }
    #[cfg(not(target_arch = "x86_64"))]
    false
}
