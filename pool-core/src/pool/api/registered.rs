//! What devices take: an address, a length and keys.

/// Bytes inside one registration, with its keys: a [`Buffer`](crate::Buffer), a
/// [`Part`](crate::Part) or [`Frozen`](crate::Frozen) slice of one, or a borrowed [`Slice`](crate::Slice).
pub trait Registered<K> {
    /// The first byte.
    fn as_ptr(&self) -> *const u8;

    /// How many bytes there are. For a buffer, these are the initialised ones.
    fn len(&self) -> usize;

    /// Whether there are none.
    fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The keys of the registration.
    fn keys(&self) -> &K;
}
