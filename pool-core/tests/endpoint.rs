//! The core's endpoints, with no operating system under them.
#![cfg(not(loom))]

use pinpool_models::endpoint::{Reached, run};

#[test]
fn random_traffic_deaths_and_panics_match_the_model() {
    let mut reached = Reached::default();
    for seed in 0..32 {
        let mut script = vec![0; 3000];
        fastrand::Rng::with_seed(seed).fill(&mut script);
        run(&script, &mut reached);
    }
    let Reached { delivered, refused, deaths, sleeps, panics, corrupt } = reached;
    assert!(delivered > 2500 && refused > 250 && sleeps > 250, "{reached:?}");
    assert!(deaths > 50 && panics > 50 && corrupt > 0, "{reached:?}");
}
