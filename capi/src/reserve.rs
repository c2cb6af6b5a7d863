//! Reserves: blocks of one exact size, set aside in a pool.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::ptr::null_mut;

use pinpool::registrar::KeyList;
use pinpool::{Error, ErrorKind, Reserve};

use crate::args::{self, growable, output};
use crate::error::{call, pinpool_error, pinpool_status};
use crate::handle::{create, get, kind};
use crate::pool::pinpool_pool;
use crate::region::{duration, pinpool_timeout};

/// Blocks of one exact size, set aside in a pool.
pub struct pinpool_reserve(Reserve<KeyList>);
kind!(pinpool_reserve, Reserve);

/// The options of a reserve.
#[repr(C)]
pub struct pinpool_reserve_options {
    /// The sizeof this struct.
    pub struct_size: usize,
    /// The size of each block, which is not rounded.
    pub size: usize,
    /// The power of two that each block is aligned to, or 0 for none.
    pub align: usize,
    /// How many blocks to map and register now.
    pub initial: usize,
    /// How many to add when it runs out. With 0 it never grows.
    pub step: usize,
    /// How many it may have in all, or 0 for no limit.
    pub max: usize,
}
growable!(pinpool_reserve_options);

/// Creates a reserve, so that a data path that stays within its initial count never has to grow.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinpool_reserve_create(
    pool: *mut pinpool_pool,
    options: *const pinpool_reserve_options,
    reserve: *mut *mut pinpool_reserve,
    error: *mut pinpool_error,
) -> pinpool_status {
    create(reserve, error, || {
        let pinpool_reserve_options { size, align, initial, step, max, .. } = args::read(options)?;
        let builder = get(pool)?.pool.reserve(size).align(align.max(1)).initial(initial).step(step);
        Ok(pinpool_reserve(if max == 0 { builder } else { builder.max(max) }.build()?))
    })
}

/// Takes a block from a reserve. Free it, and ask for its keys, through the pool.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinpool_reserve_alloc(
    reserve: *mut pinpool_reserve,
    block: *mut *mut c_void,
    error: *mut pinpool_error,
) -> pinpool_status {
    call(error, || {
        let block = output(block, null_mut(), "block")?;
        *block = get(reserve)?.0.alloc()?.into_raw().as_ptr().cast();
        Ok(())
    })
}

/// As pinpool_pool_alloc_timeout, in a queue of the reserve's own.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinpool_reserve_alloc_timeout(
    reserve: *mut pinpool_reserve,
    timeout: pinpool_timeout,
    block: *mut *mut c_void,
    error: *mut pinpool_error,
) -> pinpool_status {
    call(error, || {
        let block = output(block, null_mut(), "block")?;
        *block = get(reserve)?.0.alloc_timeout(duration(timeout))?.into_raw().as_ptr().cast();
        Ok(())
    })
}

/// Takes `count` blocks from a reserve, or none. More than 32 need 32 bytes each from malloc
/// during the call.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinpool_reserve_alloc_batch(
    reserve: *mut pinpool_reserve,
    blocks: *mut *mut c_void,
    count: usize,
    error: *mut pinpool_error,
) -> pinpool_status {
    call(error, || {
        let blocks = args::outputs(blocks, count, "blocks")?;
        let (mut few, mut many) = ([const { None }; 32], Vec::new());
        if count > few.len() {
            let short = |_| Error::new(ErrorKind::Exhausted, "malloc has no room for the batch");
            many.try_reserve_exact(count).map_err(short)?;
            many.resize_with(count, || None);
        }
        let slots = few.get_mut(..count).unwrap_or(&mut many);
        get(reserve)?.0.alloc_batch(slots)?;
        for (block, buffer) in blocks.iter_mut().zip(slots.iter_mut().filter_map(Option::take)) {
            *block = buffer.into_raw().as_ptr().cast();
        }
        Ok(())
    })
}
