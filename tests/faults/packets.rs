//! A packet reserve, from its hook to its last packet.

use pinpool::Pool;
use pinpool_sweep::fault::{self, Site, step};
use pinpool_sweep::ledger::{self, Use};

use crate::backends::{Keys, TABLES, memory, nic};
use crate::pools::Rig;
use crate::support::{KIB, discard, sweeps};

fn packets() -> Option<()> {
    let pool = || Pool::builder(memory()).register((nic(), nic())).segment_size(64 * KIB);
    let rig = Rig::new(|| pool().side_tables(TABLES).build())?;
    let hook = || fault::call(Site::Fallible("hook"), || Ok(()));
    let build = || step(|| rig.pool.packets(24 * KIB, 4).build_with(|_| hook()));
    discard(build());
    rig.audit();

    let last = build().and_then(|packets| {
        let (cache, mut burst) = (step(|| packets.cache()), packets.burst::<4>());
        let last = cache.and_then(|mut cache| {
            assert_eq!(cache.take(&mut burst, 4).unwrap(), 4);
            let range = |at| ledger::range(at, 24 * KIB);
            let used = burst.iter().map(|it| Use::block(range(it.as_ptr()), it.keys().ids()));
            drop(used.collect::<Vec<_>>());
            let last = burst.pop();
            cache.give(&mut burst).unwrap();
            discard(cache);
            last
        });
        discard((burst, packets));
        last
    });
    rig.end();
    discard(last);
    None
}

sweeps! {
    a_reserve: packets();
}
