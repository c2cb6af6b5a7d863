//! Each mistake gets a clear error, and loses nothing.

use pinpool_core::ErrorKind::{InvalidArgument, NotAllocated, TooLarge, UnknownPointer};

use super::*;

#[test]
fn a_reserve_that_makes_no_sense_maps_nothing() {
    let source = MockSource::new();
    let pool = Pool::builder(source.clone()).limit(1 << 20).build().unwrap();
    refused(pool.packets(64, 8).headroom(65).build(), InvalidArgument, "headroom is larger");
    refused(pool.packets(64, 8).headroom(usize::MAX).build(), InvalidArgument, "headroom");
    refused(pool.packets(64, 0).build(), InvalidArgument, "at least one packet");
    refused(pool.packets(0, 8).build(), InvalidArgument, "");
    refused(pool.packets(64, 8).align(48).build(), InvalidArgument, "power of two");
    refused(pool.packets(2048, 513).build(), TooLarge, "limit");
    refused(pool.packets(usize::MAX, 1).build(), TooLarge, "");
    refused(pool.packets(64, usize::MAX).build(), TooLarge, "");
    assert_eq!(source.acquires().calls(), 0);
    assert_eq!(pool.packets(2048, 512).headroom(2048).build().unwrap().available(), 512);
}

#[test]
fn another_reserves_packet_or_burst_is_refused_and_kept() {
    let pool = pool();
    let [ours, theirs] = [(); 2].map(|()| pool.packets(64, 8).build().unwrap());
    let (mut cache, mut burst) = (ours.cache().unwrap(), theirs.burst::<8>());
    for mut packet in all(&theirs) {
        packet.extend_from_slice(b"kept").unwrap();
        let back = ours.burst::<8>().push(packet).unwrap_err();
        refused::<()>(Err(back.error), UnknownPointer, "another reserve");
        burst.push(back.value).unwrap();
    }
    refused(cache.give(&mut burst), UnknownPointer, "another reserve");
    refused(cache.take(&mut burst, 1), UnknownPointer, "another reserve");
    assert!(burst.len() == 8 && burst.iter().all(|packet| &packet[..] == b"kept"));

    burst.retain_mut(|packet| {
        *packet = one(&ours);
        true
    });
    assert_eq!((burst.len(), ours.available(), theirs.available()), (0, 8, 8));
}

#[test]
fn a_burst_is_bounded_by_its_reserve_and_by_its_size() {
    let packets = reserve(8);
    let (mut cache, mut burst) = (packets.cache().unwrap(), packets.burst::<4>());
    for count in [9, usize::MAX] {
        refused(cache.take(&mut burst, count), TooLarge, "larger than its reserve");
    }
    assert_eq!([0, 3, 8, 1].map(|count| cache.take(&mut burst, count).unwrap()), [0, 3, 1, 0]);
    let back = burst.push(one(&packets)).unwrap_err();
    refused::<()>(Err(back.error), TooLarge, "the burst is full");
    assert_eq!(packets.available(), 3);

    let mut none = packets.burst::<0>();
    assert_eq!(cache.take(&mut none, 1).unwrap(), 0);
    cache.give(&mut none).unwrap();
}

#[test]
fn an_id_comes_back_whole_and_only_once() {
    let packets = reserve(1);
    let mut packet = one(&packets);
    packet.prepend(b"head").unwrap();
    let (address, mut spent) = (packet.as_ptr(), Vec::new());
    for _ in 0..10 {
        let id = packet.into_id();
        assert_eq!(packets.available(), 0);
        // A late duplicate of an earlier completion must not take this trip's packet.
        spent
            .iter()
            .for_each(|&id| refused(packets.from_id(id), NotAllocated, "come back already"));
        packet = packets.from_id(id).unwrap();
        assert_eq!((packet.as_ptr(), packet.headroom(), &packet[..]), (address, 12, &b"head"[..]));
        refused(packets.from_id(id), NotAllocated, "come back already");
        spent.push(id);
    }
}

#[test]
fn a_forged_or_foreign_id_gives_no_packet() {
    let (ours, theirs) = (reserve(4), reserve(4));
    let (_held, id, foreign) = (one(&ours), one(&ours).into_id(), one(&theirs).into_id());
    let near = (0..64).map(|bit| id ^ 1 << bit).chain((1..16).map(|it| id ^ it << 32));
    // With the low bits of each state, for a packet that is held and for those that are free.
    let others = (1..4).flat_map(|index| (0..4).map(move |state| id ^ index ^ state << 32));
    for forged in near.chain(others).chain([0, 1, u64::MAX, foreign]) {
        refused(ours.from_id(forged), NotAllocated, "no packet of this reserve");
    }
    drop((ours.from_id(id).unwrap(), theirs.from_id(foreign).unwrap()));
    assert_eq!((ours.available(), theirs.available()), (3, 4));
}
