//! A set of NUMA nodes, in the kernel's layout.
#![allow(unsafe_code)]

use std::{fmt, io};

use libc::c_ulong;
use pinpool_core::{Error, ErrorKind};

use crate::os;

const BITS: u32 = c_ulong::BITS;
const WORDS: usize = (Nodes::MAX / BITS) as usize + 1;

/// A set of NUMA nodes, by the kernel's numbers. It displays as `0-2,5`.
///
/// ```
/// use pinpool_posix::Nodes;
///
/// assert_eq!(Nodes::from_iter([5, 0, 1, 2]).to_string(), "0-2,5");
/// assert!(Nodes::from(1).contains(1));
/// ```
#[derive(Clone, Copy, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "serde", serde(from = "Vec<u32>", into = "Vec<u32>"))]
pub struct Nodes {
    pub(super) mask: [c_ulong; WORDS],
    /// A number above `MAX` that was added, kept so that using the set is an error.
    pub(super) beyond: Option<u32>,
}

impl Nodes {
    /// The highest number that Linux gives a node. Placing memory on a higher one is an error.
    pub const MAX: u32 = 1023;

    /// The kernel's `maxnode` for `mask`, which counts one bit too many.
    pub(super) const MAXNODE: c_ulong = Self::MAX as c_ulong + 2;

    /// The empty set.
    pub const fn new() -> Self {
        Self { mask: [0; WORDS], beyond: None }
    }

    /// Adds a node.
    #[must_use]
    pub const fn with(mut self, node: u32) -> Self {
        if node > Self::MAX {
            self.beyond = Some(node);
        } else {
            self.mask[(node / BITS) as usize] |= 1 << (node % BITS);
        }
        self
    }

    /// The nodes whose memory this thread may use. One system call.
    pub fn allowed() -> Result<Self, Error> {
        const MPOL_F_MEMS_ALLOWED: c_ulong = 4;
        let mut nodes = Self::new();
        let (mask, none) = (nodes.mask.as_mut_ptr(), 0usize);
        // SAFETY: the kernel writes no more than the mask.
        os::check(unsafe {
            let call = libc::SYS_get_mempolicy;
            libc::syscall(call, none, mask, Self::MAXNODE - 1, none, MPOL_F_MEMS_ALLOWED)
        })
        .map_err(|cause| error("cannot list the nodes", &cause))?;
        Ok(nodes)
    }

    /// Whether `node` is in the set.
    pub fn contains(&self, node: u32) -> bool {
        match self.mask.get((node / BITS) as usize) {
            Some(word) => word >> (node % BITS) & 1 == 1,
            None => self.beyond == Some(node),
        }
    }

    /// Whether the set has no node.
    pub fn is_empty(&self) -> bool {
        *self == Self::new()
    }

    /// The nodes, in rising order.
    pub fn iter(&self) -> impl Iterator<Item = u32> + '_ {
        (0..=Self::MAX).filter(|&node| self.contains(node)).chain(self.beyond)
    }

    pub(super) fn is_subset(&self, other: &Self) -> bool {
        self.mask.iter().zip(other.mask).all(|(ours, theirs)| ours & !theirs == 0)
    }
}

/// Says why a call about NUMA failed.
pub(super) fn error(what: &'static str, cause: &io::Error) -> Error {
    let error = os::error("numa", what, cause);
    match error.kind() {
        ErrorKind::PermissionDenied => error.with_cure(
            "allow mbind and get_mempolicy (in a container, CAP_SYS_NICE), or ask for best effort",
        ),
        ErrorKind::Unsupported => {
            error.with_cure("use a kernel built with NUMA, or ask for best effort")
        }
        _ => error,
    }
}

impl From<u32> for Nodes {
    fn from(node: u32) -> Self {
        Self::new().with(node)
    }
}

impl FromIterator<u32> for Nodes {
    fn from_iter<I: IntoIterator<Item = u32>>(nodes: I) -> Self {
        nodes.into_iter().fold(Self::new(), Self::with)
    }
}

impl From<Vec<u32>> for Nodes {
    fn from(nodes: Vec<u32>) -> Self {
        Self::from_iter(nodes)
    }
}

impl From<Nodes> for Vec<u32> {
    fn from(nodes: Nodes) -> Self {
        nodes.iter().collect()
    }
}

impl fmt::Display for Nodes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut nodes = self.iter().peekable();
        while let Some(first) = nodes.next() {
            let mut last = first;
            while let Some(next) = nodes.next_if(|&next| next - 1 == last) {
                last = next;
            }
            write!(f, "{first}")?;
            if last > first {
                write!(f, "-{last}")?;
            }
            if nodes.peek().is_some() {
                f.write_str(",")?;
            }
        }
        Ok(())
    }
}

impl fmt::Debug for Nodes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Nodes({self})")
    }
}
