//! Packet buffers on one thread: singly, in bursts of handles, and in batches of buffers.

use bench_alloc::subjects::Subject;
use bench_alloc::subjects::pools::{Key, read_key, shared_pool, with_key};
use bench_alloc::work::keep;
use pinpool::packet::{Burst, PacketCache, PacketReserve};
use pinpool::{Buffer, Pool, Reserve};

/// DPDK's usual data room, and its usual number of packets.
pub const SIZE: usize = 2176;
pub const COUNT: usize = 8191;
pub const BURST: usize = 32;

/// Gives `work` the number of bursts that `ops` packets make, and returns its time for each packet.
pub fn time_bursts(ops: u64, work: impl FnOnce(u64)) -> f64 {
    let bursts = ops.div_ceil(BURST as u64);
    harness::time(bursts * BURST as u64, || work(bursts))
}

pub fn packets() -> PacketReserve<Key> {
    shared_pool().packets(SIZE, COUNT).build().unwrap()
}

/// Fills an empty burst.
#[inline(always)]
pub fn take<const READ_KEYS: bool>(cache: &mut PacketCache<Key>, burst: &mut Burst<Key>) {
    assert!(matches!(cache.take(burst, BURST), Ok(BURST)));
    if READ_KEYS {
        burst.iter().for_each(|packet| read_key(packet.keys()));
    }
}

pub fn burst<const READ_KEYS: bool>() -> impl FnMut(u64) -> f64 {
    #[inline(never)]
    fn bursts<const READ_KEYS: bool>(
        cache: &mut PacketCache<Key>,
        burst: &mut Burst<Key>,
        count: u64,
    ) {
        for _ in 0..count {
            take::<READ_KEYS>(cache, burst);
            keep(burst.as_ptr().cast_mut().cast());
            cache.give(burst).unwrap();
        }
    }
    let packets = packets();
    let (mut cache, mut burst) = (packets.cache().unwrap(), packets.burst());
    move |ops| time_bursts(ops, |count| bursts::<READ_KEYS>(&mut cache, &mut burst, count))
}

/// `reserve.alloc` and `drop`. Every block has `SIZE` bytes.
pub struct Reserved {
    reserve: Reserve<Key>,
    pool: Pool<Key>,
}

impl Reserved {
    pub fn new() -> Self {
        let pool = shared_pool();
        Self { reserve: pool.reserve(SIZE).initial(COUNT).max(COUNT).build().unwrap(), pool }
    }
}

impl Subject for Reserved {
    type Block = Buffer<Key>;

    #[inline(always)]
    fn alloc(&mut self, _: usize) -> Option<Self::Block> {
        Some(with_key(self.reserve.alloc().ok()?))
    }

    #[inline(always)]
    fn free(&mut self, block: Self::Block) {
        drop(block);
    }
}

/// Bursts through `alloc_batch` and `free_batch`.
pub fn batch<const READ_KEYS: bool>() -> impl FnMut(u64) -> f64 {
    #[inline(never)]
    fn batches<const READ_KEYS: bool>(Reserved { reserve, pool }: &Reserved, count: u64) {
        let mut slots = [const { None }; BURST];
        for _ in 0..count {
            reserve.alloc_batch(&mut slots).unwrap();
            if READ_KEYS {
                slots.iter().flatten().for_each(|buffer| read_key(buffer.keys()));
            }
            keep(slots.as_mut_ptr().cast());
            pool.free_batch(slots.iter_mut().filter_map(Option::take));
        }
    }
    let reserved = Reserved::new();
    move |ops| time_bursts(ops, |count| batches::<READ_KEYS>(&reserved, count))
}

/// Bursts from an allocator that has no call for them.
pub fn one_by_one<S: Subject>(mut subject: S) -> impl FnMut(u64) -> f64 {
    #[inline(never)]
    fn bursts<S: Subject>(subject: &mut S, count: u64) {
        let mut blocks = [const { std::mem::MaybeUninit::uninit() }; BURST];
        for _ in 0..count {
            blocks.iter_mut().for_each(|block| _ = block.write(subject.must_alloc(SIZE)));
            keep(blocks.as_mut_ptr().cast());
            // SAFETY: each block was just written, and is read once.
            blocks.iter().for_each(|block| subject.free(unsafe { block.assume_init_read() }));
        }
    }
    move |ops| time_bursts(ops, |count| bursts(&mut subject, count))
}
