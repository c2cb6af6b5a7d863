//! The limit on pinned memory, and the error for meeting it.
#![allow(unsafe_code)]

use std::os::unix::fs::MetadataExt;

use pinpool_core::registrar::Limits;
use pinpool_core::{Allowances, Error, ErrorKind};

/// How many bytes this thread may pin, or `usize::MAX` if there is no limit or it is exempt.
pub fn budget() -> usize {
    Some(limit()).filter(|&limit| limit != usize::MAX && !is_exempt()).unwrap_or(usize::MAX)
}

/// `limits`, for a registrar that pins against the [`budget`] as it is now.
pub fn bound(mut limits: Limits) -> Limits {
    limits.max_bytes = budget();
    if limits.max_bytes != usize::MAX {
        limits.allowances = limits.allowances.and(Allowances::MEMLOCK);
    }
    limits
}

fn limit() -> usize {
    let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: 0 };
    // SAFETY: the kernel writes one `rlimit`.
    unsafe { libc::getrlimit(libc::RLIMIT_MEMLOCK, &mut limit) };
    usize::try_from(limit.rlim_cur).unwrap_or(usize::MAX)
}

/// Whether the thread has CAP_IPC_LOCK. Having it in a user namespace does not count.
fn is_exempt() -> bool {
    const VERSION_3: u32 = 0x2008_0522;
    const CAP_IPC_LOCK: u32 = 14;
    const FIRST_USER_NAMESPACE: u64 = 0xEFFF_FFFD;
    let mut header = [VERSION_3, 0];
    // Effective, permitted and inheritable, for the low capabilities and then the high ones.
    let mut sets = [0u32; 6];
    // SAFETY: both arrays have the layout of version 3.
    unsafe { libc::syscall(libc::SYS_capget, header.as_mut_ptr(), sets.as_mut_ptr()) };
    let namespace = || std::fs::metadata("/proc/thread-self/ns/user").ok().map(|file| file.ino());
    sets[0] >> CAP_IPC_LOCK & 1 == 1 && namespace().is_none_or(|id| id == FIRST_USER_NAMESPACE)
}

/// The bytes that the kernel counts as pinned for devices. This allocates.
pub fn pinned_bytes() -> Option<usize> {
    let status = std::fs::read_to_string("/proc/thread-self/status").ok()?;
    let value = status.lines().find_map(|line| line.strip_prefix("VmPin:"))?;
    value.split_whitespace().next()?.parse::<usize>().ok()?.checked_mul(1024)
}

/// Says that `request` bytes could not be pinned beside the `pinned` that the caller holds.
pub fn error(backend: &'static str, errno: i32, request: usize, pinned: usize) -> Error {
    let error = Error::new(ErrorKind::Exhausted, "cannot pin memory")
        .with_backend(backend)
        .with_os_code(errno)
        .with_request(request)
        .with_usage(pinned);
    let budget = budget();
    if budget == usize::MAX {
        return error.with_cure("check free memory and vm.max_map_count");
    }
    error.with_limit("RLIMIT_MEMLOCK", budget).with_cure(
        if pinned.saturating_add(request) > budget {
            "raise `ulimit -l`"
        } else {
            "raise `ulimit -l`, which other pinned memory counts against too"
        },
    )
}
