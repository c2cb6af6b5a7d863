//! The registration cache on a mock registrar, which never touches the addresses that it is given.
#![cfg(not(loom))]
#![allow(clippy::undocumented_unsafe_blocks)]

mod budgets;
mod by_address;
mod callbacks;
mod chunks;
mod faults;
mod heap;
mod hits;
mod invalidation;
mod lifecycle;
mod monitor;
mod neighbours;
mod pieces;
mod threads;
mod windows;

use std::ptr::without_provenance;

use pinpool_core::cache::{Cache, CacheBuilder, Guard, Span};
use pinpool_core::testing::{MockKey, MockRegistrar};
use pinpool_core::{Access, Registrar};
use pinpool_models::cache as model;

const PAGE: usize = 4096;
const BASE: usize = 0x1000_0000;
const LOCAL: Access = Access::LOCAL_WRITE;

fn at(offset: usize) -> *const u8 {
    without_provenance(BASE + offset)
}

fn bytes<'a>(offset: usize, len: usize) -> Span<'a> {
    unsafe { Span::from_raw(at(offset), len) }
}

fn pages<'a>(first: usize, count: usize) -> Span<'a> {
    bytes(first * PAGE, count * PAGE)
}

fn builder<R: Registrar>(registrar: R) -> CacheBuilder<R> {
    unsafe { Cache::builder(registrar).explicit().remote_access() }
}

fn rig() -> (MockRegistrar, Cache<MockKey>) {
    let nic = MockRegistrar::new("nic");
    (nic.clone(), builder(nic).build().unwrap())
}

fn hold<K>(cache: &Cache<K>, first: usize, count: usize) -> Guard<'_, K> {
    cache.acquire(pages(first, count), LOCAL).unwrap()
}

/// Acquires and releases.
fn touch(cache: &Cache<MockKey>, first: usize, count: usize) -> MockKey {
    *hold(cache, first, count).keys()
}

/// The first page and the page count of each live registration, in address order.
fn registered(nic: &MockRegistrar) -> Vec<(usize, usize)> {
    let mut ranges: Vec<_> =
        nic.keys().iter().map(|key| ((key.addr - BASE) / PAGE, key.len / PAGE)).collect();
    ranges.sort();
    ranges
}

#[test]
fn random_scripts_agree_with_the_shadow_model() {
    let mut tally = model::Tally::default();
    for seed in 0..400 {
        let mut script = vec![0; 1500];
        fastrand::Rng::with_seed(seed).fill(&mut script);
        model::run(&script, &mut tally);
    }
    let model::Tally { foreseen_hits, merges, evictions, invalidations, splits, refusals } = tally;
    for count in [foreseen_hits, merges, evictions, invalidations, splits, refusals] {
        assert!(count > 500, "the scripts leave something out: {tally:?}");
    }
}
