//! A packet's bytes, its keys, and the hook that prepares its block.

use std::collections::BTreeSet;

use pinpool_core::ErrorKind::TooLarge;
use pinpool_core::registrar::RegistrarList;

use super::*;

#[test]
fn headers_go_on_and_come_off_in_place() {
    let packets = reserve(1);
    let mut packet = one(&packets);
    let body = packet.as_ptr();
    assert_eq!((packet.headroom(), packet.len(), packet.tailroom()), (16, 0, 48));
    packet.extend_from_slice(b"body").unwrap();
    packet.prepend(b"udp ").unwrap();
    packet.prepend(b"ip ").unwrap();
    refused(packet.prepend(&[0; 10]), TooLarge, "the headroom");
    refused(packet.extend_from_slice(&[0; 45]), TooLarge, "the tailroom");
    refused(packet.try_set_len(12), TooLarge, "initialised");
    assert_eq!(&packet[..], b"ip udp body");
    packet.advance(7);
    assert_eq!((packet.as_ptr(), &packet[..]), (body, &b"body"[..]));
    packet.advance(usize::MAX);
    assert_eq!((packet.headroom(), packet.len(), packet.tailroom()), (20, 0, 44));
    assert_eq!(size_of_val(&Some(packet)), size_of::<usize>());
}

#[test]
fn a_packet_is_taken_empty_however_it_was_given_back() {
    let packets = reserve(64);
    let (mut cache, mut burst) = (packets.cache().unwrap(), packets.burst::<32>());
    for round in 0..6 {
        assert_eq!(cache.take(&mut burst, 32).unwrap(), 32);
        assert!(burst.iter().all(|packet| packet.is_empty() && packet.headroom() == 16));
        burst.retain_mut(|packet| packet.prepend(b"used").is_ok());
        match round % 3 {
            0 => cache.give(&mut burst).unwrap(),
            1 => burst.clear(),
            _ => drop(burst.drain()),
        }
    }
}

#[test]
fn the_hook_sees_each_block_once_and_what_it_wrote_stays() {
    let mut seen = BTreeSet::new();
    let packets = pool().packets(100, 300).align(256).headroom(8).build_with(|block| {
        assert!(block.keys().covers(block.as_ptr(), 100) && seen.insert(block.as_ptr().addr()));
        block.resize(8, 0)?;
        block.extend_from_slice(&(block.as_ptr().addr() as u64).to_le_bytes())
    });
    let packets = packets.unwrap();
    assert!(seen.len() == 300 && seen.iter().all(|address| address % 256 == 0));
    for _ in 0..2 {
        let mut blocks = BTreeSet::new();
        for mut packet in all(&packets) {
            refused(packet.try_set_len(9), TooLarge, "initialised");
            packet.try_set_len(8).unwrap();
            let block = packet.as_ptr().addr() - 8;
            assert_eq!(&packet[..], (block as u64).to_le_bytes());
            blocks.insert(block);
        }
        assert_eq!(blocks, seen);
    }
}

#[test]
fn the_key_and_the_offset_give_the_device_address_in_every_segment() {
    let nic = MockRegistrar::new("nic").with_limits(|limits| limits.max_len = 64 << 10);
    let pool = Pool::builder(MockSource::new()).register(nic.clone()).build().unwrap();
    let packets = pool.packets(2176, 200).headroom(128).build().unwrap();
    let calls = nic.registers().calls();
    assert!(calls > 1);
    for mut packet in all(&packets) {
        packet.prepend(b"head").unwrap();
        assert!(nic.is_live(packet.keys()) && packet.keys().covers(packet.as_ptr(), 2052));
        assert_eq!(packet.keys().addr + packet.segment_offset(), packet.as_ptr().addr());
    }
    assert_eq!(nic.registers().calls(), calls);
}

#[test]
fn a_lazy_pool_registers_when_the_reserve_is_built() {
    let (nic, list) = (MockRegistrar::new("nic"), RegistrarList::lazy());
    list.push("nic", nic.clone()).unwrap();
    let pool = Pool::builder(MockSource::new()).register(list).build().unwrap();
    nic.registers().fail_from(1);
    assert!(pool.packets(64, 8).build().is_err());
    nic.registers().heal();
    let _packets = pool.packets(64, 8).build().unwrap();
    assert_eq!(nic.live(), 1);
}

#[test]
fn device_memory_has_packets_too() {
    let pool = Pool::builder(MockSource::device()).build().unwrap();
    let packets = pool.packets(4096, 4).headroom(64).build().unwrap();
    let mut burst = packets.burst::<4>();
    assert_eq!(packets.cache().unwrap().take(&mut burst, 4).unwrap(), 4);
    let mut packet = burst.pop().unwrap();
    unsafe { packet.set_len(1000) };
    packet.advance(14);
    assert_eq!((packet.headroom(), packet.len()), (78, 986));
}
