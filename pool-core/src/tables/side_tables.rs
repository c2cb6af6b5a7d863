//! The allocator that records come from.
#![allow(unsafe_code)]

use core::alloc::{GlobalAlloc, Layout};
use core::fmt;
use core::mem::MaybeUninit;
use core::ptr::NonNull;

use crate::{Error, ErrorKind};

/// The allocator for a part's own records. It is used on slow paths only, sometimes under the
/// part's lock, so it must not lead back into that part.
#[derive(Clone, Copy)]
pub struct SideTables(pub(super) &'static (dyn GlobalAlloc + Sync));

impl SideTables {
    /// The global allocator. With the `alloc` feature this is the default.
    #[cfg(feature = "alloc")]
    pub const fn global() -> Self {
        Self(&Global)
    }

    /// An allocator of the caller's, such as `std::alloc::System`.
    pub const fn new(allocator: &'static (impl GlobalAlloc + Sync)) -> Self {
        Self(allocator)
    }

    /// A first-fit heap in `buffer`, for programs with no allocator. A buffer too small for the
    /// heap's own header is an error, and is not written to.
    pub fn in_buffer(buffer: &'static mut [MaybeUninit<u8>]) -> Result<Self, Error> {
        const SMALLEST_HEAP: usize = 4 * size_of::<usize>();
        let padding = buffer.as_ptr().addr().wrapping_neg() % align_of::<BufferHeap>();
        let header = padding + size_of::<BufferHeap>();
        if buffer.len() < header + SMALLEST_HEAP {
            return Err(Error::invalid("the buffer is too small for side tables")
                .with_request(header + SMALLEST_HEAP)
                .with_limit("the buffer", buffer.len()));
        }
        let (front, rest) = buffer.split_at_mut(header);
        let heap =
            BufferHeap(spin::mutex::SpinMutex::new(linked_list_allocator::Heap::from_slice(rest)));
        let slot = front[padding..].as_mut_ptr().cast::<MaybeUninit<BufferHeap>>();
        // SAFETY: the slot is aligned, large enough, and ours for good.
        Ok(Self(unsafe { &mut *slot }.write(heap)))
    }

    /// What a builder uses: the caller's choice, or else the global allocator if there is one.
    pub(crate) fn or_default(chosen: Option<Self>) -> Result<Self, Error> {
        #[cfg(feature = "alloc")]
        let chosen = chosen.or(Some(Self::global()));
        chosen.ok_or_else(|| {
            Error::invalid("there is no allocator for the side tables")
                .with_cure("pass `SideTables`, or turn on the `alloc` feature")
        })
    }

    pub(crate) fn allocate(self, layout: Layout) -> Result<NonNull<u8>, Error> {
        if layout.size() == 0 {
            return Ok(layout.dangling_ptr());
        }
        // SAFETY: the size is not zero.
        NonNull::new(unsafe { self.0.alloc(layout) }).ok_or_else(|| exhausted(layout.size()))
    }

    /// # Safety
    ///
    /// `ptr` came from `allocate` with `layout`, and is not used again.
    pub(crate) unsafe fn deallocate(self, ptr: NonNull<u8>, layout: Layout) {
        if layout.size() != 0 {
            // SAFETY: these tables gave the block with this layout, and it is not used again.
            unsafe { self.0.dealloc(ptr.as_ptr(), layout) }
        }
    }

    /// Moves `value` into a record that lives until [`remove`](Self::remove).
    pub(crate) fn place<T>(self, value: T) -> Result<NonNull<T>, Error> {
        let ptr = self.allocate(Layout::new::<T>())?.cast::<T>();
        // SAFETY: fresh memory of the right layout.
        unsafe { ptr.write(value) };
        Ok(ptr)
    }

    /// Drops and frees a record.
    ///
    /// # Safety
    ///
    /// `ptr` came from `place` on these tables, and is not used again.
    pub(crate) unsafe fn remove<T: ?Sized>(self, ptr: NonNull<T>) {
        // SAFETY: `place` made the record here, and it is not used again.
        unsafe {
            let layout = Layout::for_value(ptr.as_ref());
            ptr.drop_in_place();
            self.deallocate(ptr.cast(), layout);
        }
    }
}

impl fmt::Debug for SideTables {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("SideTables")
    }
}

/// The backend that their errors name.
pub(crate) const NAME: &str = "side tables";

#[cold]
pub(crate) fn exhausted(bytes: usize) -> Error {
    Error::new(ErrorKind::Exhausted, "out of memory for records")
        .with_backend(NAME)
        .with_request(bytes)
        .with_cure("give the side tables more room")
}

struct BufferHeap(spin::mutex::SpinMutex<linked_list_allocator::Heap>);

// SAFETY: the heap hands out disjoint blocks of the layout asked for.
unsafe impl GlobalAlloc for BufferHeap {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        self.0.lock().allocate_first_fit(layout).map_or(core::ptr::null_mut(), NonNull::as_ptr)
    }

    unsafe fn dealloc(&self, ptr: *mut u8, layout: Layout) {
        // SAFETY: the caller got `ptr` from `alloc`.
        unsafe { self.0.lock().deallocate(NonNull::new_unchecked(ptr), layout) }
    }
}

#[cfg(feature = "alloc")]
struct Global;

// SAFETY: every call is forwarded.
#[cfg(feature = "alloc")]
unsafe impl GlobalAlloc for Global {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the global allocator has this method's contract.
        unsafe { alloc::alloc::alloc(layout) }
    }

    unsafe fn dealloc(&self, ptr: *mut u8, layout: Layout) {
        // SAFETY: the global allocator has this method's contract.
        unsafe { alloc::alloc::dealloc(ptr, layout) }
    }

    unsafe fn realloc(&self, ptr: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the global allocator has this method's contract.
        unsafe { alloc::alloc::realloc(ptr, layout, size) }
    }
}
