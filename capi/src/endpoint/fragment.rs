//! Building a message in shared memory, so that sending it copies nothing.
#![allow(unsafe_code)]

use pinpool::shm::Fragment;

use super::setup::pinpool_peer;
use super::state::pinpool_endpoint;
use super::transfer::target;
use crate::args::invalid;
use crate::error::{call, pinpool_error, pinpool_status};
use crate::handle::get;
use crate::lease::{Held, Lease, pinpool_lease};

fn hold(lease: &mut Lease, mut fragment: Fragment) {
    lease.hold(fragment.as_mut_ptr(), fragment.len(), Held::Fragment(fragment));
}

/// Holds `size` bytes of shared memory at `lease->data`, up to the endpoint's max_fragment, in which
/// to build a message. Send it with pinpool_endpoint_send_fragment, or release the lease. It is
/// PINPOOL_WOULD_BLOCK while every fragment of that size is in flight.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinpool_endpoint_fragment(
    endpoint: *mut pinpool_endpoint,
    size: usize,
    lease: *mut pinpool_lease,
    error: *mut pinpool_error,
) -> pinpool_status {
    call(error, || {
        let lease = Lease::prepare(lease)?;
        hold(lease, get(endpoint)?.enter()?.endpoint.fragment(size)?);
        Ok(())
    })
}

/// Sends the first `size` bytes of one of this endpoint's fragments, or queues them, and empties the
/// lease. If the send is refused, the lease still holds those bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinpool_endpoint_send_fragment(
    endpoint: *mut pinpool_endpoint,
    peer: pinpool_peer,
    tag: u32,
    lease: *mut pinpool_lease,
    size: usize,
    error: *mut pinpool_error,
) -> pinpool_status {
    call(error, || {
        let ((peer, tag), mut state) = (target(peer, tag)?, get(endpoint)?.enter()?);
        let Held::Fragment(fragment) = Lease::held(lease)? else {
            return Err(invalid("the lease is not a fragment"));
        };
        if size > fragment.len() {
            return Err(invalid("the size passes the fragment's end")
                .with_request(size)
                .with_limit("the fragment", fragment.len()));
        }
        let Held::Fragment(mut fragment) = Lease::take(lease)? else { unreachable!() };
        let lease = Lease::prepare(lease)?;
        fragment.truncate(size);
        state.endpoint.send_fragment(peer, tag, fragment).map_err(|refused| {
            hold(lease, refused.value);
            refused.error
        })
    })
}
