//! The functions of libibverbs, which is loaded on first use.
#![allow(unsafe_code)]

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::ptr::{null, null_mut};

use pinpool_core::{Error, ErrorKind};
use pinpool_os::PerProcess;
use pinpool_os::library::Library;

use super::structs::*;
use crate::error::{NAME, error};

/// What a function sets `errno` to, or returns, if it or the whole library is missing.
const MISSING: c_int = libc::EOPNOTSUPP;

macro_rules! functions {
    ($($version:literal fn $name:ident($($arg:ident: $type:ty),*) $(-> $result:ty = $failure:expr)?;)*) => {
        /// The entry points that the library has.
        pub(crate) struct Api {
            $(pub(crate) $name: Option<unsafe extern "C" fn($($type),*) $(-> $result)?>,)*
        }

        impl Api {
            /// # Safety
            ///
            /// `library` is libibverbs.
            unsafe fn of(library: &Library) -> Self {
                Self {
                    // SAFETY: this version has the type in `verbs.h`, as a test checks.
                    $($name: unsafe { library.versioned_function(stringify!($name), $version) },)*
                }
            }
        }

        $(pub unsafe fn $name($($arg: $type),*) $(-> $result)? {
            let Some(function) = Api::get().ok().and_then(|api| api.$name) else {
                // SAFETY: the location is this thread's `errno`.
                unsafe { *libc::__errno_location() = MISSING };
                return $($failure)?;
            };
            // SAFETY: the caller keeps the contract of the C function.
            unsafe { function($($arg),*) }
        })*

        /// Each function's name, version, result and arguments.
        #[cfg(test)]
        pub(super) const FUNCTIONS: &[(&str, &std::ffi::CStr, &str, &[&str])] = &[
            $((stringify!($name), $version, stringify!($($result)?), &[$(stringify!($type)),*])),*
        ];
    };
}

// Most of these also exist as IBVERBS_1.0, which takes other structs.
functions! {
    c"IBVERBS_1.1" fn ibv_get_device_list(count: *mut c_int) -> *mut *mut ibv_device = null_mut();
    c"IBVERBS_1.1" fn ibv_free_device_list(list: *mut *mut ibv_device);
    c"IBVERBS_1.1" fn ibv_get_device_name(device: *mut ibv_device) -> *const c_char = null();
    c"IBVERBS_1.1" fn ibv_get_device_guid(device: *mut ibv_device) -> u64 = 0;
    c"IBVERBS_1.1" fn ibv_open_device(device: *mut ibv_device) -> *mut ibv_context = null_mut();
    c"IBVERBS_1.1" fn ibv_close_device(context: *mut ibv_context) -> c_int = -1;
    c"IBVERBS_1.1" fn ibv_query_device(context: *mut ibv_context, attributes: *mut ibv_device_attr)
        -> c_int = MISSING;
    c"IBVERBS_1.1" fn ibv_alloc_pd(context: *mut ibv_context) -> *mut ibv_pd = null_mut();
    c"IBVERBS_1.1" fn ibv_dealloc_pd(pd: *mut ibv_pd) -> c_int = MISSING;
    c"IBVERBS_1.1" fn ibv_reg_mr(pd: *mut ibv_pd, addr: *mut c_void, len: usize, access: c_int)
        -> *mut ibv_mr = null_mut();
    c"IBVERBS_1.8" fn ibv_reg_mr_iova2(
        pd: *mut ibv_pd, addr: *mut c_void, len: usize, iova: u64, access: c_uint
    ) -> *mut ibv_mr = null_mut();
    c"IBVERBS_1.12" fn ibv_reg_dmabuf_mr(
        pd: *mut ibv_pd, offset: u64, len: usize, iova: u64, fd: c_int, access: c_int
    ) -> *mut ibv_mr = null_mut();
    c"IBVERBS_1.1" fn ibv_dereg_mr(mr: *mut ibv_mr) -> c_int = MISSING;
    c"IBVERBS_1.1" fn ibv_fork_init() -> c_int = MISSING;
    c"IBVERBS_1.1" fn ibv_query_port(
        context: *mut ibv_context, port: u8, attributes: *mut _compat_ibv_port_attr
    ) -> c_int = MISSING;
    c"IBVERBS_1.1" fn ibv_query_gid(
        context: *mut ibv_context, port: u8, index: c_int, gid: *mut ibv_gid
    ) -> c_int = -1;
    c"IBVERBS_1.1" fn ibv_create_cq(
        context: *mut ibv_context, len: c_int, user: *mut c_void, channel: *mut ibv_comp_channel,
        vector: c_int
    ) -> *mut ibv_cq = null_mut();
    c"IBVERBS_1.1" fn ibv_destroy_cq(cq: *mut ibv_cq) -> c_int = MISSING;
    c"IBVERBS_1.1" fn ibv_create_qp(pd: *mut ibv_pd, attributes: *mut ibv_qp_init_attr)
        -> *mut ibv_qp = null_mut();
    c"IBVERBS_1.1" fn ibv_modify_qp(qp: *mut ibv_qp, attributes: *mut ibv_qp_attr, mask: c_int)
        -> c_int = MISSING;
    c"IBVERBS_1.1" fn ibv_destroy_qp(qp: *mut ibv_qp) -> c_int = MISSING;
    c"IBVERBS_1.1" fn ibv_wc_status_str(status: c_uint) -> *const c_char = c"unknown".as_ptr();
}

impl Api {
    /// A failure is not remembered.
    pub(crate) fn get() -> Result<&'static Self, Error> {
        static LOADED: PerProcess<Api> = PerProcess::new();
        LOADED.get_or_try_init(Self::load)
    }

    fn load() -> Result<Self, Error> {
        // SAFETY: the library of this name is libibverbs, which is made to be loaded so.
        let api = unsafe { Library::open(NAME, "libibverbs.so.1").map(|it| Self::of(&it)) };
        let api = api.map_err(|error| {
            error.with_cure(
                "install rdma-core (libibverbs1 and ibverbs-providers on Debian), or put its \
                 folder in LD_LIBRARY_PATH",
            )
        })?;
        // This is the newest of those that are needed.
        if api.ibv_reg_mr_iova2.is_none() {
            return Err(error(ErrorKind::Unsupported, "libibverbs.so.1 is too old")
                .with_detail("it has no ibv_reg_mr_iova2")
                .with_cure("install rdma-core 28 or later"));
        }
        Ok(api)
    }
}

// The header defines these three inline, as calls to the provider.

#[inline]
pub unsafe fn ibv_poll_cq(cq: *mut ibv_cq, count: c_int, completions: *mut ibv_wc) -> c_int {
    // SAFETY: a live queue's context is open, and the caller keeps the C function's contract.
    unsafe { (*(*cq).context).ops.poll_cq.map_or(-1, |poll| poll(cq, count, completions)) }
}

#[inline]
pub unsafe fn ibv_post_send(
    qp: *mut ibv_qp,
    requests: *mut ibv_send_wr,
    refused: *mut *mut ibv_send_wr,
) -> c_int {
    // SAFETY: a live pair's context is open, and the caller keeps the C function's contract.
    unsafe { (*(*qp).context).ops.post_send.map_or(MISSING, |post| post(qp, requests, refused)) }
}

#[inline]
pub unsafe fn ibv_post_recv(
    qp: *mut ibv_qp,
    requests: *mut ibv_recv_wr,
    refused: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: a live pair's context is open, and the caller keeps the C function's contract.
    unsafe { (*(*qp).context).ops.post_recv.map_or(MISSING, |post| post(qp, requests, refused)) }
}
