//! The proof that the program's global allocator reports its frees.
#![allow(unsafe_code)]

use core::sync::atomic::AtomicUsize;

use super::notifier::Notifier;
use crate::Error;

/// Shows that the global allocator is a [`NotifyingAllocator`](super::NotifyingAllocator). It comes
/// from [`global_heap!`](crate::global_heap), for [`CacheBuilder::heap`](super::CacheBuilder::heap).
#[derive(Clone, Copy, Debug)]
pub struct GlobalHeap(&'static Notifier);

impl GlobalHeap {
    /// # Safety
    ///
    /// `notifier` is that of the `NotifyingAllocator` which is the global allocator.
    #[doc(hidden)]
    pub const unsafe fn new(notifier: &'static Notifier) -> Self {
        Self(notifier)
    }

    pub(super) fn notifier(self) -> &'static Notifier {
        self.0
    }
}

/// The word by which a cache of the heap notices a fork, whose child has other pages.
pub(super) fn process_word(
    _given: Option<&'static AtomicUsize>,
) -> Result<&'static AtomicUsize, Error> {
    #[cfg(all(feature = "std", target_os = "linux"))]
    // SAFETY: a cache only reads the word, and gives it to no one.
    return Ok(unsafe { crate::process::Words::get().private() });
    #[cfg(not(all(feature = "std", target_os = "linux")))]
    _given.ok_or_else(|| {
        Error::invalid("a cache of the heap could not tell a forked child from its parent")
            .with_cure("set a process word")
    })
}

/// Installs `TYPE = VALUE`, wrapped in a [`NotifyingAllocator`](crate::cache::NotifyingAllocator), as
/// the global allocator, and gives the [`GlobalHeap`](crate::cache::GlobalHeap) that proves it.
///
/// ```
/// use pinpool_core::cache::{Cache, GlobalHeap};
/// use pinpool_core::{Access, global_heap};
/// use std::alloc::System;
///
/// static HEAP: GlobalHeap = global_heap!(System = System);
///
/// # let nic = pinpool_core::testing::MockRegistrar::new("nic");
/// let cache = Cache::builder(nic).heap(HEAP).build()?;
/// let message = vec![7_u8; 1 << 20];
/// drop(cache.acquire(&message, Access::default())?);
/// drop(cache.acquire(&message[100..200], Access::default())?);
/// drop(message);
/// assert_eq!((cache.stats().hits, cache.stats().invalidations), (1, 1));
/// # Ok::<(), pinpool_core::Error>(())
/// ```
///
/// Link the standard library statically, as is the default. With `-C prefer-dynamic` or a Rust
/// `dylib`, some frees can go past any `#[global_allocator]`, and a key can then be stale.
///
/// A program that has another global allocator does not compile:
///
/// ```compile_fail
/// # use {pinpool_core::{cache::GlobalHeap, global_heap}, std::alloc::System};
/// #[global_allocator]
/// static OTHER: System = System;
/// static HEAP: GlobalHeap = global_heap!(System = System);
/// ```
#[macro_export]
macro_rules! global_heap {
    ($type:ty = $value:expr) => {{
        #[$crate::cache::__global_allocator]
        static PINPOOL_ALLOCATOR: $crate::cache::NotifyingAllocator<$type> =
            $crate::cache::NotifyingAllocator::new($value);
        let notifier = $crate::cache::NotifyingAllocator::notifier(&PINPOOL_ALLOCATOR);
        // SAFETY: the attribute makes it the global allocator, of which a program has only one.
        unsafe { $crate::cache::GlobalHeap::new(notifier) }
    }};
}
