//! Names for what a source or a registrar draws on.

const NONE: usize = 0;
/// Stands for more allowances than there is room to name.
const ANY: usize = usize::MAX;

/// The allowances that a backend draws on. It is no part of the value of whatever carries it.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, Default, Eq)]
pub struct Allowances([usize; 6]);

impl Allowances {
    /// The process's limit on pinned memory.
    pub const MEMLOCK: Self = Self::one(1);

    const fn one(id: usize) -> Self {
        Self([id, NONE, NONE, NONE, NONE, NONE])
    }

    /// That of one device, known by an object which all its users share and which does not move.
    pub fn of<T: ?Sized>(device: &T) -> Self {
        Self::one(core::ptr::from_ref(device).addr())
    }

    /// That of one device, known by its name. A registrar that declares none has that of its own.
    pub fn named(name: &str) -> Self {
        let hash =
            name.bytes().fold(5381_usize, |hash, byte| hash.wrapping_mul(33) ^ usize::from(byte));
        Self::one(hash.clamp(2, ANY - 1))
    }

    /// That of one file, known by its device and inode.
    pub fn of_file(device: u64, inode: u64) -> Self {
        let hash = (inode ^ device.rotate_left(32)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        Self::one(((hash >> (64 - usize::BITS)) as usize).clamp(2, ANY - 1))
    }

    /// Those of both.
    #[must_use]
    pub fn and(mut self, other: Self) -> Self {
        for id in other.ids() {
            match self.0.iter().position(|&own| own == id || own == NONE) {
                Some(index) => self.0[index] = id,
                None => self.0[0] = ANY,
            }
        }
        self
    }

    pub(crate) fn is_empty(self) -> bool {
        self.0[0] == NONE
    }

    fn ids(self) -> impl Iterator<Item = usize> {
        self.0.into_iter().filter(|&id| id != NONE)
    }

    #[cfg(all(feature = "std", not(loom)))]
    pub(super) fn meets(self, other: Self) -> bool {
        self.ids().any(|own| other.ids().any(|id| id == own || id == ANY || own == ANY))
    }
}

impl PartialEq for Allowances {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

/// A pool or a cache, as its neighbours see it.
#[cfg_attr(not(all(feature = "std", not(loom))), allow(dead_code))]
pub(crate) trait MakeWay {
    /// Releases about `bytes` of what is idle, or as much as there is, and says whether any went.
    /// It does not ask its own neighbours.
    fn make_way(&self, bytes: usize) -> bool;

    /// Wakes its requests that wait for memory, since the allowance has more room.
    fn room_returned(&self) {}
}
