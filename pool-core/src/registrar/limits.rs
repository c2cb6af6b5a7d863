//! What a registrar declares that it can take.

use crate::Allowances;

/// What a registrar can take. Start from the default, which has no limits, and set fields.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Limits {
    /// The largest single registration, in bytes.
    pub max_len: usize,
    /// The power of two that a range's address and length must be multiples of.
    pub align: usize,
    /// Whether live registrations may overlap.
    pub overlap: bool,
    /// Whether any thread may call it. If not, it answers the others with
    /// [`WrongThread`](crate::ErrorKind::WrongThread).
    pub any_thread: bool,
    /// How many bytes it expects to be able to hold at once. This guides default budgets.
    pub max_bytes: usize,
    /// Set where `max_bytes` bounds host memory alone, as the memlock limit does. It is then the
    /// bound on device memory.
    #[doc(hidden)]
    pub max_device_bytes: Option<usize>,
    /// How many registrations it expects to be able to hold at once.
    pub max_count: usize,
    /// The default of [`pins_by_address`](crate::Registrar::pins_by_address). It travels with
    /// the limits so that it gets through a wrapper that forwards only those.
    #[doc(hidden)]
    pub by_address: bool,
    /// What it draws on, which tells who should make way for whom.
    #[doc(hidden)]
    pub allowances: Allowances,
}

impl Default for Limits {
    fn default() -> Self {
        let max = usize::MAX;
        Self {
            max_len: max,
            align: 1,
            overlap: true,
            any_thread: true,
            max_bytes: max,
            max_device_bytes: None,
            max_count: max,
            by_address: false,
            allowances: Allowances::default(),
        }
    }
}

impl Limits {
    fn device_bytes(&self) -> usize {
        self.max_device_bytes.unwrap_or(self.max_bytes)
    }

    /// The limits for a user whose memory is all a device's, or all the host's.
    pub(crate) fn for_memory(self, is_device: bool) -> Self {
        if is_device { Self { max_bytes: self.device_bytes(), ..self } } else { self }
    }

    /// The limits of both at once.
    pub(crate) fn and(self, other: Self) -> Self {
        let is_apart = self.max_device_bytes.is_some() || other.max_device_bytes.is_some();
        Self {
            max_len: self.max_len.min(other.max_len),
            align: self.align.max(other.align),
            overlap: self.overlap && other.overlap,
            any_thread: self.any_thread && other.any_thread,
            max_bytes: self.max_bytes.min(other.max_bytes),
            max_device_bytes: is_apart.then(|| self.device_bytes().min(other.device_bytes())),
            max_count: self.max_count.min(other.max_count),
            by_address: self.by_address || other.by_address,
            allowances: self.allowances.and(other.allowances),
        }
    }
}
