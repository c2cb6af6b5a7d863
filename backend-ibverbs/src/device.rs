//! Finding the verbs devices of this machine.
#![allow(unsafe_code)]

use std::ffi::{CStr, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr::NonNull;
use std::{fs, slice};

use pinpool_core::Error;
use pinpool_os::errno;

use crate::bindings::{
    Api, ibv_device, ibv_free_device_list, ibv_get_device_guid, ibv_get_device_list,
};
use crate::error::from_errno;

/// A verbs device.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct DeviceInfo {
    /// The kernel's name for it, such as `mlx5_0`.
    pub name: String,
    /// Its node GUID.
    pub guid: u64,
    /// The NUMA node that it hangs off, where a pool for it is best placed. A software device has
    /// none, and nor may a device in a machine with one node.
    pub numa_node: Option<u32>,
}

impl DeviceInfo {
    /// # Safety
    ///
    /// `device` is live.
    pub(crate) unsafe fn of(device: *mut ibv_device) -> Self {
        // SAFETY: the device is live, and libibverbs terminates both strings.
        let (name, path, guid) = unsafe {
            let name = CStr::from_ptr((*device).name.as_ptr());
            (name, CStr::from_ptr((*device).ibdev_path.as_ptr()), ibv_get_device_guid(device))
        };
        Self {
            name: name.to_string_lossy().into_owned(),
            guid: u64::from_be(guid),
            numa_node: numa_node(Path::new(OsStr::from_bytes(path.to_bytes()))),
        }
    }
}

/// Reads the node from a device's folder in sysfs, where -1 stands for none.
fn numa_node(folder: &Path) -> Option<u32> {
    fs::read_to_string(folder.join("device/numa_node")).ok()?.trim().parse().ok()
}

/// Lists the verbs devices. A kernel without RDMA support has none. If libibverbs is missing or too
/// old, the error says so. This calls the OS.
///
/// ```no_run
/// for device in pinpool_ibverbs::devices()? {
///     println!("{} is on node {:?}", device.name, device.numa_node);
/// }
/// # Ok::<(), pinpool_core::Error>(())
/// ```
pub fn devices() -> Result<Vec<DeviceInfo>, Error> {
    Ok(DeviceList::get()?.iter().map(|(_, info)| info).collect())
}

/// libibverbs' list, which keeps its devices alive.
pub(crate) struct DeviceList {
    array: Option<NonNull<*mut ibv_device>>,
    len: usize,
}

impl DeviceList {
    pub(crate) fn get() -> Result<Self, Error> {
        Api::get()?;
        let mut len = 0;
        // SAFETY: `len` is writable.
        let array = NonNull::new(unsafe { ibv_get_device_list(&mut len) });
        match (array, errno()) {
            (Some(_), _) | (None, libc::ENOSYS) => Ok(Self { array, len: len as usize }),
            (None, code) => Err(from_errno("cannot list the devices", code)),
        }
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (*mut ibv_device, DeviceInfo)> {
        // SAFETY: the array has `len` entries until it is freed.
        let all =
            self.array.map(|array| unsafe { slice::from_raw_parts(array.as_ptr(), self.len) });
        // SAFETY: the list keeps each device alive.
        all.into_iter().flatten().map(|&device| (device, unsafe { DeviceInfo::of(device) }))
    }
}

impl Drop for DeviceList {
    fn drop(&mut self) {
        if let Some(array) = self.array {
            // SAFETY: `get` got it, and a device that was opened outlives the list.
            unsafe { ibv_free_device_list(array.as_ptr()) }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_node_comes_from_sysfs_and_minus_one_is_none() {
        let folder = std::env::temp_dir().join(format!("pinpool-sysfs-{}", std::process::id()));
        fs::create_dir_all(folder.join("device")).unwrap();
        assert_eq!(numa_node(&folder), None);
        for (text, node) in [("1\n", Some(1)), ("-1\n", None)] {
            fs::write(folder.join("device/numa_node"), text).unwrap();
            assert_eq!(numa_node(&folder), node);
        }
        fs::remove_dir_all(folder).unwrap();
    }
}
