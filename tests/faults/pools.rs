//! Pools of each kind, and each way to combine registrars under one.

use std::rc::Rc;
use std::sync::Arc;

use pinpool::lifecycle::Event;
use pinpool::registrar::{KeyList, RegistrarList, Replaceable};
use pinpool::{Addressable, Error, Mode, Pool, PoolBuilder, Registrar};
use pinpool_core::testing::MockSource;
use pinpool_sweep::fault::{self, Damage, Reentry, attempt, callback, inside, step};
use pinpool_sweep::ledger;

use crate::backends::Wrapper::{Forwarding, Replacing};
use crate::backends::{FirstFit, Flag, Keys, Nic, Swept, TABLES, Transfer, memory, nic};
use crate::support::{Block, KIB, Shelf, checkpoint, discard, notify, sweeps};

const WHOLE_SEGMENT: usize = 60 * KIB;
const HUGE: usize = 200 * KIB;

fn builder<R: Registrar>(registrar: R) -> PoolBuilder<Swept<MockSource>, R> {
    Pool::builder(memory()).register(registrar).segment_size(64 * KIB).huge_size(128 * KIB)
}

/// A pool and its blocks, which callbacks reach too.
pub struct Rig<K, M: Mode> {
    pub pool: Pool<K, M>,
    /// A callback's handle, until the pool is to end.
    handle: Shelf<Pool<K, M>>,
    blocks: Shelf<Block<K, M>>,
}

impl<K: Keys, M: Mode> Rig<K, M> {
    pub fn new(build: impl FnMut() -> Result<Pool<K, M>, Error>) -> Option<Self> {
        let this = Self { pool: step(build)?, handle: Shelf::new(), blocks: Shelf::new() };
        this.handle.put([this.pool.clone()]);
        fault::on_call_back(this.call_back());
        Some(this)
    }

    pub fn call_back(&self) -> impl Fn(Reentry) + use<K, M> {
        let (handle, blocks) = (self.handle.clone(), self.blocks.clone());
        move |reentry| match (reentry, handle.first()) {
            (Reentry::Take, Some(pool)) => {
                for size in [64, 5000, WHOLE_SEGMENT, HUGE] {
                    let block = inside(pool.alloc(size).and_then(Block::new));
                    blocks.put(block.inspect(|it| drop(pool.lookup(it.buffer.as_ptr()))));
                }
                inside(pool.refresh_keys());
                pool.stats();
            }
            (Reentry::Take, None) => {}
            (Reentry::GiveBack, pool) => {
                blocks.clear();
                pool.inspect(|pool| _ = (pool.poll(), inside(pool.trim())));
            }
        }
    }

    #[track_caller]
    pub fn alloc(&self, size: usize) -> Option<Block<K, M>> {
        step(|| self.pool.alloc(size).and_then(Block::new))
    }

    #[track_caller]
    fn keep(&self, sizes: &[usize]) {
        sizes.iter().for_each(|&size| self.blocks.put(self.alloc(size)));
    }

    fn retire(&self, size: usize) {
        let Some(block) = self.alloc(size) else { return };
        step(|| Transfer::start(&block.used, |it| self.pool.fence(block.buffer.as_ptr(), it)));
        discard(block);
    }

    /// Frees everything. What the pool still holds then must be withheld.
    #[track_caller]
    pub fn audit(&self) {
        self.blocks.clear();
        attempt(|| self.pool.poll());
        step(|| self.pool.trim());
        let (trimmed, stats) = fault::paused(|| {
            self.blocks.clear();
            self.pool.poll();
            if fault::damage() < Damage::Blocks {
                self.pool.check_invariants();
            }
            (self.pool.trim(), self.pool.stats())
        });
        assert!(trimmed.is_ok() || fault::damage() > Damage::None, "{trimmed:?}");
        ledger::audit_pools(stats.held_bytes, stats.withheld_bytes);
    }

    /// Drops the handles first, so that the last free ends the pool.
    pub fn end(self) {
        fault::ending();
        self.handle.clear();
        discard(self.pool);
        self.blocks.clear();
    }
}

/// Each way to allocate and to free.
fn blocks<K: Keys, M: Addressable>(build: impl Fn() -> Result<Pool<K, M>, Error>) -> Option<()> {
    let rig = Rig::new(build)?;
    let pool = &rig.pool;
    rig.keep(&[64, WHOLE_SEGMENT, HUGE]);

    if let Some(Block { mut buffer, used }) = rig.alloc(5000) {
        drop(used);
        buffer.extend_from_slice(b"kept").unwrap();
        step(|| pool.realloc(&mut buffer, 70 * KIB));
        let mut bytes = [0; 4];
        buffer.copy_to_slice(0, &mut bytes).unwrap();
        assert_eq!(&bytes, b"kept");
        if let Some(raw) = attempt(|| buffer.into_raw()) {
            attempt(|| step(|| unsafe { pool.from_raw(raw.as_ptr()) }));
        }
    }
    let mut batch = [const { None }; 3];
    step(|| pool.alloc_batch(40 * KIB, &mut batch));
    attempt(|| pool.free_batch(batch.into_iter().flatten().inspect(|_| callback("iterator"))));

    if let Some(mut cache) = step(|| pool.thread_cache()) {
        rig.blocks.put(step(|| cache.alloc(300).and_then(Block::new)));
        attempt(|| cache.alloc(64).map(|buffer| cache.free(buffer)));
        discard(cache);
    }
    rig.retire(64);
    rig.retire(HUGE);
    rig.audit();
    rig.end();
    None
}

fn reserves<K: Keys, M: Mode>(build: impl Fn() -> Result<Pool<K, M>, Error>) -> Option<()> {
    let rig = Rig::new(build)?;
    rig.keep(&[64]);
    let reserve = Shelf::new();
    reserve.put(step(|| rig.pool.reserve(30_000).initial(2).step(3).build()).map(Rc::new));
    let (in_pool, handle, blocks) = (rig.call_back(), reserve.clone(), rig.blocks.clone());
    fault::on_call_back(move |reentry| {
        if let Some(reserve) = handle.first().filter(|_| reentry == Reentry::Take) {
            blocks.put(inside(reserve.alloc().and_then(Block::new)));
        }
        in_pool(reentry);
    });
    if let Some(reserve) = reserve.first() {
        (0..3).for_each(|_| rig.blocks.put(step(|| reserve.alloc().and_then(Block::new))));
        let mut batch = [const { None }; 6];
        step(|| reserve.alloc_batch(&mut batch));
        attempt(|| rig.pool.free_batch(batch.into_iter().flatten()));
    }
    reserve.clear();
    rig.audit();
    rig.end();
    None
}

/// Each way to end a registration. `grow` adds a member to a list.
fn keys<K: Keys, M: Mode>(
    build: impl Fn() -> Result<Pool<K, M>, Error>,
    grow: impl Fn(&str),
) -> Option<()> {
    let mut rig = Rig::new(build)?;
    rig.keep(&[64, WHOLE_SEGMENT]);
    grow("second");
    rig.keep(&[64]);
    grow("third");
    step(|| rig.pool.refresh_keys());
    discard(rig.alloc(HUGE));
    checkpoint(&mut rig.pool);
    rig.keep(&[64]);
    rig.audit();
    rig.keep(&[64, WHOLE_SEGMENT]);
    rig.retire(64);
    rig.end();
    None
}

fn under<R: Registrar<Key: Keys>>(registrar: impl Fn() -> R) -> Option<()> {
    keys(|| builder(registrar()).build(), |_| ())
}

fn growing<M: Mode>(
    list: RegistrarList,
    build: impl Fn(RegistrarList) -> Result<Pool<KeyList, M>, Error>,
) -> Option<()> {
    step(|| list.push("first", nic()));
    let grow = |name: &str| match name {
        "second" => _ = step(|| list.push(name, (nic(), nic()))),
        _ => _ = step(|| list.push_optional(name, nic())),
    };
    keys(|| build(list.clone()), grow)
}

fn replaced() -> Option<()> {
    let slot = attempt(|| Replaceable::new((nic(), nic())))?;
    let mut rig = Rig::new(|| builder(slot.clone()).build())?;
    rig.keep(&[64, WHOLE_SEGMENT]);
    let (in_pool, same) = (rig.call_back(), slot.clone());
    fault::on_call_back(move |reentry| {
        if let Ok(taken) = same.take() {
            assert_eq!(ledger::live_keys(), 0, "a registrar is taken from under its keys");
            same.put(taken).unwrap();
        }
        // An empty slot refuses to register, but then the pool is checkpointed.
        in_pool(reentry);
    });
    notify(&mut rig.pool, Event::Checkpoint);
    if let Some(old) = step(|| slot.take()) {
        assert_eq!(ledger::live_keys(), 0, "a registrar is taken from under its keys");
        discard(old);
        step(|| slot.put((nic(), nic())));
    }
    notify(&mut rig.pool, Event::Restart);
    rig.keep(&[64]);
    rig.audit();
    rig.end();
    None
}

fn terminated<K: Keys, M: Mode>(build: impl Fn() -> Result<Pool<K, M>, Error>) -> Option<()> {
    let mut rig = Rig::new(build)?;
    rig.keep(&[64, WHOLE_SEGMENT]);
    for size in [5000, HUGE] {
        rig.alloc(size).map(|block| attempt(|| block.buffer.into_raw()));
    }
    fault::ending();
    notify(&mut rig.pool, Event::Terminate);
    rig.end();
    None
}

fn tabled() -> PoolBuilder<Swept<MockSource>, Nic> {
    builder(nic()).side_tables(TABLES)
}

sweeps! {
    a_shared_pool: blocks(|| tabled().build());
    a_pool_for_one_thread: blocks(|| tabled().build_local());
    a_basic_pool: blocks(|| tabled().sub_allocator("basic").idle_limit(0).build());
    a_basic_pool_for_one_thread: blocks(|| tabled().sub_allocator("basic").build_local());
    a_custom_sub_allocator:
        blocks(|| builder(nic()).custom_sub_allocator("first", FirstFit::default()).build());
    a_custom_lock: blocks(|| builder(nic()).lock(Flag::default()).build());
    a_reserve: reserves(|| tabled().build());
    a_reserve_for_one_thread: reserves(|| tabled().build_local());
    the_keys_of_a_shared_pool: keys(|| tabled().build(), |_| ());
    the_keys_of_a_pool_for_one_thread: keys(|| tabled().build_local(), |_| ());
    a_terminated_pool: terminated(|| builder((nic(), nic())).side_tables(TABLES).build());
    a_terminated_pool_for_one_thread: terminated(|| tabled().build_local());

    nested_tuples: under(|| (nic(), Arc::new((nic(), nic()))));
    a_tuple_behind_a_wrapper_that_forwards_errors: under(|| Forwarding((nic(), nic())));
    a_tuple_behind_a_wrapper_that_replaces_errors: under(|| Replacing((nic(), nic())));
    wrappers_within_wrappers: under(|| Forwarding((nic(), Replacing((nic(), nic())))));
    a_list_behind_a_wrapper: under(|| {
        let list = RegistrarList::new();
        _ = (list.push("first", nic()), list.push("second", nic()));
        Replacing(list)
    });
    a_growing_list: growing(RegistrarList::new(), |list| builder(list).build());
    a_lazy_list: growing(RegistrarList::lazy(), |list| builder(list).build());
    a_lazy_list_for_one_thread:
        growing(RegistrarList::lazy(), |list| builder(list).side_tables(TABLES).build_local());
    a_replaceable_registrar: replaced();
}
