//! The registry, whose records come from the global allocator.

use pinpool::Error;
use pinpool::lifecycle::Event;
use pinpool::registry::{Hints, Registry};
use pinpool_sweep::fault::{self, Reentry, attempt, inside, step};
use pinpool_sweep::ledger::{self, Use};

use crate::backends::{Keys, Transfer, memory, nic};
use crate::support::{KIB, Shelf, checkpoint, discard, notify, sweeps};

/// A raw block, which is freed when this is dropped.
struct Raw {
    used: Option<Use>,
    ptr: *mut u8,
    registry: Registry,
}

impl Raw {
    fn new(registry: &Registry, size: usize, hints: Hints<'_>) -> Result<Self, Error> {
        let ptr = registry.alloc(size, hints)?.as_ptr();
        let mut this = Self { used: None, ptr, registry: registry.clone() };
        let keys = registry.lookup(ptr)?.try_keys()?.ids();
        this.used = Some(Use::block(ledger::range(ptr, size), keys));
        Ok(this)
    }
}

impl Drop for Raw {
    fn drop(&mut self) {
        self.used = None;
        unsafe { self.registry.free(self.ptr) }.unwrap();
    }
}

fn scenario() -> Option<()> {
    let mut registry = Registry::builder().segment_size(64 * KIB).build();
    let (blocks, handle) = (Shelf::new(), Shelf::new());
    step(|| registry.add_source("host", memory()))?;
    registry.set_default_source("host").unwrap();
    step(|| registry.add_default_registrar("nic", nic()))?;
    step(|| registry.add_registrar("pair", (nic(), nic())))?;

    handle.put([registry.clone()]);
    let (kept, same) = (blocks.clone(), handle.clone());
    fault::on_call_back(move |reentry| match (reentry, same.first()) {
        (Reentry::Take, Some(registry)) => {
            inside(registry.add_default_registrar("late", nic()));
            for names in [&[][..], &["nic", "pair"], &["late"]] {
                kept.put(inside(Raw::new(&registry, 60 * KIB, Hints::new().names(names))));
            }
            registry.stats();
        }
        (Reentry::GiveBack, Some(registry)) => {
            kept.clear();
            inside(registry.trim());
        }
        (_, None) => {}
    });
    let alloc = |hints: &dyn Fn() -> Hints<'static>| step(|| Raw::new(&registry, 1000, hints()));
    blocks.put(alloc(&Hints::new));
    blocks.put(alloc(&|| Hints::new().names(&["nic", "pair"])));
    blocks.put(alloc(&|| Hints::new().names(&["pair"]).lazy(true)));
    step(|| registry.add_default_registrar("second", nic()));
    let block = alloc(&Hints::new);

    checkpoint(&mut registry);
    if let Some(block @ Raw { used: Some(used), .. }) = &block {
        step(|| Transfer::start(used, |transfer| registry.fence(block.ptr, transfer)));
    }
    discard(block);
    blocks.clear();
    attempt(|| registry.poll());
    step(|| registry.trim());
    let stats = fault::paused(|| {
        blocks.clear();
        _ = (registry.poll(), registry.trim());
        registry.stats()
    });
    ledger::audit_pools(stats.held_bytes, stats.withheld_bytes);

    step(|| registry.alloc(1000, Hints::new().names(&["pair"])));
    fault::ending();
    handle.clear();
    blocks.clear();
    ledger::end_uses();
    notify(&mut registry, Event::Terminate)
}

sweeps! {
    a_registry: scenario();
}
