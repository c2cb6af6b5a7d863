//! The general-purpose allocators, each through its fastest entry points.

use std::alloc::{GlobalAlloc, Layout};
use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::{NonNull, null_mut};

use super::{Raw, Subject, layout};

pub struct Malloc<A>(A);

pub fn mimalloc() -> Malloc<mimalloc::MiMalloc> {
    Malloc(mimalloc::MiMalloc)
}

pub fn snmalloc() -> Malloc<snmalloc_rs::SnMalloc> {
    Malloc(snmalloc_rs::SnMalloc)
}

pub fn jemalloc() -> Malloc<Jemalloc> {
    Malloc(Jemalloc)
}

impl<A: GlobalAlloc> Subject for Malloc<A> {
    type Block = Raw;

    #[inline(always)]
    fn alloc(&mut self, size: usize) -> Option<Raw> {
        // SAFETY: no case asks for zero bytes.
        Some(Raw { ptr: NonNull::new(unsafe { self.0.alloc(layout(size)) })?, size })
    }

    #[inline(always)]
    fn free(&mut self, block: Raw) {
        // SAFETY: the block came from this allocator, with this layout.
        unsafe { self.0.dealloc(block.ptr.as_ptr(), layout(block.size)) }
    }
}

/// Linking it replaces `malloc` in the whole program.
pub struct Jemalloc;

/// By default its thread caches stop at 32 KiB, which nearly doubles its time on large blocks.
#[used]
#[unsafe(export_name = "malloc_conf")]
static JEMALLOC_SETTINGS: &[u8; 19] = b"tcache_max:1048576\0";

unsafe extern "C" {
    fn sdallocx(ptr: *mut u8, size: usize, flags: c_int);
    fn mallctl(
        name: *const c_char,
        old: *mut c_void,
        old_len: *mut usize,
        new: *mut c_void,
        new_len: usize,
    ) -> c_int;
}

// SAFETY: every call is forwarded, and no case asks for more than malloc's alignment.
unsafe impl GlobalAlloc for Jemalloc {
    #[inline(always)]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: any size is allowed.
        unsafe { libc::malloc(layout.size()) }.cast()
    }

    #[inline(always)]
    unsafe fn dealloc(&self, ptr: *mut u8, layout: Layout) {
        // SAFETY: `alloc` gave the block for this size, and it is not used again.
        unsafe { sdallocx(ptr, layout.size(), 0) }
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
