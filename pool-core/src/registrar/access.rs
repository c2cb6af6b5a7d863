//! The rights that a range is registered with.

bitflags::bitflags! {
    /// What a device may do with a range. It may always read it on this process's behalf.
    ///
    /// A remote key opens the whole of its registration, so keep one pool per trust domain.
    #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
    #[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
    pub struct Access: u32 {
        /// The device may write on this process's behalf.
        const LOCAL_WRITE = 1;
        /// A peer may write.
        const REMOTE_WRITE = 2;
        /// A peer may read.
        const REMOTE_READ = 4;
        /// A peer may run atomic operations.
        const REMOTE_ATOMIC = 8;
    }
}

impl Access {
    /// Whether any right goes to a peer.
    pub const fn is_remote(self) -> bool {
        self.intersects(Self::REMOTE_WRITE.union(Self::REMOTE_READ).union(Self::REMOTE_ATOMIC))
    }
}

/// Local reads and writes, and nothing remote.
impl Default for Access {
    fn default() -> Self {
        Self::LOCAL_WRITE
    }
}
