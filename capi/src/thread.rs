//! The calling thread's way to its pool caches.
//!
//! In a library, Rust reaches a thread-local through a call, which costs a third of an allocation.
//! Where it can, this keeps the thread-local's address in a word of the initial-exec model instead.
#![allow(unsafe_code)]

pub(crate) use imp::{remember, slot};

#[cfg(all(target_arch = "x86_64", target_pointer_width = "64", target_env = "gnu"))]
mod imp {
    use std::arch::{asm, global_asm};

    use pinpool::ThreadSlot;

    global_asm!(
        ".pushsection .tbss,\"awT\",@nobits",
        ".balign 8",
        ".globl pinpool_thread_slot",
        ".hidden pinpool_thread_slot",
        ".type pinpool_thread_slot,@tls_object",
        "pinpool_thread_slot: .zero 8",
        ".popsection",
    );

    /// `None` until this thread has called [`remember`].
    #[inline(always)]
    pub(crate) fn slot() -> Option<ThreadSlot> {
        let word: *const u8;
        // SAFETY: the word is this thread's, and holds zero or its slot.
        unsafe {
            asm!(
                "mov {0}, qword ptr [rip + pinpool_thread_slot@gottpoff]",
                "mov {0}, qword ptr fs:[{0}]",
                out(reg) word,
                options(nostack, preserves_flags, readonly, pure),
            );
            std::mem::transmute::<*const u8, Option<ThreadSlot>>(word)
        }
    }

    #[inline]
    pub(crate) fn remember() {
        // SAFETY: the word is this thread's, and a slot is a pointer.
        unsafe {
            asm!(
                "mov {0}, qword ptr [rip + pinpool_thread_slot@gottpoff]",
                "mov qword ptr fs:[{0}], {1}",
                out(reg) _,
                in(reg) std::mem::transmute::<ThreadSlot, *const u8>(ThreadSlot::current()),
                options(nostack, preserves_flags),
            );
        }
    }
}

#[cfg(not(all(target_arch = "x86_64", target_pointer_width = "64", target_env = "gnu")))]
mod imp {
    use pinpool::ThreadSlot;

    #[inline(always)]
    pub(crate) fn slot() -> Option<ThreadSlot> {
        Some(ThreadSlot::current())
    }

    pub(crate) fn remember() {}
}
