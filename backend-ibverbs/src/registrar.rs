//! The registrar that makes memory regions.
#![allow(unsafe_code)]

use pinpool_core::registrar::Limits;
use pinpool_core::{Access, Allowances, Error, ErrorKind, MemoryKind, Registrar, Segment};
use pinpool_os::{errno, memlock};

use crate::bindings::{
    Api, ibv_access_flags as Flags, ibv_dereg_mr, ibv_reg_dmabuf_mr, ibv_reg_mr_iova2,
};
use crate::error::{NAME, error, from_errno};
use crate::{Domain, VerbsKey};

/// Registers memory in a protection domain. Its key is a [`VerbsKey`].
///
/// The rights are the pool's or the cache's, and by default none is remote. A right to write
/// remotely brings local write with it, as verbs demands. A segment that has a dma-buf is
/// registered through that. A forked child cannot register, and its deregistration does nothing.
#[derive(Clone, Debug)]
pub struct Verbs {
    domain: Domain,
    limits: Limits,
    relaxed_ordering: bool,
    on_demand_paging: bool,
}

/// The options of a [`Verbs`] registrar.
#[derive(Clone, Debug)]
#[must_use]
pub struct VerbsBuilder(Verbs);

impl Verbs {
    /// A registrar that pins, and keeps strict ordering.
    pub fn new(domain: &Domain) -> Self {
        let mut limits = Limits::default();
        limits.max_len = domain.capabilities().max_len;
        limits.max_count = domain.capabilities().max_count;
        // A dma-buf pins no host page. With a peer-memory driver the kernel does apply the memlock
        // limit, and `explain` then names it.
        limits.max_device_bytes = Some(usize::MAX);
        limits.allowances = Allowances::named(&domain.device().name);
        Self { domain: domain.clone(), limits, relaxed_ordering: false, on_demand_paging: false }
    }

    /// Starts a registrar with options.
    pub fn builder(domain: &Domain) -> VerbsBuilder {
        VerbsBuilder(Self::new(domain))
    }

    /// The domain that it registers in.
    pub fn domain(&self) -> &Domain {
        &self.domain
    }

    fn flags(&self, segment: &Segment, access: Access) -> u32 {
        let writes = Access::LOCAL_WRITE | Access::REMOTE_WRITE | Access::REMOTE_ATOMIC;
        let wanted = [
            (access.intersects(writes), Flags::IBV_ACCESS_LOCAL_WRITE),
            (access.contains(Access::REMOTE_WRITE), Flags::IBV_ACCESS_REMOTE_WRITE),
            (access.contains(Access::REMOTE_READ), Flags::IBV_ACCESS_REMOTE_READ),
            (access.contains(Access::REMOTE_ATOMIC), Flags::IBV_ACCESS_REMOTE_ATOMIC),
            (self.relaxed_ordering, Flags::IBV_ACCESS_RELAXED_ORDERING),
            (self.on_demand_paging && segment.dma_buf().is_none(), Flags::IBV_ACCESS_ON_DEMAND),
        ];
        wanted.iter().filter(|(on, _)| *on).fold(0, |all, (_, flag)| all | flag.0)
    }

    fn check(&self, segment: &Segment) -> Result<(), Error> {
        let error = if self.domain.is_inherited() {
            error(ErrorKind::WrongThread, "the domain belongs to the parent of this process")
                .with_cure("open the device again in the child")
        } else if segment.is_empty() || segment.addr().checked_add(segment.len()).is_none() {
            error(ErrorKind::InvalidArgument, "the range is empty, or wraps around")
        } else if segment.len() > self.limits.max_len {
            error(ErrorKind::TooLarge, "cannot register memory")
                .with_request(segment.len())
                .with_limit("the largest registration", self.limits.max_len)
                .with_cure("register it in pieces")
        } else if segment.dma_buf().is_some() && Api::get()?.ibv_reg_dmabuf_mr.is_none() {
            error(ErrorKind::Unsupported, "this libibverbs cannot register a dma-buf")
                .with_cure("install rdma-core 34 or later")
        } else if segment.dma_buf().is_some() && !self.domain.capabilities().dma_buf {
            self.lacks("the device cannot register a dma-buf").with_cure(
                "stage through host memory, or export no dma-buf and load a peer-memory driver",
            )
        } else {
            return Ok(());
        };
        Err(error)
    }

    fn lacks(&self, what: &'static str) -> Error {
        error(ErrorKind::Unsupported, what).with_detail(&self.domain.device().name)
    }

    #[cold]
    fn explain(&self, code: i32, segment: &Segment, access: Access) -> Error {
        let error = from_errno("cannot register memory", code).with_request(segment.len());
        let pins = !self.on_demand_paging && segment.dma_buf().is_none();
        match (code, Some(memlock::budget()).filter(|&limit| pins && limit != usize::MAX)) {
            (libc::ENOMEM | libc::EPERM, Some(limit)) => {
                let error =
                    error.with_limit("RLIMIT_MEMLOCK", limit).with_cure("raise `ulimit -l`");
                match memlock::pinned_bytes() {
                    Some(pinned) => error.with_usage(pinned),
                    None => error,
                }
            }
            (libc::ENOMEM, None) => error
                .with_count_limit("the device's number of keys", self.limits.max_count)
                .with_cure("register fewer or smaller ranges, or use huge pages"),
            (libc::EFAULT, _) if segment.kind() == MemoryKind::Device => {
                error.with_cure("have the source export a dma-buf, or load a peer-memory driver")
            }
            (libc::EFAULT, _) => {
                error.with_cure("map all of the range, and ask to write only where it is writable")
            }
            // EFA gives the first code. Other drivers give the second, for this among other causes.
            (libc::EOPNOTSUPP | libc::EINVAL, _) if access.is_remote() => {
                let rights: Vec<_> = access.iter_names().map(|(name, _)| name).collect();
                let device = &self.domain.device().name;
                error.with_detail(format_args!("{device} refused {}", rights.join(" | "))).with_cure(
                    "ask only for the rights that peers use: EFA, for one, has no REMOTE_ATOMIC",
                )
            }
            _ => error,
        }
    }
}

impl VerbsBuilder {
    /// Lets the device reorder its accesses, which is much faster on some PCIe systems. Wait for a
    /// completion then, and never poll the last byte of a message.
    ///
    /// This is a permission, and verbs has no way to ask whether it is used: a device without
    /// relaxed ordering keeps strict order.
    pub fn relaxed_ordering(mut self, on: bool) -> Self {
        self.0.relaxed_ordering = on;
        self
    }

    /// Registers without pinning, so that the device takes page faults, and the memlock limit does
    /// not apply.
    pub fn on_demand_paging(mut self, on: bool) -> Self {
        self.0.on_demand_paging = on;
        self
    }

    /// Lowers the largest registration, for a device that claims more than it can do.
    pub fn max_len(mut self, bytes: usize) -> Self {
        self.0.limits.max_len = bytes.min(self.0.domain.capabilities().max_len);
        self
    }

    /// Fails with [`Unsupported`](ErrorKind::Unsupported) if the device lacks what was asked for.
    pub fn build(self) -> Result<Verbs, Error> {
        let verbs = self.0;
        if verbs.limits.max_len == 0 {
            return Err(error(ErrorKind::InvalidArgument, "the largest registration is zero"));
        }
        if verbs.on_demand_paging && !verbs.domain.capabilities().on_demand_paging {
            let error = verbs.lacks("the device has no on-demand paging");
            return Err(error.with_cure("leave it off, so that the memory is pinned"));
        }
        Ok(verbs)
    }
}

impl Registrar for Verbs {
    type Key = VerbsKey;

    fn name(&self) -> &'static str {
        NAME
    }

    fn limits(&self) -> Limits {
        if self.on_demand_paging { self.limits } else { memlock::bound(self.limits) }
    }

    fn pins_by_address(&self) -> bool {
        false
    }

    unsafe fn register(&self, segment: &Segment, access: Access) -> Result<VerbsKey, Error> {
        self.check(segment)?;
        let (pd, flags) = (self.domain.as_raw().cast(), self.flags(segment, access));
        let (addr, len) = (segment.addr() as u64, segment.len());
        // SAFETY: the domain is live, and the caller lets the device use the range.
        let mr = unsafe {
            match segment.dma_buf() {
                Some(buf) => ibv_reg_dmabuf_mr(pd, buf.offset, len, addr, buf.fd, flags as i32),
                // Unlike `ibv_reg_mr`, this drops optional flags that an old kernel would refuse.
                None => ibv_reg_mr_iova2(pd, segment.as_ptr().cast(), len, addr, flags),
            }
        };
        if mr.is_null() {
            return Err(self.explain(errno(), segment, access));
        }
        self.domain.region_made();
        // SAFETY: the region was just made.
        Ok(unsafe { VerbsKey::new(mr, segment) })
    }

    unsafe fn deregister(&self, segment: &Segment, key: &VerbsKey) -> Result<(), Error> {
        segment.check_retry()?;
        // The region pins the parent's pages, and none of the child's.
        if self.domain.is_inherited() {
            return Ok(());
        }
        // SAFETY: `deregister` requires a key from `register` that is still registered.
        match unsafe { ibv_dereg_mr(key.as_raw().cast()) } {
            0 => {
                self.domain.region_gone();
                Ok(())
            }
            code => Err(from_errno("cannot deregister memory", code)
                .with_request(segment.len())
                .with_cure("unbind any memory window from it")),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::ptr::NonNull;

    use pinpool_core::DmaBuf;

    use super::*;

    /// Soft-RoCE shows no trace of these options, so this checks what is asked of it.
    #[test]
    #[ignore = "needs the guest"]
    fn guest_options_become_the_flags_of_the_header() {
        let plain = Verbs::new(&Domain::open_first().unwrap());
        let all = Verbs { relaxed_ordering: true, on_demand_paging: true, ..plain.clone() };
        let host = Segment::new(NonNull::dangling(), 1);
        let exported = host.with_dma_buf(DmaBuf { fd: 0, offset: 0 });
        assert_eq!(plain.flags(&host, Access::REMOTE_ATOMIC), 1 | 8);
        assert_eq!(all.flags(&host, Access::empty()), 1 << 20 | 1 << 6);
        assert_eq!(all.flags(&exported, Access::REMOTE_READ), 1 << 20 | 4);
    }
}
