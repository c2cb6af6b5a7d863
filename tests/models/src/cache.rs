//! Runs a script against a cache, and checks each answer against a shadow of the address space.

use std::ops::Range;
use std::ptr::without_provenance;

use pinpool_core::cache::{Cache, Guards, Policy, Span};
use pinpool_core::registrar::Limits;
use pinpool_core::testing::{MockKey, MockRegistrar};
use pinpool_core::{Access, ErrorKind, Registrar};

const PAGE: usize = 4096;
const PAGES: usize = 48;
const BASE: usize = 0x1000_0000;
const RIGHTS: [Access; 4] = [
    Access::LOCAL_WRITE,
    Access::LOCAL_WRITE,
    Access::empty(),
    Access::LOCAL_WRITE.union(Access::REMOTE_WRITE),
];

/// What the scripts came across.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    pub foreseen_hits: u64,
    pub merges: u64,
    pub evictions: u64,
    pub invalidations: u64,
    pub splits: u64,
    pub refusals: u64,
}

struct Shadow<'a> {
    cache: &'a Cache<MockKey>,
    nic: MockRegistrar,
    limits: Limits,
    policy: Policy,
    budget: (usize, usize),
    /// When each page was last mapped afresh. Keys carry the time at which they were made.
    mapped_at: [u64; PAGES],
    now: u64,
    held: Vec<Guards<'a, MockKey>>,
    remote_asks: Vec<Range<usize>>,
    may_persist: bool,
}

fn span<'a>(range: &Range<usize>) -> Span<'a> {
    // SAFETY: the mock never touches memory.
    unsafe { Span::from_raw(without_provenance(range.start), range.len()) }
}

fn pages(addr: usize, len: usize) -> Range<usize> {
    (addr - BASE) / PAGE..(addr + len - BASE).div_ceil(PAGE)
}

impl Shadow<'_> {
    fn is_fresh(&self, key: &MockKey, addr: usize, len: usize) -> bool {
        self.mapped_at[pages(addr, len)].iter().all(|&time| time <= key.generation)
    }

    fn is_held(&self, key: &MockKey) -> bool {
        self.held.iter().flatten().any(|guard| guard.keys() == key)
    }

    fn check_key(&self, key: &MockKey, ptr: *const u8, len: usize, access: Access) {
        assert!(self.nic.is_live(key) && key.covers(ptr, len) && key.access.contains(access));
        assert!(self.is_fresh(key, ptr.addr(), len), "a stale key: {key:?}");
    }

    /// An idle registration whose memory is as it was must be hit.
    fn must_hit(&self, range: &Range<usize>, access: Access) -> bool {
        self.cache.stats().withheld_bytes == 0
            && self.nic.keys().iter().any(|key| {
                key.covers(without_provenance(range.start), range.len())
                    && key.access.contains(access)
                    && self.is_fresh(key, key.addr, key.len)
                    && !self.is_held(key)
            })
    }

    fn acquire_one(&mut self, range: Range<usize>, access: Access, tally: &mut Tally) {
        let (must_hit, calls) = (self.must_hit(&range, access), self.nic.registers().calls());
        let looked_up = self.cache.lookup(span(&range), access).map(|guard| *guard.keys());
        assert_eq!(self.nic.registers().calls(), calls, "a look-up registered");
        assert!(looked_up.is_some() || !must_hit, "{range:x?} is cached, and was not found");
        tally.foreseen_hits += u64::from(must_hit);
        let failures = self.failures();
        match self.cache.acquire(span(&range), access) {
            Ok(guard) => {
                assert_eq!((guard.as_ptr().addr(), guard.len()), (range.start, range.len()));
                self.check_key(guard.keys(), guard.as_ptr(), guard.len(), access);
                assert_eq!(looked_up.is_some(), self.nic.registers().calls() == calls);
            }
            Err(error) => {
                assert!(looked_up.is_none(), "{error}");
                let is_free = self.held.is_empty() && !self.may_persist;
                self.check_refusal(error.kind(), &[range], is_free, failures, tally);
            }
        }
    }

    fn acquire_batch(&mut self, ranges: &[Range<usize>], access: Access, tally: &mut Tally) {
        let (before, failures) = (self.nic.keys(), self.failures());
        match self.cache.acquire_batch(ranges.iter().map(span), access) {
            Ok(guards) => {
                let mut pieces = guards.iter();
                for range in ranges {
                    let mut next = range.start;
                    while next < range.end {
                        let piece = pieces.next().expect("a range was cut short");
                        assert_eq!(piece.as_ptr().addr(), next);
                        self.check_key(piece.keys(), piece.as_ptr(), piece.len(), access);
                        next += piece.len();
                    }
                    assert_eq!(next, range.end);
                }
                assert!(pieces.next().is_none());
                tally.splits += u64::from(guards.len() > ranges.len());
                self.held.push(guards);
            }
            Err(error) => {
                // The batch's own pieces are held while it runs, so they can be in its way.
                self.check_refusal(error.kind(), ranges, false, failures, tally);
                let is_undone = self.nic.keys().iter().all(|key| before.contains(key));
                assert!(is_undone || self.cache.stats().withheld_bytes != 0, "{error}");
            }
        }
    }

    fn failures(&self) -> usize {
        self.nic.registers().failures() + self.nic.deregisters().failures()
    }

    fn check_refusal(
        &self,
        kind: ErrorKind,
        ranges: &[Range<usize>],
        is_all_idle: bool,
        failures: usize,
        tally: &mut Tally,
    ) {
        tally.refusals += 1;
        if self.failures() != failures || self.cache.stats().withheld_bytes != 0 {
            return;
        }
        let longest = ranges.iter().map(|r| pages(r.start, r.len()).len() * PAGE).max().unwrap();
        let is_right = match kind {
            ErrorKind::TooLarge => longest > self.limits.max_len.min(self.budget.0),
            ErrorKind::Exhausted => !is_all_idle || longest > self.limits.max_bytes,
            ErrorKind::Busy => !is_all_idle && !self.limits.overlap,
            _ => false,
        };
        assert!(is_right, "{kind:?} for {ranges:x?}");
    }

    fn remap(&mut self, range: Range<usize>) {
        let gone = pages(range.start, range.len());
        self.cache.invalidate(without_provenance(BASE + gone.start * PAGE), gone.len() * PAGE);
        self.now += 1;
        self.nic.set_generation(self.now);
        self.mapped_at[gone].fill(self.now);
    }

    fn flush(&self, trims: bool) {
        let result = if trims { self.cache.trim() } else { self.cache.flush() };
        assert_eq!(result.is_err(), self.cache.stats().withheld_bytes != 0);
        for key in self.nic.keys().iter().filter(|key| result.is_ok() && !self.is_held(key)) {
            assert!(self.is_fresh(key, key.addr, key.len), "{key:?} is dead, and still pinned");
            let is_evictable = trims || self.policy == Policy::DeregisterOnRelease;
            assert!(self.may_persist || !is_evictable, "{key:?} is idle, and still pinned");
        }
    }

    fn check(&self) {
        let stats = self.cache.stats();
        if self.limits.by_address && !self.may_persist && stats.withheld_bytes == 0 {
            assert!(self.nic.keys().iter().all(|key| self.is_held(key)), "an idle pin by address");
        }
        assert_eq!((stats.regions, stats.pinned_bytes), (self.nic.live(), self.nic.live_bytes()));
        assert!(stats.pinned_bytes <= self.budget.0 && stats.regions <= self.budget.1);
        assert!(self.held.iter().flatten().all(|guard| self.nic.is_live(guard.keys())));
        for key in self.nic.keys().iter().filter(|key| key.access.is_remote()) {
            let was_asked = |ask: &Range<usize>| {
                ask.start / self.limits.align * self.limits.align <= key.addr
                    && key.addr + key.len <= ask.end.next_multiple_of(self.limits.align)
            };
            assert!(self.remote_asks.iter().any(was_asked), "remote access was widened: {key:?}");
        }
    }
}

/// Panics where the cache and the shadow disagree.
pub fn run(script: &[u8], tally: &mut Tally) {
    let Some((&[shape, sizes], script)) = script.split_first_chunk() else { return };
    let pick = |bits: u8, shift: u8, of: [usize; 4]| of[usize::from(bits >> shift & 3)];
    let nic = MockRegistrar::new("nic").with_limits(|limits| {
        limits.overlap = shape & 1 == 0;
        limits.by_address = shape >> 5 == 7 || shape >> 4 == 0;
        limits.align = pick(shape, 1, [1, 1, 64, PAGE]);
        limits.max_len = pick(shape, 3, [usize::MAX, usize::MAX, 4 * PAGE, 3 * PAGE]);
        limits.max_count = pick(sizes, 0, [usize::MAX, usize::MAX, usize::MAX, 5]);
        limits.max_bytes = pick(sizes, 2, [usize::MAX, usize::MAX, usize::MAX, 20 * PAGE]);
    });
    let policy = match shape >> 5 {
        0 => Policy::Persistent,
        1 => Policy::DeregisterOnRelease,
        _ => Policy::LeavePinned,
    };
    let budget = (pick(sizes, 4, [6, 24, 64, 999]) * PAGE, pick(sizes, 6, [3, 8, 999, 999]));
    // SAFETY: `remap` invalidates, and there is no peer.
    let builder = unsafe { Cache::builder(nic.clone()).explicit().remote_access() };
    let builder = builder.policy(policy).max_bytes(budget.0).max_regions(budget.1);
    let cache = builder.merge_limit(8 * PAGE).build().unwrap();
    let mut shadow = Shadow {
        cache: &cache,
        nic: nic.clone(),
        limits: nic.limits(),
        policy,
        budget,
        mapped_at: [0; PAGES],
        now: 0,
        held: Vec::new(),
        remote_asks: Vec::new(),
        may_persist: policy == Policy::Persistent,
    };
    let range = |place: u8, size: u8| {
        let start = BASE + usize::from(place) * 640;
        start..start + 1 + ((usize::from(size) * 120) >> (size % 4 * 2))
    };
    for &[op, place, size, more] in script.as_chunks().0.iter().take(500) {
        let (first, access) = (range(place, size), RIGHTS[usize::from(more % 4)]);
        let both = [first.clone(), range(more, size / 2)];
        if access.is_remote() {
            shadow.remote_asks.extend(both.clone());
        }
        match op % 32 {
            0..=11 => shadow.acquire_one(first, access, tally),
            12..=14 => shadow.acquire_batch(&both[..1], access, tally),
            15 => shadow.acquire_batch(&both, access, tally),
            16..=22 if !shadow.held.is_empty() => {
                drop(shadow.held.swap_remove(usize::from(place) % shadow.held.len()));
            }
            23..=26 => shadow.remap(first),
            27 => shadow.flush(more < 64),
            28 if more < 40 => shadow.may_persist |= cache.persist(span(&first), access).is_ok(),
            29 => drop(cache.unpersist(without_provenance(first.start), first.len())),
            30 if more < 80 => nic.registers().fail_nth(1 + usize::from(size % 3)),
            31 if more < 40 => nic.deregisters().fail_nth(1 + usize::from(size % 3)),
            _ => {}
        }
        shadow.check();
    }
    let stats = cache.stats();
    tally.merges += stats.merges;
    tally.evictions += stats.evictions;
    tally.invalidations += stats.invalidations;
    nic.deregisters().heal();
    drop(shadow);
    drop(cache);
    assert_eq!(nic.live(), 0);
}
