//! Random scripts against the model, with and without a peer that scribbles.

use crate::support::*;
use pinpool_models::shm::{self as model, Tally};

fn script(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

#[test]
fn random_traffic_arrives_once_whole_and_in_order() {
    let mut tally = Tally::default();
    (0..16).for_each(|seed| model::run(&script(seed, 3000), false, &mut tally));
    assert!(tally.delivered > 8000 && tally.refused > 100, "{tally:?}");
}

#[test]
fn scribbles_cause_errors_and_nothing_worse() {
    let mut tally = Tally::default();
    (0..120).for_each(|seed| model::run(&script(seed, 1200), true, &mut tally));
    assert!(tally.corrupt > 20, "{tally:?}");
}

#[test]
fn arbitrary_bytes_can_be_attached_to() {
    let mut tally = Tally::default();
    (0..100).for_each(|seed| model::attach(&script(seed, seed as usize * 70), &mut tally));
    assert!(tally.corrupt > 20 && tally.delivered > 20, "{tally:?}");
}

#[test]
fn a_damaged_ring_ends_that_link_alone() {
    let region = region();
    let ((mut bad, mut victim), mut good) = (pair(&region), seat(&region).build().unwrap());
    bad.send(victim.id(), 0, b"12345678").unwrap();
    let after = unsafe { victim.recv().unwrap().as_ptr().add(8).cast_mut() };
    unsafe { after.write_bytes(0xff, 256) };

    let (peer, error) = next_error(&mut victim);
    assert_eq!((peer, error.kind()), (bad.id(), ErrorKind::Corrupt), "{error}");
    assert_eq!(next_error(&mut bad).1.kind(), ErrorKind::PeerGone);
    assert_eq!(kind(bad.send(victim.id(), 0, b"")), ErrorKind::PeerGone);
    good.send(victim.id(), 0, b"fine").unwrap();
    assert_eq!(next(&mut victim).1, b"fine");
}
