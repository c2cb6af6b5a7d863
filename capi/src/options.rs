//! The rights and flags that several calls take.

use pinpool::{Access, Error};

use crate::args::invalid;

/// What a device may do with memory. With 0, it may read and write on this process's behalf.
pub type pinpool_access = u32;

/// The device may not write on this process's behalf.
pub const PINPOOL_READ_ONLY: pinpool_access = 1;
/// A peer may write.
pub const PINPOOL_REMOTE_WRITE: pinpool_access = 2;
/// A peer may read.
pub const PINPOOL_REMOTE_READ: pinpool_access = 4;
/// A peer may run atomic operations.
pub const PINPOOL_REMOTE_ATOMIC: pinpool_access = 8;

/// Each call names the flags that it takes, and refuses the others.
pub type pinpool_flags = u32;

/// Reads the PINPOOL_* variables, which override the settings text.
pub const PINPOOL_ENVIRONMENT: pinpool_flags = 0x100;
/// Puts registration off until a key is first asked for.
pub const PINPOOL_LAZY: pinpool_flags = 0x200;
/// The entry serves the allocations that name none.
pub const PINPOOL_DEFAULT: pinpool_flags = 0x400;
/// The memory is a device's own, which the CPU must not touch.
pub const PINPOOL_DEVICE_MEMORY: pinpool_flags = 0x800;
/// Exports device memory as a dma-buf, through which verbs registers it.
pub const PINPOOL_DMA_BUF: pinpool_flags = 0x1000;
/// Live registrations must not overlap.
pub const PINPOOL_NO_OVERLAP: pinpool_flags = 0x2000;
/// The device may reorder its accesses.
pub const PINPOOL_RELAXED_ORDERING: pinpool_flags = 0x4000;
/// Registers without pinning.
pub const PINPOOL_ON_DEMAND_PAGING: pinpool_flags = 0x8000;
/// The caller invalidates all memory that goes away, so the cache needs no monitor.
pub const PINPOOL_EXPLICIT: pinpool_flags = 0x10000;
/// Allows remote rights. A remote key works until it is deregistered, which may be long after its
/// lease is released.
pub const PINPOOL_ALLOW_REMOTE: pinpool_flags = 0x20000;
/// It lasts: a registration is never evicted, and a region's file outlives its last process.
pub const PINPOOL_PERSIST: pinpool_flags = 0x40000;
/// Never registers: a miss is PINPOOL_NOT_FOUND.
pub const PINPOOL_HIT_ONLY: pinpool_flags = 0x80000;
/// A registration belongs to its address, as with mlock, and not to the pages that were there. A
/// cache then keeps it only while it is leased or persistent.
pub const PINPOOL_PINS_BY_ADDRESS: pinpool_flags = 0x1000000;
/// Also caches MAP_SHARED mappings of memfd, tmpfs and hugetlbfs files, and shared anonymous ones.
/// The kernel does not report what happens to the file. So invalidate a range before any process
/// truncates its file, punches a hole in it, or discards its pages through another mapping.
pub const PINPOOL_WATCH_SHARED: pinpool_flags = 0x2000000;

#[inline]
pub(crate) fn access(bits: pinpool_access) -> Result<Access, Error> {
    Access::from_bits(bits ^ PINPOOL_READ_ONLY).ok_or_else(|| invalid("an access right is unknown"))
}

pub(crate) fn access_bits(access: Access) -> pinpool_access {
    access.bits() ^ PINPOOL_READ_ONLY
}

/// Whether each of `known` is in `bits`, which must hold no other.
#[inline]
pub(crate) fn flags<const N: usize>(
    bits: pinpool_flags,
    known: [pinpool_flags; N],
) -> Result<[bool; N], Error> {
    match known.iter().fold(bits, |rest, flag| rest & !flag) {
        0 => Ok(known.map(|flag| bits & flag != 0)),
        rest => {
            Err(invalid("this call does not take a flag").with_detail(format_args!("{rest:#x}")))
        }
    }
}

/// Calls the builder's method for each of these fields that is not zero.
macro_rules! apply {
    ($builder:expr, $given:ident, $($field:ident),+) => {{
        let builder = $builder;
        $(let builder = if $given.$field == 0 { builder } else { builder.$field($given.$field) };)+
        builder
    }};
}
pub(crate) use apply;
