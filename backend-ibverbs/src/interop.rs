//! Conversions to and from the types of the crate rdma-sys.
#![allow(unsafe_code)]

use pinpool_core::Error;
use rdma_sys::{ibv_mr, ibv_pd, ibv_sge};

use crate::{Domain, Sge, VerbsKey};

impl Domain {
    /// [`from_raw`](Self::from_raw) for a protection domain of rdma-sys.
    ///
    /// # Safety
    ///
    /// That of [`from_raw`](Self::from_raw).
    pub unsafe fn from_rdma_sys(pd: *mut ibv_pd) -> Result<Self, Error> {
        // SAFETY: the caller keeps the domain allocated for as long as the result is used.
        unsafe { Self::from_raw(pd.cast()) }
    }
}

impl VerbsKey {
    /// [`as_raw`](Self::as_raw), with the type that rdma-sys gives it.
    #[inline]
    pub fn as_rdma_sys(&self) -> *mut ibv_mr {
        self.as_raw().cast()
    }
}

impl From<Sge> for ibv_sge {
    #[inline]
    fn from(Sge { addr, length, lkey }: Sge) -> Self {
        Self { addr, length, lkey }
    }
}
