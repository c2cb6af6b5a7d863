//! Several registrars on one pool, as a tuple or a run-time list, and the registry.
#![cfg(not(loom))]
#![allow(clippy::undocumented_unsafe_blocks)]

mod hints;
mod lists;
mod removal;

use pinpool_models::registry as model;

#[test]
fn random_scripts_agree_with_the_model() {
    let mut blocks = 0;
    for seed in 0..60 {
        let mut script = [0; 600];
        fastrand::Rng::with_seed(seed).fill(&mut script);
        blocks += model::run(&script);
    }
    assert!(blocks > 1500, "only {blocks} allocations succeeded");
}
