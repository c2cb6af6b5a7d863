//! Tells a process from its forked children. Nothing here takes a lock, which a fork could leave
//! held.
#![allow(unsafe_code)]

use core::ptr;
use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};

/// Identifies the process that made a resource, so that a forked child leaves it alone.
///
/// The identity lives in a page that the kernel wipes on fork. Unlike a PID it cannot repeat in a
/// new PID namespace, and reading it takes no system call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Process(usize);

impl Process {
    /// The calling process.
    #[inline]
    pub fn current() -> Self {
        Self(Words::wiped().map_or_else(|| std::process::id() as usize, Words::identity))
    }

    /// A number that is not 0, and that no ancestor of the process has.
    #[cfg(not(loom))]
    pub(crate) fn number(self) -> usize {
        self.0
    }

    /// Whether this is the calling process.
    #[inline]
    pub fn is_current(self) -> bool {
        self == Self::current()
    }
}

/// Two words that are zero in a new process, until they are asked for.
#[derive(Debug)]
pub struct Words {
    /// The process's identity, on which soundness rests.
    private: AtomicUsize,
    /// Starts as a copy of it, for safe code to hold. Nothing relies on its value.
    public: AtomicUsize,
}

/// Used where the kernel wipes no pages. An at-fork handler clears them.
static UNWIPED: Words = Words { private: AtomicUsize::new(0), public: AtomicUsize::new(0) };
/// Null, then for good either the wiped page or `UNWIPED`.
static WORDS: AtomicPtr<Words> = AtomicPtr::new(ptr::null_mut());

impl Words {
    /// The words, if they are in a page that the kernel wipes on fork.
    #[inline]
    pub fn wiped() -> Option<&'static Self> {
        let mut words = WORDS.load(Acquire);
        if words.is_null() {
            words = map_wiped_page();
        }
        // SAFETY: the published page is zero-filled and never unmapped.
        (!ptr::eq(words, &UNWIPED)).then(|| unsafe { &*words })
    }

    /// The words, with this process's value. Where the kernel wipes no pages, the first call
    /// installs an at-fork handler.
    pub fn get() -> &'static Self {
        static IS_INSTALLED: AtomicBool = AtomicBool::new(false);
        extern "C" fn clear() {
            UNWIPED.private.store(0, Relaxed);
            UNWIPED.public.store(0, Relaxed);
        }
        let words = Self::wiped().unwrap_or_else(|| {
            // Racing threads may each install it, which does no harm.
            if !IS_INSTALLED.load(Acquire) {
                // SAFETY: the handler only stores to atomics.
                unsafe { libc::pthread_atfork(None, None, Some(clear)) };
                IS_INSTALLED.store(true, Release);
            }
            &UNWIPED
        });
        let _ = words.public.compare_exchange(0, words.identity(), Relaxed, Relaxed);
        words
    }

    /// A word that changes in a forked child, and that anyone may write.
    pub fn public(&self) -> &AtomicUsize {
        &self.public
    }

    /// The word that holds the identity.
    ///
    /// # Safety
    ///
    /// The caller never writes it, and never gives it to code that may.
    #[inline]
    pub unsafe fn private(&self) -> &AtomicUsize {
        &self.private
    }

    #[inline]
    fn identity(&self) -> usize {
        // Inherited by children, so that each takes a number that no ancestor has.
        static LAST: AtomicUsize = AtomicUsize::new(0);
        match self.private.load(Relaxed) {
            0 => {
                let fresh = LAST.fetch_add(1, Relaxed) + 1;
                self.private.compare_exchange(0, fresh, Relaxed, Relaxed).err().unwrap_or(fresh)
            }
            identity => identity,
        }
    }
}

#[cold]
fn map_wiped_page() -> *mut Words {
    let (rw, private) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANON);
    // SAFETY: the calls concern only a mapping that this function makes. Each rounds its length up
    // to a page.
    unsafe {
        let page = libc::mmap(ptr::null_mut(), 1, rw, private, -1, 0);
        let mapped = page != libc::MAP_FAILED;
        // QEMU's user mode accepts any advice and follows none, so also try one that must fail.
        let accepts = |advice| libc::madvise(page, 1, advice) == 0;
        let wiped = mapped && accepts(libc::MADV_WIPEONFORK) && !accepts(-1);
        let ours = if wiped { page.cast() } else { ptr::from_ref(&UNWIPED).cast_mut() };
        let raced = WORDS.compare_exchange(ptr::null_mut(), ours, AcqRel, Acquire).err();
        if mapped && (raced.is_some() || !wiped) {
            libc::munmap(page, 1);
        }
        raced.unwrap_or(ours)
    }
}
