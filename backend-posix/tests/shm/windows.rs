//! Keys for a region's bytes, from a mock that enforces each kind of limit.

use pinpool_core::Access;
use pinpool_core::cache::Span;
use pinpool_core::lifecycle::Lifecycle;
use pinpool_core::registrar::Limits;
use pinpool_core::testing::{MockKey, MockRegistrar};
use pinpool_posix::shm::{Area, Windows};

use crate::support::*;

const MIB: usize = 1 << 20;

/// Windows of 1 MiB, and an area that covers the region from its first megabyte on.
fn rig(limits: impl FnOnce(&mut Limits)) -> (MockRegistrar, Windows<MockKey>, Area, usize) {
    let (region, nic) = (region(), MockRegistrar::new("nic").with_limits(limits));
    let area = region.area("all", 15 * MIB).unwrap();
    let windows = region.windows(nic.clone()).window_size(MIB).build().unwrap();
    let edge = MIB - region.offset_of(area.as_ptr()).unwrap() as usize;
    (nic, windows, area, edge)
}

fn part(area: &Area, start: usize, len: usize) -> Span<'_> {
    Span::from(area).slice(start..start + len).unwrap()
}

#[test]
fn loans_fragments_and_areas_share_windows_and_other_memory_is_refused() {
    let (region, nic) = (region(), MockRegistrar::new("nic"));
    let ((mut lender, pool), mut me) =
        (lender(&region), Endpoint::builder(&region).build().unwrap());
    let windows = region.windows(nic.clone()).build().unwrap();
    assert_eq!(nic.live(), 0);
    lend(&mut lender, &pool, me.id(), b"loan");
    let (mut loan, fragment) = (me.recv().unwrap().into_loan().unwrap(), me.fragment(9).unwrap());
    let (area, empty) = (region.area("area", 77).unwrap(), region.area("empty", 0).unwrap());
    let places = [(loan.as_ptr(), 4), (fragment.as_ptr(), 9), (area.as_ptr(), 77)];
    let spans = [Span::from(&mut loan), Span::from(&fragment), Span::from(&area)];
    for (span, (ptr, len)) in spans.into_iter().zip(places) {
        let guard = windows.acquire(span).unwrap();
        assert!((guard.as_ptr(), guard.len()) == (ptr, len) && guard.keys().covers(ptr, len));
    }
    assert_eq!((windows.stats().misses, nic.live()), (1, 1));

    let elsewhere = region.reopen().unwrap().find_area("area").unwrap();
    assert_eq!(kind(windows.acquire(&elsewhere)), ErrorKind::UnknownPointer);
    assert_eq!(kind(windows.acquire_pieces(b"private")), ErrorKind::UnknownPointer);
    assert_eq!(kind(windows.acquire(&empty)), ErrorKind::InvalidArgument);
    assert_eq!(kind(region.windows(()).window_size(3 * MIB).build()), ErrorKind::InvalidArgument);
    fork(|| assert_eq!(kind(windows.acquire(&area)), ErrorKind::WrongThread)).join();
    drop(windows);
    assert_eq!(nic.live(), 0);
}

#[test]
fn a_range_across_an_edge_gets_one_key_or_pieces() {
    let (_, windows, area, edge) = rig(|_| ());
    let (before, across) = (windows.acquire(part(&area, 0, 1)).unwrap(), part(&area, edge - 5, 12));
    let pieces = windows.acquire_pieces(across).unwrap();
    assert!(pieces.iter().map(|it| it.len()).eq([5, 7]) && windows.stats().regions == 2);
    let whole = windows.acquire(across).unwrap();
    assert_eq!((whole.len(), whole.segment().len(), before.segment().len()), (12, 2 * MIB, MIB));
}

#[test]
fn pins_by_address_stay_warm_and_where_they_cannot_overlap_pieces_still_work() {
    let (nic, windows, area, edge) = rig(|it| (it.by_address, it.overlap) = (true, false));
    (0..3).for_each(|_| drop(windows.acquire(part(&area, 0, 1)).unwrap()));
    assert_eq!((windows.stats().misses, nic.live()), (1, 1));
    let (held, across) = (windows.acquire(part(&area, 0, 1)).unwrap(), part(&area, edge - 5, 12));
    assert_eq!(kind(windows.acquire(across)), ErrorKind::Busy);
    assert_eq!(windows.acquire_pieces(across).unwrap().len(), 2);
    drop(held);
    assert_eq!(windows.acquire(across).unwrap().len(), 12);
    windows.trim().unwrap();
    assert_eq!(nic.live(), 0);
}

#[test]
fn small_ranges_that_are_held_do_not_spend_the_budget_on_whole_windows() {
    let (nic, windows, area, _) = rig(|it| it.max_bytes = 4 * MIB);
    let guards: Vec<_> =
        (0..15).map(|at| windows.acquire(part(&area, at * MIB, 8)).unwrap()).collect();
    assert!(guards.iter().all(|it| nic.is_live(it.keys())));
    drop(guards);
    assert_eq!(windows.acquire(part(&area, MIB / 2, 7 * MIB / 2)).unwrap().len(), 7 * MIB / 2);
    assert_eq!(kind(windows.acquire(&area)), ErrorKind::TooLarge);
}

#[test]
fn random_ranges_are_covered_within_any_limits_model_native() {
    for seed in 0..16 {
        let (nic, windows, area, _) = rig(|it| {
            it.overlap = seed & 1 == 0;
            it.max_bytes = [usize::MAX, 6 * MIB][seed >> 1 & 1];
            it.max_len = [usize::MAX, MIB][seed >> 2 & 1];
            it.max_count = [usize::MAX, 8][seed >> 3];
        });
        let (mut random, mut held) = (fastrand::Rng::with_seed(seed as u64), Vec::new());
        for _ in 0..200 {
            let (start, most) = (random.usize(..14 * MIB), 2 << random.u32(..20));
            let len = random.usize(1..most);
            let (guards, mut next) =
                (windows.acquire_pieces(part(&area, start, len)).unwrap(), start);
            for guard in &guards {
                assert_eq!(guard.as_ptr(), area.as_ptr().wrapping_add(next));
                assert!(guard.keys().covers(guard.as_ptr(), guard.len()));
                next += guard.len();
            }
            assert_eq!(next, start + len);
            held.push(guards);
            assert!(held.iter().flatten().all(|guard| nic.is_live(guard.keys())));
            if held.len() > 1 {
                drop(held.swap_remove(random.usize(..2)));
            }
        }
    }
}

#[test]
fn no_remote_key_opens_the_seats_and_none_is_given_once_the_region_has_ended() {
    let mut region = region();
    let windows = region.windows(MockRegistrar::new("nic")).access(Access::all()).build().unwrap();
    let area = region.area("area", 8).unwrap();
    let window = windows.acquire(&area).unwrap().segment();
    assert_eq!(window.len(), region.stats().capacity_bytes);
    unsafe { region.terminate() }.unwrap();
    assert_eq!(kind(windows.acquire(&area)), ErrorKind::WrongState);
}
