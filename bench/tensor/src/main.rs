//! Tensors of 1 to 64 MiB, pinned by io_uring: how often a warm allocator pins, and how much it holds.

use std::cell::OnceCell;
use std::hint::black_box;

use harness::Bench;
use pinpool::posix::{IoUring, Mmap};
use pinpool::{Access, Buffer, Pool, Registrar, Segment, Source};

const MIB: usize = 1 << 20;
const LIVE: usize = 16;
const WARM_STEPS: usize = 200;
const STEPS: usize = 1000;
const SEEDS: u64 = 8;

trait Subject {
    type Block;
    fn new(registrar: IoUring) -> Self;
    fn alloc(&mut self, size: usize) -> Self::Block;
    fn free(&mut self, block: Self::Block);
    /// The registrations so far, and the most bytes held.
    fn counts(&self) -> (u64, usize);
}

impl Subject for Pool<u16> {
    type Block = Buffer<u16>;

    fn new(registrar: IoUring) -> Self {
        Pool::builder(Mmap::new()).register(registrar).build().unwrap()
    }

    fn alloc(&mut self, size: usize) -> Self::Block {
        let block = Pool::alloc(self, size).unwrap_or_else(|error| panic!("{error}"));
        black_box(*block.keys());
        block
    }

    fn free(&mut self, _: Self::Block) {}

    fn counts(&self) -> (u64, usize) {
        (self.stats().registrations, self.stats().peak_bytes)
    }
}

/// Rounds up to a power of two and keeps a free list for each, as PyTorch's pinned allocator does.
struct Pow2 {
    registrar: IoUring,
    all: Vec<(Segment, u16)>,
    free: [Vec<usize>; 32],
}

impl Subject for Pow2 {
    type Block = usize;

    fn new(registrar: IoUring) -> Self {
        Self { registrar, all: Vec::new(), free: Default::default() }
    }

    fn alloc(&mut self, size: usize) -> usize {
        let size = size.next_power_of_two();
        let block = self.free[size.ilog2() as usize].pop().unwrap_or_else(|| {
            let segment = Mmap::new().acquire(size, 1).unwrap();
            // SAFETY: the segment stays mapped until `drop` has deregistered it.
            let key = unsafe { self.registrar.register(&segment, Access::default()) };
            self.all.push((segment, key.unwrap_or_else(|error| panic!("{error}"))));
            self.all.len() - 1
        });
        black_box(self.all[block].1);
        block
    }

    fn free(&mut self, block: usize) {
        self.free[self.all[block].0.len().ilog2() as usize].push(block);
    }

    fn counts(&self) -> (u64, usize) {
        (self.all.len() as u64, self.all.iter().map(|(segment, _)| segment.len()).sum())
    }
}

impl Drop for Pow2 {
    fn drop(&mut self) {
        for (segment, key) in &self.all {
            // SAFETY: each was mapped and registered once, and no device uses it.
            unsafe {
                self.registrar.deregister(segment, key).unwrap();
                Mmap::new().release(segment).unwrap();
            }
        }
    }
}

/// One more than the registrations in 100 warm steps, and the most MiB held. A step replaces one block.
fn run<S: Subject>(seed: u64) -> [f64; 2] {
    let ring = io_uring::IoUring::new(8).expect("this group needs io_uring");
    let mut subject = S::new(IoUring::new(&ring).unwrap());
    let mut rng = fastrand::Rng::with_seed(seed);
    let size = |rng: &mut fastrand::Rng| (MIB as f64 * 64_f64.powf(rng.f64())) as usize;
    let mut live: Vec<_> = (0..LIVE).map(|_| subject.alloc(size(&mut rng))).collect();
    let mut steps = |count| {
        for _ in 0..count {
            subject.free(live.swap_remove(rng.usize(..LIVE)));
            live.push(subject.alloc(size(&mut rng)));
        }
        subject.counts()
    };
    let ((warm, _), (pins, held)) = (steps(WARM_STEPS), steps(STEPS));
    [1.0 + (pins - warm) as f64 * 100.0 / STEPS as f64, held as f64 / MIB as f64]
}

fn mean<S: Subject>(seeds: u64) -> [f64; 2] {
    let runs: Vec<_> = (0..seeds).map(run::<S>).collect();
    [0, 1].map(|figure| runs.iter().map(|run| run[figure]).sum::<f64>() / seeds as f64)
}

fn main() {
    // Both cases report on the same runs.
    let (ours, peers) = (&OnceCell::new(), &OnceCell::new());
    let mut bench = Bench::from_args();
    for (figure, name, unit) in [(0, "tensor-pins", "pins"), (1, "tensor-held", "MiB")] {
        bench.case(name, |case| {
            case.unit(unit).ops(SEEDS).rounds(1).no_warm_up();
            case.subject("pinpool", || {
                move |seeds| ours.get_or_init(|| mean::<Pool<u16>>(seeds))[figure]
            });
            case.subject("pow2", || move |seeds| peers.get_or_init(|| mean::<Pow2>(seeds))[figure]);
        });
    }
    bench.finish();
}
