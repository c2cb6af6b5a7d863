//! Placement and reserved huge pages, on two nodes with one CPU each.

use std::fs;

use pinpool_core::{ErrorKind, Fallbacks};
use pinpool_posix::HugePageSize::{Size1GiB, Size2MiB, Transparent};
use pinpool_posix::HugePages::{Off, Prefer, Require};
use pinpool_posix::{Mmap, Nodes, Numa};

use crate::support::*;

fn free_huge_pages() -> [usize; 2] {
    let path = "/sys/devices/system/node/nodeN/hugepages/hugepages-2048kB/free_hugepages";
    let read = |node| fs::read_to_string(path.replace('N', node)).unwrap();
    ["0", "1"].map(|node| read(node).trim().parse().unwrap())
}

fn run_on(cpu: usize) {
    unsafe {
        let mut set = std::mem::zeroed();
        libc::CPU_SET(cpu, &mut set);
        assert_eq!(libc::sched_setaffinity(0, size_of_val(&set), &set), 0);
    }
}

#[track_caller]
fn assert_on(segment: &Mapped, node: u32) {
    assert!(segment.nodes().iter().all(|&found| found == node as i32), "{:?}", segment.nodes());
}

#[test]
#[ignore = "needs the guest"]
fn guest_pages_land_on_the_chosen_node_whichever_cpu_touches_them() {
    assert_eq!(Nodes::allowed().unwrap().to_string(), "0-1");
    for node in [0, 1] {
        in_child(|| {
            run_on(1 - node as usize);
            for numa in [Numa::Bind(node.into()), Numa::Prefer(node)] {
                for pages in [Off, Prefer(Transparent), Require(Transparent), Require(Size2MiB)] {
                    let segment = map(&Mmap::new().numa(numa).huge_pages(pages), 2 * MIB).unwrap();
                    assert!(segment.fallbacks().is_empty(), "{pages:?}");
                    segment.fill(1);
                    assert_on(&segment, node);
                }
                let source = Mmap::new().numa(numa).prefault(true).prefault_threads(2);
                assert_on(&map(&source, 20 * MIB).unwrap(), node);
            }
        });
    }
}

#[test]
#[ignore = "needs the guest"]
fn guest_interleaving_alternates() {
    let source = Mmap::new().numa(Numa::Interleave([0, 1].into_iter().collect()));
    let nodes = map(&source.huge_pages(Off).prefault(true), MIB).unwrap().nodes();
    assert!(nodes.windows(2).all(|pair| pair == [0, 1] || pair == [1, 0]), "{nodes:?}");
}

#[test]
#[ignore = "needs the guest"]
fn guest_local_follows_the_caller_and_overrides_the_process() {
    for node in [0, 1] {
        in_child(|| {
            run_on(node as usize);
            let (other, call): (libc::c_ulong, _) = (2 >> node, libc::SYS_set_mempolicy);
            assert_eq!(
                unsafe { libc::syscall(call, libc::MPOL_BIND, &raw const other, 3usize) },
                0
            );
            let source = Mmap::new().prefault(true);
            assert_on(&map(&source, MIB).unwrap(), 1 - node);
            let local = source.numa(Numa::Local);
            assert_on(&map(&local, MIB).unwrap(), node);
            assert_on(&map(&local.prefault_threads(2), 20 * MIB).unwrap(), node);
        });
    }
}

#[test]
#[ignore = "needs the guest"]
#[cfg(feature = "hwloc")]
fn guest_hwloc_finds_the_nodes_near_cpus() {
    let near = |cpus: &[u32]| Nodes::near_cpus(cpus.iter().copied()).unwrap().to_string();
    assert_eq!([near(&[0]), near(&[1]), near(&[1, 0])], ["0", "1", "0-1"]);
}

#[test]
#[ignore = "needs the guest"]
fn guest_three_mib_takes_and_returns_two_huge_pages() {
    let free = || free_huge_pages().iter().sum::<usize>();
    let before = free();
    for pages in [Require(Size2MiB), Prefer(Size2MiB), Prefer(Size1GiB)] {
        for align in [1, 256 * MIB] {
            let segment = map_aligned(&Mmap::new().huge_pages(pages), 3 * MIB, align).unwrap();
            assert_eq!((segment.len(), segment.page_size()), (4 * MIB, 2 * MIB));
            assert_eq!(segment.addr() % align, 0);
            assert!(segment.fallbacks().is_empty());
            assert_eq!(segment.smaps("KernelPageSize:"), "2048 kB");
            assert_eq!(free(), before - 2);
            drop(segment);
            assert_eq!(free(), before);
        }
    }
}

#[test]
#[ignore = "needs the guest"]
fn guest_with_no_huge_page_free_prefer_falls_back_and_require_fails() {
    let require = Mmap::new().huge_pages(Require(Size2MiB));
    let _all = map(&require, free_huge_pages().iter().sum::<usize>() * 2 * MIB).unwrap();
    let error = map(&require, 3 * MIB).unwrap_err();
    assert_eq!((error.kind(), error.request()), (ErrorKind::Exhausted, Some(4 << 20)));
    let segment = map(&Mmap::new().huge_pages(Prefer(Size2MiB)), 3 * MIB).unwrap();
    assert_eq!((segment.len(), segment.fallbacks()), (4 * MIB, Fallbacks::SMALL_PAGES));
    segment.fill(1);
}

#[test]
#[ignore = "needs the guest"]
fn guest_a_node_short_of_huge_pages_is_an_error_and_not_a_sigbus() {
    let before = free_huge_pages();
    let len = (before[1] + 1) * 2 * MIB;
    let bound = Mmap::new().numa(Numa::Bind(1.into())).prefault_threads(2);
    let require = bound.clone().huge_pages(Require(Size2MiB));

    let error = map(&require, len).unwrap_err();
    assert_eq!((error.kind(), free_huge_pages()), (ErrorKind::Exhausted, before));
    assert!(error.to_string().contains("NUMA nodes"), "{error}");

    let elsewhere = map(&require.numa_best_effort(true), len).unwrap();
    assert_eq!((elsewhere.fallbacks(), elsewhere.page_size()), (Fallbacks::UNBOUND, 2 * MIB));
    drop(elsewhere);

    let smaller = map(&bound.huge_pages(Prefer(Size2MiB)).prefault(true), len).unwrap();
    assert_eq!(smaller.fallbacks(), Fallbacks::SMALL_PAGES);
    assert_on(&smaller, 1);
}

#[test]
#[ignore = "needs the guest"]
#[cfg(feature = "io-uring")]
fn guest_io_uring_on_an_older_kernel() {
    crate::uring::native_a_user_meets_the_memlock_limit_and_recovers_by_deregistering();
    crate::uring::native_fixed_reads_land_in_the_registered_range();
    crate::uring::native_shared_slots_leave_the_callers_buffers_alone();
    crate::uring::native_a_single_issuer_ring_refuses_other_threads();
    crate::uring::native_a_detached_registrar_lets_its_ring_end();
    crate::uring::native_a_pending_request_hangs_no_drop_and_is_named_where_it_holds_memory();
}

#[test]
#[ignore = "needs the guest"]
#[cfg(feature = "io-uring")]
fn guest_io_uring_groups_on_a_kernel_that_cannot_clone() {
    use crate::{group, provided, requests};
    assert!(!pinpool_posix::uring::RingGroup::new().unwrap().stats().clones_buffers);
    group::agrees_with_its_model(2, 0);
    group::native_rings_share_one_index_while_any_thread_grows_and_trims();
    group::native_members_that_register_for_themselves_say_so_and_outlast_the_limit();
    group::native_a_member_leaves_and_joins_again_beside_a_pending_request();
    group::native_a_membership_does_not_keep_its_ring_open();
    requests::native_every_kind_of_memory_goes_to_a_file_and_back();
    requests::native_a_dropped_request_keeps_its_buffer_until_the_kernel_is_done();
    requests::native_the_rings_end_takes_back_forgotten_requests_and_those_of_a_panic();
    provided::native_running_dry_is_reported_and_a_drop_on_any_thread_ends_it();
    provided::native_an_end_that_comes_with_many_bytes_is_not_missed();
    provided::native_streams_arrive_whole_through_few_buffers();
}
