//! A fixed number of live blocks, of which one is replaced at each step.

use std::sync::Arc;

use harness::Samples;

use super::{Sizes, keep};
use crate::subjects::{Block, Subject};

#[derive(Clone, Copy)]
pub struct Step {
    slot: u32,
    size: u32,
}

/// The steps, drawn beforehand. There are too many for a branch predictor to learn.
#[derive(Clone)]
pub struct Script {
    live: usize,
    steps: Arc<[Step]>,
}

impl Script {
    /// Each step replaces a block at random.
    pub fn new(sizes: Sizes, live: usize) -> Self {
        let mut rng = fastrand::Rng::with_seed(1);
        let step = |_| Step { slot: rng.u32(..live as u32), size: sizes.draw(&mut rng) as u32 };
        Self { live, steps: (0..(16 * live).max(1 << 18)).map(step).collect() }
    }

    /// Each step replaces the oldest block.
    pub fn queue(sizes: Sizes, live: usize) -> Self {
        let mut rng = fastrand::Rng::with_seed(1);
        let step = |n| Step { slot: (n % live) as u32, size: sizes.draw(&mut rng) as u32 };
        Self { live, steps: (0..(1usize << 18).next_multiple_of(live)).map(step).collect() }
    }
}

pub struct Churn<S: Subject> {
    pub subject: S,
    blocks: Vec<S::Block>,
    steps: Arc<[Step]>,
    position: usize,
}

impl<S: Subject> Churn<S> {
    /// Allocates the live blocks. The script will be followed from step `start`.
    pub fn new(mut subject: S, script: &Script, start: usize) -> Self {
        let first = script.steps.iter().rev().take(script.live);
        let blocks = first.map(|step| subject.must_alloc(step.size as usize)).collect();
        let steps = script.steps.clone();
        Self { subject, blocks, position: start % steps.len(), steps }
    }

    /// Takes `ops` steps. `replace` gets the old block and the new one's size, and must not unwind.
    #[inline(always)]
    pub fn run(&mut self, ops: u64, mut replace: impl FnMut(&mut S, S::Block, usize) -> S::Block) {
        let (blocks, mut left) = (self.blocks.as_mut_ptr(), ops as usize);
        while left > 0 {
            let steps = &self.steps[self.position..self.steps.len().min(self.position + left)];
            for step in steps {
                // SAFETY: the script's slots are below `live`, and the slot is filled again.
                unsafe {
                    let slot = blocks.add(step.slot as usize);
                    slot.write(replace(&mut self.subject, slot.read(), step.size as usize));
                }
            }
            left -= steps.len();
            self.position = (self.position + steps.len()) % self.steps.len();
        }
    }

    #[inline(never)]
    fn churn<const TOUCH: bool>(&mut self, ops: u64) {
        self.run(ops, |subject, old, size| {
            subject.free(old);
            let mut block = subject.must_alloc(size);
            if TOUCH {
                // SAFETY: no size is below 16, and only subjects with real memory are touched.
                unsafe { block.address().cast::<[u64; 2]>().write_unaligned([size as u64; 2]) };
            }
            keep(block.address());
            block
        });
    }

    /// What times a round. With `touch`, each new block's first 16 bytes are written.
    pub fn rounds(mut self, touch: bool) -> impl FnMut(u64) -> f64 {
        let churn = if touch { Self::churn::<true> } else { Self::churn::<false> };
        move |ops| harness::time(ops, || churn(&mut self, ops))
    }

    /// The time of each allocation and of each free, once the subject has settled.
    pub fn samples(mut self, ops: u64) -> [Samples; 2] {
        self.churn::<false>(ops);
        let [mut allocs, mut frees] = [(); 2].map(|()| Samples::with_capacity(ops as usize));
        self.run(ops, |subject, old, size| {
            frees.time(|| subject.free(old));
            allocs.time(|| subject.must_alloc(size))
        });
        [allocs, frees]
    }
}

impl<S: Subject> Drop for Churn<S> {
    fn drop(&mut self) {
        self.blocks.drain(..).for_each(|block| self.subject.free(block));
    }
}
