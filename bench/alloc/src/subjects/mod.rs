//! What is measured: pinpool, its peers and the floor, behind one trait.

#[cfg(feature = "peers")]
pub mod malloc;
#[cfg(feature = "peers")]
pub mod openmpi;
pub mod pools;
pub mod sub_allocators;

use std::alloc::Layout;
use std::ptr::{NonNull, null_mut};

/// What every subject is asked for, as `malloc` gives.
const ALIGN: usize = 16;

/// One thread's way into an allocator.
pub trait Subject {
    type Block: Block;

    fn alloc(&mut self, size: usize) -> Option<Self::Block>;

    fn free(&mut self, block: Self::Block);

    fn realloc(&mut self, block: &mut Self::Block, size: usize) -> Option<()> {
        let old = std::mem::replace(block, self.alloc(size)?);
        self.free(old);
        Some(())
    }

    /// The bytes of records outside the arena that count as waste.
    fn side_tables(&self) -> usize {
        0
    }

    #[inline(always)]
    fn must_alloc(&mut self, size: usize) -> Self::Block {
        self.alloc(size).unwrap_or_else(|| out_of_memory(std::any::type_name::<Self>()))
    }
}

#[cold]
fn out_of_memory(subject: &str) -> ! {
    eprintln!("{subject} ran out of memory");
    std::process::exit(1)
}

pub trait Block {
    fn address(&mut self) -> *mut u8;
}

/// A block with its size, which lets a peer use its faster, sized free.
pub struct Raw {
    ptr: NonNull<u8>,
    size: usize,
}

// SAFETY: it owns its bytes.
unsafe impl Send for Raw {}

impl Block for Raw {
    #[inline(always)]
    fn address(&mut self) -> *mut u8 {
        self.ptr.as_ptr()
    }
}

#[inline(always)]
fn layout(size: usize) -> Layout {
    // SAFETY: no case asks for more than a few MiB.
    unsafe { Layout::from_size_align_unchecked(size, ALIGN) }
}

/// A mapping whose pages cost nothing until they are touched.
pub struct Arena {
    base: *mut u8,
    len: usize,
    owned: bool,
}

// SAFETY: it only describes the mapping.
unsafe impl Send for Arena {}
// SAFETY: `&self` gives only the mapping's address and length.
unsafe impl Sync for Arena {}

impl Arena {
    pub fn new(len: usize) -> Self {
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        // SAFETY: a new mapping, at an address of the kernel's choice.
        let base = unsafe {
            libc::mmap(null_mut(), len, libc::PROT_READ | libc::PROT_WRITE, flags, -1, 0)
        };
        assert_ne!(base, libc::MAP_FAILED, "cannot map {len} bytes");
        Self { base: base.cast(), len, owned: true }
    }

    /// The same pages again, which saves faulting in new ones.
    ///
    /// # Safety
    ///
    /// The result is dropped before `self`, and before the next call.
    pub unsafe fn reuse(&self) -> Self {
        Self { owned: false, ..*self }
    }
}

impl Drop for Arena {
    fn drop(&mut self) {
        if self.owned {
            // SAFETY: the mapping is ours, and its allocator is gone.
            unsafe { libc::munmap(self.base.cast(), self.len) };
        }
    }
}

/// No allocator: it hands out the cache lines of a small arena in turn, whatever the size, and
/// so shows what a case's own loop costs.
pub struct Floor {
    arena: &'static Arena,
    next: usize,
}

impl Floor {
    const LEN: usize = 1 << 20;

    pub fn new() -> Self {
        static ARENA: std::sync::LazyLock<Arena> =
            std::sync::LazyLock::new(|| Arena::new(Floor::LEN));
        Self { arena: &ARENA, next: 0 }
    }
}

impl Subject for Floor {
    type Block = Raw;

    #[inline(always)]
    fn alloc(&mut self, size: usize) -> Option<Raw> {
        self.next = (self.next + 64) % Self::LEN;
        Some(Raw { ptr: NonNull::new(self.arena.base.wrapping_add(self.next))?, size })
    }

    #[inline(always)]
    fn free(&mut self, block: Raw) {
        crate::work::keep(block.ptr.as_ptr());
    }
}
