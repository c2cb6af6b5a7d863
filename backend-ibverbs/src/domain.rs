//! Protection domains, opened here or borrowed from another verbs binding.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::mem::{self, offset_of};
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::{fmt, ptr};

use pinpool_core::{Error, ErrorKind};
use pinpool_os::{Process, errno};

use crate::DeviceInfo;
use crate::bindings::{
    Api, ibv_alloc_pd, ibv_close_device, ibv_context, ibv_dealloc_pd, ibv_device_attr_ex,
    ibv_odp_general_caps, ibv_open_device, ibv_pd, ibv_query_device, ibv_reg_dmabuf_mr,
    verbs_context,
};
use crate::device::DeviceList;
use crate::error::{error, from_errno};

/// What a device can register.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct Capabilities {
    /// The largest registration, in bytes.
    pub max_len: usize,
    /// The most registrations at once.
    pub max_count: usize,
    /// Whether it can register memory without pinning it.
    pub on_demand_paging: bool,
    /// Whether it can register a dma-buf, such as a GPU exports.
    pub dma_buf: bool,
}

/// A protection domain. Clones share it, and each registrar keeps it alive.
///
/// The last clone closes what [`open`](Self::open) opened, so destroy your queue pairs first. In a
/// forked child it closes nothing.
#[derive(Clone)]
pub struct Domain(Arc<Inner>);

struct Inner {
    handles: Handles,
    device: DeviceInfo,
    capabilities: Capabilities,
}

struct Handles {
    context: *mut ibv_context,
    /// Null only while it is being opened.
    pd: *mut ibv_pd,
    origin: Origin,
    process: Process,
    /// How many regions our registrars have in the domain.
    regions: AtomicUsize,
}

impl Handles {
    fn new(context: *mut ibv_context, pd: *mut ibv_pd, origin: Origin) -> Self {
        Self { context, pd, origin, process: Process::current(), regions: AtomicUsize::new(0) }
    }
}

enum Origin {
    Opened,
    /// With whatever keeps the domain allocated.
    Borrowed(Box<dyn Send + Sync>),
}

// An owner is only ever dropped, so no one can see what a panic left of it.
impl UnwindSafe for Origin {}
impl RefUnwindSafe for Origin {}

// SAFETY: libibverbs lets any thread use and close a context and a domain.
unsafe impl Send for Handles {}
// SAFETY: libibverbs locks what calls on one context or domain share.
unsafe impl Sync for Handles {}

impl Drop for Handles {
    fn drop(&mut self) {
        // A child's descriptor leads to the parent's objects, which an owner's drop would free too.
        match (mem::replace(&mut self.origin, Origin::Opened), self.process.is_current()) {
            (origin, false) => mem::forget(origin),
            (Origin::Borrowed(owner), true) if *self.regions.get_mut() == 0 => drop(owner),
            // A region that was never deregistered still points into the domain.
            (Origin::Borrowed(owner), true) => mem::forget(owner),
            // SAFETY: this value opened both. If the domain still has users it is not freed, and
            // the context then stays open too, since they point into it.
            (Origin::Opened, true) => unsafe {
                if self.pd.is_null() || ibv_dealloc_pd(self.pd) == 0 {
                    ibv_close_device(self.context);
                }
            },
        }
    }
}

impl Domain {
    /// Opens the device called `name`, and makes a new domain on it. This calls the OS.
    pub fn open(name: &str) -> Result<Self, Error> {
        Self::open_matching(Some(name))
    }

    /// [`open`](Self::open) for the first of the [`devices`](crate::devices).
    pub fn open_first() -> Result<Self, Error> {
        Self::open_matching(None)
    }

    fn open_matching(name: Option<&str>) -> Result<Self, Error> {
        let list = DeviceList::get()?;
        let found = list.iter().find(|(_, info)| name.is_none_or(|name| name == info.name));
        let Some((device, info)) = found else { return Err(not_found(&list, name)) };
        // SAFETY: the list keeps the device alive.
        let context = unsafe { ibv_open_device(device) };
        if context.is_null() {
            return Err(from_errno("cannot open the device", errno())
                .with_detail(info.name)
                .with_cure("check the permissions of /dev/infiniband/uverbs*"));
        }
        // SAFETY: the context is open.
        let (pd, code) = (unsafe { ibv_alloc_pd(context) }, errno());
        let handles = Handles::new(context, pd, Origin::Opened);
        if pd.is_null() {
            return Err(from_errno("cannot make a protection domain", code));
        }
        Self::describe(handles)
    }

    /// Borrows the caller's `struct ibv_pd *`, from any binding. A null pointer is an error. This
    /// calls the OS.
    ///
    /// # Safety
    ///
    /// The domain belongs to this process, and stays allocated until every clone of the result,
    /// and every registrar, pool and buffer made from it, is gone.
    pub unsafe fn from_raw(pd: *mut c_void) -> Result<Self, Error> {
        // SAFETY: the caller keeps the domain allocated for as long as an owner would.
        unsafe { Self::from_raw_with_owner(pd, ()) }
    }

    /// As [`from_raw`](Self::from_raw), and keeps `owner` until the last clone, registrar and
    /// registration is gone. Give it the binding's handle to the domain, and the order of drops
    /// cannot go wrong.
    ///
    /// `owner` is dropped on whichever thread lets go last, or here if this fails. It is never
    /// dropped if a region could not be deregistered, nor in a forked child, where that would free
    /// the parent's domain.
    ///
    /// # Safety
    ///
    /// The domain belongs to this process, and stays allocated until `owner` is dropped.
    pub unsafe fn from_raw_with_owner(
        pd: *mut c_void,
        owner: impl Send + Sync + 'static,
    ) -> Result<Self, Error> {
        let pd = pd.cast::<ibv_pd>();
        if pd.is_null() {
            return Err(error(ErrorKind::InvalidArgument, "the protection domain is null"));
        }
        Api::get()?;
        // SAFETY: `pd` is not null, and this function requires it to be allocated.
        let context = unsafe { (*pd).context };
        Self::describe(Handles::new(context, pd, Origin::Borrowed(Box::new(owner))))
    }

    fn describe(handles: Handles) -> Result<Self, Error> {
        // SAFETY: the handles are live.
        let (device, capabilities) =
            unsafe { (DeviceInfo::of((*handles.context).device), query(&handles)?) };
        Ok(Self(Arc::new(Inner { handles, device, capabilities })))
    }

    /// The `struct ibv_pd *`, in which to make queue pairs.
    pub fn as_raw(&self) -> *mut c_void {
        self.0.handles.pd.cast()
    }

    /// The `struct ibv_context *`, in which to make completion queues.
    pub fn raw_context(&self) -> *mut c_void {
        self.0.handles.context.cast()
    }

    /// The device, with its NUMA node.
    pub fn device(&self) -> &DeviceInfo {
        &self.0.device
    }

    /// What the device can register.
    pub fn capabilities(&self) -> Capabilities {
        self.0.capabilities
    }

    pub(crate) fn region_made(&self) {
        self.0.handles.regions.fetch_add(1, Relaxed);
    }

    pub(crate) fn region_gone(&self) {
        self.0.handles.regions.fetch_sub(1, Relaxed);
    }

    pub(crate) fn is_inherited(&self) -> bool {
        !self.0.handles.process.is_current()
    }
}

impl fmt::Debug for Domain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Domain").field(&self.device().name).field(&self.as_raw()).finish()
    }
}

fn not_found(list: &DeviceList, name: Option<&str>) -> Error {
    let names: Vec<_> = list.iter().map(|(_, info)| info.name).collect();
    match name {
        Some(name) if !names.is_empty() => error(ErrorKind::NotFound, "no such device")
            .with_detail(format_args!("`{name}` is not one of {}", names.join(", "))),
        _ => error(ErrorKind::NotFound, "this machine has no RDMA device").with_cure(
            "load its driver and install its provider (ibverbs-providers), or add Soft-RoCE with \
             `rdma link add rxe0 type rxe netdev eth0`",
        ),
    }
}

/// # Safety
///
/// The handles are live.
unsafe fn query(handles: &Handles) -> Result<Capabilities, Error> {
    // SAFETY: the context and the domain are open, and the attributes are plain integers.
    unsafe {
        let mut attributes: ibv_device_attr_ex = mem::zeroed();
        if !query_extended(handles.context, &mut attributes) {
            attributes = mem::zeroed();
            let code = ibv_query_device(handles.context, &mut attributes.orig_attr);
            if code != 0 {
                return Err(from_errno("cannot query the device", code));
            }
        }
        // No attribute tells of dma-buf, but only a driver that has it looks at the descriptor.
        ibv_reg_dmabuf_mr(handles.pd, 0, 0, 0, -1, 0);
        let dma_buf = from_errno("", errno()).kind() != ErrorKind::Unsupported;
        let odp = u64::from(ibv_odp_general_caps::IBV_ODP_SUPPORT.0);
        Ok(Capabilities {
            max_len: usize::try_from(attributes.orig_attr.max_mr_size).unwrap_or(usize::MAX),
            max_count: usize::try_from(attributes.orig_attr.max_mr).unwrap_or(usize::MAX),
            on_demand_paging: attributes.odp_caps.general_caps & odp != 0,
            dma_buf,
        })
    }
}

/// The header's inline `ibv_query_device_ex`.
///
/// # Safety
///
/// `context` is open.
unsafe fn query_extended(context: *mut ibv_context, attributes: &mut ibv_device_attr_ex) -> bool {
    // SAFETY: an extended context ends with the plain one, and `sz` says how far back it reaches.
    unsafe {
        if (*context).abi_compat.addr() != usize::MAX {
            return false;
        }
        let extended = context.byte_sub(offset_of!(verbs_context, context)).cast::<verbs_context>();
        let reach = size_of::<verbs_context>() - offset_of!(verbs_context, query_device_ex);
        (*extended).sz >= reach
            && (*extended).query_device_ex.is_some_and(|query| {
                query(context, ptr::null(), attributes, size_of::<ibv_device_attr_ex>()) == 0
            })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[ignore = "needs the guest"]
    fn guest_extended_query_reaches_the_provider() {
        let domain = Domain::open_first().unwrap();
        // SAFETY: the attributes are plain integers, and the context is open.
        unsafe {
            let mut attributes: ibv_device_attr_ex = mem::zeroed();
            assert!(query_extended(domain.0.handles.context, &mut attributes));
            // The plain query leaves this field zero.
            assert_ne!(attributes.device_cap_flags_ex, 0);
        }
    }
}
