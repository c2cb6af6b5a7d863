//! The pool, through its public API.
#![cfg(not(loom))]
#![allow(clippy::undocumented_unsafe_blocks)]

mod bad_input;
mod buffers;
mod events;
mod faults;
mod fences;
mod growth;
mod large;
mod neighbours;
mod parts;
mod prefill;
mod reentry;
mod reserves;
mod shortage;
mod sub_allocators;
mod threads;
mod unwinding;
mod waiting;

use pinpool_core::testing::{MockKey, MockRegistrar, MockSource};
use pinpool_core::{Error, ErrorKind, Host, Memory, Pool, PoolBuilder};
use pinpool_models::pool as model;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

/// A source and a registrar to watch while a pool uses them.
struct Rig<M = Host> {
    source: MockSource<M>,
    nic: MockRegistrar,
}

impl Rig {
    fn new() -> Self {
        Self::over(MockSource::new())
    }
}

impl<M: Memory> Rig<M>
where
    MockSource<M>: pinpool_core::Source<Memory = M>,
{
    fn over(source: MockSource<M>) -> Self {
        Self { source, nic: MockRegistrar::new("nic") }
    }

    fn builder(&self) -> PoolBuilder<MockSource<M>, MockRegistrar> {
        Pool::builder(self.source.clone()).register(self.nic.clone())
    }

    fn pool(&self) -> Pool<MockKey, M> {
        self.builder().build().unwrap()
    }

    /// Live mappings and live registrations.
    fn live(&self) -> (usize, usize) {
        (self.source.live(), self.nic.live())
    }
}

#[track_caller]
fn kind<T>(result: Result<T, Error>) -> ErrorKind {
    result.map(drop).expect_err("it should fail").kind()
}

#[test]
fn the_pool_agrees_with_its_model() {
    for seed in 0..96 {
        let mut bytes = vec![0; 2400];
        fastrand::Rng::with_seed(seed).fill(&mut bytes);
        model::run(&bytes);
    }
}
