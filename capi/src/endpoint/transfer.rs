//! Sending, receiving and waiting.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::ffi::{c_int, c_void};
use std::os::fd::AsRawFd;
use std::ptr::null_mut;

use pinpool::shm::PeerId;
use pinpool::{Error, ErrorKind};

use super::setup::pinpool_peer;
use super::state::pinpool_endpoint;
use crate::args::{self, invalid, output};
use crate::cache::pinpool_range;
use crate::error::{PINPOOL_OK, call, pinpool_error, pinpool_status, would_block};
use crate::handle::get;
use crate::lease::{Held, Lease, pinpool_lease};
use crate::pool::pinpool_pool;
use crate::region::{duration, pinpool_timeout};
use crate::send_buffer::pinpool_send_buffer;

/// The message is a block that was handed over. It may be written, and kept.
pub const PINPOOL_MESSAGE_LOAN: u16 = 1;
/// With PINPOOL_PEER_GONE: the peer did not die, but closed its endpoint.
pub const PINPOOL_MESSAGE_LEFT: u16 = 2;

/// A message that has arrived.
#[repr(C)]
pub struct pinpool_message {
    /// Its bytes, as a rule still in the sender's memory. A faulty peer can change them, so copy
    /// before checking.
    pub data: *mut c_void,
    /// How many there are.
    pub size: usize,
    /// Who sent it.
    pub peer: pinpool_peer,
    /// Its tag, which is below 256.
    pub tag: u16,
    /// The PINPOOL_MESSAGE_* bits.
    pub flags: u16,
}

#[inline]
pub(super) fn target(peer: pinpool_peer, tag: u32) -> Result<(PeerId, u8), Error> {
    Ok((PeerId::from_bits(peer), tag.try_into().map_err(|_| invalid("a tag is above 255"))?))
}

#[inline(always)]
unsafe fn bytes<'a>(part: &pinpool_range) -> Result<&'a [u8], Error> {
    args::array(part.data.cast(), part.size, "a part's data")
}

#[inline]
unsafe fn with_parts(
    parts: *const pinpool_range,
    count: usize,
    send: impl FnOnce(&[&[u8]]) -> Result<(), Error>,
) -> Result<(), Error> {
    match args::array(parts, count, "parts")? {
        [only] => send(&[bytes(only)?]),
        [header, body] => send(&[bytes(header)?, bytes(body)?]),
        parts => send(&parts.iter().map(|part| bytes(part)).collect::<Result<Vec<_>, _>>()?),
    }
}

/// Sends a copy of `parts`, end to end, and never blocks. What the ring cannot take is queued, and
/// a full queue is PINPOOL_WOULD_BLOCK. Messages to one peer arrive once, whole and in order.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinpool_endpoint_send(
    endpoint: *mut pinpool_endpoint,
    peer: pinpool_peer,
    tag: u32,
    parts: *const pinpool_range,
    count: usize,
    error: *mut pinpool_error,
) -> pinpool_status {
    call(error, || {
        let ((peer, tag), endpoint) = (target(peer, tag)?, &mut get(endpoint)?.enter()?.endpoint);
        with_parts(parts, count, |parts| match parts {
            [only] => endpoint.send(peer, tag, only),
            _ => endpoint.send_vectored(peer, tag, parts),
        })
    })
}

/// pinpool_endpoint_send, but it is PINPOOL_WOULD_BLOCK rather than join the queue. Only the rest of
/// a message whose first pieces have gone is queued, which never happens up to the inline limit.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinpool_endpoint_try_send(
    endpoint: *mut pinpool_endpoint,
    peer: pinpool_peer,
    tag: u32,
    parts: *const pinpool_range,
    count: usize,
    error: *mut pinpool_error,
) -> pinpool_status {
    if count != 2 || parts.is_null() {
        return try_send_any(endpoint, peer, tag, parts, count, error);
    }
    // A runtime sends a header and a body, so that case is compiled apart from the rest.
    call(error, || {
        let ((peer, tag), endpoint) = (target(peer, tag)?, &mut get(endpoint)?.enter()?.endpoint);
        endpoint.try_send_vectored(peer, tag, &[bytes(&*parts)?, bytes(&*parts.add(1))?])
    })
}

#[inline(never)]
unsafe fn try_send_any(
    endpoint: *mut pinpool_endpoint,
    peer: pinpool_peer,
    tag: u32,
    parts: *const pinpool_range,
    count: usize,
    error: *mut pinpool_error,
) -> pinpool_status {
    call(error, || {
        let ((peer, tag), endpoint) = (target(peer, tag)?, &mut get(endpoint)?.enter()?.endpoint);
        with_parts(parts, count, |parts| match parts {
            [only] => endpoint.try_send(peer, tag, only),
            _ => endpoint.try_send_vectored(peer, tag, parts),
        })
    })
}

/// Sets `*count` to the number of sends that wait in the queue for `peer`, in constant time.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinpool_endpoint_pending(
    endpoint: *mut pinpool_endpoint,
    peer: pinpool_peer,
    count: *mut usize,
    error: *mut pinpool_error,
) -> pinpool_status {
    call(error, || {
        let count = output(count, 0, "count")?;
        *count = get(endpoint)?.enter()?.endpoint.pending(PeerId::from_bits(peer));
        Ok(())
    })
}

/// Sends with `buffer` in place of the queue, as MPI_Bsend does.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinpool_endpoint_send_buffered(
    endpoint: *mut pinpool_endpoint,
    buffer: *mut pinpool_send_buffer,
    peer: pinpool_peer,
    tag: u32,
    parts: *const pinpool_range,
    count: usize,
    error: *mut pinpool_error,
) -> pinpool_status {
    call(error, || {
        let ((peer, tag), buffer, mut state) =
            (target(peer, tag)?, &get(buffer)?.0, get(endpoint)?.enter()?);
        with_parts(parts, count, |parts| state.advance().send_buffered(buffer, peer, tag, parts))
    })
}

/// Sends straight from `data`, and blocks until it is all in shared memory. This is the fastest way
/// to copy a long message. After an error the peer gets none of it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinpool_endpoint_send_blocking(
    endpoint: *mut pinpool_endpoint,
    peer: pinpool_peer,
    tag: u32,
    data: *const c_void,
    size: usize,
    timeout: pinpool_timeout,
    error: *mut pinpool_error,
) -> pinpool_status {
    call(error, || {
        let ((peer, tag), bytes) = (target(peer, tag)?, args::array(data.cast(), size, "data")?);
        get(endpoint)?.enter()?.advance().send_blocking(peer, tag, bytes, duration(timeout))
    })
}

/// Lends the first `size` bytes of a block to a peer, with no copy. `pool` is on the endpoint's
/// region. On success the block is no longer the caller's: it is freed when the peer is done or dead.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinpool_endpoint_hand_over(
    endpoint: *mut pinpool_endpoint,
    peer: pinpool_peer,
    tag: u32,
    pool: *mut pinpool_pool,
    block: *mut c_void,
    size: usize,
    error: *mut pinpool_error,
) -> pinpool_status {
    call(error, || {
        let ((peer, tag), mut state) = (target(peer, tag)?, get(endpoint)?.enter()?);
        let mut buffer = get(pool)?.pool.from_raw(args::address(block, "block")?)?;
        if size > buffer.capacity() {
            let error = invalid("the size passes the block's end")
                .with_request(size)
                .with_limit("the block", buffer.capacity());
            let _ = buffer.into_raw();
            return Err(error);
        }
        buffer.set_len(size);
        state.endpoint.hand_over(peer, tag, buffer).map_err(|refused| {
            let _ = refused.value.into_raw();
            refused.error
        })
    })
}

/// Drains the queues and takes the next message, or is PINPOOL_WOULD_BLOCK. Its bytes stay valid
/// across pinpool_endpoint_send, _try_send, _fragment, _send_fragment, _hand_over and _pending, and
/// no other call on the endpoint.
///
/// After the last message of a peer that died or left, it is PINPOOL_PEER_GONE once, and for one that
/// broke the protocol PINPOOL_CORRUPT. `message->peer` then says which peer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinpool_endpoint_recv(
    endpoint: *mut pinpool_endpoint,
    message: *mut pinpool_message,
    error: *mut pinpool_error,
) -> pinpool_status {
    let mut is_empty = false;
    let status = call(error, || {
        let none = pinpool_message { data: null_mut(), size: 0, peer: 0, tag: 0, flags: 0 };
        let (out, state) = (output(message, none, "message")?, &mut *get(endpoint)?.enter()?);
        if state.loan.is_some() {
            std::hint::cold_path();
            state.loan = None;
        }
        if !state.has_departure()
            && let Some(message) = state.endpoint.recv()
        {
            (out.data, out.size) = (message.as_ptr().cast_mut().cast(), message.len());
            (out.peer, out.tag) = (message.sender().to_bits(), message.tag().into());
            match message.into_loan() {
                Ok(loan) => (state.loan, out.flags) = (Some(loan), PINPOOL_MESSAGE_LOAN),
                // Only a loan has anything to drop, and the call would cost each message a sixth.
                Err(message) => std::mem::forget(message),
            }
            return Ok(());
        }
        is_empty = !state.has_departure();
        let departure = if is_empty { None } else { state.departures.change(VecDeque::pop_front) };
        let Some((peer, error)) = departure else { return Ok(()) };
        (out.peer, out.flags) =
            (peer.to_bits(), if error.is_none() { PINPOOL_MESSAGE_LEFT } else { 0 });
        Err(error.unwrap_or(Error::new(ErrorKind::PeerGone, "the peer closed its endpoint")))
    });
    if status == PINPOOL_OK && is_empty {
        would_block(error, c"no message has arrived")
    } else {
        status
    }
}

/// Keeps the message just received, which was handed over, until the lease is released. It stays
/// valid even if its owner dies.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinpool_endpoint_keep(
    endpoint: *mut pinpool_endpoint,
    lease: *mut pinpool_lease,
    error: *mut pinpool_error,
) -> pinpool_status {
    call(error, || {
        let (lease, loan) = (Lease::prepare(lease)?, get(endpoint)?.enter()?.loan.take());
        let mut loan = loan
            .ok_or_else(|| Error::new(ErrorKind::WrongState, "the last message is not a loan"))?;
        lease.hold(loan.as_mut_ptr(), loan.len(), Held::Loan { _loan: loan });
        Ok(())
    })
}

/// Drains the queues and takes back loans, and leaves messages where they are. It never blocks.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinpool_endpoint_progress(
    endpoint: *mut pinpool_endpoint,
    error: *mut pinpool_error,
) -> pinpool_status {
    call(error, || get(endpoint)?.enter().map(|mut it| _ = it.advance().progress()))
}

/// Blocks until there may be something for pinpool_endpoint_recv to do, or is PINPOOL_TIMED_OUT.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinpool_endpoint_wait(
    endpoint: *mut pinpool_endpoint,
    timeout: pinpool_timeout,
    error: *mut pinpool_error,
) -> pinpool_status {
    call(error, || {
        let mut state = get(endpoint)?.enter()?;
        let has_work = state.has_departure() || state.advance().wait(duration(timeout))?;
        has_work
            .then_some(())
            .ok_or_else(|| Error::new(ErrorKind::TimedOut, "nothing happened in time"))
    })
}

/// Readies a descriptor for poll or epoll, which becomes readable when a wait would end. It sets
/// `*fd` to -1 if there is work already. The descriptor is the endpoint's, and always the same. The
/// first call starts a thread.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinpool_endpoint_arm(
    endpoint: *mut pinpool_endpoint,
    fd: *mut c_int,
    error: *mut pinpool_error,
) -> pinpool_status {
    call(error, || {
        let (out, mut state) = (output(fd, -1, "fd")?, get(endpoint)?.enter()?);
        let fd = state.advance().descriptor()?.as_raw_fd();
        if !state.has_departure() && state.endpoint.arm()? {
            *out = fd;
        }
        Ok(())
    })
}

/// Makes progress until no send is queued. Destroying an endpoint drops those that still are.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinpool_endpoint_flush(
    endpoint: *mut pinpool_endpoint,
    timeout: pinpool_timeout,
    error: *mut pinpool_error,
) -> pinpool_status {
    call(error, || get(endpoint)?.enter()?.advance().flush(duration(timeout)))
}
