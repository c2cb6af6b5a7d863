//! Groups of rings, judged by real fixed reads and by the kernel's count of pinned pages.

use std::fs::File;
use std::io::Write;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Barrier};
use std::task::{Context, Wake, Waker};
use std::thread;

use io_uring::IoUring;
use pinpool_core::{Buffer, ErrorKind, Pool, testing};
use pinpool_models::uring as model;
use pinpool_posix::uring::{Key, Member, Ring, RingGroup};
use pinpool_posix::{HugePages, Mmap};

use crate::support::*;
use crate::uring::{assert_closes, pending_read, reads_through};

/// `None`, and the test is skipped, if there is no io_uring.
pub fn group() -> Option<RingGroup> {
    RingGroup::new().map_err(|cause| testing::skip(cause.to_string())).ok()
}

fn cloning_group() -> Option<RingGroup> {
    let group = group()?;
    let clones = group.stats().clones_buffers;
    clones.then_some(group).or_else(|| {
        testing::skip("the kernel cannot clone buffers");
        None
    })
}

pub fn pool(group: &RingGroup) -> Pool<Key> {
    Pool::builder(Mmap::new().huge_pages(HugePages::Off)).register(group.clone()).build().unwrap()
}

fn single_issuer() -> IoUring {
    IoUring::builder().setup_single_issuer().setup_defer_taskrun().build(4).unwrap()
}

/// The buffer's index, after a read through it.
fn checked_index(member: &mut Member, ring: &mut IoUring, buffer: &mut Buffer<Key>) -> u16 {
    let index = member.index(&*ring, buffer.keys()).unwrap();
    assert!(reads_through(ring, buffer.as_mut_ptr(), index));
    index
}

#[derive(Default)]
pub struct Wakes(pub AtomicUsize);

impl Wake for Wakes {
    fn wake(self: Arc<Self>) {
        self.0.fetch_add(1, Relaxed);
    }
}

#[test]
fn native_the_group_agrees_with_its_model() {
    agrees_with_its_model(8, 10);
}

/// Each outcome must be met more than `least` times.
pub fn agrees_with_its_model(seeds: u64, least: usize) {
    let _turn = alone();
    let Some(_) = group() else { return };
    let (mut rig, mut tally) = (model::Rig::new(), model::Tally::default());
    for seed in 0..seeds {
        let mut script = [0; 1001];
        fastrand::Rng::with_seed(seed).fill(&mut script);
        script[0] = seed as u8;
        rig.run(&script, &mut tally);
    }
    let model::Tally { reads, full_of_retired, stale_keys, still_held } = tally;
    assert!(reads.min(full_of_retired).min(stale_keys).min(still_held) > least, "{tally:?}");
}

#[test]
fn native_a_group_conforms() {
    let _turn = alone();
    let Some(_) = group() else { return };
    for clones in [true, false] {
        let group = || RingGroup::builder().clone_buffers(clones).build().unwrap();
        testing::conformance::registrar(Mmap::new, group);
    }
}

#[test]
pub fn native_rings_share_one_index_while_any_thread_grows_and_trims() {
    let _turn = alone();
    let Some(group) = group() else { return };
    let source = Mmap::new().huge_pages(HugePages::Off);
    let pool =
        Pool::builder(source).register(group.clone()).segment_size(64 << 10).build().unwrap();
    let shared = std::sync::Mutex::new((pool.alloc(4096).unwrap(), None));
    let work = |size| {
        for _ in 0..3 {
            let mut ring = single_issuer();
            let mut member = group.join(&ring).unwrap();
            for _ in 0..4 {
                checked_index(&mut member, &mut ring, &mut pool.alloc(size).unwrap());
                pool.trim().unwrap();
            }
            let (buffer, known) = &mut *shared.lock().unwrap();
            let index = checked_index(&mut member, &mut ring, buffer);
            assert_eq!(*known.get_or_insert(index), index);
            member.leave(&ring).unwrap();
        }
    };
    thread::scope(|scope| (1..=4).for_each(|n| _ = scope.spawn(move || work(n * 70_000))));
    assert!(pool.stats().deregistrations > 0);
    drop((shared, pool));
    let stats = group.stats();
    assert_eq!((stats.members, stats.registered_bytes, stats.pinned_bytes), (0, 0, 0));
}

#[test]
fn native_unsanitized_eighty_rings_of_a_user_share_memory_that_is_pinned_once() {
    let _turn = alone();
    let Some(_) = cloning_group() else { return };
    as_user(8 * MIB, || {
        let (group, step) = (RingGroup::new().unwrap(), Barrier::new(81));
        let pool = pool(&group);
        let mut whole = pool.alloc(6 * MIB).unwrap().into_part().unwrap();
        let work = |part| {
            let ring = Ring::new(&group).unwrap();
            let read = ring.read_at(File::open("/dev/zero").unwrap(), part, 4096, 0);
            let read = ring.block_on(read).unwrap().0.unwrap();
            step.wait();
            step.wait();
            assert_eq!((read, ring.stats().fixed_requests), (4096, 1));
        };
        thread::scope(|scope| {
            for part in (0..80).map(|_| whole.split_to(64 << 10).unwrap()) {
                scope.spawn(move || work(part));
            }
            step.wait();
            let seen = (group.stats().members, group.stats().pinned_bytes, status("VmPin:"));
            step.wait();
            assert_eq!(seen, (80, 6 * MIB, 6 * MIB));
        });
        drop((whole, pool));
        assert_eq!(status("VmPin:"), 0);
    });
}

#[test]
fn native_a_stuck_member_delays_the_release_and_its_refresh_wakes_who_waits() {
    let _turn = alone();
    let Some(_) = cloning_group() else { return };
    as_user(8 * MIB, || {
        let (group, mut ring) = (RingGroup::new().unwrap(), single_issuer());
        let (first, second, mut member) = (pool(&group), pool(&group), group.join(&ring).unwrap());
        let [member_wakes, request_wakes] = [(); 2].map(|()| Arc::new(Wakes::default()));
        member.set_waker(member_wakes.clone().into());
        checked_index(&mut member, &mut ring, &mut first.alloc(5 * MIB).unwrap());
        assert_eq!(first.trim(), Ok(5 * MIB));
        assert_eq!(member_wakes.0.load(Relaxed), 1);
        assert_eq!((group.stats().retired_bytes, status("VmPin:")), (5 * MIB, 5 * MIB));
        let error = first.alloc(4 * MIB).unwrap_err();
        assert!(error.kind() == ErrorKind::Exhausted && error.to_string().contains("idle rings"));

        let waker = Waker::from(request_wakes.clone());
        let mut request = std::pin::pin!(second.alloc_async(4 * MIB, 1));
        assert!(request.as_mut().poll(&mut Context::from_waker(&waker)).is_pending());
        let before = request_wakes.0.load(Relaxed);
        member.refresh(&ring).unwrap();
        assert_eq!((status("VmPin:"), request_wakes.0.load(Relaxed)), (0, before + 1));
        assert!(request.poll(&mut Context::from_waker(&waker)).map(Result::unwrap).is_ready());
    });
}

#[test]
fn native_unsanitized_rings_that_sleep_or_allocate_make_room_by_themselves() {
    let _turn = alone();
    let Some(_) = cloning_group() else { return };
    as_user(8 * MIB, || {
        let group = RingGroup::new().unwrap();
        let pool = pool(&group);
        drop(pool.alloc(4 * MIB).unwrap());
        let ring = Ring::new(&group).unwrap();
        let in_the_way = pool.alloc(4096).unwrap();
        let all = ring.block_on(pool.alloc_async(8 * MIB, 1)).unwrap();
        assert_eq!(all.unwrap_err().kind(), ErrorKind::TooLarge, "rings may be charged too");
        drop(in_the_way);
        drop(pool.alloc(5 * MIB).expect("the thread's own ring let go"));

        let (ours, theirs) = std::os::unix::net::UnixStream::pair().unwrap();
        let joined = Barrier::new(2);
        thread::scope(|scope| {
            scope.spawn(|| {
                let ring = Ring::new(&group).unwrap();
                joined.wait();
                ring.block_on(ring.recv(theirs, Vec::with_capacity(1), 1)).unwrap().0.unwrap();
            });
            joined.wait();
            let larger = ring.block_on(pool.alloc_async(6 * MIB, 1));
            drop(ours);
            larger.unwrap().unwrap();
        });
    });
}

#[test]
fn native_a_ring_joins_when_idle_memory_has_used_up_the_limit() {
    let _turn = alone();
    let Some(_) = cloning_group() else { return };
    as_user(8 * MIB, || {
        let group = RingGroup::new().unwrap();
        let (pool, first) = (pool(&group), Ring::new(&group).unwrap());
        let all: Vec<_> = std::iter::from_fn(|| pool.alloc(4096).ok()).collect();
        // Only some kernels charge for rings.
        if let Err(error) = Ring::new(&group) {
            assert!(error.to_string().contains("RLIMIT_MEMLOCK is 8 MiB"), "{error}");
        }
        let read = first.read_at(File::open("/dev/zero").unwrap(), Vec::with_capacity(1), 1, 0);
        first.block_on(read).unwrap().0.unwrap();
        drop(all);
        let ring = Ring::builder().group(&group).entries(1024).build().unwrap();
        ring.provide(pool.reserve(64).build().unwrap(), 4).unwrap();
    });
}

#[test]
pub fn native_members_that_register_for_themselves_say_so_and_outlast_the_limit() {
    let _turn = alone();
    let Some(_) = group() else { return };
    as_user(8 * MIB, || {
        let group = RingGroup::builder().clone_buffers(false).build().unwrap();
        let (pool, rings) = (pool(&group), [(); 3].map(|()| Ring::new(&group).unwrap()));
        let mut buffer = pool.alloc(3 * MIB).unwrap();
        for ring in &rings {
            let read = ring.read_at(File::open("/dev/zero").unwrap(), buffer, 8, 0);
            (_, buffer) = ring.block_on(read).unwrap();
        }
        assert_eq!(buffer[..], [0; 24]);
        let counts =
            rings.each_ref().map(|it| (it.stats().fixed_requests, it.stats().plain_requests));
        assert_eq!(counts, [(1, 0), (1, 0), (0, 1)]);
        let stats = group.stats();
        assert_eq!((stats.clones_buffers, stats.self_registering_members), (false, 3));
        assert_eq!((stats.pinned_bytes, status("VmPin:")), (6 * MIB, 6 * MIB));

        let raw = single_issuer();
        let error = group.join(&raw).unwrap().index(&raw, buffer.keys()).unwrap_err();
        assert!(error.to_string().contains("RLIMIT_MEMLOCK is 8 MiB, 6 MiB in use"), "{error}");
        assert_eq!(pool.alloc(6 * MIB).unwrap_err().kind(), ErrorKind::Exhausted);
        drop(rings);
        assert_eq!(status("VmPin:"), 0);
    });
}

#[test]
fn native_a_ring_made_after_rights_are_dropped_still_joins() {
    let _turn = alone();
    let Some(_) = cloning_group() else { return };
    in_child(|| {
        let (group, was_root) = (RingGroup::new().unwrap(), unsafe { libc::geteuid() } == 0);
        assert!(!was_root || unsafe { libc::setuid(49_999) } == 0);
        let mut ring = single_issuer();
        let mut member = group.join(&ring).unwrap();
        checked_index(&mut member, &mut ring, &mut pool(&group).alloc(64).unwrap());
        assert_eq!(group.stats().self_registering_members, usize::from(was_root));
    });
}

#[test]
pub fn native_a_member_leaves_and_joins_again_beside_a_pending_request() {
    let _turn = alone();
    let Some(group) = group() else { return };
    let (mut ring, mut buffer) = (single_issuer(), pool(&group).alloc_zeroed(8, 1).unwrap());
    let mut member = group.join(&ring).unwrap();
    let index = checked_index(&mut member, &mut ring, &mut buffer);
    let mut peer = pending_read(&mut ring, buffer.as_mut_ptr(), index);
    member.leave(&ring).unwrap();
    assert!(!reads_through(&mut ring, buffer.as_mut_ptr(), index));
    assert_eq!(checked_index(&mut group.join(&ring).unwrap(), &mut ring, &mut buffer), index);
    peer.write_all(b"x").unwrap();
    ring.submit_and_wait(1).unwrap();
    assert_eq!((ring.completion().next().unwrap().result(), buffer[0]), (1, b'x'));
}

#[test]
pub fn native_a_membership_does_not_keep_its_ring_open() {
    let _turn = alone();
    let Some(group) = group() else { return };
    let (mut ring, mut buffer) = (IoUring::new(4).unwrap(), pool(&group).alloc(8).unwrap());
    let mut member = group.join(&ring).unwrap();
    let index = checked_index(&mut member, &mut ring, &mut buffer);
    let peer = pending_read(&mut ring, buffer.as_mut_ptr(), index);
    drop(ring);
    assert_closes(peer);
    assert_eq!(group.stats().members, 1);
}

#[test]
fn native_wrong_rings_keys_threads_and_options_are_refused() {
    let _turn = alone();
    let Some(group) = group() else { return };
    let (mut ring, other) = (single_issuer(), single_issuer());
    let mut member = group.join(&ring).unwrap();
    let mut buffer = pool(&group).alloc(8).unwrap();
    let foreign = pool(&RingGroup::new().unwrap()).alloc(8).unwrap();
    for error in [
        RingGroup::builder().slots(0).build().unwrap_err(),
        RingGroup::builder().slots(16_385).build().unwrap_err(),
        Ring::builder().entries(0).build().unwrap_err(),
        Ring::builder().entries(32_769).build().unwrap_err(),
        group.join(tempfile::tempfile().unwrap()).unwrap_err(),
        member.index(&other, buffer.keys()).unwrap_err(),
        member.index(&ring, foreign.keys()).unwrap_err(),
    ] {
        assert_eq!(error.kind(), ErrorKind::InvalidArgument, "{error}");
    }
    thread::scope(|scope| {
        scope.spawn(|| {
            assert_eq!(group.join(&other).unwrap_err().kind(), ErrorKind::WrongThread);
            let error = member.index(&ring, buffer.keys()).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::WrongThread);
        });
    });
    assert_eq!(group.stats().members, 1);
    checked_index(&mut member, &mut ring, &mut buffer);
    assert_eq!(member.index(&other, buffer.keys()).unwrap_err().kind(), ErrorKind::InvalidArgument);
}

#[test]
fn native_a_child_leaves_the_parents_group_and_rings_alone() {
    let _turn = alone();
    let Some(group) = group() else { return };
    let (pool, mut ring) = (pool(&group), Ring::new(&group).ok());
    let (ours, mut theirs) = std::os::unix::net::UnixStream::pair().unwrap();
    let ours = Arc::new(ours);
    let mut buffer = pool.alloc(8).ok();
    let parents = ring.as_ref().unwrap();
    let mut read = Box::pin(parents.read_at(ours.clone(), pool.alloc(8).unwrap(), 1, 0));
    assert!(read.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending());
    std::mem::forget(read);
    parents.turn(Some(std::time::Duration::ZERO)).unwrap();
    in_child(|| {
        assert!(ring.as_ref().unwrap().turn(None).is_err());
        assert_eq!(Ring::new(&group).unwrap_err().kind(), ErrorKind::WrongThread);
        drop((ring.take(), buffer.take(), pool.trim()));
    });
    let ring = ring.unwrap();
    ring.turn(Some(std::time::Duration::ZERO)).unwrap();
    assert_eq!(ring.stats().in_flight, 1);
    theirs.write_all(b"xx").unwrap();
    let (read, buffer) = ring.block_on(ring.read_at(ours, buffer.unwrap(), 1, 0)).unwrap();
    assert_eq!((read.unwrap(), &buffer[..], ring.stats().fixed_requests), (1, &b"x"[..], 2));
}
