//! One pool for many io_uring rings, and requests on its buffers with no unsafe code.
//!
//! | To | Use |
//! |---|---|
//! | Pin a pool's memory once for all rings | [`RingGroup`], as the pool's registrar |
//! | Read, write, send and receive safely | A `Ring` on each thread |
//! | Receive into buffers that the kernel picks | `Ring::provide` |
//! | Bring a ring of another binding or runtime | [`RingGroup::join`], which gives a [`Member`] |
//!
//! `Ring` is there on x86-64, AArch64, RISC-V 64, LoongArch and PowerPC 64.

mod group;
mod ledger;
#[cfg(all(test, loom))]
mod loom_tests;
mod member;
// The targets for which the manifest names the `io-uring` crate.
#[cfg(any(
    target_arch = "x86_64",
    target_arch = "aarch64",
    target_arch = "riscv64",
    target_arch = "loongarch64",
    target_arch = "powerpc64",
    io_uring_skip_arch_check,
))]
mod ring;
mod shared;
mod sync;

pub use group::{RingGroup, RingGroupBuilder};
pub use ledger::{Key, RingGroupStats};
pub use member::Member;
#[cfg(any(
    target_arch = "x86_64",
    target_arch = "aarch64",
    target_arch = "riscv64",
    target_arch = "loongarch64",
    target_arch = "powerpc64",
    io_uring_skip_arch_check,
))]
pub use ring::*;
