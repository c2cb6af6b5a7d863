//! Hits in the registration cache, beside UCX and Open MPI.

mod subjects;
mod transfer;

use std::alloc::System;
use std::hint::black_box;
use std::sync::Barrier;

use harness::{Bench, Case, Samples};
use pinpool::cache::{self, Cache, GlobalHeap, Span};
use pinpool::posix::Mmap;
use pinpool::{Access, Pool};
use subjects::{Batched, Floor, Peer, Subject, Windowed, registrar};

static HEAP: GlobalHeap = pinpool::global_heap!(System = System);

const REGION: usize = 4096;
const GAP: usize = 4096;
const STRIDE: usize = REGION + GAP;
const ASKED: usize = 256;
const OPS: u64 = 400_000;
/// A hit in Open MPI takes a hundred times as long.
const OPENMPI_OPS: u64 = 10_000;

/// Ranges to cache, and for each of two threads the addresses to ask for, with their keys.
struct Work {
    starts: Vec<usize>,
    lens: Vec<usize>,
    addresses: [Vec<usize>; 2],
    keys: [Vec<u64>; 2],
}

impl Work {
    fn new(starts: Vec<usize>, lens: Vec<usize>) -> Self {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut random = |_| {
            let index = rng.usize(..starts.len());
            (starts[index] + rng.usize(..=lens[index] - ASKED), starts[index] as u64)
        };
        let [first, second] = [(); 2].map(|()| (0..OPS).map(&mut random).unzip());
        Self { starts, lens, addresses: [first.0, second.0], keys: [first.1, second.1] }
    }

    /// Lays out regions with a page between them.
    fn spaced(lens: Vec<usize>) -> Self {
        let rw = libc::PROT_READ | libc::PROT_WRITE;
        let flags = libc::MAP_PRIVATE | libc::MAP_ANON | libc::MAP_NORESERVE;
        let total = lens.iter().map(|len| len + GAP).sum();
        // SAFETY: a new mapping, which is never touched or unmapped.
        let base = unsafe { libc::mmap(std::ptr::null_mut(), total, rw, flags, -1, 0) };
        assert_ne!(base, libc::MAP_FAILED);
        let mut next = base.expose_provenance();
        let place = |len: &usize| (next, next += len + GAP).0;
        Self::new(lens.iter().map(place).collect(), lens)
    }

    fn regions(count: usize) -> Self {
        Self::spaced(vec![REGION; count])
    }

    fn fill<S: Subject>(&self, subject: S) -> S {
        self.starts.iter().zip(&self.lens).for_each(|(&at, &len)| _ = subject.use_each(&[at], len));
        subject
    }

    fn round(&self, subject: &impl Subject, thread: usize, ops: u64) -> f64 {
        self.time(thread, ops, |count| subject.use_each(&self.addresses[thread][..count], ASKED))
    }

    /// Times `ops` hits, and checks that they gave the right keys.
    fn time(&self, thread: usize, ops: u64, use_first: impl Fn(usize) -> u64) -> f64 {
        let (count, laps, mut sum) = (ops.min(OPS) as usize, ops.div_ceil(OPS), 0);
        let run = || (0..laps).for_each(|_| sum = use_first(count));
        let figure = harness::time(count as u64 * laps, run);
        let keys = self.keys[thread][..count].iter();
        assert_eq!(sum, keys.fold(0, |sum, &key| key.wrapping_add(sum)));
        figure
    }

    fn add<'a, S: Subject + 'a>(
        &'a self,
        case: &mut Case<'a>,
        name: &str,
        make: impl FnOnce() -> S,
    ) {
        case.subject(name, || {
            let subject = self.fill(make());
            move |ops| self.round(&subject, 0, ops)
        });
    }

    fn add_shared<'a, S: Subject + 'a>(
        &'a self,
        case: &mut Case<'a>,
        name: &str,
        make: impl FnOnce() -> S,
    ) {
        case.subject(name, || {
            let subject = self.fill(make());
            move |ops| {
                let ready = Barrier::new(2);
                let run = |thread| {
                    harness::pin(thread);
                    ready.wait();
                    self.round(&subject, thread, ops)
                };
                std::thread::scope(|scope| {
                    let other = scope.spawn(|| run(1));
                    (run(0) + other.join().unwrap()) / 2.0
                })
            }
        });
    }
}

/// From 4 KiB to 64 MiB, log-uniform.
fn mixed_sizes(count: usize) -> Vec<usize> {
    let mut rng = fastrand::Rng::with_seed(2);
    (0..count).map(|_| REGION * (14.0 * rng.f64()).exp2() as usize).collect()
}

fn explicit() -> Cache<u64> {
    // SAFETY: the benchmark never unmaps its regions.
    unsafe { cache::explicit(registrar()) }.build().unwrap()
}

fn monitored() -> Cache<u64> {
    let cache = cache::monitored(registrar()).build().unwrap();
    assert_eq!(cache.monitor_error(), None, "this case needs userfaultfd");
    cache
}

/// The bare ioctl by which a monitored hit asks whether an event is in flight.
fn probe() -> impl FnMut(u64) -> f64 {
    const API: libc::Ioctl = libc::_IOWR::<[u64; 3]>(0xaa, 0x3f);
    const ZEROPAGE: libc::Ioctl = libc::_IOWR::<[u64; 4]>(0xaa, 0x04);
    // SAFETY: each request is given as many words as it takes.
    unsafe {
        let uffd = libc::syscall(libc::SYS_userfaultfd, 1) as i32;
        assert_eq!(libc::ioctl(uffd, API, &mut [0xaa_u64, 0, 0]), 0);
        move |ops| {
            let ask = |_| _ = black_box(libc::ioctl(uffd, ZEROPAGE, &mut [0_u64; 4]));
            harness::time(ops, || (0..ops).for_each(ask))
        }
    }
}

struct Nothing;

impl Subject for Nothing {
    fn use_each(&self, _: &[usize], _: usize) -> u64 {
        0
    }
}

/// Times single hits, a tenth of each subject's in turn, so that all meet the same interruptions.
fn tails(bench: &Bench, name: &str, work: &Work) {
    let subjects: [(_, Box<dyn Subject>); 4] = [
        ("pinpool", Box::new(work.fill(explicit()))),
        ("ucx", Box::new(work.fill(Peer::ucx(false)))),
        ("openmpi", Box::new(work.fill(Peer::openmpi(false)))),
        ("floor", Box::new(Nothing)),
    ];
    subjects.iter().for_each(|subject| _ = subject.1.use_each(&work.starts, ASKED));
    let mut samples = subjects.each_ref().map(|s| (s.0, Samples::with_capacity(OPS as usize)));
    for turn in work.addresses[0].chunks(OPS as usize / 10) {
        for ((_, subject), (_, samples)) in subjects.iter().zip(&mut samples) {
            turn.chunks(1).for_each(|addr| _ = samples.time(|| subject.use_each(addr, ASKED)));
        }
    }
    bench.tails(name, &mut samples);
}

/// Parts of vectors, through the safe API. Each region is whole pages, so that UCX merges none.
fn owned(bench: &mut Bench) {
    if !bench.wants("hit-owned") {
        return;
    }
    let lens = mixed_sizes(1000);
    let vectors: Vec<_> = lens.iter().map(|len| vec![0_u8; len + 2 * GAP]).collect();
    let first_page = |vector: &Vec<u8>| vector.as_ptr().expose_provenance().next_multiple_of(GAP);
    let work = Work::new(vectors.iter().map(first_page).collect(), lens);
    bench.case("hit-owned", |case| {
        case.ops(OPS).subject("pinpool", || {
            let cache = cache::monitored(registrar()).heap(HEAP).build().unwrap();
            let locate = |start, addr: usize| {
                let index = work.starts.iter().position(|&it| it == start).unwrap();
                (index as u32, (addr - vectors[index].as_ptr().addr()) as u32)
            };
            for (&start, &len) in work.starts.iter().zip(&work.lens) {
                use_parts(&cache, &vectors, &[locate(start, start)], len);
            }
            let asked = work.keys[0].iter().zip(&work.addresses[0]);
            let parts: Vec<_> = asked.map(|(&key, &addr)| locate(key as usize, addr)).collect();
            let (work, vectors) = (&work, &vectors);
            move |ops| work.time(0, ops, |count| use_parts(&cache, vectors, &parts[..count], ASKED))
        });
        work.add(case, "ucx", || Peer::ucx(false));
    });
}

/// Acquires and releases `len` bytes at each offset of a vector, and adds up the keys.
#[inline(never)]
fn use_parts(cache: &Cache<u64>, vectors: &[Vec<u8>], parts: &[(u32, u32)], len: usize) -> u64 {
    parts.iter().fold(0, |sum, &(index, offset)| {
        let (vector, offset) = (&vectors[index as usize], offset as usize);
        let part = Span::from(vector).slice(offset..offset + len).unwrap();
        sum.wrapping_add(*cache.acquire(part, Access::default()).unwrap().keys())
    })
}

fn pool_lookup(bench: &mut Bench) {
    const SEGMENT: usize = 2 << 20;
    if !bench.wants("pool-lookup") {
        return;
    }
    let pool = Pool::builder(Mmap::new().prefault(false)).register(registrar());
    let pool = pool.huge_size(SEGMENT).build().unwrap();
    let buffers: Vec<_> = (0..1000).map(|_| pool.alloc(SEGMENT).unwrap()).collect();
    assert!(buffers.iter().all(|buffer| buffer.segment().len() == SEGMENT));
    let work = Work::new(
        buffers.iter().map(|buffer| buffer.as_ptr().expose_provenance()).collect(),
        vec![SEGMENT; 1000],
    );
    bench.case("pool-lookup", |case| {
        work.add(case.ops(OPS), "pinpool", || pool.clone());
        work.add(case, "pinpool-pinned", || subjects::Pinned(pool.clone()));
        work.add(case, "pinpool-through-cache", || {
            let mut cache = explicit();
            cache.add_pool(&pool).unwrap();
            cache
        });
        work.add(case, "ucx", || Peer::ucx(false));
    });
}

fn main() {
    let mut bench = Bench::from_args();
    Peer::versions().iter().for_each(|(peer, version)| bench.version(peer, version));
    let (small, large) = (Work::regions(1000), Work::regions(100_000));
    for (name, work) in [("hit-1k", &small), ("hit-100k", &large)] {
        bench.case(name, |case| {
            // A round starts with another subject's records in the processor's caches, so it must be
            // long enough to use each region many times.
            let ops = OPS.max(20 * work.starts.len() as u64);
            work.add(case.ops(ops).rounds(9), "pinpool", explicit);
            work.add(case, "pinpool-64-held", || Windowed(explicit()));
            work.add(case, "ucx", || Peer::ucx(false));
            work.add(case, "floor", || Floor::new(&work.starts));
            // Its hit is linear in the regions.
            if name == "hit-1k" {
                work.add(case.ops(OPENMPI_OPS), "openmpi", || Peer::openmpi(false));
            }
        });
    }
    for (name, count) in [("hit-1k-mixed-sizes", 1000), ("hit-10k-mixed-sizes", 10_000)] {
        let mixed = std::cell::LazyCell::new(|| Work::spaced(mixed_sizes(count)));
        bench.case(name, |case| {
            mixed.add(case.ops(OPS), "pinpool", explicit);
            mixed.add(case, "ucx", || Peer::ucx(false));
        });
    }
    owned(&mut bench);
    bench.case("hit-1k-two-threads", |case| {
        small.add_shared(case.two_cores().ops(OPS), "pinpool", explicit);
        small.add_shared(case, "pinpool-64-held", || Windowed(explicit()));
        small.add_shared(case, "floor", || Floor::new(&small.starts));
        small.add_shared(case.ops(OPS / 4), "ucx", || Peer::ucx(true));
        small.add_shared(case.ops(OPENMPI_OPS), "openmpi", || Peer::openmpi(true));
    });
    bench.case("hit-monitored", |case| {
        small.add(case.ops(20_000).rounds(31), "pinpool", monitored);
        case.subject("probe", probe);
    });
    bench.case("hit-monitored-batch", |case| {
        small.add(case.ops(OPS), "pinpool", || Batched(monitored()));
        small.add(case, "pinpool-explicit", || Batched(explicit()));
        small.add(case, "ucx", || Peer::ucx(false));
    });
    pool_lookup(&mut bench);
    if bench.wants("hit-1k-tail") {
        tails(&bench, "hit-1k", &small);
    }
    for (name, len) in
        [("io-uring-4k", 4 << 10), ("io-uring-64k", 64 << 10), ("io-uring-1m", 1 << 20)]
    {
        bench.case(name, |case| transfer::describe(case, len));
    }
    bench.finish();
}
