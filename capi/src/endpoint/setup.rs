//! Creating an endpoint, and its peers and counts.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::sync::Arc;

use pinpool::shm::{Endpoint, PeerId};
use pinpool::{Error, ErrorKind};

use super::state::{Departures, State, pinpool_endpoint};
use crate::args::{self, growable, output, stats};
use crate::error::{call, pinpool_error, pinpool_status};
use crate::handle::{create, get};
use crate::options;
use crate::region::pinpool_region;

/// Names an endpoint in its region, and no later one in the same seat. It is never 0.
pub type pinpool_peer = u32;

/// The options of an endpoint. Peers need not agree on any, and 0 stands for the default.
#[repr(C)]
pub struct pinpool_endpoint_options {
    /// The sizeof this struct.
    pub struct_size: usize,
    /// The size of the ring to each peer.
    pub ring_size: usize,
    /// The longest message to put in the ring itself.
    pub inline_limit: usize,
    /// The size of an eager fragment.
    pub eager_limit: usize,
    /// The size of a large fragment.
    pub max_fragment: usize,
    /// The most fragments of each size.
    pub max_fragments: usize,
    /// The longest message that peers may send here.
    pub max_message: usize,
    /// The most sends that can be pending for one peer.
    pub max_pending: usize,
    /// The most bytes to copy into one peer's pending queue.
    pub max_pending_bytes: usize,
    /// The most bytes of incoming messages to copy into private memory while a flush waits.
    pub max_set_aside: usize,
    /// If not 0, a wait or a flush is PINPOOL_INTERRUPTED when a signal's handler runs while it sleeps.
    pub interruptible: usize,
}

/// An endpoint's limits, and what it holds now.
#[repr(C)]
pub struct pinpool_endpoint_stats {
    /// The sizeof this struct, which the caller sets.
    pub struct_size: usize,
    /// The longest message that travels in the ring itself.
    pub inline_limit: usize,
    /// The longest that travels in one eager fragment.
    pub eager_limit: usize,
    /// The longest that travels in one fragment of any kind.
    pub max_fragment: usize,
    /// The longest that it takes, unless it is handed over.
    pub max_message: usize,
    /// The fragments that it has claimed.
    pub fragments: usize,
    /// The sends in its queues.
    pub pending: usize,
    /// Its blocks that peers have on loan.
    pub loans_out: usize,
    /// The private memory that holds the messages which a flush has set aside.
    pub set_aside_bytes: usize,
}
growable!(pinpool_endpoint_options, pinpool_endpoint_stats);

/// Creates the endpoint of the region's seat, which has one in its life.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinpool_endpoint_create(
    region: *mut pinpool_region,
    options: *const pinpool_endpoint_options,
    endpoint: *mut *mut pinpool_endpoint,
    error: *mut pinpool_error,
) -> pinpool_status {
    create(endpoint, error, || {
        let given = args::read(options)?;
        let mut endpoint = options::apply! {
            Endpoint::builder(&get(region)?.0), given, ring_size, inline_limit, eager_limit,
            max_fragment, max_fragments, max_message, max_pending, max_pending_bytes, max_set_aside
        }
        .interruptible(given.interruptible != 0)
        .build()?;
        let departures = Arc::<Departures>::default();
        let (died, left) = (departures.clone(), departures.clone());
        endpoint.on_error(move |peer, error| died.change(|it| it.push_back((peer, Some(error)))));
        endpoint.on_leave(move |peer| left.change(|it| it.push_back((peer, None))));
        Ok(pinpool_endpoint(Box::new(State { endpoint, loan: None, departures }.into())))
    })
}

/// The id by which peers send to this endpoint.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinpool_endpoint_id(
    endpoint: *mut pinpool_endpoint,
    id: *mut pinpool_peer,
    error: *mut pinpool_error,
) -> pinpool_status {
    call(error, || {
        let id = output(id, 0, "id")?;
        *id = get(endpoint)?.enter()?.endpoint.id().to_bits();
        Ok(())
    })
}

/// Sets `*count` to the number of other endpoints in the region, and stores up to `capacity` of them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinpool_endpoint_peers(
    endpoint: *mut pinpool_endpoint,
    peers: *mut pinpool_peer,
    capacity: usize,
    count: *mut usize,
    error: *mut pinpool_error,
) -> pinpool_status {
    call(error, || {
        let count = output(count, 0, "count")?;
        let found = get(endpoint)?.enter()?.endpoint.peers();
        for (index, peer) in found.iter().take(capacity).enumerate() {
            args::address(peers.cast(), "peers")?;
            peers.add(index).write(peer.to_bits());
        }
        *count = found.len();
        Ok(())
    })
}

/// Checks that a peer can be sent to, and watches for its departure. Sending to it does so too.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinpool_endpoint_add_peer(
    endpoint: *mut pinpool_endpoint,
    peer: pinpool_peer,
    error: *mut pinpool_error,
) -> pinpool_status {
    call(error, || {
        match get(endpoint)?.enter()?.advance().add_peers(&[PeerId::from_bits(peer)])[..] {
            [true] => Ok(()),
            _ => {
                Err(Error::new(ErrorKind::PeerGone, "the peer cannot be reached").with_detail(peer))
            }
        }
    })
}

/// Fails the sends pending for a peer, and all later ones until it is added again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinpool_endpoint_remove_peer(
    endpoint: *mut pinpool_endpoint,
    peer: pinpool_peer,
    error: *mut pinpool_error,
) -> pinpool_status {
    call(error, || {
        get(endpoint)?.enter().map(|mut it| it.advance().remove_peer(PeerId::from_bits(peer)))
    })
}

/// Moves to the seat of another region, with a new id, as after PINPOOL_RESTART.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinpool_endpoint_rejoin(
    endpoint: *mut pinpool_endpoint,
    region: *mut pinpool_region,
    error: *mut pinpool_error,
) -> pinpool_status {
    call(error, || {
        let mut state = get(endpoint)?.enter()?;
        state.advance().rejoin(&get(region)?.0)?;
        // The old region's ids could name live peers of the new one.
        state.departures.change(VecDeque::clear);
        Ok(())
    })
}

/// Fills `*stats`, in time proportional to the number of seats.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinpool_endpoint_get_stats(
    endpoint: *mut pinpool_endpoint,
    stats: *mut pinpool_endpoint_stats,
    error: *mut pinpool_error,
) -> pinpool_status {
    call(error, || {
        let endpoint = &get(endpoint)?.enter()?.endpoint;
        let (info, held) = (endpoint.info(), endpoint.stats());
        args::write(
            stats,
            stats!(pinpool_endpoint_stats, info,
            [inline_limit, eager_limit, max_fragment, max_message],
            fragments: held.fragments, pending: held.pending, loans_out: held.loans_out,
            set_aside_bytes: held.set_aside_bytes),
        )
    })
}
