//! A packet has one owner, whoever races for it: a cache and a taker, or two holders of one id.

use std::vec::Vec;

use super::PacketReserve;
use crate::Device;
use crate::pool::loom_tests::{model, source, spawn};

fn packets() -> PacketReserve<(), Device> {
    let pool = crate::Pool::builder(source()).sub_allocator("basic").build().unwrap();
    pool.packets(64, 4).build().unwrap()
}

#[test]
fn a_cached_packet_goes_to_its_owner_or_to_a_taker_and_none_is_lost() {
    model(|| {
        let packets = packets();
        let (mut cache, mut burst) = (packets.cache().unwrap(), packets.burst::<4>());
        cache.take(&mut burst, 2).unwrap();
        cache.give(&mut burst).unwrap();
        let owner = spawn(move || {
            cache.take(&mut burst, 1).unwrap();
            (burst, cache)
        });
        let mut ours = packets.burst::<4>();
        packets.cache().unwrap().take(&mut ours, 4).unwrap();
        let (theirs, _cache) = owner.join().unwrap();
        let mut blocks: Vec<_> = ours.iter().chain(theirs.iter()).map(|it| it.as_ptr()).collect();
        blocks.sort_unstable();
        assert!(blocks.windows(2).all(|pair| pair[0] != pair[1]));
        assert_eq!((blocks.len(), packets.available()), (4, 0));
    });
}

#[test]
fn a_packet_given_while_its_cache_is_taken_back_is_not_stranded() {
    model(|| {
        let packets = packets();
        let (mut cache, mut burst) = (packets.cache().unwrap(), packets.burst::<4>());
        cache.take(&mut burst, 1).unwrap();
        let owner = spawn(move || {
            cache.give(&mut burst).unwrap();
            cache
        });
        let (mut taker, mut ours) = (packets.cache().unwrap(), packets.burst::<4>());
        assert!(taker.take(&mut ours, 4).unwrap() >= 3);
        let _cache = owner.join().unwrap();
        taker.take(&mut ours, 4).unwrap();
        assert_eq!((ours.len(), packets.available()), (4, 0));
    });
}

#[test]
fn an_id_comes_back_once() {
    model(|| {
        let packets = packets();
        let mut burst = packets.burst::<1>();
        packets.cache().unwrap().take(&mut burst, 1).unwrap();
        let (id, theirs) = (burst.pop().unwrap().into_id(), packets.clone());
        let other = spawn(move || theirs.from_id(id).ok());
        let ours = packets.from_id(id).ok();
        assert!(ours.is_some() != other.join().unwrap().is_some());
    });
}
