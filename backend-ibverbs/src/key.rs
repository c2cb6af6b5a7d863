//! Keys, and what is made from them: scatter-gather entries, and descriptors for peers.
#![allow(unsafe_code)]

use std::ffi::c_void;

use pinpool_core::{Error, ErrorKind, Registered, Segment};

use crate::bindings::{ibv_mr, ibv_sge};
use crate::error::error;

/// mlx5 reads bit 31 of an entry's length as "the data is inline".
const LONGEST_ENTRY: usize = (1 << 31) - 1;

/// The keys of one memory region. Every method is a few loads, and calls nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct VerbsKey {
    lkey: u32,
    rkey: u32,
    addr: usize,
    len: usize,
    mr: *mut ibv_mr,
}

// SAFETY: only deregistration follows the pointer, and libibverbs allows that on any thread.
unsafe impl Send for VerbsKey {}
// SAFETY: no method that takes `&self` follows the pointer.
unsafe impl Sync for VerbsKey {}

impl VerbsKey {
    /// # Safety
    ///
    /// `mr` is the live region of `segment`.
    pub(crate) unsafe fn new(mr: *mut ibv_mr, segment: &Segment) -> Self {
        // SAFETY: `mr` is a live region, as this function requires.
        let (lkey, rkey) = unsafe { ((*mr).lkey, (*mr).rkey) };
        Self { lkey, rkey, addr: segment.addr(), len: segment.len(), mr }
    }

    /// The key for this process's work requests.
    #[inline]
    pub fn lkey(&self) -> u32 {
        self.lkey
    }

    /// The key for a peer's work requests. It opens the whole region, not just one buffer.
    #[inline]
    pub fn rkey(&self) -> u32 {
        self.rkey
    }

    /// The `struct ibv_mr *`, which is valid until the region is deregistered.
    #[inline]
    pub fn as_raw(&self) -> *mut c_void {
        self.mr.cast()
    }

    /// The scatter-gather entry for `len` bytes at `ptr`.
    ///
    /// It is an error if they are outside the region, or are 2 GiB or more. So is a length of
    /// zero, which some devices read as 2 GiB: post an empty message with no entry.
    #[inline]
    pub fn sge(&self, ptr: *const u8, len: usize) -> Result<Sge, Error> {
        let addr = self.address(ptr, len)?;
        match len {
            1..=LONGEST_ENTRY => Ok(Sge { addr, length: len as u32, lkey: self.lkey }),
            0 => Err(error(ErrorKind::InvalidArgument, "a scatter-gather entry is empty")
                .with_cure("post an empty message with no entry")),
            _ => Err(error(ErrorKind::TooLarge, "too long for a scatter-gather entry")
                .with_request(len)
                .with_limit("the longest entry", LONGEST_ENTRY)
                .with_cure("post it in pieces of less than 2 GiB")),
        }
    }

    /// What a peer needs to reach `len` bytes at `ptr`, or an error if they are outside the region.
    #[inline]
    pub fn remote(&self, ptr: *const u8, len: usize) -> Result<Remote, Error> {
        Ok(Remote { addr: self.address(ptr, len)?, len: len as u64, rkey: self.rkey })
    }

    #[inline]
    fn address(&self, ptr: *const u8, len: usize) -> Result<u64, Error> {
        match self.len.checked_sub(ptr.addr().wrapping_sub(self.addr)) {
            Some(room) if len <= room => Ok(ptr.addr() as u64),
            _ => Err(error(ErrorKind::InvalidArgument, "the range is outside this key's region")
                .with_request(len)),
        }
    }
}

/// Gives a buffer, or a slice of one, its scatter-gather entry and its descriptor.
///
/// A buffer stands for its initialised bytes. To receive into a fresh one, use its `spare()`.
/// Where the pool has several registrars, pick the key and call [`VerbsKey::sge`].
pub trait VerbsExt: Registered<VerbsKey> {
    /// [`VerbsKey::sge`] for these bytes.
    #[inline]
    fn sge(&self) -> Result<Sge, Error> {
        self.keys().sge(self.as_ptr(), self.len())
    }

    /// [`VerbsKey::remote`] for these bytes.
    #[inline]
    fn remote(&self) -> Result<Remote, Error> {
        self.keys().remote(self.as_ptr(), self.len())
    }
}

impl<T: Registered<VerbsKey> + ?Sized> VerbsExt for T {}

/// A scatter-gather entry, laid out as `struct ibv_sge`, so that a pointer to it can be cast.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Sge {
    /// The address of the first byte.
    pub addr: u64,
    /// The number of bytes.
    pub length: u32,
    /// The local key.
    pub lkey: u32,
}

const _: () = {
    use std::mem::offset_of;
    assert!(size_of::<Sge>() == size_of::<ibv_sge>());
    assert!(offset_of!(Sge, length) == offset_of!(ibv_sge, length));
    assert!(offset_of!(Sge, lkey) == offset_of!(ibv_sge, lkey));
};

/// What a peer needs to read or write a range by RDMA. This is plain data: it keeps nothing alive.
///
/// ```
/// use pinpool_ibverbs::Remote;
///
/// let sent = Remote { addr: 0x7000, len: 4096, rkey: 7 }.to_bytes();
/// let tail = Remote::from_bytes(&sent)?.slice(4000, 96);
/// assert_eq!(tail, Some(Remote { addr: 0x7000 + 4000, len: 96, rkey: 7 }));
/// # Ok::<(), pinpool_core::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Remote {
    /// The address of the first byte, in its owner's address space.
    pub addr: u64,
    /// The number of bytes. The device enforces only the bounds of the whole region.
    pub len: u64,
    /// The remote key.
    pub rkey: u32,
}

impl Remote {
    /// The length of [`to_bytes`](Self::to_bytes).
    pub const ENCODED_LEN: usize = 24;
    const VERSION: u32 = 1;

    /// The `len` bytes at `offset`, or `None` if they do not lie inside.
    pub fn slice(&self, offset: u64, len: u64) -> Option<Self> {
        let addr = self.addr.checked_add(offset)?;
        (offset.checked_add(len)? <= self.len).then_some(Self { addr, len, ..*self })
    }

    /// The form for the wire: the version (1), the key, the address and the length, little-endian.
    pub fn to_bytes(&self) -> [u8; Self::ENCODED_LEN] {
        let head = u64::from(self.rkey) << 32 | u64::from(Self::VERSION);
        let words = [head, self.addr, self.len].map(u64::to_le_bytes);
        std::array::from_fn(|index| words.as_flattened()[index])
    }

    /// Reads what [`to_bytes`](Self::to_bytes) wrote, on any architecture.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, Error> {
        let (&[head, addr, len], []) = bytes.as_chunks() else {
            return Err(error(ErrorKind::Corrupt, "a remote descriptor is 24 bytes long"));
        };
        let [head, addr, len] = [head, addr, len].map(u64::from_le_bytes);
        if head as u32 != Self::VERSION {
            return Err(error(ErrorKind::Incompatible, "unknown version of remote descriptor"));
        }
        if addr.checked_add(len).is_none() {
            return Err(error(ErrorKind::Corrupt, "the remote range wraps around"));
        }
        Ok(Self { addr, len, rkey: (head >> 32) as u32 })
    }
}

#[cfg(test)]
mod tests {
    use std::ptr;

    use super::*;

    #[test]
    fn entries_and_descriptors_stay_inside_the_region() {
        let key = VerbsKey { lkey: 1, rkey: 2, addr: 4096, len: 100, mr: ptr::null_mut() };
        let at = ptr::without_provenance::<u8>;
        assert_eq!(key.sge(at(4100), 96), Ok(Sge { addr: 4100, length: 96, lkey: 1 }));
        assert_eq!(key.remote(at(4196), 0), Ok(Remote { addr: 4196, len: 0, rkey: 2 }));
        for (addr, len) in [(4095, 1), (4100, 97), (4197, 0), (4100, usize::MAX)] {
            assert!(key.sge(at(addr), len).is_err() && key.remote(at(addr), len).is_err());
        }
        assert_eq!(key.sge(at(4096), 0).unwrap_err().kind(), ErrorKind::InvalidArgument);
    }

    #[test]
    #[cfg(target_pointer_width = "64")]
    fn a_long_entry_is_refused_and_not_cut_short() {
        let key = VerbsKey { lkey: 1, rkey: 2, addr: 4096, len: 1 << 33, mr: ptr::null_mut() };
        let sge = |len| key.sge(ptr::without_provenance(4096), len);
        for len in [1 << 31, (1 << 32) - 1, (1 << 32) + 1] {
            assert_eq!(sge(len).unwrap_err().kind(), ErrorKind::TooLarge);
        }
        assert_eq!(sge((1 << 31) - 1).unwrap().length, 0x7fff_ffff);
    }

    #[test]
    fn the_wire_form_is_fixed_and_checked() {
        let remote = Remote { addr: 0x0102, len: 3, rkey: 0x0405 };
        let bytes = [1, 0, 0, 0, 5, 4, 0, 0, 2, 1, 0, 0, 0, 0, 0, 0, 3, 0, 0, 0, 0, 0, 0, 0];
        assert_eq!(remote.to_bytes(), bytes);
        assert_eq!(Remote::from_bytes(&bytes), Ok(remote));
        let kind = |bytes: &[u8]| Remote::from_bytes(bytes).unwrap_err().kind();
        assert_eq!(kind(&bytes[..23]), ErrorKind::Corrupt);
        assert_eq!(kind(&[0; 24]), ErrorKind::Incompatible);
        assert_eq!(kind(&Remote { len: u64::MAX, ..remote }.to_bytes()), ErrorKind::Corrupt);
        assert_eq!(remote.slice(1, 3), None);
    }
}
