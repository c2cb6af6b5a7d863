//! Runs a script of bytes on a registry, and checks each step against what the rules say.

use pinpool_core::ErrorKind;
use pinpool_core::lifecycle::Lifecycle;
use pinpool_core::registry::{Hints, Registry};
use pinpool_core::testing::{MockKey, MockRegistrar, MockSource};

const NAMES: [&str; 7] = ["nic0", "nic1", "nic2", "nic3", "heap0", "heap1", "unknown"];
/// The registrars come first in `NAMES`, and the even ones opt in.
const NICS: usize = 4;

struct Block {
    ptr: *mut u8,
    len: usize,
    /// The registrars named, or `None` if nothing was.
    named: Option<Vec<usize>>,
}

struct World {
    registry: Registry,
    nics: [MockRegistrar; NICS],
    heaps: [MockSource; 2],
    entered: [bool; NAMES.len()],
    default_heap: Option<usize>,
    /// The registrar that fails at present.
    broken: Option<usize>,
    blocks: Vec<Block>,
}

impl World {
    fn enter(&mut self, index: usize) {
        let (name, registry) = (NAMES[index], &self.registry);
        let outcome = match self.nics.get(index) {
            Some(nic) if index.is_multiple_of(2) => {
                registry.add_default_registrar(name, nic.clone())
            }
            Some(nic) => registry.add_registrar(name, nic.clone()),
            None => registry.add_source(name, self.heaps[index - NICS].clone()),
        };
        let expected =
            std::mem::replace(&mut self.entered[index], true).then_some(ErrorKind::AlreadyExists);
        assert_eq!(outcome.err().map(|error| error.kind()), expected);
    }

    fn set_broken(&mut self, broken: Option<usize>) {
        self.nics.iter().for_each(|nic| nic.registers().heal());
        broken.inspect(|&nic| self.nics[nic].registers().fail_from(1));
        self.broken = broken;
    }

    fn held(&self) -> Vec<usize> {
        let nics = self.nics.iter().map(MockRegistrar::live_bytes);
        nics.chain(self.heaps.iter().map(MockSource::live_bytes)).collect()
    }

    fn alloc(&mut self, len: usize, picks: &[usize], lazy: bool) -> bool {
        let names: Vec<_> = picks.iter().map(|&pick| NAMES[pick]).collect();
        let (nics, heaps): (Vec<_>, Vec<_>) = picks.iter().partition(|&&pick| pick < NICS);
        let (before, calls) =
            (self.held(), self.nics.each_ref().map(|nic| nic.registers().calls()));
        let outcome = self.registry.alloc(len, Hints::new().names(&names).lazy(lazy).align(64));
        let is_sensible = picks.iter().all(|&pick| self.entered[pick])
            && heaps.iter().all(|&heap| heap == heaps[0]);
        if lazy {
            assert_eq!(self.nics.each_ref().map(|nic| nic.registers().calls()), calls);
        }
        let Ok(ptr) = outcome else {
            assert!(!is_sensible || self.broken.is_some_and(|nic| nics.contains(&nic)));
            // A pool that is refused may release idle segments.
            assert!(self.held().iter().zip(before).all(|(&now, before)| now <= before));
            return false;
        };
        assert!(is_sensible && ptr.addr().get().is_multiple_of(64));
        let (ptr, addr) = (ptr.as_ptr(), ptr.addr().get());
        let holds = |heap: &MockSource| {
            heap.segments().iter().any(|s| addr >= s.addr() && addr + len <= s.addr() + s.len())
        };
        assert_eq!(
            self.heaps.iter().position(holds),
            heaps.first().map(|heap| heap - NICS).or(self.default_heap)
        );
        let apart =
            |other: &Block| addr + len <= other.ptr.addr() || other.ptr.addr() + other.len <= addr;
        assert!(self.blocks.iter().all(apart));
        let block = Block { ptr, len, named: (!picks.is_empty()).then_some(nics) };
        if !lazy {
            self.check_keys(&block, false);
        }
        self.blocks.push(block);
        true
    }

    fn check_keys(&self, block: &Block, catch_up: bool) {
        let segment = self.registry.lookup(block.ptr.wrapping_add(block.len - 1)).unwrap();
        let Ok(keys) = (if catch_up { segment.try_keys() } else { Ok(segment.keys()) }) else {
            return assert!(block.named.as_ref().unwrap().contains(&self.broken.unwrap()));
        };
        for (index, nic) in self.nics.iter().enumerate() {
            let key = keys.get::<MockKey>(NAMES[index]);
            assert!(key.is_none_or(|key| nic.is_live(key) && key.covers(block.ptr, block.len)));
            let skipped = keys.skipped().any(|(name, _)| name == NAMES[index]);
            match &block.named {
                Some(named) => assert!(key.is_some() == named.contains(&index) && !skipped),
                None => assert_eq!(
                    key.is_some() != skipped,
                    self.entered[index] && index.is_multiple_of(2)
                ),
            }
        }
    }

    fn free(&mut self, index: usize) {
        let block = self.blocks.swap_remove(index);
        assert!(unsafe { self.registry.free(block.ptr.wrapping_add(1)) }.is_err());
        unsafe { self.registry.free(block.ptr) }.unwrap();
        assert!(unsafe { self.registry.free(block.ptr) }.is_err());
    }

    fn checkpoint(&mut self) {
        unsafe { self.registry.checkpoint() }.unwrap();
        assert!(self.nics.iter().all(|nic| nic.live() == 0));
        if unsafe { self.registry.restart() }.is_err() {
            assert!(self.broken.is_some() && self.nics.iter().all(|nic| nic.live() == 0));
            self.set_broken(None);
            unsafe { self.registry.restart() }.unwrap();
        }
    }
}

/// Returns how many allocations succeeded.
pub fn run(script: &[u8]) -> usize {
    let mut world = World {
        registry: Registry::builder().segment_size(64 << 10).build(),
        nics: std::array::from_fn(|index| MockRegistrar::new(NAMES[index])),
        heaps: [MockSource::new(), MockSource::new()],
        entered: [false; _],
        default_heap: None,
        broken: None,
        blocks: Vec::new(),
    };
    let mut allocations = 0;
    for step in script.as_chunks::<4>().0.iter().take(500) {
        let [action, a, b, c] = step.map(usize::from);
        let chosen = (a + b * 256).checked_rem(world.blocks.len());
        match (action % 16, chosen) {
            (0 | 1, _) => world.enter(a % (NAMES.len() - 1)),
            (2, _) => world.set_broken(Some(a % 8).filter(|&nic| nic < NICS)),
            (3, _) => {
                let is_source = world.entered[a % NAMES.len()] && a % NAMES.len() >= NICS;
                assert_eq!(
                    world.registry.set_default_source(NAMES[a % NAMES.len()]).is_ok(),
                    is_source
                );
                world.default_heap =
                    is_source.then(|| a % NAMES.len() - NICS).or(world.default_heap);
            }
            (4, _) if a < 64 => world.checkpoint(),
            (4, _) => drop(world.registry.trim().unwrap()),
            (5..=7, Some(index)) => world.free(index),
            (8 | 9, Some(index)) => world.check_keys(&world.blocks[index], true),
            _ => {
                let picks = [b, b / 7, c].map(|pick| pick % NAMES.len());
                let len = (a + 1) << (action / 16 % 11);
                allocations += usize::from(world.alloc(len, &picks[..c / 8 % 4], c >= 192));
            }
        }
        assert_eq!(world.registry.stats().live_blocks, world.blocks.len());
    }
    unsafe { world.registry.terminate() }.unwrap();
    assert!(world.held().iter().all(|&bytes| bytes == 0) && world.registry.stats().held_bytes == 0);
    allocations
}
