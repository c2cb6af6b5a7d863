//! The work that each subject is given. Every loop is compiled once for each subject.

#[cfg(feature = "peers")]
pub mod c_pair;
pub mod churn;
pub mod threads;
pub mod waste;

use crate::subjects::{Block, Subject};

/// Sizes that are uniform in their logarithm.
#[derive(Clone, Copy)]
pub struct Sizes {
    pub least: usize,
    pub most: usize,
}

pub const SMALL: Sizes = Sizes { least: 16, most: 4 << 10 };
pub const LARGE: Sizes = Sizes { least: 4 << 10, most: 1 << 20 };

impl Sizes {
    fn draw(self, rng: &mut fastrand::Rng) -> usize {
        (self.least as f64 * self.span().powf(rng.f64())) as usize
    }

    fn span(self) -> f64 {
        self.most as f64 / self.least as f64
    }

    pub fn mean(self) -> usize {
        ((self.most - self.least) as f64 / self.span().ln()) as usize
    }
}

/// Makes the compiler assume that `address` is used, and that any memory may have changed.
#[inline(always)]
pub fn keep(address: *mut u8) {
    // SAFETY: it emits no instruction.
    unsafe { std::arch::asm!("/* {0} */", in(reg) address, options(nostack, preserves_flags)) }
}

/// Allocates and frees `SIZE` bytes.
pub fn pair<const SIZE: usize>(mut subject: impl Subject) -> impl FnMut(u64) -> f64 {
    #[inline(never)]
    fn pairs<const SIZE: usize>(subject: &mut impl Subject, ops: u64) {
        for _ in 0..ops {
            let mut block = subject.must_alloc(SIZE);
            keep(block.address());
            subject.free(block);
        }
    }
    move |ops| harness::time(ops, || pairs::<SIZE>(&mut subject, ops))
}
