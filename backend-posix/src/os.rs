//! The services that this backend shares with the others.

pub(crate) use pinpool_os::*;

/// The word behind [`Process`], if the kernel wipes it on fork. It is only ever read.
#[inline]
#[cfg(not(loom))]
#[allow(unsafe_code)]
pub(crate) fn wiped_word() -> Option<&'static std::sync::atomic::AtomicUsize> {
    // SAFETY: no caller in this crate writes the word, or gives it out.
    process::Words::wiped().map(|words| unsafe { words.private() })
}
