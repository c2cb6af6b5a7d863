//! Regions: memory that processes share.
#![allow(unsafe_code)]

use std::ffi::{CStr, OsStr, c_char, c_int, c_void};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr::null_mut;
use std::time::Duration;

use pinpool::Error;
use pinpool::posix::{HugePageSize, HugePages};
use pinpool::shm::Region;

use crate::args::{self, growable, invalid, output, stats};
use crate::error::{call, pinpool_error, pinpool_status};
use crate::fallbacks::fallback_bits;
use crate::handle::{create, get, kind};
use crate::options::{self, PINPOOL_PERSIST, pinpool_flags};
use crate::registrar::descriptor;
use crate::source::pinpool_source;

/// Memory that processes share, and this process's seat in it.
pub struct pinpool_region(pub(crate) Region);
kind!(pinpool_region, Region);

/// The options of a new region.
#[repr(C)]
pub struct pinpool_region_options {
    /// The sizeof this struct.
    pub struct_size: usize,
    /// Its size, tables included.
    pub size: usize,
    /// A name, or a path if it has a slash. If NULL, the region is anonymous and leaves nothing behind.
    pub name: *const c_char,
    /// How many processes can use it at once, or 0 for 64.
    pub seats: usize,
    /// The power of two in which processes claim space, or 0 to suit the size.
    pub chunk_size: usize,
    /// 2 MiB or 1 GiB to prefer huge pages, or 0.
    pub huge_page_size: usize,
    /// PINPOOL_PERSIST.
    pub flags: pinpool_flags,
    /// Zero.
    pub reserved: u32,
}

/// Where a region is, and how it is used.
#[repr(C)]
pub struct pinpool_region_stats {
    /// The sizeof this struct, which the caller sets.
    pub struct_size: usize,
    /// Its first byte in this process.
    pub base: *mut c_void,
    /// Its size, tables included.
    pub size: usize,
    /// The bytes that can be claimed.
    pub capacity_bytes: usize,
    /// Those that no one has claimed.
    pub free_bytes: usize,
    /// Those that this seat has claimed.
    pub claimed_bytes: usize,
    /// The unit in which they are claimed.
    pub chunk_size: usize,
    /// The size of the backing pages.
    pub page_size: usize,
    /// How many seats there are.
    pub seats: usize,
    /// The seats whose tenants are not known to be gone.
    pub seats_taken: usize,
    /// The seats whose tenants are gone, and which are yet to be reclaimed.
    pub seats_gone: usize,
    /// The PINPOOL_FELL_BACK_* bits. Only the creator knows them.
    pub fallbacks: usize,
}
growable!(pinpool_region_options, pinpool_region_stats);

/// A timeout in nanoseconds. A negative one never passes.
pub type pinpool_timeout = i64;

pub(crate) fn duration(timeout: pinpool_timeout) -> Duration {
    timeout.try_into().map_or(Duration::MAX, Duration::from_nanos)
}

unsafe fn as_path<'a>(name: *const c_char) -> Result<Option<&'a Path>, Error> {
    args::address(name.cast(), "name")?;
    let bytes = CStr::from_ptr(name).to_bytes();
    Ok(bytes.contains(&b'/').then(|| OsStr::from_bytes(bytes).as_ref()))
}

/// Creates a region and reserves all its space. The only file that it replaces is that of a region
/// whose processes have all died, and that was not made to persist. Making or opening a region
/// installs an at-fork handler, which keeps a child out of its parent's seat.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinpool_region_create(
    options: *const pinpool_region_options,
    region: *mut *mut pinpool_region,
    error: *mut pinpool_error,
) -> pinpool_status {
    create(region, error, || {
        let given = args::read(options)?;
        options::flags(given.reserved, [])?;
        let [persist] = options::flags(given.flags, [PINPOOL_PERSIST])?;
        let mut builder =
            Region::builder(given.size).persist(persist).huge_pages(match given.huge_page_size {
                0 => HugePages::Default,
                0x20_0000 => HugePages::Prefer(HugePageSize::Size2MiB),
                0x4000_0000 => HugePages::Prefer(HugePageSize::Size1GiB),
                _ => return Err(invalid("huge_page_size is not 0, 2 MiB or 1 GiB")),
            });
        if !given.name.is_null() {
            builder = match as_path(given.name)? {
                Some(path) => builder.path(path),
                None => builder.name(args::text(given.name, "name")?),
            };
        }
        Ok(pinpool_region(options::apply!(builder, given, seats, chunk_size).build()?))
    })
}

/// Opens a region by its name, or by its path if that has a slash, and waits for it to be created.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinpool_region_open(
    name: *const c_char,
    timeout: pinpool_timeout,
    region: *mut *mut pinpool_region,
    error: *mut pinpool_error,
) -> pinpool_status {
    create(region, error, || {
        Ok(pinpool_region(match as_path(name)? {
            Some(path) => Region::open_path(path, duration(timeout))?,
            None => Region::open(args::text(name, "name")?, duration(timeout))?,
        }))
    })
}

/// Opens a region by a descriptor that was inherited or sent over a socket, and stays the caller's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinpool_region_open_fd(
    fd: c_int,
    region: *mut *mut pinpool_region,
    error: *mut pinpool_error,
) -> pinpool_status {
    create(region, error, || Region::from_fd(descriptor(fd)?).map(pinpool_region))
}

/// Opens a region once more, for another seat. This is how a forked child joins.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinpool_region_reopen(
    region: *mut pinpool_region,
    again: *mut *mut pinpool_region,
    error: *mut pinpool_error,
) -> pinpool_status {
    create(again, error, || get(region)?.0.reopen().map(pinpool_region))
}

/// The descriptor to pass to another process. It is the region's, and closes on exec.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinpool_region_fd(
    region: *mut pinpool_region,
    fd: *mut c_int,
    error: *mut pinpool_error,
) -> pinpool_status {
    call(error, || {
        let fd = output(fd, -1, "fd")?;
        *fd = get(region)?.0.as_fd().as_raw_fd();
        Ok(())
    })
}

/// A source of the region's memory. What this process claims comes back when it leaves or dies.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinpool_source_region(
    region: *mut pinpool_region,
    source: *mut *mut pinpool_source,
    error: *mut pinpool_error,
) -> pinpool_status {
    create(source, error, || Ok(pinpool_source::new(get(region)?.0.clone(), false)))
}

/// The offset of an address, which means the same in every process.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinpool_region_offset(
    region: *mut pinpool_region,
    address: *const c_void,
    offset: *mut u64,
    error: *mut pinpool_error,
) -> pinpool_status {
    call(error, || {
        let offset = output(offset, 0, "offset")?;
        *offset = get(region)?.0.offset_of(args::address(address, "address")?)?;
        Ok(())
    })
}

/// The address here of the `size` bytes at `offset`, which are checked to lie in the region.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinpool_region_address(
    region: *mut pinpool_region,
    offset: u64,
    size: usize,
    address: *mut *mut c_void,
    error: *mut pinpool_error,
) -> pinpool_status {
    call(error, || {
        let address = output(address, null_mut(), "address")?;
        *address = get(region)?.0.ptr_at(offset, size)?.as_ptr().cast();
        Ok(())
    })
}

/// The `size` bytes called `name`, which belong to the region and outlast any process. The first to
/// ask makes them, as zeroes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinpool_region_area(
    region: *mut pinpool_region,
    name: *const c_char,
    size: usize,
    address: *mut *mut c_void,
    error: *mut pinpool_error,
) -> pinpool_status {
    call(error, || {
        let address = output(address, null_mut(), "address")?;
        *address = get(region)?.0.area(args::text(name, "name")?, size)?.as_mut_ptr().cast();
        Ok(())
    })
}

/// Writes a file-backed region to its disk, and blocks until it is there.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinpool_region_sync(
    region: *mut pinpool_region,
    error: *mut pinpool_error,
) -> pinpool_status {
    call(error, || get(region)?.0.sync())
}

/// Fills `*stats`, in time proportional to the number of seats and chunks.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinpool_region_get_stats(
    region: *mut pinpool_region,
    stats: *mut pinpool_region_stats,
    error: *mut pinpool_error,
) -> pinpool_status {
    call(error, || {
        let region = &get(region)?.0;
        let from = region.stats();
        args::write(
            stats,
            stats!(pinpool_region_stats, from,
            [capacity_bytes, free_bytes, claimed_bytes, chunk_size, page_size, seats, seats_taken, seats_gone],
            base: region.base().as_ptr().cast(), size: region.size(),
            fallbacks: fallback_bits(from.fallbacks)),
        )
    })
}
