//! The core's endpoints, with no operating system under them.
#![cfg(not(loom))]

use pinpool_models::endpoint::{Reached, run};

#[test]
fn random_traffic_deaths_and_panics_match_the_model() {
    let mut reached = Reached::default();
    for seed in 0..64 {
        let mut script = vec![0; 3000];
        fastrand::Rng::with_seed(seed).fill(&mut script);
        run(&script, &mut reached);
    }
    let Reached { delivered, refused, deaths, sleeps, panics, corrupt } = reached;
    assert!(delivered > 5000 && refused > 500 && sleeps > 500, "{reached:?}");
    assert!(deaths > 100 && panics > 100 && corrupt > 5, "{reached:?}");
}
