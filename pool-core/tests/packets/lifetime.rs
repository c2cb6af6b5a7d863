//! Whatever fails, and whichever part goes last, everything is given back.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use pinpool_core::testing::MockTables;

use super::*;

/// Runs `test` on a new pool, and checks that nothing is left of it.
fn leaves_nothing(tables: &'static MockTables, test: impl FnOnce(Pool<MockKey>, &MockRegistrar)) {
    let (source, nic) = (MockSource::new(), MockRegistrar::new("nic"));
    let builder = Pool::builder(source.clone()).register(nic.clone());
    test(builder.side_tables(tables.side_tables()).build().unwrap(), &nic);
    assert_eq!((source.live(), nic.live(), tables.live()), (0, 0, 0));
}

#[test]
fn the_parts_can_be_dropped_in_any_order() {
    static TABLES: MockTables = MockTables::new();
    for mut order in 0..120 {
        leaves_nothing(&TABLES, |pool, nic| {
            let packets = pool.packets(64, 32).build().unwrap();
            let (mut cache, mut burst) = (packets.cache().unwrap(), packets.burst::<4>());
            cache.take(&mut burst, 4).unwrap();
            let packet = burst.pop().unwrap();
            let mut parts: Vec<Box<dyn Any>> = vec![
                Box::new(pool),
                Box::new(packets),
                Box::new(cache),
                Box::new(burst),
                Box::new(packet),
            ];
            for left in (1..=5).rev() {
                assert_eq!(nic.live(), 1);
                for packet in parts.iter_mut().filter_map(|it| it.downcast_mut::<Packet<MockKey>>())
                {
                    packet.extend_from_slice(b"live").unwrap();
                    assert!(nic.is_live(packet.keys()));
                }
                parts.remove(order % left);
                order /= left;
            }
        });
    }
}

#[test]
fn a_hook_that_fails_or_panics_leaks_nothing() {
    static TABLES: MockTables = MockTables::new();
    for (nth, how) in [1, 2, 50].into_iter().flat_map(|nth| (0..3).map(move |how| (nth, how))) {
        leaves_nothing(&TABLES, |pool, _| {
            let mut calls = 0;
            let build = || {
                pool.packets(64, 50).build_with(|block| {
                    calls += 1;
                    match how {
                        _ if calls < nth => Ok(()),
                        0 => Err(Error::new(ErrorKind::Backend, "the ring is down")),
                        1 => pool.alloc(block.capacity()).map(|other| *block = other),
                        _ => resume_unwind(Box::new(())),
                    }
                })
            };
            match (how, catch_unwind(AssertUnwindSafe(build))) {
                (0, Ok(result)) => refused(result, ErrorKind::Backend, "the ring is down"),
                (1, Ok(result)) => refused(result, ErrorKind::InvalidArgument, "size"),
                (_, result) => assert!(how == 2 && result.is_err()),
            }
            assert_eq!((calls, pool.stats().live_blocks), (nth, 0));
        });
    }
}

#[test]
fn a_panic_or_an_early_end_in_a_pass_over_a_burst_loses_no_packet() {
    let packets = reserve(8);
    let (mut cache, mut burst) = (packets.cache().unwrap(), packets.burst::<8>());
    cache.take(&mut burst, 8).unwrap();
    let addresses: Vec<_> = burst.iter().map(Packet::as_ptr).collect();
    let edit = |it: &mut Packet<_>| it.as_ptr() != addresses[3] || resume_unwind(Box::new(()));
    assert!(catch_unwind(AssertUnwindSafe(|| burst.retain_mut(edit))).is_err());
    assert_eq!((burst.len(), packets.available()), (3, 5));
    assert!(burst.drain().take(2).map(|it| it.as_ptr()).eq(addresses[..2].iter().copied()));
    assert_eq!((burst.len(), packets.available()), (0, 8));
}

#[test]
fn records_grow_with_the_count_and_bursts_allocate_nothing() {
    static TABLES: MockTables = MockTables::new();
    let [small, large] = [2_000, 20_000].map(|count| {
        let mut bytes = 0;
        leaves_nothing(&TABLES, |pool, _| {
            let packets = pool.packets(64, count).build().unwrap();
            let mut caches: Vec<_> = (0..count / 100).map(|_| packets.cache().unwrap()).collect();
            let (mut burst, calls) = (packets.burst::<32>(), TABLES.allocations().calls());
            for cache in &mut caches {
                assert_eq!(cache.take(&mut burst, 32).unwrap(), 32);
                cache.give(&mut burst).unwrap();
            }
            assert_eq!(TABLES.allocations().calls(), calls);
            bytes = TABLES.live_bytes();
        });
        bytes
    });
    assert!(large <= 10 * small && large < 200 * 20_000, "{small} and {large} bytes");
}
