//! pinpool's subjects for buffers in flight, beyond plain `pool.alloc`.

use bench_alloc::subjects::Subject;
use bench_alloc::subjects::pools::{Key, shared_pool, with_key};
use pinpool::{Buffer, Pool};

/// Each block comes from a random one of several pools.
pub struct Many {
    pools: Box<[Pool<Key>]>,
    random: u64,
}

impl Many {
    pub fn new(pools: usize) -> Self {
        Self { pools: (0..pools).map(|_| shared_pool()).collect(), random: 1 }
    }
}

impl Subject for Many {
    type Block = Buffer<Key>;

    #[inline(always)]
    fn alloc(&mut self, size: usize) -> Option<Self::Block> {
        // The cheapest generator, since its cost is added to both sides of the ratio.
        self.random = self.random.wrapping_mul(0xd134_2543_de82_ef95).wrapping_add(1);
        let chosen = ((self.random >> 32) * self.pools.len() as u64) >> 32;
        Some(with_key(self.pools[chosen as usize].alloc(size).ok()?))
    }

    #[inline(always)]
    fn free(&mut self, block: Self::Block) {
        drop(block);
    }
}

/// `pool.alloc_aligned` and `drop`.
pub struct Aligned<const TO: usize>(pub Pool<Key>);

impl<const TO: usize> Subject for Aligned<TO> {
    type Block = Buffer<Key>;

    #[inline(always)]
    fn alloc(&mut self, size: usize) -> Option<Self::Block> {
        Some(with_key(self.0.alloc_aligned(size, TO).ok()?))
    }

    #[inline(always)]
    fn free(&mut self, block: Self::Block) {
        drop(block);
    }
}
