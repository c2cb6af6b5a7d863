//! Ranges that one registration cannot hold, and batches.

use pinpool_core::ErrorKind;
use pinpool_core::cache::Guards;

use super::*;

const MIB: usize = 1 << 20;

fn shape(pieces: &Guards<'_, MockKey>) -> Vec<(usize, usize)> {
    assert!(pieces.iter().all(|piece| piece.keys().covers(piece.as_ptr(), piece.len())));
    pieces.iter().map(|piece| (piece.as_ptr().addr() - BASE, piece.len())).collect()
}

fn no_overlaps() -> (MockRegistrar, Cache<MockKey>) {
    let gpu = MockRegistrar::new("gpu").with_limits(|l| (l.overlap, l.align) = (false, PAGE));
    (gpu.clone(), builder(gpu).build().unwrap())
}

#[test]
fn a_range_above_the_largest_size_comes_back_as_pieces() {
    let nic = MockRegistrar::new("nic").with_limits(|limits| limits.max_len = 2 * MIB);
    let cache = builder(nic.clone()).build().unwrap();
    let error = cache.acquire(bytes(0, 5 * MIB), LOCAL).unwrap_err();
    assert_eq!((error.kind(), error.limit()), (ErrorKind::TooLarge, Some(2 << 20)));

    let whole = cache.acquire_pieces(bytes(0, 5 * MIB), LOCAL).unwrap();
    assert_eq!(shape(&whole), [(0, 2 * MIB), (2 * MIB, 2 * MIB), (4 * MIB, MIB)]);
    assert_eq!(cache.lookup(bytes(5 * MIB - 1, 1), LOCAL).unwrap().keys(), whole[2].keys());
    let across = cache.acquire_pieces(bytes(2 * MIB - PAGE, 2 * PAGE), LOCAL).unwrap();
    assert_eq!(shape(&across), [(2 * MIB - PAGE, PAGE), (2 * MIB, PAGE)]);
    assert_eq!((across[0].keys(), across[1].keys()), (whole[0].keys(), whole[1].keys()));
    assert_eq!(nic.live(), 3);
}

#[test]
fn held_overlaps_are_shared_as_pieces_where_the_registrar_cannot_overlap() {
    let (gpu, cache) = no_overlaps();
    let (first, again) = (hold(&cache, 2, 2), hold(&cache, 2, 2));
    assert_eq!(cache.acquire(pages(3, 2), LOCAL).unwrap_err().kind(), ErrorKind::Busy);
    let around = cache.acquire_pieces(pages(1, 4), LOCAL).unwrap();
    assert_eq!(shape(&around), [(PAGE, PAGE), (2 * PAGE, 2 * PAGE), (4 * PAGE, PAGE)]);
    assert_eq!(around[1].keys(), first.keys());
    drop((first, again, around));

    // Once they are idle, one registration takes their place.
    touch(&cache, 1, 3);
    touch(&cache, 3, 2);
    assert_eq!((registered(&gpu), gpu.registers().failures()), (vec![(1, 4)], 0));
}

#[test]
fn an_invalidated_overlap_is_busy_while_it_is_held() {
    let (gpu, cache) = no_overlaps();
    let old = hold(&cache, 0, 4);
    cache.invalidate(at(3 * PAGE), PAGE);
    assert_eq!(cache.acquire_pieces(pages(3, 1), LOCAL).unwrap_err().kind(), ErrorKind::Busy);
    drop(old);
    touch(&cache, 3, 1);
    assert_eq!(registered(&gpu), [(3, 1)]);
}

#[test]
fn a_range_that_someone_else_pinned_is_refused_and_left_alone() {
    let (gpu, cache) = no_overlaps();
    let other = builder(gpu.clone()).build().unwrap();
    let theirs = touch(&other, 0, 2);
    assert_eq!(cache.acquire(pages(1, 2), LOCAL).unwrap_err().kind(), ErrorKind::AlreadyExists);
    drop(cache);
    assert_eq!(gpu.keys(), [theirs]);
}

#[test]
fn a_batch_is_all_or_nothing_whichever_registrar_fails_wherever() {
    let nics = ["nic0", "nic1", "nic2", "cuda"].map(MockRegistrar::new);
    let cache = builder(<(_, _, _, _)>::from(nics.clone())).build().unwrap();
    drop(hold(&cache, 10, 1));
    let batch = [pages(0, 1), pages(10, 1), pages(20, 1), pages(30, 1)];
    for (nic, position) in nics.iter().flat_map(|nic| (1..=3).map(move |n| (nic, n))) {
        nic.registers().set_kind(ErrorKind::Backend);
        nic.registers().fail_nth(position);
        assert_eq!(cache.acquire_batch(batch, LOCAL).unwrap_err().backend(), Some(nic.name()));
        assert!(nics.iter().all(|nic| registered(nic) == [(10, 1)]));
    }
    assert_eq!(cache.acquire_batch(batch, LOCAL).unwrap().len(), 4);
}

#[test]
fn strided_pieces_are_the_longest_that_end_between_blocks() {
    let mut random = fastrand::Rng::with_seed(7);
    let (mut served, mut refused) = (0, 0);
    for _ in 0..500 {
        let (overlap, align, max_len) = (random.bool(), 1 << random.u32(..7), 1024);
        let nic = MockRegistrar::new("nic")
            .with_limits(|l| (l.overlap, l.align, l.max_len) = (overlap, align, max_len));
        let cache = builder(nic.clone()).page_size(1).build().unwrap();
        let (start, stride) = (8 * random.usize(..20), 8 * random.usize(1..140));
        let end = start + random.usize(1..6000);
        let (mut expected, mut from) = (Some(vec![]), start);
        while let Some(pieces) = expected.as_mut().filter(|_| from < end) {
            let fits = |&to: &usize| to.next_multiple_of(align) - from / align * align <= max_len;
            let may_end = |&to: &usize| to == end || overlap || to.is_multiple_of(align);
            let ends = (from + stride..end).step_by(stride).chain([end]);
            match ends.filter(fits).rfind(may_end) {
                Some(to) => pieces.push((from, to - std::mem::replace(&mut from, to))),
                None => expected = None,
            }
        }
        let pieces = cache.acquire_strided(bytes(start, end - start), stride, LOCAL);
        assert_eq!(pieces.as_ref().ok().map(shape), expected);
        assert!(pieces.is_ok() || nic.live() == 0);
        *(if pieces.is_ok() { &mut served } else { &mut refused }) += 1;
    }
    assert!(served > 300 && refused > 20, "{served} {refused}");
}

#[test]
fn a_stride_that_cannot_be_kept_is_refused() {
    let gpu = MockRegistrar::new("gpu")
        .with_limits(|l| (l.overlap, l.align, l.max_len) = (false, PAGE, 4 * PAGE));
    let cache = builder(gpu.clone()).build().unwrap();
    let kind = |start, stride| {
        cache.acquire_strided(bytes(start, 12 * PAGE), stride, LOCAL).unwrap_err().kind()
    };
    assert_eq!([kind(0, 0), kind(8, PAGE)], [ErrorKind::InvalidArgument; 2]);
    assert_eq!(kind(0, 5 * PAGE), ErrorKind::TooLarge);
    let _in_the_way = hold(&cache, 5, 2);
    assert_eq!((kind(0, 3 * PAGE), gpu.live()), (ErrorKind::Busy, 1));
}
