//! Each way in which a mapping can change, and each kind of memory that cannot be watched.

use std::fs::File;
use std::os::fd::AsRawFd;

use pinpool::ErrorKind;
use pinpool::cache::{self, Cache, Notifier, Span};
use pinpool::posix::monitor::Userfaultfd;
use pinpool::testing::MockRegistrar;

use crate::rig::*;

const MIB: usize = 1 << 20;

fn advise(at: *mut u8, len: usize, advice: i32) {
    assert_eq!(unsafe { libc::madvise(at.cast(), len, advice) }, 0);
}

fn remap(at: *mut u8, len: usize, new_len: usize, flags: i32, to: *mut u8) {
    assert_eq!(unsafe { libc::mremap(at.cast(), len, new_len, flags, to) }, to.cast());
}

#[test]
fn every_way_of_replacing_pages_gives_a_fresh_registration() {
    const MOVE: i32 = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED;
    let changes: [fn(*mut u8, *mut u8); 8] = [
        |at, _| (unmap(at, MIB), _ = map(at, MIB)).0,
        |at, _| assert!(try_map(at.wrapping_add(MIB / 2), page(), ANON | libc::MAP_FIXED, -1)),
        |at, _| advise(at.wrapping_add(MIB - page()), page(), libc::MADV_DONTNEED),
        |at, _| advise(at, page(), libc::MADV_FREE),
        |at, spare| (remap(at, MIB, MIB, MOVE, spare), _ = map(at, MIB)).0,
        |at, spare| remap(at, MIB, MIB, MOVE | libc::MREMAP_DONTUNMAP, spare),
        |at, spare| remap(map(spare, MIB), MIB, MIB, MOVE, at),
        |at, _| (remap(at, MIB, MIB / 2, 0, at), remap(at, MIB / 2, MIB, 0, at)).0,
    ];
    let Some((nic, cache)) = monitored_mock_alone() else { return };
    for (index, change) in changes.into_iter().enumerate() {
        let at = map(vacant(), MIB);
        let old = touch(&cache, at, MIB);
        assert_eq!(touch(&cache, at, MIB), old, "change {index}");
        change(at, at.wrapping_add(4 * MIB));
        assert_ne!(touch(&cache, at, MIB), old, "change {index}");
        assert!(!nic.is_live(&old), "change {index}");
    }
}

#[test]
fn discarding_a_part_while_another_is_held_keeps_the_held_key() {
    let Some((nic, cache)) = monitored_mock_alone() else { return };
    let at = map(vacant(), 16 * page());
    let (old, held) = (touch(&cache, at, 16 * page()), hold(&cache, at, 4 * page()));
    let part = at.wrapping_add(8 * page());
    advise(part, 4 * page(), libc::MADV_DONTNEED);
    let new = touch(&cache, part, 4 * page());
    assert_eq!((held.keys(), nic.keys()), (&old, vec![old, new]));
    drop(held);
    assert_eq!((nic.keys(), nic.deregisters().calls()), (vec![new], 1));
}

#[test]
fn two_caches_both_hear_from_the_monitor_or_from_a_runtimes_hook() {
    static HOOK: Notifier = Notifier::new();
    let Some((nic, first)) = monitored_mock_alone() else { return };
    let watching = [first, monitored(nic.clone()).unwrap()];
    let hooked = [(); 2].map(|()| unsafe { cache::notified(nic.clone(), &HOOK) }.build().unwrap());
    for caches in [hooked, watching] {
        let at = map(vacant(), MIB);
        let old = caches.each_ref().map(|cache| touch(cache, at, MIB));
        HOOK.invalidate(at, MIB);
        unmap(at, MIB);
        map(at, MIB);
        assert!(caches.iter().all(|cache| !old.contains(&touch(cache, at, MIB))));
    }
}

#[test]
fn a_range_with_a_hole_is_an_error() {
    let Some((nic, cache)) = monitored_mock_alone() else { return };
    let at = map(vacant(), 3 * page());
    unmap(at.wrapping_add(page()), page());
    for (first, count) in [(0, 3), (1, 1), (2, 2)] {
        let span = unsafe { Span::from_raw(at.wrapping_add(first * page()), count * page()) };
        assert_eq!(cache.acquire(span, LOCAL).unwrap_err().kind(), ErrorKind::InvalidArgument);
    }
    assert_eq!(nic.registers().calls(), 0);
}

#[test]
fn an_unmapped_range_is_an_error_without_a_monitor_too() {
    let Some((_ring, registrar)) = Ring::open() else { return };
    let cache = unsafe { cache::explicit(registrar) }.build().unwrap();
    let error = cache.acquire(unsafe { Span::from_raw(vacant(), page()) }, LOCAL).unwrap_err();
    assert_eq!((error.kind(), cache.stats().regions), (ErrorKind::InvalidArgument, 0));
}

fn map_file(at: *mut u8, file: &File, flags: i32) -> *mut u8 {
    assert!(try_map(at, MIB, flags | libc::MAP_FIXED, file.as_raw_fd()));
    at
}

#[test]
fn memory_that_a_file_can_change_is_registered_for_one_use() {
    let Some((nic, cache)) = monitored_mock_alone() else { return };
    let (file, shared, mixed) = (memfd(MIB), vacant(), map(vacant(), 2 * MIB));
    assert!(try_map(shared, MIB, libc::MAP_SHARED | libc::MAP_ANON | libc::MAP_FIXED, -1));
    map_file(mixed.wrapping_add(MIB / 2), &file, libc::MAP_SHARED);
    let of_file = [libc::MAP_SHARED, libc::MAP_PRIVATE].map(|f| map_file(vacant(), &file, f));
    for at in [shared, mixed, of_file[0], of_file[1]] {
        let held = hold(&cache, at, MIB);
        assert_ne!(&touch(&cache, at, MIB), held.keys());
    }
    assert_eq!((nic.live(), cache.stats().uncached), (0, 8));
}

#[test]
fn shared_mappings_are_kept_after_the_opt_in() {
    let Some((nic, _)) = monitored_mock_alone() else { return };
    let cache = Cache::builder(nic).monitor(unsafe { Userfaultfd::private_and_shared() });
    let cache = cache.build().unwrap();
    let at = map_file(vacant(), &memfd(MIB), libc::MAP_SHARED);
    let old = touch(&cache, at, MIB);
    assert_eq!(touch(&cache, at, MIB), old);
    map_file(at, &memfd(MIB), libc::MAP_SHARED);
    assert_ne!(touch(&cache, at, MIB), old);
}

/// `shmdt` sends no event.
fn a_system_v_segment_is_never_kept(flags: i32) {
    let Some((nic, _)) = monitored_mock() else { return };
    let cache = Cache::builder(nic.clone()).monitor(unsafe { Userfaultfd::private_and_shared() });
    let (cache, at) = (cache.build().unwrap(), vacant());
    unsafe {
        let id = libc::shmget(libc::IPC_PRIVATE, 2 * MIB, 0o600 | flags);
        let attached = libc::shmat(id, at.cast(), 0);
        libc::shmctl(id, libc::IPC_RMID, std::ptr::null_mut());
        assert_eq!(attached, at.cast());
    }
    touch(&cache, at, MIB);
    assert_eq!((nic.live(), cache.stats().uncached), (0, 1));
    assert_eq!(unsafe { libc::shmdt(at.cast()) }, 0);
}

#[test]
fn a_system_v_segment_is_registered_for_one_use_even_after_the_opt_in() {
    a_system_v_segment_is_never_kept(0);
}

#[test]
#[ignore = "needs the guest"]
fn guest_cache_a_system_v_segment_of_huge_pages_is_registered_for_one_use() {
    a_system_v_segment_is_never_kept(libc::SHM_HUGETLB);
}

#[test]
fn a_key_still_reaches_its_page_after_a_spell_of_being_read_only() {
    let Some((ring, registrar)) = Ring::open() else { return };
    let Some(cache) = monitored(registrar) else { return };
    let at = map(vacant(), page());
    assert!(ring.reaches(&cache, at, page()));
    for protection in [libc::PROT_READ, RW] {
        assert_eq!(unsafe { libc::mprotect(at.cast(), page(), protection) }, 0);
    }
    unsafe { at.write(1) };
    assert!(ring.reaches(&cache, at, page()));
}

#[test]
fn a_registrar_that_rounds_beyond_the_callers_pages_gets_nothing_kept() {
    let nic = MockRegistrar::new("nic").with_limits(|limits| limits.align = MIB);
    let Some(cache) = monitored(nic.clone()) else { return };
    touch(&cache, map(vacant(), MIB), page());
    assert_eq!((nic.live(), cache.stats().uncached), (0, 1));
}

#[test]
fn watching_does_not_split_a_mapping() {
    let Some((_, cache)) = monitored_mock_alone() else { return };
    let at = map(vacant(), MIB);
    (0..MIB).step_by(2 * page()).for_each(|offset| _ = touch(&cache, at.wrapping_add(offset), 1));
    // This fails over several mappings.
    remap(at, MIB, 2 * MIB, 0, at);
    assert_eq!(cache.stats().regions, MIB / page() / 2);
}

#[test]
fn a_stack_is_kept_and_a_range_over_two_mappings_is_watched_in_both() {
    let Some((_, cache)) = monitored_mock_alone() else { return };
    let on_the_stack = [0_u8; 100];
    let key = *cache.acquire(&on_the_stack, LOCAL).unwrap().keys();
    assert_eq!(cache.lookup(&on_the_stack, LOCAL).unwrap().keys(), &key);

    let at = map(vacant(), 2 * MIB);
    advise(at, MIB, libc::MADV_DONTDUMP);
    let old = touch(&cache, at, 2 * MIB);
    advise(at.wrapping_add(2 * MIB - page()), page(), libc::MADV_DONTNEED);
    assert_ne!(touch(&cache, at, 2 * MIB), old);
}

#[test]
#[ignore = "needs the guest"]
fn guest_cache_private_huge_pages_are_kept_and_watched() {
    let (_, cache) = monitored_mock().unwrap();
    let (at, flags) = (vacant(), ANON | libc::MAP_HUGETLB | libc::MAP_FIXED);
    assert!(try_map(at, 2 * MIB, flags, -1));
    let old = touch(&cache, at, MIB);
    assert_eq!(touch(&cache, at, MIB), old);
    assert!(try_map(at, 2 * MIB, flags, -1));
    assert_ne!(touch(&cache, at, MIB), old);
    unmap(at, 2 * MIB);
}
