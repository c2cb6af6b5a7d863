//! The general-purpose allocators, each through its fastest entry points.

use std::alloc::{GlobalAlloc, Layout};
use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::{NonNull, null_mut};

use super::{ALIGN, Raw, Subject};

pub struct Malloc<A, const ALIGNMENT: usize = ALIGN>(A);

impl<A, const ALIGNMENT: usize> Malloc<A, ALIGNMENT> {
    /// The same allocator, asked for blocks at multiples of `TO`.
    pub fn aligned<const TO: usize>(self) -> Malloc<A, TO> {
        Malloc(self.0)
    }

    #[inline(always)]
    fn layout(size: usize) -> Layout {
        const { assert!(ALIGNMENT.is_power_of_two()) };
        // SAFETY: the alignment is a power of two, and no case asks for more than a few MiB.
        unsafe { Layout::from_size_align_unchecked(size, ALIGNMENT) }
    }
}

pub fn mimalloc() -> Malloc<mimalloc::MiMalloc> {
    Malloc(mimalloc::MiMalloc)
}

pub fn snmalloc() -> Malloc<snmalloc_rs::SnMalloc> {
    Malloc(snmalloc_rs::SnMalloc)
}

pub fn jemalloc() -> Malloc<Jemalloc> {
    Malloc(Jemalloc)
}

impl<A: GlobalAlloc, const ALIGNMENT: usize> Subject for Malloc<A, ALIGNMENT> {
    type Block = Raw;

    #[inline(always)]
    fn alloc(&mut self, size: usize) -> Option<Raw> {
        // SAFETY: no case asks for zero bytes.
        Some(Raw { ptr: NonNull::new(unsafe { self.0.alloc(Self::layout(size)) })?, size })
    }

    #[inline(always)]
    fn free(&mut self, block: Raw) {
        // SAFETY: the block came from this allocator, with this layout.
        unsafe { self.0.dealloc(block.ptr.as_ptr(), Self::layout(block.size)) }
    }
}

/// Linking it replaces `malloc` in the whole program.
pub struct Jemalloc;

/// By default its thread caches stop at 32 KiB, which nearly doubles its time on large blocks.
#[used]
#[unsafe(export_name = "malloc_conf")]
static JEMALLOC_SETTINGS: &[u8; 19] = b"tcache_max:1048576\0";

unsafe extern "C" {
    fn mallocx(size: usize, flags: c_int) -> *mut u8;
    fn sdallocx(ptr: *mut u8, size: usize, flags: c_int);
    fn mallctl(
        name: *const c_char,
        old: *mut c_void,
        old_len: *mut usize,
        new: *mut c_void,
        new_len: usize,
    ) -> c_int;
}

/// `MALLOCX_ALIGN`, or no flag where `malloc` aligns enough.
#[inline(always)]
fn flags(layout: Layout) -> c_int {
    if layout.align() > ALIGN { layout.align().ilog2() as c_int } else { 0 }
}

// SAFETY: every call is forwarded, with its size and alignment.
unsafe impl GlobalAlloc for Jemalloc {
    #[inline(always)]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the size is not zero.
        unsafe {
            match flags(layout) {
                0 => libc::malloc(layout.size()).cast(),
                flags => mallocx(layout.size(), flags),
            }
        }
    }

    #[inline(always)]
    unsafe fn dealloc(&self, ptr: *mut u8, layout: Layout) {
        // SAFETY: `alloc` gave the block for this size, and it is not used again.
        unsafe { sdallocx(ptr, layout.size(), flags(layout)) }
    }
}

pub fn jemalloc_version() -> &'static str {
    let (mut text, mut len) = (c"".as_ptr(), size_of::<usize>());
    // SAFETY: this setting is a pointer to a static string.
    let text = unsafe {
        mallctl(c"version".as_ptr(), (&raw mut text).cast(), &mut len, null_mut(), 0);
        CStr::from_ptr(text)
    };
    text.to_str().unwrap().split('-').next().unwrap()
}
