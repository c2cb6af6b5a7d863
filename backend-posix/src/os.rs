//! The services that this backend shares with the others.

use std::sync::atomic::AtomicUsize;

pub(crate) use pinpool_os::*;

/// The word behind [`Process`], if the kernel wipes it on fork. It is only ever read.
#[inline]
#[allow(unsafe_code)]
pub(crate) fn wiped_word() -> Option<&'static AtomicUsize> {
    // SAFETY: no caller in this crate writes the word, or gives it out.
    process::Words::wiped().map(|words| unsafe { words.private() })
}
