//! Bytes of a shared region that move through the keys of its windows.

use pinpool::cache::Span;
use pinpool::ibverbs::{Verbs, VerbsExt};
use pinpool::shm::{Endpoint, Region};
use pinpool::{Access, Pool};

use crate::{domain, pool, random};
use queue_pair::QueuePair;

#[test]
#[ignore = "needs the guest"]
fn guest_a_reader_sends_a_loan_and_a_remote_peer_reaches_an_area_across_windows() {
    const WINDOW: usize = 64 << 10;
    let (here, there) = (domain(), domain());
    let (ours, theirs) = QueuePair::connected(&here, &there).unwrap();
    let (far, region) = (pool(&there, Access::all()), Region::builder(16 << 20).build().unwrap());
    let windows = |access| {
        let builder = region.windows(Verbs::new(&here)).window_size(WINDOW);
        builder.max_bytes(8 * WINDOW).access(access).build().unwrap()
    };
    let (local, remote) = (windows(Access::default()), windows(Access::all()));

    let lenders = region.reopen().unwrap();
    let [mut lender, mut reader] =
        [&lenders, &region].map(|it| Endpoint::builder(it).build().unwrap());
    let (lent, mut loans) = (Pool::builder(lenders).build().unwrap(), Vec::new());
    for len in [1, 4097, 100_000, 200_000, 300_000] {
        let (bytes, target, mut buffer) =
            (random(&far, len), random(&far, len), lent.alloc(len).unwrap());
        buffer.extend_from_slice(&bytes).unwrap();
        lender.hand_over(reader.id(), 0, buffer).unwrap();
        let loan = reader.recv().unwrap().into_loan().unwrap();
        let guard = local.acquire(&loan).unwrap();
        unsafe { ours.write(guard.sge().unwrap(), &target.remote().unwrap()) }.unwrap();
        assert!(*target == *bytes);
        drop(guard);
        loans.push(loan);
    }
    assert!(local.stats().evictions > 0);

    let (area, source) = (region.area("area", 4 * WINDOW).unwrap(), random(&far, 2 * WINDOW));
    let part = Span::from(&area).slice(100..100 + source.len()).unwrap();
    let guard = remote.acquire(part).unwrap();
    unsafe { theirs.write(source.sge().unwrap(), &guard.remote().unwrap()) }.unwrap();
    assert!(area.to_vec()[100..][..source.len()] == *source);

    // By default a window gives a remote peer no rights.
    let guard = local.acquire(part).unwrap();
    assert!(unsafe { theirs.write(source.sge().unwrap(), &guard.remote().unwrap()) }.is_err());
}
