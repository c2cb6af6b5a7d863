//! Packet reserves, through their public API.
#![cfg(not(loom))]
#![allow(clippy::undocumented_unsafe_blocks)]

mod bad_input;
mod bytes;
mod lifetime;
mod threads;

use pinpool_core::packet::{Packet, PacketReserve};
use pinpool_core::testing::{MockKey, MockRegistrar, MockSource};
use pinpool_core::{Error, ErrorKind, Pool};
use pinpool_models::packets as model;

fn pool() -> Pool<MockKey> {
    Pool::builder(MockSource::new()).register(MockRegistrar::new("nic")).build().unwrap()
}

/// Of 64-byte blocks, with 16 bytes of headroom.
fn reserve(count: usize) -> PacketReserve<MockKey> {
    pool().packets(64, count).headroom(16).build().unwrap()
}

/// Every packet that a new cache can get.
fn all(packets: &PacketReserve<MockKey>) -> Vec<Packet<MockKey>> {
    let (mut cache, mut burst) = (packets.cache().unwrap(), packets.burst::<32>());
    let mut all = Vec::new();
    while cache.take(&mut burst, packets.total().min(32)).unwrap() > 0 {
        all.extend(burst.drain());
    }
    all
}

fn one(packets: &PacketReserve<MockKey>) -> Packet<MockKey> {
    let mut burst = packets.burst::<1>();
    packets.cache().unwrap().take(&mut burst, 1).unwrap();
    burst.pop().unwrap()
}

#[track_caller]
fn refused<T>(result: Result<T, Error>, kind: ErrorKind, text: &str) {
    let error = result.map(drop).expect_err("it should fail");
    assert!(
        error.kind() == kind && error.to_string().contains(text),
        "{:?}: {error}",
        error.kind()
    );
}

#[test]
fn reserves_agree_with_their_model() {
    let mut total = model::Tally::default();
    for seed in 0..100 {
        let mut script = vec![0; 900];
        fastrand::Rng::with_seed(seed).fill(&mut script);
        model::run(&script, &mut total);
    }
    // The runs reach every outcome that they check.
    let model::Tally { full, short, foreign, redeemed, stale } = total;
    assert!([full, short, foreign, redeemed, stale].iter().all(|&count| count > 50), "{total:?}");
}
