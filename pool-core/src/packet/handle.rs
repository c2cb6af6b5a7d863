//! One packet: its bytes, its keys, and its trip through an id.
#![allow(unsafe_code)]

use core::fmt;
use core::mem::ManuallyDrop;
use core::ops::{Deref, DerefMut};
use core::ptr::NonNull;

use super::home::{Home, IS_ID, IS_RAW, Record};
use super::word::{IS_SHAPED, Word, unshaped};
use crate::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use crate::{Addressable, Buffer, Error, ErrorKind, Host, Memory, Readable, Registered};

/// An owned block of a [`PacketReserve`](super::PacketReserve), in one word.
///
/// Its bytes are a window of the block, with [`headroom`](Self::headroom) before them and
/// [`tailroom`](Self::tailroom) after. It is taken empty, with its reserve's headroom. No method
/// locks, allocates or searches. Dropping one takes the reserve's lock, so on a hot path give it
/// back through a [`PacketCache`](super::PacketCache).
///
/// Safe code can move a packet,
///
/// ```
/// # use pinpool_core::packet::Packet;
/// fn pass(packet: Packet, other: Packet) -> [Packet; 2] { [packet, other] }
/// ```
///
/// but cannot clone it, keep it beside its id, or make one up:
///
/// ```compile_fail,E0277
/// # use pinpool_core::packet::Packet;
/// fn twice(packet: Packet) -> [Packet; 2] { [Clone::clone(&packet), packet] }
/// ```
/// ```compile_fail,E0382
/// # use pinpool_core::packet::Packet;
/// fn both(packet: Packet) -> (u64, Packet) { (packet.into_id(), packet) }
/// ```
/// ```compile_fail,E0423
/// # use pinpool_core::packet::Packet;
/// fn forge() -> Packet { Packet(core::ptr::NonNull::dangling()) }
/// ```
///
/// Nor can it put one in a burst unchecked:
///
/// ```compile_fail,E0594
/// # use pinpool_core::packet::{Burst, Packet};
/// fn smuggle(burst: &mut Burst, packet: Packet) { burst[0] = packet }
/// ```
#[repr(transparent)]
pub struct Packet<K = (), M: Memory = Host>(NonNull<Record<K, M>>);

// SAFETY: it owns its record's cells, and may give itself back to its home from any thread.
unsafe impl<K: Send + Sync, M: Memory> Send for Packet<K, M> {}
// SAFETY: the cells change only through `&mut self`.
unsafe impl<K: Send + Sync, M: Memory> Sync for Packet<K, M> {}

#[cold]
fn no_room(name: &'static str, room: usize, bytes: usize) -> Error {
    Error::new(ErrorKind::TooLarge, "the bytes do not fit in the packet")
        .with_request(bytes)
        .with_limit(name, room)
}

#[cold]
pub(super) fn not_held() -> Error {
    Error::new(ErrorKind::NotAllocated, "the packet was given back already, or is held as an id")
}

/// Mixed into each id, so that one from another reserve is all but sure to be refused.
fn salt<K, M: Memory>(home: &Home<K, M>) -> u32 {
    (core::ptr::from_ref(home).addr() as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(32)
        as u32
}

impl<K, M: Memory> Packet<K, M> {
    /// # Safety
    ///
    /// `word` is the handle of a packet of these types, which the caller owns and gives up.
    #[inline(always)]
    pub(super) unsafe fn from_word(word: Word) -> Self {
        // SAFETY: a handle is a record's address, with at most its lowest bit changed.
        Self(unsafe { NonNull::new_unchecked(word.cast()) })
    }

    #[inline(always)]
    pub(super) fn into_word(self) -> Word {
        ManuallyDrop::new(self).0.as_ptr().cast()
    }

    #[inline(always)]
    fn record(&self) -> &Record<K, M> {
        // SAFETY: a packet keeps its home, and so its record.
        unsafe { &*unshaped(self.0.as_ptr().cast()).cast() }
    }

    /// Whether it is of `home`. This reads no record.
    #[inline(always)]
    pub(super) fn is_of(&self, home: &Home<K, M>) -> bool {
        home.records().as_ptr_range().contains(&self.0.as_ptr().cast_const())
    }

    /// Where its bytes start in the block, and how many they are.
    #[inline(always)]
    fn window(&self) -> (usize, usize) {
        let record = self.record();
        match self.0.addr().get() & IS_SHAPED {
            0 => (record.headroom as usize, 0),
            _ => (record.start.get() as usize, record.len.get() as usize),
        }
    }

    /// The bytes are inside the block, and initialised.
    #[inline(always)]
    fn set_window(&mut self, start: usize, len: usize) {
        self.record().start.set(start as u32);
        self.record().len.set(len as u32);
        self.0 = self.0.map_addr(|addr| addr | IS_SHAPED);
    }

    /// The first of its bytes.
    #[inline]
    pub fn as_ptr(&self) -> *const u8 {
        self.record().buffer.as_ptr().wrapping_add(self.headroom())
    }

    /// The same, through which the headroom and the tailroom may be written too.
    #[inline]
    pub fn as_mut_ptr(&mut self) -> *mut u8 {
        self.as_ptr().cast_mut()
    }

    /// How many bytes it has.
    #[inline]
    pub fn len(&self) -> usize {
        self.window().1
    }

    /// Whether it has none.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// How many bytes can be put before its own.
    #[inline]
    pub fn headroom(&self) -> usize {
        self.window().0
    }

    /// How many bytes can be put after its own.
    #[inline]
    pub fn tailroom(&self) -> usize {
        self.record().buffer.capacity() - self.headroom() - self.len()
    }

    /// As [`Buffer::keys`].
    ///
    /// [`Buffer::keys`]: crate::Buffer::keys
    #[inline]
    pub fn keys(&self) -> &K {
        self.record().buffer.keys()
    }

    /// Where its bytes start in their registration. Added to a key that holds the registration's
    /// device address, it gives the packet's.
    #[inline]
    pub fn segment_offset(&self) -> usize {
        self.as_ptr().addr() - self.record().buffer.segment().addr()
    }

    /// Moves up to `count` bytes from its front into the headroom, as after parsing a header.
    #[inline]
    pub fn advance(&mut self, count: usize) {
        let (start, len) = self.window();
        self.set_window(start + count.min(len), len.saturating_sub(count));
    }

    /// Sets the length, to no more than it is or than the reserve's hook initialised. Bytes that
    /// this brings in are as the block's last user left them.
    #[inline]
    pub fn try_set_len(&mut self, len: usize) -> Result<(), Error> {
        let initialised =
            self.record().buffer.len().saturating_sub(self.headroom()).max(self.len());
        if len > initialised {
            return Err(no_room("the initialised length", initialised, len));
        }
        self.set_window(self.headroom(), len);
        Ok(())
    }

    /// Sets the length, as after a device has filled it.
    ///
    /// # Safety
    ///
    /// That many bytes are initialised, and within its length and tailroom.
    #[inline]
    pub unsafe fn set_len(&mut self, len: usize) {
        debug_assert!(len <= self.len() + self.tailroom());
        self.set_window(self.headroom(), len);
    }

    /// Turns it into a number, say for a work-request id. [`PacketReserve::from_id`] brings it back
    /// whole, once.
    ///
    /// [`PacketReserve::from_id`]: super::PacketReserve::from_id
    #[inline]
    #[must_use = "the packet leaks unless the id goes back to its reserve"]
    pub fn into_id(mut self) -> u64 {
        self.set_window(self.headroom(), self.len());
        let this = ManuallyDrop::new(self);
        let record = this.record();
        // SAFETY: a packet keeps its home.
        let home = unsafe { record.home.as_ref() };
        let index =
            (this.0.addr().get() - home.records().as_ptr().addr()) / size_of::<Record<K, M>>();
        let ticket = record.ticket.load(Relaxed) & !IS_RAW | IS_ID;
        let id = u64::from(ticket ^ salt(home)) << 32 | index as u64;
        // Release, and last: whoever redeems the ticket owns the packet, and may end its home.
        record.ticket.store(ticket, Release);
        id
    }

    #[inline]
    pub(super) fn from_id(home: &Home<K, M>, id: u64) -> Option<Self> {
        let (record, ticket) =
            (home.records().get(id as u32 as usize)?, (id >> 32) as u32 ^ salt(home));
        let next = (ticket | IS_RAW).wrapping_add(IS_ID);
        let redeem = || record.ticket.compare_exchange(ticket, next, Acquire, Relaxed);
        (ticket & IS_ID != 0 && redeem().is_ok())
            .then(|| Self(NonNull::from(record).map_addr(|it| it | IS_SHAPED)))
    }
}

/// For the C ABI, where a handle is copied freely. So it never changes, and its record says whether
/// it is held.
#[doc(hidden)]
impl<K, M: Memory> Packet<K, M> {
    #[inline]
    pub fn into_raw(mut self) -> *mut u8 {
        self.set_window(self.headroom(), self.len());
        self.record().set_raw(true);
        unshaped(self.into_word())
    }

    /// # Safety
    ///
    /// `raw` came from [`into_raw`](Self::into_raw), its reserve is alive, and no other thread is
    /// using it. The result is not dropped, and is given up only by [`into_id`](Self::into_id).
    #[inline]
    pub unsafe fn borrow_raw(raw: NonNull<u8>) -> Result<ManuallyDrop<Self>, Error> {
        let this = ManuallyDrop::new(Self(raw.map_addr(|it| it | IS_SHAPED).cast()));
        if this.record().is_raw() { Ok(this) } else { Err(not_held()) }
    }

    #[inline]
    pub fn block(&self) -> &Buffer<K, M> {
        &self.record().buffer
    }

    /// Takes `front` bytes from the headroom, and makes the rest `len` long.
    ///
    /// # Safety
    ///
    /// The bytes that this brings in are not read before they are initialised.
    #[inline]
    pub unsafe fn reshape(&mut self, front: usize, len: usize) -> Result<(), Error> {
        let (start, room) = (self.headroom(), self.len() + self.tailroom());
        if front > start {
            return Err(no_room("the headroom", start, front));
        }
        if len > room {
            return Err(no_room("the block after its headroom", room, len));
        }
        self.set_window(start - front, front + len);
        Ok(())
    }
}

impl<K, M: Memory + Addressable> Packet<K, M> {
    /// Puts `bytes` before its own, or fails and changes nothing if the headroom is too short.
    #[inline]
    pub fn prepend(&mut self, bytes: &[u8]) -> Result<(), Error> {
        let (start, len) = self.window();
        let start = start
            .checked_sub(bytes.len())
            .ok_or_else(|| no_room("the headroom", start, bytes.len()))?;
        self.set_window(start, len + bytes.len());
        // SAFETY: the bytes written lie inside the block, which `&mut self` keeps from being borrowed.
        unsafe { self.as_mut_ptr().copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        Ok(())
    }

    /// Puts `bytes` after its own, or fails and changes nothing if the tailroom is too short.
    #[inline]
    pub fn extend_from_slice(&mut self, bytes: &[u8]) -> Result<(), Error> {
        let (start, len) = self.window();
        if bytes.len() > self.tailroom() {
            return Err(no_room("the tailroom", self.tailroom(), bytes.len()));
        }
        // SAFETY: the bytes written lie inside the block, which `&mut self` keeps from being borrowed.
        unsafe { self.as_mut_ptr().add(len).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        self.set_window(start, len + bytes.len());
        Ok(())
    }
}

impl<K, M: Memory + Readable> Deref for Packet<K, M> {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the window is initialised, and this packet's alone.
        unsafe { core::slice::from_raw_parts(self.as_ptr(), Packet::len(self)) }
    }
}

impl<K, M: Memory + Readable> DerefMut for Packet<K, M> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: the window is initialised, and this packet's alone.
        unsafe { core::slice::from_raw_parts_mut(self.as_mut_ptr(), Packet::len(self)) }
    }
}

impl<K, M: Memory> Registered<K> for Packet<K, M> {
    #[inline]
    fn as_ptr(&self) -> *const u8 {
        Packet::as_ptr(self)
    }

    #[inline]
    fn len(&self) -> usize {
        Packet::len(self)
    }

    #[inline]
    fn keys(&self) -> &K {
        Packet::keys(self)
    }
}

impl<K, M: Memory> Drop for Packet<K, M> {
    fn drop(&mut self) {
        // SAFETY: this packet is of that home, and is not used again.
        unsafe { Home::put(self.record().home, &[self.0.as_ptr().cast()], 0) }
    }
}

impl<K, M: Memory> fmt::Debug for Packet<K, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Packet").field("ptr", &self.as_ptr()).field("len", &self.len()).finish()
    }
}
