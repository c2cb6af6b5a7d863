//! A region as memory: a source for pools, offsets, areas, huge pages and NUMA.

use std::os::fd::{AsFd, AsRawFd};

use pinpool_core::testing::{MockRegistrar, conformance};
use pinpool_core::{Fallbacks, MemoryKind, Source};
use pinpool_posix::{HugePageSize, HugePages};

use crate::support::*;

#[test]
fn it_is_a_source_like_any_other() {
    conformance::source(|| Region::builder(96 << 20).build().unwrap());
}

#[test]
fn a_pool_on_it_registers_reallocates_and_gives_everything_back() {
    let region = region();
    let pool = Pool::builder(region.reopen().unwrap()).register(MockRegistrar::new("nic"));
    let pool = pool.build().unwrap();
    let mut buffer = pool.alloc(5).unwrap();
    buffer.extend_from_slice(b"hello").unwrap();
    pool.realloc(&mut buffer, 7 << 20).unwrap();
    let mut word = [0; 5];
    buffer.copy_to_slice(0, &mut word).unwrap();
    assert_eq!((&word, buffer.segment().kind()), (b"hello", MemoryKind::Shared));
    let error = pool.alloc(12 << 20).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Exhausted, "{error}");
    drop((buffer, pool));
    assert_empty(&region);
}

#[test]
fn offsets_convert_both_ways_and_only_inside_the_heap() {
    let (mine, elsewhere) = (region(), 0u8);
    let (theirs, segment) = (mine.reopen().unwrap(), mine.acquire(1, 1).unwrap());
    assert_ne!(mine.base(), theirs.base());
    unsafe { segment.as_ptr().write(42) };
    let (offset, size) = (mine.offset_of(segment.as_ptr()).unwrap(), mine.size() as u64);
    assert_eq!(unsafe { theirs.ptr_at(offset, 1).unwrap().read() }, 42);
    for ptr in [mine.base().as_ptr().cast_const(), theirs.base().as_ptr(), &raw const elsewhere] {
        assert_eq!(kind(mine.offset_of(ptr)), ErrorKind::UnknownPointer);
    }
    assert!(mine.ptr_at(size - 1, 1).is_ok());
    for (offset, len) in [(0, 1), (size - 1, 2), (size, 1), (u64::MAX, 2), (offset, usize::MAX)] {
        assert_eq!(kind(mine.ptr_at(offset, len)), ErrorKind::InvalidArgument);
    }
}

#[test]
fn rivals_never_claim_the_same_chunk() {
    let region = Region::builder(4 << 20).seats(4).build().unwrap();
    std::thread::scope(|scope| {
        for mark in 1..=4u8 {
            let mine = region.reopen().unwrap();
            scope.spawn(move || {
                for round in 0..500 {
                    let segment = mine.acquire(1 + round % 5 * 30_000, 1).unwrap();
                    let bytes =
                        unsafe { std::slice::from_raw_parts_mut(segment.as_ptr(), segment.len()) };
                    bytes.iter_mut().step_by(4096).for_each(|byte| *byte = mark);
                    std::thread::yield_now();
                    assert!(bytes.iter().step_by(4096).all(|&byte| byte == mark));
                    unsafe { mine.release(&segment).unwrap() };
                }
            });
        }
    });
    assert_empty(&region);
}

#[test]
fn a_full_region_takes_back_the_space_of_the_dead() {
    let region = region();
    let most = region.stats().capacity_bytes - (1 << 20);
    region.acquire(1, 1).unwrap();
    fork(|| std::mem::forget(region.reopen().inspect(|it| _ = it.acquire(most, 1).unwrap())))
        .join();
    assert!(region.stats().free_bytes < most);
    region.acquire(most, 1).unwrap();
}

#[test]
fn rivals_for_a_name_get_the_same_area() {
    let region = region();
    let make = |mine: Region| {
        let offset = |index| mine.offset_of(mine.area(&format!("{index}"), 10).unwrap().as_ptr());
        (0..256).map(|index| offset(index).unwrap()).collect::<Vec<_>>()
    };
    let [a, b] = std::thread::scope(|scope| {
        [(); 2]
            .map(|()| scope.spawn(|| make(region.reopen().unwrap())))
            .map(|it| it.join().unwrap())
    });
    let stats = region.stats();
    assert!(a == b && stats.capacity_bytes - stats.free_bytes == 256 * stats.chunk_size);
    assert_eq!(kind(region.area("7", 11)), ErrorKind::AlreadyExists);
    assert_eq!(kind(region.area("one too many", 1)), ErrorKind::Exhausted);
    assert_eq!(kind(region.area(&"x".repeat(113), 1)), ErrorKind::InvalidArgument);
    assert_eq!(kind(region.find_area("absent")), ErrorKind::NotFound);
    assert_eq!(region.stats().free_bytes, stats.free_bytes);
}

#[test]
fn an_area_is_copied_at_every_offset_and_length() {
    let (mut area, mut model) = (region().area("odd", 19).unwrap(), vec![0; 19]);
    for (offset, end) in (0..=19).flat_map(|offset| (offset..=19).map(move |end| (offset, end))) {
        let mut bytes = pattern((20 * offset + end) as u64, end - offset);
        area.write_at(offset, &bytes).unwrap();
        model[offset..end].copy_from_slice(&bytes);
        bytes.fill(0);
        area.copy_to_slice(offset, &mut bytes).unwrap();
        assert_eq!((&bytes[..], &area.to_vec()), (&model[offset..end], &model));
    }
    assert_eq!(kind(area.write_at(19, b"x")), ErrorKind::InvalidArgument);
    assert_eq!(kind(area.copy_to_slice(17, &mut [0; 3])), ErrorKind::InvalidArgument);
}

/// Under ThreadSanitizer this also shows that the copies are no data race.
#[test]
fn threads_may_copy_through_clones_of_an_area_at_once() {
    let area = region().area("both", 4096 + 2).unwrap();
    std::thread::scope(|scope| {
        for (index, mut area) in [area.clone(), area.clone()].into_iter().enumerate() {
            scope.spawn(move || {
                for round in 0..200 {
                    area.write_at(0, &[round; 4096]).unwrap();
                    area.write_at(4096 + index, &[round]).unwrap();
                    let seen = area.to_vec();
                    assert!(seen[..4096].chunks(4).all(|word| word == [word[0]; 4]));
                    assert_eq!(seen[4096 + index], round);
                }
            });
        }
    });
}

#[test]
fn no_peer_can_truncate_an_anonymous_region() {
    assert_eq!(unsafe { libc::ftruncate(region().as_fd().as_raw_fd(), 0) }, -1);
}

#[test]
fn bad_settings_are_refused() {
    let sized = || Region::builder(1 << 20);
    let bad = [
        Region::builder(0),
        Region::builder(4096),
        sized().seats(0),
        sized().seats(4097),
        sized().seats(1000),
        sized().chunk_size(5000),
        sized().persist(true),
        sized().name("a/b"),
        sized().name(""),
        sized().bind(100..200, 0),
        sized().bind(0..2 << 20, 0),
        sized().bind(0..1 << 19, 0).bind(1 << 18..1 << 20, 0),
    ];
    for builder in bad {
        assert_eq!(kind(builder.clone().build()), ErrorKind::InvalidArgument, "{builder:?}");
    }
    assert_eq!(kind(Region::builder(usize::MAX).build()), ErrorKind::TooLarge);
    #[cfg(target_pointer_width = "64")]
    assert_eq!(kind(Region::builder(1 << 46).build()), ErrorKind::Exhausted);
}

#[test]
fn preferred_huge_pages_fall_back_and_say_so_where_required_ones_fail() {
    let folder = tempfile::tempdir().unwrap();
    let on_disk =
        |pages| Region::builder(3 << 20).path(folder.path().join("r")).huge_pages(pages).build();
    assert_eq!(kind(on_disk(HugePages::Require(HugePageSize::Size2MiB))), ErrorKind::Unsupported);
    let region = on_disk(HugePages::Prefer(HugePageSize::Size2MiB)).unwrap();
    assert_eq!((region.size(), region.stats().fallbacks), (4 << 20, Fallbacks::SMALL_PAGES));
}

#[test]
#[ignore = "needs the guest"]
fn in_the_guest_a_region_lies_on_huge_pages_or_is_refused() {
    let huge = |size| Region::builder(size).huge_pages(HugePages::Require(HugePageSize::Size2MiB));
    let region = huge(3 << 20).build().unwrap();
    assert_eq!((region.size(), region.reopen().unwrap().stats().page_size), (4 << 20, 2 << 20));
    let (mut a, mut b) = pair(&region);
    a.send(b.id(), 0, &pattern(0, 100_000)).unwrap();
    assert!(next(&mut b).1 == pattern(0, 100_000));
    let error = huge(600 << 20).build().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Exhausted, "{error}");
}

#[test]
#[ignore = "needs the guest"]
fn in_the_guest_a_process_claims_from_its_own_node_first() {
    let node_of = |ptr: *mut u8| {
        let mut node = -1;
        assert_eq!(
            unsafe {
                libc::syscall(libc::SYS_get_mempolicy, &raw mut node, 0usize, 0usize, ptr, 3usize)
            },
            0
        );
        node
    };
    for pages in [HugePages::Default, HugePages::Require(HugePageSize::Size2MiB)] {
        let builder = Region::builder(8 << 20).huge_pages(pages);
        let region = builder.bind(0..4 << 20, 1).bind(4 << 20..8 << 20, 0).build().unwrap();
        for node in [0, 1] {
            let cpus =
                std::fs::read_to_string(format!("/sys/devices/system/node/node{node}/cpulist"));
            let cpu = cpus.unwrap().trim().split(['-', ',']).next().unwrap().parse().unwrap();
            fork(|| unsafe {
                let mut set = std::mem::zeroed();
                libc::CPU_SET(cpu, &mut set);
                assert_eq!(libc::sched_setaffinity(0, size_of_val(&set), &set), 0);
                let mine = region.reopen().unwrap();
                let nodes = [(); 2]
                    .map(|()| node_of(mine.acquire(3 << 20, 1).unwrap().as_ptr().add(2 << 20)));
                assert_eq!(nodes, [node, 1 - node]);
            })
            .join();
        }
    }
}
