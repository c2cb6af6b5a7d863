//! NUMA policies, and applying one to pages that have not been touched.
#![allow(unsafe_code)]

use libc::c_ulong;
use pinpool_core::{Error, ErrorKind};

use super::nodes::{Nodes, error};
use crate::os;

/// Which NUMA nodes a segment's pages come from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub enum Numa {
    /// The process's own policy, as `numactl` sets it.
    #[default]
    Default,
    /// The node of the thread that first touches the page, or that prefaults or pins it.
    Local,
    /// This node while it has room, and then others.
    Prefer(u32),
    /// These nodes and no others.
    Bind(Nodes),
    /// These nodes in turn, page by page.
    Interleave(Nodes),
}

impl Numa {
    /// The kernel's mode and mask.
    fn mode(&self) -> (libc::c_int, Option<Nodes>) {
        match *self {
            Self::Default => (libc::MPOL_DEFAULT, None),
            Self::Local => (libc::MPOL_LOCAL, None),
            Self::Prefer(node) => (libc::MPOL_PREFERRED, Some(node.into())),
            Self::Bind(nodes) => (libc::MPOL_BIND, Some(nodes)),
            Self::Interleave(nodes) => (libc::MPOL_INTERLEAVE, Some(nodes)),
        }
    }

    /// Refuses a policy that is wrong on any machine.
    pub(crate) fn check(&self) -> Result<(), Error> {
        let invalid = |what| Error::new(ErrorKind::InvalidArgument, what).with_backend("numa");
        match self.mode().1 {
            Some(nodes) if nodes.is_empty() => Err(invalid("the policy needs at least one node")),
            Some(Nodes { beyond: Some(_), .. }) => Err(invalid("a node's number is too high")
                .with_count_limit("the highest", Nodes::MAX as usize)),
            _ => Ok(()),
        }
    }

    /// The same placement, for pages that other threads will touch on this one's behalf.
    pub(crate) fn for_other_threads(self) -> Self {
        let mut node = 0u32;
        // SAFETY: the kernel writes one `unsigned`.
        let mut ask = || unsafe { libc::syscall(libc::SYS_getcpu, 0usize, &raw mut node, 0usize) };
        if self == Self::Local && ask() == 0 { Self::Prefer(node) } else { self }
    }

    /// Applies the policy to the whole pages at `ptr`, which must not have been touched.
    ///
    /// If only some of its nodes can be used, it applies to those and is still an error.
    pub(crate) fn apply(&self, ptr: *mut u8, len: usize) -> Result<(), Error> {
        if *self == Self::Default {
            return Ok(());
        }
        self.check()?;
        let (mode, nodes) = self.mode();
        let mask = nodes.unwrap_or_default().mask;
        // SAFETY: the kernel reads only the mask, and with no flags it moves no page.
        let bound = os::check(unsafe {
            let (mode, flags) = (mode as c_ulong, 0 as c_ulong);
            libc::syscall(libc::SYS_mbind, ptr, len, mode, mask.as_ptr(), Nodes::MAXNODE, flags)
        });
        // The kernel drops unusable nodes from a mask and reports no error.
        if nodes.is_some_and(|nodes| Nodes::allowed().is_ok_and(|all| !nodes.is_subset(&all))) {
            let what = "a chosen node does not exist, has no memory or is outside this cpuset";
            return Err(Error::new(ErrorKind::NotFound, what)
                .with_backend("numa")
                .with_cure("choose from Mems_allowed_list in /proc/self/status"));
        }
        bound.map_err(|cause| error("cannot place memory", &cause).with_request(len))
    }
}
