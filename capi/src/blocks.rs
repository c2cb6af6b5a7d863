//! A pool's other ways to give blocks: zeroed, in batches, after a wait, and from memory made ready.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::ptr::{NonNull, null_mut};

use pinpool::{Error, ErrorKind, ThreadSlot};

use crate::args::{self, Context, alignment, output};
use crate::error::{call, pinpool_error, pinpool_status};
use crate::handle::get;
use crate::pool::pinpool_pool;
use crate::region::{duration, pinpool_timeout};

/// As pinpool_pool_alloc, with every byte zero. Device memory cannot be zeroed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinpool_pool_alloc_zeroed(
    pool: *mut pinpool_pool,
    size: usize,
    align: usize,
    block: *mut *mut c_void,
    error: *mut pinpool_error,
) -> pinpool_status {
    call(error, || {
        let (block, pool) = (output(block, null_mut(), "block")?, get(pool)?);
        if pool.is_device {
            return Err(Error::new(ErrorKind::Unsupported, "device memory cannot be zeroed")
                .with_cure("use pinpool_pool_alloc, and the device's own call to fill it"));
        }
        *block = pool.pool.alloc_zeroed(size, alignment(align))?.into_raw().as_ptr().cast();
        Ok(())
    })
}

/// As pinpool_pool_alloc, but while memory is short it blocks, and in the end is PINPOOL_TIMED_OUT.
///
/// Calls are served in the order in which they began to wait, and the first polls the fences. One
/// that can never fit fails at once. pinpool_pool_alloc does not queue, and may take the room first.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinpool_pool_alloc_timeout(
    pool: *mut pinpool_pool,
    size: usize,
    align: usize,
    timeout: pinpool_timeout,
    block: *mut *mut c_void,
    error: *mut pinpool_error,
) -> pinpool_status {
    call(error, || {
        let block = output(block, null_mut(), "block")?;
        let buffer = get(pool)?.pool.alloc_timeout(size, alignment(align), duration(timeout))?;
        *block = buffer.into_raw().as_ptr().cast();
        Ok(())
    })
}

/// Allocates `count` blocks as pinpool_pool_alloc does, or none. After a failure the pool is no
/// larger than it was.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinpool_pool_alloc_batch(
    pool: *mut pinpool_pool,
    size: usize,
    align: usize,
    blocks: *mut *mut c_void,
    count: usize,
    error: *mut pinpool_error,
) -> pinpool_status {
    call(error, || {
        let (blocks, it) = (args::outputs(blocks, count, "blocks")?, get(pool)?);
        let (thread, align) = (ThreadSlot::current(), alignment(align));
        it.pool.all_or_nothing(|| {
            let filled = blocks.iter_mut().try_for_each(|block| {
                let ptr = match it.pool.alloc_raw_cached(thread, size, align) {
                    Some(ptr) => ptr,
                    None => it.pool.alloc_aligned(size, align)?.into_raw(),
                };
                *block = ptr.as_ptr().cast();
                Ok(())
            });
            filled.inspect_err(|_| _ = free_all(it, blocks))
        })
    })
}

/// Frees the blocks that are not NULL, and returns the first failure.
unsafe fn free_all(it: &pinpool_pool, blocks: &mut [*mut c_void]) -> Result<(), Error> {
    let (thread, mut first) = (ThreadSlot::current(), None);
    it.pool.free_batch(blocks.iter_mut().filter_map(|block| {
        if it.pool.free_raw_cached(thread, NonNull::new(block.cast())?).is_some() {
            *block = null_mut();
            return None;
        }
        let buffer = it.pool.from_raw(block.cast()).inspect(|_| *block = null_mut());
        buffer.map_err(|error| _ = first.get_or_insert(error)).ok()
    }));
    first.map_or(Ok(()), Err)
}

/// Frees `count` blocks, and sets each that it frees to NULL. It skips those that are NULL already.
/// It goes on past one that pinpool_pool_free would refuse, leaves that as it is, and reports the first.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinpool_pool_free_batch(
    pool: *mut pinpool_pool,
    blocks: *mut *mut c_void,
    count: usize,
    error: *mut pinpool_error,
) -> pinpool_status {
    call(error, || {
        let it = get(pool)?;
        if args::array(blocks, count, "blocks")?.is_empty() {
            return Ok(());
        }
        free_all(it, std::slice::from_raw_parts_mut(blocks, count))
    })
}

/// Sets `*size` to the bytes of a block that may be used, which is the size last asked for it. A
/// pointer that pinpool_pool_free would refuse is an error. For a block of a size class or a reserve
/// it takes no lock.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinpool_pool_usable_size(
    pool: *mut pinpool_pool,
    block: *const c_void,
    size: *mut usize,
    error: *mut pinpool_error,
) -> pinpool_status {
    call(error, || {
        let size = output(size, 0, "size")?;
        *size = get(pool)?.pool.raw_capacity(args::address(block, "block")?)?;
        Ok(())
    })
}

/// Is told how many bytes are ready so far, on one thread at a time.
pub type pinpool_prefill_fn = Option<unsafe extern "C" fn(context: *mut c_void, ready: usize)>;

/// Grows the pool until it holds `bytes`, on up to `threads` threads of which the caller is one, or
/// on the caller's alone if that is 0. `progress` may be NULL.
///
/// Each segment is mapped, faulted in unless it is device memory, and registered unless the pool is
/// PINPOOL_LAZY. Other threads can allocate from it as soon as it is ready. This memory does not
/// decay. A size that can never fit fails at once, and after any other failure the new segments that
/// are idle have been released.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinpool_pool_prefill(
    pool: *mut pinpool_pool,
    bytes: usize,
    threads: usize,
    progress: pinpool_prefill_fn,
    context: *mut c_void,
    error: *mut pinpool_error,
) -> pinpool_status {
    call(error, || {
        let (pool, context) = (&get(pool)?.pool, Context { ptr: context, destroy: None });
        let tell = |ready| progress.into_iter().for_each(|tell| tell(context.get(), ready));
        pool.prefill(bytes, threads.max(1), tell)
    })
}
