//! Opening a stored region whose objects may have been through a power cut.

use std::fs::{self, File};
use std::time::{Duration, Instant};

use pinpool_core::shm::protocol::{Header, Locks, Table, View, error};
use pinpool_core::{Error, ErrorKind};

use super::locks::LockFile;
use super::mapping::Mapping;
use super::storage::{self, is_in_memory};
use crate::shm::sys::{self, os_error};

/// Locked from before an opener asks whether it is alone until it has arrived.
const RESTORER_BYTE: u32 = 1;
const PATIENCE: Duration = Duration::from_secs(10);

/// A number, not 0, that differs from one run of the machine to the next.
fn this_boot() -> u32 {
    let id = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    id.get(..8).and_then(|start| u32::from_str_radix(start, 16).ok()).unwrap_or(0).max(1)
}

/// [`this_boot`] if the region can outlast it, and otherwise 0.
pub(super) fn boot_to_record(file: &File, header: &Header) -> u32 {
    if header.persist && !is_in_memory(file) { this_boot() } else { 0 }
}

/// [`LockFile::arrive`], after restoring the objects if this is the first to come since a restart.
pub(super) fn arrive(file: &File, header: Header, locks: &LockFile) -> Result<bool, Error> {
    // Whatever is wrong with the region is reported later, where it is used.
    let mapping = header.persist.then(|| Mapping::new(file, header.size.max(1)).ok()).flatten();
    let view = mapping.as_ref().and_then(|it| View::new(it.bytes(), header, sys::signals()).ok());
    let table = view.and_then(|view| Table::find(&view).ok()?);
    let Some(table) = table.filter(|table| table.last_boot().is_some()) else {
        return locks.arrive();
    };

    let start = Instant::now();
    while !locks.try_lock(RESTORER_BYTE)? {
        if start.elapsed() > PATIENCE {
            return Err(error(
                ErrorKind::NotReady,
                "another process is restoring the region's objects",
            )
            .with_cure("open it with a longer timeout"));
        }
        std::thread::sleep(Duration::from_millis(1));
    }
    let boot = this_boot();
    if table.last_boot() != Some(boot) && !locks.is_open_elsewhere() {
        // A copy of a stored region may have holes.
        if let Err(cause) = storage::reserve(file, 0..header.size)
            && cause.raw_os_error() != Some(libc::EOPNOTSUPP)
        {
            return Err(os_error("cannot reserve the region", &cause));
        }
        table.restore(boot);
    }
    let has_arrived = locks.arrive();
    locks.unlock(RESTORER_BYTE);
    has_arrived
}
