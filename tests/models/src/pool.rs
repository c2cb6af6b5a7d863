//! A shadow model of the pool, driven by bytes from a seeded generator or from the fuzzer.

use std::collections::BTreeMap;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use pinpool_core::testing::{MockKey, MockRegistrar, MockSource};
use pinpool_core::{Buffer, Error, ErrorKind, Pool, Reserve, Source, ThreadCache};

enum Held {
    Owned(Buffer<MockKey>),
    Raw(NonNull<u8>),
    /// Freed, but fenced. It may be reused once the flag is set.
    Fenced(Arc<AtomicBool>),
}

struct Live {
    held: Held,
    size: usize,
    align: usize,
    /// The initialised bytes, which all equal `fill`.
    len: usize,
    fill: u8,
}

struct Model {
    live: BTreeMap<usize, Live>,
    cache: ThreadCache<MockKey>,
    reserve: Option<(Reserve<MockKey>, usize)>,
    pool: Pool<MockKey>,
    source: MockSource,
    nic: MockRegistrar,
    limit: usize,
}

fn expect_shortage(error: &Error) {
    let is_expected =
        matches!(error.kind(), ErrorKind::Exhausted | ErrorKind::TooLarge | ErrorKind::Backend);
    assert!(is_expected, "{error:?}");
}

impl Model {
    fn add(&mut self, buffer: Result<Buffer<MockKey>, Error>, size: usize, align: usize, fill: u8) {
        let Ok(mut buffer) = buffer.inspect_err(expect_shortage) else { return };
        let len = size.min(usize::from(fill) * 3);
        assert_eq!((buffer.len(), buffer.capacity()), (0, size));
        buffer.resize(len, fill).unwrap();
        self.put(Live { held: Held::Owned(buffer), size, align, len, fill });
    }

    fn put(&mut self, live: Live) {
        let Held::Owned(buffer) = &live.held else { unreachable!() };
        let addr = buffer.as_ptr().addr();
        assert_eq!((addr % live.align, buffer.capacity(), buffer.len()), (0, live.size, live.len));
        assert!(buffer.iter().all(|&byte| byte == live.fill), "the contents changed");
        assert!(
            self.nic.is_live(buffer.keys()) && buffer.keys().covers(buffer.as_ptr(), live.size)
        );
        let last = buffer.as_ptr().wrapping_add(live.size - 1);
        assert_eq!(self.pool.lookup(last).unwrap().keys(), buffer.keys());
        if let Some((other, before)) = self.live.range(..addr + live.size).next_back() {
            assert!(other + before.size <= addr, "overlaps a live or fenced block");
        }
        self.live.insert(addr, live);
    }

    /// Takes a block out of the model, as a buffer.
    fn pick(&mut self, choice: usize) -> Option<(Buffer<MockKey>, Live)> {
        let addr = *self.live.keys().nth(choice % self.live.len().max(1))?;
        let mut live = self.live.remove(&addr)?;
        let buffer = match std::mem::replace(&mut live.held, Held::Raw(NonNull::dangling())) {
            Held::Owned(buffer) => buffer,
            Held::Raw(ptr) => unsafe {
                if live.size > 1 {
                    let interior = self.pool.from_raw(ptr.as_ptr().add(live.size - 1));
                    assert_eq!(interior.unwrap_err().kind(), ErrorKind::NotAllocated);
                }
                self.pool.from_raw(ptr.as_ptr()).unwrap()
            },
            Held::Fenced(done) => {
                done.store(true, Relaxed);
                self.pool.poll();
                return None;
            }
        };
        let again = unsafe { self.pool.from_raw(buffer.as_ptr().cast_mut()) };
        assert_eq!(again.unwrap_err().kind(), ErrorKind::NotAllocated);
        assert!(buffer.len() == live.len && buffer.iter().all(|&byte| byte == live.fill));
        Some((buffer, live))
    }

    fn step(&mut self, [op, a, b, c]: [u8; 4]) -> Option<()> {
        let choice = usize::from(a) << 8 | usize::from(b);
        let size = ((choice << 5) >> (c % 20)) + 1;
        let align = if op < 208 { 16 } else { 1 << (c % 17) };
        match op % 16 {
            0..=3 => self.add(self.pool.alloc_aligned(size, align), size, align, a),
            4 | 5 => {
                let buffer = self.cache.alloc_aligned(size, align);
                self.add(buffer, size, align, a);
            }
            6 | 7 => drop(self.pick(choice)?),
            8 => {
                let (buffer, _) = self.pick(choice)?;
                self.cache.free(buffer);
            }
            9 => {
                let (mut buffer, mut live) = self.pick(usize::from(op))?;
                if self.pool.realloc(&mut buffer, size).inspect_err(expect_shortage).is_ok() {
                    (live.size, live.len) = (size, live.len.min(size));
                }
                self.put(Live { held: Held::Owned(buffer), ..live });
            }
            10 => {
                let (buffer, live) = self.pick(choice)?;
                let ptr = buffer.into_raw();
                self.live.insert(ptr.addr().get(), Live { held: Held::Raw(ptr), ..live });
            }
            11 => {
                let (buffer, live) = self.pick(choice)?;
                let (done, addr) = (Arc::new(AtomicBool::new(false)), buffer.as_ptr().addr());
                let seen = done.clone();
                let fence = move || seen.load(Relaxed);
                if c % 2 == 0 {
                    buffer.retire(fence).unwrap();
                } else {
                    self.pool
                        .fence(buffer.as_ptr().wrapping_add(choice % live.size), fence)
                        .unwrap();
                    drop(buffer);
                }
                self.live.insert(addr, Live { held: Held::Fenced(done), ..live });
            }
            12 if c < 40 => {
                let reserve =
                    self.pool.reserve(size).initial(usize::from(a % 8)).step(3).max(200).build();
                self.reserve =
                    reserve.inspect_err(expect_shortage).ok().map(|reserve| (reserve, size));
            }
            12 => {
                let (reserve, size) = self.reserve.as_ref()?;
                let block =
                    if a % 2 == 0 { reserve.alloc() } else { self.cache.alloc_from(reserve) };
                self.add(block, *size, 1, a);
            }
            13 => {
                let mut slots: Vec<_> = (0..a % 12).map(|_| None).collect();
                let size = size.min(70_000);
                let filled =
                    self.pool.alloc_batch(size, &mut slots).inspect_err(expect_shortage).is_ok();
                assert!(slots.iter().all(|slot| slot.is_some() == filled));
                slots.into_iter().flatten().for_each(|buffer| self.add(Ok(buffer), size, 16, b));
            }
            14 => {
                let buffers: Vec<_> =
                    (0..c % 12).filter_map(|_| Some(self.pick(choice)?.0)).collect();
                self.pool.free_batch(buffers);
            }
            _ => match c % 6 {
                0 => self.source.acquires().fail_nth(1),
                1 => self.source.releases().fail_nth(1),
                2 => self.nic.registers().fail_nth(1 + usize::from(a % 2)),
                3 => self.nic.deregisters().fail_nth(1),
                4 => self.cache.flush(),
                _ => drop(self.pool.trim().inspect_err(expect_shortage)),
            },
        }
        Some(())
    }

    fn check(&self) {
        self.pool.check_invariants();
        let stats = self.pool.stats();
        assert_eq!(stats.live_blocks, self.live.len());
        assert_eq!(stats.requested_bytes, self.live.values().map(|live| live.size).sum());
        let free = stats.thread_cache_bytes + stats.slab_free_bytes + stats.heap_free_bytes;
        let placed = stats.live_bytes + stats.fenced_bytes + free + stats.withheld_bytes;
        assert!(placed == stats.held_bytes || !self.source.can_release(), "{stats:?}");
        assert!(stats.live_bytes + stats.fenced_bytes >= stats.requested_bytes, "{stats:?}");
        assert_eq!(stats.registered_bytes, self.nic.live_bytes());
        assert!(stats.held_bytes <= self.limit.min(self.source.live_bytes()).min(stats.peak_bytes));
    }
}

/// Runs the actions that `bytes` spell, and panics where the pool and the model differ.
pub fn run(bytes: &[u8]) {
    let Some(([setup, other, ..], actions)) = bytes.as_chunks::<4>().0.split_first() else {
        return;
    };
    let bit = |n: u8| setup >> n & 1 == 1;
    let source = MockSource::new().with_extra(if bit(0) { 300_000 } else { 0 });
    let source = if other % 8 == 0 { source.without_release() } else { source };
    let nic = MockRegistrar::new("nic").with_limits(|limits| {
        limits.max_len = if bit(1) { 1 << 18 } else { usize::MAX };
        limits.max_bytes = if bit(2) { 6 << 20 } else { usize::MAX };
        limits.overlap = false;
    });
    let limit = if bit(3) { 3 << 20 } else { 48 << 20 };
    let mut builder = Pool::builder(source.clone()).register(nic.clone()).limit(limit);
    builder = builder.sub_allocator(if bit(4) { "basic" } else { "bucket" });
    builder = if bit(5) { builder.segment_size(1 << 16).huge_size(1 << 19) } else { builder };
    builder = if bit(6) { builder.idle_limit(0) } else { builder };
    let pool = if bit(7) { builder.thread_cache_size(1 << 14) } else { builder }.build().unwrap();
    let cache = pool.thread_cache().unwrap();
    let mut model = Model { live: BTreeMap::new(), cache, reserve: None, pool, source, nic, limit };
    for (count, &action) in actions.iter().enumerate() {
        model.step(action);
        if count % 8 == 0 {
            model.check();
        }
    }

    let (source, nic, releases) = (model.source.clone(), model.nic.clone(), other % 8 != 0);
    source.releases().heal();
    nic.deregisters().heal();
    let mut survivors = Vec::new();
    while !model.live.is_empty() {
        survivors.extend(model.pick(0).filter(|_| other % 2 == 1).map(|(buffer, _)| buffer));
    }
    if survivors.is_empty() && releases {
        model.reserve = None;
        model.cache.flush();
        model.pool.trim().unwrap();
        assert_eq!((model.pool.stats().held_bytes, source.live()), (0, 0));
    }
    drop(model);
    assert!(survivors.iter().all(|buffer| nic.is_live(buffer.keys())));
    drop(survivors);
    assert_eq!(nic.live(), 0);
    assert!(!releases || source.live() == 0);
}
