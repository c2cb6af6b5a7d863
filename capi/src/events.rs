//! Checkpoint and restart.
#![allow(unsafe_code)]

use std::ffi::{CString, c_char, c_void};

use pinpool::Error;
use pinpool::lifecycle::{Event, Group, Lifecycle};

use crate::args::{self, invalid};
use crate::cache::pinpool_cache;
use crate::endpoint::{Part, pinpool_endpoint};
use crate::error::{call, pinpool_error, pinpool_status};
use crate::handle::find;
use crate::pool::pinpool_pool;
use crate::region::pinpool_region;
use crate::registry::pinpool_registry;
use crate::send_buffer::pinpool_send_buffer;

/// A step in the life of a checkpointed process.
pub type pinpool_event = u32;

/// Go quiet, deregister, and drop whatever a checkpointer cannot save.
pub const PINPOOL_CHECKPOINT: pinpool_event = 1;
/// The process was saved and goes on: register again.
pub const PINPOOL_CONTINUE: pinpool_event = 2;
/// The process was restored: register again, and give up shared regions.
pub const PINPOOL_RESTART: pinpool_event = 3;
/// Release everything for good, allocated blocks included. The handles must still be destroyed.
pub const PINPOOL_TERMINATE: pinpool_event = 4;

/// Is told the path of a file that belongs in the snapshot.
pub type pinpool_file_fn = Option<unsafe extern "C" fn(context: *mut c_void, path: *const c_char)>;

unsafe fn part<'a>(handle: *mut c_void) -> Result<Box<dyn Lifecycle + 'a>, Error> {
    Ok(if let Some(it) = find::<pinpool_pool>(handle.cast()) {
        Box::new(it.pool.clone())
    } else if let Some(it) = find::<pinpool_registry>(handle.cast()) {
        Box::new(it.0.clone())
    } else if let Some(it) = find::<pinpool_cache>(handle.cast()) {
        Box::new(&*it.cache)
    } else if let Some(it) = find::<pinpool_send_buffer>(handle.cast()) {
        Box::new(it.0.clone())
    } else if let Some(it) = find::<pinpool_region>(handle.cast()) {
        Box::new(it.0.clone())
    } else if let Some(it) = find::<pinpool_endpoint>(handle.cast()) {
        Box::new(Part::new(it)?)
    } else {
        return Err(invalid("a handle is NULL, destroyed, or of a type that takes no events"));
    })
}

/// Gives an event to pools, registries, caches, send buffers, regions and endpoints: to all or to
/// none, and in the right order whatever theirs in `handles`. No device or other thread may be using
/// them. Keys read before a checkpoint must not be used after it. `on_file` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinpool_notify(
    handles: *const *mut c_void,
    count: usize,
    event: pinpool_event,
    on_file: pinpool_file_fn,
    context: *mut c_void,
    error: *mut pinpool_error,
) -> pinpool_status {
    call(error, || {
        let event = match event {
            PINPOOL_CHECKPOINT => Event::Checkpoint,
            PINPOOL_CONTINUE => Event::Continue,
            PINPOOL_RESTART => Event::Restart,
            PINPOOL_TERMINATE => Event::Terminate,
            _ => return Err(invalid("no such event").with_detail(event)),
        };
        let handles = args::array(handles, count, "handles")?;
        let distinct =
            handles.iter().enumerate().filter(|&(at, handle)| !handles[..at].contains(handle));
        let mut parts = distinct.map(|(_, &handle)| part(handle)).collect::<Result<Vec<_>, _>>()?;
        let mut parts: Vec<&mut dyn Lifecycle> =
            parts.iter_mut().map(|part| &mut **part as _).collect();
        Group::from_slice(&mut parts).apply(event, &mut |path| {
            if let Some((on_file, path)) = on_file.zip(CString::new(path).ok()) {
                on_file(context, path.as_ptr());
            }
        })
    })
}
