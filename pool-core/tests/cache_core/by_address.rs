//! Registrars whose pins belong to an address, and so cannot be undone late.

use std::ptr::NonNull;

use pinpool_core::cache::Policy;
use pinpool_core::registrar::RegistrarList;
use pinpool_core::{MemoryKind, Segment};

use super::*;

fn by_address(overlap: bool) -> MockRegistrar {
    MockRegistrar::new("lock").with_limits(|l| (l.by_address, l.overlap) = (true, overlap))
}

#[test]
fn guards_share_a_pin_and_the_last_one_undoes_it() {
    for lock in [by_address(true), by_address(false)] {
        let cache = builder(lock.clone()).build().unwrap();
        let (first, second) = (hold(&cache, 0, 4), hold(&cache, 1, 1));
        let third = cache.lookup(pages(2, 1), LOCAL).unwrap();
        assert!(cache.lookup(pages(3, 2), LOCAL).is_none());
        cache.trim().unwrap();
        drop((first, second));
        assert_eq!((lock.keys(), cache.stats().hits), (vec![*third.keys()], 2));
        drop(third);
        assert!(lock.live() == 0 && cache.lookup(pages(2, 1), LOCAL).is_none());
    }
}

#[test]
fn a_pin_that_is_persistent_stays() {
    let lock = by_address(false);
    let cache = builder(lock.clone()).build().unwrap();
    let guard = hold(&cache, 0, 4);
    cache.persist(pages(0, 4), LOCAL).unwrap();
    drop(guard);
    assert_eq!([touch(&cache, 1, 1)], lock.keys()[..]);
    cache.unpersist(without_provenance(BASE - PAGE), PAGE).unwrap();
    assert_eq!(lock.live(), 1);
    cache.unpersist(at(0), 1).unwrap();
    assert_eq!(lock.live(), 0);

    let cache = builder(lock.clone()).policy(Policy::Persistent).build().unwrap();
    assert_eq!(touch(&cache, 0, 4), touch(&cache, 0, 4));
}

#[test]
fn a_list_that_gains_such_a_member_stops_keeping_new_ranges() {
    let (list, nic, lock) = (RegistrarList::new(), MockRegistrar::new("nic"), by_address(true));
    list.push("nic", nic.clone()).unwrap();
    let cache = builder(list.clone()).build().unwrap();
    drop(hold(&cache, 0, 1));
    list.push("lock", lock.clone()).unwrap();
    drop(hold(&cache, 5, 1));
    assert_eq!((nic.live(), lock.live(), lock.registers().calls()), (1, 0, 1));
}

#[test]
fn a_device_allocation_is_kept_only_if_it_has_an_id() {
    for id in [Some(7), None] {
        let find = move |_| {
            let segment = Segment::new(NonNull::new(at(0).cast_mut()).unwrap(), 8 * PAGE);
            let segment = segment.with_kind(MemoryKind::Device);
            Ok(Some(id.map_or(segment, |id| segment.with_allocation_id(id))))
        };
        let lock = by_address(true);
        let cache = unsafe { builder(lock.clone()).device_memory(find) }.build().unwrap();
        touch(&cache, 0, 1);
        assert_eq!(lock.live(), usize::from(id.is_some()));
    }
}
