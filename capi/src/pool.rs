//! Pools.
#![allow(unsafe_code)]

use std::ffi::{c_char, c_int, c_void};
use std::ptr::{NonNull, null_mut};

use pinpool::registrar::KeyList;
use pinpool::settings::Scope;
use pinpool::{Error, ErrorKind, Pool};

use crate::args::{self, Context, alignment, growable, null, output, stats};
use crate::error::{PINPOOL_OK, call, pinpool_error, pinpool_status};
use crate::fallbacks::{Given, Unmet, fallback_bits};
use crate::handle::{create, find, get, kind, refuse_if_any};
use crate::options::{self, PINPOOL_ENVIRONMENT, PINPOOL_LAZY, pinpool_access, pinpool_flags};
use crate::registrar::{Key, Registrars, pinpool_key, pinpool_registrar};
use crate::source::pinpool_source;
use crate::thread;

/// Takes segments from a source, registers each once, and divides them into blocks.
pub struct pinpool_pool {
    pub(crate) pool: Pool<KeyList>,
    pub(crate) registrars: Box<Registrars>,
    pub(crate) is_device: bool,
    pub(crate) unmet: Box<Unmet>,
}
kind!(pinpool_pool, Pool, |it| {
    it.pool.poll();
    refuse_if_any(it.pool.stats().live_blocks, "blocks are still allocated")
});

/// The options of a pool.
#[repr(C)]
pub struct pinpool_pool_options {
    /// The sizeof this struct.
    pub struct_size: usize,
    /// Text such as "limit=1G sub_allocator=basic huge_pages=prefer", or NULL.
    pub settings: *const c_char,
    /// If NULL, the pool maps its own memory as the settings say. If not, those for pages and
    /// placement that this source does not have are reported, as PINPOOL_FELL_BACK_SETTING.
    pub source: *mut pinpool_source,
    /// Each segment is registered with all of these, or with none.
    pub registrars: *const *mut pinpool_registrar,
    /// How many there are.
    pub registrar_count: usize,
    /// The rights to register with.
    pub access: pinpool_access,
    /// PINPOOL_ENVIRONMENT, PINPOOL_LAZY.
    pub flags: pinpool_flags,
}

/// A pool's counts. They are exact when no other thread is allocating or freeing.
#[repr(C)]
pub struct pinpool_pool_stats {
    /// The sizeof this struct, which the caller sets.
    pub struct_size: usize,
    /// The sizes asked for, over the live blocks.
    pub requested_bytes: usize,
    /// What the pool has from its source.
    pub held_bytes: usize,
    /// What is registered.
    pub registered_bytes: usize,
    /// The most that it has held.
    pub peak_bytes: usize,
    /// Segments with no live or cached block.
    pub idle_bytes: usize,
    /// Out of use because deregistering or releasing it failed.
    pub withheld_bytes: usize,
    /// The pool's own records.
    pub side_table_bytes: usize,
    /// Blocks that are allocated, or wait for a fence.
    pub live_blocks: usize,
    /// Registered ranges in use.
    pub segments: usize,
    /// Fences that have not been seen to complete.
    pub fences: usize,
    /// The PINPOOL_FELL_BACK_* bits of the preferences that were not met.
    pub fallbacks: usize,
    /// Blocks handed out so far.
    pub allocations: u64,
    /// Blocks taken back so far.
    pub frees: u64,
    /// Key sets made so far.
    pub registrations: u64,
    /// Segments deregistered so far.
    pub deregistrations: u64,
    /// Calls that wait for memory.
    pub waiters: u64,
    /// The live blocks as they are rounded, apart from those that wait for a fence. This, the next
    /// four and `withheld_bytes` add up to `held_bytes`.
    pub live_bytes: usize,
    /// Freed blocks that wait for a fence.
    pub fenced_bytes: usize,
    /// Free blocks in the threads' caches.
    pub thread_cache_bytes: usize,
    /// The other free blocks of size classes and reserves, which serve their own size.
    pub slab_free_bytes: usize,
    /// Room that serves any size, idle segments included.
    pub heap_free_bytes: usize,
    /// The largest block that could be had now. Taking back cached blocks may allow more.
    pub largest_available_bytes: usize,
}
growable!(pinpool_pool_options, pinpool_pool_stats);

/// Says, without blocking, whether a device has finished with a block. It is not called again once
/// it has returned other than 0.
pub type pinpool_fence_fn = Option<unsafe extern "C" fn(context: *mut c_void) -> c_int>;

pub(crate) fn fence(
    is_complete: pinpool_fence_fn,
    ptr: *mut c_void,
) -> Result<impl pinpool::Fence, Error> {
    let (is_complete, context) =
        (is_complete.ok_or_else(|| null("is_complete"))?, Context { ptr, destroy: None });
    // SAFETY: the caller gave the two together.
    Ok(move || unsafe { is_complete(context.get()) != 0 })
}

/// Creates a pool, which holds no memory until its first allocation.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinpool_pool_create(
    options: *const pinpool_pool_options,
    pool: *mut *mut pinpool_pool,
    error: *mut pinpool_error,
) -> pinpool_status {
    create(pool, error, || {
        let given = args::read(options)?;
        let [environment, lazy] = options::flags(given.flags, [PINPOOL_ENVIRONMENT, PINPOOL_LAZY])?;
        let settings = Given::read(given.settings, environment)?;
        let source = if given.source.is_null() {
            pinpool_source::mmap(&settings.all, Unmet::default())
        } else {
            get(given.source)?.clone()
        };
        let mut unmet = Box::new(settings.outside(&[Scope::Source, Scope::Pool]));
        source.note_unmet(&settings.all, &mut unmet);
        let pinpool_source { source, is_device, .. } = source;
        let registrars = Box::new(Registrars::new(given.registrars, given.registrar_count, lazy)?);
        let builder = Pool::builder(source).register(registrars.list.clone());
        let builder = builder.access(options::access(given.access)?);
        let builder = settings.all.pool_alone(builder, |line| unmet.skip_sub_allocator(line))?;
        Ok(pinpool_pool { pool: builder.build()?, registrars, is_device, unmet })
    })
}

/// Allocates `size` bytes at a multiple of `align`, which is a power of two, or 0 for 16. What the
/// thread's cache serves takes no lock. Only growth calls the source and the registrars.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinpool_pool_alloc(
    pool: *mut pinpool_pool,
    size: usize,
    align: usize,
    block: *mut *mut c_void,
    error: *mut pinpool_error,
) -> pinpool_status {
    if !block.is_null()
        && let Some(it) = find(pool)
        && let Some(thread) = thread::slot()
        && let Some(ptr) = if align == 0 {
            it.pool.alloc_raw_cached(thread, size, alignment(0))
        } else {
            it.pool.alloc_raw_cached(thread, size, align)
        }
    {
        block.write(ptr.as_ptr().cast());
        return PINPOOL_OK;
    }
    alloc_slowly(pool, size, align, block, error)
}

/// It cannot unwind, so the hot path can jump here, and needs no stack frame of its own.
#[cold]
#[inline(never)]
unsafe extern "C" fn alloc_slowly(
    pool: *mut pinpool_pool,
    size: usize,
    align: usize,
    block: *mut *mut c_void,
    error: *mut pinpool_error,
) -> pinpool_status {
    thread::remember();
    call(error, || {
        let block = output(block, null_mut(), "block")?;
        *block = get(pool)?.pool.alloc_aligned(size, alignment(align))?.into_raw().as_ptr().cast();
        Ok(())
    })
}

/// Frees a block, on any thread. A pointer that is NULL, foreign, interior or freed already is an
/// error, and changes nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinpool_pool_free(
    pool: *mut pinpool_pool,
    block: *mut c_void,
    error: *mut pinpool_error,
) -> pinpool_status {
    if let Some(ptr) = NonNull::new(block.cast())
        && let Some(it) = find(pool)
        && let Some(thread) = thread::slot()
        && it.pool.free_raw_cached(thread, ptr).is_some()
    {
        return PINPOOL_OK;
    }
    free_slowly(pool, block, error)
}

#[cold]
#[inline(never)]
unsafe extern "C" fn free_slowly(
    pool: *mut pinpool_pool,
    block: *mut c_void,
    error: *mut pinpool_error,
) -> pinpool_status {
    call(error, || get(pool)?.pool.free_raw(args::address(block, "block")?))
}

/// Changes the size of `*block`, and keeps its contents and its alignment. If it moves, its keys may
/// change. On failure it is as it was. Device memory cannot be resized.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinpool_pool_realloc(
    pool: *mut pinpool_pool,
    block: *mut *mut c_void,
    size: usize,
    error: *mut pinpool_error,
) -> pinpool_status {
    call(error, || {
        let (pinpool_pool { pool, is_device, .. }, block) =
            (get(pool)?, block.as_mut().ok_or_else(|| null("block"))?);
        if *is_device {
            return Err(Error::new(ErrorKind::Unsupported, "device memory cannot be resized"));
        }
        let mut buffer = pool.from_raw(args::address(*block, "*block")?)?;
        let resized = pool.realloc(&mut buffer, size);
        *block = buffer.into_raw().as_ptr().cast();
        resized
    })
}

/// The key of the registrar at `index`, for any address in a live block. It stays valid until that
/// block is freed. It takes no lock, unless it must first register under PINPOOL_LAZY.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinpool_pool_key(
    pool: *mut pinpool_pool,
    address: *const c_void,
    index: usize,
    key: *mut pinpool_key,
    error: *mut pinpool_error,
) -> pinpool_status {
    if !key.is_null()
        && let Some(ptr) = std::ptr::NonNull::new(address.cast_mut().cast())
        && let Some(it) = find(pool)
        && let Some(thread) = thread::slot()
        && let Some((keys, generation)) = it.pool.keys_cached(thread, ptr)
        && let Some(found) = keys.at::<Key>(index)
    {
        key.write(found.at(ptr.as_ptr(), generation));
        return PINPOOL_OK;
    }
    key_slowly(pool, address, index, key, error)
}

#[inline(never)]
unsafe extern "C" fn key_slowly(
    pool: *mut pinpool_pool,
    address: *const c_void,
    index: usize,
    key: *mut pinpool_key,
    error: *mut pinpool_error,
) -> pinpool_status {
    call(error, || {
        let (key, ptr) =
            (output(key, pinpool_key::NONE, "key")?, args::address(address, "address")?);
        let found = get(pool)?.pool.lookup(ptr).ok_or_else(|| {
            Error::new(
                ErrorKind::UnknownPointer,
                "the address is not in this pool, or the pool is not running",
            )
        })?;
        *key = Key::of(found.try_keys()?, index, ptr, found.generation())?;
        Ok(())
    })
}

/// Adds a registrar to a live pool, and sets `*index`. Existing keys stay valid, and an existing
/// segment is registered with it when a key of that segment is next asked for.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinpool_pool_add_registrar(
    pool: *mut pinpool_pool,
    registrar: *mut pinpool_registrar,
    index: *mut usize,
    error: *mut pinpool_error,
) -> pinpool_status {
    call(error, || {
        let index = output(index, usize::MAX, "index")?;
        *index = get(registrar)?.join(&get(pool)?.registrars.list)?;
        Ok(())
    })
}

/// Keeps the block that holds `address` from being reused, once it is freed, until the fence
/// completes. The pool asks its fences as they pile up, before it grows, and when it is polled or
/// trimmed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinpool_pool_fence(
    pool: *mut pinpool_pool,
    address: *const c_void,
    is_complete: pinpool_fence_fn,
    context: *mut c_void,
    error: *mut pinpool_error,
) -> pinpool_status {
    call(error, || {
        get(pool)?.pool.fence(args::address(address, "address")?, fence(is_complete, context)?)
    })
}

/// Frees the blocks whose fences have completed, releases what is over the settings idle_limit or
/// idle_timeout, and wakes the calls that wait for memory.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinpool_pool_poll(
    pool: *mut pinpool_pool,
    error: *mut pinpool_error,
) -> pinpool_status {
    call(error, || get(pool).map(|it| _ = it.pool.poll()))
}

/// Deregisters and releases every idle segment, and reports one that it cannot.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinpool_pool_trim(
    pool: *mut pinpool_pool,
    error: *mut pinpool_error,
) -> pinpool_status {
    call(error, || get(pool)?.pool.trim().map(drop))
}

/// Fills `*stats`, under the pool's lock.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinpool_pool_get_stats(
    pool: *mut pinpool_pool,
    stats: *mut pinpool_pool_stats,
    error: *mut pinpool_error,
) -> pinpool_status {
    call(error, || {
        let pool = get(pool)?;
        let from = pool.pool.stats();
        args::write(
            stats,
            stats!(pinpool_pool_stats, from, [
            requested_bytes, held_bytes, registered_bytes, peak_bytes, idle_bytes, withheld_bytes,
            side_table_bytes, live_blocks, segments, fences, allocations, frees, registrations,
            deregistrations, live_bytes, fenced_bytes, thread_cache_bytes, slab_free_bytes,
            heap_free_bytes, largest_available_bytes
        ], fallbacks: fallback_bits(from.fallbacks) | pool.unmet.bits(), waiters: from.waiters as u64),
        )
    })
}
