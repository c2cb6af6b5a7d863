//! Packet reserves, their caches, and packets.
#![allow(unsafe_code)]

use std::cell::{RefCell, RefMut};
use std::ffi::{c_int, c_void};
use std::mem::{ManuallyDrop, MaybeUninit};
use std::ptr::{NonNull, null_mut};
use std::sync::Arc;

use pinpool::packet::{Packet, PacketCache, PacketReserve};
use pinpool::registrar::KeyList;
use pinpool::{Error, ErrorKind};

use crate::args::{self, growable, null, output};
use crate::error::{call, of_callback, pinpool_error, pinpool_status};
use crate::handle::{create, get, kind, refuse_if_any};
use crate::pool::pinpool_pool;
use crate::registrar::{Key, pinpool_key};

/// A fixed number of equal blocks, which are taken and given back in bursts. To its pool they are
/// all allocated until it is destroyed.
pub struct pinpool_packet_reserve {
    reserve: PacketReserve<KeyList>,
    /// Each cache has a clone.
    caches: Arc<()>,
}
kind!(pinpool_packet_reserve, PacketReserve, |it| {
    refuse_if_any(it.reserve.total() - it.reserve.available(), "packets are still out")?;
    match Arc::strong_count(&it.caches) - 1 {
        0 => Ok(()),
        count => Err(Error::new(ErrorKind::Busy, "the packet reserve still has caches")
            .with_detail(count)
            .with_cure("destroy them first")),
    }
});

/// Free packets of one reserve, kept at hand. It is for one thread at a time.
pub struct pinpool_packet_cache {
    cache: RefCell<PacketCache<KeyList>>,
    _counted: Arc<()>,
}
kind!(pinpool_packet_cache, PacketCache);

/// A block of a packet reserve. Its bytes are a window of the block, with headroom before them and
/// tailroom after. It is for one thread at a time, and is not for pinpool_destroy.
pub struct pinpool_packet(());

/// The options of a packet reserve.
#[repr(C)]
pub struct pinpool_packet_reserve_options {
    /// The sizeof this struct.
    pub struct_size: usize,
    /// The size of each block, with its headroom.
    pub size: usize,
    /// How many there are.
    pub count: usize,
    /// The power of two that each block is aligned to, or 0 for 64.
    pub align: usize,
    /// How many bytes a packet that has just been taken has before its own.
    pub headroom: usize,
    /// If not NULL, it is given each whole block once, while the reserve is created.
    /// pinpool_pool_key gives the block's keys.
    pub init: Option<
        unsafe extern "C" fn(context: *mut c_void, block: *mut c_void, size: usize) -> c_int,
    >,
    /// The first argument of `init`.
    pub context: *mut c_void,
}
growable!(pinpool_packet_reserve_options);

#[inline(always)]
unsafe fn enter<'a>(
    cache: *mut pinpool_packet_cache,
) -> Result<RefMut<'a, PacketCache<KeyList>>, Error> {
    let busy = |_| Error::new(ErrorKind::Busy, "a call on this packet cache has not returned");
    get(cache)?.cache.try_borrow_mut().map_err(busy)
}

#[inline(always)]
unsafe fn held(packet: *const pinpool_packet) -> Result<ManuallyDrop<Packet<KeyList>>, Error> {
    Packet::borrow_raw(NonNull::new(packet.cast_mut().cast()).ok_or_else(|| null("packet"))?)
}

/// Creates a packet reserve, and maps and registers all of its blocks or none.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinpool_packet_reserve_create(
    pool: *mut pinpool_pool,
    options: *const pinpool_packet_reserve_options,
    reserve: *mut *mut pinpool_packet_reserve,
    error: *mut pinpool_error,
) -> pinpool_status {
    create(reserve, error, || {
        let pinpool_packet_reserve_options { size, count, align, headroom, init, context, .. } =
            args::read(options)?;
        let builder = get(pool)?.pool.packets(size, count).headroom(headroom);
        let builder = if align == 0 { builder } else { builder.align(align) };
        let reserve = builder.build_with(|block| {
            let result = init.map_or(0, |init| init(context, block.as_mut_ptr().cast(), size));
            of_callback(result, "the packet reserve's init callback failed")
        })?;
        Ok(pinpool_packet_reserve { reserve, caches: Arc::new(()) })
    })
}

/// Creates a cache. Destroying it gives its free packets back to the reserve.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinpool_packet_cache_create(
    reserve: *mut pinpool_packet_reserve,
    cache: *mut *mut pinpool_packet_cache,
    error: *mut pinpool_error,
) -> pinpool_status {
    create(cache, error, || {
        let pinpool_packet_reserve { reserve, caches } = get(reserve)?;
        Ok(pinpool_packet_cache { cache: reserve.cache()?.into(), _counted: caches.clone() })
    })
}

/// Puts up to `count` empty packets in `packets`, and sets `*taken`. That is less only if every other
/// packet is in use, which is no failure. A count above the whole reserve is PINPOOL_TOO_LARGE. What
/// the cache serves takes no lock.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinpool_packet_take(
    cache: *mut pinpool_packet_cache,
    packets: *mut *mut pinpool_packet,
    count: usize,
    taken: *mut usize,
    error: *mut pinpool_error,
) -> pinpool_status {
    call(error, || {
        let (taken, slots) = (output(taken, 0, "taken")?, packets.cast::<MaybeUninit<*mut u8>>());
        let slots = match args::array(slots, count, "packets")? {
            [] => &mut [],
            _ => std::slice::from_raw_parts_mut(slots, count),
        };
        *taken = enter(cache)?.take_raw(slots)?;
        Ok(())
    })
}

/// Gives back `count` packets, through any cache of their reserve. If one is of another reserve, or
/// is not held, none is given back.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinpool_packet_give(
    cache: *mut pinpool_packet_cache,
    packets: *const *mut pinpool_packet,
    count: usize,
    error: *mut pinpool_error,
) -> pinpool_status {
    call(error, || enter(cache)?.give_raw(args::array(packets.cast(), count, "packets")?))
}

/// The first of a packet's bytes, or NULL if it is not held.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinpool_packet_data(packet: *const pinpool_packet) -> *mut c_void {
    held(packet).map_or(null_mut(), |mut it| it.as_mut_ptr().cast())
}

/// How many bytes it has, or 0 if it is not held.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinpool_packet_size(packet: *const pinpool_packet) -> usize {
    held(packet).map_or(0, |it| it.len())
}

/// How many bytes can be put before its own, or 0 if it is not held.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinpool_packet_headroom(packet: *const pinpool_packet) -> usize {
    held(packet).map_or(0, |it| it.headroom())
}

/// How many bytes can be put after its own, or 0 if it is not held.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinpool_packet_tailroom(packet: *const pinpool_packet) -> usize {
    held(packet).map_or(0, |it| it.tailroom())
}

/// The key of the registrar at `index`, for the first of its bytes, with no look-up by address.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinpool_packet_key(
    packet: *const pinpool_packet,
    index: usize,
    key: *mut pinpool_key,
    error: *mut pinpool_error,
) -> pinpool_status {
    call(error, || {
        let (key, packet) = (output(key, pinpool_key::NONE, "key")?, held(packet)?);
        let block = packet.block();
        *key = Key::of(block.try_keys()?, index, packet.as_ptr(), block.generation())?;
        Ok(())
    })
}

/// Sets how many bytes it has, as after a device has filled it. It writes none of them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinpool_packet_set_size(
    packet: *mut pinpool_packet,
    size: usize,
    error: *mut pinpool_error,
) -> pinpool_status {
    call(error, || held(packet)?.reshape(0, size))
}

/// Moves `size` bytes from the headroom to its front, for the caller to write a header in.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinpool_packet_prepend(
    packet: *mut pinpool_packet,
    size: usize,
    error: *mut pinpool_error,
) -> pinpool_status {
    call(error, || {
        let mut packet = held(packet)?;
        let len = packet.len();
        packet.reshape(size, len)
    })
}

/// Moves up to `size` bytes from its front into the headroom, as after parsing a header.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinpool_packet_advance(
    packet: *mut pinpool_packet,
    size: usize,
    error: *mut pinpool_error,
) -> pinpool_status {
    call(error, || held(packet).map(|mut it| it.advance(size)))
}

/// Turns a packet into a number, say for a work-request id. The packet is not held again until
/// pinpool_packet_from_id brings it back.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinpool_packet_to_id(
    packet: *mut pinpool_packet,
    id: *mut u64,
    error: *mut pinpool_error,
) -> pinpool_status {
    call(error, || {
        let id = output(id, 0, "id")?;
        *id = ManuallyDrop::into_inner(held(packet)?).into_id();
        Ok(())
    })
}

/// Brings a packet back whole, on any thread. An id that is made up, is another reserve's or has
/// come back already is PINPOOL_NOT_ALLOCATED.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinpool_packet_from_id(
    reserve: *mut pinpool_packet_reserve,
    id: u64,
    packet: *mut *mut pinpool_packet,
    error: *mut pinpool_error,
) -> pinpool_status {
    call(error, || {
        let packet = output(packet, null_mut(), "packet")?;
        *packet = get(reserve)?.reserve.from_id(id)?.into_raw().cast();
        Ok(())
    })
}
