//! Fails each call of real backends in turn. After each run, the kernel must count nothing left.

use std::collections::BTreeSet;

use pinpool::bsend::SendBuffer;
use pinpool::lifecycle::{Group, Lifecycle};
use pinpool::posix::{Mlock, Mmap};
use pinpool::registrar::RegistrarList;
use pinpool::registry::{Hints, Registry};
use pinpool::shm::{Endpoint, Region};
use pinpool::{Access, Error, ErrorKind, Pool, Registrar, Shared, cache};
use pinpool_core::testing::{Fault, Faulty, MockRegistrar, MockTables};

use crate::heap;
use crate::support::KIB;

static TABLES: MockTables = MockTables::new();

struct Backends {
    mmap: Faulty<Mmap>,
    shared: Faulty<Region<Shared>>,
    nic: MockRegistrar,
    mlock: Faulty<Mlock>,
}

impl Backends {
    fn new() -> Self {
        let shared = Faulty::new(Region::builder(4 << 20).seats(4).build().unwrap());
        let (mmap, mlock) = (Faulty::new(Mmap::new()), Faulty::new(Mlock::new()));
        Self { mmap, shared, nic: MockRegistrar::new("nic"), mlock }
    }

    fn faults(&self) -> [(&'static str, &Fault); 9] {
        [
            ("side tables", TABLES.allocations()),
            ("mmap", self.mmap.acquires()),
            ("munmap", self.mmap.releases()),
            ("claim", self.shared.acquires()),
            ("unclaim", self.shared.releases()),
            ("register", self.nic.registers()),
            ("deregister", self.nic.deregisters()),
            ("mlock", self.mlock.registers()),
            ("munlock", self.mlock.deregisters()),
        ]
    }

    fn failures(&self) -> usize {
        self.faults().iter().map(|(_, fault)| fault.failures()).sum()
    }

    /// Runs a step that may meet the one fault, and must then work when it is repeated.
    #[track_caller]
    fn step<T>(&self, mut step: impl FnMut() -> Result<T, Error>) -> T {
        let before = self.failures();
        match step() {
            Ok(value) => value,
            Err(error) => {
                assert!(self.failures() > before, "it failed with no fault: {error}");
                assert!(error.backend().is_some(), "the error names no cause: {error}");
                step().expect("a failed step can be repeated")
            }
        }
    }
}

fn pools(it: &Backends) {
    for sub_allocator in ["bucket", "basic"] {
        let pool = it.step(|| {
            let pool = Pool::builder(it.mmap.clone()).register((it.nic.clone(), it.mlock.clone()));
            let pool = pool.segment_size(256 * KIB).huge_size(512 * KIB);
            pool.sub_allocator(sub_allocator).side_tables(TABLES.side_tables()).build()
        });
        let mut buffers =
            Vec::from([64, 5000, 200 * KIB, 1100 * KIB].map(|n| it.step(|| pool.alloc(n))));
        buffers[0].extend_from_slice(b"kept").unwrap();
        it.step(|| pool.realloc(&mut buffers[0], 300 * KIB));
        assert_eq!(buffers[0][..], *b"kept");
        buffers.push(it.step(|| pool.alloc_zeroed(100, 4096)));
        let mut batch = [const { None }; 20];
        it.step(|| pool.alloc_batch(20 * KIB, &mut batch));
        buffers.extend(batch.map(Option::unwrap));
        let mut cache = it.step(|| pool.thread_cache());
        buffers.push(it.step(|| cache.alloc(300)));
        let reserve = it.step(|| pool.reserve(1500).initial(2).step(200).build());
        buffers.extend([(); 3].map(|()| it.step(|| reserve.alloc())));
        it.step(|| pool.fence(buffers[1].as_ptr(), || true));
        assert!(buffers.iter().all(|buffer| it.nic.is_live(&buffer.keys().0)));

        drop((buffers, cache, reserve));
        pool.poll();
        it.step(|| pool.trim());
        assert_eq!(pool.stats().held_bytes, 0);
    }
}

fn lists_and_registry(it: &Backends) {
    let list = RegistrarList::new();
    list.push("nic", it.nic.clone()).unwrap();
    let pool = Pool::builder(it.mmap.clone()).register(list.clone()).segment_size(128 * KIB);
    let pool = pool.sub_allocator("basic").build().unwrap();
    let buffers = [(); 2].map(|()| it.step(|| pool.alloc(100 * KIB)));
    list.push("mlock", it.mlock.clone()).unwrap();
    it.step(|| pool.refresh_keys());
    assert!(buffers.iter().all(|buffer| buffer.keys().get::<()>("mlock").is_some()));
    drop(buffers);
    it.step(|| pool.trim());

    let registry = Registry::builder().segment_size(128 * KIB).build();
    registry.add_source("host", it.mmap.clone()).unwrap();
    registry.add_registrar("nic", it.nic.clone()).unwrap();
    registry.add_registrar("mlock", it.mlock.clone()).unwrap();
    for (names, lazy) in [(&["host", "nic", "mlock"][..], false), (&["host", "nic"], true)] {
        let block = it.step(|| registry.alloc(1000, Hints::new().names(names).lazy(lazy)));
        it.step(|| registry.lookup(block.as_ptr())?.try_keys().map(drop));
        unsafe { registry.free(block.as_ptr()) }.unwrap();
    }
    it.step(|| registry.trim());
}

fn caches(it: &Backends) {
    // With `mlock` a cache keeps nothing idle, and so neither merges nor evicts.
    cache_over(it, it.mlock.clone());
    cache_over(it, it.nic.clone());
}

fn cache_over(it: &Backends, second: impl Registrar + Clone) {
    let memory = vec![1u8; 1024 * KIB];
    let cache = it.step(|| {
        let cache = cache::monitored((it.nic.clone(), second.clone())).max_regions(4);
        cache.side_tables(TABLES.side_tables()).build()
    });
    // Two that merge, and then enough to evict.
    for start in [0, 32, 256, 384, 512, 640, 768] {
        let guard =
            it.step(|| cache.acquire(&memory[start * KIB..][..64 * KIB], Access::default()));
        assert!(it.nic.is_live(&guard.keys().0));
    }
    cache.invalidate(memory[768 * KIB..].as_ptr(), 1);
    it.step(|| cache.flush());
    it.step(|| cache.trim());
}

fn transport_and_restart(it: &Backends) {
    let (both, tables) = ((it.nic.clone(), it.mlock.clone()), TABLES.side_tables());
    let mut pool = it.step(|| {
        let pool = Pool::builder(it.shared.clone()).register(both.clone());
        pool.segment_size(128 * KIB).side_tables(tables).build()
    });
    let buffers = [(); 2].map(|()| it.step(|| pool.alloc(100 * KIB)));
    let region = it.shared.inner();
    let mut from = Endpoint::builder(region).build().unwrap();
    let mut to = Endpoint::builder(&region.reopen().unwrap()).build().unwrap();

    for sub_allocator in ["queue", "basic"] {
        let mut sends = it.step(|| {
            let sends = SendBuffer::builder().register(both.clone()).sub_allocator(sub_allocator);
            sends.side_tables(tables).build()
        });
        it.step(|| sends.attach(vec![0; 256 * KIB]));
        it.step(|| from.send_buffered(&sends, to.id(), 1, &[&[7; 200 * KIB]]));
        let arrived = (0..1000).find_map(|_| {
            from.progress();
            to.recv().map(|message| message.len())
        });
        assert_eq!(arrived, Some(200 * KIB));

        let mut all = Group::new([&mut pool, &mut sends, &mut from, &mut to]);
        it.step(|| unsafe { all.checkpoint() });
        assert_eq!((it.nic.live(), it.mlock.live()), (0, 0));
        it.step(|| unsafe { all.resume() });
        assert!(buffers.iter().all(|buffer| it.nic.is_live(&buffer.keys().0)));
        it.step(|| sends.try_detach());
    }
    drop(buffers);
    it.step(|| pool.trim());
}

/// What the kernel says that the process holds.
fn footprint() -> (BTreeSet<std::ffi::OsString>, usize, Option<String>) {
    let descriptors = std::fs::read_dir("/proc/self/fd").unwrap().map(|fd| fd.unwrap().file_name());
    let [maps, status] =
        ["maps", "status"].map(|it| std::fs::read_to_string(format!("/proc/self/{it}")).unwrap());
    let locked = status.lines().find(|line| line.starts_with("VmLck")).map(String::from);
    (descriptors.collect(), maps.matches("memfd:").count(), locked)
}

/// Runs `scenario` with the `n`th call of one kind failing, and says whether it got that far.
fn run(scenario: fn(&Backends), which: usize, n: usize, kind: ErrorKind) -> bool {
    let it = Backends::new();
    let (name, fault) = it.faults()[which];
    eprintln!("FAULT: {kind:?} at call {n} of {name}");
    let failures = fault.failures();
    fault.set_kind(kind);
    fault.fail_nth(n);
    // On a thread of its own, whose caches end with it.
    let outcome = std::thread::scope(|scope| scope.spawn(|| scenario(&it)).join());
    fault.heal();
    assert!(outcome.is_ok(), "with {kind:?} at call {n} of {name}");
    let left = [it.mmap.live(), it.shared.live(), it.nic.live(), it.mlock.live()];
    assert_eq!(
        left, [0; 4],
        "mappings, claims, keys and locks after {kind:?} at call {n} of {name}"
    );
    fault.failures() > failures
}

#[test]
fn native_no_fault_leaks_a_mapping_a_registration_or_a_descriptor() {
    pinpool_sweep::in_own_process(fail_each_call);
}

fn fail_each_call() {
    let mut injected = [0; 9];
    for scenario in [pools, lists_and_registry, caches, transport_and_restart] {
        // What the process keeps for good, such as the monitor's inbox, is made now.
        run(scenario, 0, usize::MAX, ErrorKind::Backend);
        let before = (footprint(), TABLES.live());
        for (which, injected) in injected.iter_mut().enumerate() {
            // Exhaustion makes callers release and retry. The side tables can fail in one way only.
            for kind in [ErrorKind::Backend, ErrorKind::Exhausted].into_iter().take(which + 1) {
                for n in 1.. {
                    let blocks = heap::blocks();
                    let reached = run(scenario, which, n, kind);
                    assert!(heap::blocks() <= blocks, "the heap after call {n} of kind {which}");
                    assert_eq!(
                        (footprint(), TABLES.live()),
                        before,
                        "after call {n} of kind {which}"
                    );
                    if !reached {
                        break;
                    }
                    *injected += 1;
                }
            }
        }
    }
    eprintln!("faults injected: {injected:?}");
    assert!(injected.iter().all(|&count| count > 0));
}
