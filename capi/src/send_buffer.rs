//! The send buffer, which holds copies of outgoing messages as MPI_Bsend does.
#![allow(unsafe_code)]

use std::ffi::{c_char, c_void};
use std::ptr::null_mut;

use pinpool::bsend::{self, SendBuffer, Storage};
use pinpool::registrar::KeyList;
use pinpool::{Error, ErrorKind};

use crate::args::{self, growable, invalid, optional_output, stats};
use crate::error::{call, pinpool_error, pinpool_status};
use crate::handle::{create, get, kind, refuse_if_any};
use crate::lease::{Held, Lease, pinpool_lease};
use crate::options::{self, pinpool_access, pinpool_flags};
use crate::pool::pinpool_pool;
use crate::registrar::{Registrars, pinpool_registrar};

/// The bytes of an attached buffer that a message takes beyond its length: MPI_BSEND_OVERHEAD.
pub const PINPOOL_BSEND_OVERHEAD: usize = 96;
const _: () = assert!(PINPOOL_BSEND_OVERHEAD == bsend::OVERHEAD);

/// Holds outgoing messages in an attached buffer until their sends complete.
pub struct pinpool_send_buffer(pub(crate) SendBuffer<KeyList>);
kind!(pinpool_send_buffer, SendBuffer, |it| {
    refuse_if_any(it.0.stats().pending, "messages are still pending")
});

/// The options of a send buffer.
#[repr(C)]
pub struct pinpool_send_buffer_options {
    /// The sizeof this struct.
    pub struct_size: usize,
    /// "basic", "bucket", or NULL for the circular queue of the MPI standard's model.
    pub sub_allocator: *const c_char,
    /// Attached memory is registered with these.
    pub registrars: *const *mut pinpool_registrar,
    /// How many there are.
    pub registrar_count: usize,
    /// The rights to register with. Peers may read, but not write.
    pub access: pinpool_access,
    /// None yet.
    pub flags: pinpool_flags,
}

/// A send buffer's counts.
#[repr(C)]
pub struct pinpool_send_buffer_stats {
    /// The sizeof this struct, which the caller sets.
    pub struct_size: usize,
    /// The size of the attached buffer, or 0 if there is none or it is a pool.
    pub attached_bytes: usize,
    /// The bytes that pending messages take.
    pub used_bytes: usize,
    /// The most that they have taken.
    pub peak_bytes: usize,
    /// The messages ever given space.
    pub messages: u64,
    /// The sends that failed for lack of room.
    pub refused: u64,
    /// The messages not yet released.
    pub pending: u64,
}
growable!(pinpool_send_buffer_options, pinpool_send_buffer_stats);

/// Completes sends and releases their leases. It runs outside any lock. Where it is NULL, the call
/// does not wait.
pub type pinpool_progress_fn = Option<unsafe extern "C" fn(context: *mut c_void)>;

/// Creates a send buffer with nothing attached.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinpool_send_buffer_create(
    options: *const pinpool_send_buffer_options,
    buffer: *mut *mut pinpool_send_buffer,
    error: *mut pinpool_error,
) -> pinpool_status {
    create(buffer, error, || {
        let given = args::read(options)?;
        options::flags(given.flags, [])?;
        let list = Registrars::new(given.registrars, given.registrar_count, false)?.list;
        let builder = SendBuffer::builder().register(list).access(options::access(given.access)?);
        let name = args::optional_text(given.sub_allocator, "sub_allocator")?;
        Ok(pinpool_send_buffer(builder.sub_allocator(name.unwrap_or("queue")).build()?))
    })
}

/// Attaches and registers the caller's memory, which may have any alignment.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinpool_send_buffer_attach(
    buffer: *mut pinpool_send_buffer,
    data: *mut c_void,
    size: usize,
    error: *mut pinpool_error,
) -> pinpool_status {
    call(error, || get(buffer)?.0.attach(Storage::from_raw(args::address(data, "data")?, size)))
}

/// Takes each message's space, and its keys, from a pool of host memory, as MPI_BUFFER_AUTOMATIC does.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinpool_send_buffer_attach_pool(
    buffer: *mut pinpool_send_buffer,
    pool: *mut pinpool_pool,
    error: *mut pinpool_error,
) -> pinpool_status {
    call(error, || match get(pool)? {
        pool if pool.is_device => Err(invalid("a send buffer cannot be in device memory")),
        pool => get(buffer)?.0.attach_automatic(pool.pool.clone()),
    })
}

/// Holds room for a message of `size` bytes at `lease->data`, and copies `data` there unless it is
/// NULL. Release the lease when the send completes. Where there is no room it calls `progress` for
/// as long as that releases messages, and then is PINPOOL_EXHAUSTED.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinpool_send_buffer_pack(
    buffer: *mut pinpool_send_buffer,
    data: *const c_void,
    size: usize,
    progress: pinpool_progress_fn,
    context: *mut c_void,
    lease: *mut pinpool_lease,
    error: *mut pinpool_error,
) -> pinpool_status {
    call(error, || {
        Lease::prepare(lease)?;
        let buffer = &get(buffer)?.0;
        let mut message =
            buffer.reserve(size, || progress.map_or((), |progress| progress(context)))?;
        let ptr = message.as_mut_ptr();
        if !data.is_null() {
            ptr.copy_from_nonoverlapping(data.cast(), size);
        }
        Lease::prepare(lease)?.hold(ptr, size, Held::Message(message, buffer.generation()));
        Ok(())
    })
}

/// Starts a flush of the messages that are pending now, as MPI_Buffer_iflush does. Release the lease
/// when done with it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinpool_send_buffer_start_flush(
    buffer: *mut pinpool_send_buffer,
    flush: *mut pinpool_lease,
    error: *mut pinpool_error,
) -> pinpool_status {
    call(error, || {
        Lease::prepare(flush)?.hold(null_mut(), 0, Held::Flush(get(buffer)?.0.start_flush()?));
        Ok(())
    })
}

/// PINPOOL_OK once the messages of a flush are all released, and PINPOOL_WOULD_BLOCK until then.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinpool_send_buffer_test_flush(
    flush: *const pinpool_lease,
    error: *mut pinpool_error,
) -> pinpool_status {
    call(error, || match Lease::held(flush)? {
        Held::Flush(flush) if flush.is_complete() => Ok(()),
        Held::Flush(_) => Err(Error::new(ErrorKind::WouldBlock, "messages are pending")),
        _ => Err(invalid("the lease is not a flush")),
    })
}

/// Refuses new messages, calls `progress` until the pending ones are released, and deregisters. It
/// sets `*data` and `*size`, where those are not NULL, to what was attached. With no `progress` it is
/// PINPOOL_WOULD_BLOCK while messages are pending.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinpool_send_buffer_detach(
    buffer: *mut pinpool_send_buffer,
    progress: pinpool_progress_fn,
    context: *mut c_void,
    data: *mut *mut c_void,
    size: *mut usize,
    error: *mut pinpool_error,
) -> pinpool_status {
    call(error, || {
        optional_output(data, null_mut());
        optional_output(size, 0);
        let buffer = &get(buffer)?.0;
        let storage = progress
            .map_or_else(|| buffer.try_detach(), |progress| buffer.detach(|| progress(context)))?;
        optional_output(data, storage.as_ptr().cast());
        optional_output(size, storage.len());
        Ok(())
    })
}

/// Fills `*stats`, under the buffer's lock.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinpool_send_buffer_get_stats(
    buffer: *mut pinpool_send_buffer,
    stats: *mut pinpool_send_buffer_stats,
    error: *mut pinpool_error,
) -> pinpool_status {
    call(error, || {
        let from = get(buffer)?.0.stats();
        args::write(
            stats,
            stats!(pinpool_send_buffer_stats, from, [
            attached_bytes, used_bytes, peak_bytes, messages, refused
        ], pending: from.pending as u64),
        )
    })
}
